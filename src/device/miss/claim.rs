//! Carrying out a plan: claim its addresses, call the driver with the heap unlocked, then commit or
//! roll back.
//!
//! Invariant: every node that it has claimed ends in the block, in a bin, as a hole, or retiring.

use std::ops::Range;

use super::passing::{OfferedPage, Offers};
use crate::blocks::{Blocks, Merge, NodeId};
use crate::device::supply::PageSupply;
use crate::error::Result;
use crate::fence::Fence;
use crate::heap::Heap;
use crate::heap::planner::{Plan, Source};
use crate::pages::Pages;
use crate::tuning;

/// A claimed node, and the fence of the memory that is or will be under it.
struct Piece {
    node: NodeId,
    range: Range<u64>,
    fence: Fence,
}

enum Origin {
    New,
    ThisHeap(Piece),
    OtherHeap(OfferedPage),
}

impl Origin {
    /// The page's present address and its fence, unless it is new.
    fn page(&self) -> Option<(u64, Fence)> {
        match self {
            Self::New => None,
            Self::ThisHeap(Piece { range, fence, .. })
            | Self::OtherHeap(OfferedPage { range, fence, .. }) => Some((range.start, *fence)),
        }
    }
}

/// A page on its way to a hole.
struct Arrival {
    to: Piece,
    from: Origin,
    mapped: bool,
}

pub struct Claim {
    heap: &'static Heap,
    window: Range<u64>,
    pub new_bytes: u64,
    kept: Vec<Piece>,
    /// In address order.
    arrivals: Vec<Arrival>,
}

impl Claim {
    /// `blocks` are those of `heap`.
    pub fn new(heap: &'static Heap, blocks: &mut Blocks, plan: Plan, offers: &mut Offers) -> Self {
        let new_bytes = plan.new_bytes();
        let of_run = |node: NodeId, range| Piece { node, range, fence: blocks[node].fence() };
        let mut kept: Vec<_> =
            plan.kept.into_iter().map(|(run, range)| of_run(run, range)).collect();
        let mut arrivals: Vec<_> = (plan.fills.into_iter())
            .map(|fill| {
                let from = match fill.source {
                    Source::New => Origin::New,
                    Source::Moved(page) => Origin::ThisHeap(of_run(page.run, page.range)),
                    Source::OtherHeap => {
                        Origin::OtherHeap(offers.take(fill.range.end - fill.range.start))
                    }
                };
                let fence = from.page().map_or(Fence::DONE, |(_, fence)| fence);
                Arrival {
                    to: Piece { node: fill.hole, range: fill.range, fence },
                    from,
                    mapped: false,
                }
            })
            .collect();
        let mut pieces: Vec<_> = kept.iter_mut().collect();
        for Arrival { to, from, .. } in &mut arrivals {
            pieces.push(to);
            if let Origin::ThisHeap(from) = from {
                pieces.push(from);
            }
        }
        // From the top, since what is left below a cut keeps its id.
        pieces.sort_unstable_by_key(|piece| std::cmp::Reverse(piece.range.start));
        for piece in pieces {
            piece.node = blocks.carve(piece.node, piece.range.clone());
        }
        Self { heap, window: plan.window, new_bytes, kept, arrivals }
    }

    /// How many pages it creates, and how many it moves.
    pub fn pages(&self) -> (usize, usize) {
        let moved = self.arrivals.iter().filter(|page| page.from.page().is_some()).count();
        (self.arrivals.len() - moved, moved)
    }

    /// Puts pages under the whole window, and opens them.
    pub fn map(&mut self, pages: &mut Pages) -> Result<()> {
        // Creating is the likeliest to fail, so it comes before there are moves to undo.
        for moving in [false, true] {
            for page in self.arrivals.iter_mut().filter(|page| page.from.page().is_some() == moving)
            {
                let Range { start, end } = page.to.range;
                match page.from.page() {
                    None => pages.create(start, end - start)?,
                    Some((old, _)) => pages.alias(old, start)?,
                }
                page.mapped = true;
            }
        }
        for run in self.arrivals.chunk_by(|low, high| low.to.range.end == high.to.range.start) {
            pages.grant(run[0].to.range.start..run[run.len() - 1].to.range.end)?;
        }
        Ok(())
    }

    /// The fences of the memory under the window.
    pub fn fences(&self) -> impl Iterator<Item = Fence> {
        self.kept.iter().chain(self.arrivals.iter().map(|page| &page.to)).map(|piece| piece.fence)
    }

    /// Gives the block as one claimed node. `bound` is whether it is stream-bound.
    pub fn commit(self, supply: &mut PageSupply, bound: bool) -> NodeId {
        let (created, moved) = self.pages();
        let (mut pieces, mut moved_within) = (self.kept, Vec::new());
        // Work already queued still uses an old address, even on this same stream, so it retires.
        for Arrival { to, from, .. } in self.arrivals {
            match from {
                Origin::New => {}
                Origin::ThisHeap(from) => moved_within.push(from),
                Origin::OtherHeap(OfferedPage { heap, node, fence, .. }) => {
                    supply.pages.hand_over(to.range.start);
                    let state = &mut *heap.lock();
                    supply.note_pass(state, fence);
                    supply.retire(heap, state, node, fence);
                }
            }
            pieces.push(to);
        }
        let rate = if bound { tuning::bound_moves_per_page() } else { tuning::moves_per_page() };
        let earned = created as f64 * rate;
        supply.move_budget = (supply.move_budget + earned - moved_within.len() as f64).max(0.0);

        let state = &mut *self.heap.lock();
        state.counts.moves += moved as u64;
        moved_within
            .into_iter()
            .for_each(|from| supply.retire(self.heap, state, from.node, from.fence));
        join_window(&mut state.blocks, pieces, self.window)
    }

    /// Puts everything back. New mappings retire at once, as nothing has used them.
    pub fn roll_back(self, supply: &mut PageSupply) {
        let (mut pieces, mut offered) = (self.kept, Vec::new());
        let mut state = self.heap.lock();
        for Arrival { to, from, mapped } in self.arrivals {
            match from {
                Origin::New => {}
                Origin::ThisHeap(from) => pieces.push(from),
                Origin::OtherHeap(page) => offered.push(page),
            }
            if mapped {
                supply.retire(self.heap, &mut state, to.node, Fence::DONE);
            } else {
                state.blocks.make_hole(to.node);
            }
        }
        for piece in pieces {
            state.blocks.free(piece.node, piece.fence, Merge::Equals);
        }
        drop(state);
        offered.into_iter().for_each(OfferedPage::give_back);
    }
}

/// Joins what lies in the window into one node. What is left of the pages keeps its own fence, since
/// a wait has ordered only this stream after it.
fn join_window(
    blocks: &mut Blocks,
    mut pieces: Vec<Piece>,
    Range { start, end }: Range<u64>,
) -> NodeId {
    pieces.sort_unstable_by_key(|piece| piece.range.start);
    let mut block = None;
    for Piece { mut node, range, fence } in pieces {
        if range.end <= start || end <= range.start {
            blocks.free(node, fence, Merge::Equals);
            continue;
        }
        if range.start < start {
            let below = node;
            node = blocks.cut(below, start);
            blocks.free(below, fence, Merge::Equals);
        }
        if end < range.end {
            let above = blocks.cut(node, end);
            blocks.free(above, fence, Merge::Equals);
        }
        match block {
            Some(block) => blocks.join(block, node),
            None => block = Some(node),
        }
    }
    block.expect("the window has a piece")
}
