//! Allocations that need pages. Their host time includes the stand-in's own, so the counts and the
//! modelled time say more.

use std::time::Instant;

use anyhow::{Result, ensure};
use cudasim_api::Stream;
use serde::{Deserialize, Serialize};
use vmmpool_cli::isolate;
use vmmpool_cli::pool::Pool;
use vmmpool_cli::replay::Allocator;
use vmmpool_cli::size::{self, GIB, MIB};

use super::{Rig, Scale, Subject};
use crate::table::{Table, median, verdict};

const MISSES: u64 = 200;

/// Of a series of misses.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Cost {
    median_us: f64,
    mean_calls: f64,
    most_calls: f64,
    mean_modelled_us: f64,
}

fn series(rig: Rig, stream: Stream, bytes: u64, count: u64) -> Result<Cost> {
    let (mut times, mut calls, mut modelled_us) = (Vec::new(), Vec::new(), 0.0);
    for _ in 0..count {
        let before = rig.sim.counts();
        let began = Instant::now();
        rig.calls.take(bytes, stream)?;
        times.push(began.elapsed().as_secs_f64() * 1e6);
        let after = rig.sim.counts();
        ensure!(after.memory_calls > before.memory_calls, "an allocation did not miss");
        calls.push((after.calls - before.calls) as f64);
        modelled_us += after.modelled_memory_us - before.modelled_memory_us;
        modelled_us += after.modelled_event_us - before.modelled_event_us;
    }
    Ok(Cost {
        median_us: median(times).unwrap_or(f64::NAN),
        mean_calls: calls.iter().sum::<f64>() / count as f64,
        most_calls: calls.iter().copied().fold(0.0, f64::max),
        mean_modelled_us: modelled_us / count as f64,
    })
}

/// Only the time differs between repeats.
fn fastest(scale: Scale, run: impl Fn() -> Result<Cost>) -> Result<Cost> {
    (1..scale.repeats).try_fold(isolate::run(&run)?, |best, _| {
        let median_us = best.median_us.min(isolate::run(&run)?.median_us);
        Ok(Cost { median_us, ..best })
    })
}

pub(super) fn grow_and_move(scale: Scale) -> Result<()> {
    const COUNT: u64 = 8;
    let headings = ["Miss", "Host time, us", "Driver calls", "Modelled driver time, us"];
    let mut table = Table::new("A miss on a registered stream", headings);
    for (moves, bytes) in [(false, 256 * MIB), (false, GIB), (true, 256 * MIB), (true, GIB)] {
        let cost = fastest(scale, || {
            let rig = Rig::start(Subject::Registered)?;
            let (stream, mut pool) = (rig.stream()?, Pool::load()?);
            rig.calls.take(bytes, stream)?;
            if moves {
                // Holes of three quarters of the request, and a limit that forbids growth.
                let take = |_| rig.calls.take(bytes / 4 * 3, stream);
                let blocks: Vec<_> = (0..6 * COUNT).map(take).collect::<Result<_>>()?;
                blocks.iter().step_by(2).try_for_each(|&block| rig.calls.give(block, stream))?;
                pool.set_limit(pool.stats()?.held_bytes)?;
            }
            let cost = series(rig, stream, bytes, COUNT)?;
            ensure!((pool.stats()?.moves >= COUNT) == moves, "the misses were of the other sort");
            Ok(cost)
        })?;
        let name = format!("{} {}", if moves { "view of" } else { "grows" }, size::show(bytes));
        let cells = [cost.median_us, cost.mean_calls, cost.mean_modelled_us];
        table.row(name, cells.map(|figure| format!("{figure:.1}")));
    }
    println!("{table}");
    Ok(())
}

/// The pool has to ask once whether a stream has finished, and asks a few at each miss. So there
/// are two figures: the dearest miss while it asks, and the usual one afterwards.
pub(super) fn by_streams(scale: Scale) -> Result<()> {
    let title = "Misses of 64 MiB that grow, after other streams have each freed 4 MiB";
    let headings = [
        "Other streams",
        "First 200: mean driver calls",
        "most",
        "Next 200: mean driver calls",
        "median host time, us",
    ];
    let mut table = Table::new(title, headings);
    let (mut bounded, mut flat) = (true, true);
    for (subject, sort) in [(Subject::Registered, "registered"), (Subject::Ordinary, "ordinary")] {
        for (busy, state) in [(false, "idle"), (true, "busy")] {
            let (mut beside_one, mut beside_ten) = (None, None);
            for &count in scale.streams {
                let first = isolate::run(|| beside_streams(subject, count, busy, 0))?;
                let next = fastest(scale, || beside_streams(subject, count, busy, MISSES))?;
                if !busy {
                    flat &= next.most_calls <= *beside_one.get_or_insert(next.most_calls);
                    bounded &= count < 10
                        || first.most_calls <= *beside_ten.get_or_insert(first.most_calls);
                }
                let cells = [first.mean_calls, first.most_calls, next.mean_calls, next.median_us];
                table.row(format!("{count} {sort}, {state}"), cells.map(|n| format!("{n:.1}")));
            }
        }
    }
    println!("{table}");
    println!(
        "No miss makes more calls beside more idle streams than beside 10: {}.\n\
         Once they are known to be idle, none makes more than beside 1: {}.\n",
        verdict(bounded),
        verdict(flat)
    );
    Ok(())
}

fn beside_streams(subject: Subject, count: usize, busy: bool, skipped: u64) -> Result<Cost> {
    super::use_even_pages();
    let rig = Rig::start(subject)?;
    let mut blocks = Vec::new();
    for _ in 0..count {
        let stream = rig.stream()?;
        blocks.push((rig.calls.take(4 * MIB, stream)?, stream));
        // Keeps the freed blocks apart, so that together they cannot serve a miss.
        rig.calls.take(2 * MIB, stream)?;
    }
    for (block, stream) in blocks {
        rig.make_busy(stream)?;
        rig.calls.give(block, stream)?;
    }
    if !busy {
        rig.sim.finish_all();
    }
    let stream = rig.stream()?;
    series(rig, stream, 64 * MIB, skipped)?;
    series(rig, stream, 64 * MIB, MISSES)
}
