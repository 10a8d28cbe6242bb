//! Sleep and wake for Rust programs.
//!
//! A sleep takes the memory from under buffers that it does not borrow, so it is `unsafe`.

use super::heap::Heap;
use super::ordinal;
use super::process_pool::{check, sleep_functions};
use crate::abi::{POOL_SLEEP_DISCARD, POOL_SLEEP_KEEP_BUFFER};
use crate::error::Result;

/// How to sleep. By default the contents are kept, in pinned host memory that the wake frees.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct SleepOptions {
    flags: u32,
}

impl SleepOptions {
    /// Saves nothing: after the wake, the buffers' contents are undefined.
    #[must_use]
    pub fn discard(self) -> Self {
        Self { flags: self.flags | POOL_SLEEP_DISCARD }
    }

    /// Keeps the pinned host memory for the next sleep, as pinning is slow.
    #[must_use]
    pub fn keep_buffer(self) -> Self {
        Self { flags: self.flags | POOL_SLEEP_KEEP_BUFFER }
    }
}

impl Heap {
    /// Gives the heap's pages back to the driver and keeps every address, as `pool_heap_sleep` does.
    ///
    /// # Safety
    /// No other thread may allocate from the heap during the call. From its start until a wake has
    /// succeeded, the buffers that the heap has now may only be dropped, and no graph that uses it may
    /// be launched. That holds too after an error which says that blocks are left asleep. After a
    /// discard, write each value before reading it.
    pub unsafe fn sleep(&self, options: SleepOptions) -> Result<()> {
        check((sleep_functions()?.pool_heap_sleep)(self.handle(), options.flags))
    }

    /// Maps new pages at the heap's addresses and restores what was saved, as `pool_heap_wake` does.
    pub fn wake(&self) -> Result<()> {
        check((sleep_functions()?.pool_heap_wake)(self.handle()))
    }
}

/// Puts all of a device's heaps to sleep, as `pool_sleep` does. `None` is each device.
///
/// # Safety
/// As for [`Heap::sleep`], of every heap there, those of other code in the process included.
pub unsafe fn sleep(device: Option<usize>, options: SleepOptions) -> Result<()> {
    check((sleep_functions()?.pool_sleep)(device.map_or(-1, ordinal), options.flags))
}

/// Wakes all of a device's heaps, as `pool_wake` does. `None` is each device.
pub fn wake(device: Option<usize>) -> Result<()> {
    check((sleep_functions()?.pool_wake)(device.map_or(-1, ordinal)))
}
