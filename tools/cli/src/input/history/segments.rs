//! Follows PyTorch's reserved memory backwards from the final segments, which are the only ones
//! listed. That gives each allocation its pool, where the entry does not name it.

use std::collections::HashSet;
use std::ops::Range;

use rangemap::RangeMap;

use crate::input::records::{Action, Entry, PoolId, Segment};

/// The id of the memory that is in no graph pool or `MemPool`.
pub const NO_POOL: PoolId = (0, 0);

/// The first number in the id of a pool that is only guessed at.
pub const GUESSED: u64 = u64::MAX;

const SMALL_SEGMENT: u64 = 2 << 20;

#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Owner {
    /// `None` if it was released before the end by a PyTorch whose entries name no pool, and
    /// nothing suggests one.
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
        let (capture_streams, mut guesses) = (capture_streams(segments), 0);
        let (mut pools, mut is_complete) = (vec![None; history.len()], true);
        for (entry, pool) in history.iter().zip(&mut pools).rev() {
            let known = entry.addr.and_then(|address| reserved.get(&address)?.pool);
            *pool = entry.pool_id.filter(|&id| id != NO_POOL).or(known).or(entry.pool_id);
            let Some(range) = entry.addr.and_then(|address| range(address, entry.size)) else {
                continue;
            };
            // What is given back at once counts as one pool.
            guesses += u64::from(entry.action == Action::Allocate);
            if reserves(entry) {
                is_complete &= reserved.gaps(&range).next().is_none();
                reserved.remove(range);
            } else if unreserves(entry) {
                is_complete &= !reserved.overlaps(&range);
                let guess = capture_streams.contains(&entry.stream).then_some((GUESSED, guesses));
                *pool = entry.pool_id.or(guess);
                reserved.insert(range, Owner { pool: *pool, stream: entry.stream });
            }
        }
        Self { at_first: reserved, pools, is_complete }
    }
}

/// The side streams that end with large segments only in pools, as that of `torch.cuda.graph` does.
/// It has a small ordinary one, for the state of the random number generator.
fn capture_streams(segments: &[&Segment]) -> HashSet<u64> {
    let (ordinary, in_pools): (Vec<&Segment>, _) =
        segments.iter().partition(|it| it.stream == 0 || it.segment_pool_id == NO_POOL);
    let mut streams: HashSet<_> = in_pools.iter().map(|segment| segment.stream).collect();
    for segment in ordinary.iter().filter(|it| it.total_size > SMALL_SEGMENT) {
        streams.remove(&segment.stream);
    }
    streams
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
