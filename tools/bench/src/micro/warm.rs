//! The time of calls that find their memory in the pool.

use std::sync::Barrier;
use std::thread;
use std::time::Instant;

use anyhow::Result;
use cudasim_api::Stream;
use vmmpool_cli::isolate;
use vmmpool_cli::size::{self, GIB, MIB};

use super::{Rig, Scale, Subject};
use crate::table::{Table, median, verdict};

const SUBJECTS: [Subject; 3] = [Subject::Registered, Subject::Ordinary, Subject::Baseline];
const HEADINGS: [&str; 3] = ["registered", "ordinary", "baseline"];
/// Pairs between two readings of the clock: short enough to fall between two preemptions.
pub const STRETCH: usize = 512;

/// Live blocks of many sizes with holes among them, which are replaced one by one.
pub struct Churn {
    rig: Rig,
    pub stream: Stream,
    live: Vec<u64>,
    random: fastrand::Rng,
    /// The next stretch, drawn beforehand: which block goes, and the size that replaces it.
    plan: Vec<(usize, u64)>,
}

impl Churn {
    pub(super) fn new(rig: Rig, blocks: usize) -> Result<Self> {
        let mut churn = Self {
            rig,
            stream: rig.stream()?,
            live: Vec::with_capacity(blocks),
            random: fastrand::Rng::with_seed(1),
            plan: Vec::with_capacity(STRETCH),
        };
        for _ in 0..blocks {
            let bytes = churn.size();
            churn.live.push(rig.calls.take(bytes, churn.stream)?);
        }
        for _ in 0..(blocks / STRETCH).max(32) {
            churn.draw(blocks);
            churn.replace()?;
        }
        Ok(churn)
    }

    /// Log-uniform from 512 bytes to 64 KiB, so that a million fit.
    fn size(&mut self) -> u64 {
        (512.0 * 128f64.powf(self.random.f64())) as u64
    }

    /// Plans a stretch that replaces blocks among the first `active`.
    pub fn draw(&mut self, active: usize) {
        self.plan.clear();
        for _ in 0..STRETCH {
            let step = (self.random.usize(..active), self.size());
            self.plan.push(step);
        }
    }

    pub fn replace(&mut self) -> Result<()> {
        for &(index, bytes) in &self.plan {
            self.rig.calls.give(self.live[index], self.stream)?;
            self.live[index] = self.rig.calls.take(bytes, self.stream)?;
        }
        Ok(())
    }
}

/// Nanoseconds for each pair of a stretch.
fn clock(stretch: impl FnOnce() -> Result<()>) -> Result<f64> {
    let began = Instant::now();
    stretch()?;
    Ok(began.elapsed().as_nanos() as f64 / STRETCH as f64)
}

/// The median stretch, after one to warm up.
fn typical(scale: Scale, mut stretch: impl FnMut() -> Result<f64>) -> Result<f64> {
    stretch()?;
    let times: Result<Vec<_>> = (0..scale.stretches).map(|_| stretch()).collect();
    Ok(median(times?).unwrap_or(f64::NAN))
}

/// Runs every case on every subject, each in a fresh process, all in turn, and keeps the least of
/// each figure over the repeats.
fn least<C: Copy>(
    scale: Scale,
    cases: &[C],
    run: impl Fn(Rig, C) -> Result<Vec<f64>>,
) -> Result<Vec<[Vec<f64>; 3]>> {
    let mut least: Vec<[Vec<f64>; 3]> = vec![Default::default(); cases.len()];
    for _ in 0..scale.repeats {
        for (&case, least) in cases.iter().zip(&mut least) {
            for (subject, least) in SUBJECTS.into_iter().zip(least) {
                let mut times = isolate::run(|| run(Rig::start(subject)?, case))?;
                times.iter_mut().zip(&*least).for_each(|(ns, before)| *ns = ns.min(*before));
                *least = times;
            }
        }
    }
    Ok(least)
}

/// A row for each case, from figure number `figure` of each process.
fn table(
    (title, heading): (&str, &str),
    names: impl IntoIterator<Item = String>,
    times: &[[Vec<f64>; 3]],
    figure: usize,
) {
    let headings = [heading].into_iter().chain(HEADINGS).chain(["registered / baseline"]);
    let mut table = Table::new(title, headings);
    for (name, times) in names.into_iter().zip(times) {
        let ratio = format!("{:.2}", times[0][figure] / times[2][figure]);
        let cells = times.iter().map(|times| format!("{:.0}", times[figure]));
        table.row(name, cells.chain([ratio]));
    }
    println!("{table}");
}

pub(super) fn sizes(scale: Scale) -> Result<()> {
    let sizes = [512, 64 << 10, MIB, 4 * MIB, 64 * MIB, GIB];
    let times = least(scale, &sizes, |rig, bytes| {
        let stream = Churn::new(rig, 1000)?.stream;
        rig.make_busy(stream)?;
        let stretch = || clock(|| (0..STRETCH).try_for_each(|_| rig.pair(bytes, stream)));
        Ok(vec![typical(scale, stretch)?])
    })?;
    let title = "A warm pair by size, beside 1000 live blocks, ns";
    table((title, "Size"), sizes.map(size::show), &times, 0);
    Ok(())
}

pub(super) fn threads(scale: Scale) -> Result<()> {
    let counts = [1, 2, 8];
    let times = least(scale, &counts, |rig, threads| {
        let start = Barrier::new(threads);
        // Long enough that the threads do run at once.
        let stretches = 4 * scale.stretches;
        let work = |mut churn: Churn| {
            let ready = rig.cuda.use_device(0);
            start.wait();
            ready?;
            let began = Instant::now();
            (0..stretches).try_for_each(|_| churn.replace())?;
            Ok((began, Instant::now()))
        };
        let churns: Vec<_> = (0..threads).map(|_| Churn::new(rig, 1000)).collect::<Result<_>>()?;
        let spans: Vec<_> = thread::scope(|scope| {
            let spawn = |churn| scope.spawn(|| work(churn));
            let workers: Vec<_> = churns.into_iter().map(spawn).collect();
            let spans = workers.into_iter().map(|worker| worker.join().expect("no panic"));
            spans.collect::<Result<_>>()
        })?;
        let (began, ended) = spans.iter().fold(spans[0], |a, b| (a.0.min(b.0), a.1.max(b.1)));
        let pairs = threads * stretches * STRETCH;
        Ok(vec![(ended - began).as_nanos() as f64 / pairs as f64])
    })?;
    let title = "Threads, each on its own stream: wall time over all their pairs, ns";
    table((title, "Threads"), counts.map(|count| count.to_string()), &times, 0);
    Ok(())
}

pub(super) fn blocks(scale: Scale) -> Result<()> {
    let times = least(scale, scale.live_blocks, |rig, blocks| {
        let mut churn = Churn::new(rig, blocks)?;
        let among = |active| {
            typical(scale, || {
                churn.draw(active);
                clock(|| churn.replace())
            })
        };
        [blocks, 1000].into_iter().map(among).collect()
    })?;
    let titles = [
        "A warm pair that replaces any live block, ns",
        "A warm pair that replaces one of the same 1000 live blocks, ns",
    ];
    for (figure, title) in titles.into_iter().enumerate() {
        let names = scale.live_blocks.iter().map(usize::to_string);
        table((title, "Live blocks"), names, &times, figure);
        let steps = times.windows(2).map(|pair| pair[1][0][figure] / pair[0][0][figure]);
        let steepest = steps.fold(0.0, f64::max);
        println!(
            "Ten times the blocks take at most {steepest:.2} x as long (target 1.5): {}. \
             Faster than the baseline: {}.\n",
            verdict(steepest <= 1.5),
            verdict(times.iter().all(|times| times[0][figure] < times[2][figure]))
        );
    }
    Ok(())
}

pub(super) fn streams(scale: Scale) -> Result<()> {
    let cases: Vec<_> =
        (scale.streams.iter()).flat_map(|&count| [(count, false), (count, true)]).collect();
    let times = least(scale, &cases, |rig, (count, busy)| {
        let streams: Vec<_> = (0..count).map(|_| rig.stream()).collect::<Result<_>>()?;
        // Each stream keeps a block on both sides of the one that it reuses.
        let mut spares = Vec::new();
        for &stream in &streams {
            spares.push(rig.calls.take(4096, stream)?);
            rig.calls.take(512, stream)?;
        }
        for (&stream, spare) in streams.iter().zip(spares) {
            if busy {
                rig.make_busy(stream)?;
            }
            rig.calls.give(spare, stream)?;
        }
        let mut turns = streams.iter().cycle();
        let stretch =
            || clock(|| turns.by_ref().take(STRETCH).try_for_each(|&s| rig.pair(4096, s)));
        Ok(vec![typical(scale, stretch)?])
    })?;
    let name = |&(count, busy)| format!("{count} {}", if busy { "busy" } else { "idle" });
    let title = "A warm pair on each of many streams in turn, ns";
    table((title, "Streams"), cases.iter().map(name), &times, 0);
    Ok(())
}
