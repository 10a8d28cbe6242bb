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
use crate::heap::planner::{Fill, InView, Part, Plan, Source, ViewPlan};
use crate::heap::{Heap, HeapState};
use crate::log::log;
use crate::tuning;

/// A claimed node, and the fence of the memory that is or will be under it.
struct Piece {
    node: NodeId,
    range: Range<u64>,
    fence: Fence,
}

/// A page on its way to a hole: a new one, unless it comes `from` another heap.
struct Arrival {
    to: Piece,
    from: Option<OfferedPage>,
    mapped: bool,
}

/// The view that the block is to lie in.
struct ClaimedView {
    /// The homes of its pages, if it is new.
    pages: Vec<Range<u64>>,
    address: Option<u64>,
    block: Range<u64>,
    lent: Vec<Piece>,
}

pub struct Claim {
    heap: &'static Heap,
    window: Range<u64>,
    pub new_bytes: u64,
    /// The size of the page that the driver would not give.
    pub refused_page: u64,
    kept: Vec<Piece>,
    /// In address order.
    arrivals: Vec<Arrival>,
    view: Option<ClaimedView>,
}

impl Claim {
    /// `blocks` are those of `heap`.
    pub fn new(
        heap: &'static Heap,
        blocks: &mut Blocks,
        (plan, view): (Plan, Option<ViewPlan>),
        offers: &mut Offers,
    ) -> Self {
        let new_bytes = plan.new_bytes();
        let pieces = |parts: Vec<Part>| -> Vec<_> {
            let piece = |(node, range)| Piece { node, range, fence: blocks[node].fence() };
            parts.into_iter().map(piece).collect()
        };
        let mut kept = pieces(plan.kept);
        let mut view = view.map(|ViewPlan { view, block, lent }| {
            let (pages, address) = match view {
                InView::Mapped(address) => (Vec::new(), Some(address)),
                InView::New(pages) => (pages, None),
            };
            ClaimedView { pages, address, block, lent: pieces(lent) }
        });
        let mut arrivals: Vec<_> = (plan.fills.into_iter())
            .map(|Fill { hole, range, source }| {
                let from =
                    (source == Source::OtherHeap).then(|| offers.take(range.end - range.start));
                let fence = from.as_ref().map_or(Fence::DONE, |page| page.fence);
                Arrival { to: Piece { node: hole, range, fence }, from, mapped: false }
            })
            .collect();
        let mut pieces: Vec<_> = (kept.iter_mut())
            .chain(arrivals.iter_mut().map(|page| &mut page.to))
            .chain(view.iter_mut().flat_map(|view| &mut view.lent))
            .collect();
        // From the top, since what is left below a cut keeps its id.
        pieces.sort_unstable_by_key(|piece| std::cmp::Reverse(piece.range.start));
        for piece in pieces {
            piece.node = blocks.carve(piece.node, piece.range.clone());
        }
        Self { heap, window: plan.window, new_bytes, refused_page: 0, kept, arrivals, view }
    }

    /// How many pages it creates, and how many it maps at another address.
    pub fn pages(&self) -> (usize, usize) {
        let passed = self.arrivals.iter().filter(|page| page.from.is_some()).count();
        (
            self.arrivals.len() - passed,
            passed + self.view.as_ref().map_or(0, |view| view.pages.len()),
        )
    }

    /// Puts pages under the whole block, and opens them. False if a view can get no addresses.
    pub fn map(&mut self, supply: &mut PageSupply, granule: u64) -> Result<bool> {
        let pages = &mut supply.pages;
        // Creating is the likeliest to fail, so it comes before there is more to undo.
        for passing in [false, true] {
            for page in self.arrivals.iter_mut().filter(|page| page.from.is_some() == passing) {
                let Range { start, end } = page.to.range;
                match &page.from {
                    None => pages
                        .create(start, end - start)
                        .inspect_err(|_| self.refused_page = end - start)?,
                    Some(from) => pages.alias(from.range.start, start)?,
                }
                page.mapped = true;
            }
        }
        for run in self.arrivals.chunk_by(|low, high| low.to.range.end == high.to.range.start) {
            pages.grant(run[0].to.range.start..run[run.len() - 1].to.range.end)?;
        }
        let Some(view) = self.view.as_mut().filter(|view| view.address.is_none()) else {
            return Ok(true);
        };
        view.address = supply.map_view(self.heap, &view.pages, granule)?;
        Ok(view.address.is_some())
    }

    /// The fences of the memory under the block.
    pub fn fences(&self) -> impl Iterator<Item = Fence> {
        let lent = self.view.iter().flat_map(|view| &view.lent);
        let arriving = self.arrivals.iter().map(|page| &page.to);
        self.kept.iter().chain(arriving).chain(lent).map(|piece| piece.fence)
    }

    /// Gives the block as one claimed node.
    pub fn commit(self, supply: &mut PageSupply) -> NodeId {
        let ((_, moved), mut pieces) = (self.pages(), self.kept);
        for Arrival { to, from, .. } in self.arrivals {
            // Work already queued still uses the old address, even on this same stream, so it retires.
            if let Some(OfferedPage { heap, node, fence, .. }) = from {
                supply.pages.hand_over(to.range.start);
                let state = &mut *heap.lock();
                supply.note_pass(state, fence);
                supply.retire(heap, state, node, fence);
            }
            pieces.push(to);
        }
        let HeapState { blocks, counts, .. } = &mut *self.heap.lock();
        counts.moves += moved as u64;
        let at_home = join_window(blocks, pieces, self.window);
        let Some(ClaimedView { pages, address: Some(view), block, lent }) = self.view else {
            return at_home.expect("the window has a piece");
        };
        let lent = lent.into_iter().map(|piece| piece.node).chain(at_home).collect();
        let node = blocks.lend(view + block.start..view + block.end, lent);
        if !pages.is_empty() {
            log!(debug, device = self.heap.device, pages = pages.len(), "new view");
            supply.mapped_in_views += pages.len() as u64;
            blocks.open_view(view);
            blocks.close_old_views(tuning::open_views() as usize);
        }
        node
    }

    /// Puts everything back. New mappings retire at once, as nothing has used them.
    pub fn roll_back(self, supply: &mut PageSupply) {
        let (mut state, mut offered) = (self.heap.lock(), Vec::new());
        for Arrival { to, from, mapped } in self.arrivals {
            offered.extend(from);
            if mapped {
                supply.retire(self.heap, &mut state, to.node, Fence::DONE);
            } else {
                state.blocks.make_hole(to.node);
            }
        }
        for piece in self.kept.into_iter().chain(self.view.into_iter().flat_map(|view| view.lent)) {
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
) -> Option<NodeId> {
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
    block
}
