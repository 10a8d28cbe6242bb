//! Live blocks by address: a hash table chained through the nodes themselves.
//!
//! It owns the table's heads, and writes the link in live nodes. Invariant: it holds exactly the
//! live nodes.

use super::node::{Arena, NIL, NodeId};
use crate::hash;

pub struct Index {
    heads: Vec<NodeId>,
    count: usize,
}

impl Index {
    pub fn new() -> Self {
        Self { heads: vec![NIL; 2], count: 0 }
    }

    /// Makes room for the first blocks. Until then it is tiny, as a program may have many empty heaps.
    pub fn prepare(&mut self, nodes: &mut Arena) {
        while self.heads.len() < 4096 {
            self.grow(nodes);
        }
    }

    #[inline(always)]
    fn slot(&self, address: u64) -> usize {
        hash::spread(address, self.heads.len())
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Arena, id: NodeId) {
        self.count += 1;
        if self.count * 2 > self.heads.len() {
            self.grow(nodes);
        }
        self.chain(nodes, id);
    }

    #[inline(always)]
    fn chain(&mut self, nodes: &mut Arena, id: NodeId) {
        let node = &mut nodes[id];
        let slot = self.slot(node.address);
        node.next = std::mem::replace(&mut self.heads[slot], id);
    }

    #[cold]
    fn grow(&mut self, nodes: &mut Arena) {
        let doubled = vec![NIL; self.heads.len() * 2];
        for mut id in std::mem::replace(&mut self.heads, doubled) {
            while id != NIL {
                let next = nodes[id].next;
                self.chain(nodes, id);
                id = next;
            }
        }
    }

    #[inline(always)]
    pub fn find(&self, nodes: &Arena, address: u64) -> Option<NodeId> {
        let mut id = self.heads[self.slot(address)];
        while id != NIL && nodes[id].address != address {
            id = nodes[id].next;
        }
        (id != NIL).then_some(id)
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Arena, id: NodeId) {
        let (slot, next) = (self.slot(nodes[id].address), nodes[id].next);
        self.count -= 1;
        let mut at = self.heads[slot];
        if at == id {
            self.heads[slot] = next;
            return;
        }
        while nodes[at].next != id {
            at = nodes[at].next;
        }
        nodes[at].next = next;
    }
}
