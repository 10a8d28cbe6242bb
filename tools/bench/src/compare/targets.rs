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
fn middle(rows: &[&Row], figure: impl Fn(&Row) -> Option<f64>) -> Option<f64> {
    median(rows.iter().map(|row| figure(row).unwrap_or(f64::INFINITY)))
}

fn worst<'a>(values: impl Iterator<Item = (&'a Row, Option<f64>)>) -> Option<(&'a str, f64)> {
    let values = values.map(|(row, value)| (row.name.as_str(), value.unwrap_or(f64::INFINITY)));
    values.max_by(|a, b| a.1.total_cmp(&b.1))
}

/// The most by which the pool's figure exceeds the best of its peers', on traces that a peer fits.
fn excess(
    rows: &[&Row],
    figure: fn(&Row, Contender) -> Option<f64>,
    peers: &[Contender],
    most: f64,
) -> Option<Outcome> {
    let (name, excess) = worst(rows.iter().filter_map(|&row| {
        let theirs = peers.iter().filter_map(|&peer| figure(row, peer)).reduce(f64::min)?;
        Some((row, figure(row, Pool).map(|ours| ours - theirs)))
    }))?;
    outcome(format!("{excess:+.4}"), name, excess <= most)
}

/// The pool's summed time over a peer's. Both sums are over the traces that both complete, so that
/// failing one cannot flatter either.
fn time_share(
    rows: &[&Row],
    milliseconds: impl Fn(&Row, Contender) -> Option<f64>,
    peer: Contender,
    most: f64,
) -> Option<Outcome> {
    let pairs = rows.iter().filter_map(|row| milliseconds(row, Pool).zip(milliseconds(row, peer)));
    let (ours, theirs) = pairs.reduce(|a, b| (a.0 + b.0, a.1 + b.1))?;
    let detail = format!("{ours:.0} ms against {theirs:.0} ms");
    let value = if ours == 0.0 { 0.0 } else { ours / theirs };
    outcome(format!("{value:.3} x"), &detail, ours <= most * theirs)
}

fn tight_ms(row: &Row, of: Contender) -> Option<f64> {
    Some(row.tight(of)?.counts?.modelled_ms)
}

fn tight_stalls(row: &Row, of: Contender) -> Option<u64> {
    Some(row.tight(of)?.counts?.host_stalls)
}

pub fn judge(all: &[Row], wanted: &[Figure]) -> Vec<Line> {
    let ran = |contender: &Contender| all.iter().all(|row| row.figures.contains_key(contender));
    let (survivors, rows): (Vec<_>, Vec<_>) = all.iter().partition(|row| row.is_survivors());
    let only = |keep: fn(&Row) -> bool| -> Vec<_> {
        rows.iter().copied().filter(|row| keep(row)).collect()
    };
    let named = |name| rows.iter().find(|row| row.name == name);
    let mut lines = Vec::new();
    let mut line = |(figure, short, target),
                    (needs, peers): (Figure, &[Contender]),
                    judge: &dyn Fn() -> Option<Outcome>| {
        let asked = needs == Figure::Held || wanted.contains(&needs);
        let measured = asked && ran(&Pool) && peers.iter().all(ran);
        lines.push(Line { figure, short, target, outcome: measured.then(judge).flatten() });
    };

    line(("Held, median", "held", "at most 1.02"), (Figure::Held, &[]), &|| {
        let held = middle(&rows, |row| row.held(Pool))?;
        outcome(format!("{held:.4}"), "", held <= 1.02)
    });
    line(
        ("Held, worst trace but the static ones", "worst", "at most expandable's + 0.06"),
        (Figure::Held, &[Expandable]),
        &|| excess(&only(|row| !is_static(row)), Row::held, &[Expandable], 0.06),
    );
    line(("Held, `llama7b-fsdp`", "fsdp", "at most 1.20"), (Figure::Held, &[]), &|| {
        let held = named("llama7b-fsdp")?.held(Pool).unwrap_or(f64::INFINITY);
        outcome(format!("{held:.3}"), "", held <= 1.20)
    });
    line(
        ("Modelled driver time on 80 GiB, summed", "driver time", "at most the default's"),
        (Figure::Held, &[Default]),
        &|| time_share(&rows, |row, of| Some(row.roomy(of)?.modelled_ms), Default, 1.0),
    );
    line(
        ("The same with `empty_cache` at each step", "empty_cache", "at most 2 x the default's"),
        (Figure::EmptyCache, &[Default]),
        &|| {
            let share = time_share(&rows, Row::empty_cache_ms, Default, 2.0)?;
            let (name, ratio) = worst(rows.iter().filter_map(|&row| {
                let theirs = row.empty_cache_ms(Default)?;
                Some((row, row.empty_cache_ms(Pool).map(|ours| ours / theirs)))
            }))?;
            let detail = format!("{}; {ratio:.1} x on {name}", share.detail);
            outcome(share.value, &detail, share.holds && ratio.is_finite())
        },
    );
    line(
        ("Driver memory calls in the last step of `resnet50-train`", "settled", "none"),
        (Figure::Held, &[]),
        &|| {
            let calls = named("resnet50-train")?.roomy(Pool)?.last_step_memory_calls?;
            outcome(calls.to_string(), "", calls == 0)
        },
    );
    line(
        ("Smallest device, median", "smallest", "at most 1.004"),
        (Figure::Smallest, &[]),
        &|| {
            let size = middle(&rows, |row| row.smallest(Pool))?;
            outcome(format!("{size:.4}"), "", size <= 1.004)
        },
    );
    line(
        ("Smallest device, worst trace", "worst smallest", "at most expandable's + 0.002"),
        (Figure::Smallest, &[Expandable]),
        &|| excess(&rows, Row::smallest, &[Expandable], 0.002),
    );
    line(
        ("Smallest device, worst of `survivors`", "survivors", "at most the better peer's + 0.02"),
        (Figure::Smallest, &[Default, Expandable]),
        &|| excess(&survivors, Row::smallest, &[Default, Expandable], 0.02),
    );
    line(("Tight: completes", "tight fits", "every trace"), (Figure::Tight, &[]), &|| {
        let lost = only(|row| row.tight(Pool).is_none());
        let lost: Vec<_> = lost.iter().map(|row| format!("not {}", row.name)).collect();
        let fit = format!("{} of {}", rows.len() - lost.len(), rows.len());
        outcome(fit, &lost.join(", "), lost.is_empty()).filter(|_| !rows.is_empty())
    });
    line(
        (
            "Tight: modelled driver time, summed where expandable fits",
            "tight time",
            "at most 0.4 x expandable's",
        ),
        (Figure::Tight, &[Expandable]),
        &|| time_share(&rows, tight_ms, Expandable, 0.4),
    );
    line(
        (
            "The same where expandable stalls fewer than 100 times",
            "few stalls",
            "at most 1.1 x expandable's",
        ),
        (Figure::Tight, &[Expandable]),
        &|| {
            let seldom = only(|row| tight_stalls(row, Expandable).is_some_and(|count| count < 100));
            time_share(&seldom, tight_ms, Expandable, 1.1)
        },
    );
    line(("Tight: host stalls, summed", "stalls", "at most 10"), (Figure::Tight, &[]), &|| {
        let stalls = rows.iter().filter_map(|row| tight_stalls(row, Pool)).reduce(|a, b| a + b)?;
        outcome(stalls.to_string(), "", stalls <= 10)
    });
    let times = || {
        rows.iter().filter_map(|&row| {
            let ratio = row.time(Pool)?.warm_ns / row.time(Default)?.warm_ns;
            ratio.is_finite().then_some((row, ratio))
        })
    };
    line(
        ("Warm time an operation, median", "warm", "at most 0.3 x the default's"),
        (Figure::Time, &[Default]),
        &|| {
            let ratio = median(times().map(|(_, ratio)| ratio))?;
            outcome(format!("{ratio:.3} x"), "", ratio <= 0.3)
        },
    );
    line(
        ("Warm time an operation, worst trace", "worst warm", "at most the default's"),
        (Figure::Time, &[Default]),
        &|| {
            let (name, ratio) = worst(times().map(|(row, ratio)| (row, Some(ratio))))?;
            outcome(format!("{ratio:.3} x"), name, ratio <= 1.0)
        },
    );
    lines
}

#[cfg(test)]
mod tests {
    use vmmpool_cli::replay::DriverCounts;

    use super::super::measure::{Completed, Figures};
    use super::*;

    /// The figures are the pool's, the default's and expandable's.
    fn row(name: &str, figures: [Figures; 3]) -> Row {
        let figures = [Pool, Default, Expandable].into_iter().zip(figures).collect();
        Row { name: name.to_owned(), peak_live: 1000, figures }
    }

    fn fails() -> Figures {
        Figures::default()
    }

    fn smallest(bytes: u64) -> Figures {
        Figures { smallest_bytes: Some(bytes), ..fails() }
    }

    fn tight(modelled_ms: f64, host_stalls: u64) -> Figures {
        let counts = DriverCounts {
            peak_held_bytes: 0,
            modelled_ms,
            host_stalls,
            memory_calls: 0,
            last_step_memory_calls: None,
        };
        Figures { tight: Some(Completed { held_bytes: 0, counts: Some(counts) }), ..fails() }
    }

    fn judged(rows: &[Row], short: &str) -> String {
        let lines = judge(rows, &[Figure::Smallest, Figure::Tight]);
        let found = lines.into_iter().find(|line| line.short == short).unwrap().outcome.unwrap();
        format!("{}, {}", found.value, if found.holds { "met" } else { "missed" })
    }

    #[test]
    fn times_are_summed_where_both_fit_and_stalls_wherever_the_pool_does() {
        let rows = [
            row("both", [tight(1.0, 5), fails(), tight(10.0, 0)]),
            row("peer", [fails(), fails(), tight(10.0, 0)]),
            row("pool", [tight(1.0, 6), fails(), fails()]),
        ];
        assert_eq!(judged(&rows, "tight time"), "0.100 x, met");
        assert_eq!(judged(&rows, "tight fits"), "2 of 3, missed");
        assert_eq!(judged(&rows, "stalls"), "11, missed");
    }

    #[test]
    fn a_trace_on_which_expandable_often_stalls_cannot_hide_the_others() {
        let rows = [
            row("seldom", [tight(20.0, 0), fails(), tight(10.0, 99)]),
            row("often", [tight(20.0, 0), fails(), tight(990.0, 100)]),
        ];
        assert_eq!(judged(&rows, "tight time"), "0.040 x, met");
        assert_eq!(judged(&rows, "few stalls"), "2.000 x, missed");
    }

    #[test]
    fn survivors_are_judged_apart_and_against_the_better_peer() {
        let rows = [
            row("train", [1003, 1000, 1002].map(smallest)),
            row("survivors-cache", [1040, 1600, 1030].map(smallest)),
            row("survivors-columns", [1300, 1050, 1370].map(smallest)),
        ];
        assert_eq!(judged(&rows, "smallest"), "1.0030, met");
        assert_eq!(judged(&rows, "worst smallest"), "+0.0010, met");
        assert_eq!(judged(&rows, "survivors"), "+0.2500, missed");
        assert_eq!(judged(&rows[..2], "survivors"), "+0.0100, met");
    }
}
