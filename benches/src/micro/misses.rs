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

/// Of a series of misses.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Cost {
    median_us: f64,
    mean_calls: f64,
    most_calls: f64,
    median_calls: f64,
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
        ensure!(
            after.memory_calls > before.memory_calls,
            "an allocation did not miss"
        );
        calls.push((after.calls - before.calls) as f64);
        modelled_us += after.modelled_memory_us - before.modelled_memory_us;
        modelled_us += after.modelled_event_us - before.modelled_event_us;
    }
    Ok(Cost {
        median_us: median(times).unwrap_or(f64::NAN),
        mean_calls: calls.iter().sum::<f64>() / count as f64,
        most_calls: calls.iter().copied().fold(0.0, f64::max),
        median_calls: median(calls).unwrap_or(f64::NAN),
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
    let headings = [
        "Miss",
        "Host time, us",
        "Driver calls",
        "Modelled driver time, us",
    ];
    let mut table = Table::new("A miss on a registered stream", headings);
    for (moves, bytes) in [
        (false, 128 * MIB),
        (false, GIB),
        (true, 128 * MIB),
        (true, GIB),
    ] {
        let cost = fastest(scale, || {
            let rig = Rig::start(Subject::Registered)?;
            let (stream, mut pool) = (rig.stream()?, Pool::load()?);
            rig.calls.take(bytes, stream)?;
            if moves {
                // Holes of three quarters of the request, and a limit that forbids growth.
                let take = |_| rig.calls.take(bytes / 4 * 3, stream);
                let blocks: Vec<_> = (0..6 * COUNT).map(take).collect::<Result<_>>()?;
                blocks
                    .iter()
                    .step_by(2)
                    .try_for_each(|&block| rig.calls.give(block, stream))?;
                pool.set_limit(pool.stats()?.held_bytes)?;
            }
            let cost = series(rig, stream, bytes, COUNT)?;
            ensure!(
                (pool.stats()?.moves >= COUNT) == moves,
                "the misses were of the other sort"
            );
            Ok(cost)
        })?;
        let name = format!(
            "{} {}",
            if moves { "moves" } else { "grows" },
            size::show(bytes)
        );
        let cells = [cost.median_us, cost.mean_calls, cost.mean_modelled_us];
        table.row(name, cells.map(|figure| format!("{figure:.1}")));
    }
    println!("{table}");
    Ok(())
}

pub(super) fn by_streams(scale: Scale) -> Result<()> {
    let title = "200 misses of 64 MiB that grow, after other streams have each freed 4 MiB";
    let headings = [
        "Other streams",
        "Host time, median us",
        "Driver calls: median",
        "mean",
        "most",
    ];
    let mut table = Table::new(title, headings);
    let mut flat = true;
    for (subject, sort) in [
        (Subject::Registered, "registered"),
        (Subject::Ordinary, "ordinary"),
    ] {
        for (busy, state) in [(false, "idle"), (true, "busy")] {
            let mut fewest = None;
            for &count in scale.streams {
                let cost = fastest(scale, || beside_streams(subject, count, busy))?;
                flat &= busy || cost.median_calls <= *fewest.get_or_insert(cost.median_calls);
                let cells = [
                    cost.median_us,
                    cost.median_calls,
                    cost.mean_calls,
                    cost.most_calls,
                ];
                table.row(
                    format!("{count} {sort}, {state}"),
                    cells.map(|n| format!("{n:.1}")),
                );
            }
        }
    }
    println!("{table}");
    println!(
        "The median miss makes no more calls with more idle streams: {}.\n",
        verdict(flat)
    );
    Ok(())
}

fn beside_streams(subject: Subject, count: usize, busy: bool) -> Result<Cost> {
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
    series(rig, rig.stream()?, 64 * MIB, 200)
}
