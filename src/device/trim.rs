//! Giving idle memory back: on request, under a limit, and unasked.
//!
//! Only a trim that was asked for waits for work. Invariant: a free never blocks here, neither on a
//! fence nor on the supply's lock.

use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::config::DeviceConfig;
use super::crowding::Crowding;
use super::release::{PageOrSlab, Releasable};
use super::supply::{DriverScope, Mapping, PageSupply};
use super::{Device, Extent};
use crate::config::units::MIB;
use crate::driver::memory;
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};
use crate::heap::{Heap, HeapId, Polling, Space};
use crate::log::log;
use crate::order;

const TRIM_ROUNDS: usize = 3;
/// No page, and no slab that blocks share, is smaller.
const SMALLEST_PAGE: u64 = 2 * MIB;

/// Why memory is given back with no call of `pool_trim`.
#[derive(Clone, Copy)]
pub enum TrimCause {
    /// A free in this heap.
    Free(&'static Heap),
    HeapReleased(&'static Heap),
    /// A round of the trim thread. Only this releases slabs: `cuMemFree` may wait for the whole device.
    Timer,
}

impl Device {
    pub fn trim(&self, keep: u64) -> Result<()> {
        self.release_cached(keep.saturating_sub(self.held_bytes()))?;
        self.trim_extent(Extent::Device, keep)
    }

    pub(super) fn trim_extent(&self, extent: Extent, keep: u64) -> Result<()> {
        let context = self.living_context()?;
        self.release_leftovers()?;
        let Some(context) = context else { return Ok(()) };
        let scope = DriverScope::enter(context)?;
        let release = || -> Result<bool> {
            let supply = &mut *self.supply.lock();
            // A trim of one heap must leave the others' views alone.
            supply.gives_way = matches!(extent, Extent::Device);
            let polled = self.poll(supply, extent, Polling::All);
            let released = polled
                .and_then(|()| self.tidy_sleepers(supply, &scope, |heap| extent.covers(heap)))
                .and_then(|()| self.release_down_to(supply, &scope, (extent, keep), &|_| true));
            supply.gives_way = false;
            released?;
            self.deactivate_empty(supply, &self.heaps_in(extent));
            if let Extent::Device = extent {
                self.restart_policy(supply);
            }
            Ok(self.held_in(extent) <= keep)
        };
        let mut foreign = Ok(());
        if release()? {
            return Ok(());
        }
        self.notice_ended_graphs(extent);
        let counted_for = self.heaps_in(extent)[0];
        // A run takes the fence of its latest free, so another thread's can spoil a round.
        for _ in 0..TRIM_ROUNDS {
            let lacks_fence = |fence: &Fence| order::lacks_device_fence(fence.timeline);
            let fenced = self.awaited(extent).iter().any(lacks_fence) && self.fence_device()?;
            self.stall(counted_for, &self.awaited(extent), &mut foreign)?;
            if release()? {
                return Ok(());
            }
            if !fenced {
                break;
            }
        }
        foreign
    }

    /// What was given back is not to be grown into again as if it were needed.
    pub(super) fn restart_policy(&self, supply: &mut PageSupply) {
        let held = supply.pages.held();
        (supply.mapping, supply.most_held, supply.created_to_settle) = (Mapping::Works, held, 0);
        self.shared.totals.lower_peak_since_trim(held);
        supply.slabs_apart = 0;
        supply.crowding = Crowding::default();
        for heap in self.heaps_in(Extent::Device) {
            let mut state = heap.lock();
            let peaks = state.peaks();
            peaks.used_since_trim = peaks.used_since_trim.min(heap.pages.held());
        }
    }

    /// Ends a heap's id and name, and gives back what has finished. `ended` runs between the two.
    pub fn release_heap(&self, id: HeapId, ended: impl FnOnce()) -> Result<()> {
        let with_memory = self.end_heap(id)?;
        ended();
        self.drop_kept_buffers(id);
        with_memory.inspect(|heap| self.trim_unasked(TrimCause::HeapReleased(heap)));
        Ok(())
    }

    /// Sets how much may lie idle before a free gives some back. `device_free` is fresh, if known.
    pub(super) fn allow_idle(
        &self,
        supply: &PageSupply,
        config: &DeviceConfig,
        device_free: Option<u64>,
    ) {
        let is_short = supply.pages.held() > self.limit(config)
            || device_free.is_some_and(|free| free < config.headroom);
        let allowed =
            if is_short { 0 } else { config.max_idle.saturating_add(supply.unreleasable) };
        self.shared
            .idle_allowed
            .store(allowed.min(supply.crowding.trade_above.unwrap_or(u64::MAX)), Relaxed);
    }

    /// Gives back what the settings and the limits want gone, as far as it is finished.
    #[cold]
    pub fn trim_unasked(&self, cause: TrimCause) {
        if let Err(error) = self.try_trim_unasked(cause) {
            log!(debug, device = self.number, "idle memory was not given back: {error}");
        }
    }

    fn try_trim_unasked(&self, cause: TrimCause) -> Result<()> {
        let Some(context) = self.living_context()? else { return Ok(()) };
        let (supply, extent) = match cause {
            TrimCause::Free(heap) => (self.supply.try_lock(), Extent::Heap(heap)),
            TrimCause::HeapReleased(heap) => (Some(self.supply.lock()), Extent::Heap(heap)),
            TrimCause::Timer => (self.supply.try_lock(), Extent::Device),
        };
        let Some(mut supply) = supply else { return Ok(()) };
        let (is_timer, scope) = (matches!(cause, TrimCause::Timer), DriverScope::enter(context)?);
        let may_go = |unit: PageOrSlab| !unit.is_slab || is_timer;
        self.trade_if_due(&mut supply)?;
        let heaps = self.heaps_in(extent);
        let has_none_asleep =
            |heap: &Heap| !is_timer && extent.covers(heap) && heap.lock().counts.asleep == 0;
        self.tidy_sleepers(&mut supply, &scope, has_none_asleep)?;
        for &heap in &heaps {
            self.release_over_limit(&mut supply, &scope, heap, &may_go)?;
        }
        let mut lacks_fence = is_timer && self.release_old(&mut supply, &scope)?;
        lacks_fence |= self.release_excess(&mut supply, &scope, &may_go)?;
        self.deactivate_empty(&mut supply, &heaps);
        drop(supply);
        // A later round releases what the fence covers. From this thread it could meet the start of
        // any capture, so it is left to the next allocation, unless a whole round brings none.
        if is_timer && lacks_fence && self.shared.wants_fence.swap(true, Relaxed) {
            self.fence_device()?;
        }
        Ok(())
    }

    /// Releases what a heap holds beyond its own limit or, once it is released, all that it can.
    fn release_over_limit(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        heap: &'static Heap,
        may_go: &dyn Fn(PageOrSlab) -> bool,
    ) -> Result<()> {
        let (extent, limit) = (
            Extent::Heap(heap),
            if heap.is_released() && !supply.keeps_idle_addresses() {
                0
            } else {
                heap.lock().limit
            },
        );
        if heap.pages.held() > limit {
            self.poll(supply, extent, Polling::All)?;
            self.release_down_to(supply, scope, (extent, limit), may_go)?;
        }
        let mut state = heap.lock();
        state.is_over_limit = heap.is_released() || heap.pages.held() > state.limit;
        Ok(())
    }

    /// Releases what the device holds beyond its limit, its headroom and its idle allowance. Says
    /// whether some of that is left, and waits for a device fence.
    fn release_excess(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        may_go: &dyn Fn(PageOrSlab) -> bool,
    ) -> Result<bool> {
        let (config, held, used) = (self.config()?, supply.pages.held(), self.used_bytes());
        let device_free = || (config.headroom > 0).then(memory::free_bytes).transpose();
        let for_others = device_free()?.map(|free| (held + free).saturating_sub(config.headroom));
        let most = self.limit(config).min(for_others.unwrap_or(u64::MAX));
        let mut lacks_fence = false;
        if held > most.min(used.saturating_add(config.max_idle)).max(used) {
            self.poll(supply, Extent::Device, Polling::All)?;
            let mut releasable = 0;
            let free = self.visit_idle(supply, |_, bytes, _| releasable += bytes);
            supply.unreleasable = free.saturating_sub(releasable);
            let too_idle = releasable.saturating_sub(config.max_idle);
            let keep = most.min(supply.pages.held().saturating_sub(too_idle));
            self.release_down_to(supply, scope, (Extent::Device, keep), may_go)?;
            lacks_fence = supply.pages.held() > keep && self.lacks_fence(supply, |_| true);
        }
        self.allow_idle(supply, config, device_free()?);
        Ok(lacks_fence)
    }

    /// Releases what has been idle for the timeout. Says whether some of that is left, and waits for
    /// a device fence.
    fn release_old(&self, supply: &mut PageSupply, scope: &DriverScope) -> Result<bool> {
        let Some(timeout) = self.settings.idle_timeout else { return Ok(false) };
        let heaps = self.heaps_in(Extent::Device);
        let recent =
            heaps.iter().filter_map(|heap| heap.lock().recent_frees.as_mut().map(std::mem::take));
        let (freed, now): (Vec<_>, _) =
            (recent.flat_map(|recent| recent.0).collect(), Instant::now());
        let due = supply.idle_times.is_due(now, timeout);
        if due || !freed.is_empty() {
            supply.idle_times.update(supply.pages.pages_and_slabs(), freed, now);
        }
        if !due {
            return Ok(false);
        }
        let old = supply.idle_times.older_than(now, timeout);
        self.poll(supply, Extent::Device, Polling::All)?;
        let may_go = &|unit: PageOrSlab| old.contains_key(&unit.start);
        self.release(supply, scope, Releasable { may_go, ..Releasable::all_of(&heaps) }, u64::MAX)?;
        Ok(self.lacks_fence(supply, |start| old.contains_key(&start)))
    }

    /// Whether one of the `chosen` idle pages and slabs, or an old address, waits for a device fence.
    fn lacks_fence(&self, supply: &PageSupply, chosen: impl Fn(u64) -> bool) -> bool {
        let mut owners: Vec<_> = supply.retiring_fences().map(|fence| fence.timeline).collect();
        self.visit_idle(supply, |start, _, owner| {
            if owners.last() != Some(&owner) && chosen(start) {
                owners.push(owner);
            }
        });
        owners.into_iter().any(|id| id != NOBODY && order::lacks_device_fence(id))
    }

    /// Visits the start, bytes and owner of each page and slab that lies wholly in one free block, and
    /// that no living graph keeps. Gives the bytes of all free blocks.
    fn visit_idle(&self, supply: &PageSupply, mut visit: impl FnMut(u64, u64, TimelineId)) -> u64 {
        let mut free = 0;
        for heap in self.heaps_in(Extent::Device) {
            let blocks = &heap.lock().blocks;
            free += blocks.free_bytes();
            for (owner, space) in blocks
                .owners()
                .chain([NOBODY])
                .flat_map(|owner| Space::ALL.map(|space| (owner, space)))
            {
                let least = if space == Space::FIXED { 1 } else { SMALLEST_PAGE };
                for run in blocks.smallest_first(owner, space.0, least).map(|run| &blocks[run]) {
                    match supply.pages.slab_at(run.address).filter(|_| run.is_whole_region()) {
                        Some(bytes) => visit(run.address, bytes, owner),
                        None => (supply.pages.inside(run.range()))
                            .for_each(|page| visit(page.start, page.end - page.start, owner)),
                    }
                }
            }
        }
        free
    }
}
