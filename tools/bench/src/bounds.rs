//! Holds the pool to its recorded figures on each trace. docs/testing.md says when to record again.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use vmmpool_cli::locate;
use vmmpool_cli::size::MIB;

use crate::compare::measure::{Figure, measure};
use crate::compare::{Contender, Setup, Workload, workload};
use crate::machine::Driver;

#[derive(clap::Args)]
pub struct Args {
    /// A folder with bounds.txt. Every trace in it, or in a folder below it, is replayed
    folder: PathBuf,
    /// Write bounds.txt, in place of checking it
    #[arg(long)]
    record: bool,
}

/// Each figure, and the percentage by which it may differ from its record. Replays are
/// deterministic, so the margins are not for noise: they let a harmless change pass.
const FIGURES: [(&str, f64); 3] =
    [("held MiB", 0.5), ("driver memory calls", 2.0), ("smallest device MiB", 0.1)];

/// The figures of each trace, by its name and the rule about streams.
type Records = BTreeMap<(String, String), [u64; FIGURES.len()]>;

pub fn main(args: &Args) -> Result<()> {
    for (name, _) in env::vars_os() {
        if ["VMMPOOL_", "CUDASIM_"].iter().any(|start| name.to_string_lossy().starts_with(start)) {
            // SAFETY: no other thread has started.
            unsafe { env::remove_var(name) };
        }
    }
    let path = args.folder.join("bounds.txt");
    if args.record {
        let text = format(&replay_all(&args.folder)?);
        return fs::write(&path, text).with_context(|| format!("cannot write {}", path.display()));
    }
    let named = || path.display().to_string();
    let recorded = parse(&fs::read_to_string(&path).with_context(named)?).with_context(named)?;
    let faults = faults(&recorded, &replay_all(&args.folder)?);
    ensure!(
        faults.is_empty(),
        "on the stand-in, the pool differs from {}:\n{}\n\
         If that is meant, run `make record-bounds` and commit the file.",
        path.display(),
        faults.join("\n")
    );
    println!("On the stand-in, all {} replays keep within their bounds.", recorded.len());
    Ok(())
}

fn replay_all(folder: &Path) -> Result<Records> {
    let mut records = Records::new();
    for file in workload::files_below(folder)? {
        let place = file.parent().unwrap_or(folder).strip_prefix(folder)?;
        for workload in workload::read(&file, None)? {
            let name = place.join(&workload.name).display().to_string();
            for (rule, stream_bound) in [("ordinary", false), ("stream-bound", true)] {
                let figures = replay(&workload, stream_bound);
                let figures = figures.with_context(|| format!("{name}, {rule}"))?;
                records.insert((name.clone(), rule.to_owned()), figures);
            }
        }
    }
    ensure!(!records.is_empty(), "{} has no trace", folder.display());
    Ok(records)
}

fn replay(workload: &Workload, stream_bound: bool) -> Result<[u64; FIGURES.len()]> {
    let setup = Setup {
        driver: Driver::StandIn,
        library: locate::library()?,
        torch_peer: None,
        stream_bound,
        variable: None,
    };
    let row = measure(&setup, workload, &[Contender::Pool], &[Figure::Smallest], 0)?;
    let roomy = row.roomy(Contender::Pool).context("it does not fit 80 GiB")?;
    let smallest = row.figures[&Contender::Pool].smallest_bytes.context("it fits no device")?;
    Ok([roomy.peak_held_bytes.div_ceil(MIB), roomy.memory_calls, smallest.div_ceil(MIB)])
}

fn format(records: &Records) -> String {
    let mut text = "# The pool's figures on the stand-in driver, not a GPU. `make record-bounds` writes this file.\n\
        # A line has a trace, the rule about streams, and these, each with its margin either way:\n"
        .to_owned();
    for (figure, percent) in FIGURES {
        text += &format!("#   {figure}, {percent}%\n");
    }
    for ((name, rule), figures) in records {
        let numbers = figures.map(|figure| format!(" {figure:7}")).concat();
        text += &format!("{name:32} {rule:12}{numbers}\n");
    }
    text
}

fn parse(text: &str) -> Result<Records> {
    let record = |line: &str| {
        // From the end, since a name may have spaces.
        let mut rest = line.trim_end();
        let mut last_word = || {
            let (before, word) = rest.rsplit_once(' ')?;
            rest = before.trim_end();
            Some(word)
        };
        let mut figures = [0; FIGURES.len()];
        for figure in figures.iter_mut().rev() {
            *figure = last_word()?.parse().ok()?;
        }
        let rule = last_word()?;
        Some(((rest.to_owned(), rule.to_owned()), figures))
    };
    let lines = text.lines().filter(|line| !line.is_empty() && !line.starts_with('#'));
    lines.map(|line| record(line).with_context(|| format!("`{line}` is no record"))).collect()
}

fn faults(recorded: &Records, measured: &Records) -> Vec<String> {
    let mut faults = Vec::new();
    for key @ (name, rule) in recorded.keys().chain(measured.keys()).collect::<BTreeSet<_>>() {
        let mut fault = |what: &str| faults.push(format!("  {name}, {rule}: {what}"));
        let (Some(recorded), Some(measured)) = (recorded.get(key), measured.get(key)) else {
            fault(if recorded.contains_key(key) { "the trace is gone" } else { "has no bounds" });
            continue;
        };
        for (((figure, percent), &was), &is) in FIGURES.iter().zip(recorded).zip(measured) {
            if 100.0 * was.abs_diff(is) as f64 > percent * was as f64 {
                let (way, so) = match is > was {
                    true => ("rose", "WORSE"),
                    false => ("fell", "better, and the bound no longer guards it"),
                };
                fault(&format!("{figure} {way} from {was} to {is}, by over {percent}%: {so}"));
            }
        }
    }
    faults
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_figure_may_move_by_its_margin_and_no_more() {
        let count = |figures| {
            let one = |figures| parse(&format!("a name ordinary {figures}")).unwrap();
            faults(&one("1000 1000 1000"), &one(figures)).len()
        };
        assert_eq!(["1005 1020 1001", "995 980 999"].map(count), [0, 0]);
        assert_eq!(["1006 1021 1002", "994 979 998"].map(count), [3, 3]);
    }
}
