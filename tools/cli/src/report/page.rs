//! Lays out the page. It has no script and loads nothing.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;
use std::time::Duration;

use vmmpool_cli::size::show;

use super::finding::{Finding, LiveBlock};
use super::html::{legend, put, text};
use super::part::{Content, Part};
use super::{chart, headline, map, state, verdict};
use crate::heap_table::HeapTable;

const STYLE: &str = include_str!("style.css");
const LARGEST_BLOCKS: usize = 15;
const LARGEST_STACKS: usize = 10;
/// A job may have thousands of ranks, and each takes about 200 KB of the page.
const RANKS_IN_FULL: usize = 8;

pub fn render(name: &str, parts: &[Part], are_ranks: bool, errors: &[String]) -> String {
    let name = text(name);
    let mut out = format!(
        "<!DOCTYPE html>\n<html lang=\"en\"><head><meta charset=\"utf-8\">\
         <meta http-equiv=\"Content-Security-Policy\" content=\"default-src 'none'; style-src 'unsafe-inline'\">\
         <meta name=\"viewport\" content=\"width=device-width, initial-scale=1\">\
         <title>{name}: vmmpool report</title><style>{STYLE}</style></head>\n\
         <body><header><p class=\"note\">vmmpool report</p><h1>{name}</h1>"
    );
    let basis = |part: &Part| match &part.content {
        Content::Pool(finding) if finding.history.is_some() => {
            "A dry run of the pool on the stand-in driver. It did not run on a GPU."
        }
        Content::Pool(_) => "The pool as the program saved it.",
        Content::PyTorch(_) => "PyTorch's allocator as the program saved it.",
    };
    for basis in parts.iter().map(basis).collect::<BTreeSet<_>>() {
        put!(out, "<p class=\"note\">{basis}</p>");
    }
    for error in errors {
        put!(out, "<p class=\"unread\">Left out: {}</p>", text(error));
    }
    let in_full = if are_ranks { RANKS_IN_FULL } else { parts.len() };
    if parts.len() > 1 {
        contents(&mut out, parts, in_full, if are_ranks { "Worst first" } else { "Device" });
    }
    out += "</header>\n<main>";
    for (index, part) in parts.iter().take(in_full).enumerate() {
        put!(out, "<article id=\"part-{index}\">");
        match &part.content {
            Content::Pool(finding) => device(&mut out, &part.label("Device"), finding),
            Content::PyTorch(pytorch) => state::render(&mut out, &part.label("Device"), pytorch),
        }
        out += "</article>\n";
    }
    out + "</main></body></html>\n"
}

fn contents(out: &mut String, parts: &[Part], in_full: usize, heading: &str) {
    let row = |(index, part): (usize, &Part)| {
        let (mut label, (bytes, figure)) = (text(&part.label("Device")), part.need());
        if index < in_full {
            label = format!("<a href=\"#part-{index}\">{label}</a>");
        }
        vec![label, text(&part.headline()), format!("{figure} {}", show(bytes))]
    };
    *out += "<nav>";
    table(out, "ranks", &[heading, "Verdict", "Size"], parts.iter().enumerate().map(row));
    if parts.len() > in_full {
        put!(
            out,
            "<p class=\"note\">The worst {in_full} follow. For another, report its file.</p>"
        );
    }
    *out += "</nav>";
}

fn device(out: &mut String, label: &str, finding: &Finding) {
    let moment = match (&finding.failure, &finding.history) {
        (Some(_), _) => " at the failure",
        (None, Some(_)) => " at the peak",
        (None, None) => "",
    };
    conclusion(out, label, finding);
    figures(out, finding);
    put!(out, "\n<h3>The device{moment}</h3>");
    shares(out, finding);
    if let Some(heap_table) = finding.heap_table() {
        heaps(out, finding, &heap_table);
    }
    if let Some(history) = &finding.history {
        put!(out, "\n<h3>Memory over time</h3>{}", chart::render(finding, history));
        *out += "<p class=\"note\">Requested is what the job asked for, used is that rounded up, \
                 and held is the physical memory that the pool took.</p>";
    }
    put!(out, "\n<h3>Address map{moment}</h3>{}", map::render(&finding.pool));
    live_blocks(out, moment, &finding.blocks);
    put!(out, "\n<details class=\"settings\"><summary>Settings</summary><dl>");
    put!(out, "<dt>back end</dt><dd>{}</dd>", text(&finding.pool.backend));
    for (name, value) in &finding.settings {
        put!(out, "<dt>{}</dt><dd>{}</dd>", text(name), text(value));
    }
    *out += "</dl></details>";
}

fn conclusion(out: &mut String, label: &str, finding: &Finding) {
    let verdict = verdict::judge(finding);
    let class = if finding.failure.is_some() { "bad" } else { "good" };
    put!(out, "<section class=\"verdict {class}\"><p class=\"note\">{}</p>", text(label));
    put!(out, "<h2>{}</h2><p>{}</p>", text(&verdict.headline), text(&verdict.explanation));
    for caveat in verdict::caveats(finding) {
        put!(out, "<p class=\"caveat\">{}</p>", text(&caveat));
    }
    if !verdict.advice.is_empty() {
        *out += "<h3>What to try</h3><ul>";
        for line in &verdict.advice {
            put!(out, "<li>{}</li>", text(line));
        }
        *out += "</ul>";
    }
    let frames = match (&finding.failure, &finding.history) {
        (Some(failure), _) => failure.frames.as_ref(),
        (None, Some(history)) => history.death.as_ref().and_then(|death| death.frames.as_ref()),
        (None, None) => None,
    };
    if let Some(frames) = frames {
        put!(out, "<h3>The request came from</h3>{}", stack(frames));
    }
    if let Some(failure) = &finding.failure {
        put!(
            out,
            "<details><summary>The pool's message</summary><pre>{}</pre></details>",
            text(&failure.message)
        );
    }
    *out += "</section>";
}

fn figures(out: &mut String, finding: &Finding) {
    let stats = &finding.pool.stats;
    let figures = match &finding.history {
        Some(history) => [
            ("Peak live", Some(history.peak_live_bytes)),
            ("Peak held", Some(history.peak_held_bytes)),
            ("Smallest device", history.search.smallest_device_bytes),
            ("PyTorch reserved", history.pytorch_peak_bytes),
        ],
        None => [
            ("Requested", Some(stats.requested_bytes)),
            ("Used", Some(stats.used_bytes)),
            ("Held", Some(stats.held_bytes)),
            ("Peak held", Some(stats.peak_held_bytes)),
        ],
    };
    let asleep = Some(stats.sleeping_bytes).filter(|&bytes| bytes > 0 && finding.history.is_none());
    let others = [("Asleep", asleep), ("Limit", finding.limit_bytes())];
    figure_list(out, figures.into_iter().chain(others));
}

pub fn figure_list<'a>(
    out: &mut String,
    figures: impl IntoIterator<Item = (&'a str, Option<u64>)>,
) {
    *out += "<dl class=\"figures\">";
    for (name, bytes) in figures {
        if let Some(bytes) = bytes {
            put!(out, "<div><dt>{name}</dt><dd title=\"{bytes} bytes\">{}</dd></div>", show(bytes));
        }
    }
    *out += "</dl>";
}

/// One bar for the whole device.
fn shares(out: &mut String, finding: &Finding) {
    let (held, live, pending) =
        (finding.pool.stats.held_bytes, finding.live_bytes(), finding.pending_bytes());
    let mut shares = vec![
        ("live", "live", live),
        ("pending", "pending", pending),
        ("free", "free in the pool", held.saturating_sub(live).saturating_sub(pending)),
        ("outside", "outside the pool", finding.outside_bytes()),
        ("unmapped", "not taken", finding.available_bytes.saturating_sub(held)),
    ];
    shares.retain(|&(_, _, bytes)| bytes > 0);
    *out += "<div class=\"shares\">";
    for (class, _, bytes) in &shares {
        let percent = *bytes as f64 * 100.0 / finding.total_bytes.max(1) as f64;
        put!(out, "<i class=\"{class}\" style=\"width:{percent:.2}%\"></i>");
    }
    *out += "</div>";
    *out += &legend(
        shares.iter().map(|&(class, name, bytes)| (class, format!("{name} {}", show(bytes)))),
    );
}

fn heaps(out: &mut String, finding: &Finding, heaps: &HeapTable) {
    let stopped = finding.history.is_some() && finding.failure.is_some();
    put!(out, "\n<h3>Heaps{}</h3>", if stopped { " up to the failure" } else { "" });
    let rows = heaps.rows.iter().map(|row| row.iter().map(|cell| text(cell)).collect());
    table(out, "heaps", &heaps.headings, rows);
    if let Some(note) = &heaps.note {
        put!(out, "<p class=\"note\">{note}</p>");
    }
}

pub fn live_blocks(out: &mut String, moment: &str, blocks: &[LiveBlock]) {
    if !blocks.is_empty() {
        put!(out, "\n<h3>Largest live blocks{moment}</h3>");
        largest_blocks(out, blocks);
        largest_stacks(out, blocks);
    }
}

fn largest_blocks(out: &mut String, blocks: &[LiveBlock]) {
    let mut largest: Vec<_> = blocks.iter().collect();
    largest.sort_by_key(|block| Reverse(block.bytes));
    largest.truncate(LARGEST_BLOCKS);
    type Column = (&'static str, fn(&LiveBlock) -> Option<String>);
    let mut columns: Vec<Column> = vec![
        ("Size", |block| Some(show(block.bytes))),
        ("Address", |block| Some(format!("<code>{:#x}</code>", block.address))),
        ("Heap", |block| block.heap.as_deref().map(text)),
        ("State", |block| block.is_asleep.then(|| "asleep".into())),
        ("Stream", |block| block.stream.map(stream)),
        ("Tag", |block| (block.tag != 0).then(|| block.tag.to_string())),
        ("Age", |block| block.age_ns.map(|age| format!("{:.1?}", Duration::from_nanos(age)))),
        ("Allocated by", |block| block.frames.as_deref().map(stack)),
    ];
    columns.retain(|(_, cell)| largest.iter().any(|block| cell(block).is_some()));
    let headings: Vec<_> = columns.iter().map(|&(heading, _)| heading).collect();
    let row = |block| columns.iter().map(|(_, cell)| cell(block).unwrap_or_default()).collect();
    table(out, "blocks", &headings, largest.iter().copied().map(row));
    put!(
        out,
        "<p class=\"note\">{} of {} live blocks: {} of {}.</p>",
        largest.len(),
        blocks.len(),
        show(largest.iter().map(|block| block.bytes).sum()),
        show(blocks.iter().map(|block| block.bytes).sum())
    );
}

/// Many small blocks from one place can outweigh every large one.
fn largest_stacks(out: &mut String, blocks: &[LiveBlock]) {
    let mut totals = BTreeMap::<&[Rc<str>], (u64, usize)>::new();
    for block in blocks {
        if let Some(frames) = &block.frames {
            let (bytes, count) = totals.entry(frames).or_default();
            (*bytes, *count) = (*bytes + block.bytes, *count + 1);
        }
    }
    let mut totals: Vec<_> = totals.into_iter().collect();
    totals.sort_by_key(|&(_, total)| Reverse(total));
    if !totals.is_empty() {
        *out += "\n<h3>Live bytes by call stack</h3>";
        let rows = totals.iter().take(LARGEST_STACKS);
        let rows = rows
            .map(|(frames, (bytes, count))| vec![show(*bytes), count.to_string(), stack(frames)]);
        table(out, "stacks", &["Size", "Blocks", "Allocated by"], rows);
    }
}

/// The cells are markup.
fn table(
    out: &mut String,
    class: &str,
    headings: &[&str],
    rows: impl Iterator<Item = Vec<String>>,
) {
    put!(
        out,
        "<div class=\"scroll\"><table class=\"{class}\"><thead><tr><th>{}</th></tr></thead><tbody>",
        headings.join("</th><th>")
    );
    for row in rows {
        put!(out, "<tr><td>{}</td></tr>", row.join("</td><td>"));
    }
    *out += "</tbody></table></div>";
}

/// Small numbers are a trace's; large ones are handles.
fn stream(number: u64) -> String {
    if number < 1 << 16 { number.to_string() } else { format!("{number:#x}") }
}

/// A stack, folded to its headline.
fn stack(frames: &[Rc<str>]) -> String {
    format!(
        "<details class=\"stack\"><summary><code>{}</code></summary><pre>{}</pre></details>",
        text(headline::of(frames)),
        text(&frames.join("\n"))
    )
}
