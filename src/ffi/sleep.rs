//! The C functions for sleep and wake. Each only forwards.

use std::ffi::c_int;

use super::boundary::status;
use crate::abi::{pool_heap_t, pool_status};
use crate::api;

/// Gives a heap's pages back to the driver, and keeps every address.
///
/// It waits for the device and its enabled peers. The live blocks' contents go to pinned host memory,
/// unless `flags` has `POOL_SLEEP_DISCARD`. Until the wake no work may touch those blocks, and no graph
/// that uses them may be launched, but they may be freed. New blocks are served, awake; another sleep
/// takes those too. Fixed and managed memory, and pages that another process has imported, stay awake.
///
/// After a failure the heap is awake as before, less its idle memory. If the driver refuses to undo the
/// sleep as well, the message says so, and a wake brings back every byte. Fails with `POOL_ERROR_NOT_NOW`
/// while the pool knows of an open capture, with `POOL_ERROR_OUT_OF_MEMORY` for want of host memory, and
/// with `POOL_ERROR_INVALID_ARGUMENT` for an unknown flag or heap.
#[unsafe(no_mangle)]
pub extern "C" fn pool_heap_sleep(heap: pool_heap_t, flags: u32) -> pool_status {
    status(|| api::heap_sleep(heap, flags))
}

/// Maps new pages at a sleeping heap's addresses, and restores what was saved. When it returns, any
/// stream may use the blocks. For a heap that is awake it does nothing.
///
/// If memory is short it releases other heaps' idle pages, and then calls the out-of-memory callback.
/// After a failure the heap sleeps on, and nothing is lost. Fails as `pool_heap_sleep` does, with
/// `POOL_ERROR_OUT_OF_MEMORY` for the device or a limit.
#[unsafe(no_mangle)]
pub extern "C" fn pool_heap_wake(heap: pool_heap_t) -> pool_status {
    status(|| api::heap_wake(heap))
}

/// `pool_heap_sleep` for all of a device's heaps, graph heaps and released ones too, or for none if it
/// fails. `device` -1 means each device. Fails also with `POOL_ERROR_NO_DEVICE`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_sleep(device: c_int, flags: u32) -> pool_status {
    status(|| api::sleep(device, flags))
}

/// `pool_heap_wake` for the same heaps as `pool_sleep`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_wake(device: c_int) -> pool_status {
    status(|| api::wake(device))
}
