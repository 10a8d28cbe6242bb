//! Microbenchmarks of the shipped library, on the stand-in driver with its race check off.

mod crowds;
mod driver_calls;
mod host_memory;
pub mod instructions;
mod misses;
mod own_time;
mod warm;

use anyhow::{Context, Result};
use clap::ValueEnum;
use cudasim_api::{Cuda, Sim, Stream};
use vmmpool_cli::locate;

use crate::baseline;
use crate::calls::Calls;
use crate::machine::{self, Driver};

#[derive(clap::Args)]
pub struct Args {
    /// [default: all]
    parts: Vec<Part>,
    /// Few blocks, streams and repeats: shows that it runs, and no time is worth reading
    #[arg(long)]
    quick: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
enum Part {
    Sizes,
    OutsideTheDriver,
    Threads,
    Devices,
    Blocks,
    Instructions,
    Streams,
    Misses,
    Crowds,
    HostMemory,
    DriverCalls,
}

/// How much to do.
#[derive(Clone, Copy)]
struct Scale {
    /// Processes for each figure.
    repeats: usize,
    /// Timed stretches in each.
    stretches: usize,
    live_blocks: &'static [usize],
    streams: &'static [usize],
    /// Of graphs, of live blocks and of heaps.
    crowd: usize,
}

const FULL: Scale = Scale {
    repeats: 5,
    stretches: 101,
    live_blocks: &[1000, 10_000, 100_000, 1_000_000],
    streams: &[1, 10, 100, 1000],
    crowd: 10_000,
};

const QUICK: Scale = Scale {
    repeats: 1,
    stretches: 5,
    live_blocks: &[1000, 10_000],
    streams: &[1, 10, 100],
    crowd: 100,
};

/// What is timed.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Subject {
    Registered,
    Ordinary,
    Baseline,
}

/// A subject, started in this process.
#[derive(Clone, Copy)]
struct Rig {
    subject: Subject,
    cuda: &'static Cuda,
    sim: &'static Sim,
    calls: Calls,
}

impl Rig {
    fn start(subject: Subject) -> Result<Self> {
        let cuda = Driver::StandIn.start(None, false)?;
        Ok(Self {
            subject,
            cuda,
            sim: cuda.sim().context("the driver is not the stand-in")?,
            calls: match subject {
                Subject::Baseline => baseline::CALLS,
                _ => Calls::pool(&locate::library()?)?,
            },
        })
    }

    fn start_with_devices(subject: Subject, devices: u64) -> Result<Self> {
        // The number is set before the driver starts, and the driver stays loaded.
        let cuda = Box::leak(Box::new(Cuda::open(locate::stand_in()?)?));
        cuda.sim().context("the driver is not the stand-in")?.set("devices", devices);
        Self::start(subject)
    }

    fn stream(&self) -> Result<Stream> {
        let stream = self.cuda.stream_create()?;
        if self.subject == Subject::Registered {
            self.calls.register(stream)?;
        }
        Ok(stream)
    }

    /// Gives a stream work that runs until the host waits for it.
    fn make_busy(&self, stream: Stream) -> Result<()> {
        Ok(self.sim.write(stream, 0, 0)?)
    }

    #[inline(always)]
    fn pair(&self, bytes: u64, stream: Stream) -> Result<()> {
        self.calls.give(self.calls.take(bytes, stream)?, stream)
    }
}

/// Makes every request of 16 MiB or more miss while the pool grows, which one in a large page would not.
fn use_even_pages() {
    // SAFETY: each measurement has a process of its own, which has one thread so far.
    unsafe { std::env::set_var("VMMPOOL_PAGE_SIZE", "16M") };
}

pub fn main(args: &Args) -> Result<()> {
    let scale = if args.quick { QUICK } else { FULL };
    machine::introduce(&Driver::StandIn);
    println!();
    for part in Part::value_variants() {
        if !args.parts.is_empty() && !args.parts.contains(part) {
            continue;
        }
        match part {
            Part::Sizes => warm::sizes(scale),
            Part::OutsideTheDriver => own_time::outside_the_driver(scale),
            Part::Threads => warm::threads(scale),
            Part::Devices => own_time::two_devices(scale),
            Part::Blocks => warm::blocks(scale),
            Part::Instructions => instructions::by_blocks(scale),
            Part::Streams => warm::streams(scale).and_then(|()| misses::by_streams(scale)),
            Part::Misses => misses::grow_and_move(scale),
            Part::Crowds => crowds::beside_many(scale),
            Part::HostMemory => host_memory::by_blocks(scale),
            Part::DriverCalls => driver_calls::by_stream(),
        }?;
    }
    Ok(())
}
