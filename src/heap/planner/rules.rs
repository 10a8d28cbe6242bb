//! What one attempt at a miss may do. The device decides these values, and the planner obeys them.

use crate::fence::{NOBODY, TimelineId};
use crate::heap::request::Space;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moves {
    None,
    /// At most this many, past `Rules::slack`, and only such as strand little.
    Budgeted(u64),
    /// As many as it takes, once no large page may be created.
    Freely,
    /// As many as it takes, before any page is created.
    First,
}

/// How many idle pages of each size other heaps can give. They come before any new page.
#[derive(Clone, Copy, Debug, Default)]
pub struct Offered {
    pub large: usize,
    /// 0 where the space has one size of page.
    pub small: usize,
}

#[derive(Clone, Debug)]
pub struct Rules {
    pub space: Space,
    pub align: u64,
    pub owner: TimelineId,
    /// A graph's own pages may be used where they lie, but its replays need them to stay there.
    pub owner_is_graph: bool,
    /// Sorted. The timelines whose free blocks may be used: `NOBODY`, the owner, and any that the
    /// stream may wait for.
    pub usable_owners: Vec<TimelineId>,
    pub small_page: u64,
    pub large_page: u64,
    pub moves: Moves,
    /// A budgeted move opens a new hole only in a run of at least this many bytes.
    pub long_run: u64,
    /// Bytes that may be created in all; of those, as large pages; and before moves are preferred.
    pub room: u64,
    pub large_room: u64,
    pub slack: u64,
    pub offered: Offered,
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

    /// Those of `owners` whose pages may be given another address.
    pub fn movable(&self, owners: &[TimelineId]) -> impl Iterator<Item = TimelineId> {
        owners.iter().copied().filter(|&owner| !(self.owner_is_graph && owner == self.owner))
    }

    /// The fewest pages that cover `bytes` of a hole of `width`.
    pub(super) fn pages_for(&self, bytes: u64, width: u64) -> u64 {
        let large = bytes.div_ceil(self.large_page).min(width / self.large_page);
        large + bytes.saturating_sub(large * self.large_page).div_ceil(self.small_page)
    }
}
