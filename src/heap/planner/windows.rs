//! Choosing a plan's addresses.
//!
//! A *window* is a range of the request's size and alignment that has only usable free blocks and
//! holes. The best is the one that needs the fewest pages brought in, so a free run is extended rather
//! than a new one begun.

use std::ops::Range;

use super::rules::Rules;
use super::sources::{PagePicker, PagesInside, Source};
use crate::blocks::{Blocks, Node, NodeId, State};
use crate::hash;
use crate::heap::request::Request;

/// Free blocks of each owner that are looked at for a window with no hole in it. The largest few
/// are enough, and keep a miss from growing with the number of blocks.
const LARGEST_FEW: usize = 8;
/// Windows tried. The best can fail, as when its holes are too narrow for the pages to be had.
const TRIES: usize = 4;
const THOROUGH_TRIES: usize = 64;

/// One page for a hole.
#[derive(Clone, Debug)]
pub struct Fill {
    pub hole: NodeId,
    pub range: Range<u64>,
    pub source: Source,
}

#[derive(Debug)]
pub struct Plan {
    pub window: Range<u64>,
    /// The parts of free blocks in the window.
    pub kept: Vec<(NodeId, Range<u64>)>,
    /// Pages for its holes. The first and last may reach outside it.
    pub fills: Vec<Fill>,
}

impl Plan {
    /// The bytes that it takes from the driver.
    pub fn new_bytes(&self) -> u64 {
        let new = self.fills.iter().filter(|fill| fill.source == Source::New);
        new.map(|fill| fill.range.end - fill.range.start).sum()
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No window is long enough.
    Addresses,
    /// About this many bytes more would have to be held.
    Memory(u64),
}

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Window {
    pages: u64,
    waits: bool,
    start: u64,
    first: NodeId,
}

pub fn plan(
    blocks: &Blocks,
    pages: PagesInside,
    size: u64,
    rules: &Rules,
) -> Result<Plan, Obstacle> {
    let mut windows = windows(blocks, size, rules);
    let tries = windows.len().min(if rules.thorough { THOROUGH_TRIES } else { TRIES });
    if tries < windows.len() {
        windows.select_nth_unstable(tries);
    }
    windows[..tries].sort_unstable();
    let mut short = None;
    for window in &windows[..tries] {
        match fill_window(blocks, pages, window, size, rules) {
            Ok(plan) => return Ok(plan),
            Err(bytes) => short = Some(short.map_or(bytes, |least: u64| least.min(bytes))),
        }
    }
    Err(short.map_or(Obstacle::Addresses, Obstacle::Memory))
}

/// A cached slab, uncut, for a `Placement::Whole` block.
pub fn plan_whole(blocks: &Blocks, request: &Request, rules: &Rules) -> Result<Plan, Obstacle> {
    let sizes = (request.size, request.largest_whole());
    let slab = blocks
        .best_uncut(request.space.0, &rules.usable_owners, sizes, request.align)
        .ok_or(Obstacle::Addresses)?;
    let window = blocks[slab].range();
    Ok(Plan { kept: vec![(slab, window.clone())], window, fills: Vec::new() })
}

fn is_open(node: &Node, rules: &Rules) -> bool {
    node.state == State::Hole
        || (node.state == State::Free && rules.may_take(node.fence().timeline))
}

/// The windows that start or end with a node, as nearly as their alignment allows. Any other
/// needs at least as many pages as one of these.
fn windows(blocks: &Blocks, size: u64, rules: &Rules) -> Vec<Window> {
    let most = if rules.thorough { usize::MAX } else { LARGEST_FEW };
    let free = rules
        .usable_owners
        .iter()
        .flat_map(|&owner| blocks.largest_first(owner, rules.space.0).take(most));
    let open = |id: Option<NodeId>| id.filter(|&id| is_open(&blocks[id], rules));
    let (mut seen, mut windows, mut span) = (hash::new(), Vec::new(), Vec::new());
    for mut first in blocks.holes(rules.space.0).chain(free) {
        if seen.contains_key(&first) {
            continue;
        }
        while let Some(before) = open(blocks[first].before()) {
            first = before;
        }
        span.clear();
        span.extend(std::iter::successors(Some(first), |&id| open(blocks[id].after())));
        seen.extend(span.iter().map(|&id| (id, ())));
        if blocks[span[span.len() - 1]].end() - blocks[first].address >= size {
            windows_of_span(blocks, &span, size, rules, &mut windows);
        }
    }
    windows
}

fn windows_of_span(
    blocks: &Blocks,
    span: &[NodeId],
    size: u64,
    rules: &Rules,
    windows: &mut Vec<Window>,
) {
    let pages_for = |index: usize, bytes: u64| match &blocks[span[index]] {
        hole if hole.state == State::Hole => rules.pages_for(bytes, hole.size),
        _ => 0,
    };
    // Pages, and blocks that need a wait, before each node.
    let mut before = vec![(0, 0)];
    for (index, node) in span.iter().map(|&id| &blocks[id]).enumerate() {
        let waits = node.state == State::Free && rules.needs_wait(node.fence().timeline);
        before.push((
            before[index].0 + pages_for(index, node.size),
            before[index].1 + u32::from(waits),
        ));
    }
    let at = |address: u64| span.partition_point(|&id| blocks[id].end() <= address);
    let (low, high) = (blocks[span[0]].address, blocks[span[span.len() - 1]].end());
    for (index, node) in span.iter().map(|&id| &blocks[id]).enumerate() {
        let start = node.address.next_multiple_of(rules.align);
        if start < node.end() && start + size <= high {
            let last = at(start + size - 1);
            let edge = pages_for(last, start + size - start.max(blocks[span[last]].address));
            let (pages, waits) =
                (before[last].0 - before[index].0 + edge, before[last + 1].1 > before[index].1);
            windows.push(Window { pages, waits, start, first: span[index] });
        }
        let start = node.end().saturating_sub(size) / rules.align * rules.align;
        if node.state == State::Free && start >= low && start + size > node.address {
            let first = at(start);
            if blocks[span[first]].state == State::Hole {
                let edge = pages_for(first, blocks[span[first]].end() - start);
                let (pages, waits) = (
                    before[index].0 - before[first + 1].0 + edge,
                    before[index + 1].1 > before[first].1,
                );
                windows.push(Window { pages, waits, start, first: span[first] });
            }
        }
    }
}

/// Finds pages for a window's holes, or says how many bytes are missing.
fn fill_window(
    blocks: &Blocks,
    pages: PagesInside,
    window: &Window,
    size: u64,
    rules: &Rules,
) -> Result<Plan, u64> {
    let range = window.start..window.start + size;
    let mut picker = PagePicker::new(blocks, pages, rules, range.clone());
    let (mut kept, mut fills, mut missing) = (Vec::new(), Vec::new(), 0);
    let nodes = std::iter::successors(Some(window.first), |&id| blocks[id].after());
    for id in nodes.take_while(|&id| blocks[id].address < range.end) {
        let node = &blocks[id];
        let part = node.address.max(range.start)..node.end().min(range.end);
        if node.state == State::Free {
            kept.push((id, part));
            continue;
        }
        // A hole fills from the side where the window goes on. A window starts and ends inside one
        // only for an alignment of whole pages.
        let downwards = part.start > node.address && part.end == node.end();
        let width = if downwards { node.size } else { node.end() - part.start };
        let (needed, mut filled) = (part.end - part.start, 0);
        // Others of such an alignment could not use the rest of a large page.
        let sparse = rules.align > rules.small_page;
        let width =
            if sparse { width.min(needed.next_multiple_of(rules.small_page)) } else { width };
        while filled < needed {
            let Some((bytes, source)) = picker.next(width - filled) else {
                missing += needed - filled;
                break;
            };
            let start = if downwards { node.end() - filled - bytes } else { part.start + filled };
            fills.push(Fill { hole: id, range: start..start + bytes, source });
            filled += bytes;
        }
    }
    fills.sort_unstable_by_key(|fill| fill.range.start);
    if missing == 0 { Ok(Plan { window: range, kept, fills }) } else { Err(missing) }
}
