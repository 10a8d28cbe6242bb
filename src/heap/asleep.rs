//! A heap's sleeping pages, as its blocks and its counts see them. The device does the mapping and copying.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::state::HeapState;
use crate::blocks::{ALIGNMENT, IN_VIEW, Node, NodeId, State, join_neighbours};
use crate::fence::Fence;
use crate::order;

impl HeapState {
    /// Makes `pages`, which are in order, the ones that sleep.
    pub fn set_asleep(&mut self, pages: Vec<Range<u64>>) {
        self.clear_asleep();
        self.blocks.set_asleep(pages);
        self.set_asleep_bytes(self.asleep_bytes());
        self.check();
    }

    /// Puts the free memory of sleeping pages in the bins. Unless they are awake, `set_asleep` must follow
    /// before the heap is unlocked. No work can be pending on them, so only living graphs keep any.
    pub fn clear_asleep(&mut self) {
        let is_kept =
            |fence: Fence| !order::is_complete(fence) && order::timeline(fence.timeline).is_graph();
        self.blocks.clear_asleep(|fence| if is_kept(fence) { fence } else { Fence::DONE });
    }

    pub(super) fn asleep_bytes(&self) -> u64 {
        let live = self.blocks.walk().filter_map(|node| self.blocks.find(node.address));
        if self.blocks.has_asleep() { live.map(|id| self.blocks.asleep_in(id)).sum() } else { 0 }
    }

    pub(super) fn set_asleep_bytes(&mut self, bytes: u64) {
        let before = std::mem::replace(&mut self.counts.asleep, bytes);
        self.shared.asleep.fetch_add(bytes.wrapping_sub(before), Relaxed);
    }

    /// A block that another thread was just being given as the heap fell asleep was never counted.
    #[cold]
    pub(super) fn vacate_asleep(&mut self, node: NodeId) {
        self.set_asleep_bytes(self.counts.asleep.saturating_sub(self.blocks.asleep_in(node)));
    }

    /// The bytes at home, in order, that may still be read: those of live blocks, and of freed ones that
    /// wait for a graph, since each replay reads them again.
    pub fn contents(&self) -> Vec<Range<u64>> {
        self.contents_except(&[])
    }

    /// The same without the blocks at these addresses, which are in order.
    pub fn contents_except(&self, unwanted: &[u64]) -> Vec<Range<u64>> {
        let homes = |node: &Node| {
            let end = match node.state {
                State::Live => node.address + node.label().requested.next_multiple_of(ALIGNMENT),
                _ => node.end(),
            };
            let in_view =
                (node.space == IN_VIEW).then(|| self.blocks.homes_in_view(node.address..end));
            in_view.flatten().unwrap_or_else(|| std::iter::once(node.address..end).collect())
        };
        let blocks =
            self.blocks.walk().filter(|node| matches!(node.state, State::Live | State::Pending));
        let blocks = blocks.filter(|node| unwanted.binary_search(&node.address).is_err());
        let mut contents: Vec<_> = blocks.flat_map(homes).collect();
        contents.sort_unstable_by_key(|range| range.start);
        join_neighbours(contents)
    }
}
