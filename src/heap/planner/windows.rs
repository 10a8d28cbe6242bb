//! Planning a miss: where the block goes, and which pages come there. It changes nothing.
//!
//! A *window* is a range of the request's size and alignment that has only usable free blocks and holes. The
//! best is the one that needs the fewest pages brought in, so a free run is extended rather than
//! a new one begun.

use std::ops::Range;

use super::supply::{Fill, Supply, Terms};
use crate::blocks::{Heap, Node, NodeId, State};
use crate::hash;
use crate::pages::Pages;
use crate::pool::request::Request;

/// Free blocks of each lane that are looked at for a window with no hole in it. The largest few
/// are enough, and keep a miss from growing with the number of blocks.
const SEEDS: usize = 8;
/// Windows tried. The best can fail, as when its holes are too narrow for the pages to be had.
const TRIES: usize = 4;
const THOROUGH_TRIES: usize = 64;

pub struct Plan {
    pub window: Range<u64>,
    /// The parts of free blocks in the window.
    pub kept: Vec<(NodeId, Range<u64>)>,
    /// Pages for its holes. The first and last may reach outside it.
    pub fills: Vec<Fill>,
}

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

pub fn plan(heap: &Heap, pages: &Pages, size: u64, terms: &Terms) -> Result<Plan, Obstacle> {
    let mut windows = windows(heap, size, terms);
    let tries = windows.len().min(if terms.thorough { THOROUGH_TRIES } else { TRIES });
    if tries < windows.len() {
        windows.select_nth_unstable(tries);
    }
    windows[..tries].sort_unstable();
    let mut short = None;
    for window in &windows[..tries] {
        match furnish(heap, pages, window, size, terms) {
            Ok(plan) => return Ok(plan),
            Err(bytes) => short = Some(short.map_or(bytes, |least: u64| least.min(bytes))),
        }
    }
    Err(short.map_or(Obstacle::Addresses, Obstacle::Memory))
}

/// A cached slab, uncut, for a `Cut::Whole` block.
pub fn plan_whole(heap: &Heap, request: &Request, terms: &Terms) -> Result<Plan, Obstacle> {
    let sizes = (request.size, request.largest_whole());
    let slab = heap
        .best_uncut(request.space.0, &terms.lanes, sizes, request.align)
        .ok_or(Obstacle::Addresses)?;
    let window = heap[slab].range();
    Ok(Plan { kept: vec![(slab, window.clone())], window, fills: Vec::new() })
}

fn is_open(node: &Node, terms: &Terms) -> bool {
    node.state == State::Hole
        || (node.state == State::Free && terms.may_take(node.fence().timeline))
}

/// The windows that start or end with a node, as nearly as their alignment allows. Any other needs at least as many pages as one of these.
fn windows(heap: &Heap, size: u64, terms: &Terms) -> Vec<Window> {
    let most = if terms.thorough { usize::MAX } else { SEEDS };
    let free = terms.lanes.iter().flat_map(|&lane| heap.falling(lane, terms.space.0).take(most));
    let open = |id: Option<NodeId>| id.filter(|&id| is_open(&heap[id], terms));
    let (mut seen, mut windows, mut span) = (hash::new(), Vec::new(), Vec::new());
    for mut first in heap.holes(terms.space.0).chain(free) {
        if seen.contains_key(&first) {
            continue;
        }
        while let Some(before) = open(heap[first].before()) {
            first = before;
        }
        span.clear();
        span.extend(std::iter::successors(Some(first), |&id| open(heap[id].after())));
        seen.extend(span.iter().map(|&id| (id, ())));
        if heap[span[span.len() - 1]].end() - heap[first].address >= size {
            windows_of_span(heap, &span, size, terms, &mut windows);
        }
    }
    windows
}

fn windows_of_span(
    heap: &Heap,
    span: &[NodeId],
    size: u64,
    terms: &Terms,
    windows: &mut Vec<Window>,
) {
    let pages_for = |index: usize, bytes: u64| match &heap[span[index]] {
        hole if hole.state == State::Hole => terms.pages_for(bytes, hole.size),
        _ => 0,
    };
    // Pages, and blocks that need a wait, before each node.
    let mut before = vec![(0, 0)];
    for (index, node) in span.iter().map(|&id| &heap[id]).enumerate() {
        let waits = node.state == State::Free && terms.needs_wait(node.fence().timeline);
        before.push((
            before[index].0 + pages_for(index, node.size),
            before[index].1 + u32::from(waits),
        ));
    }
    let at = |address: u64| span.partition_point(|&id| heap[id].end() <= address);
    let (low, high) = (heap[span[0]].address, heap[span[span.len() - 1]].end());
    for (index, node) in span.iter().map(|&id| &heap[id]).enumerate() {
        let start = node.address.next_multiple_of(terms.align);
        if start < node.end() && start + size <= high {
            let last = at(start + size - 1);
            let edge = pages_for(last, start + size - start.max(heap[span[last]].address));
            let (pages, waits) =
                (before[last].0 - before[index].0 + edge, before[last + 1].1 > before[index].1);
            windows.push(Window { pages, waits, start, first: span[index] });
        }
        let start = node.end().saturating_sub(size) / terms.align * terms.align;
        if node.state == State::Free && start >= low && start + size > node.address {
            let first = at(start);
            if heap[span[first]].state == State::Hole {
                let edge = pages_for(first, heap[span[first]].end() - start);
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
fn furnish(
    heap: &Heap,
    pages: &Pages,
    window: &Window,
    size: u64,
    terms: &Terms,
) -> Result<Plan, u64> {
    let range = window.start..window.start + size;
    let mut supply = Supply::new(heap, pages, terms, range.clone());
    let (mut kept, mut fills, mut missing) = (Vec::new(), Vec::new(), 0);
    let nodes = std::iter::successors(Some(window.first), |&id| heap[id].after());
    for id in nodes.take_while(|&id| heap[id].address < range.end) {
        let node = &heap[id];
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
        let sparse = terms.align > terms.small_page;
        let width =
            if sparse { width.min(needed.next_multiple_of(terms.small_page)) } else { width };
        while filled < needed {
            let Some((bytes, source)) = supply.next(width - filled) else {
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
