//! Regions and their holes: what a miss or a trim does to the blocks.
//!
//! Invariant: holes that touch are one hole, and nothing merges across a region's ends.

use std::ops::Range;

use super::Blocks;
use super::node::{Node, NodeId, State};

pub(super) struct Region {
    pub first: NodeId,
    pub end: u64,
    is_slab: bool,
}

impl Blocks {
    /// Adds a region as one claimed node. Blocks never merge across a region's ends.
    pub fn add_region(&mut self, space: u8, range: Range<u64>, is_slab: bool) -> NodeId {
        self.live.prepare(&mut self.nodes);
        let id = self.nodes.add();
        let (address, size) = (range.start, range.end - range.start);
        self.nodes[id] = Node { address, size, space, state: State::Claimed, ..Node::default() };
        self.regions.insert(address, Region { first: id, end: range.end, is_slab });
        id
    }

    /// Keeps stamps for a region just added, one for each `cell` bytes.
    pub fn add_stamps(&mut self, region: NodeId, cell: u64) {
        self.stamps.add(self[region].range(), cell);
    }

    /// Removes a region that is one claimed node.
    pub fn remove_region(&mut self, id: NodeId) {
        assert!(self[id].is_whole_region());
        self.stamps.remove(self[id].address);
        self.regions.remove(&self.nodes[id].address);
        self.nodes.remove(id);
    }

    /// Claims part of a free node or a hole. What is left on either side stays as it was, and
    /// what is left below keeps the id.
    pub fn carve(&mut self, mut id: NodeId, part: Range<u64>) -> NodeId {
        assert!(
            self[id].address <= part.start && part.start < part.end && part.end <= self[id].end()
        );
        self.unlist(id);
        if self[id].address < part.start {
            let upper = self.split(id, part.start - self[id].address);
            self.list(std::mem::replace(&mut id, upper));
        }
        if part.end < self[id].end() {
            let upper = self.split(id, part.end - part.start);
            self.list(upper);
        }
        self.nodes[id].state = State::Claimed;
        id
    }

    /// Cuts a claimed node at an address inside it, and gives the upper part.
    pub fn cut(&mut self, id: NodeId, at: u64) -> NodeId {
        assert!(self[id].state == State::Claimed && self[id].address < at && at < self[id].end());
        self.split(id, at - self[id].address)
    }

    fn list(&mut self, id: NodeId) {
        match self[id] {
            Node { state: State::Free, .. } => self.free_lists.insert(&mut self.nodes, id),
            Node { space, address, .. } => _ = self.holes[space as usize].insert(address, id),
        }
    }

    fn unlist(&mut self, id: NodeId) {
        match self[id] {
            Node { state: State::Free, .. } => self.free_lists.remove(&mut self.nodes, id),
            Node { state, space, address, .. } => {
                assert_eq!(state, State::Hole);
                self.holes[space as usize].remove(&address);
            }
        }
    }

    /// Makes a node that is claimed or retiring a hole, and gives the hole it is now part of.
    pub fn make_hole(&mut self, mut id: NodeId) -> NodeId {
        let Node { before, after, .. } = self[id];
        if self[after].state == State::Hole {
            self.unlist(after);
            self.join(id, after);
        }
        if self[before].state == State::Hole {
            self.join(before, id);
            id = before;
        }
        self.nodes[id].state = State::Hole;
        self.list(id);
        id
    }

    /// In address order.
    pub fn holes(&self, space: u8) -> impl Iterator<Item = NodeId> {
        self.holes[space as usize].values().copied()
    }

    pub fn hole_count(&self, space: u8) -> u64 {
        self.holes[space as usize].len() as u64
    }

    fn from(&self, first: NodeId) -> impl Iterator<Item = &Node> {
        std::iter::successors(Some(&self[first]), |node| node.after().map(|id| &self[id]))
    }

    /// The first node of each region, in address order.
    pub fn regions(&self) -> impl Iterator<Item = NodeId> {
        self.regions.values().map(|region| region.first)
    }

    fn region_at(&self, address: u64) -> Option<&Region> {
        let (_, region) = self.regions.range(..=address).next_back()?;
        Some(region).filter(|region| address < region.end)
    }

    pub fn region_end(&self, start: u64) -> u64 {
        self.regions[&start].end
    }

    /// The size of the slab that a node lies in, if it does.
    pub fn slab_size(&self, id: NodeId) -> Option<u64> {
        let slab = self.region_at(self[id].address).filter(|region| region.is_slab)?;
        Some(slab.end - self[slab.first].address)
    }

    /// Every node at home in address order, then the blocks in views.
    pub fn walk(&self) -> impl Iterator<Item = &Node> {
        let in_views = self.blocks_in_views().map(|id| &self[id]);
        self.regions.values().flat_map(|region| self.from(region.first)).chain(in_views)
    }

    /// The node that contains `address`, unless that is a hole. Only for an address that is in
    /// mapped memory, and starts no live block, does this walk over nodes.
    pub fn containing(&self, address: u64) -> Option<&Node> {
        if let Some(id) = self.find(address) {
            return Some(&self[id]);
        }
        let Some(&Region { first, .. }) = self.region_at(address) else {
            return self.block_in_view_at(address);
        };
        let hole = self.holes[self[first].space as usize].range(..=address).next_back();
        if hole.is_some_and(|(_, &hole)| address < self[hole].end()) {
            return None;
        }
        self.from(first).find(|node| address < node.end())
    }
}
