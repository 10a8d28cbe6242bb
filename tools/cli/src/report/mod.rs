//! `vmmpool report`: one HTML page that says where the memory went.

mod chart;
mod finding;
mod headline;
mod html;
mod map;
mod page;
mod verdict;

use std::fs;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::{Context, Result, ensure};
use vmmpool_cli::input::{self, Input, Stacks};

use crate::dry_run::Method;
use finding::Finding;

#[derive(clap::Args)]
#[command(after_help = "VMMPOOL_* settings apply to the replay.\n\
    Exit status: 0 once the page is written, whatever it says; 2 on an error.")]
pub struct Args {
    /// A trace, a PyTorch memory snapshot or a pool snapshot, plain or gzipped
    file: PathBuf,
    /// The page to write [default: the file's name with .html added, in the current folder]
    #[arg(short, long, value_name = "PAGE")]
    output: Option<PathBuf>,
    #[command(flatten)]
    method: Method,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let name = args.file.file_name().unwrap_or_default().to_string_lossy();
    let output = args.output.unwrap_or_else(|| format!("{name}.html").into());
    let input = input::read_any(&args.file, Stacks::Read)?;
    ensure!(
        output.canonicalize().ok() != Some(args.file.canonicalize().unwrap_or_default()),
        "the page would replace {}: give another --output",
        args.file.display()
    );
    let findings = match input {
        Input::History(traces) => args.method.select(traces).and_then(|traces| {
            traces.iter().map(|trace| Finding::of_trace(trace, &args.method)).collect()
        }),
        Input::Snapshot(snapshot) => Finding::of_snapshot(snapshot, &args.method),
    };
    let findings = findings.with_context(|| args.file.display().to_string())?;
    fs::write(&output, page::render(&name, &findings))
        .with_context(|| format!("cannot write {}", output.display()))?;
    let mut out = io::stdout();
    for finding in &findings {
        writeln!(out, "device {}: {}", finding.device, verdict::judge(finding).headline)?;
        for caveat in verdict::caveats(finding) {
            writeln!(out, "  {caveat}")?;
        }
        if let Some(heaps) = finding.heap_table() {
            heaps.print(&mut out)?;
        }
    }
    writeln!(out, "Wrote {}", output.display())?;
    Ok(ExitCode::SUCCESS)
}
