//! Calls whose cost must not grow with the number of living graphs, live blocks or empty heaps.

use std::ffi::{CString, c_char};
use std::time::Instant;

use anyhow::{Result, ensure};
use cudasim_api::{CaptureMode, Stream};
use vmmpool_cli::pool::Options;
use vmmpool_cli::size::MIB;
use vmmpool_cli::{isolate, locate};

use super::warm::STRETCH;
use super::{Rig, Scale, Subject};
use crate::calls;
use crate::table::{Table, median};

const FEW: usize = 10;

pub(super) fn beside_many(scale: Scale) -> Result<()> {
    let headings = ["Call".to_owned(), format!("Beside {FEW}"), format!("Beside {}", scale.crowd)];
    let mut table = Table::new("Median host time, ns", headings);
    type Measure = fn(usize) -> Result<f64>;
    let rows: [(&str, Measure); 5] = [
        ("A miss, beside graphs", miss),
        ("pool_query of a foreign pointer, beside blocks", query),
        ("A warm pair in the default heap, beside empty heaps", |heaps| pair_in("default", heaps)),
        ("A warm pair in a named heap, beside empty heaps", |heaps| pair_in("named", heaps)),
        ("A miss in a named heap, beside empty heaps", miss_beside_heaps),
    ];
    for (name, measure) in rows {
        let fastest = |count| -> Result<String> {
            let mut times = (0..scale.repeats).map(|_| isolate::run(|| measure(count)));
            let least =
                times.try_fold(f64::INFINITY, |least, time| time.map(|ns| least.min(ns)))?;
            Ok(format!("{least:.0}"))
        };
        table.row(name, [fastest(FEW)?, fastest(scale.crowd)?]);
    }
    println!("{table}");
    Ok(())
}

fn median_ns(mut call: impl FnMut() -> Result<()>) -> Result<f64> {
    let mut times = Vec::new();
    for _ in 0..101 {
        let began = Instant::now();
        call()?;
        times.push(began.elapsed().as_secs_f64() * 1e9);
    }
    Ok(median(times).unwrap_or(f64::NAN))
}

/// Each graph keeps scratch of its own and an input from before it.
fn miss(graphs: usize) -> Result<f64> {
    super::use_even_pages();
    let rig = Rig::start(Subject::Ordinary)?;
    let stream = rig.stream()?;
    for _ in 0..graphs {
        let input = rig.calls.take(4096, stream)?;
        rig.cuda.begin_capture(stream, CaptureMode::Global)?;
        rig.calls.give(input, stream)?;
        rig.pair(4096, stream)?;
        rig.cuda.end_capture(stream)?;
    }
    let before = rig.sim.calls("cuMemCreate");
    let ns = median_ns(|| rig.calls.take(48 * MIB, stream).map(drop))?;
    ensure!(rig.sim.calls("cuMemCreate") >= before + 101, "an allocation did not miss");
    Ok(ns)
}

fn query(blocks: usize) -> Result<f64> {
    type Query = extern "C" fn(u64, usize, usize) -> calls::Status;
    let rig = Rig::start(Subject::Registered)?;
    // SAFETY: the type is the symbol's declaration in vmmpool.h, with its out-pointer NULL.
    let query = *unsafe { calls::open(&locate::library()?)?.get::<Query>("pool_query") }?;
    let stream = rig.stream()?;
    (0..blocks).try_for_each(|_| rig.calls.take(4096, stream).map(drop))?;
    // The host's stack lies above all device addresses.
    let foreign = (&raw const stream).addr() as u64;
    median_ns(|| {
        ensure!(query(foreign, 0, 0) != 0, "the pool claims a foreign pointer");
        Ok(())
    })
}

/// A heap of the library's, beside others that were used once and are empty again.
struct AmongHeaps {
    rig: Rig,
    stream: Stream,
    malloc_ex: extern "C" fn(&mut u64, u64, Stream, &Options, usize) -> calls::Status,
    options: Options,
}

impl AmongHeaps {
    fn new(name: &str, others: usize) -> Result<Self> {
        type Get = extern "C" fn(i32, *const c_char, &mut u64) -> calls::Status;
        type Trim = extern "C" fn(i32, usize) -> calls::Status;
        let (rig, library) = (Rig::start(Subject::Registered)?, calls::open(&locate::library()?)?);
        // SAFETY: each type is its symbol's declaration in vmmpool.h.
        let (get, trim, malloc_ex) = unsafe {
            (
                *library.get::<Get>("pool_heap_get")?,
                *library.get::<Trim>("pool_trim")?,
                *library.get("pool_malloc_ex")?,
            )
        };
        let mut among = Self { rig, stream: rig.stream()?, malloc_ex, options: Options::default() };
        for name in (0..others).map(|number| number.to_string()).chain([name.to_owned()]) {
            rig.calls.check(trim(0, 0))?;
            rig.calls.check(get(0, CString::new(name)?.as_ptr(), &mut among.options.heap))?;
            rig.calls.give(among.take(4096)?, among.stream)?;
        }
        Ok(among)
    }

    fn take(&self, bytes: u64) -> Result<u64> {
        let mut address = 0;
        let status =
            (self.malloc_ex)(&mut address, bytes, self.stream, &self.options, size_of::<Options>());
        self.rig.calls.check(status).map(|()| address)
    }
}

fn pair_in(name: &str, others: usize) -> Result<f64> {
    let among = AmongHeaps::new(name, others)?;
    let pair = |_| among.rig.calls.give(among.take(4096)?, among.stream);
    Ok(median_ns(|| (0..STRETCH).try_for_each(pair))? / STRETCH as f64)
}

fn miss_beside_heaps(others: usize) -> Result<f64> {
    super::use_even_pages();
    let among = AmongHeaps::new("named", others)?;
    median_ns(|| among.take(48 * MIB).map(drop))
}
