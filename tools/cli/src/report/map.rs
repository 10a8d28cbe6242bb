//! Draws the pool's addresses as one strip, heap by heap, wrapped like text.

use vmmpool_cli::heap::Heap;
use vmmpool_cli::size::show;
use vmmpool_cli::snapshot::{Device, Range, State};

use super::html::{legend, put, text};

const ROWS: usize = 12;
const ROW_WIDTH: f64 = 1000.0;
const ROW_HEIGHT: usize = 22;
/// Ranges narrower than this share a box, which also bounds the size of the page.
const LEAST_WIDTH: f64 = 1.5;
/// A heap gets a label where it has this much of a row.
const LEAST_LABELLED_WIDTH: f64 = 48.0;
/// The width of an ASCII character in a label. Others may take twice as much.
const CHARACTER_WIDTH: f64 = 7.5;
const STATES: [(State, &str); 6] = [
    (State::Live, "live"),
    (State::Free, "free"),
    (State::Pending, "pending"),
    (State::Retiring, "retiring"),
    (State::Asleep, "asleep"),
    (State::Unmapped, "unmapped"),
];

pub fn render(pool: &Device) -> String {
    let parts = |(range, heap)| awake_and_asleep(range).map(move |part| (part, heap));
    let mut by_heap: Vec<_> = pool.ranges().flat_map(parts).collect();
    by_heap.sort_by_key(|&(_, heap)| heap);
    let (ranges, heaps): (Vec<&Range>, Vec<usize>) =
        by_heap.iter().map(|(range, heap)| (range, heap)).unzip();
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
    let (mut labels, mut heap_start) = (String::new(), 0.0);
    for (index, range) in ranges.iter().enumerate() {
        end += drawn(range) as f64 * scale;
        let next_is_wide =
            ranges.get(index + 1).is_none_or(|next| drawn(next) as f64 * scale >= LEAST_WIDTH);
        if end - start >= LEAST_WIDTH || next_is_wide {
            let owner = owner(pool, heaps[first], heaps[index]);
            draw(&mut out, &ranges[first..=index], &owner, drawn, start, end);
            (first, start) = (index + 1, end);
        }
        if pool.has_named_heaps() && heaps.get(index + 1) != Some(&heaps[index]) {
            label(&mut labels, &pool.heaps[heaps[index]], heap_start, end);
            heap_start = end;
        }
    }
    out += &labels;
    out += "</svg></div>";
    let present = STATES.iter().filter(|(state, _)| bytes_in(*state) > 0);
    out += &legend(present.map(|&(state, name)| match state {
        State::Unmapped => (name, "unmapped (shortened)".into()),
        State::Asleep => (name, format!("asleep {} (no memory)", show(bytes_in(state)))),
        State::Retiring => {
            (name, "retiring (old addresses of pages that changed heap: no extra memory)".into())
        }
        _ => (name, format!("{name} {}", show(bytes_in(state)))),
    }));
    put!(
        out,
        "<p class=\"note\">Addresses run left to right{}, {} a row. Point at a range for its details.</p>",
        if pool.has_named_heaps() { " within each heap" } else { "" },
        show(all / ROWS as u64)
    );
    out
}

/// A snapshot does not say where in a block the sleeping part lies, so it is drawn last.
fn awake_and_asleep(range: &Range) -> impl Iterator<Item = Range> {
    let bytes =
        if range.state == State::Unmapped { 0 } else { range.sleeping_bytes.min(range.bytes) };
    let awake = Range { bytes: range.bytes - bytes, ..*range };
    let asleep = Range { state: State::Asleep, bytes, ..*range };
    [awake, asleep].into_iter().filter(|part| part.bytes > 0)
}

/// The tooltip's line, as markup, for a box that runs from one heap to another.
fn owner(pool: &Device, first_heap: usize, last_heap: usize) -> String {
    if !pool.has_named_heaps() {
        String::new()
    } else if first_heap == last_heap {
        format!("\nheap {}", text(&pool.heaps[first_heap].label()))
    } else {
        "\nseveral heaps".into()
    }
}

/// Marks both ends of a heap's part of the strip and writes its name there, if there is room.
fn label(out: &mut String, heap: &Heap, start: f64, end: f64) {
    let room = |from: f64| (end - from).min(ROW_WIDTH - from % ROW_WIDTH);
    let next_row = start - start % ROW_WIDTH + ROW_WIDTH;
    let label = heap.label();
    let character_width = if label.is_ascii() { CHARACTER_WIDTH } else { 2.0 * CHARACTER_WIDTH };
    let fitting = |from| ((room(from) - CHARACTER_WIDTH) / character_width) as usize;
    let length = label.chars().count();
    let from =
        if fitting(start) < length && room(next_row) > room(start) { next_row } else { start };
    if room(from) < LEAST_LABELLED_WIDTH {
        return;
    }
    let label = match fitting(from) {
        fitting if fitting < length => label.chars().take(fitting - 1).chain(['…']).collect(),
        _ => label,
    };
    let place = |at: f64| (at % ROW_WIDTH, (at / ROW_WIDTH) as usize * ROW_HEIGHT);
    for (x, y) in [start, end].map(place) {
        put!(out, "<path class=\"boundary\" d=\"M{x:.1} {y}v{}\"/>", ROW_HEIGHT - 3);
    }
    let (x, y) = place(from);
    put!(out, "<text x=\"{:.1}\" y=\"{}\">{}</text>", x + 5.0, y + 14, text(&label));
}

/// One box, over as many rows as it takes, in the colour of the state that is `drawn` widest.
fn draw(
    out: &mut String,
    ranges: &[&Range],
    owner: &str,
    drawn: impl Fn(&Range) -> u64,
    start: f64,
    end: f64,
) {
    let those_in = |state| ranges.iter().copied().filter(move |range| range.state == state);
    let width = |&(state, _): &(State, _)| those_in(state).map(&drawn).sum::<u64>();
    let (state, class) = STATES.into_iter().max_by_key(width).unwrap_or(STATES[0]);
    let edge = if end - start >= 3.0 { " edged" } else { "" };
    put!(out, "<path class=\"{class}{edge}\" d=\"");
    for row in (start / ROW_WIDTH) as usize..=((end / ROW_WIDTH) as usize).min(ROWS - 1) {
        let left = (start - row as f64 * ROW_WIDTH).max(0.0);
        let right = (end - row as f64 * ROW_WIDTH).min(ROW_WIDTH);
        put!(out, "M{left:.1} {}H{right:.1}v{}H{left:.1}Z", row * ROW_HEIGHT, ROW_HEIGHT - 3);
    }
    let bytes = show(those_in(state).map(|range| range.bytes).sum());
    match ranges {
        [range] => {
            let busy = if range.busy { ", with work pending" } else { "" };
            put!(out, "\"><title>{bytes} {class}{busy}\nat {:#x}", range.address);
        }
        _ => put!(out, "\"><title>{} ranges, with {bytes} {class}", ranges.len()),
    }
    put!(out, "{owner}</title></path>");
}
