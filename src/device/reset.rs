//! A device reset: forgetting its blocks, and releasing the pages that outlive it.
//!
//! Heaps keep their names, ids and limits. Invariant: no page is released while a peer may use it.

use std::sync::atomic::Ordering::Relaxed;

use super::supply::PageSupply;
use super::{Device, index};
use crate::blocks::State;
use crate::driver::Context;
use crate::error::Result;
use crate::log::log;
use crate::order;
use crate::pages::stale;

impl Device {
    /// Forgets every block if the device has been reset, and says whether it had been.
    pub fn notice_reset(&self) -> Result<bool> {
        let Some(context) = self.state.lock().context else { return Ok(false) };
        if context.is_alive()? || self.resetting.is_on_another_thread() {
            return Ok(false);
        }
        let supply = &mut *self.supply.lock();
        if self.state.lock().context.is_some_and(|still| still.is(context)) {
            log!(info, device = self.number, "the device was reset: its blocks are gone");
            // First, since a released heap may start a new life as soon as it is forgotten.
            supply.pages.forget();
            self.forget_blocks(supply);
            order::forget_context(context);
            supply.retiring.clear();
            // Pinned memory and streams went with the context.
            supply.sleeping = Default::default();
            (supply.preallocated, supply.unreleasable) = (false, 0);
            self.restart_policy(supply);
        }
        Ok(true)
    }

    fn forget_blocks(&self, _: &PageSupply) {
        let state = &mut *self.state.lock();
        for heap in state.heaps.active().to_vec() {
            let mut locked = heap.lock();
            let blocks = &locked.blocks;
            stale::add(
                blocks.walk().filter(|node| node.state == State::Live).map(|node| node.address),
            );
            blocks.regions().for_each(|first| index::remove(heap, blocks[first].address));
            blocks.views().for_each(|view| index::remove(heap, view.address));
            locked.forget_blocks();
            drop(locked);
            if !heap.is(self.default_heap) {
                state.heaps.deactivate(heap);
            }
        }
        (state.context, state.unfenced_bytes, state.unfenced_allowed) = (None, 0, u64::MAX);
        (state.peers, state.capturing_devices) = (Vec::new(), Vec::new());
        self.shared.totals.lower_peak_since_trim(0);
        self.shared.idle_allowed.store(u64::MAX, Relaxed);
        self.shared.wants_fence.store(false, Relaxed);
        self.shared.collection.is_wanted.store(false, Relaxed);
    }

    /// The device's context, if it has one that lives.
    pub(super) fn living_context(&self) -> Result<Option<&'static Context>> {
        self.notice_reset()?;
        Ok(self.state.lock().context)
    }

    /// Releases the pages from before a reset, once the peers that could use them have finished.
    /// No lock may be held.
    pub(super) fn release_leftovers(&self) -> Result<()> {
        let users = self.supply.lock().pages.users_of_leftovers().to_vec();
        if !users.is_empty() && order::wait_for_devices(&users)? {
            self.count_stall(self.default_heap);
            self.supply.lock().pages.release_leftovers();
        }
        Ok(())
    }
}
