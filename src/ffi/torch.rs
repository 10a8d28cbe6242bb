//! Entry points for PyTorch, kept out of the public header. Each forwards to `torch`.
//!
//! `pool_torch_*` is what `CUDAPluggableAllocator` loads by name, and is part of the ABI.
//! `pool_private_torch_*` serves the Python package and `vmmpool replay`, and is not. One that
//! changes gets a new name, since the package may meet another version's library in the process.

use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;

use super::boundary::{guard, last_message, last_status, status};
use super::exports::pool_trim;
use crate::abi::*;
use crate::driver::Stream;
use crate::error::Result;
use crate::log::log;
use crate::torch::types::{
    Block, BlockVisitor, Host, Observer, PoolEvent, PoolId, PoolVisitor, Refresh, Route,
    SegmentVisitor, Stats,
};
use crate::{api, torch};

// The pluggable route.

/// PyTorch does not check for NULL, so a failure is a C++ exception.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pool_torch_malloc(
    size: usize,
    device: c_int,
    stream: pool_stream_t,
) -> *mut c_void {
    let block = guard_apart(|| torch::allocate_pluggable(size, device, Stream::new(stream)));
    raise_on(block.map_or_else(last_status, |_| POOL_SUCCESS));
    block.unwrap_or(0) as *mut c_void
}

/// Some versions of PyTorch pass a stale size and stream, so only the pointer is trusted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_torch_free(ptr: *mut c_void, _: usize, _: c_int, _: pool_stream_t) {
    // This runs in destructors, so it cannot raise. A forked child has nothing to free.
    if !matches!(status(|| api::free_bound(ptr as u64)), POOL_SUCCESS | POOL_ERROR_FORKED) {
        log!(error, "cannot free a tensor's memory: {}", last_error().to_string_lossy());
    }
}

/// PyTorch also passes pointers that it did not get from the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pool_torch_record_stream(ptr: *mut c_void, stream: pool_stream_t) {
    let done = guard_apart(|| torch::record_stream_pluggable(ptr as u64, Stream::new(stream)));
    if done.is_none() && last_status() != POOL_ERROR_INVALID_POINTER {
        raise_on(last_status());
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn pool_torch_empty_cache() {
    raise_on(pool_trim(-1, 0));
}

// Both routes.

#[unsafe(no_mangle)]
pub extern "C-unwind" fn pool_torch_set_fraction(fraction: f64, device: c_int) {
    if guard_apart(|| torch::set_fraction(fraction, device)).is_none() {
        raise_on(last_status());
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_set_threshold(threshold: f64) {
    torch::set_threshold(threshold);
}

/// Adds `change` to the depth of `fixed()` on this thread, and returns the depth.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_fixed(change: c_int) -> c_int {
    torch::change_fixed_depth(change)
}

// The adapter's route. An observer is NULL if nothing in PyTorch listens.

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_attach_host(host: &Host) {
    torch::attach(host);
}

/// To be called after anything that may have changed the native allocator's statistics.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_native_changed() {
    torch::native_changed();
}

/// A block of the pool's or of the native allocator's, or NULL on failure. `size` is not 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_allocate_tensor(
    size: usize,
    device: c_int,
    stream: pool_stream_t,
    route: Route,
    observer: Option<&Observer>,
) -> *mut c_void {
    guard(|| torch::allocate(size, device, stream, route, observer))
        .map_or(null_mut(), |address| address as *mut c_void)
}

/// False if the tensor is not the pool's. A failure is a warning.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_free_tensor(
    tensor: *mut c_void,
    observer: Option<&Observer>,
) -> bool {
    guard(|| torch::free(tensor as u64, observer)).unwrap_or_else(|| {
        torch::warn_not_freed(&last_error().to_string_lossy());
        true
    })
}

/// False if the tensor is not the pool's.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_find_tensor(tensor: *const c_void, out: &mut Block) -> bool {
    guard(|| torch::find(tensor as u64)).flatten().map(|block| *out = block).is_some()
}

/// `stream` is one of `device`'s, and must outlive the tensor.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_record_tensor(
    tensor: *mut c_void,
    stream: pool_stream_t,
    device: c_int,
    is_own_stream: bool,
    is_pools: &mut bool,
) -> pool_status {
    status(|| {
        let found = torch::record_stream(tensor as u64, Stream::new(stream), device, is_own_stream);
        found.map(|found| *is_pools = found)
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_refresh(
    device: c_int,
    refresh: Refresh,
    out: &mut Stats,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| torch::refresh(device, refresh, observer).map(|stats| *out = stats))
}

/// Calls `visit` for each mapped run, in address order, with no lock held.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_segments(
    device: c_int,
    visit: SegmentVisitor,
    user: *mut c_void,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| {
        for (parts, is_small) in torch::segments(device, observer)? {
            visit(user, is_small, parts.as_ptr(), parts.len());
        }
        Ok(())
    })
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_trim(
    device: c_int,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| torch::trim(device, observer))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_largest_request(
    device: c_int,
    device_free: usize,
    out: &mut usize,
) -> pool_status {
    status(|| torch::largest_request(device, device_free as u64).map(|bytes| *out = bytes as usize))
}

/// `pool_import` for a tensor that another process has sent.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_import_tensor(
    handle: &pool_ipc_handle_t,
    device: c_int,
    out: &mut *mut c_void,
) -> pool_status {
    status(|| torch::import(handle, device).map(|address| *out = address as *mut c_void))
}

/// `pool_close_import` for such a tensor. As under PyTorch's allocator, it waits only to unmap something.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_close_tensor(tensor: *mut c_void) -> pool_status {
    status(|| crate::api::close_import(tensor as u64, crate::api::Wait::BeforeUnmapping))
}

// Graph pools and `MemPool`s.

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_note_pool_event(
    device: c_int,
    id: &PoolId,
    event: PoolEvent,
) -> pool_status {
    status(|| torch::note_pool_event(device, *id, event))
}

/// `pool_private_torch_allocate_tensor` in a pool.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_allocate_in_pool(
    size: usize,
    device: c_int,
    stream: pool_stream_t,
    route: Route,
    id: &PoolId,
    observer: Option<&Observer>,
) -> *mut c_void {
    guard(|| torch::allocate_in_pool((size, device, stream), (route, *id), observer))
        .map_or(null_mut(), |address| address as *mut c_void)
}

/// Makes the tensor that `wanted` describes, whose size is not 0, unless its address is not the pool's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_allocate_at(
    wanted: &Block,
    id: &PoolId,
    is_pools: &mut bool,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| torch::allocate_at(wanted, *id, observer).map(|found| *is_pools = found))
}

/// Calls `visit` for each pool that has ever had memory, with no lock held.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_reserved_by_pools(
    device: c_int,
    visit: PoolVisitor,
    user: *mut c_void,
) -> pool_status {
    status(|| {
        torch::reserved_by_pools(device)?.iter().for_each(|(id, stats)| visit(user, id, stats));
        Ok(())
    })
}

/// The handle of a living pool's heap, or 0 if it has none.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_heap_of_pool(device: c_int, id: &PoolId) -> pool_heap_t {
    guard(|| torch::heap_handle(device, *id)).unwrap_or(0)
}

/// It leaves `out` alone if the address is in no pool.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_pool_at(address: u64, out: &mut PoolId) {
    *out = guard(|| Ok(torch::pool_at(address))).flatten().unwrap_or(*out);
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_tensors_of_pool(
    device: c_int,
    id: &PoolId,
    is_checkpoint: bool,
    visit: BlockVisitor,
    user: *mut c_void,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| {
        let tensors = torch::tensors_of_pool(device, *id, is_checkpoint, observer)?;
        tensors.iter().for_each(|tensor| visit(user, tensor));
        Ok(())
    })
}

/// `tensors` has `count` blocks, and may be NULL if that is 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_restore_pool(
    device: c_int,
    id: &PoolId,
    tensors: *const Block,
    count: usize,
    observer: Option<&Observer>,
) -> pool_status {
    let tensors = match count {
        0 => &[],
        // SAFETY: the caller gives that many blocks.
        _ => unsafe { std::slice::from_raw_parts(tensors, count) },
    };
    status(|| torch::restore_pool(device, *id, tensors, observer))
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_trim_pool(
    device: c_int,
    id: &PoolId,
    observer: Option<&Observer>,
) -> pool_status {
    status(|| torch::trim_pool(device, *id, observer))
}

// Raising a failure in C++.

/// `guard` in a frame of its own, which has returned by the time that `raise_on` throws.
#[inline(never)]
fn guard_apart<T>(body: impl FnOnce() -> Result<T>) -> Option<T> {
    guard(body)
}

fn last_error() -> &'static CStr {
    // SAFETY: the text is this thread's, ends in a NUL, and is only read before the next pool call.
    unsafe { CStr::from_ptr(last_message()) }
}

type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;

/// Throws the thread's last failure as a `std::runtime_error`, unless `status` is a success.
///
/// The exception passes only frames with nothing to drop. So it needs none of Rust's unwinding
/// code, which in the wheel belongs to another unwinder than the one that C++ throws with.
#[inline(always)]
fn raise_on(status: pool_status) {
    if status != POOL_SUCCESS {
        let mut text = [0; 1100];
        let throw = prepare(status, &mut text);
        // SAFETY: `text` ends in a NUL, and the exception copies it.
        unsafe { throw(text.as_ptr().cast()) }
    }
}

#[cold]
#[inline(never)]
fn prepare(status: pool_status, text: &mut [u8]) -> Throw {
    // accelerate and Lightning know an out-of-memory error by these words.
    let prefix = if status == POOL_ERROR_OUT_OF_MEMORY { "CUDA out of memory. " } else { "" };
    let message = format!("{prefix}vmmpool: {}", last_error().to_string_lossy());
    let length = message.len().min(text.len() - 1);
    text[..length].copy_from_slice(&message.as_bytes()[..length]);

    // SAFETY: both names end in a NUL. The library is the one that PyTorch has loaded.
    let throw = unsafe {
        let library = libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY);
        libc::dlsym(library, c"_ZSt21__throw_runtime_errorPKc".as_ptr())
    };
    if throw.is_null() {
        // Returning would have kernels run on a null tensor.
        let _ = writeln!(std::io::stderr(), "{message}\nThere is no libstdc++ to raise that with.");
        std::process::abort();
    }
    // SAFETY: that symbol is `[[noreturn]] void std::__throw_runtime_error(const char*)`.
    unsafe { std::mem::transmute::<*mut c_void, Throw>(throw) }
}
