//! How a graph heap's blocks pass to and between the keepers that `graph_heap` describes.
//!
//! Invariant: captured bytes pass only from keeper to keeper, and all of a heap's keepers end together.

use std::ops::Range;

use super::graph_heap::{Ended, GraphHeap, ReusedBy};
use super::request::{Placement, Request, Space};
use super::state::HeapState;
use crate::blocks::{Label, Merge, NodeId, State};
use crate::driver::Context;
use crate::fence::{NOBODY, TimelineId};
use crate::order::{self, TimelineRef};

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

    /// Notes that no work has run on a new block, nor will before its capture has ended.
    pub fn note_allocated_in(&mut self, address: u64, capture: u64) {
        if let Some(node) = self.blocks.find(address) {
            self.uses_of(node).allocated_in = Some(capture);
        }
    }

    /// Gives `anyone` what the `ended` keepers have, and makes them spare.
    pub fn share_ended_captures(&mut self, ended: &[ReusedBy], anyone: &TimelineRef) {
        let Some(graphs) = &mut self.graphs else { return };
        for (key, keeper) in &mut graphs.keepers {
            key.take_if(|key| ended.contains(key));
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
    pub fn end_captured_if_due(&mut self) -> Option<Ended> {
        let is_due = |graphs: &&mut Box<GraphHeap>| {
            !graphs.keepers.is_empty() && graphs.are_graphs_gone(self.context)
        };
        let ended = self.graphs.as_mut().filter(is_due)?.end();
        // These return to the stream that frees them again.
        let bound =
            self.live_blocks().filter(|(_, label)| !label.is_tensor && label.bound_to != NOBODY);
        bound.collect::<Vec<_>>().into_iter().for_each(|(node, _)| self.rebind(node, None));
        Some(ended)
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
