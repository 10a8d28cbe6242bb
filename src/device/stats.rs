//! Statistics and the pointer query.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::Pool;
use super::device::Shape;
use super::request::{Kind, Space};
use super::state::{Counts, State, now_ns};
use crate::blocks;
use crate::driver::Stream;
use crate::error::Result;
use crate::ffi::types::*;

impl Pool {
    pub fn stats(&self) -> Result<pool_stats_t> {
        // The figures are wanted most when the device is broken or the driver has shut down.
        let _ = self.notice_reset();
        Ok(self.read_stats(self.shape()?))
    }

    pub(super) fn read_stats(&self, shape: &Shape) -> pool_stats_t {
        self.stats_of(&mut self.state.lock(), shape)
    }

    pub(super) fn stats_of(&self, state: &mut State, shape: &Shape) -> pool_stats_t {
        let State { heap, counts, parked, limits, .. } = state;
        let (tally, peak_used_bytes) = (&self.tally, counts.peaks().shown);
        let (held_bytes, pages) = (tally.held.load(Relaxed), tally.pages.load(Relaxed));
        pool_stats_t {
            requested_bytes: counts.requested,
            used_bytes: counts.used,
            held_bytes,
            peak_requested_bytes: counts.peak_requested,
            peak_used_bytes,
            peak_held_bytes: tally.peak_held.load(Relaxed).max(held_bytes),
            live_allocations: counts.allocations - counts.frees,
            total_allocations: counts.allocations,
            total_frees: counts.frees,
            total_allocated_bytes: counts.allocated_bytes,
            total_freed_bytes: counts.allocated_bytes.wrapping_sub(counts.requested),
            hits: counts.allocations - counts.misses,
            misses: counts.misses,
            failures: counts.failures,
            largest_request_bytes: counts.largest_request,
            free_bytes: heap.free_bytes(),
            free_blocks: heap.free_blocks(),
            largest_free_bytes: heap.largest_free(),
            pending_bytes: parked.bytes,
            pages,
            peak_pages: tally.peak_pages.load(Relaxed).max(pages),
            moves: counts.moves,
            retiring_bytes: counts.retiring,
            reserved_bytes: tally.reserved.load(Relaxed),
            stream_waits: counts.stream_waits,
            host_stalls: counts.host_stalls,
            mapping_calls: tally.mapping_calls.load(Relaxed),
            limit_bytes: limits.in_force(shape),
        }
    }

    pub fn reset_peaks(&self) {
        let counts = &mut self.state.lock().counts;
        counts.peak_requested = counts.requested;
        counts.peaks().shown = counts.used;
        self.tally.reset_peaks();
    }

    pub fn frees(&self) -> u64 {
        self.state.lock().counts.frees
    }

    pub fn count_failure(&self, size: u64) {
        let Counts { failures, largest_request, .. } = &mut self.state.lock().counts;
        (*failures, *largest_request) = (*failures + 1, size.max(*largest_request));
    }

    pub fn count_stall(&self) {
        self.state.lock().counts.host_stalls += 1;
    }

    /// The device's memory, without starting a context.
    pub fn total_bytes(&self) -> Result<u64> {
        Ok(self.shape()?.total)
    }

    /// The runs of addresses that blocks are cut from, in order. It does not walk the blocks of
    /// mapped pages. Each comes with whether it is for small blocks.
    pub fn mapped_runs(&self) -> Vec<(Range<u64>, bool)> {
        let backing = self.backing.lock();
        let heap = &self.state.lock().heap;
        let mut retiring: Vec<_> =
            backing.retiring.iter().map(|&(node, _)| heap[node].address).collect();
        retiring.sort_unstable();
        let mut runs: Vec<Range<u64>> = Vec::new();
        for page in backing
            .pages
            .inside(0..u64::MAX)
            .filter(|page| retiring.binary_search(&page.start).is_err())
        {
            match runs.last_mut() {
                Some(run) if run.end == page.start && !heap.starts_region(page.start) => {
                    run.end = page.end
                }
                _ => runs.push(page),
            }
        }
        runs.extend(backing.pages.slabs().map(|start| start..heap.region_end(start)));
        runs.sort_unstable_by_key(|run| run.start);
        let is_small = |run: &Range<u64>| Space(heap.space_at(run.start)).is_small();
        runs.into_iter().map(|run| (run.clone(), is_small(&run))).collect()
    }

    /// The few figures that PyTorch's adapter reads after each allocation. It calls no driver.
    pub fn gauges(&self) -> pool_stats_t {
        pool_stats_t {
            held_bytes: self.tally.held.load(Relaxed),
            pages: self.tally.pages.load(Relaxed),
            mapping_calls: self.tally.mapping_calls.load(Relaxed),
            pending_bytes: self.state.lock().parked.bytes,
            ..Default::default()
        }
    }

    /// `None` if the pool has no memory at `address`. The id is 0 if that memory is idle.
    pub fn query(&self, address: u64) -> Option<pool_block_info_t> {
        let node = *self.state.lock().heap.containing(address)?;
        if matches!(self.notice_reset(), Ok(true)) {
            return None;
        }
        let kind = match Space(node.space).kind() {
            Kind::Device => POOL_KIND_DEVICE,
            Kind::Managed => POOL_KIND_MANAGED,
            Kind::Fixed => POOL_KIND_FIXED,
        };
        let idle = pool_block_info_t { address, device: self.device, kind, ..Default::default() };
        if node.state != blocks::State::Live {
            return Some(idle);
        }
        let label = node.label();
        Some(pool_block_info_t {
            id: label.id,
            address: node.address,
            requested_bytes: label.requested,
            used_bytes: node.size,
            stream: if label.stream == Stream::LEGACY.number() { 0 } else { label.stream },
            age_ns: now_ns().saturating_sub(label.born_ns),
            tag: label.tag,
            ..idle
        })
    }
}
