//! Shows how the targets' figures move with each constant of src/tuning.rs.

use std::fs;
use std::path::PathBuf;

use anyhow::{Context, Result, bail, ensure};

use crate::compare::measure::{Figure, Row, measure};
use crate::compare::{Contender, Setup, targets, workload};
use crate::machine::Driver;
use crate::table::Table;

#[derive(clap::Args)]
pub struct Args {
    /// Traces and PyTorch snapshots, or folders of them
    #[arg(required = true)]
    traces: Vec<PathBuf>,
    /// libvmmpool.so, built with `--features sweep`
    #[arg(long, value_name = "FILE")]
    library: PathBuf,
    /// The tuning.rs that it was built from
    #[arg(long, value_name = "FILE")]
    tuning: PathBuf,
    /// The library built from tools/bench/torch_peer.cpp
    #[arg(long, value_name = "FILE")]
    torch_peer: PathBuf,
    /// Give the pool's blocks PyTorch's rule about streams, not that of pool_malloc
    #[arg(long)]
    stream_bound: bool,
    /// Sweep only this constant, over these values if any are given. May be repeated
    #[arg(long, value_name = "NAME[=A,B,...]")]
    vary: Vec<String>,
    /// Held is always measured, and time never
    #[arg(long, value_delimiter = ',', default_value = "held,tight")]
    figures: Vec<Figure>,
}

/// The `name = number;` lines of the file's `constants!` block.
fn constants(source: &str) -> Result<Vec<(&str, f64)>> {
    let (_, block) = source.split_once("\nconstants! {").context("it has no constants! block")?;
    let lines = block.lines().take_while(|line| !line.starts_with('}')).map(str::trim);
    let definitions = lines.filter(|line| !line.is_empty() && !line.starts_with("//"));
    let parse = |line| {
        let (name, rest) = str::split_once(line, '=')?;
        let number = rest.split_once(';')?.0.trim().replace('_', "");
        Some((name.trim(), number.parse().ok()?))
    };
    definitions
        .map(|line| parse(line).with_context(|| format!("`{line}` is not `name = number;`")))
        .collect()
}

/// From half the default to twice it. Of a ratio near 1, it is the distance from 1 that matters.
fn around(default: f64) -> Vec<f64> {
    let near_one = default != 1.0 && (default - 1.0).abs() < 0.2;
    let origin = if near_one { 1.0 } else { 0.0 };
    // Counts stay whole, and sizes in MiB stay multiples of the driver's granularity.
    let steps_a_unit = if default >= 8.0 { 0.5 } else { 10_000.0 };
    let scaled = |factor: f64| origin + (default - origin) * factor;
    let values = [0.5, 0.75, 1.5, 2.0].map(scaled);
    values.map(|value| (value * steps_a_unit).round() / steps_a_unit).to_vec()
}

/// Each change to try, as a constant's name and its value.
fn trials<'a>(constants: &[(&'a str, f64)], vary: &[String]) -> Result<Vec<(&'a str, f64)>> {
    let all: Vec<_> = constants.iter().map(|(name, _)| name.to_string()).collect();
    let mut trials = Vec::new();
    for choice in if vary.is_empty() { &all } else { vary } {
        let (asked, list) = choice.split_once('=').unwrap_or((choice, ""));
        let is_asked = |(name, _): &&(&str, f64)| name.eq_ignore_ascii_case(asked.trim());
        let Some(&(name, default)) = constants.iter().find(is_asked) else {
            bail!("there is no constant `{asked}`; there are {}", all.join(", "));
        };
        let mut values = match list {
            "" => around(default),
            _ => (list.split(',').map(|value| value.trim().parse()).collect::<Result<_, _>>())
                .with_context(|| format!("`{list}` is not a list of numbers"))?,
        };
        values.push(default);
        values.sort_by(f64::total_cmp);
        values.dedup();
        trials.extend(values.into_iter().map(|value| (name, value)));
    }
    Ok(trials)
}

pub fn main(args: &Args) -> Result<()> {
    let named = || args.tuning.display().to_string();
    let source = fs::read_to_string(&args.tuning).with_context(named)?;
    let constants = constants(&source).with_context(named)?;
    let trials = trials(&constants, &args.vary)?;
    let library = fs::read(&args.library).with_context(|| args.library.display().to_string())?;
    ensure!(
        library.windows(13).any(|bytes| bytes == b"VMMPOOL_TUNE_"),
        "{} was built without `--features sweep`, so no constant would change",
        args.library.display()
    );
    let mut figures = args.figures.clone();
    figures.retain(|&figure| figure != Figure::Time);
    let mut setup = Setup {
        driver: Driver::StandIn,
        library: args.library.clone(),
        torch_peer: Some(args.torch_peer.clone()),
        stream_bound: args.stream_bound,
        variable: None,
    };

    let files = workload::files(&args.traces)?;
    let mut results: Vec<Vec<Row>> = vec![Vec::new(); trials.len()];
    for (index, file) in files.iter().enumerate() {
        for workload in workload::read(file, None)? {
            eprintln!("[{}/{}] {}", index + 1, files.len(), workload.name);
            setup.variable = None;
            let all = [Contender::Pool, Contender::Default, Contender::Expandable];
            let defaults = measure(&setup, &workload, &all, &figures, 0)?;
            for (trial @ &(name, value), rows) in trials.iter().zip(&mut results) {
                let mut row = defaults.clone();
                if !constants.contains(trial) {
                    let variable = format!("VMMPOOL_TUNE_{}", name.to_uppercase());
                    setup.variable = Some((variable, value.to_string()));
                    let changed = measure(&setup, &workload, &all[..1], &figures, 0);
                    row.figures
                        .extend(changed.with_context(|| format!("{name} = {value}"))?.figures);
                }
                rows.push(row);
            }
        }
    }

    let judged: Vec<_> = results.iter().map(|rows| targets::judge(rows, &figures)).collect();
    let measured = |column: &usize| judged.iter().any(|lines| lines[*column].outcome.is_some());
    let first = judged.first().context("there is no constant to sweep")?;
    let columns: Vec<_> = (0..first.len()).filter(measured).collect();
    let headings = columns.iter().map(|&column| first[column].short);
    let title = format!("Sweep on {}; ! marks a missed target", setup.driver.label());
    let mut table = Table::new(&title, ["Constant"].into_iter().chain(headings));
    for (trial @ (name, value), lines) in trials.iter().zip(&judged) {
        let cells = columns.iter().map(|&column| match &lines[column].outcome {
            Some(found) => format!("{}{}", found.value, if found.holds { "" } else { " !" }),
            None => "-".to_owned(),
        });
        let note = if constants.contains(trial) { " (default)" } else { "" };
        table.row(format!("{name} = {value}{note}"), cells);
    }
    println!("{table}");
    for line in columns.iter().map(|&column| &first[column]) {
        println!("- {}: {}; {}", line.short, line.figure, line.target);
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn reads_every_constant_of_the_library() {
        let source = include_str!("../../../src/tuning.rs");
        let constants = constants(source).unwrap();
        assert!(constants.iter().any(|&(name, _)| name == "first_page_mib"));
        assert!(trials(&constants, &[]).unwrap().len() > 2 * constants.len());
    }

    #[test]
    fn sweeps_a_ratio_by_its_distance_from_one() {
        assert_eq!(around(1.02), [1.01, 1.015, 1.03, 1.04]);
        assert_eq!(around(24.0), [12.0, 18.0, 36.0, 48.0]);
    }

    #[test]
    fn names_the_constants_when_asked_for_another() {
        let error = trials(&[("slack", 1.02)], &["slak=1".to_owned()]).unwrap_err();
        assert!(error.to_string().contains("there are slack"), "{error}");
    }
}
