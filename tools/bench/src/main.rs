//! The benchmarks. docs/performance.md gives their method and their figures.

mod baseline;
mod bounds;
mod calls;
mod compare;
mod direct;
mod machine;
mod micro;
mod sleep;
mod sweep;
mod table;

use anyhow::Result;
use clap::Parser;

/// Measures the shipped library, alone and beside other allocators.
#[derive(Parser)]
enum Command {
    /// Single operations, on the stand-in driver
    Micro(micro::Args),
    /// Replays traces on the pool and on other allocators
    Compare(compare::Args),
    /// Replays traces with each tuning constant changed in turn, on the stand-in driver
    Sweep(sweep::Args),
    /// Checks or records the pool's figures on a folder of traces, on the stand-in driver
    Bounds(bounds::Args),
    /// A 7B model's sleep and wake, beside one handle for each tensor, on the stand-in driver
    Sleep(sleep::Args),
    /// What `micro` runs under callgrind
    #[command(hide = true)]
    Counted(micro::instructions::Args),
}

fn main() -> Result<()> {
    // SAFETY: no other thread has started.
    unsafe { vmmpool_cli::replay::silence_recording() };
    match Command::parse() {
        Command::Micro(args) => micro::main(&args),
        Command::Compare(args) => compare::main(&args),
        Command::Sweep(args) => sweep::main(&args),
        Command::Bounds(args) => bounds::main(&args),
        Command::Sleep(args) => sleep::main(&args),
        Command::Counted(args) => micro::instructions::main(&args),
    }
}
