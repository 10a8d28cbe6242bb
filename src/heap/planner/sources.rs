//! Where each page for a hole comes from: another heap, or the driver.
//!
//! Invariant: it picks no offered page twice, and stays within the rules' room.

use std::ops::Range;

use super::rules::Rules;
use crate::blocks::NodeId;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    New,
    /// Any of the offered pages that has the right size.
    OtherHeap,
}

/// One page for a hole.
#[derive(Clone, Debug)]
pub struct Fill {
    pub hole: NodeId,
    pub range: Range<u64>,
    pub source: Source,
}

pub struct PagePicker<'a> {
    rules: &'a Rules,
    /// What is left of each.
    offered: Vec<u64>,
    room: u64,
    heap_room: u64,
}

impl<'a> PagePicker<'a> {
    pub fn new(rules: &'a Rules) -> Self {
        Self { rules, offered: rules.offered.clone(), room: rules.room, heap_room: rules.heap_room }
    }

    /// The size and source of the next page, for a block that lacks `bytes` in a hole of `width`.
    /// `later` is what it lacks in other holes.
    pub fn next(&mut self, bytes: u64, width: u64, later: u64) -> Option<(u64, Source)> {
        let granule = self.rules.sizes.granule;
        let spare = |room: u64| room.saturating_sub(later).max(bytes.min(room)) / granule * granule;
        let widest = width.min(spare(self.heap_room));
        let (size, source) = match self.offered.iter().position(|&size| size <= widest) {
            Some(at) => (self.offered.remove(at), Source::OtherHeap),
            None => (self.rules.sizes.next(bytes).min(widest).min(spare(self.room)), Source::New),
        };
        self.heap_room -= size;
        self.room -= if source == Source::New { size } else { 0 };
        (size > 0).then_some((size, source))
    }
}
