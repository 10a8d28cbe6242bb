//! Placing a block at home, with pages for the holes under it.
//!
//! A *window* is a range of the request's size and alignment that has only usable free blocks and
//! holes. The best has the fewest bytes of holes, so a free run is extended rather than a new one begun.

use std::ops::Range;

use super::rules::{End, Obstacle, Part, Rules};
use super::sources::{Fill, PagePicker, Source};
use crate::blocks::{Blocks, Node, NodeId, State};
use crate::hash;
use crate::heap::request::Request;

/// Free blocks of each owner that are looked at for a window with no hole in it. The largest few
/// are enough, and keep a miss from growing with the number of blocks.
const LARGEST_FEW: usize = 8;

#[derive(Debug, Default)]
pub struct Plan {
    pub window: Range<u64>,
    /// The parts of free blocks in the window.
    pub kept: Vec<Part>,
    /// Pages for its holes, in address order. The first and last may reach outside it.
    pub fills: Vec<Fill>,
}

impl Plan {
    /// The bytes that it takes from the driver.
    pub fn new_bytes(&self) -> u64 {
        let new = self.fills.iter().filter(|fill| fill.source == Source::New);
        new.map(|fill| fill.range.end - fill.range.start).sum()
    }
}

/// Ordered from best to worst.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Window {
    pub hole_bytes: u64,
    waits: bool,
    /// From the end that grows.
    distance: u64,
    start: u64,
    first: NodeId,
}

pub fn plan(blocks: &Blocks, size: u64, rules: &Rules) -> Result<Plan, Obstacle> {
    let window = best_window(blocks, size, rules).ok_or(Obstacle::Addresses)?;
    fill_window(blocks, window, size, rules)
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

fn is_open(blocks: &Blocks, id: NodeId, rules: &Rules) -> bool {
    match blocks[id].state {
        State::Hole => true,
        State::Free
            if rules.spares_other_end && blocks.is_beside_hole(id, rules.end == End::High) =>
        {
            false
        }
        State::Free => rules.may_take(blocks[id].fence().timeline),
        _ => false,
    }
}

/// Only windows that start or end with a node are tried, as nearly as their alignment allows.
pub(super) fn best_window(blocks: &Blocks, size: u64, rules: &Rules) -> Option<Window> {
    let most = if rules.thorough { usize::MAX } else { LARGEST_FEW };
    let free = rules
        .usable_owners
        .iter()
        .flat_map(|&owner| blocks.largest_first(owner, rules.space.0).take(most));
    let open = |id: Option<NodeId>| id.filter(|&id| is_open(blocks, id, rules));
    let (mut seen, mut best, mut span) = (hash::new(), None, Vec::new());
    for mut first in blocks.holes(rules.space.0).chain(free) {
        if seen.contains_key(&first) || !is_open(blocks, first, rules) {
            continue;
        }
        while let Some(before) = open(blocks[first].before()) {
            first = before;
        }
        span.clear();
        span.extend(std::iter::successors(Some(first), |&id| open(blocks[id].after())));
        seen.extend(span.iter().map(|&id| (id, ())));
        if blocks[span[span.len() - 1]].end() - blocks[first].address >= size {
            best = best.into_iter().chain(best_in_span(blocks, &span, size, rules)).min();
        }
    }
    best
}

fn best_in_span(blocks: &Blocks, span: &[NodeId], size: u64, rules: &Rules) -> Option<Window> {
    let nodes = || span.iter().map(|&id| &blocks[id]);
    let is_hole = |node: &Node| u64::from(node.state == State::Hole);
    // Bytes of holes, and blocks that need a wait, before each node.
    let mut before = vec![(0, 0)];
    for (index, node) in nodes().enumerate() {
        let waits = node.state == State::Free && rules.needs_wait(node.fence().timeline);
        let (holes, waiting) = before[index];
        before.push((holes + is_hole(node) * node.size, waiting + u32::from(waits)));
    }
    let at = |address: u64| span.partition_point(|&id| blocks[id].end() <= address);
    let holes_below = |index: usize, address: u64| {
        let node = &blocks[span[index]];
        before[index].0 + is_hole(node) * (address - node.address)
    };
    let (low, high) = (blocks[span[0]].address, blocks[span[span.len() - 1]].end());
    let upwards = nodes().map(|node| node.address.next_multiple_of(rules.align));
    let downwards = nodes().map(|node| node.end().saturating_sub(size) / rules.align * rules.align);
    (upwards.filter(|_| rules.end != End::High))
        .chain(downwards.filter(|_| rules.end != End::Low))
        .filter(|&start| low <= start && start + size <= high)
        .map(|start| {
            let (first, last) = (at(start), at(start + size - 1));
            Window {
                hole_bytes: holes_below(last, start + size) - holes_below(first, start),
                waits: before[last + 1].1 > before[first].1,
                distance: if rules.end == End::High { u64::MAX - start } else { start },
                start,
                first: span[first],
            }
        })
        .min()
}

fn fill_window(
    blocks: &Blocks,
    window: Window,
    size: u64,
    rules: &Rules,
) -> Result<Plan, Obstacle> {
    let (range, granule) = (window.start..window.start + size, rules.sizes.granule);
    let (mut kept, mut holes) = (Vec::new(), Vec::new());
    let nodes = std::iter::successors(Some(window.first), |&id| blocks[id].after());
    for id in nodes.take_while(|&id| blocks[id].address < range.end) {
        let (start, end) = (blocks[id].address.max(range.start), blocks[id].end().min(range.end));
        match blocks[id].state {
            State::Free => kept.push((id, start..end)),
            _ => holes.push((id, start / granule * granule..end.next_multiple_of(granule))),
        }
    }
    let needed: u64 = holes.iter().map(|(_, part)| part.end - part.start).sum();
    if needed > rules.most_needed {
        return Err(Obstacle::Memory { needed, short: needed - rules.most_needed });
    }
    let (mut picker, mut fills, mut later, mut short) =
        (PagePicker::new(rules), Vec::new(), needed, 0);
    for (hole, part) in holes {
        let (node, lacking) = (&blocks[hole], part.end - part.start);
        later -= lacking;
        // The last page's spare bytes lie on the side where the hole goes on.
        let downwards =
            part.start > node.address && (part.end == node.end() || rules.end == End::High);
        let width = match downwards {
            // Others of such an alignment could not use them.
            _ if rules.align > granule => lacking,
            true => part.end - node.address,
            false => node.end() - part.start,
        };
        let far_end = if downwards { range.start } else { range.end };
        let has_edge =
            rules.sizes.has_small_edge && part.contains(&far_end) && far_end % granule != 0;
        let mut filled = 0;
        while filled < lacking {
            let edge = if has_edge && lacking - filled > granule { granule } else { 0 };
            let Some((bytes, source)) =
                picker.next(lacking - filled - edge, width - filled, later + edge)
            else {
                short += lacking - filled;
                break;
            };
            let start = if downwards { part.end - filled - bytes } else { part.start + filled };
            fills.push(Fill { hole, range: start..start + bytes, source });
            filled += bytes;
        }
    }
    if short > 0 {
        return Err(Obstacle::Memory { needed, short });
    }
    fills.sort_unstable_by_key(|fill| fill.range.start);
    Ok(Plan { window: range, kept, fills })
}
