//! Trading large pages for small ones, once a job comes so near the device's end that it matters.
//!
//! Pages were sized before the job's peak was known. If what is wasted is much of the room that is
//! left, the device is *crowded*: new pages are small, and large ones retire as they fall idle.
//!
//! Invariant: a trade waits for nothing. Its pages are released behind their
//! fences, and a miss that lacks room takes back those that have not gone yet.

use std::sync::atomic::Ordering::Relaxed;

use super::supply::{PageSupply, RetiringPage};
use super::{Device, Extent};
use crate::blocks::Merge;
use crate::error::Result;
use crate::fence::NOBODY;
use crate::heap::planner::{Fullness, IdleRuns, PageSizes};
use crate::heap::{Heap, Space};
use crate::log::log;
use crate::{order, tuning};

impl PageSupply {
    /// After a miss in `heap`. `peak` is the most that the job has used, of what it may.
    pub fn notice_crowding(&mut self, heap: &Heap, peak: Fullness, preallocated: u64) {
        let page = PageSizes::traded(peak.most);
        let share = |bytes: u64| (bytes as f64 * tuning::crowded_at()) as u64;
        // With several streams the layout follows their timing, so the next step may strand far more.
        let excess = self.pages.held().saturating_sub(peak.held.max(preallocated));
        let is_wasteful = heap.lock().several_streams
            && excess as f64 > tuning::wasteful_share() * peak.held as f64
            && excess > share(peak.most.saturating_sub(self.pages.held()));
        if is_wasteful
            || self.strands_more_than((heap, page), share(peak.most.saturating_sub(peak.held)))
        {
            self.traded_page = Some(page);
            self.trade_above = self.trade_above.min(self.trade_step());
        }
    }

    fn strands_more_than(&self, (heap, page): (&Heap, u64), bytes: u64) -> bool {
        let blocks = &heap.lock().blocks;
        blocks.free_bytes() > bytes && {
            let owners: Vec<_> = blocks.owners().chain([NOBODY]).collect();
            let idle = IdleRuns::of(blocks, &owners, 0);
            idle.stranded_beyond(page, &|address| self.pages.page_at(address)) > bytes
        }
    }

    fn trade_step(&self) -> u64 {
        (self.pages.held() as f64 * tuning::trade_step()) as u64
    }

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
    fn trade_in(&mut self, heap: &'static Heap, largest_kept: u64) -> u64 {
        let (state, mut bytes) = (&mut *heap.lock(), 0);
        // The hosts' own pools keep a stream's memory until the device is full, and captures that the
        // pool has not heard of rely on that.
        let owners = state.blocks.owners().filter(|&owner| {
            !order::timeline(owner).is_graph()
                && (self.has_been_full || !order::lacks_device_fence(owner))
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
        let Some(page) = supply.traded_page.filter(|_| idle > supply.trade_above) else {
            return Ok(());
        };
        supply.trade_above = idle + supply.trade_step();
        let bytes: u64 = self
            .heaps_in(Extent::Device)
            .into_iter()
            .map(|heap| supply.trade_in(heap, 2 * page))
            .sum();
        if bytes > 0 {
            log!(debug, device = self.number, bytes, "trading large pages for small ones");
        }
        self.unmap_retired(supply)
    }
}
