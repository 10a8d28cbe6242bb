//! Draws the pool's addresses as one strip, wrapped like text.

use vmmpool_cli::size::show;
use vmmpool_cli::snapshot::{Device, Range, State};

use super::html::{legend, put};

const ROWS: usize = 12;
const ROW_WIDTH: f64 = 1000.0;
const ROW_HEIGHT: usize = 22;
/// Ranges narrower than this share a box, which also bounds the size of the page.
const LEAST_WIDTH: f64 = 1.5;
const STATES: [(State, &str); 5] = [
    (State::Live, "live"),
    (State::Free, "free"),
    (State::Pending, "pending"),
    (State::Retiring, "retiring"),
    (State::Unmapped, "unmapped"),
];

pub fn render(pool: &Device) -> String {
    let ranges: Vec<&Range> = pool.regions.iter().flat_map(|region| &region.ranges).collect();
    let bytes_in = |state| -> u64 {
        ranges.iter().filter(|range| range.state == state).map(|range| range.bytes).sum()
    };
    let mapped = ranges.iter().map(|range| range.bytes).sum::<u64>() - bytes_in(State::Unmapped);
    if mapped == 0 {
        return "<p>The pool holds no memory.</p>".into();
    }
    // Most addresses are unmapped, so gaps are shortened until they take a fifth at most.
    let gaps = ranges.iter().filter(|range| range.state == State::Unmapped).count() as u64;
    let longest_gap = mapped / (4 * gaps).max(400);
    let drawn = |range: &Range| match range.state {
        State::Unmapped => range.bytes.min(longest_gap),
        _ => range.bytes,
    };
    let all: u64 = ranges.iter().map(|range| drawn(range)).sum();
    let scale = ROWS as f64 * ROW_WIDTH / all as f64;

    let mut out = format!(
        "<div class=\"scroll\"><svg class=\"map\" viewBox=\"0 0 {ROW_WIDTH} {}\" role=\"img\" \
         aria-label=\"Address map\">",
        ROWS * ROW_HEIGHT
    );
    let (mut first, mut start, mut end) = (0, 0.0, 0.0);
    for (index, range) in ranges.iter().enumerate() {
        end += drawn(range) as f64 * scale;
        let next_is_wide =
            ranges.get(index + 1).is_none_or(|next| drawn(next) as f64 * scale >= LEAST_WIDTH);
        if end - start >= LEAST_WIDTH || next_is_wide {
            draw(&mut out, &ranges[first..=index], start, end);
            (first, start) = (index + 1, end);
        }
    }
    out += "</svg></div>";
    let present = STATES.iter().filter(|(state, _)| bytes_in(*state) > 0);
    out += &legend(present.map(|&(state, name)| match state {
        State::Unmapped => (name, "unmapped (shortened)".into()),
        State::Retiring => {
            (name, "retiring (old addresses of moved pages: no extra memory)".into())
        }
        _ => (name, format!("{name} {}", show(bytes_in(state)))),
    }));
    put!(
        out,
        "<p class=\"note\">Addresses run left to right, {} a row. Point at a range for its details.</p>",
        show(all / ROWS as u64)
    );
    out
}

/// One box, over as many rows as it takes, in the colour of the state with the most bytes.
fn draw(out: &mut String, ranges: &[&Range], start: f64, end: f64) {
    let bytes_in = |state| -> u64 {
        ranges.iter().filter(|range| range.state == state).map(|range| range.bytes).sum()
    };
    let (_, class) = STATES.iter().max_by_key(|(state, _)| bytes_in(*state)).unwrap_or(&STATES[0]);
    let edge = if end - start >= 3.0 { " edged" } else { "" };
    put!(out, "<path class=\"{class}{edge}\" d=\"");
    for row in (start / ROW_WIDTH) as usize..=((end / ROW_WIDTH) as usize).min(ROWS - 1) {
        let left = (start - row as f64 * ROW_WIDTH).max(0.0);
        let right = (end - row as f64 * ROW_WIDTH).min(ROW_WIDTH);
        put!(out, "M{left:.1} {}H{right:.1}v{}H{left:.1}Z", row * ROW_HEIGHT, ROW_HEIGHT - 3);
    }
    let bytes = show(ranges.iter().map(|range| range.bytes).sum());
    match ranges {
        [range] => {
            let busy = if range.busy { ", with work pending" } else { "" };
            put!(out, "\"><title>{bytes} {class}{busy}\nat {:#x}", range.address);
        }
        _ => put!(out, "\"><title>{bytes} in {} ranges, mostly {class}", ranges.len()),
    }
    out.push_str("</title></path>");
}
