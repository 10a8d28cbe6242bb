//! One replay on the shipped library, in a process of its own.

use anyhow::Result;
use clap::ValueEnum;
use cudasim_api::Cuda;
use serde::{Deserialize, Serialize};
use vmmpool_cli::heap::Heap;
use vmmpool_cli::pool::Pool;
use vmmpool_cli::replay::{self, Allocator, Moment, Run};
use vmmpool_cli::stats::Stats;
use vmmpool_cli::trace::{Block, Kind, Trace};
use vmmpool_cli::{isolate, progress, size};

use crate::room::{Room, Source};

/// The options that `replay` and `report` share.
#[derive(clap::Args, Clone, Copy)]
pub struct Method {
    /// The card's memory, such as 24G [default: what the job had, if the file tells, else 80G]
    #[arg(long, value_name = "SIZE", value_parser = size::parse)]
    pub capacity: Option<u64>,
    /// What the driver, the CUDA context and other libraries take of the card; 0 gives the pool all
    /// of it [default: 768M + 2% of the card]
    #[arg(long, value_name = "SIZE", value_parser = size::parse_or_zero, requires = "capacity")]
    pub overhead: Option<u64>,
    /// Only this device of the file [default: each]
    #[arg(long, value_name = "N")]
    pub device: Option<u32>,
    /// How the job treats its streams, where the file does not say
    #[arg(long, value_enum, default_value_t = Streams::Registered)]
    pub streams: Streams,
    /// Work completes this many allocations late, unless the job waits for it
    #[arg(long, value_name = "N", default_value_t = replay::LAG)]
    pub lag: u64,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum Streams {
    /// Registered with the pool, under the rule of cudaMallocAsync
    Registered,
    /// Not registered, under that same rule
    Ordinary,
    /// Registered, and each block is bound to its stream, as under PyTorch
    Bound,
}

/// What a replay runs on.
#[derive(Clone, Copy)]
pub enum Target {
    /// The stand-in, with this capacity.
    StandIn(u64),
    /// The first GPU, with what `Method::capacity` leaves as the pool's limit.
    Gpu,
}

#[derive(Serialize, Deserialize)]
pub struct Outcome {
    pub run: Run,
    pub stats: Stats,
    pub capacity_bytes: u64,
    /// The pool's message, if the job does not fit.
    pub failure: Option<String>,
    /// The heaps that the replay declared, each as at the end or at its release.
    pub heaps: Vec<Heap>,
    /// The heap whose own limit caused the failure.
    pub limiting_heap: Option<Heap>,
}

/// What the search for the smallest device found.
pub struct Search {
    pub smallest_device_bytes: Option<u64>,
    /// The heap whose own limit keeps the job from fitting on any device.
    pub limiting_heap: Option<Heap>,
}

impl Outcome {
    pub fn fits(&self) -> bool {
        self.run.failed_at.is_none()
    }

    /// The most physical memory held: by the driver's count, where there is one.
    pub fn held_bytes(&self) -> u64 {
        self.run.driver.map_or(self.stats.peak_held_bytes, |driver| driver.peak_held_bytes)
    }
}

impl Method {
    /// The chosen devices' traces.
    pub fn select(&self, mut traces: Vec<Trace>) -> Result<Vec<Trace>> {
        let devices: Vec<_> = traces.iter().map(|trace| trace.device).collect();
        traces.retain(|trace| self.device.is_none_or(|device| device == trace.device));
        anyhow::ensure!(!traces.is_empty(), "--device must be one of the file's: {devices:?}");
        if let Some(room) = self.card() {
            anyhow::ensure!(
                room.bytes >= size::MIB,
                "--capacity is a whole card, and its overhead leaves nothing of {}. To give the \
                 pool exactly that much, add --overhead 0",
                size::show(room.bytes + room.overhead_bytes())
            );
        }
        Ok(traces)
    }

    pub fn card(&self) -> Option<Room> {
        self.capacity.map(|bytes| Room::on_card(bytes, self.overhead))
    }

    pub fn room(&self, trace: &Trace) -> Room {
        self.card().unwrap_or_else(|| Room {
            bytes: replay::default_device(trace),
            source: replay::recorded_device(trace).map_or(Source::Assumed, |_| Source::File),
        })
    }

    pub fn stand_in(&self, trace: &Trace) -> Target {
        Target::StandIn(self.room(trace).bytes)
    }

    pub fn run(&self, trace: &Trace, target: Target) -> Result<Outcome> {
        isolate::run(|| self.run_here(trace, target, |_, _| Ok(())))
    }

    /// Starts CUDA in this process, so it is for a child of `isolate::run`.
    pub fn run_here(
        &self,
        trace: &Trace,
        target: Target,
        mut watch: impl FnMut(&Pool, &Moment) -> Result<()>,
    ) -> Result<Outcome> {
        let (cuda, mut pool) = self.start(target)?;
        if trace.has_tensors() {
            pool.serve_tensors()?;
        }
        if matches!(target, Target::Gpu) && trace.blocks.iter().any(|b| b.kind == Kind::Managed) {
            // More managed memory than is free can hang a card.
            pool.highest_limit = cuda.mem_info()?.0 as u64;
            pool.set_limit(pool.stats()?.limit_bytes)?;
        }
        let (capacity_bytes, doing) = match (target, self.card().map(|room| room.bytes)) {
            (Target::StandIn(capacity), _) => (capacity, "trying"),
            (Target::Gpu, None) => (cuda.total_memory(0)? as u64, "replaying on"),
            (Target::Gpu, Some(limit)) => {
                pool.set_limit(limit)?;
                (limit, "replaying in")
            }
        };
        let doing = format!("{doing} {}", size::show(capacity_bytes));
        let bar = progress::bar(&doing, trace.events.len() as u64);
        let watched = pool.clone();
        let registered = self.streams != Streams::Ordinary;
        let run = replay::play(&cuda, &mut pool, trace, registered, |moment| {
            if moment.at % 4096 == 0 {
                bar.set_position(moment.at as u64);
            }
            watch(&watched, &moment)
        })?;
        let failure = run.failed_at.map(|_| on_device(&pool.last_error(), trace.device));
        let refused = run.failed_at.and_then(|at| trace.request_at(at));
        let limiting_heap = match refused {
            Some(request) if !trace.heaps.is_empty() => limiting_heap(&pool, trace, request)?,
            _ => None,
        };
        let stats = pool.stats()?;
        Ok(Outcome { run, stats, capacity_bytes, failure, heaps: pool.heaps()?, limiting_heap })
    }

    pub fn start(&self, target: Target) -> Result<(Cuda, Pool)> {
        // SAFETY: the process has just been forked, and has not loaded a driver.
        unsafe { replay::silence_recording() };
        let cuda = match target {
            Target::StandIn(capacity) => replay::stand_in(capacity, self.lag)?,
            Target::Gpu => replay::gpu()?,
        };
        let mut pool = Pool::load()?;
        pool.bound = self.streams == Streams::Bound;
        Ok((cuda, pool))
    }

    /// Looks for the smallest device that fits, given how the job did on another.
    pub fn search(&self, trace: &Trace, known: &Outcome) -> Result<Search> {
        let peak = trace.peak().0;
        let guess = if known.fits() { known.held_bytes() } else { replay::tight_device(peak) };
        // A search that finds nothing tries its largest device last.
        let mut last_limiting_heap = known.limiting_heap.clone();
        let (heaps, failed) = (trace.heaps.len(), (!known.fits()).then_some(known.capacity_bytes));
        let found = replay::smallest_device_for(trace, heaps, guess, failed, |trace, capacity| {
            let outcome = self.run(trace, Target::StandIn(capacity))?;
            last_limiting_heap.clone_from(&outcome.limiting_heap);
            Ok(outcome.fits())
        })?;
        let seen = known.fits().then_some(known.capacity_bytes);
        let smallest_device_bytes = found.into_iter().chain(seen).min();
        let limiting_heap = last_limiting_heap.filter(|_| smallest_device_bytes.is_none());
        Ok(Search { smallest_device_bytes, limiting_heap })
    }
}

/// Every replay runs on the stand-in's device 0, which the first line of the pool's message names.
fn on_device(message: &str, device: u32) -> String {
    message.replacen(" on device 0\n", &format!(" on device {device}\n"), 1)
}

fn limiting_heap(pool: &Pool, trace: &Trace, refused: &Block) -> Result<Option<Heap>> {
    let (devices, name) = (pool.snapshot()?.devices, trace.heap_name(refused.heap));
    Ok(devices.first().and_then(|device| device.limiting_heap(name, refused.bytes)).cloned())
}
