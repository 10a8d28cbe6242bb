//! What the contract says must be true, worked out from the calls alone.

use std::collections::BTreeMap;

use crate::support::*;

pub const DEVICES: usize = 2;

#[derive(Clone, Copy, Default)]
struct Totals {
    requested: u64,
    /// Each request rounded to 512: the least that `used_bytes` may be.
    rounded: u64,
    peak_requested: u64,
    allocations: u64,
    frees: u64,
    allocated: u64,
    failures: u64,
}

#[derive(Default)]
pub struct Shadow {
    live: BTreeMap<u64, Block>,
    /// What each graph that can still be launched has touched, by the graph's number.
    pinned: BTreeMap<u64, Vec<Block>>,
    totals: [Totals; DEVICES],
    held: [u64; DEVICES],
}

impl Shadow {
    /// `graph` is the capture that the block was allocated in.
    pub fn allocated(&mut self, block: Block, device: usize, graph: Option<u64>) {
        if let Some((_, below)) = self.live.range(..block.end()).next_back() {
            assert!(!below.overlaps(block), "{block:x?} overlaps {below:x?}, which is live");
        }
        for (_, pinned) in self.pinned.iter().filter(|(number, _)| Some(**number) != graph) {
            assert!(!pinned.iter().any(|other| other.overlaps(block)), "{block:x?} is a graph's");
        }
        if let Some(graph) = graph {
            self.pin(graph, block);
        }
        self.live.insert(block.address, block);

        let totals = &mut self.totals[device];
        totals.requested += block.size;
        totals.rounded += block.size.next_multiple_of(512);
        totals.peak_requested = totals.peak_requested.max(totals.requested);
        totals.allocations += 1;
        totals.allocated += block.size;
    }

    /// Call it before the free: after that, another thread may have the address.
    pub fn freeing(&mut self, block: Block, device: usize) {
        assert_eq!(self.live.remove(&block.address), Some(block));
        let totals = &mut self.totals[device];
        totals.requested -= block.size;
        totals.rounded -= block.size.next_multiple_of(512);
        totals.frees += 1;
    }

    pub fn failed(&mut self, device: usize) {
        self.totals[device].failures += 1;
    }

    /// A driver call has failed, perhaps before the pool knew which device was meant.
    pub fn failed_somewhere(&mut self, rig: &Rig) {
        let mut counted = 0;
        for (device, totals) in self.totals.iter_mut().enumerate() {
            let failures = rig.pool.stats(device as i32).unwrap().failures;
            counted += failures - std::mem::replace(&mut totals.failures, failures);
        }
        assert!(counted <= 1);
    }

    pub fn pin(&mut self, graph: u64, block: Block) {
        self.pinned.entry(graph).or_default().push(block);
    }

    pub fn unpin(&mut self, graph: u64) {
        self.pinned.remove(&graph);
    }

    /// No call may be under way. `alone`: there is one thread, and this follows each of its calls.
    pub fn check(&mut self, rig: &Rig, alone: bool) {
        for (device, (totals, held)) in self.totals.iter().zip(&mut self.held).enumerate() {
            let stats = rig.pool.stats(device as i32).unwrap();
            let accounted = stats.used_bytes + stats.free_bytes + stats.pending_bytes;
            macro_rules! ensure {
                ($($condition:expr,)*) => {$(
                    assert!($condition, "{} on device {device}: {stats:#?}", stringify!($condition));
                )*};
            }
            ensure! {
                stats.requested_bytes == totals.requested,
                stats.live_allocations == totals.allocations - totals.frees,
                stats.total_allocations == totals.allocations,
                stats.hits + stats.misses == totals.allocations,
                stats.total_frees == totals.frees,
                stats.total_allocated_bytes == totals.allocated,
                stats.total_freed_bytes == totals.allocated - totals.requested,
                stats.failures == totals.failures,
                stats.used_bytes >= totals.rounded,
                accounted <= stats.held_bytes,
                stats.largest_free_bytes <= stats.free_bytes,
                stats.largest_free_bytes * stats.free_blocks * 16 >= stats.free_bytes * 15,
                stats.peak_requested_bytes >= stats.requested_bytes,
                stats.peak_used_bytes >= stats.used_bytes,
                stats.peak_held_bytes >= stats.held_bytes,
                stats.peak_pages >= stats.pages,
            }
            let driver = rig.sim.device_counts(device as i32);
            let has_failed = rig.sim.counts().injected_failures > 0;
            ensure! {
                stats.held_bytes == driver.held_bytes,
                // A page that its new heap has released is held while its old address stays. A slab
                // may be padded for its alignment, and a page may have failed to go.
                stats.held_bytes - accounted <= stats.retiring_bytes || driver.allocations > 0 || has_failed,
                stats.pages == driver.handles + driver.allocations,
                !alone || stats.peak_requested_bytes == totals.peak_requested,
                !alone || stats.held_bytes <= stats.limit_bytes.max(*held),
            }
            *held = stats.held_bytes;
        }
    }
}
