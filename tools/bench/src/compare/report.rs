//! The tables of a comparison.

use vmmpool_cli::size::GIB;

use super::Contender;
use super::measure::{Figure, Row};
use super::targets::Line;
use crate::table::{Table, median, verdict};

/// One figure for each allocator. `None` is a trace that did not fit.
struct Columns<'a> {
    heading: &'a str,
    decimals: usize,
    summed: bool,
    value: &'a dyn Fn(&Row, Contender) -> Option<f64>,
}

fn columns<'a>(
    heading: &'a str,
    decimals: usize,
    value: &'a dyn Fn(&Row, Contender) -> Option<f64>,
) -> Columns<'a> {
    Columns { heading, decimals, summed: false, value }
}

fn summed<'a>(heading: &'a str, value: &'a dyn Fn(&Row, Contender) -> Option<f64>) -> Columns<'a> {
    Columns { summed: true, ..columns(heading, 0, value) }
}

fn print(title: &str, rows: &[Row], contenders: &[Contender], groups: &[Columns]) {
    let (survivors, rows): (Vec<_>, Vec<_>) = rows.iter().partition(|row| row.is_survivors());
    let all = || {
        let pairs = |group| contenders.iter().map(move |&contender| (group, contender));
        groups.iter().flat_map(pairs)
    };
    let headings = all().map(|(group, contender)| match contender == contenders[0] {
        true => format!("{}: {}", group.heading, contender.name()),
        false => contender.name().to_owned(),
    });
    let mut table = Table::new(title, ["Trace".to_owned()].into_iter().chain(headings));
    let show = |group: &Columns, value: Option<f64>| {
        let value = value.filter(|&value| value != f64::INFINITY);
        value.map_or("fails".to_owned(), |value| format!("{value:.*}", group.decimals))
    };
    let add = |table: &mut Table, row: &Row| {
        let name = format!("{} ({:.1} GiB)", row.name, row.peak_live as f64 / GIB as f64);
        table.row(name, all().map(|(group, of)| show(group, (group.value)(row, of))));
    };
    rows.iter().for_each(|row| add(&mut table, row));
    let totals = all().map(|(group, of)| {
        let values = rows.iter().map(|row| (group.value)(row, of));
        let total = match group.summed {
            true => values.flatten().reduce(|a, b| a + b),
            false => median(values.map(|value| value.unwrap_or(f64::INFINITY))),
        };
        show(group, total)
    });
    if !rows.is_empty() {
        table.row(if groups[0].summed { "sum" } else { "median" }, totals);
    }
    survivors.iter().for_each(|row| add(&mut table, row));
    println!("{table}");
}

pub fn figures(rows: &[Row], contenders: &[Contender], wanted: &[Figure], counted: bool) {
    let tight = |row: &Row, of| row.tight(of)?.counts;
    let (held, smallest) = (&Row::held, &Row::smallest);
    let mut memory = vec![columns("Held", 3, held)];
    memory.extend(
        wanted.contains(&Figure::Smallest).then(|| columns("Smallest device", 3, smallest)),
    );
    print("Memory, over the peak of live bytes", rows, contenders, &memory);

    if counted {
        let roomy_ms = |row: &Row, of| Some(row.roomy(of)?.modelled_ms);
        let tight_ms = |row: &Row, of| Some(tight(row, of)?.modelled_ms);
        let stalls = |row: &Row, of| Some(tight(row, of)?.host_stalls as f64);
        let mut driver = vec![summed("80 GiB, ms", &roomy_ms)];
        if wanted.contains(&Figure::Tight) {
            driver.extend([summed("Tight, ms", &tight_ms), summed("Tight, stalls", &stalls)]);
        }
        print("Modelled driver time, and host stalls", rows, contenders, &driver);

        let is_loop = |row: &&Row| contenders.iter().any(|&of| row.empty_cache_ms(of).is_some());
        let loops: Vec<_> = rows.iter().filter(is_loop).cloned().collect();
        if !loops.is_empty() {
            let title = "Modelled driver time with `empty_cache` at each step";
            print(title, &loops, contenders, &[summed("80 GiB, ms", &Row::empty_cache_ms)]);
        }
    } else if wanted.contains(&Figure::Tight) {
        let fits = |row: &Row, of| row.tight(of).map(|_| 1.0);
        print("Tight device", rows, contenders, &[summed("Completes", &fits)]);
    }

    if wanted.contains(&Figure::Time) {
        let warm = |row: &Row, of| Some(row.time(of)?.warm_ns);
        let calls = |row: &Row, of| row.time(of)?.warm_driver_calls;
        let all = |row: &Row, of| Some(row.time(of)?.all_ns);
        let groups = match counted {
            true => [columns("Warm, ns", 0, &warm), columns("Driver calls in it", 2, &calls)],
            false => [columns("Typical, ns", 0, &warm), columns("Mean with misses", 0, &all)],
        };
        print("Host time an operation", rows, contenders, &groups);
    }
}

pub fn targets(lines: &[Line]) {
    let mut table = Table::new("Targets", ["Figure", "Target", "Measured", "Result"]);
    for line in lines {
        let (measured, result) = match &line.outcome {
            Some(found) if found.detail.is_empty() => (found.value.clone(), verdict(found.holds)),
            Some(found) => (format!("{} ({})", found.value, found.detail), verdict(found.holds)),
            None => (String::new(), "not measured".to_owned()),
        };
        table.row(line.figure, [line.target.to_owned(), measured, result]);
    }
    println!("{table}");
}
