//! The statistics of a device and of its heaps, and the pointer query.
//!
//! They never take the supply's lock, so a slow mapping call does not hold them up.
//!
//! Invariant: a device's counts are its active heaps' plus what its heaps had counted when they
//! became empty.

use std::sync::atomic::Ordering::Relaxed;

use super::config::DeviceConfig;
use super::{Device, DeviceState};
use crate::abi::*;
use crate::blocks::State;
use crate::driver::Stream;
use crate::error::Result;
use crate::heap::{Counts, FinishedTensor, Heap, HeapId, Kind, Space, Usage, now_ns};

impl Device {
    pub fn stats(&self) -> Result<pool_stats_t> {
        // The figures are wanted most when the device is broken or the driver has shut down.
        let _ = self.notice_reset();
        Ok(self.read_stats(self.config()?))
    }

    pub(super) fn read_stats(&self, config: &DeviceConfig) -> pool_stats_t {
        let state = self.state.lock();
        if let [only] = state.heaps.active() {
            // Programs ask at every step, and this way allocates nothing on the host.
            return self.stats_of(&state, std::iter::once(only.lock().usage()), config);
        }
        let mut heaps = state.heaps.lock_together(state.heaps.active());
        self.stats_of(&state, heaps.iter_mut().map(|heap| heap.usage()), config)
    }

    /// The device's statistics, from those of its active heaps.
    pub(super) fn stats_of(
        &self,
        state: &DeviceState,
        heaps: impl Iterator<Item = Usage>,
        config: &DeviceConfig,
    ) -> pool_stats_t {
        let (counts, peaks) = (state.heaps.earlier_counts, self.shared.totals.peaks());
        let sum = heaps.fold(Usage { counts, peaks, ..Usage::default() }, Usage::plus);
        sum.stats(&self.shared.pages, state.limits.in_force(config))
    }

    pub fn heap_stats(&self, id: HeapId) -> Result<pool_stats_t> {
        let _ = self.notice_reset();
        let state = self.state.lock();
        let heap = self.heap(Some(id))?;
        let mut locked = state.heaps.lock_up_to_date(heap);
        Ok(locked.lifetime_usage().stats(&heap.pages, locked.limit))
    }

    pub fn reset_peaks(&self) {
        let heaps = &mut self.state.lock().heaps;
        heaps.peak_resets += 1;
        heaps.active().iter().for_each(|heap| drop(heaps.lock_up_to_date(heap)));
        self.shared.totals.reset_peaks();
        self.shared.pages.reset_peaks();
    }

    /// Over all heaps.
    pub fn counts(&self) -> Counts {
        let heaps = &self.state.lock().heaps;
        heaps
            .active()
            .iter()
            .map(|heap| heap.lock().counts)
            .fold(heaps.earlier_counts, Counts::plus)
    }

    /// The bytes of live blocks that need memory now.
    pub(super) fn used_bytes(&self) -> u64 {
        self.less_asleep(self.default_heap.lock().device_bytes().used)
    }

    fn less_asleep(&self, bytes: u64) -> u64 {
        bytes.saturating_sub(self.shared.asleep.load(Relaxed))
    }

    pub(super) fn peak_used_since_trim(&self) -> u64 {
        self.less_asleep(
            self.default_heap.lock().peaks().max(self.shared.totals.peaks()).used_since_trim,
        )
    }

    #[inline]
    pub fn held_bytes(&self) -> u64 {
        self.shared.pages.held()
    }

    /// A number that changes whenever the held bytes or `mapped_runs` may have. It takes no lock.
    #[inline]
    pub fn layout_version(&self) -> u64 {
        self.shared.pages.changes.load(Relaxed)
    }

    /// See `FinishedTensors`.
    #[inline]
    pub fn take_finished_tensors(&self, empty: &mut Vec<FinishedTensor>) {
        self.shared.finished_tensors.take(empty);
    }

    pub fn count_failure(&self, heap: &Heap, named: Option<HeapId>, size: u64) {
        self.count(heap, named, |counts| {
            counts.failures += 1;
            counts.largest_request = counts.largest_request.max(size);
        });
    }

    pub fn count_stall(&self, heap: &Heap) {
        self.count(heap, None, |counts| counts.host_stalls += 1);
    }

    /// The device's memory, without starting a context.
    pub fn total_bytes(&self) -> Result<u64> {
        Ok(self.config()?.total)
    }

    /// The limit that the settings give.
    pub fn initial_limit(&self) -> Result<u64> {
        Ok(self.config()?.limit)
    }

    /// `None` if the heap has no memory at `address`. The id is 0 if that memory is idle.
    pub fn query(&self, heap: &Heap, address: u64) -> Option<pool_block_info_t> {
        let (node, heap) = {
            let state = heap.lock();
            (*state.blocks.containing(address)?, state.id.number())
        };
        if matches!(self.notice_reset(), Ok(true)) {
            return None;
        }
        let kind = match Space::of(&node).kind() {
            Kind::Device => POOL_KIND_DEVICE,
            Kind::Managed => POOL_KIND_MANAGED,
            Kind::Fixed => POOL_KIND_FIXED,
            Kind::Network => POOL_KIND_NETWORK,
        };
        let idle =
            pool_block_info_t { address, device: self.number, kind, heap, ..Default::default() };
        if node.state != State::Live {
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
