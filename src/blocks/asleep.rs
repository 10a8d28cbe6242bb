//! The addresses whose pages are asleep, and the free memory there, which serves nobody.
//!
//! Live blocks stay as they are. Invariant: no node in a bin touches a sleeping address, and a node whose
//! state is `Asleep` lies wholly on them.

use std::ops::Range;

use super::node::{Node, NodeId, State};
use super::{Blocks, IN_VIEW, Merge, join_neighbours};
use crate::fence::{Fence, NOBODY};

#[derive(Default)]
pub(super) struct Asleep {
    /// At home, in order, with neighbours joined.
    ranges: Vec<Range<u64>>,
    free: Vec<NodeId>,
}

/// The parts of `range` that are in one of `sorted`, which do not overlap.
pub fn overlaps(
    sorted: &[Range<u64>],
    Range { start, end }: Range<u64>,
) -> impl DoubleEndedIterator<Item = Range<u64>> {
    let from = &sorted[sorted.partition_point(|each| each.end <= start)..];
    let touched = &from[..from.partition_point(|each| each.start < end)];
    touched.iter().map(move |each| each.start.max(start)..each.end.min(end))
}

impl Blocks {
    #[inline(always)]
    pub fn has_asleep(&self) -> bool {
        !self.asleep.ranges.is_empty()
    }

    /// The bytes of a node that are on sleeping pages.
    pub fn asleep_in(&self, id: NodeId) -> u64 {
        let parts = self.homes_of(id).flat_map(|home| overlaps(&self.asleep.ranges, home));
        parts.map(|part| part.end - part.start).sum()
    }

    /// By address, the same for each node that has any. Bytes on loan count in their view.
    pub fn asleep_by_address(&self) -> impl Iterator<Item = (u64, u64)> {
        let bytes = |node: &Node| {
            let in_view = (node.space == IN_VIEW).then(|| self.homes_in_view(node.range()));
            let homes =
                in_view.flatten().unwrap_or_else(|| std::iter::once(node.range()).collect());
            let parts = homes.into_iter().flat_map(|home| overlaps(&self.asleep.ranges, home));
            parts.map(|part| part.end - part.start).sum()
        };
        let nodes = self.has_asleep().then(|| self.walk()).into_iter().flatten();
        let own = nodes.filter(|node| node.state != State::Lent);
        own.map(move |node| (node.address, bytes(node))).filter(|&(_, bytes)| bytes > 0)
    }

    /// Whether any of the live block at `address` is.
    pub fn is_asleep(&self, address: u64) -> bool {
        self.find(address).is_some_and(|id| self.asleep_in(id) > 0)
    }

    /// The sleeping addresses at home, and the blocks in views that have any.
    pub fn asleep_runs(&self) -> Vec<Range<u64>> {
        let in_views = self.blocks_in_views().filter(|&id| self.asleep_in(id) > 0);
        self.asleep.ranges.iter().cloned().chain(in_views.map(|id| self[id].range())).collect()
    }

    /// Takes the free memory on `pages`, which are in order, out of the bins. Nothing is asleep before.
    pub fn set_asleep(&mut self, pages: Vec<Range<u64>>) {
        assert!(!self.has_asleep());
        self.asleep.ranges = join_neighbours(pages);
        let owners = self.free_lists.all_owners().chain([NOBODY]);
        for run in owners.flat_map(|owner| self.all_free(owner)).collect::<Vec<_>>() {
            // From the top, since what is left below a cut keeps its id.
            for part in overlaps(&self.asleep.ranges, self[run].range()).rev().collect::<Vec<_>>() {
                let fence = self[run].fence();
                let claimed = self.carve(run, part);
                self.keep_asleep(claimed, fence);
            }
        }
    }

    /// Puts all of that memory back, each part under the fence that `settle` gives for its own.
    pub fn clear_asleep(&mut self, settle: impl Fn(Fence) -> Fence) {
        for id in std::mem::take(&mut self.asleep).free {
            self.free(id, settle(self[id].fence()), Merge::Equals);
        }
    }

    fn keep_asleep(&mut self, id: NodeId, fence: Fence) -> NodeId {
        let node = &mut self.nodes[id];
        (node.state, node.timeline, node.number) = (State::Asleep, fence.timeline, fence.sequence);
        self.asleep.free.push(id);
        id
    }

    /// `free` for a node at home, any parts of which may be asleep.
    #[cold]
    #[inline(never)]
    pub(super) fn free_around_sleep(&mut self, id: NodeId, fence: Fence, merge: Merge) -> NodeId {
        let range = self[id].range();
        let sleeping: Vec<_> = overlaps(&self.asleep.ranges, range.clone()).collect();
        let free = |blocks: &mut Self, part: NodeId| match sleeping
            .iter()
            .any(|each| each.start == blocks[part].address)
        {
            true => blocks.keep_asleep(part, fence),
            false => blocks.free_awake(part, fence, merge),
        };
        self.nodes[id].state = State::Claimed;
        let edges = sleeping.iter().rev().flat_map(|part| [part.end, part.start]);
        for edge in edges.filter(|&edge| range.start < edge && edge < range.end) {
            let above = self.cut(id, edge);
            free(self, above);
        }
        free(self, id)
    }

    #[cfg(any(test, feature = "check"))]
    pub(super) fn check_asleep(&self) {
        let of = |state| self.walk().filter(move |node| node.state == state);
        assert!(
            of(State::Free)
                .all(|node| overlaps(&self.asleep.ranges, node.range()).next().is_none())
        );
        assert_eq!(of(State::Asleep).count(), self.asleep.free.len());
        assert!(self.asleep.free.iter().all(|&id| self.asleep_in(id) == self[id].size));
    }
}
