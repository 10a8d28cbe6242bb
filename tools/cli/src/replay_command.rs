//! `vmmpool replay`: whether each recorded job fits, and what it costs.

use std::cmp::Reverse;
use std::fmt::Display;
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Serialize;
use vmmpool_cli::escape;
use vmmpool_cli::heap::{self, Heap};
use vmmpool_cli::input::{File, Input};
use vmmpool_cli::replay::{self, DriverCounts};
use vmmpool_cli::size::show;
use vmmpool_cli::stats::Stats;
use vmmpool_cli::trace::{Event, Trace};

use crate::dry_run::{Method, Outcome, Search, Target};
use crate::gather::gather;
use crate::heap_table::{HeapTable, Sizes};
use crate::remedies::Remedies;
use crate::room::{Room, Source};
use crate::{EXIT_ERROR, EXIT_NO, table};

#[derive(clap::Args)]
#[command(after_help = "VMMPOOL_* settings apply to the replay.\n\
    Exit status: 0 if everything fits, 1 if something does not, 2 on an error.")]
pub struct Args {
    /// Traces, PyTorch's snapshots or profiles, RMM's logs, or folders or zip files of them
    #[arg(required = true, value_name = "FILE")]
    pub files: Vec<PathBuf>,
    #[command(flatten)]
    pub method: Method,
    /// Do not search for the smallest device that fits
    #[arg(long)]
    pub quick: bool,
    /// Replay on a device of 1.03 x the peak of live bytes + 96 MiB
    #[arg(long, conflicts_with_all = ["capacity", "gpu"])]
    pub tight: bool,
    /// Replay on the first GPU, not the stand-in; what --capacity leaves is then the pool's limit
    #[arg(long, conflicts_with = "lag")]
    pub gpu: bool,
    /// Print a line of JSON for each file and device
    #[arg(long)]
    pub json: bool,
}

/// One device of one file. These are the names in `--json`.
#[derive(Serialize)]
struct Row {
    file: String,
    device: u32,
    ran_on: &'static str,
    card_bytes: Option<u64>,
    overhead_bytes: u64,
    capacity_bytes: u64,
    fits: bool,
    margin_bytes: Option<u64>,
    thin_margin: bool,
    failure: Option<String>,
    /// What the whole job needs, also when the replay stopped early.
    peak_live_bytes: u64,
    smallest_device_bytes: Option<u64>,
    /// The heap whose own limit keeps the job from fitting.
    limiting_heap: Option<String>,
    pytorch_peak_reserved_bytes: Option<u64>,
    remedies: Option<Remedies>,
    caveats: Vec<String>,
    recorded_failures: usize,
    recorded_failures_served: u64,
    ends_out_of_memory: bool,
    operation_ns: u64,
    #[serde(flatten)]
    stats: Stats,
    driver: Option<DriverCounts>,
    heaps: Vec<Heap>,
    #[serde(skip)]
    name: String,
    #[serde(skip)]
    held_bytes: u64,
    #[serde(skip)]
    room: Room,
}

pub fn main(args: Args) -> Result<u8> {
    let mut out = io::stdout();
    let mut rows = Vec::new();
    let mut status = 0;
    for path in &args.files {
        let mut gathered = gather(path, args.method.device, |file, input| args.file(file, input));
        if gathered.files > 1 {
            gathered.results.sort_by_key(|row| Reverse(row.severity()));
        }
        if !gathered.errors.is_empty() {
            status = EXIT_ERROR;
        }
        for row in gathered.results {
            if args.json {
                writeln!(out, "{}", escape::json(&serde_json::to_string(&row)?))?;
            }
            rows.push(row);
        }
    }
    if !args.json && !rows.is_empty() {
        print(&mut out, &rows)?;
    }
    if rows.iter().any(|row| !row.fits) {
        status = status.max(EXIT_NO);
    }
    Ok(status)
}

impl Args {
    fn file(&self, file: &File, input: Input) -> Result<Vec<Row>> {
        let traces = input.history()?;
        let several = traces.len() > 1;
        self.method.select(traces)?.iter().map(|trace| self.row(file, trace, several)).collect()
    }

    fn row(&self, file: &File, trace: &Trace, several: bool) -> Result<Row> {
        let peak_live_bytes = trace.peak().0;
        let target = match (self.gpu, self.tight) {
            (true, _) => Target::Gpu,
            (_, true) => Target::StandIn(replay::tight_device(peak_live_bytes)),
            _ => self.method.stand_in(trace),
        };
        let outcome = self.method.run(trace, target)?;
        let Search { smallest_device_bytes, limiting_heap } = if self.quick || self.gpu {
            Search { smallest_device_bytes: None, limiting_heap: outcome.limiting_heap.clone() }
        } else {
            self.method.search(trace, &outcome)?
        };
        let room = match self.gpu || self.tight {
            true => Room { bytes: outcome.capacity_bytes, source: Source::Assumed },
            false => self.method.room(trace),
        };
        let room = self.method.card().unwrap_or(room);
        let remedies = match self.quick || self.gpu {
            true => None,
            false => Remedies::of(trace, smallest_device_bytes, room, self.method.lag)?,
        };
        let refusals = trace.events.iter().filter(|event| matches!(event, Event::Refused(_)));
        let name = Path::new(&file.path).file_name().unwrap_or_default().to_string_lossy();
        let name = escape::text(file.member.as_deref().unwrap_or(&name));
        let name = name.trim_end_matches(".gz").trim_end_matches(".trace");
        let (fits, held_bytes) = (outcome.fits(), outcome.held_bytes());
        let Outcome { run, stats, capacity_bytes, failure, heaps, .. } = outcome;
        Ok(Row {
            file: file.path.clone(),
            device: trace.device,
            ran_on: if run.driver.is_some() { "stand-in" } else { "gpu" },
            card_bytes: room.card_bytes(),
            overhead_bytes: room.overhead_bytes(),
            capacity_bytes,
            fits,
            margin_bytes: smallest_device_bytes.filter(|_| fits).and_then(|it| room.margin(it)),
            thin_margin: fits && room.is_thin(smallest_device_bytes.unwrap_or(peak_live_bytes)),
            failure,
            peak_live_bytes,
            smallest_device_bytes,
            limiting_heap: limiting_heap.map(|heap| heap.name),
            pytorch_peak_reserved_bytes: trace.peak_reserved(),
            remedies,
            caveats: trace.recorded.caveats.clone(),
            recorded_failures: refusals.count(),
            recorded_failures_served: run.served_refusals,
            ends_out_of_memory: trace.fatal_request().is_some(),
            operation_ns: run.operation_ns,
            stats,
            driver: run.driver,
            heaps,
            name: if several { format!("{name}, device {}", trace.device) } else { name.into() },
            held_bytes,
            room,
        })
    }
}

impl Row {
    /// The greater, the worse.
    fn severity(&self) -> impl Ord + use<> {
        let need = self.smallest_device_bytes.unwrap_or(self.peak_live_bytes);
        (!self.fits, self.ends_out_of_memory, need)
    }

    fn cells(&self) -> Vec<(&'static str, Option<String>)> {
        let against_live = |bytes: u64| {
            format!("{} {:.3}x", show(bytes), bytes as f64 / self.peak_live_bytes.max(1) as f64)
        };
        let driver = self.driver.as_ref();
        let fits = match (self.fits, self.thin_margin) {
            (true, false) => "yes",
            (true, true) => "barely",
            (false, _) => "NO",
        };
        vec![
            ("", Some(self.name.clone())),
            ("card", self.card_bytes.filter(|_| self.overhead_bytes > 0).map(show)),
            ("device", Some(show(self.capacity_bytes))),
            ("fits", Some(fits.into())),
            ("live", Some(show(self.peak_live_bytes))),
            ("held", self.fits.then(|| against_live(self.held_bytes))),
            ("smallest device", self.smallest_device_bytes.map(against_live)),
            ("PyTorch reserved", self.pytorch_peak_reserved_bytes.map(against_live)),
            ("moves", Some(self.stats.moves.to_string())),
            ("stalls", Some(driver.map_or(self.stats.host_stalls, |d| d.host_stalls).to_string())),
            ("driver ms", driver.map(|driver| format!("{:.0}", driver.modelled_ms))),
            ("last step", driver.and_then(|d| d.last_step_memory_calls).map(|n| n.to_string())),
            ("ns/op", Some(self.operation_ns.to_string())),
        ]
    }

    fn remark(&self) -> Option<String> {
        let (failures, served) = (self.recorded_failures, self.recorded_failures_served);
        match &self.failure {
            Some(message) => Some(format!("does not fit: {message}")),
            None if self.ends_out_of_memory => Some(
                "ran out of memory when recorded. The pool gets past this request; what the job \
                 would have asked for next is unknown."
                    .into(),
            ),
            None if failures > 0 => Some(format!(
                "went on after failed requests when recorded. The pool serves {served} of those \
                 {failures}."
            )),
            None => None,
        }
    }
}

/// Prints nothing if there are no lines.
fn list(
    out: &mut impl Write,
    heading: &str,
    row: &Row,
    lines: impl Iterator<Item: Display>,
) -> Result<()> {
    for (index, line) in lines.enumerate() {
        if index == 0 {
            writeln!(out, "\n{heading} {}:", row.name)?;
        }
        writeln!(out, "  {}", escape::text(&line.to_string()))?;
    }
    Ok(())
}

fn print(out: &mut impl Write, rows: &[Row]) -> Result<()> {
    table::print(out, &rows.iter().map(Row::cells).collect::<Vec<_>>())?;
    writeln!(out, "\nSizes are peaks, and ratios are to live bytes.")?;
    let mut drivers = rows.iter().filter_map(|row| row.driver).peekable();
    if drivers.peek().is_some() {
        writeln!(
            out,
            "This ran on the stand-in driver, not a GPU, and \"driver ms\" is modelled."
        )?;
    }
    if drivers.any(|driver| driver.last_step_memory_calls.is_some()) {
        writeln!(
            out,
            "\"last step\" is the number of driver memory calls in the job's last step."
        )?;
    }
    if let Some(allowance) = rows.first().and_then(|row| row.room.allowance()) {
        writeln!(out, "{allowance}\n\"device\" and \"smallest device\" are the pool's part.")?;
    }
    for row in rows {
        if let Some(remark) = row.remark() {
            writeln!(out, "\n{} {remark}", row.name)?;
        }
        if let Some(name) = row.limiting_heap.as_deref().map(heap::quoted) {
            writeln!(out, "No larger device would fit it: the limit of heap {name} is too low.")?;
        }
        let needed = row.smallest_device_bytes.unwrap_or(row.peak_live_bytes);
        let thin = row.room.thin_warning(needed).filter(|_| row.fits);
        list(out, "Take care with", row, thin.iter().chain(&row.caveats))?;
        list(out, "Remedies for", row, row.remedies.iter().flat_map(Remedies::sentences))?;
        if let Some(heaps) = HeapTable::new(&row.heaps, Sizes::Peak, row.limiting_heap.as_deref()) {
            let until = if row.fits { "" } else { ", up to the failure" };
            writeln!(out, "\nThe heaps of {}{until}:", row.name)?;
            heaps.print(out)?;
        }
    }
    Ok(())
}
