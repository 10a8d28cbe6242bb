//! Trading large pages for small ones on a crowded device: large ones retire as they fall idle.
//!
//! Invariant: a trade waits for nothing. Its pages are released behind their
//! fences, and a miss that lacks room takes back those that have not gone yet.

use std::sync::atomic::Ordering::Relaxed;

use super::crowding::trade_step;
use super::supply::{PageSupply, RetiringPage};
use super::{Device, Extent};
use crate::blocks::Merge;
use crate::error::Result;
use crate::fence::NOBODY;
use crate::heap::{Heap, Space};
use crate::log::log;
use crate::order;

/// The idle pages that a trade may take.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Traded {
    /// Not those of stream-bound blocks. The hosts' own pools keep them mapped, and captures that the
    /// pool has not heard of rely on that.
    Unbound,
    /// Those too, when a miss has found the device full. The hosts' pools would then release them.
    All,
}

impl PageSupply {
    /// Frees again `bytes` of the traded pages, newest first. Says whether there were any.
    pub fn take_back_traded(&mut self, bytes: u64) -> bool {
        let mut taken = 0;
        while let Some(at) =
            self.retiring.iter().rposition(|page| page.is_traded).filter(|_| taken < bytes)
        {
            let page = self.retiring.remove(at);
            let state = &mut *page.heap.lock();
            let size = state.blocks[page.node].size;
            *page.count(state) -= size;
            state.blocks.free(page.node, page.fence, Merge::Equals);
            taken += size;
        }
        taken > 0
    }

    /// Queues the large idle pages of one heap, and gives their bytes.
    fn trade_in(&mut self, heap: &'static Heap, largest_kept: u64, which: Traded) -> u64 {
        let (state, mut bytes) = (&mut *heap.lock(), 0);
        let owners = state.blocks.owners().filter(|&owner| {
            !order::timeline(owner).is_graph()
                && (which == Traded::All || !order::lacks_device_fence(owner))
        });
        let runs = |owner| state.blocks.smallest_first(owner, Space::LARGE.0, largest_kept);
        for run in owners.chain([NOBODY]).flat_map(runs).collect::<Vec<_>>() {
            let (fence, pages) =
                (state.blocks[run].fence(), self.pages.inside(state.blocks[run].range()));
            // From the top, since what is left below a cut keeps its id.
            let large = pages.rev().filter(|page| page.end - page.start > largest_kept);
            for page in large.collect::<Vec<_>>() {
                bytes += page.end - page.start;
                let (address, node) = (page.start, state.blocks.carve(run, page));
                self.queue(state, RetiringPage { heap, node, address, fence, is_traded: true });
                if !fence.is_done() && order::lacks_device_fence(fence.timeline) {
                    state.shared.wants_fence.store(true, Relaxed);
                }
            }
        }
        bytes
    }
}

impl Device {
    /// Gives up the large idle pages, each time that another step's worth of memory has fallen idle.
    pub(super) fn trade_if_due(&self, supply: &mut PageSupply) -> Result<()> {
        let idle = supply.pages.held().saturating_sub(self.used_bytes());
        if supply.crowding.trade_above.is_none_or(|bytes| idle <= bytes) {
            return Ok(());
        }
        supply.crowding.trade_above = Some(idle + trade_step(&supply.pages));
        if !supply.keeps_idle_addresses() {
            self.trade(supply, Traded::Unbound);
        }
        self.unmap_retired(supply)
    }

    /// If the device is crowded, queues its large idle pages for their release.
    pub(super) fn trade(&self, supply: &mut PageSupply, which: Traded) {
        let Some(page) = supply.crowding.page else { return };
        let heaps = self.heaps_in(Extent::Device).into_iter();
        let bytes: u64 = heaps.map(|heap| supply.trade_in(heap, 2 * page, which)).sum();
        if bytes > 0 {
            log!(debug, device = self.number, bytes, "trading large pages for small ones");
        }
    }
}
