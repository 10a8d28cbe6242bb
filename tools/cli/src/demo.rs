//! What `make demo` runs.

use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Result, ensure};
use vmmpool_cli::size::{MIB, show};
use vmmpool_cli::{input, isolate, replay};

use crate::dry_run::{Method, Streams, Target};
use crate::{exercise, replay_command};

const PAIRS: u8 = 8;
const KEPT_BYTES: u64 = 40 * MIB;
const HOLE_BYTES: u64 = 96 * MIB;
const METHOD: Method = Method {
    capacity: None,
    overhead: None,
    device: None,
    streams: Streams::Bound,
    lag: replay::LAG,
};

#[derive(clap::Args)]
pub struct Args {
    #[arg(required = true)]
    traces: Vec<PathBuf>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let gpu = isolate::run(|| {
        let cuda = replay::gpu()?;
        ensure!(cuda.sim().is_none(), "the driver on the loader's path is the stand-in");
        Ok((cuda.device_name(0)?, cuda.mem_info()?.0 as u64))
    });
    match &gpu {
        Ok((name, _)) => println!("Running on a GPU: {name}."),
        Err(why) => println!("Running on the stand-in driver, not a GPU ({why})."),
    }

    println!("\n1. A request larger than any hole, with no room to grow\n");
    let device_bytes = u64::from(PAIRS) * (KEPT_BYTES + HOLE_BYTES);
    let target = if gpu.is_ok() { Target::Gpu } else { Target::StandIn(device_bytes) };
    print!("{}", isolate::run(|| fragmented(target))?);

    println!("\n2. Model workloads, through the C interface, under PyTorch's rule about streams\n");
    let (mut on_gpu, mut on_stand_in) = (Vec::new(), Vec::new());
    for path in args.traces {
        let fits = |free| -> Result<bool> {
            Ok(input::read(&path)?.iter().all(|trace| replay::tight_device(trace.peak().0) < free))
        };
        match &gpu {
            Ok((_, free)) if fits(*free)? => on_gpu.push(path),
            _ => on_stand_in.push(path),
        }
    }
    let mut status = ExitCode::SUCCESS;
    for (files, use_gpu) in [(on_gpu, true), (on_stand_in, false)] {
        if files.is_empty() || status != ExitCode::SUCCESS {
            continue;
        }
        if gpu.is_ok() && !use_gpu {
            println!("\nThese need more memory than the GPU has free:\n");
        }
        let (quick, tight, json) = (true, false, false);
        let args = replay_command::Args { files, method: METHOD, quick, tight, gpu: use_gpu, json };
        status = replay_command::main(args)?.into();
    }
    Ok(status)
}

fn fragmented(target: Target) -> Result<String> {
    let (cuda, mut pool) = METHOD.start(target)?;
    if let Some(sim) = cuda.sim() {
        sim.set("bytes", 1);
    }
    let exercise::Outcome { before, after, request_bytes, checked_bytes } =
        exercise::close_holes(&cuda, &mut pool, PAIRS, KEPT_BYTES, HOLE_BYTES)?;
    ensure!(before.largest_free_bytes < request_bytes, "the pool was not fragmented");
    ensure!(after.moves > before.moves, "the request was served without a view");
    Ok(format!(
        "   The pool holds all it may, {}: {} live, and {} free in {} holes of at most {}.\n   \
         An allocator that cannot map pages again has no place for {}.\n   \
         The pool served it by mapping {} idle pages side by side, and holds {}.\n   \
         No live block moved, and all {} of live bytes read back intact.\n",
        show(before.held_bytes),
        show(before.used_bytes),
        show(before.free_bytes),
        before.free_blocks,
        show(before.largest_free_bytes),
        show(request_bytes),
        after.moves - before.moves,
        show(after.held_bytes),
        show(checked_bytes),
    ))
}
