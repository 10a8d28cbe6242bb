//! One range of addresses, and the arena that holds them all.
//!
//! Invariant: an id stays valid until its node is removed, and slot 0 is never a range.

use std::ops::{Index, IndexMut, Range};

use crate::fence::{Fence, TimelineId};

pub type NodeId = u32;
/// No node. Slot 0 of the arena is a dummy that may be written, which spares a branch per link.
pub const NIL: NodeId = 0;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum State {
    /// Not a range: the dummy, or a spare slot.
    #[default]
    Unused,
    Live,
    /// In a bin, with a fence.
    Free,
    /// Reserved, with no page.
    Hole,
    /// Out of the bins for the length of one call.
    Claimed,
    /// Freed, and waiting for a recorded stream, a graph or its release.
    Pending,
    /// The old address of a page.
    Retiring,
    /// In use through a view.
    Lent,
    /// Free, with a fence, on a sleeping page.
    Asleep,
}

/// What is known of a live block.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Label {
    pub id: u64,
    pub requested: u64,
    pub stream: u64,
    pub tag: u64,
    pub born_ns: u64,
    /// The timeline that a stream-bound block returns to, or `NOBODY`.
    pub bound_to: TimelineId,
    /// Whether PyTorch's statistics count it.
    pub is_tensor: bool,
}

/// 72 bytes. A node is never free and live at once, so those two share fields.
#[derive(Clone, Copy, Debug, Default)]
pub struct Node {
    pub address: u64,
    pub size: u64,
    /// Free: the fence's sequence. Live: the id.
    pub(super) number: u64,
    /// Neighbours by address, within one region.
    pub(super) before: NodeId,
    pub(super) after: NodeId,
    /// Free: the next in its bin. Live: the next in its hash chain. Unused: the next spare.
    pub(super) next: NodeId,
    /// Free: the one before in its bin. Live: `size` less the bytes requested.
    pub(super) previous: u32,
    /// Free: the fence's. Live: the one that it is bound to.
    pub(super) timeline: TimelineId,
    pub state: State,
    pub space: u8,
    /// Whether this live block has recorded streams or graphs, which the heap lists elsewhere.
    pub has_uses: bool,
    pub(super) is_tensor: bool,
    pub(super) stream: u64,
    pub(super) tag: u64,
    pub(super) born_ns: u64,
}

impl Node {
    #[inline]
    pub fn end(&self) -> u64 {
        self.address + self.size
    }

    pub fn range(&self) -> Range<u64> {
        self.address..self.end()
    }

    /// Of a free node, or of one claimed from a free node.
    #[inline]
    pub fn fence(&self) -> Fence {
        Fence { timeline: self.timeline, sequence: self.number }
    }

    #[inline]
    pub fn label(&self) -> Label {
        let requested = self.size - u64::from(self.previous);
        Label {
            id: self.number,
            requested,
            stream: self.stream,
            tag: self.tag,
            born_ns: self.born_ns,
            bound_to: self.timeline,
            is_tensor: self.is_tensor,
        }
    }

    pub fn before(&self) -> Option<NodeId> {
        Some(self.before).filter(|&id| id != NIL)
    }

    pub fn after(&self) -> Option<NodeId> {
        Some(self.after).filter(|&id| id != NIL)
    }

    pub fn is_whole_region(&self) -> bool {
        self.before == NIL && self.after == NIL
    }
}

pub struct Arena {
    nodes: Vec<Node>,
    spare: NodeId,
}

impl Arena {
    pub fn new() -> Self {
        Self { nodes: vec![Node::default()], spare: NIL }
    }

    /// A slot whose fields are left from its last use.
    #[inline]
    pub fn add(&mut self) -> NodeId {
        if self.spare == NIL {
            self.grow();
        }
        let id = self.spare;
        self.spare = self[id].next;
        id
    }

    #[cold]
    fn grow(&mut self) {
        // By a quarter: doubling would cost more than 128 bytes for each live block.
        if self.nodes.len() == self.nodes.capacity() {
            self.nodes.reserve_exact((self.nodes.len() / 4).max(256));
        }
        self.spare = NodeId::try_from(self.nodes.len()).expect("fewer than 2^32 ranges");
        self.nodes.push(Node::default());
    }

    #[inline]
    pub fn remove(&mut self, id: NodeId) {
        (self[id].state, self[id].next) = (State::Unused, self.spare);
        self.spare = id;
    }

    #[cfg(any(test, feature = "check"))]
    pub fn count(&self) -> usize {
        self.nodes.iter().filter(|node| node.state != State::Unused).count()
    }
}

impl Index<NodeId> for Arena {
    type Output = Node;

    #[inline]
    fn index(&self, id: NodeId) -> &Node {
        &self.nodes[id as usize]
    }
}

impl IndexMut<NodeId> for Arena {
    #[inline]
    fn index_mut(&mut self, id: NodeId) -> &mut Node {
        &mut self.nodes[id as usize]
    }
}
