//! The pool's controls for Rust programs, whoever allocates from it.

use std::ffi::{CStr, c_int, c_void};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr::null_mut;

use cudarc::driver::CudaStream;
use cudarc::driver::sys::CUdeviceptr;

use super::process_pool::{POOL, check};
use super::{driver_error, handle, ordinal};
use crate::abi::{POOL_ERROR_INVALID_POINTER, pool_block_info_t, pool_stats_t};
use crate::error::Result;

/// The version of the copy of the pool that this process uses, such as "0.1.0".
pub fn version() -> &'static str {
    // SAFETY: the text is a static C string, and the library is never closed.
    unsafe { CStr::from_ptr((POOL.pool_version)()) }.to_str().unwrap_or_default()
}

/// A device's statistics, as `pool_stats` gives them.
pub fn stats(device: usize) -> Result<pool_stats_t> {
    let mut stats = pool_stats_t::default();
    let size = size_of_val(&stats);
    // SAFETY: `stats` has that many writable bytes.
    check(unsafe { (POOL.pool_stats)(ordinal(device), &mut stats, size) })?;
    Ok(stats)
}

/// Gives idle memory back to the driver until at most `keep_bytes` are held, as `pool_trim` does.
pub fn trim(device: usize, keep_bytes: usize) -> Result<()> {
    check((POOL.pool_trim)(ordinal(device), keep_bytes))
}

/// Sets or lifts the most bytes that the pool may hold on a device, as `pool_set_limit` does.
pub fn set_limit(device: usize, bytes: Option<usize>) -> Result<()> {
    check((POOL.pool_set_limit)(ordinal(device), bytes.unwrap_or(usize::MAX)))
}

/// Lets `peer` use all of `device`'s blocks, as `pool_enable_peer` does.
pub fn enable_peer(device: usize, peer: usize) -> Result<()> {
    check((POOL.pool_enable_peer)(ordinal(device), ordinal(peer)))
}

/// Sets each `peak_*` statistic of a device and of its heaps to its present value.
pub fn reset_peaks(device: usize) -> Result<()> {
    check((POOL.pool_reset_peaks)(ordinal(device)))
}

/// The pool's blocks and pages as JSON, as `pool_snapshot` gives them. `None` is each device.
pub fn snapshot(device: Option<usize>) -> Result<String> {
    let (device, mut needed) = (device.map_or(-1, ordinal), 1 << 14);
    loop {
        // With room to spare, since other threads allocate between two tries.
        let mut json = vec![0u8; needed + needed / 4];
        // SAFETY: `json` has that many writable bytes, and `needed` is a local.
        check(unsafe {
            (POOL.pool_snapshot)(device, json.as_mut_ptr().cast(), json.len(), &mut needed)
        })?;
        if needed <= json.len() {
            return Ok(String::from_utf8_lossy(&json[..needed - 1]).into_owned());
        }
    }
}

/// Describes the live block that contains an address, if one does. It never starts CUDA.
pub fn query(address: CUdeviceptr) -> Result<Option<pool_block_info_t>> {
    let mut block = pool_block_info_t::default();
    let size = size_of_val(&block);
    // SAFETY: `block` has that many writable bytes, and the address is only looked up.
    match unsafe { (POOL.pool_query)(address as *const c_void, &mut block, size) } {
        POOL_ERROR_INVALID_POINTER => Ok(None),
        status => check(status).map(|()| (address != 0).then_some(block)),
    }
}

/// Whether an address lies in a live block.
pub fn owns(address: CUdeviceptr) -> Result<bool> {
    Ok(query(address)?.is_some())
}

/// Makes warm calls on a stream cheaper, as `pool_register_stream` does. Registrations are counted.
///
/// # Safety
/// Until it is unregistered the stream must live, and must not be captured. For a default stream,
/// the further rules of `pool_register_stream` hold.
pub unsafe fn register_stream(stream: &CudaStream) -> Result<()> {
    stream.context().bind_to_thread().map_err(driver_error)?;
    // SAFETY: the caller keeps the stream alive.
    check(unsafe { (POOL.pool_register_stream)(handle(stream)) })
}

/// Takes back one [`register_stream`].
pub fn unregister_stream(stream: &CudaStream) -> Result<()> {
    stream.context().bind_to_thread().map_err(driver_error)?;
    // SAFETY: the stream is alive.
    check(unsafe { (POOL.pool_unregister_stream)(handle(stream)) })
}

/// Gets the device and the bytes asked for, frees what it can, and returns whether to try again.
pub type OomCallback = Box<dyn Fn(usize, usize) -> bool + Send + Sync>;

/// Sets or removes the process's one out-of-memory callback, as `pool_set_oom_callback` does.
///
/// If it panics, the allocation fails. It is never dropped, since another thread may still be
/// running one that has been replaced.
pub fn set_oom_callback(callback: Option<OomCallback>) -> Result<()> {
    unsafe extern "C" fn call(device: c_int, bytes: usize, user: *mut c_void) -> c_int {
        // SAFETY: `user` is the callback that was leaked below.
        let callback = unsafe { &*user.cast::<OomCallback>() };
        catch_unwind(AssertUnwindSafe(|| callback(device as usize, bytes))).unwrap_or(false).into()
    }
    let user = callback.map_or(null_mut(), |callback| Box::into_raw(Box::new(callback)));
    // SAFETY: the function and its argument last as long as the process.
    check(unsafe { (POOL.pool_set_oom_callback)((!user.is_null()).then_some(call), user.cast()) })
}
