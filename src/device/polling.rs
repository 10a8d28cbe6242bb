//! Learning what has finished on a device, by polling or by blocking the host.
//!
//! It queries and waits for events. Invariant: no lock is held while the host waits.

use super::supply::PageSupply;
use super::{Device, Extent};
use crate::driver;
use crate::error::Result;
use crate::fence::Fence;
use crate::heap::{Ended, Heap, Polling};
use crate::log::log;
use crate::order::{self, Keeper};

impl Device {
    /// Puts what ended graphs have kept back among the rest. The supply's lock keeps another thread
    /// from suspending a graph between the news of its end and this.
    pub(super) fn apply_graph_ends(&self, _: &PageSupply) {
        for heap in self.heaps_in(Extent::Device).into_iter().filter(|heap| heap.is_released()) {
            let ended = heap.lock().end_captured_if_due();
            match ended {
                Some(Ended::Finished(keepers)) => {
                    keepers.into_iter().for_each(Keeper::end_finished)
                }
                Some(Ended::Unfenced) => self.note_unfenced(heap.pages.held(), &[]),
                None => {}
            }
        }
        let ended = order::take_ended_graphs(self.number);
        if !ended.is_empty() {
            for heap in self.heaps_in(Extent::Device) {
                let mut state = heap.lock();
                ended.iter().for_each(|&timeline| state.graph_ended(timeline));
            }
        }
    }

    /// Makes finished memory ownerless, and unmaps finished old addresses. It does not wait.
    pub(super) fn poll(
        &self,
        supply: &mut PageSupply,
        extent: Extent,
        polling: Polling,
    ) -> Result<()> {
        self.apply_graph_ends(supply);
        let mut retiring = supply.retiring_fences();
        for heap in self.heaps_in(extent) {
            heap.poll(polling, &mut retiring)?;
        }
        drop(retiring);
        self.unmap_retired(supply)
    }

    /// The fences that idle memory still waits for.
    pub(super) fn awaited(&self, extent: Extent) -> Vec<Fence> {
        let supply = self.supply.lock();
        self.apply_graph_ends(&supply);
        let mut fences: Vec<_> = supply.retiring_fences().collect();
        for heap in self.heaps_in(extent) {
            fences = heap.lock().all_awaited(fences.into_iter());
        }
        fences.retain(|&fence| !order::is_complete(fence));
        fences
    }

    /// Blocks until those of `fences` that have events are complete, and counts that for `heap`.
    /// Another device's failure goes to `foreign`, as the caller may do without the memory behind it.
    pub(super) fn stall(
        &self,
        heap: &Heap,
        fences: &[Fence],
        foreign: &mut Result<()>,
    ) -> Result<()> {
        for fence in fences {
            let timeline = order::timeline(fence.timeline);
            match timeline.wait(fence.sequence) {
                Ok(true) => {
                    log!(debug, device = self.number, "blocked the host");
                    self.count_stall(heap);
                }
                Ok(false) => {}
                Err(error) if timeline.is_on_another_device(self.number) => *foreign = Err(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Whether graphs that were not known to have ended keep idle memory.
    pub(super) fn waits_for_graphs(&self, extent: Extent) -> bool {
        self.heaps_in(extent).iter().any(|heap| heap.lock().waits_for_graphs())
    }

    pub(super) fn bytes_for_graphs(&self, extent: Extent) -> u64 {
        self.heaps_in(extent).iter().map(|heap| heap.lock().bytes_for_graphs()).sum()
    }

    /// Makes sure that a graph which was destroyed before this call is seen to have ended.
    pub(super) fn notice_ended_graphs(&self, extent: Extent) {
        if self.waits_for_graphs(extent) {
            // After a failure it is seen a moment later.
            let _ = driver::wait_for_destructors();
        }
    }
}
