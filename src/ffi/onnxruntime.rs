//! ONNX Runtime's external allocator. This serves the Python package alone, and is not part of the ABI.
//!
//! With such an allocator ONNX Runtime runs on the legacy default stream, so blocks are ordered there.
//! It passes no device and does not make its own current, so each device has functions of its own.

use std::ffi::{c_int, c_void};
use std::ptr::null_mut;

use super::boundary::{guard, status};
use super::structs;
use crate::abi::{POOL_ERROR_NOT_SUPPORTED, pool_status};
use crate::api;
use crate::driver::Stream;
use crate::error::Error;
use crate::heap::Options;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Functions {
    alloc: extern "C" fn(usize) -> *mut c_void,
    free: extern "C" fn(*mut c_void),
    empty_cache: extern "C" fn(),
}

macro_rules! for_devices {
    ($($device:literal)*) => {
        &[$(Functions { alloc: alloc::<$device>, free, empty_cache: empty_cache::<$device> }),*]
    };
}

const FUNCTIONS: &[Functions] = for_devices!(
    0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15 16 17 18 19 20 21 22 23 24 25 26 27 28 29 30 31
);

/// Writes the addresses of a device's three functions. It creates no context.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_onnxruntime_functions(
    device: c_int,
    out: *mut Functions,
    out_size: usize,
) -> pool_status {
    let functions = || {
        // Fails for a device that is not there.
        api::stats(device)?;
        FUNCTIONS.get(device as usize).copied().ok_or_else(|| {
            let message = format!("ONNX Runtime is served on devices 0 to {}", FUNCTIONS.len() - 1);
            Error::new(POOL_ERROR_NOT_SUPPORTED, message)
        })
    };
    // SAFETY: the caller gives `out_size` writable bytes.
    status(|| unsafe { structs::write(out, out_size, functions) })
}

extern "C" fn alloc<const DEVICE: c_int>(size: usize) -> *mut c_void {
    alloc_on(DEVICE, size)
}

#[inline(never)]
fn alloc_on(device: c_int, size: usize) -> *mut c_void {
    let options = Options { device: Some(device), ..Options::DEFAULT };
    guard(|| api::allocate(size, Stream::LEGACY, &options))
        .map_or(null_mut(), |address| address as *mut c_void)
}

extern "C" fn free(block: *mut c_void) {
    status(|| api::free(block as u64, Stream::LEGACY));
}

extern "C" fn empty_cache<const DEVICE: c_int>() {
    trim(DEVICE);
}

#[inline(never)]
fn trim(device: c_int) {
    status(|| api::trim(device, 0));
}
