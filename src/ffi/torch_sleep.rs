//! Sleep and wake under PyTorch. These serve the Python package alone, and are not part of the ABI.

use std::ffi::c_int;

use super::boundary::status;
use crate::abi::{pool_heap_t, pool_status};
use crate::api;
use crate::torch::types::Observer;
use crate::torch::{self, Sleepers};

/// A `heap` of 0 means all of `device`'s. `unsaved` has `count` addresses in order, and is not NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_sleep(
    device: c_int,
    heap: pool_heap_t,
    flags: u32,
    unsaved: *const u64,
    count: usize,
    observer: Option<&Observer>,
) -> pool_status {
    // SAFETY: the caller gives that many addresses.
    let unsaved = unsafe { std::slice::from_raw_parts(unsaved, count) };
    status(|| torch::sleep(Sleepers { device, heap }, flags, unsaved, observer))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_wake(
    device: c_int,
    heap: pool_heap_t,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| torch::wake(Sleepers { device, heap }, observer))
}

/// Says whether this thread is inside PyTorch's `capture_begin`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_beginning_capture(is_inside: bool) {
    torch::set_beginning_capture(is_inside);
}

/// Copies what a sleep has saved of a block. `out` has `size` bytes, and is not NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_read_saved(
    address: u64,
    out: *mut u8,
    size: usize,
    is_asleep: &mut bool,
) -> pool_status {
    // SAFETY: the caller gives that many bytes, and nothing else uses them.
    let out = unsafe { std::slice::from_raw_parts_mut(out, size) };
    status(|| api::read_saved(address, out).map(|found| *is_asleep = found))
}

/// The bytes that a sleep would leave awake for want of pages. A `heap` of 0 means all of `device`'s.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_bytes_unable_to_sleep(
    device: c_int,
    heap: pool_heap_t,
    out: &mut u64,
) -> pool_status {
    status(|| api::bytes_unable_to_sleep(device, heap).map(|bytes| *out = bytes))
}
