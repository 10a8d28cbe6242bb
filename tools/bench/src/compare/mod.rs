//! Replays traces on the pool and its peers: one driver, the same calls, one run.

mod chart;
mod contender;
pub mod measure;
mod report;
pub mod targets;
mod timing;
pub mod workload;

use std::fs;
use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use vmmpool_cli::locate;

pub use contender::{Contender, Setup};
use measure::Figure;
pub use workload::Workload;

use crate::machine::{self, Driver};

#[derive(clap::Args)]
pub struct Args {
    /// Traces and PyTorch snapshots, or folders of them
    #[arg(required = true)]
    traces: Vec<PathBuf>,
    /// The library built from tools/bench/torch_peer.cpp
    #[arg(long, value_name = "FILE")]
    torch_peer: Option<PathBuf>,
    /// [default: the pool; PyTorch's two with --torch-peer; CUDA's two on a GPU]
    #[arg(long, value_delimiter = ',')]
    allocators: Vec<Contender>,
    /// Give the pool's blocks PyTorch's rule about streams, not that of pool_malloc
    #[arg(long)]
    stream_bound: bool,
    /// Held is always measured
    #[arg(long, value_delimiter = ',', default_value = "held,smallest,tight,empty-cache,time")]
    figures: Vec<Figure>,
    /// Timed replays for each allocator
    #[arg(long, default_value = "7")]
    repeats: NonZeroUsize,
    /// Use the stand-in driver even where there is a GPU
    #[arg(long)]
    stand_in: bool,
    /// Replay only this many events of each trace
    #[arg(long, value_name = "COUNT")]
    events: Option<usize>,
    /// Start no trace after this long
    #[arg(long)]
    seconds: Option<u64>,
    /// Write the figures here
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Write an SVG chart here
    #[arg(long, value_name = "FILE")]
    chart: Option<PathBuf>,
}

impl Args {
    fn contenders(&self, driver: &Driver) -> Vec<Contender> {
        let mut contenders = self.allocators.clone();
        if contenders.is_empty() {
            contenders.push(Contender::Pool);
            if self.torch_peer.is_some() {
                contenders.extend([Contender::Default, Contender::Expandable]);
            }
            // The stand-in does not model how a driver's own allocators behave.
            if !driver.counts_calls() {
                contenders.extend([Contender::Malloc, Contender::MallocAsync]);
            }
        }
        contenders.sort();
        contenders.dedup();
        contenders
    }
}

pub fn main(args: &Args) -> Result<()> {
    let began = Instant::now();
    let files = workload::files(&args.traces)?;
    let setup = Setup {
        driver: if args.stand_in { Driver::StandIn } else { Driver::find() },
        library: locate::library()?,
        torch_peer: args.torch_peer.clone(),
        stream_bound: args.stream_bound,
        variable: None,
    };
    let (contenders, driver) = (args.contenders(&setup.driver), setup.driver.label());
    machine::introduce(&setup.driver);
    if args.stream_bound {
        println!("The pool's blocks are stream-bound, as under PyTorch.");
    }
    if let Some(events) = args.events {
        println!("Only the first {events} events of each trace are replayed.");
    }

    let mut rows = Vec::new();
    for (index, file) in files.iter().enumerate() {
        if index > 0 && args.seconds.is_some_and(|most| began.elapsed().as_secs() >= most) {
            println!("Left out for lack of time: {}", file.display());
            continue;
        }
        for workload in workload::read(file, args.events)? {
            eprintln!("[{}/{}] {}", index + 1, files.len(), workload.name);
            let (figures, repeats) = (&args.figures, args.repeats.get());
            rows.push(measure::measure(&setup, &workload, &contenders, figures, repeats)?);
        }
    }
    ensure!(!rows.is_empty(), "no trace allocates a byte");

    println!();
    report::figures(&rows, &contenders, &args.figures, setup.driver.counts_calls());
    // The targets are for whole traces.
    let whole = args.events.is_none();
    let targets = whole.then(|| targets::judge(&rows, &args.figures));
    if let Some(lines) = &targets {
        report::targets(lines);
    }
    let write = |path: &PathBuf, text: String| {
        fs::write(path, text).with_context(|| format!("cannot write {}", path.display()))
    };
    if let Some(path) = &args.json {
        let all = json!({ "driver": driver, "traces": rows, "targets": targets });
        write(path, format!("{all:#}\n"))?;
    }
    if let Some(path) = &args.chart {
        write(path, chart::draw(&rows, &contenders, driver)?)?;
    }
    Ok(())
}
