//! A heap's statistics, and their sum over a device's heaps. It is plain arithmetic.

use std::sync::atomic::Ordering::Relaxed;

use crate::abi::pool_stats_t;
use crate::pages::PageCounts;

/// The figures that add up over heaps, and over a heap's spells of activity.
#[derive(Clone, Copy, Default)]
pub struct Counts {
    pub requested: u64,
    pub used: u64,
    /// The part of `used` that is on sleeping pages.
    pub asleep: u64,
    pub retiring: u64,
    /// Bytes of pages that are to be traded. They count as pending.
    pub traded: u64,
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub frees: u64,
    pub largest_request: u64,
    pub misses: u64,
    pub failures: u64,
    pub moves: u64,
    pub stream_waits: u64,
    pub host_stalls: u64,
}

impl Counts {
    /// The bytes of live blocks that need memory now.
    pub fn awake(&self) -> u64 {
        self.used - self.asleep
    }

    pub fn plus(self, other: Self) -> Self {
        Self {
            requested: self.requested + other.requested,
            used: self.used + other.used,
            asleep: self.asleep + other.asleep,
            retiring: self.retiring + other.retiring,
            traded: self.traded + other.traded,
            allocations: self.allocations + other.allocations,
            allocated_bytes: self.allocated_bytes.wrapping_add(other.allocated_bytes),
            frees: self.frees + other.frees,
            largest_request: self.largest_request.max(other.largest_request),
            misses: self.misses + other.misses,
            failures: self.failures + other.failures,
            moves: self.moves + other.moves,
            stream_waits: self.stream_waits + other.stream_waits,
            host_stalls: self.host_stalls + other.host_stalls,
        }
    }
}

/// The most bytes that were live, over the spans that two readers care about.
#[derive(Clone, Copy, Default)]
pub struct Peaks {
    /// Since `pool_reset_peaks`.
    pub requested: u64,
    pub used: u64,
    /// Growth goes by this, so resetting the statistics must not change it.
    pub used_since_trim: u64,
}

impl Peaks {
    pub fn max(self, other: Self) -> Self {
        Self {
            requested: self.requested.max(other.requested),
            used: self.used.max(other.used),
            used_since_trim: self.used_since_trim.max(other.used_since_trim),
        }
    }
}

/// All that the statistics say of blocks, for one heap or for several.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub counts: Counts,
    pub peaks: Peaks,
    pub free_bytes: u64,
    pub free_blocks: u64,
    pub largest_free: u64,
    pub pending_bytes: u64,
}

impl Usage {
    /// Peaks do not add up: the result has the greater of each.
    pub fn plus(self, other: Self) -> Self {
        Self {
            counts: self.counts.plus(other.counts),
            peaks: self.peaks.max(other.peaks),
            free_bytes: self.free_bytes + other.free_bytes,
            free_blocks: self.free_blocks + other.free_blocks,
            largest_free: self.largest_free.max(other.largest_free),
            pending_bytes: self.pending_bytes + other.pending_bytes,
        }
    }

    pub fn stats(&self, page_counts: &PageCounts, limit_bytes: u64) -> pool_stats_t {
        let Self { counts, peaks, .. } = self;
        let (held_bytes, pages) = (page_counts.held(), page_counts.pages.load(Relaxed));
        pool_stats_t {
            requested_bytes: counts.requested,
            used_bytes: counts.used,
            held_bytes,
            peak_requested_bytes: peaks.requested.max(counts.requested),
            peak_used_bytes: peaks.used.max(counts.used),
            peak_held_bytes: page_counts.peak_held.load(Relaxed).max(held_bytes),
            live_allocations: counts.allocations - counts.frees,
            total_allocations: counts.allocations,
            total_frees: counts.frees,
            total_allocated_bytes: counts.allocated_bytes,
            total_freed_bytes: counts.allocated_bytes.wrapping_sub(counts.requested),
            hits: counts.allocations - counts.misses,
            misses: counts.misses,
            failures: counts.failures,
            largest_request_bytes: counts.largest_request,
            free_bytes: self.free_bytes,
            free_blocks: self.free_blocks,
            largest_free_bytes: self.largest_free,
            pending_bytes: self.pending_bytes,
            pages,
            peak_pages: page_counts.peak_pages.load(Relaxed).max(pages),
            moves: counts.moves,
            retiring_bytes: counts.retiring,
            reserved_bytes: page_counts.reserved.load(Relaxed),
            stream_waits: counts.stream_waits,
            host_stalls: counts.host_stalls,
            mapping_calls: page_counts.mapping_calls.load(Relaxed),
            limit_bytes,
            sleeping_bytes: counts.asleep,
        }
    }
}
