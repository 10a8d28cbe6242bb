//! What the hooks in tools/interpose call; `hooks.h` there declares it. It is no API for programs, but
//! part of the ABI, since `vmmpool::wrap` links the hooks into them.

use std::ffi::{c_int, c_void};

use super::boundary::{guard, last_status, status};
use crate::abi::*;
use crate::api::replacement::{self, Outcome};
use crate::driver::Stream;
use crate::error::Result;

const LEFT_TO_CUDA: pool_status = -1;
const NEEDS_WAIT: pool_status = -2;

fn outcome(body: impl FnOnce() -> Result<Outcome>) -> pool_status {
    match guard(body) {
        Some(Outcome::Done) => POOL_SUCCESS,
        Some(Outcome::LeftToCuda) => LEFT_TO_CUDA,
        Some(Outcome::NeedsWait) => NEEDS_WAIT,
        None => last_status(),
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_malloc(
    out: &mut *mut c_void,
    size: usize,
    stream: pool_stream_t,
    is_async: bool,
) -> pool_status {
    *out = std::ptr::null_mut();
    outcome(|| {
        let address = replacement::allocate(size, is_async.then(|| Stream::new(stream)))?;
        *out = address.unwrap_or(0) as *mut c_void;
        Ok(address.map_or(Outcome::LeftToCuda, |_| Outcome::Done))
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_free(ptr: *mut c_void, has_waited: bool) -> pool_status {
    outcome(|| replacement::free(ptr as u64, has_waited))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_free_async(ptr: *mut c_void, on: pool_stream_t) -> pool_status {
    outcome(|| replacement::free_async(ptr as u64, Stream::new(on)))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_reset_device(
    device: c_int,
    reset: extern "C" fn() -> c_int,
    result: &mut c_int,
) -> pool_status {
    status(|| replacement::reset(device, || *result = reset()))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_make_room(device: c_int) {
    status(|| replacement::make_room(device));
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_finish_frees(wait: extern "C" fn() -> bool) -> bool {
    guard(|| replacement::finish_frees(|| wait())).unwrap_or(false)
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_release_idle() {
    status(replacement::release_idle);
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_room_under_limit() -> u64 {
    guard(replacement::room_under_limit).flatten().unwrap_or(u64::MAX)
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_synchronized() {
    status(replacement::synchronized);
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_set_threshold(device: c_int, bytes: u64) {
    status(|| replacement::set_threshold(device, bytes));
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_leave_async_to_cuda() {
    replacement::leave_async_to_cuda();
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_replacement_note_capture(stream: pool_stream_t, begins: bool) {
    status(|| replacement::note_capture(Stream::new(stream), begins));
}
