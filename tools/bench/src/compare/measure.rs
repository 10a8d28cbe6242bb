//! The figures of one trace. Each replay has a process of its own.

use std::collections::BTreeMap;

use anyhow::{Context, Result};
use clap::ValueEnum;
use serde::{Deserialize, Serialize};
use vmmpool_cli::isolate;
use vmmpool_cli::replay::{self, DriverCounts};
use vmmpool_cli::trace::{Event, Trace};

use super::timing::{self, Time};
use super::{Contender, Setup, Workload};
use crate::machine::ROOMY;

/// What can be measured.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum Figure {
    /// Held bytes and driver time on a roomy device
    Held,
    /// The smallest device that the trace fits; a dozen replays
    Smallest,
    /// Driver time and host stalls on a device of 1.03 x peak live + 96 MiB
    Tight,
    /// Driver time on a roomy device, with a trim to 0 between steps
    EmptyCache,
    /// Host time an operation
    Time,
}

/// A replay that reached the end.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Completed {
    pub held_bytes: u64,
    /// A GPU's driver does not count.
    pub counts: Option<DriverCounts>,
}

/// One allocator on one trace. `None` is a replay that ran out of memory, or was not asked for.
#[derive(Clone, Default, Serialize)]
pub struct Figures {
    pub roomy: Option<Completed>,
    pub smallest_bytes: Option<u64>,
    pub tight: Option<Completed>,
    pub empty_cache: Option<Completed>,
    pub time: Option<Time>,
}

#[derive(Clone, Serialize)]
pub struct Row {
    pub name: String,
    pub peak_live: u64,
    pub figures: BTreeMap<Contender, Figures>,
}

impl Row {
    /// Synthetic: small, long-lived blocks between large, brief ones. These have a target of their
    /// own, and count in no median or sum.
    pub fn is_survivors(&self) -> bool {
        self.name.starts_with("survivors-")
    }

    pub fn held(&self, contender: Contender) -> Option<f64> {
        Some(self.figures.get(&contender)?.roomy?.held_bytes as f64 / self.peak_live as f64)
    }

    pub fn smallest(&self, contender: Contender) -> Option<f64> {
        Some(self.figures.get(&contender)?.smallest_bytes? as f64 / self.peak_live as f64)
    }

    pub fn roomy(&self, contender: Contender) -> Option<DriverCounts> {
        self.figures.get(&contender)?.roomy?.counts
    }

    pub fn tight(&self, contender: Contender) -> Option<Completed> {
        self.figures.get(&contender)?.tight
    }

    pub fn empty_cache_ms(&self, contender: Contender) -> Option<f64> {
        Some(self.figures.get(&contender)?.empty_cache?.counts?.modelled_ms)
    }

    pub fn time(&self, contender: Contender) -> Option<Time> {
        self.figures.get(&contender)?.time
    }
}

pub fn measure(
    setup: &Setup,
    workload: &Workload,
    contenders: &[Contender],
    wanted: &[Figure],
    repeats: usize,
) -> Result<Row> {
    let mut figures = BTreeMap::new();
    for &contender in contenders {
        let found = memory(setup, workload, contender, wanted);
        let found = found.with_context(|| format!("{} on {}", workload.name, contender.name()))?;
        figures.insert(contender, found);
    }
    if wanted.contains(&Figure::Time) {
        let fitting: Vec<_> = (contenders.iter().copied())
            .filter(|contender| figures[contender].roomy.is_some())
            .collect();
        let times = timing::interleaved(setup, &workload.trace, &fitting, repeats);
        for (contender, time) in fitting.into_iter().zip(times.context(workload.name.clone())?) {
            figures.entry(contender).or_default().time = Some(time);
        }
    }
    Ok(Row { name: workload.name.clone(), peak_live: workload.peak_live, figures })
}

fn memory(
    setup: &Setup,
    workload: &Workload,
    contender: Contender,
    wanted: &[Figure],
) -> Result<Figures> {
    let replay_of = |trace: &Trace, capacity, check_races| {
        isolate::run(|| replay_here(setup, trace, contender, capacity, check_races))
    };
    let replay = |capacity, check_races| replay_of(&workload.trace, capacity, check_races);
    let mut figures = Figures { roomy: replay(None, true)?, ..Figures::default() };
    if wanted.contains(&Figure::Tight) {
        figures.tight = replay(Some(replay::tight_device(workload.peak_live)), true)?;
    }
    if wanted.contains(&Figure::EmptyCache)
        && setup.driver.counts_calls()
        && let Some(trace) = workload.with_empty_cache()
    {
        figures.empty_cache = replay_of(&trace, None, true)?;
    }
    if wanted.contains(&Figure::Smallest) {
        let guess = figures.roomy.map_or(ROOMY, |run| run.held_bytes);
        let fits = |capacity| Ok(replay(Some(capacity), false)?.is_some());
        figures.smallest_bytes = replay::smallest_device(workload.peak_live, 0, guess, fits)?;
    }
    Ok(figures)
}

fn replay_here(
    setup: &Setup,
    trace: &Trace,
    contender: Contender,
    capacity: Option<u64>,
    check_races: bool,
) -> Result<Option<Completed>> {
    let (cuda, mut calls) = setup.start(contender, capacity, check_races)?;
    let counted = setup.driver.counts_calls();
    let free_before = cuda.mem_info()?.0;
    let mut least_free = free_before;
    let run = replay::play(cuda, &mut calls, trace, true, |moment| {
        // Only an allocation can raise the peak.
        if !counted && capacity.is_none() && matches!(trace.events[moment.at], Event::Allocate(_)) {
            least_free = least_free.min(cuda.mem_info()?.0);
        }
        Ok(())
    })?;
    let counts = run.driver.filter(|_| counted);
    Ok(run.failed_at.is_none().then(|| Completed {
        held_bytes: counts.map_or((free_before - least_free) as u64, |c| c.peak_held_bytes),
        counts,
    }))
}
