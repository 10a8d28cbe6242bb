//! A device reset: forgetting its blocks, and releasing the pages that outlive it.

use super::Pool;
use crate::blocks;
use crate::driver::Context;
use crate::error::Result;
use crate::log::log;
use crate::order;
use crate::pages::stale;

impl Pool {
    /// Forgets every block if the device has been reset, and says whether it had been.
    pub fn notice_reset(&self) -> Result<bool> {
        let Some(context) = self.state.lock().context else { return Ok(false) };
        if context.is_alive()? {
            return Ok(false);
        }
        let mut backing = self.backing.lock();
        if self.state.lock().context.is_some_and(|still| still.is(context)) {
            log!(info, device = self.device, "the device was reset: its blocks are gone");
            let mut state = self.state.lock();
            let live = state.heap.walk().filter(|node| node.state == blocks::State::Live);
            stale::add(live.map(|node| node.address));
            state.forget(self.settings);
            drop(state);
            order::forget_context(context);
            backing.pages.forget();
            backing.retiring.clear();
            (backing.move_budget, backing.preallocated, backing.holes) = (0.0, false, 0);
            backing.refused_reservation = u64::MAX;
        }
        Ok(true)
    }

    /// The pool's context, if it has one that lives.
    pub(super) fn living_context(&self) -> Result<Option<&'static Context>> {
        self.notice_reset()?;
        Ok(self.state.lock().context)
    }

    /// Releases the pages from before a reset, once the peers that could use them have finished.
    /// No lock may be held.
    pub(super) fn release_leftovers(&self) -> Result<()> {
        let users = self.backing.lock().pages.users_of_leftovers().to_vec();
        if !users.is_empty() && order::wait_for_devices(&users)? {
            self.count_stall();
            self.backing.lock().pages.release_leftovers();
        }
        Ok(())
    }
}
