//! Host memory for each live block.

use std::fs;

use anyhow::{Context, Result};
use vmmpool_cli::isolate;

use super::{Rig, Scale, Subject};
use crate::table::{Table, verdict};

/// Bytes that are resident, and bytes taken from malloc whether or not they were ever touched.
fn host_bytes() -> Result<[f64; 2]> {
    let rollup = fs::read_to_string("/proc/self/smaps_rollup")?;
    let line = rollup.lines().find_map(|line| line.strip_prefix("Anonymous:"));
    let kib = line.context("the kernel gives no anonymous size")?.trim_end_matches("kB");
    // SAFETY: it takes nothing and only reads malloc's counters.
    let heap = unsafe { libc::mallinfo2() };
    Ok([kib.trim().parse::<f64>()? * 1024.0, (heap.uordblks + heap.hblkhd) as f64])
}

pub(super) fn by_blocks(scale: Scale) -> Result<()> {
    let most = scale.live_blocks[scale.live_blocks.len() - 1];
    // Tables grow in steps, so the figure is taken often enough to catch each just after one.
    let samples: Vec<(usize, [f64; 2])> = isolate::run(|| {
        let rig = Rig::start(Subject::Registered)?;
        let (stream, mut samples) = (rig.stream()?, Vec::with_capacity(1000));
        rig.pair(512, stream)?;
        let (before, mut next) = (host_bytes()?, 10_000);
        for blocks in 1..=most {
            rig.calls.take(512, stream)?;
            if blocks == next || scale.live_blocks[1..].contains(&blocks) {
                let now = host_bytes()?;
                samples.push((blocks, [0, 1].map(|i| (now[i] - before[i]) / blocks as f64)));
                next = blocks + blocks / 100;
            }
        }
        Ok(samples)
    })?;
    let mut table =
        Table::new("Host bytes a live block", ["Live blocks", "resident", "from malloc"]);
    let cells = |bytes: [f64; 2]| bytes.map(|bytes| format!("{bytes:.0}"));
    for (blocks, bytes) in samples.iter().filter(|(blocks, _)| scale.live_blocks.contains(blocks)) {
        table.row(blocks, cells(*bytes));
    }
    let worst = [0, 1].map(|i| samples.iter().map(|(_, bytes)| bytes[i]).fold(0.0, f64::max));
    table.row("worst in that range", cells(worst));
    println!("{table}");
    println!("At most 128 resident bytes a block: {}.\n", verdict(worst[0] <= 128.0));
    Ok(())
}
