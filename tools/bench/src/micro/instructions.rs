//! Instructions a warm operation, counted by callgrind. Unlike time, they do not depend on caches.

use std::process::{self, Command};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

use super::warm::{Churn, STRETCH};
use super::{Rig, Scale, Subject};
use crate::table::{Table, verdict};

const STRETCHES: usize = 32;

#[derive(clap::Args)]
pub struct Args {
    blocks: usize,
    #[arg(long)]
    baseline: bool,
}

pub fn main(args: &Args) -> Result<()> {
    let subject = if args.baseline { Subject::Baseline } else { Subject::Registered };
    let mut churn = Churn::new(Rig::start(subject)?, args.blocks)?;
    (0..STRETCHES).try_for_each(|_| {
        churn.draw(args.blocks);
        counted_stretch(&mut churn)
    })
}

/// Callgrind counts inside this function alone.
#[inline(never)]
#[unsafe(no_mangle)]
fn counted_stretch(churn: &mut Churn) -> Result<()> {
    std::hint::black_box(churn.replace())
}

fn count(blocks: usize, baseline: bool) -> Result<f64> {
    let executable = env::current_exe()?;
    let file = executable.with_file_name(format!("callgrind.{}", process::id()));
    let output = Command::new("valgrind")
        .args(["--quiet", "--tool=callgrind", "--toggle-collect=counted_stretch"])
        .arg(format!("--callgrind-out-file={}", file.display()))
        .arg(executable)
        .args(["counted", &blocks.to_string()])
        .args(baseline.then_some("--baseline"))
        .output()
        .context("cannot run valgrind, which counts the instructions")?;
    let profile = fs::read_to_string(&file).and_then(|text| fs::remove_file(&file).map(|()| text));
    ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let profile = profile?;
    let total = profile.lines().find_map(|line| line.strip_prefix("totals:"));
    let total: f64 = total.context("callgrind wrote no total")?.trim().parse()?;
    ensure!(total > 0.0, "callgrind never saw counted_stretch");
    Ok(total / (2 * STRETCHES * STRETCH) as f64)
}

pub(super) fn by_blocks(scale: Scale) -> Result<()> {
    let title = "Instructions a warm operation, replacing any live block";
    let mut table = Table::new(title, ["Live blocks", "registered", "baseline"]);
    let mut counts = Vec::new();
    for &blocks in scale.live_blocks {
        let both = [count(blocks, false)?, count(blocks, true)?];
        table.row(blocks, both.map(|count| format!("{count:.0}")));
        counts.push(both[0]);
    }
    let growth = counts[counts.len() - 1] / counts[0];
    println!("{table}");
    println!(
        "The most blocks cost {growth:.2} x the fewest (target 2): {}.\n",
        verdict(growth <= 2.0)
    );
    Ok(())
}
