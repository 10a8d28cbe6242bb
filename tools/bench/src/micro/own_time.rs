//! The pool's own time in a warm pair, told apart from the stand-in's: on an ordinary stream, and
//! with a thread for each of two devices.
//!
//! The stand-in's part is timed by making the pair's driver calls with no pool. Every figure is that
//! of the fastest stretch, since a difference of two noisy times would mean little.

use std::sync::atomic::{AtomicUsize, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use cudasim_api::{Event, Stream};
use vmmpool_cli::isolate;
use vmmpool_cli::size::MIB;

use super::warm::{Churn, STRETCH};
use super::{Rig, Scale, Subject};
use crate::table::{Table, verdict};

/// As many as a timeline records in turn.
const EVENTS: usize = 128;
/// A thread that has waited this long for another lets it have the core.
const PATIENCE: Duration = Duration::from_millis(2);

#[derive(Clone, Copy)]
enum Pair {
    Registered,
    Ordinary,
    /// The driver calls of an ordinary pair.
    DriverCalls,
}

const PAIRS: [Pair; 3] = [Pair::Registered, Pair::Ordinary, Pair::DriverCalls];
const NAMES: [&str; 3] = ["Registered stream", "Ordinary stream", "Its driver calls alone"];

/// Pairs on a busy stream of the current device, beside 1000 live blocks.
struct Pairs {
    rig: Rig,
    pair: Pair,
    stream: Stream,
    events: Vec<Event>,
}

impl Pairs {
    fn new(rig: Rig, pair: Pair) -> Result<Self> {
        let is_registered = matches!(pair, Pair::Registered);
        let subject = if is_registered { Subject::Registered } else { Subject::Ordinary };
        let stream = Churn::new(Rig { subject, ..rig }, 1000)?.stream;
        rig.make_busy(stream)?;
        let events = (0..EVENTS).map(|_| rig.cuda.event_create()).collect::<Result<_, _>>()?;
        let pairs = Self { rig, pair, stream, events };
        pairs.stretch().map(|()| pairs)
    }

    fn stretch(&self) -> Result<()> {
        let Self { rig, stream, .. } = *self;
        if !matches!(self.pair, Pair::DriverCalls) {
            return (0..STRETCH).try_for_each(|_| rig.pair(MIB, stream));
        }
        for &event in self.events.iter().cycle().take(STRETCH) {
            for _ in ["malloc", "free"] {
                rig.cuda.capture_status(stream)?;
                rig.cuda.stream_id(stream)?;
            }
            rig.cuda.current()?;
            rig.cuda.event_record(event, stream)?;
        }
        Ok(())
    }

    /// How often a stretch calls each of the driver's functions.
    fn calls(&self) -> Result<Vec<u64>> {
        let sim = self.rig.sim;
        sim.reset_counts();
        self.stretch()?;
        Ok(sim.functions().iter().map(|name| sim.calls(name)).collect())
    }
}

/// Keeps this thread to the `nth` of its cores, if it has as many. Threads that take turns are
/// otherwise often put on one.
fn keep_to_core(nth: usize) {
    // SAFETY: a set is plain bits, and both calls are given its size.
    unsafe {
        let (mut set, size) = (std::mem::zeroed(), size_of::<libc::cpu_set_t>());
        libc::sched_getaffinity(0, size, &mut set);
        let core = (0..8 * size).filter(|&core| libc::CPU_ISSET(core, &set)).nth(nth);
        if let Some(core) = core {
            libc::CPU_ZERO(&mut set);
            libc::CPU_SET(core, &mut set);
            libc::sched_setaffinity(0, size, &set);
        }
    }
}

/// Nanoseconds for each pair of one thread, while a thread for each of `devices` makes them. A round
/// lasts until every thread has made a stretch, so it is fast only if they did run at once.
fn fastest_round(rig: Rig, pair: Pair, devices: usize, rounds: usize) -> Result<f64> {
    let prepare = |device| {
        rig.cuda.use_device(device as i32)?;
        Ok((device, Pairs::new(rig, pair)?))
    };
    let all: Vec<_> = (0..devices).map(prepare).collect::<Result<_>>()?;
    let stretches_made = AtomicUsize::new(0);
    let work = |(device, pairs): &(usize, Pairs)| {
        // A thread that fails goes on, since the others wait for it.
        let mut result = rig.cuda.use_device(*device as i32).map(drop).map_err(Into::into);
        keep_to_core(*device);
        let mut ends = Vec::with_capacity(rounds);
        for round in 1..=rounds {
            result = result.and_then(|()| pairs.stretch());
            let now = Instant::now();
            if stretches_made.fetch_add(1, SeqCst) + 1 == round * devices {
                ends.push((round, now));
            }
            while stretches_made.load(SeqCst) < round * devices {
                if now.elapsed() > PATIENCE {
                    thread::yield_now();
                }
            }
        }
        result.map(|()| ends)
    };
    let mut ends = thread::scope(|scope| {
        let workers: Vec<_> = all.iter().map(|each| scope.spawn(|| work(each))).collect();
        let ends = workers.into_iter().map(|worker| worker.join().expect("no panic"));
        ends.collect::<Result<Vec<_>>>().map(|ends| ends.concat())
    })?;
    ends.sort_unstable();
    let times = ends.windows(2).map(|pair| (pair[1].1 - pair[0].1).as_nanos() as f64);
    Ok(times.fold(f64::INFINITY, f64::min) / STRETCH as f64)
}

/// Each sort of pair in processes of its own, all in turn.
fn fastest(scale: Scale, devices: usize) -> Result<[f64; 3]> {
    let mut least = [f64::INFINITY; 3];
    for _ in 0..scale.repeats {
        for (pair, least) in PAIRS.into_iter().zip(&mut least) {
            *least = least.min(isolate::run(|| {
                let rig = Rig::start_with_devices(Subject::Ordinary, 2)?;
                fastest_round(rig, pair, devices, 4 * scale.stretches)
            })?);
        }
    }
    Ok(least)
}

pub(super) fn outside_the_driver(scale: Scale) -> Result<()> {
    isolate::run(|| {
        let rig = Rig::start(Subject::Ordinary)?;
        let calls = |pair| Pairs::new(rig, pair)?.calls();
        let are_the_same = calls(Pair::Ordinary)? == calls(Pair::DriverCalls)?;
        ensure!(are_the_same, "an ordinary pair makes other driver calls than those subtracted");
        Ok(())
    })?;
    let times @ [registered, ordinary, driver] = fastest(scale, 1)?;
    let mut table = Table::new("A warm pair of 1 MiB, at its fastest", ["Pair", "ns"]);
    let rows = NAMES.into_iter().zip(times);
    for (name, ns) in rows.chain([("Ordinary, outside the driver", ordinary - driver)]) {
        table.row(name, [format!("{ns:.0}")]);
    }
    let ratio = (ordinary - driver) / registered;
    println!(
        "{table}\nOutside the driver, an ordinary pair takes {ratio:.2} x as long as a registered \
         one (target 2): {}.\n",
        verdict(ratio <= 2.0)
    );
    Ok(())
}

pub(super) fn two_devices(scale: Scale) -> Result<()> {
    let (one, two) = (fastest(scale, 1)?, fastest(scale, 2)?);
    let title = "A thread for each device: each thread's time for a warm pair, at its fastest, ns";
    let mut table = Table::new(title, ["Pair", "1 device", "2 devices", "2 / 1"]);
    for (name, (one, two)) in NAMES.into_iter().zip(one.into_iter().zip(two)) {
        table.row(name, [format!("{one:.0}"), format!("{two:.0}"), format!("{:.2}", two / one)]);
    }
    println!(
        "{table}\nThe stand-in has one lock for all devices, and five of an ordinary pair's six \
         driver calls take it. So only the first row is the pool's own. It needs two idle cores.\n"
    );
    Ok(())
}
