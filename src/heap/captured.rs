//! What makes a heap a graph heap: the timelines that own its captured memory.
//!
//! Memory is *captured* once a graph may use its address. Free, it belongs to a *keeper*: a timeline
//! of the heap's own that reads as a living graph's, so nothing moves or unmaps it. Live, it is bound
//! to one. Each keeper stands for those who may reuse its memory with no wait.
//!
//! Invariant: captured bytes pass only from keeper to keeper, and all of a heap's keepers end together.

use std::ops::Range;

use super::request::{Placement, Request, Space};
use super::state::HeapState;
use crate::blocks::{Label, Merge, NodeId, State};
use crate::driver::{Context, Stream};
use crate::fence::{Fence, NOBODY, TimelineId};
use crate::order::{self, Keeper, TimelineRef};

/// PyTorch's id of a graph pool or a `MemPool`.
pub type PoolId = [u64; 2];

/// Who may reuse a keeper's free memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReusedBy {
    /// Tensors on this stream, in a capture or not. That is PyTorch's rule.
    Stream(Stream),
    /// One branch of a capture that may still be open.
    Branch {
        capture: u64,
        branch: TimelineId,
    },
    /// Nobody, until this capture has ended.
    AfterCapture(u64),
    Anyone,
}

impl ReusedBy {
    /// For a block that was live when a capture touched its heap.
    fn of_live(label: &Label) -> Self {
        if label.is_tensor { Self::Stream(Stream::from_number(label.stream)) } else { Self::Anyone }
    }

    fn capture(self) -> Option<u64> {
        match self {
            Self::Branch { capture, .. } | Self::AfterCapture(capture) => Some(capture),
            Self::Stream(_) | Self::Anyone => None,
        }
    }
}

#[derive(Default)]
pub struct GraphHeap {
    pub pool: Option<PoolId>,
    /// One with no `ReusedBy` is spare.
    keepers: Vec<(Option<ReusedBy>, Keeper)>,
    /// The captures that have touched it, and the fences of their graphs. PyTorch counts its own.
    graphs: Vec<(u64, Fence)>,
    /// Whether a capture has ever touched it. From then on no allocation is warm.
    pub is_touched: bool,
    /// Whether every live block is captured.
    pub is_all_captured: bool,
}

impl GraphHeap {
    pub fn new(pool: Option<PoolId>) -> Self {
        Self { pool, ..Self::default() }
    }

    /// Those from before a reset are of no more use.
    pub fn keeper(&self, reused_by: ReusedBy, context: &Context) -> Option<TimelineRef> {
        let is_it =
            |(key, keeper): &&(_, Keeper)| *key == Some(reused_by) && keeper.context.is(context);
        self.keepers.iter().find(is_it).map(|(_, keeper)| TimelineRef::clone(keeper))
    }

    /// The same, from a spare one or else from `new`, if there is none yet.
    pub fn find_or_add_keeper(
        &mut self,
        reused_by: ReusedBy,
        context: &Context,
        new: Option<Keeper>,
    ) -> Option<TimelineRef> {
        if self.keeper(reused_by, context).is_none() {
            match self
                .keepers
                .iter_mut()
                .find(|(key, keeper)| key.is_none() && keeper.context.is(context))
            {
                Some((spare, _)) => *spare = Some(reused_by),
                None => self.keepers.push((Some(reused_by), new?)),
            }
        }
        self.keeper(reused_by, context)
    }

    pub fn add_graph(&mut self, graph: (u64, Fence)) {
        if !self.graphs.iter().rev().any(|&(capture, _)| capture == graph.0) {
            self.graphs.retain(|&(_, fence)| !order::is_complete(fence));
            self.graphs.push(graph);
        }
    }

    /// The captures that keepers stand for.
    pub fn captures(&self) -> Vec<u64> {
        self.keepers.iter().filter_map(|(key, _)| key.and_then(ReusedBy::capture)).collect()
    }
}

impl HeapState {
    /// Of a graph heap.
    pub fn graphs(&mut self) -> &mut GraphHeap {
        self.graphs.get_or_insert_default()
    }

    fn is_captured(label: &Label) -> bool {
        label.bound_to != NOBODY && order::timeline(label.bound_to).is_graph()
    }

    fn live_blocks(&self) -> impl Iterator<Item = (NodeId, Label)> {
        let live = self.blocks.walk().filter(|node| node.state == State::Live);
        live.filter_map(|node| Some((self.blocks.find(node.address)?, node.label())))
    }

    fn rebind(&mut self, node: NodeId, to: Option<TimelineRef>) {
        let (from, to_id) =
            (self.blocks[node].label().bound_to, to.as_ref().map_or(NOBODY, |to| to.id));
        if from != NOBODY {
            *self.bound.live_blocks(from) -= 1;
        }
        if let Some(to) = to {
            self.bound.add(to);
            *self.bound.live_blocks(to_id) += 1;
        }
        self.blocks.bind(node, to_id);
    }

    /// Makes every live block captured, or stops at one whose keeper has to be made first.
    pub fn capture_live_blocks(&mut self, context: &Context) -> Result<(), ReusedBy> {
        self.graphs().is_touched = true;
        if self.graphs().is_all_captured {
            return Ok(());
        }
        let uncaptured = self.live_blocks().filter(|(_, label)| !Self::is_captured(label));
        for (node, label) in uncaptured.collect::<Vec<_>>() {
            let reused_by = ReusedBy::of_live(&label);
            let keeper = self.graphs().keeper(reused_by, context).ok_or(reused_by)?;
            self.rebind(node, Some(keeper));
        }
        self.graphs().is_all_captured = true;
        Ok(())
    }

    /// Gives `anyone` what was kept for the `ended` captures, and makes those keepers spare.
    pub fn share_ended_captures(&mut self, ended: &[u64], anyone: &TimelineRef) {
        let Some(graphs) = &mut self.graphs else { return };
        for (key, keeper) in &mut graphs.keepers {
            key.take_if(|key| key.capture().is_some_and(|capture| ended.contains(&capture)));
            // A spare one still gets the blocks that were waiting for a recorded stream.
            let of = |space: Space| self.blocks.largest_first(keeper.id, space.0);
            let free: Vec<_> =
                Space::ALL.into_iter().filter(|_| key.is_none()).flat_map(of).collect();
            for run in free {
                let claimed = self.blocks.carve(run, self.blocks[run].range());
                self.blocks.free(claimed, anyone.defer(), Merge::Equals);
            }
        }
    }

    /// Of a released heap: once its graphs are gone, its captured memory becomes like any other.
    pub fn end_captured_if_due(&mut self) {
        let is_due = |graphs: &&mut Box<GraphHeap>| {
            !graphs.keepers.is_empty()
                && graphs.graphs.iter().all(|&(_, fence)| order::is_complete(fence))
        };
        let Some(graphs) = self.graphs.as_mut().filter(is_due) else { return };
        graphs.keepers.clear();
        // These return to the stream that frees them again.
        let bound =
            self.live_blocks().filter(|(_, label)| !label.is_tensor && label.bound_to != NOBODY);
        bound.collect::<Vec<_>>().into_iter().for_each(|(node, _)| self.rebind(node, None));
    }

    /// Claims the block in a free block of `owner`, if one fits.
    pub fn take_of(&mut self, request: &Request, owner: TimelineId) -> Option<NodeId> {
        let run = self.blocks.best_fit(request.space.0, owner, request.padded())?;
        let is_owners = self.blocks[run].fence().timeline == owner;
        is_owners.then(|| self.take_anywhere(&Request { owner, ..*request }))?
    }

    /// Claims the block at `address`, at home or in a view, if all its bytes are free and the request's own.
    pub fn take_at(&mut self, address: u64, request: &Request) -> Option<NodeId> {
        let block = address..address + request.size;
        let in_view = self.blocks.homes_in_view(block.clone());
        let homes = in_view.clone().unwrap_or_else(|| vec![block.clone()]);
        let mut parts: Vec<(NodeId, Range<u64>)> = Vec::new();
        for run in Space::ALL
            .into_iter()
            .flat_map(|space| self.blocks.largest_first(request.owner, space.0))
        {
            let run_range = self.blocks[run].range();
            let overlaps = homes
                .iter()
                .map(|home| home.start.max(run_range.start)..home.end.min(run_range.end));
            parts.extend(overlaps.filter(|part| !part.is_empty()).map(|part| (run, part)));
        }
        if parts.iter().map(|(_, part)| part.end - part.start).sum::<u64>() != request.size {
            return None;
        }
        if in_view.is_some() {
            return Some(self.blocks.lend_parts(block, parts));
        }
        let &[(run, _)] = &parts[..] else { return None };
        let is_cut = request.placement == Placement::Shared;
        let taken = if is_cut { block } else { self.blocks[run].range() };
        (taken.start == address).then(|| self.blocks.carve(run, taken))
    }
}
