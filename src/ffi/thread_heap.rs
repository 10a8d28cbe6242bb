//! `with heap:` in Python. These serve the Python package and `vmmpool replay`, and are not part of
//! the ABI.

use std::ffi::c_int;

use super::boundary::status;
use crate::abi::{pool_heap_t, pool_status};
use crate::api;
use crate::heap::Kind;

/// Chooses the heap of this thread's tensors and arrays on a device. 0 is the default heap.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_set_thread_heap(device: c_int, heap: pool_heap_t) -> pool_status {
    status(|| api::set_thread_heap(device, heap, Kind::Device))
}

/// The same, and those tensors are then of `POOL_KIND_NETWORK`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_set_thread_network_heap(
    device: c_int,
    heap: pool_heap_t,
) -> pool_status {
    status(|| api::set_thread_heap(device, heap, Kind::Network))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_thread_heap(device: c_int) -> pool_heap_t {
    api::thread_heap(device).map_or(0, |id| id.number())
}
