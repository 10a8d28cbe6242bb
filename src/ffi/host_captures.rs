//! How PyTorch and CuPy keep device fences out of their captures. These serve the Python package
//! and `vmmpool replay`, and are not part of the ABI.

use std::ffi::c_int;

use super::boundary::status;
use crate::abi::{pool_status, pool_stream_t};
use crate::driver::{Context, Stream};
use crate::order::{self, ResolvedStream, StreamArg};
use crate::process;

/// Makes a device fence for the memory that is idle, since none can be made in a capture.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_fence_before_capture(device: c_int) -> pool_status {
    status(|| process::get()?.device(device)?.fence_before_capture())
}

/// With `change` 1, this thread is about to begin a capture, and the device is not fenced until it
/// calls again with -1.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_hold_fences(device: c_int, change: c_int) -> pool_status {
    status(|| process::started().map(|_| order::hold_fences(device, change as isize)))
}

/// Lets the pool see for itself when the capture on a stream of `device` ends, if it is in one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_watch_capture(
    device: c_int,
    stream: pool_stream_t,
) -> pool_status {
    status(|| {
        process::get()?.device(device)?;
        let _entered = Context::primary(device)?.enter()?;
        ResolvedStream::new(StreamArg::new(Stream::new(stream))?, None)?.watch_capture()
    })
}
