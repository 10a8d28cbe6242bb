//! Free blocks by owner and space, and the owners that have any.
//!
//! It owns each owner's bins, and the order in which owners are polled. Invariant: its totals are
//! those of the nodes in the bins.

use std::collections::VecDeque;

use super::SPACES;
use super::bins::Bins;
use super::node::{Arena, Node, NodeId};
use crate::fence::{Fence, NOBODY, TimelineId};

#[derive(Default)]
struct FreeList {
    bins: [Option<Box<Bins>>; SPACES],
    /// No block here has, or ever had, a later sequence.
    newest: u64,
    blocks: u32,
    /// Whether it is in `owners` or suspended, as every owner's list with bins is.
    listed: bool,
    suspended: bool,
}

pub struct FreeLists {
    by_timeline: Vec<FreeList>,
    owners: VecDeque<TimelineId>,
    pub suspended: usize,
    pub bytes: u64,
    pub blocks: u64,
}

impl FreeLists {
    pub fn new() -> Self {
        Self { by_timeline: Vec::new(), owners: VecDeque::new(), suspended: 0, bytes: 0, blocks: 0 }
    }

    #[inline(always)]
    pub fn bins(&self, owner: TimelineId, space: u8) -> Option<&Bins> {
        self.by_timeline.get(owner as usize)?.bins[space as usize].as_deref()
    }

    #[inline(always)]
    pub fn best_fit(
        &self,
        nodes: &Arena,
        owner: TimelineId,
        space: u8,
        size: u64,
    ) -> Option<NodeId> {
        self.bins(owner, space)?.best_fit(nodes, size)
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Arena, id: NodeId) {
        let Node { timeline, space, size, number, .. } = nodes[id];
        if self.bins(timeline, space).is_none() {
            self.open(timeline, space);
        }
        let list = &mut self.by_timeline[timeline as usize];
        list.bins[space as usize].as_mut().expect("just opened").insert(nodes, id);
        (list.newest, list.blocks) = (list.newest.max(number), list.blocks + 1);
        (self.bytes, self.blocks) = (self.bytes + size, self.blocks + 1);
    }

    #[cold]
    fn open(&mut self, owner: TimelineId, space: u8) {
        if self.by_timeline.len() <= owner as usize {
            self.by_timeline.resize_with(owner as usize + 1, FreeList::default);
        }
        let list = &mut self.by_timeline[owner as usize];
        list.bins[space as usize] = Some(Bins::new());
        if owner != NOBODY && !std::mem::replace(&mut list.listed, true) {
            self.owners.push_back(owner);
        }
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Arena, id: NodeId) {
        let Node { timeline, space, size, .. } = nodes[id];
        let list = &mut self.by_timeline[timeline as usize];
        list.bins[space as usize].as_mut().expect("a free block is in bins").remove(nodes, id);
        list.blocks -= 1;
        (self.bytes, self.blocks) = (self.bytes - size, self.blocks - 1);
    }

    pub fn has_blocks(&self, owner: TimelineId) -> bool {
        self.by_timeline.get(owner as usize).is_some_and(|list| list.blocks > 0)
    }

    pub fn newest(&self, owner: TimelineId) -> u64 {
        self.by_timeline[owner as usize].newest
    }

    /// A stream that is gone must not keep kilobytes of bins.
    pub fn drop_if_empty(&mut self, owner: TimelineId) {
        if let Some(list) = self.by_timeline.get_mut(owner as usize).filter(|list| list.blocks == 0)
        {
            list.bins = Default::default();
        }
    }

    pub fn owners(&self) -> impl Iterator<Item = TimelineId> {
        self.owners.iter().copied()
    }

    /// The suspended ones too.
    pub fn all_owners(&self) -> impl Iterator<Item = TimelineId> {
        (0..).zip(&self.by_timeline).filter(|(_, list)| list.listed).map(|(owner, _)| owner)
    }

    pub fn suspend_last(&mut self) {
        let owner = self.owners.pop_back().expect("an owner has just had its turn");
        self.by_timeline[owner as usize].suspended = true;
        self.suspended += 1;
    }

    pub fn resume(&mut self, owner: TimelineId) {
        if let Some(list) = self.by_timeline.get_mut(owner as usize).filter(|list| list.suspended) {
            list.suspended = false;
            self.suspended -= 1;
            self.owners.push_front(owner);
        }
    }

    pub fn owner_count(&self) -> usize {
        self.owners.len()
    }

    pub fn next_owner(&mut self) -> Option<Fence> {
        loop {
            let timeline = self.owners.pop_front()?;
            if self.has_blocks(timeline) {
                self.owners.push_back(timeline);
                return Some(Fence { timeline, sequence: self.newest(timeline) });
            }
            self.drop_if_empty(timeline);
            self.by_timeline[timeline as usize].listed = false;
        }
    }
}
