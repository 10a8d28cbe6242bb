//! The driver calls of a warm pair, for each sort of stream.

use anyhow::Result;
use cudasim_api::{CaptureMode, Stream};
use vmmpool_cli::isolate;
use vmmpool_cli::pool::Pool;
use vmmpool_cli::replay::Allocator;
use vmmpool_cli::size::MIB;
use vmmpool_cli::trace::Block;

use super::{Rig, Subject};
use crate::table::Table;

const PAIRS: usize = 1024;

/// Prepares a stream. `None` stands for the `_sync` calls.
type Sort = (&'static str, fn(Rig) -> Result<Option<Stream>>);

const SORTS: [Sort; 8] = [
    ("registered", |rig| registered(rig, rig.stream()?)),
    ("registered, beside another stream", |rig| {
        rig.pair(MIB, rig.stream()?)?;
        registered(rig, rig.stream()?)
    }),
    ("default, registered", |rig| registered(rig, Stream::NULL)),
    ("ordinary", |rig| rig.stream().map(Some)),
    ("default", |_| Ok(Some(Stream::NULL))),
    ("per-thread default", |_| Ok(Some(Stream::PER_THREAD))),
    ("capturing", |rig| {
        let stream = rig.stream()?;
        rig.cuda.begin_capture(stream, CaptureMode::Global)?;
        Ok(Some(stream))
    }),
    ("none (`_sync`)", |_| Ok(None)),
];

fn registered(rig: Rig, stream: Stream) -> Result<Option<Stream>> {
    rig.calls.register(stream).map(|()| Some(stream))
}

/// The calls of an allocation and of a free, as text, and their modelled microseconds.
fn count(prepare: fn(Rig) -> Result<Option<Stream>>) -> Result<([String; 2], f64)> {
    let rig = Rig::start(Subject::Ordinary)?;
    let (order, mut pool) = (prepare(rig)?, Pool::load()?);
    let block = Block { bytes: MIB, ..Block::default() };
    let names = rig.sim.functions();
    let mut totals = [vec![0; names.len()], vec![0; names.len()]];
    let mut modelled_us = 0.0;
    for pair in 0..2 * PAIRS {
        let mut tally = |side: usize| {
            if pair >= PAIRS {
                let counts = rig.sim.counts();
                modelled_us += counts.modelled_event_us + counts.modelled_memory_us;
                for (total, name) in totals[side].iter_mut().zip(&names) {
                    *total += rig.sim.calls(name);
                }
            }
            rig.sim.reset_counts();
        };
        let address = pool.allocate(&block, order)?;
        let address = address.ok_or_else(|| anyhow::anyhow!(pool.last_error()))?;
        tally(0);
        // One piece of work for each allocation, which completes 1000 allocations later.
        rig.make_busy(order.unwrap_or_default())?;
        rig.sim.advance(1);
        pool.free(address, order)?;
        tally(1);
    }
    let list = |totals: Vec<u64>| {
        let called = names.iter().zip(totals).filter(|&(_, total)| total > 0);
        let calls = called.map(|(name, total)| match total as usize {
            PAIRS => name.clone(),
            _ => format!("{:.3} x {name}", total as f64 / PAIRS as f64),
        });
        calls.reduce(|a, b| format!("{a}, {b}")).unwrap_or("none".to_owned())
    };
    Ok((totals.map(list), modelled_us / PAIRS as f64))
}

pub(super) fn by_stream() -> Result<()> {
    let title = "Driver calls of a warm pair of 1 MiB on a busy stream";
    let mut table = Table::new(title, ["Stream", "Allocation", "Free", "Modelled, us"]);
    for (name, prepare) in SORTS {
        let (calls, modelled_us) = isolate::run(|| count(prepare))?;
        table.row(name, calls.into_iter().chain([format!("{modelled_us:.2}")]));
    }
    println!("{table}");
    Ok(())
}
