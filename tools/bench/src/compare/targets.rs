//! The project's targets, and whether a run meets them.

use serde::Serialize;

use super::Contender::{self, Default, Expandable, Pool};
use super::measure::{Figure, Row};
use crate::table::median;

#[derive(Serialize)]
pub struct Line {
    pub figure: &'static str,
    /// The same in a word or two, as a column's heading.
    pub short: &'static str,
    pub target: &'static str,
    /// `None` if the run lacks the trace, the allocator or the figure.
    pub outcome: Option<Outcome>,
}

#[derive(Serialize)]
pub struct Outcome {
    pub value: String,
    pub detail: String,
    pub holds: bool,
}

/// Compilers' packing problems, not recordings of a job.
fn is_static(row: &Row) -> bool {
    row.name.starts_with("public-static-")
}

fn outcome(value: String, detail: &str, holds: bool) -> Option<Outcome> {
    Some(Outcome { value, detail: detail.to_owned(), holds })
}

/// A trace that does not fit counts as without bound.
fn middle(rows: &[Row], figure: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    median(rows.iter().map(|row| figure(row).unwrap_or(f64::INFINITY)))
}

fn worst<'a>(values: impl Iterator<Item = (&'a Row, Option<f64>)>) -> Option<(&'a str, f64)> {
    let values = values.map(|(row, value)| (row.name.as_str(), value.unwrap_or(f64::INFINITY)));
    values.max_by(|a, b| a.1.total_cmp(&b.1))
}

/// Both sums are over the traces that the pool completes, so that failing one cannot flatter it.
fn sums(rows: &[Row], figure: impl Fn(&Row, Contender) -> Option<f64>) -> Option<(f64, f64)> {
    let both = |row| Some((figure(row, Pool)?, figure(row, Expandable).unwrap_or(0.0)));
    let pairs = rows.iter().filter_map(both);
    pairs.reduce(|a, b| (a.0 + b.0, a.1 + b.1))
}

fn share((ours, theirs): (f64, f64), unit: &str, most: f64) -> Option<Outcome> {
    let detail = format!("{ours:.0}{unit} against {theirs:.0}{unit}");
    let value = if ours == 0.0 { 0.0 } else { ours / theirs };
    outcome(format!("{value:.3} x"), &detail, ours <= most * theirs)
}

pub fn judge(rows: &[Row], wanted: &[Figure]) -> Vec<Line> {
    let ran = |contender| rows.iter().all(|row| row.figures.contains_key(&contender));
    let recorded = || rows.iter().filter(|row| !is_static(row));
    let named = |name| rows.iter().find(|row| row.name == name);
    let mut lines = Vec::new();
    let mut line = |(figure, short, target),
                    (needs, peer): (Figure, Contender),
                    judge: &dyn Fn() -> Option<Outcome>| {
        let measured = (needs == Figure::Held || wanted.contains(&needs)) && ran(Pool) && ran(peer);
        lines.push(Line { figure, short, target, outcome: measured.then(judge).flatten() });
    };

    line(("Held, median", "held", "at most 1.025"), (Figure::Held, Pool), &|| {
        let held = middle(rows, |row| row.held(Pool))?;
        outcome(format!("{held:.4}"), "", held <= 1.025)
    });
    line(
        ("Held, worst trace but the static ones", "worst", "at most expandable's + 0.06"),
        (Figure::Held, Expandable),
        &|| {
            let (name, excess) = worst(recorded().filter_map(|row| {
                let theirs = row.held(Expandable)?;
                Some((row, row.held(Pool).map(|ours| ours - theirs)))
            }))?;
            outcome(format!("{excess:+.3}"), name, excess <= 0.06)
        },
    );
    line(("Held, `llama7b-fsdp`", "fsdp", "at most 1.25"), (Figure::Held, Pool), &|| {
        let held = named("llama7b-fsdp")?.held(Pool).unwrap_or(f64::INFINITY);
        outcome(format!("{held:.3}"), "", held <= 1.25)
    });
    line(
        ("Modelled driver time on 80 GiB, summed", "driver time", "at most 1.1 x expandable's"),
        (Figure::Held, Expandable),
        &|| share(sums(rows, |row, of| Some(row.roomy(of)?.modelled_ms))?, " ms", 1.1),
    );
    line(
        ("Driver memory calls in the last step of `resnet50-train`", "settled", "none"),
        (Figure::Held, Pool),
        &|| {
            let calls = named("resnet50-train")?.roomy(Pool)?.last_step_memory_calls?;
            outcome(calls.to_string(), "", calls == 0)
        },
    );
    line(
        ("Smallest device, median", "smallest", "at most expandable's + 0.003"),
        (Figure::Smallest, Expandable),
        &|| {
            let of = |contender| middle(rows, |row| row.smallest(contender));
            let (ours, theirs) = (of(Pool)?, of(Expandable)?);
            let detail = format!("against {theirs:.4}");
            outcome(format!("{ours:.4}"), &detail, ours <= theirs + 0.003)
        },
    );
    line(
        ("Smallest device, worst trace but the static ones", "worst smallest", "at most 1.03"),
        (Figure::Smallest, Pool),
        &|| {
            let (name, size) = worst(recorded().map(|row| (row, row.smallest(Pool))))?;
            outcome(format!("{size:.3}"), name, size <= 1.03)
        },
    );
    line(
        ("Tight: completes", "tight fits", "wherever expandable does"),
        (Figure::Tight, Expandable),
        &|| {
            let fit = |of| rows.iter().filter(|row| row.tight(of).is_some()).count();
            let lost = |row: &&Row| row.tight(Expandable).is_some() && row.tight(Pool).is_none();
            let lost: Vec<_> = rows.iter().filter(lost).map(|row| &*row.name).collect();
            let detail = match lost.is_empty() {
                true => format!("against {}", fit(Expandable)),
                false => format!("not {}", lost.join(", ")),
            };
            outcome(format!("{} of {}", fit(Pool), rows.len()), &detail, lost.is_empty())
        },
    );
    line(
        ("Tight: modelled driver time, summed", "tight time", "at most 0.4 x expandable's"),
        (Figure::Tight, Expandable),
        &|| share(sums(rows, |row, of| Some(row.tight(of)?.counts?.modelled_ms))?, " ms", 0.4),
    );
    line(
        ("Tight: host stalls, summed", "stalls", "at most 1/50 of expandable's"),
        (Figure::Tight, Expandable),
        &|| {
            let stalls = |row: &Row, of| Some(row.tight(of)?.counts?.host_stalls as f64);
            let (ours, theirs) = sums(rows, stalls)?;
            outcome(ours.to_string(), &format!("against {theirs}"), ours * 50.0 <= theirs)
        },
    );
    let times = || {
        rows.iter().filter_map(|row| {
            let ratio = row.time(Pool)?.warm_ns / row.time(Default)?.warm_ns;
            ratio.is_finite().then_some((row, ratio))
        })
    };
    line(
        ("Warm time an operation, median", "warm", "at most 1/3 of the default's"),
        (Figure::Time, Default),
        &|| {
            let ratio = median(times().map(|(_, ratio)| ratio))?;
            outcome(format!("{ratio:.3} x"), "", ratio <= 1.0 / 3.0)
        },
    );
    line(
        ("Warm time an operation, worst trace", "worst warm", "at most the default's"),
        (Figure::Time, Default),
        &|| {
            let (name, ratio) = worst(times().map(|(row, ratio)| (row, Some(ratio))))?;
            outcome(format!("{ratio:.3} x"), name, ratio <= 1.0)
        },
    );
    lines
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_trace_that_the_pool_fails_does_not_count_against_its_peer() {
        let row = |name: &str| Row { name: name.to_owned(), peak_live: 1, figures: [].into() };
        let rows = ["both", "peer", "pool"].map(row);
        let figure = |row: &Row, of| match (&*row.name, of) {
            ("both" | "pool", Pool) => Some(1.0),
            ("both" | "peer", Expandable) => Some(10.0),
            _ => None,
        };
        assert_eq!(sums(&rows, figure), Some((2.0, 10.0)));
    }
}
