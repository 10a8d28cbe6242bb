//! Sleep and wake in a process where the native allocator holds memory too.
//!
//! It owns the order of attempts, and no state. The accounts follow each call at once, so that a peak
//! between a wake and the next sleep is counted.

use super::accounts::Accounts;
use super::types::{Observer, Refresh};
use super::{budget, host, whole_device};
use crate::abi::{POOL_ERROR_OUT_OF_MEMORY, pool_heap_t};
use crate::error::Result;
use crate::heap::HeapId;
use crate::{api, process};

/// One heap, or if that is 0 all of a device's. Device -1 is each one.
#[derive(Clone, Copy)]
pub struct Sleepers {
    pub device: i32,
    pub heap: pool_heap_t,
}

impl Sleepers {
    fn devices(self) -> Result<Vec<i32>> {
        Ok(match HeapId::from_number(self.heap).map_or(self.device, HeapId::device) {
            -1 => process::get()?.devices.iter().map(|device| device.number).collect(),
            device => vec![device],
        })
    }

    /// It makes the frees that were held back, and takes the native allocator's part out of the limit.
    fn refresh(self, observer: Option<&Observer>) -> Result<()> {
        let refresh = |device| whole_device::refresh(device, Refresh::Only, observer).map(drop);
        self.devices()?.into_iter().try_for_each(refresh)
    }

    /// Runs a call that may change pages even if it fails.
    fn follow(self, observer: Option<&Observer>, call: impl FnOnce() -> Result<()>) -> Result<()> {
        self.refresh(observer)?;
        let result = call();
        for device in self.devices()? {
            Accounts::of(device, observer)?.follow();
        }
        result
    }
}

/// False if it cannot be done now: it calls cudaFree, which would break a capture.
fn empty_native_cache() -> Result<bool> {
    if host::may_be_capturing_anywhere() {
        return Ok(false);
    }
    host::native_empty_cache()?;
    budget::native_changed();
    Ok(true)
}

/// `unsaved` has the addresses, in order, of a heap's tensors whose contents are not wanted.
pub fn sleep(
    sleepers: Sleepers,
    flags: u32,
    unsaved: &[u64],
    observer: Option<&Observer>,
) -> Result<()> {
    // A tensor that was sent stays allocated until PyTorch looks whether its receivers have dropped it.
    host::free_leftovers()?;
    if sleepers.heap != 0 {
        return sleepers.follow(observer, || api::heap_sleep_except(sleepers.heap, flags, unsaved));
    }
    // The pool goes first, since it refuses beside captures that PyTorch does not know of.
    sleepers.follow(observer, || api::sleep(sleepers.device, flags))?;
    empty_native_cache().map(drop)
}

/// It fails for want of memory only after both allocators have given up what they can.
pub fn wake(sleepers: Sleepers, observer: Option<&Observer>) -> Result<()> {
    let attempt = || {
        sleepers.follow(observer, || match sleepers.heap {
            0 => api::wake(sleepers.device),
            heap => api::heap_wake(heap),
        })
    };
    let result = attempt();
    if !result.as_ref().is_err_and(|error| error.status() == POOL_ERROR_OUT_OF_MEMORY) {
        return result;
    }
    if host::free_leftovers()? | empty_native_cache()? { attempt() } else { result }
}
