//! Follows PyTorch's reserved memory backwards from the final segments, which are the only ones
//! listed. That gives each allocation its pool, where the entry does not name it.

use std::ops::Range;

use rangemap::RangeMap;

use crate::input::records::{Action, Entry, PoolId, Segment};

/// The id of the memory that is in no graph pool or `MemPool`.
pub const NO_POOL: PoolId = (0, 0);

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    /// `None` if it was released before the end by a PyTorch whose entries name no pool.
    pub pool: Option<PoolId>,
    pub stream: u64,
}

pub struct Segments {
    /// What was reserved when the history began.
    pub at_first: RangeMap<u64, Owner>,
    /// For each entry, the pool of the memory that it concerns.
    pub pools: Vec<Option<PoolId>>,
    /// False if entries for segments are missing, so that the reserved bytes are unknown.
    pub is_complete: bool,
}

impl Segments {
    pub fn follow(segments: &[&Segment], history: &[Entry]) -> Self {
        let mut reserved = RangeMap::new();
        for segment in segments {
            let owner = Owner { pool: Some(segment.segment_pool_id), stream: segment.stream };
            if let Some(range) = range(segment.address, segment.total_size) {
                reserved.insert(range, owner);
            }
        }
        let (mut pools, mut is_complete) = (vec![None; history.len()], true);
        for (entry, pool) in history.iter().zip(&mut pools).rev() {
            let known = entry.addr.and_then(|address| reserved.get(&address)?.pool);
            *pool = entry.pool_id.filter(|&id| id != NO_POOL).or(known).or(entry.pool_id);
            let Some(range) = entry.addr.and_then(|address| range(address, entry.size)) else {
                continue;
            };
            if reserves(entry) {
                is_complete &= reserved.gaps(&range).next().is_none();
                reserved.remove(range);
            } else if unreserves(entry) {
                is_complete &= !reserved.overlaps(&range);
                *pool = entry.pool_id;
                reserved.insert(range, Owner { pool: entry.pool_id, stream: entry.stream });
            }
        }
        Self { at_first: reserved, pools, is_complete }
    }
}

pub fn reserves(entry: &Entry) -> bool {
    matches!(entry.action, Action::SegmentAllocate | Action::SegmentMap)
}

pub fn unreserves(entry: &Entry) -> bool {
    matches!(entry.action, Action::SegmentFree | Action::SegmentUnmap)
}

fn range(address: u64, bytes: u64) -> Option<Range<u64>> {
    Some(address..address.saturating_add(bytes)).filter(|range| !range.is_empty())
}
