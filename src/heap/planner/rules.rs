//! What one attempt at a miss may do. The device decides these values, and the planner obeys them.

use std::ops::Range;

use super::sizes::PageSizes;
use crate::blocks::NodeId;
use crate::fence::{NOBODY, TimelineId};
use crate::heap::request::Space;

/// Part of a free block.
pub type Part = (NodeId, Range<u64>);

/// The end of a hole that new pages go to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum End {
    Low,
    /// For middle blocks.
    High,
    Either,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub space: Space,
    pub align: u64,
    pub owner: TimelineId,
    /// Sorted. The timelines whose free blocks may be used: `NOBODY`, the owner, and any that the
    /// stream may wait for.
    pub usable_owners: Vec<TimelineId>,
    pub end: End,
    /// Whether to keep off the free run that the other end of a hole has grown.
    pub spares_other_end: bool,
    pub sizes: PageSizes,
    /// Bytes that may be created.
    pub room: u64,
    /// The most bytes that the block may need from outside the heap. Its last page may pass that.
    pub most_needed: u64,
    /// The sizes of the idle pages that other heaps can give, best first. They come before new ones.
    pub offered: Vec<u64>,
    /// Bytes that the heap's own limit lets it gain, whether they are created or offered.
    pub heap_room: u64,
    /// Whether to look at every free block, however many there are.
    pub thorough: bool,
}

impl Rules {
    pub(super) fn may_take(&self, timeline: TimelineId) -> bool {
        self.usable_owners.binary_search(&timeline).is_ok()
    }

    pub fn needs_wait(&self, timeline: TimelineId) -> bool {
        timeline != NOBODY && timeline != self.owner
    }
}

#[derive(Debug, PartialEq, Eq)]
pub enum Obstacle {
    /// No window is long enough.
    Addresses,
    /// The block needs these bytes from outside the heap, and the rules leave it `short` of them.
    Memory { needed: u64, short: u64 },
    /// The attempt does not apply, or is not worth its driver calls.
    NoGain,
}
