//! A device reset: forgetting its blocks, and releasing the pages that outlive it.

use super::Pool;
use super::request::Request;
use super::state::State;
use crate::blocks::{self, Merge, NodeId};
use crate::driver::Context;
use crate::error::Result;
use crate::log::log;
use crate::order;
use crate::pages::stale;

impl State {
    /// Takes ever more than the request until a part of it starts at an address that is not stale.
    #[cold]
    pub(super) fn take_off_stale_addresses(&mut self, request: &Request) -> Option<NodeId> {
        let Request { space, owner, size, align, .. } = *request;
        let mut spare = 0;
        loop {
            let node = self.heap.take(space.0, owner, size + spare, align)?;
            let (first, fence) = (self.heap[node].address, self.heap[node].fence());
            let mut starts = (first..=first + spare).step_by(align as usize);
            let start = starts.find(|start| !self.stale.contains_key(start));
            let run = self.heap.free(node, fence, Merge::Equals);
            if let Some(start) = start {
                return Some(self.heap.carve(run, start..start + size));
            }
            spare = (2 * spare).max(align);
        }
    }
}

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
