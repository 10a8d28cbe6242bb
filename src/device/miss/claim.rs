//! Carrying out a plan: claim its addresses, call the driver with the state unlocked, then commit
//! or roll back.

use std::ops::Range;

use super::plan::Plan;
use crate::blocks::{Heap, Merge, NodeId};
use crate::error::Result;
use crate::fence::Fence;
use crate::pages::Pages;
use crate::pool::reclaim::retire;
use crate::pool::state::State;
use crate::pool::{Backing, tuning};

/// A claimed node, and the fence of the memory that is or will be under it.
#[derive(Clone)]
struct Piece {
    node: NodeId,
    range: Range<u64>,
    fence: Fence,
}

/// A page on its way to a hole.
struct Arrival {
    to: Piece,
    from: Option<Piece>,
    mapped: bool,
}

pub struct Claim {
    window: Range<u64>,
    kept: Vec<Piece>,
    /// In address order.
    arrivals: Vec<Arrival>,
}

impl Claim {
    pub fn new(heap: &mut Heap, plan: Plan) -> Self {
        let piece = |node: NodeId, range, fence| Piece { node, range, fence };
        let of_run = |run: NodeId, range| piece(run, range, heap[run].fence());
        let mut kept: Vec<_> =
            plan.kept.into_iter().map(|(run, range)| of_run(run, range)).collect();
        let mut arrivals: Vec<_> = (plan.fills.into_iter())
            .map(|fill| {
                let from = fill.source.map(|source| of_run(source.run, source.range));
                let to = piece(
                    fill.hole,
                    fill.range,
                    from.as_ref().map_or(Fence::DONE, |from| from.fence),
                );
                Arrival { to, from, mapped: false }
            })
            .collect();
        let ends = arrivals.iter_mut().flat_map(|page| [Some(&mut page.to), page.from.as_mut()]);
        let mut pieces: Vec<_> = kept.iter_mut().chain(ends.flatten()).collect();
        // From the top, since what is left below a cut keeps its id.
        pieces.sort_unstable_by_key(|piece| std::cmp::Reverse(piece.range.start));
        for piece in pieces {
            piece.node = heap.carve(piece.node, piece.range.clone());
        }
        Self { window: plan.window, kept, arrivals }
    }

    pub fn pages(&self) -> (usize, usize) {
        let moved = self.arrivals.iter().filter(|page| page.from.is_some()).count();
        (self.arrivals.len() - moved, moved)
    }

    /// Puts pages under the whole window, and opens them.
    pub fn map(&mut self, pages: &mut Pages) -> Result<()> {
        // Creating is the likeliest to fail, so it comes before there are moves to undo.
        for moving in [false, true] {
            for page in self.arrivals.iter_mut().filter(|page| page.from.is_some() == moving) {
                let Range { start, end } = page.to.range;
                match &page.from {
                    None => pages.create(start, end - start)?,
                    Some(from) => pages.alias(from.range.start, start)?,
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

    /// Gives the block as one claimed node. What is left of the pages keeps its own fence: the
    /// wait has ordered only this stream after it.
    pub fn commit(self, state: &mut State, backing: &mut Backing, bound: bool) -> NodeId {
        let (created, moved) = self.pages();
        state.counts.moves += moved as u64;
        let rate = if bound { tuning::bound_moves_per_page() } else { tuning::moves_per_page() };
        let earned = created as f64 * rate;
        backing.move_budget = (backing.move_budget + earned - moved as f64).max(0.0);

        let mut pieces = self.kept;
        for Arrival { to, from, .. } in self.arrivals {
            pieces.push(to);
            // Work already queued still uses the old address, even on this same stream.
            from.inspect(|from| retire(state, backing, from.node, from.fence));
        }
        pieces.sort_unstable_by_key(|piece| piece.range.start);
        let (heap, Range { start, end }) = (&mut state.heap, self.window);
        let mut block = None;
        for Piece { mut node, range, fence } in pieces {
            if range.end <= start || end <= range.start {
                heap.free(node, fence, Merge::Equals);
                continue;
            }
            if range.start < start {
                let below = node;
                node = heap.cut(below, start);
                heap.free(below, fence, Merge::Equals);
            }
            if end < range.end {
                let above = heap.cut(node, end);
                heap.free(above, fence, Merge::Equals);
            }
            match block {
                Some(block) => heap.fuse(block, node),
                None => block = Some(node),
            }
        }
        block.expect("the window has a piece")
    }

    /// Puts everything back. New mappings retire at once, as nothing has used them.
    pub fn roll_back(self, state: &mut State, backing: &mut Backing) {
        let mut pieces = self.kept;
        for Arrival { to, from, mapped } in self.arrivals {
            pieces.extend(from);
            if mapped {
                retire(state, backing, to.node, Fence::DONE);
            } else {
                state.heap.make_hole(to.node);
            }
        }
        for piece in pieces {
            state.heap.free(piece.node, piece.fence, Merge::Equals);
        }
    }
}
