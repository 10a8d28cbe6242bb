//! When the pool makes a device fence, and what an allocation does for the pool on its way.
//!
//! A device fence breaks any capture that the pool cannot know of. So it is made only where the
//! hosts' own pools would call `cudaFree`: to give memory back, and when growth is refused.

use super::Pool;
use crate::driver;
use crate::error::Result;
use crate::log::log;
use crate::order::{self, Route};

impl Pool {
    /// Makes a device fence if some memory waits for one, and says whether it did. No lock may be
    /// held.
    pub fn fence_device(&self) -> Result<bool> {
        let Some(context) = self.living_context()? else { return Ok(false) };
        let (peers, unfenced) = {
            let state = self.state.lock();
            (state.fenced_devices(), state.unfenced_bytes)
        };
        let fenced = order::fence_device(context, &peers)?;
        if fenced {
            log!(debug, device = self.device, "fenced the device");
        }
        let mut state = self.state.lock();
        if fenced || unfenced == 0 || !order::device_timeline(context).lacks_device_fence() {
            state.unfenced_bytes = state.unfenced_bytes.saturating_sub(unfenced);
            state.wants_fence = false;
            state.homes.drop_unused();
        }
        Ok(fenced)
    }

    /// Whether graphs that were not known to have ended keep idle memory.
    pub(super) fn waits_for_graphs(&self) -> bool {
        let state = self.state.lock();
        state.heap.has_suspended_owners() || state.parked.waits_for_graphs()
    }

    /// The idle bytes that living graphs keep, by a walk over them.
    pub(super) fn bytes_for_graphs(&self) -> u64 {
        let state = self.state.lock();
        let lanes = state.heap.free_bytes_of(|owner| order::timeline(owner).is_graph());
        lanes + state.parked.bytes_for_graphs(&state.heap)
    }

    /// Makes sure that a graph which was destroyed before this call is seen to have ended.
    pub(super) fn notice_ended_graphs(&self) {
        if self.waits_for_graphs() {
            // After a failure it is seen a moment later.
            let _ = driver::wait_for_destructors();
        }
    }

    /// What the block just allocated has left to do. A failure here is none of that block's.
    #[cold]
    pub(super) fn do_chores(&self, route: &Route) {
        let (wants_fence, keep) = {
            let mut state = self.state.lock();
            let collects = std::mem::take(&mut state.wants_collection);
            (state.wants_fence, collects.then_some(state.limits.collect_above))
        };
        let done = route.runs().and_then(|runs| match keep {
            Some(keep) if runs => self.trim(keep),
            _ if runs && wants_fence => self.fence_device().map(drop),
            _ => Ok(()),
        });
        if let Err(error) = done {
            log!(debug, device = self.device, "idle memory was not reclaimed: {error}");
        }
    }
}
