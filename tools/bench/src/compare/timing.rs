//! Host time an operation, measured alike for every allocator.
//!
//! The clock is read only at the ends of a *stretch*: up to 128 calls, made from an array with
//! nothing between them. The job's work and waits happen between stretches. A first, untimed replay
//! finds the misses (the calls that make a driver memory call or block the host), and each of them
//! gets a stretch to itself. Replays on the stand-in are deterministic, so a stretch is the same
//! work in every repeat, and its least time is the one that nothing else on the machine disturbed.

use std::ops::Range;
use std::time::Instant;

use anyhow::{Result, ensure};
use cudasim_api::{Cuda, Stream};
use serde::{Deserialize, Serialize};
use vmmpool_cli::isolate;
use vmmpool_cli::trace::{Event, Order, Trace};

use super::{Contender, Setup};
use crate::calls::Calls;
use crate::table::median;

const BATCH: usize = 128;

#[derive(Clone, Copy, Serialize)]
pub struct Time {
    /// The mean without misses. A GPU's driver does not tell them, so there it is the median of
    /// the stretches' means.
    pub warm_ns: f64,
    /// The mean with them.
    pub all_ns: f64,
    /// Driver calls of any sort for each warm operation, where they are counted.
    pub warm_driver_calls: Option<f64>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Verb {
    Allocate,
    Free,
    Use,
}

#[derive(Clone, Copy)]
struct Operation {
    bytes: u64,
    block: u32,
    stream: u32,
    verb: Verb,
}

/// Calls, and the job's wait that follows them.
struct Batch {
    operations: Range<usize>,
    wait: Option<Order>,
}

struct Script {
    operations: Vec<Operation>,
    batches: Vec<Batch>,
    blocks: usize,
    streams: usize,
}

/// What the untimed replay saw.
#[derive(Default, Serialize, Deserialize)]
struct Survey {
    /// Indices of operations, in order.
    misses: Vec<usize>,
    warm_driver_calls: u64,
    memory_calls: u64,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
struct Stretch {
    operations: usize,
    missed: bool,
    ns: f64,
}

/// Times each contender `repeats` times, in turn, so that a busy spell falls on all of them.
pub fn interleaved(
    setup: &Setup,
    trace: &Trace,
    contenders: &[Contender],
    repeats: usize,
) -> Result<Vec<Time>> {
    let script = Script::new(trace);
    let survey = |&contender: &Contender| {
        let counted = setup.driver.counts_calls();
        counted.then(|| isolate::run(|| script.survey(setup, contender))).transpose()
    };
    let surveys: Vec<_> = contenders.iter().map(survey).collect::<Result<_>>()?;
    let mut least: Vec<Vec<Stretch>> = vec![Vec::new(); contenders.len()];
    for _ in 0..repeats {
        for ((&contender, survey), least) in contenders.iter().zip(&surveys).zip(&mut least) {
            let mut stretches = isolate::run(|| script.time(setup, contender, survey.as_ref()))?;
            for (stretch, before) in stretches.iter_mut().zip(&*least) {
                stretch.ns = stretch.ns.min(before.ns);
            }
            *least = stretches;
        }
    }
    let times = least.iter().zip(&surveys);
    Ok(times.map(|(least, survey)| summarize(least, survey.as_ref())).collect())
}

fn summarize(stretches: &[Stretch], survey: Option<&Survey>) -> Time {
    let total = |with_misses: bool| {
        let counted = stretches.iter().filter(|stretch| with_misses || !stretch.missed);
        counted.fold((0.0, 0.0), |(ns, operations), stretch| {
            (ns + stretch.ns, operations + stretch.operations as f64)
        })
    };
    let ((all_ns, all), (warm_ns, warm)) = (total(true), total(false));
    let means = stretches.iter().map(|stretch| stretch.ns / stretch.operations as f64);
    Time {
        warm_ns: match survey {
            Some(_) => warm_ns / warm,
            None => median(means).unwrap_or(f64::NAN),
        },
        all_ns: all_ns / all,
        warm_driver_calls: survey.map(|survey| survey.warm_driver_calls as f64 / warm),
    }
}

impl Script {
    fn new(trace: &Trace) -> Self {
        let (mut operations, mut batches, mut start) = (Vec::new(), Vec::new(), 0);
        for &event in &trace.events {
            let (mut wait, mut call) = (None, None);
            match event {
                Event::Allocate(id) => call = Some((Verb::Allocate, id, trace.block(id).stream)),
                Event::Free(id, order) => call = Some((Verb::Free, id, order)),
                Event::Use(id, stream) => call = Some((Verb::Use, id, Some(stream))),
                Event::Synchronize(order) => wait = Some(order),
                _ => {}
            }
            operations.extend(call.map(|(verb, block, order)| Operation {
                bytes: trace.block(block).bytes,
                block,
                stream: order.unwrap_or(0),
                verb,
            }));
            if wait.is_some() || operations.len() - start == BATCH {
                let operations = std::mem::replace(&mut start, operations.len())..operations.len();
                batches.push(Batch { operations, wait });
            }
        }
        batches.push(Batch { operations: start..operations.len(), wait: None });
        Self { operations, batches, blocks: trace.blocks.len(), streams: trace.streams.len() }
    }

    fn survey(&self, setup: &Setup, contender: Contender) -> Result<Survey> {
        let mut stage = Stage::new(self, setup, contender)?;
        let sim = stage.cuda.sim().expect("a driver that counts is the stand-in");
        let mut survey = Survey::default();
        self.play(&mut stage, |stage, range| {
            let mut before = sim.counts();
            for at in range {
                stage.call(&self.operations[at..=at])?;
                let after = sim.counts();
                if after.memory_calls > before.memory_calls
                    || after.synchronizations > before.synchronizations
                {
                    survey.misses.push(at);
                } else {
                    survey.warm_driver_calls += after.calls - before.calls;
                }
                before = after;
            }
            Ok(())
        })?;
        survey.memory_calls = sim.counts().memory_calls;
        Ok(survey)
    }

    fn time(
        &self,
        setup: &Setup,
        contender: Contender,
        survey: Option<&Survey>,
    ) -> Result<Vec<Stretch>> {
        let mut stage = Stage::new(self, setup, contender)?;
        let mut misses = survey.iter().flat_map(|survey| &survey.misses).peekable();
        let mut stretches = Vec::new();
        self.play(&mut stage, |stage, Range { mut start, end }| {
            while start < end {
                let missed = misses.next_if_eq(&&start).is_some();
                let stop = match missed {
                    true => start + 1,
                    false => misses.peek().map_or(end, |&&next| next.min(end)),
                };
                let began = Instant::now();
                stage.call(&self.operations[start..stop])?;
                let ns = began.elapsed().as_nanos() as f64;
                stretches.push(Stretch { operations: stop - start, missed, ns });
                start = stop;
            }
            Ok(())
        })?;
        if let Some((survey, sim)) = survey.zip(stage.cuda.sim()) {
            ensure!(
                sim.counts().memory_calls == survey.memory_calls,
                "{} missed at other calls in two replays, so its warm time cannot be told",
                contender.name()
            );
        }
        Ok(stretches)
    }

    /// Keeps busy every stream that a batch names, as the job's kernels would, and has `run` make
    /// the batch's calls. The work touches no block, so that it needs no address.
    fn play(
        &self,
        stage: &mut Stage,
        mut run: impl FnMut(&mut Stage, Range<usize>) -> Result<()>,
    ) -> Result<()> {
        let cuda = stage.cuda;
        for batch in &self.batches {
            let operations = &self.operations[batch.operations.clone()];
            let mut named: Vec<_> = operations.iter().map(|call| call.stream as usize).collect();
            named.sort_unstable();
            named.dedup();
            for stream in named.into_iter().map(|stream| stage.streams[stream]) {
                match cuda.sim() {
                    Some(sim) => sim.write(stream, 0, 0)?,
                    None => cuda.memset_async(stage.scratch, 0, 4, stream)?,
                }
            }
            run(stage, batch.operations.clone())?;
            if let Some(sim) = cuda.sim() {
                let allocations = operations.iter().filter(|call| call.verb == Verb::Allocate);
                sim.advance(allocations.count() as u64);
            }
            match batch.wait {
                Some(Some(stream)) => cuda.stream_synchronize(stage.streams[stream as usize])?,
                Some(None) => cuda.synchronize()?,
                None => {}
            }
        }
        Ok(())
    }
}

/// One process's allocator, streams and blocks.
struct Stage {
    cuda: &'static Cuda,
    calls: Calls,
    streams: Vec<Stream>,
    addresses: Vec<u64>,
    scratch: u64,
}

impl Stage {
    fn new(script: &Script, setup: &Setup, contender: Contender) -> Result<Self> {
        let (cuda, calls) = setup.start(contender, None, false)?;
        let mut streams = vec![Stream::NULL];
        for _ in 1..script.streams {
            streams.push(cuda.stream_create()?);
        }
        streams.iter().try_for_each(|&stream| calls.register(stream))?;
        Ok(Self {
            cuda,
            calls,
            streams,
            // Not zeros, so that no page of it is first touched under the clock.
            addresses: vec![1; script.blocks],
            scratch: cuda.mem_alloc(4)?,
        })
    }

    #[inline(never)]
    fn call(&mut self, operations: &[Operation]) -> Result<()> {
        let calls = self.calls;
        for operation in operations {
            let stream = self.streams[operation.stream as usize];
            let address = &mut self.addresses[operation.block as usize];
            match operation.verb {
                Verb::Allocate => *address = calls.take(operation.bytes, stream)?,
                Verb::Free => calls.give(*address, stream)?,
                Verb::Use => calls.check((calls.record_stream)(*address, stream))?,
            }
        }
        Ok(())
    }
}
