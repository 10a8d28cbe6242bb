//! When a device makes a device fence. None of its locks may be held meanwhile.
//!
//! A device fence breaks any capture that the pool cannot know of. So it is made only where the
//! hosts' own pools would call `cudaFree`: to give memory back, and when growth is refused.

use std::sync::atomic::Ordering::Relaxed;

use super::{Device, Extent};
use crate::error::Result;
use crate::log::log;
use crate::order::{self, ResolvedStream};

impl Device {
    /// The other devices whose work a device fence must cover.
    pub fn fenced_devices(&self) -> Vec<i32> {
        let state = self.state.lock();
        let others = state.capturing_devices.iter().filter(|device| !state.peers.contains(device));
        state.peers.iter().chain(others).copied().collect()
    }

    /// Makes a device fence if some memory waits for one, and says whether it did.
    pub fn fence_device(&self) -> Result<bool> {
        let Some(context) = self.living_context()? else { return Ok(false) };
        let unfenced = self.state.lock().unfenced_bytes;
        let fenced = order::fence_device(context, &self.fenced_devices())?;
        if fenced {
            log!(debug, device = self.number, "fenced the device");
        }
        let mut state = self.state.lock();
        if fenced || unfenced == 0 || !order::device_timeline(context).lacks_device_fence() {
            state.unfenced_bytes = state.unfenced_bytes.saturating_sub(unfenced);
            self.shared.wants_fence.store(false, Relaxed);
            drop(state);
            self.heaps_in(Extent::Device).iter().for_each(|heap| heap.lock().bound.drop_unused());
        }
        Ok(fenced)
    }

    /// A fence lets any stream have the idle memory. So none is made beside PyTorch's graphs, which may
    /// still write a tensor that was freed after their capture.
    pub fn fence_before_capture(&self) -> Result<()> {
        if self.shared.pools_with_graphs.load(Relaxed) == 0 {
            self.fence_device()?;
        }
        Ok(())
    }

    /// Makes the trim or the fence that was left to the next allocation outside a capture. A failure
    /// here is not that allocation's.
    #[cold]
    pub(super) fn fence_or_collect(&self, stream: &ResolvedStream) {
        let collection = &self.shared.collection;
        let collects = collection.is_wanted.swap(false, Relaxed);
        let done = stream.runs().and_then(|runs| match runs {
            true if collects => self.trim(collection.threshold.load(Relaxed)),
            true if self.shared.wants_fence.load(Relaxed) => self.fence_device().map(drop),
            _ => Ok(()),
        });
        if let Err(error) = done {
            log!(debug, device = self.number, "idle memory was not reclaimed: {error}");
        }
    }
}
