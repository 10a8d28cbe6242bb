//! The C functions. Each only forwards; its doc comment is the API reference.
// The header states each pointer's rules in the text, where C readers look for them.
#![allow(clippy::missing_safety_doc)]

use std::ffi::{c_char, c_int, c_void};
use std::ptr::null_mut;

use super::boundary::{self, guard, status};
use super::structs;
use crate::abi::*;
use crate::api;
use crate::driver::Stream;
use crate::error::Error;
use crate::heap::Options;

/// Allocates `size` bytes on the stream's device, as `cudaMallocAsync` does.
///
/// The block is yours until you pass it to `pool_free` or `pool_free_sync`. It is 512-byte
/// aligned, its address never changes, and its contents are undefined. Work ordered after this
/// call on `stream` may use it. The stream may be destroyed right after the call. If it is
/// capturing, its device must be current, and the memory stays the graph's until the graph and
/// its executables are gone.
///
/// Returns NULL on failure (see `pool_last_status`), and for size 0, which is no failure.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_malloc(size: usize, stream: pool_stream_t) -> *mut c_void {
    guard(|| api::allocate(size, Stream::new(stream), &Options::DEFAULT))
        .map_or(null_mut(), |address| address as *mut c_void)
}

/// Frees a block in stream order, as `cudaFreeAsync` does. It does not wait.
///
/// The malloc and every use of the block must be ordered before this call on `stream`, which may
/// be any device's and may be destroyed right after the call. A default stream is that of the
/// block's device, and the current device's as well if that is an enabled peer. NULL is accepted.
/// A free after the driver has shut down succeeds.
///
/// A block from before a capture may be freed in it. Its memory returns once the graph is gone and
/// a device fence has passed. For a stream-bound block, see `POOL_FLAG_STREAM_BOUND`.
///
/// Fails with `POOL_ERROR_INVALID_POINTER` unless `ptr` starts a live block. After any other
/// failure the block is still live, and the free may be tried again.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_free(ptr: *mut c_void, stream: pool_stream_t) -> pool_status {
    status(|| api::free(ptr as u64, Stream::new(stream)))
}

/// Copies a device's statistics, over all of its heaps, into the `out_size` bytes at `out`: pass `sizeof *out`.
///
/// Fields that this version does not know are zeroed. It creates no context, waits for no stream
/// and does not walk the blocks. Fails with `POOL_ERROR_NO_DEVICE`, or
/// `POOL_ERROR_INVALID_ARGUMENT` if `out` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_stats(
    device: c_int,
    out: *mut pool_stats_t,
    out_size: usize,
) -> pool_status {
    // SAFETY: the caller gives `out_size` writable bytes.
    status(|| unsafe { structs::write(out, out_size, || api::stats(device)) })
}

/// `pool_malloc` with options, and with the status as its result.
///
/// `options` is NULL, or `options_size` bytes: pass `sizeof *options`. All zeros means
/// `pool_malloc`. `*out` gets the block, or NULL on failure and for size 0. Fails with
/// `POOL_ERROR_INVALID_ARGUMENT` for a kind, flag or non-zero field that this version does not
/// know, an alignment that is no power of two, a heap that was released or never given, or a stream
/// of another device than the one named or the heap's.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_malloc_ex(
    out: *mut *mut c_void,
    size: usize,
    stream: pool_stream_t,
    options: *const pool_options_t,
    options_size: usize,
) -> pool_status {
    // SAFETY: the caller gives a writable pointer, and `options_size` readable bytes.
    status(|| unsafe {
        structs::write(out, size_of::<*mut c_void>(), || {
            // Matched in place: moving the options out of the result would stall their reads.
            match structs::read_options(options, options_size) {
                Ok(ref options) => {
                    Ok(api::allocate(size, Stream::new(stream), options)? as *mut c_void)
                }
                Err(error) => Err(error),
            }
        })
    })
}

/// Allocates on the current device, as `cudaMalloc` does: any stream may use the block at once.
///
/// Either free takes the block. Returns NULL on failure, and for size 0.
#[unsafe(no_mangle)]
pub extern "C" fn pool_malloc_sync(size: usize) -> *mut c_void {
    guard(|| api::allocate(size, Stream::LEGACY, &Options::SYNC))
        .map_or(null_mut(), |address| address as *mut c_void)
}

/// Frees a block from either malloc, as `cudaFree` does: it returns once all work submitted to
/// the block's device and to its enabled peers has finished.
///
/// It must not be called during a capture. NULL is accepted, and waits for nothing. Fails as
/// `pool_free` does.
#[unsafe(no_mangle)]
pub extern "C" fn pool_free_sync(ptr: *mut c_void) -> pool_status {
    status(|| api::free_sync(ptr as u64))
}

/// Names one more stream whose work, up to the free, must finish before the block is reused.
///
/// That stream must outlive the block, and the free counts as a call on it. A default stream is
/// read as in `pool_free`, and makes the free a call on the legacy stream. NULL
/// is accepted as `ptr`. Fails with `POOL_ERROR_INVALID_POINTER` unless `ptr` starts a live block.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_record_stream(
    ptr: *mut c_void,
    stream: pool_stream_t,
) -> pool_status {
    status(|| api::record_stream(ptr as u64, Stream::new(stream)))
}

/// Promises that, until unregistered, `stream` lives (so its device is not reset) and is not
/// captured. In return, warm calls on it need no driver call. Registrations are counted.
///
/// The legacy default stream is the current device's. Registering it gives up its implicit
/// ordering between other streams, and lets any pool call record an event on it, so none may
/// race the start of a blocking stream's capture. Fails with `POOL_ERROR_INVALID_ARGUMENT` for
/// the per-thread stream and for a capturing one.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_register_stream(stream: pool_stream_t) -> pool_status {
    status(|| api::register_stream(Stream::new(stream)))
}

/// Takes back one `pool_register_stream`. The last one fences what was freed on the stream,
/// without waiting; the stream may then be captured or destroyed.
///
/// Fails with `POOL_ERROR_INVALID_ARGUMENT` if the stream is not registered. After any other
/// failure it is still registered.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_unregister_stream(stream: pool_stream_t) -> pool_status {
    status(|| api::unregister_stream(Stream::new(stream)))
}

/// Gives idle memory back to the driver, until at most `keep_bytes` are held or none is idle.
///
/// `device` -1 means each device. It may wait for work pending on freed blocks, and make a device
/// fence for them. A page that a live block or a graph touches stays. Fails with
/// `POOL_ERROR_NO_DEVICE` or `POOL_ERROR_DRIVER`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_trim(device: c_int, keep_bytes: usize) -> pool_status {
    status(|| api::trim(device, keep_bytes as u64))
}

/// Sets the most bytes that the pool may hold on a device; `SIZE_MAX` means no limit.
///
/// It replaces `VMMPOOL_LIMIT`. A limit below `held_bytes` trims what it can, as `pool_trim`
/// does, and harms no live block. Later frees give back pages down to it; managed, fixed and
/// stream-bound memory needs another trim. Fails as `pool_trim` does; the limit is then set all the
/// same.
#[unsafe(no_mangle)]
pub extern "C" fn pool_set_limit(device: c_int, bytes: usize) -> pool_status {
    status(|| api::set_limit(device, bytes as u64))
}

/// Finds the device's heap of this name, or makes it. `*out` gets its handle, or 0 on failure.
///
/// A heap keeps its blocks on pages of its own, and has its own statistics and limit. Pass it in
/// `pool_options_t`; every free takes a block of any heap. Its wholly idle pages pass to another heap
/// before the device grows, and always before a request fails. It holds no memory until it is used,
/// and outlasts a device reset. `pool_stats`, `pool_trim` and `pool_set_limit` cover all heaps.
///
/// A name is 1 to 63 bytes of UTF-8 with no control character; any other fails with
/// `POOL_ERROR_INVALID_ARGUMENT`. "default" is the heap that `pool_malloc` uses. It creates no
/// context. Fails also with `POOL_ERROR_NO_DEVICE`.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_heap_get(
    device: c_int,
    name: *const c_char,
    out: *mut pool_heap_t,
) -> pool_status {
    // SAFETY: the caller gives a C string, and a writable handle.
    status(|| unsafe {
        structs::write(out, size_of::<pool_heap_t>(), || {
            api::heap_get(device, structs::read_heap_name(name)?)
        })
    })
}

/// Makes a heap whose graphs share its memory. `*out` gets its handle, or 0 on failure. No name finds it.
///
/// The caller promises that graphs captured in it never run at the same time, and that one's scratch
/// may lie where another's outputs do, or where a block does that was allocated from it later. A launch
/// must also come after all earlier work on the blocks that were freed in its captures.
///
/// A block that is allocated in a capture, or is live when a capture allocates, is *captured*. Its
/// address stays mapped until the heap is released and those graphs are gone. Freed in a capture, it
/// serves that stream at once and anyone after the capture. The rest of the heap is like any other.
/// `POOL_FLAG_STREAM_BOUND` is refused. Fails with `POOL_ERROR_NO_DEVICE`, or with
/// `POOL_ERROR_INVALID_ARGUMENT` if `out` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_graph_heap_create(
    device: c_int,
    out: *mut pool_heap_t,
) -> pool_status {
    // SAFETY: the caller gives a writable handle.
    status(|| unsafe {
        structs::write(out, size_of::<pool_heap_t>(), || api::graph_heap_create(device))
    })
}

/// `pool_stats` for one heap. Fails with `POOL_ERROR_INVALID_ARGUMENT` if the heap was released or
/// never given, or if `out` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_heap_stats(
    heap: pool_heap_t,
    out: *mut pool_stats_t,
    out_size: usize,
) -> pool_status {
    // SAFETY: the caller gives `out_size` writable bytes.
    status(|| unsafe { structs::write(out, out_size, || api::heap_stats(heap)) })
}

/// Sets the most bytes that a heap may hold; `SIZE_MAX` means no limit. The device's limit holds too.
///
/// A request that would pass it is out of memory. Memory is held in multiples of 2 MiB. A limit below
/// the heap's `held_bytes` acts on this heap as `pool_set_limit` does on a device. Fails as that does,
/// or with `POOL_ERROR_INVALID_ARGUMENT` if the heap was released or never given.
#[unsafe(no_mangle)]
pub extern "C" fn pool_heap_set_limit(heap: pool_heap_t, bytes: usize) -> pool_status {
    status(|| api::heap_set_limit(heap, bytes as u64))
}

/// Ends a heap's handle and name at once. Its live blocks stay valid, and are freed as before.
///
/// This call and those frees give the driver the pages whose work has finished, and wait for no
/// stream. The rest, and all managed, fixed and stream-bound memory, goes when another heap needs
/// memory, or in a trim. Fails with `POOL_ERROR_INVALID_ARGUMENT` for the default heap, and for one
/// that was released or never given.
#[unsafe(no_mangle)]
pub extern "C" fn pool_heap_release(heap: pool_heap_t) -> pool_status {
    status(|| api::heap_release(heap))
}

/// Lets `peer` use all of `device`'s blocks, present and future, until `device` is reset.
///
/// `cudaDeviceEnablePeerAccess` does not cover the pool's pages. Calling this twice is harmless,
/// and is needed after `peer` is reset.
/// Fails with `POOL_ERROR_NOT_SUPPORTED` where `peer` cannot reach `device`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_enable_peer(device: c_int, peer: c_int) -> pool_status {
    status(|| api::enable_peer(device, peer))
}

/// Describes the live block that contains `ptr`, into the `out_size` bytes at `out`.
///
/// `out` may be NULL, to ask only whether the address is the pool's. A block's start is found in
/// constant time; an address inside one takes a walk over its neighbours. It never starts CUDA.
/// For NULL it succeeds with all zeros. Fails with `POOL_ERROR_INVALID_POINTER` if no live block
/// contains `ptr`; `out->address` is then `ptr` if the pool has idle memory there, else 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_query(
    ptr: *const c_void,
    out: *mut pool_block_info_t,
    out_size: usize,
) -> pool_status {
    status(|| {
        let info = api::query(ptr as u64);
        if !out.is_null() {
            // SAFETY: the caller gives `out_size` writable bytes.
            unsafe { structs::write(out, out_size, || info.clone()) }?;
        }
        match info?.id {
            0 if !ptr.is_null() => Err(Error::invalid_pointer(ptr as u64)),
            _ => Ok(()),
        }
    })
}

/// Writes a device's address map, its statistics and the settings in force, as JSON with a NUL.
///
/// `device` -1 means each device that has been asked for memory. `*length` gets the size needed,
/// the NUL included. If that is more than `capacity`, or `buffer` is NULL, the call still succeeds,
/// and gives the empty string where there is room for one: call again with a larger buffer and some
/// to spare, since the map changes. It walks the blocks, but creates no context and waits for no
/// stream. docs/formats.md has the format. Fails with `POOL_ERROR_NO_DEVICE`, or
/// `POOL_ERROR_INVALID_ARGUMENT` if `length` is NULL.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_snapshot(
    device: c_int,
    buffer: *mut c_char,
    capacity: usize,
    length: *mut usize,
) -> pool_status {
    // SAFETY: the caller gives a writable length, and NULL or `capacity` writable bytes.
    status(|| unsafe {
        structs::write(length, size_of::<usize>(), || {
            Ok(structs::write_text(buffer, capacity, &api::snapshot(device)?))
        })
    })
}

/// Sets each `peak_*` statistic of a device and of its heaps to its present value. Fails with
/// `POOL_ERROR_NO_DEVICE`.
#[unsafe(no_mangle)]
pub extern "C" fn pool_reset_peaks(device: c_int) -> pool_status {
    status(|| api::reset_peaks(device))
}

/// Sets the process's one out-of-memory callback, replacing any other; NULL removes it.
///
/// `user` is passed to it. Both must stay valid while a call that began before their replacement
/// may still be running. It does not start CUDA, and fails only in a forked child.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_set_oom_callback(
    callback: pool_oom_callback_t,
    user: *mut c_void,
) -> pool_status {
    status(|| api::set_oom_callback(callback, user))
}

/// The status of this thread's last failure, or `POOL_SUCCESS` if it has had none. Calls that
/// succeed do not clear it.
#[unsafe(no_mangle)]
pub extern "C" fn pool_last_status() -> pool_status {
    boundary::last_status()
}

/// The message of this thread's last failure: never NULL, and empty if it has had none.
///
/// The library owns the text, which stays until the thread's next failure or its end.
#[unsafe(no_mangle)]
pub extern "C" fn pool_last_error() -> *const c_char {
    boundary::last_message()
}

/// The library's version, such as "0.1.0". The text is static.
#[unsafe(no_mangle)]
pub extern "C" fn pool_version() -> *const c_char {
    concat!(env!("CARGO_PKG_VERSION"), "\0").as_ptr().cast()
}
