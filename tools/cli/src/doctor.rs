//! `vmmpool doctor`: what the pool finds on this machine, and whether it works there.

use std::env;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::{Context, Result, anyhow, ensure};
use cudasim_api::{Cuda, Stream};
use vmmpool_cli::pool::Pool;
use vmmpool_cli::replay::{self, Allocator};
use vmmpool_cli::size::{GIB, MIB, show};
use vmmpool_cli::snapshot::Snapshot;
use vmmpool_cli::{isolate, locate};

use crate::EXIT_NO;
use crate::exercise::{self, Filled};

#[derive(clap::Args)]
#[command(after_help = "Exit status: 0 if the pool works on every GPU, 1 if it does not or \
    there is none, 2 on an error.")]
pub struct Args {}

pub fn main(Args {}: Args) -> Result<ExitCode> {
    line(
        "library",
        format_args!("{} at {}", Pool::load()?.version(), locate::library()?.display()),
    )?;
    // A child each, so that a crash in a driver is reported too.
    let healthy = match isolate::run(driver) {
        Ok(devices) => {
            let mut healthy = true;
            for device in 0..devices {
                let last = device + 1 == devices;
                healthy &= passed(isolate::run(|| examine(&Cuda::load()?, device, last)))?;
            }
            healthy
        }
        Err(error) => {
            line("problem", format_args!("{error:#}"))?;
            line("stand-in", "replay and report need no GPU. This is what they run on:")?;
            passed(isolate::run(|| examine(&replay::stand_in(80 * GIB, replay::LAG)?, 0, true)))?;
            false
        }
    };
    Ok(if healthy { ExitCode::SUCCESS } else { ExitCode::from(EXIT_NO) })
}

fn line(label: &str, text: impl std::fmt::Display) -> io::Result<()> {
    writeln!(io::stdout(), "{label:<11}{text}")
}

fn passed(result: Result<()>) -> io::Result<bool> {
    if let Err(error) = &result {
        line("  FAILED", format_args!("{error:#}"))?;
    }
    Ok(result.is_ok())
}

/// Shows the driver and returns how many devices it has.
fn driver() -> Result<i32> {
    let cuda = Cuda::load().context("there is no usable CUDA driver (12.0 or later)")?;
    let version = cuda.driver_version()?;
    let which = if cuda.sim().is_some() { " (the stand-in, not a GPU)" } else { "" };
    line("driver", format_args!("CUDA {}.{}{which}", version / 1000, version % 1000 / 10))?;
    cuda.init()
        .map_err(|error| anyhow!("the driver does not start: {}", cuda.error_name(error)))?;
    let devices = cuda.device_count()?;
    ensure!(devices > 0, "the driver finds no device");
    Ok(devices)
}

fn examine(cuda: &Cuda, device: i32, show_settings: bool) -> Result<()> {
    // A job would write these files. The self-test must not.
    let files = replay::RECORDING.map(|name| Some((name.into(), env::var(name).ok()?)));
    // SAFETY: the process has just been forked, and no driver has been started in it.
    unsafe { replay::silence_recording() };
    if let Some(sim) = cuda.sim() {
        sim.set("bytes", 1);
    }
    cuda.use_device(device)?;
    let (free, total) = cuda.mem_info()?;
    let (name, free, total) = (cuda.device_name(device)?, show(free as u64), show(total as u64));
    line(&format!("device {device}"), format_args!("{name}, {total}, {free} free"))?;

    let mut pool = Pool::load()?;
    pool.device = device;
    let first = Filled::new(cuda, &mut pool, Stream::NULL, 4096, 1)?;
    let mut snapshot = pool.snapshot()?;
    let named = files.into_iter().flatten().filter(|(_, file)| !file.is_empty());
    snapshot.settings.extend(named);
    let described = snapshot.devices.first().context("the pool does not list the device")?;
    line("  back end", &described.backend)?;
    if described.backend == "pages" {
        line("  page", show(described.page_bytes))?;
    }
    let tested = first
        .check_and_free(cuda, &mut pool, Stream::NULL)
        .and_then(|()| self_test(cuda, &mut pool, &snapshot));
    if let Ok(what) = &tested {
        line("  passed", what)?;
    }
    if show_settings {
        for (index, (name, value)) in snapshot.settings.iter().enumerate() {
            line(if index == 0 { "settings" } else { "" }, format_args!("{name:<25} {value}"))?;
        }
    }
    tested.map(drop)
}

/// Returns what was checked.
fn self_test(cuda: &Cuda, pool: &mut Pool, snapshot: &Snapshot) -> Result<String> {
    let mut checked = String::from("write and read back, reuse across streams, trim");
    for value in [2, 3] {
        let stream = cuda.stream_create()?;
        Filled::new(cuda, pool, stream, 3 * MIB, value)?.check_and_free(cuda, pool, stream)?;
    }
    trim(pool)?;

    let device = &snapshot.devices[0];
    // Smaller blocks would be kept together, and leave no holes.
    let page = device.page_bytes.max(50 * MIB);
    let room = device.stats.limit_bytes.min(cuda.mem_info()?.0 as u64);
    if device.backend == "pages" && room / 16 >= page {
        let outcome = exercise::close_holes(cuda, pool, 3, page, 3 * page)?;
        let moves = outcome.after.moves - outcome.before.moves;
        ensure!(
            pool.snapshot()?.devices[0].backend == "pages",
            "the driver fails to map pages, so the pool serves slabs and closes no holes. \
             VMMPOOL_LOG=warn names the call"
        );
        trim(pool)?;
        checked += &format!(", closing holes ({moves} pages mapped side by side)");
    }
    Ok(checked)
}

fn trim(pool: &mut Pool) -> Result<()> {
    pool.trim(0)?;
    let held = pool.stats()?.held_bytes;
    ensure!(held == 0, "{} is still held after a trim", show(held));
    Ok(())
}
