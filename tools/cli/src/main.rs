//! The `vmmpool` command.

mod demo;
mod doctor;
mod dry_run;
mod exercise;
mod gather;
mod heap_table;
mod remedies;
mod replay_command;
mod report;
mod room;
mod run;
mod table;

use std::io;
use std::process::ExitCode;

use anyhow::Result;
use clap::{Parser, Subcommand};
use vmmpool_cli::{escape, isolate};

/// Tools for vmmpool, the CUDA memory pool that closes holes by mapping idle pages side by side.
#[derive(Parser)]
#[command(name = "vmmpool", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Tell whether a recorded job fits, with no GPU
    Replay(replay_command::Args),
    /// Run a program with its cudaMalloc on the pool
    Run(run::Args),
    /// Write an HTML page that shows where the memory went
    Report(report::Args),
    /// Show the driver, devices and settings, and test the pool on them
    Doctor(doctor::Args),
    /// Serve a large request on a fragmented device, then replay some traces
    #[command(hide = true)]
    Demo(demo::Args),
}

/// The job does not fit, or the self-test failed.
const EXIT_NO: u8 = 1;
/// There is no answer. clap uses the same code for bad usage.
const EXIT_ERROR: u8 = 2;

fn main() -> ExitCode {
    let result = match Cli::parse().command {
        Command::Replay(args) => supervised(|| replay_command::main(args)),
        Command::Run(args) => run::main(args),
        Command::Report(args) => supervised(|| report::main(args)),
        Command::Doctor(args) => doctor::main(args),
        Command::Demo(args) => demo::main(args),
    };
    result.unwrap_or_else(|error| {
        complain(&error);
        ExitCode::from(EXIT_ERROR)
    })
}

/// Runs a command in a child, so that a process is left to say why if it runs out of host memory.
fn supervised(command: impl FnOnce() -> Result<u8>) -> Result<ExitCode> {
    let status = isolate::run(|| Ok(command().inspect_err(complain).unwrap_or(EXIT_ERROR)))?;
    Ok(ExitCode::from(status))
}

fn complain(error: &anyhow::Error) {
    let cause = error.downcast_ref::<io::Error>().map(io::Error::kind);
    if cause != Some(io::ErrorKind::BrokenPipe) {
        eprintln!("vmmpool: {}", escape::text(&format!("{error:#}")));
    }
}
