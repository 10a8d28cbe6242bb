//! Blocks cut from regions of addresses: best fit, splitting and merging.
//!
//! It owns only bookkeeping, and touches no device: no unsafe, no CUDA. A *space* is a set of regions
//! with bins of its own. A free node's *owner* is its fence's timeline, and each owner has its own bins.
//!
//! Invariant: the nodes of a region tile it in address order. Splitting and merging keep the lower
//! node's id, so a region's first id never changes.
#![forbid(unsafe_code)]

mod asleep;
mod bins;
#[cfg(any(test, feature = "check"))]
mod check;
mod free_lists;
mod index;
mod node;
mod regions;
mod stamps;
#[cfg(test)]
mod tests;
mod views;

use std::collections::BTreeMap;
use std::sync::atomic::AtomicU64;

use crate::fence::{Fence, NOBODY, TimelineId};
pub use asleep::overlaps;
use free_lists::FreeLists;
use node::{Arena, NIL};
pub use node::{Label, Node, NodeId, State};
pub use views::{View, at_home, join_neighbours};

/// Every address and size is a multiple of this.
pub const ALIGNMENT: u64 = 512;
pub const SPACES: usize = 6;
/// What a block in a view has for its space.
pub const IN_VIEW: u8 = SPACES as u8;

pub struct Blocks {
    nodes: Arena,
    live: index::Index,
    free_lists: FreeLists,
    stamps: stamps::Stamps,
    stamping: bool,
    /// By address.
    regions: BTreeMap<u64, regions::Region>,
    holes: [BTreeMap<u64, NodeId>; SPACES],
    views: views::Views,
    asleep: asleep::Asleep,
}

impl std::ops::Index<NodeId> for Blocks {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id]
    }
}

/// Which free neighbours a freed block joins.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Merge {
    /// Those of its timeline and the ownerless ones, under the latest fence.
    Freely,
    /// Only those with the very same fence, so that nothing else has to wait for it.
    Equals,
}

impl Blocks {
    /// `layout_changes` is raised whenever a block in a view comes or goes.
    pub fn new(layout_changes: &'static AtomicU64) -> Self {
        Self {
            nodes: Arena::new(),
            live: index::Index::new(),
            free_lists: FreeLists::new(),
            stamps: stamps::Stamps::default(),
            stamping: false,
            regions: BTreeMap::new(),
            holes: Default::default(),
            asleep: asleep::Asleep::default(),
            views: views::Views::new(layout_changes),
        }
    }

    /// The best free block of `owner` that has `size` bytes, else the best ownerless one.
    #[inline(always)]
    pub fn best_fit(&self, space: u8, owner: TimelineId, size: u64) -> Option<NodeId> {
        match self.free_lists.best_fit(&self.nodes, owner, space, size) {
            None => self.free_lists.best_fit(&self.nodes, NOBODY, space, size),
            found => found,
        }
    }

    /// Claims `size` bytes at the low or the `high` end of a free block, which has room to align them.
    #[inline(always)]
    pub fn cut_from(&mut self, mut id: NodeId, size: u64, align: u64, high: bool) -> NodeId {
        if align > ALIGNMENT {
            let start = match high {
                true => (self[id].end() - size) / align * align,
                false => self[id].address.next_multiple_of(align),
            };
            return self.carve(id, start..start + size);
        }
        self.free_lists.remove(&mut self.nodes, id);
        if self[id].size > size {
            let mut rest = self.split(id, if high { self[id].size - size } else { size });
            if high {
                std::mem::swap(&mut id, &mut rest);
            }
            self.free_lists.insert(&mut self.nodes, rest);
        }
        self.nodes[id].state = State::Claimed;
        id
    }

    /// Whether a hole follows the node, if `above`, or else comes before it.
    #[inline(always)]
    pub fn is_beside_hole(&self, id: NodeId, above: bool) -> bool {
        self[if above { self[id].after } else { self[id].before }].state == State::Hole
    }

    /// A free block that serves uncut, with at least `size` and at most `most` bytes, from the first
    /// owner that has one.
    pub fn best_uncut(
        &self,
        space: u8,
        owners: &[TimelineId],
        (size, most): (u64, u64),
        align: u64,
    ) -> Option<NodeId> {
        let fits = |&id: &NodeId| self[id].size <= most && self[id].address.is_multiple_of(align);
        owners.iter().find_map(|&owner| {
            self.free_lists.best_fit(&self.nodes, owner, space, size).filter(fits)
        })
    }

    /// Cuts a node that is in no bin after `size` bytes, and gives the upper part.
    #[inline(always)]
    fn split(&mut self, id: NodeId, size: u64) -> NodeId {
        let rest = self.nodes.add();
        let lower = &mut self.nodes[id];
        let Node { address, size: whole, number, after, timeline, state, space, .. } = *lower;
        (lower.size, lower.after) = (size, rest);
        let upper = &mut self.nodes[rest];
        (upper.address, upper.size) = (address + size, whole - size);
        (upper.before, upper.after) = (id, after);
        (upper.timeline, upper.number) = (timeline, number);
        (upper.state, upper.space) = (state, space);
        self.nodes[after].before = rest;
        rest
    }

    /// Joins a node with the next one. Neither is in a bin.
    #[inline(always)]
    pub fn join(&mut self, lower: NodeId, upper: NodeId) {
        let Node { size, after, .. } = self[upper];
        self.nodes.remove(upper);
        self.nodes[after].before = lower;
        let node = &mut self.nodes[lower];
        (node.size, node.after) = (node.size + size, after);
    }

    /// Makes a claimed node live.
    #[inline(always)]
    pub fn occupy(&mut self, id: NodeId, label: Label) {
        let node = &mut self.nodes[id];
        node.previous = u32::try_from(node.size - label.requested).expect("less than 4 GiB spare");
        (node.state, node.has_uses, node.number) = (State::Live, false, label.id);
        (node.stream, node.tag, node.born_ns) = (label.stream, label.tag, label.born_ns);
        (node.timeline, node.is_tensor) = (label.bound_to, label.is_tensor);
        self.live.insert(&mut self.nodes, id);
    }

    /// The live block that starts at `address`.
    #[inline(always)]
    pub fn find(&self, address: u64) -> Option<NodeId> {
        self.live.find(&self.nodes, address)
    }

    /// Changes the timeline that a live block is bound to.
    pub fn bind(&mut self, id: NodeId, timeline: TimelineId) {
        self.nodes[id].timeline = timeline;
    }

    pub fn mark_has_uses(&mut self, id: NodeId) {
        self.nodes[id].has_uses = true;
    }

    /// Makes a live block claimed.
    #[inline(always)]
    pub fn vacate(&mut self, id: NodeId) {
        self.live.remove(&mut self.nodes, id);
        self.nodes[id].state = State::Claimed;
    }

    /// Sets a claimed node aside, as `Pending` or `Retiring`.
    pub fn set_aside(&mut self, id: NodeId, state: State) {
        self.nodes[id].state = state;
    }

    /// Frees a node that is claimed or set aside, and gives the run that it has become part of.
    #[inline(always)]
    pub fn free(&mut self, id: NodeId, fence: Fence, merge: Merge) -> NodeId {
        if self[id].space == IN_VIEW {
            self.free_in_view(id, fence, merge)
        } else if self.has_asleep() {
            self.free_around_sleep(id, fence, merge)
        } else {
            self.free_awake(id, fence, merge)
        }
    }

    #[inline(always)]
    fn free_awake(&mut self, mut id: NodeId, mut fence: Fence, merge: Merge) -> NodeId {
        let (own, part) = (fence, self[id].range());
        let mut joins = |node: &Node| {
            let joins = node.state == State::Free
                && match merge {
                    Merge::Freely => node.timeline == fence.timeline || node.timeline == NOBODY,
                    Merge::Equals => node.fence() == fence,
                };
            fence.sequence = if joins { fence.sequence.max(node.number) } else { fence.sequence };
            joins
        };
        while let (before, true) = (self[id].before, joins(&self[self[id].before])) {
            self.free_lists.remove(&mut self.nodes, before);
            self.join(before, id);
            id = before;
        }
        while let (after, true) = (self[id].after, joins(&self[self[id].after])) {
            self.free_lists.remove(&mut self.nodes, after);
            self.join(id, after);
        }
        let node = &mut self.nodes[id];
        (node.state, node.timeline, node.number) = (State::Free, fence.timeline, fence.sequence);
        self.free_lists.insert(&mut self.nodes, id);
        if self.stamping {
            self.stamp(part, own, id);
        }
        id
    }

    #[inline(never)]
    fn stamp(&mut self, part: std::ops::Range<u64>, fence: Fence, run: NodeId) {
        if fence.is_done() {
            self.stamps.clear(part, self.nodes[run].range());
        } else {
            self.stamps.stamp(part, fence, self.free_lists.newest(fence.timeline));
        }
    }

    /// From now on each free stamps its cells. With one stream that would be wasted time.
    #[cold]
    pub fn start_stamping(&mut self) {
        if std::mem::replace(&mut self.stamping, true) {
            return;
        }
        let owned: Vec<_> =
            self.free_lists.all_owners().flat_map(|owner| self.all_free(owner)).collect();
        for id in owned {
            self.stamp(self[id].range(), self[id].fence(), NIL);
        }
    }

    /// Makes ownerless what is finished among a timeline's free blocks, now that it has `passed`.
    /// Gives up after `most_unfinished` unfinished blocks, largest first.
    pub fn reclaim(&mut self, passed: Fence, most_unfinished: usize) {
        let mut chosen = Vec::new();
        for space in 0..SPACES as u8 {
            let mut unfinished = 0;
            chosen.extend(self.largest_first(passed.timeline, space).take_while(|&id| {
                unfinished += usize::from(self[id].fence() > passed);
                unfinished <= most_unfinished
            }));
        }
        for id in chosen {
            let run = self[id].range();
            let parts = match (self[id].fence() <= passed, self.stamping) {
                (true, _) => vec![run],
                (false, true) => self.stamps.finished(run, passed),
                (false, false) => continue,
            };
            // From the top, so that what is left below keeps its id.
            for part in parts.into_iter().rev() {
                let claimed = self.carve(id, part);
                self.free(claimed, Fence::DONE, Merge::Equals);
            }
        }
        self.free_lists.drop_if_empty(passed.timeline);
    }

    /// The timelines that may own free blocks, but for the suspended ones.
    pub fn owners(&self) -> impl Iterator<Item = TimelineId> {
        self.free_lists.owners()
    }

    /// The newest fence of the next owner in turn. Owners with nothing free drop out.
    pub fn next_owner(&mut self) -> Option<Fence> {
        self.free_lists.next_owner()
    }

    /// Takes the owner that `next_owner` has just given out of the turns, until it is resumed.
    pub fn suspend_last_owner(&mut self) {
        self.free_lists.suspend_last();
    }

    /// A suspended owner has the next turn.
    pub fn resume_owner(&mut self, owner: TimelineId) {
        self.free_lists.resume(owner);
    }

    pub fn has_suspended_owners(&self) -> bool {
        self.free_lists.suspended > 0
    }

    pub fn owner_count(&self) -> usize {
        self.free_lists.owner_count()
    }

    /// A fence that covers all of a timeline's free blocks, if it has any.
    pub fn newest(&self, timeline: TimelineId) -> Option<Fence> {
        self.free_lists
            .has_blocks(timeline)
            .then(|| Fence { timeline, sequence: self.free_lists.newest(timeline) })
    }

    /// Free blocks of at least `size` bytes, about smallest first.
    pub fn smallest_first(
        &self,
        owner: TimelineId,
        space: u8,
        size: u64,
    ) -> impl Iterator<Item = NodeId> {
        let bins = self.free_lists.bins(owner, space).into_iter();
        bins.flat_map(move |bins| bins.smallest_first(&self.nodes, size))
            .filter(move |&id| self[id].size >= size)
    }

    /// Free blocks, about largest first.
    pub fn largest_first(&self, owner: TimelineId, space: u8) -> impl Iterator<Item = NodeId> {
        self.free_lists
            .bins(owner, space)
            .into_iter()
            .flat_map(|bins| bins.largest_first(&self.nodes))
    }

    fn all_free(&self, owner: TimelineId) -> impl Iterator<Item = NodeId> {
        (0..SPACES as u8).flat_map(move |space| self.largest_first(owner, space))
    }

    #[inline]
    pub fn free_bytes(&self) -> u64 {
        self.free_lists.bytes
    }

    /// The free bytes of the owners that are `chosen`, by a walk over their blocks.
    pub fn free_bytes_of(&self, chosen: impl Fn(TimelineId) -> bool) -> u64 {
        let owners = self.free_lists.all_owners().filter(|&owner| chosen(owner));
        owners.flat_map(|owner| self.all_free(owner)).map(|id| self[id].size).sum()
    }

    pub fn free_blocks(&self) -> u64 {
        self.free_lists.blocks
    }

    /// Exact unless the top bin of an owner has more than 64 blocks.
    pub fn largest_free(&self) -> u64 {
        let largest = |owner, space| {
            let mut sizes = self.largest_first(owner, space).take(64).map(|id| self[id].size);
            let first = sizes.next().unwrap_or(0);
            sizes.take_while(|&size| size >= first - first / 16).fold(first, u64::max)
        };
        let owners = self.free_lists.all_owners().chain([NOBODY]);
        owners
            .flat_map(|owner| (0..SPACES as u8).map(move |space| largest(owner, space)))
            .max()
            .unwrap_or(0)
    }
}
