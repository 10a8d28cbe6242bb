//! The types and constants of the C header. Their doc comments are the API reference.
//!
//! It imports nothing of the crate, so every layer may use it. Invariant: a number never changes, and
//! a struct grows only at its end.
#![allow(non_camel_case_types)]

use std::ffi::{c_int, c_void};

/// CUDA's opaque stream.
pub enum CUstream_st {}

/// A stream: the same type as `cudaStream_t` and `CUstream`.
///
/// NULL is the legacy default stream or, in code compiled for per-thread default streams, the
/// calling thread's. A default stream belongs to the current context's device, or to device 0
/// where the thread has none. Only primary contexts are served.
pub type pool_stream_t = *mut CUstream_st;

/// `POOL_SUCCESS` or a `POOL_ERROR_*`. The numbers are fixed; later versions may add more.
pub type pool_status = i32;

/// The call did what was asked.
pub const POOL_SUCCESS: pool_status = 0;
/// The request does not fit on the device, or under the limit.
pub const POOL_ERROR_OUT_OF_MEMORY: pool_status = 1;
/// The pointer is not a live block: it is foreign, interior or already freed.
pub const POOL_ERROR_INVALID_POINTER: pool_status = 2;
/// An argument is out of range, or not known to this version.
pub const POOL_ERROR_INVALID_ARGUMENT: pool_status = 3;
/// There is no CUDA device, or none with that number.
pub const POOL_ERROR_NO_DEVICE: pool_status = 4;
/// A driver call failed. The message names the call and its error.
pub const POOL_ERROR_DRIVER: pool_status = 5;
/// `libcuda.so.1` cannot be loaded, or is older than CUDA 12.0.
pub const POOL_ERROR_NO_DRIVER: pool_status = 6;
/// A `VMMPOOL_*` environment variable has a bad value.
pub const POOL_ERROR_INVALID_SETTING: pool_status = 7;
/// The stream, or the current context, does not belong to a primary context.
pub const POOL_ERROR_INVALID_CONTEXT: pool_status = 8;
/// The device cannot do this, such as reach that peer.
pub const POOL_ERROR_NOT_SUPPORTED: pool_status = 9;
/// The process was forked after the pool's first use, and CUDA does not work in the child.
pub const POOL_ERROR_FORKED: pool_status = 10;
/// A bug in the library. The pool that it struck refuses further use.
pub const POOL_ERROR_INTERNAL: pool_status = 11;
/// The other process is gone, does not answer or is another user's, or its handle is stale. The
/// message says which.
pub const POOL_ERROR_SHARING: pool_status = 12;
/// It cannot be done now, but can later: a capture is open, or the block is asleep.
pub const POOL_ERROR_NOT_NOW: pool_status = 13;

/// A kind of memory: one of `POOL_KIND_*`.
pub type pool_kind_t = u32;

/// Device memory on pages that the pool can map side by side while they are idle.
pub const POOL_KIND_DEVICE: pool_kind_t = 0;
/// Managed memory, which the host can read and write too.
pub const POOL_KIND_MANAGED: pool_kind_t = 1;
/// Ordinary `cuMemAlloc` memory, one driver allocation a block: for IPC, NCCL and RDMA.
pub const POOL_KIND_FIXED: pool_kind_t = 2;
/// For NCCL, UCX and NIXL to register: one physical handle a block, at the recommended granularity, and
/// never mapped elsewhere. It is RDMA-capable and exportable as far as the driver allows. Where pages
/// cannot be mapped at all, it is `cuMemAlloc` memory.
pub const POOL_KIND_NETWORK: pool_kind_t = 3;

/// Allocate as `pool_malloc_sync` does. The stream then only chooses the device.
pub const POOL_FLAG_SYNC: u32 = 1;
/// `pool_options_t.device` is set. Device 0 needs it; any other number implies it.
pub const POOL_FLAG_DEVICE: u32 = 2;
/// Gives the block the rule of PyTorch's, CuPy's and cumo's own pools, under which a program may
/// free a block that other streams still use. It cannot be combined with `POOL_FLAG_SYNC`.
///
/// `pool_free` then ignores its stream: the block returns to the one that allocated it, which need
/// not exist any more, and whose next stream-bound blocks may have it at once. Nothing else gets
/// it, and it is not unmapped, before the work queued on all of the device's streams at the free
/// has finished. That takes a device fence. As in those pools, a graph keeps no block that was
/// allocated outside captures, even if it is freed in one.
pub const POOL_FLAG_STREAM_BOUND: u32 = 4;

/// A sleep saves nothing: after the wake, the blocks' contents are undefined.
pub const POOL_SLEEP_DISCARD: u32 = 1;
/// The wake keeps the pinned host memory for the heap's next sleep, as pinning is slow. It goes after a
/// sleep without this flag, or with the heap.
pub const POOL_SLEEP_KEEP_BUFFER: u32 = 2;

/// A heap: one set of blocks on a device, with statistics and a limit of its own. A handle is never
/// 0, and is never given out twice.
pub type pool_heap_t = u64;

/// Options of `pool_malloc_ex`. Zero it, then set what you need. It only ever grows at its end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pool_options_t {
    /// A power of two, or 0. Blocks are always aligned to at least 512.
    pub alignment: u64,
    /// Any number of yours, shown by `pool_query` and in snapshots.
    pub tag: u64,
    /// One of `POOL_KIND_*`.
    pub kind: pool_kind_t,
    /// `POOL_FLAG_*` bits.
    pub flags: u32,
    /// With `POOL_FLAG_DEVICE`, the device: a default stream then means that device's, and any
    /// other stream must belong to it.
    pub device: i32,
    /// Must be 0.
    pub reserved: u32,
    /// The heap, or 0 for the default one. A heap implies its device, as `device` does.
    pub heap: pool_heap_t,
}

/// The statistics of a device or of one heap, over all kinds. It only ever grows at its end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct pool_stats_t {
    /// Bytes of live blocks, as asked for.
    pub requested_bytes: u64,
    /// Bytes of live blocks, rounded up.
    pub used_bytes: u64,
    /// Physical bytes taken from the driver.
    pub held_bytes: u64,
    /// The most `requested_bytes` since `pool_reset_peaks`.
    pub peak_requested_bytes: u64,
    /// The most `used_bytes` since `pool_reset_peaks`.
    pub peak_used_bytes: u64,
    /// The most `held_bytes` since `pool_reset_peaks`.
    pub peak_held_bytes: u64,
    /// Blocks allocated and not yet freed.
    pub live_allocations: u64,
    /// Blocks ever allocated: `hits` plus `misses`.
    pub total_allocations: u64,
    /// Blocks ever freed.
    pub total_frees: u64,
    /// Requested bytes ever allocated.
    pub total_allocated_bytes: u64,
    /// Requested bytes ever freed.
    pub total_freed_bytes: u64,
    /// Allocations served by a free block that was at hand.
    pub hits: u64,
    /// Allocations that had to reclaim, map or create memory first.
    pub misses: u64,
    /// Allocations that failed for want of memory, or in the driver.
    pub failures: u64,
    /// The largest size ever asked for, served or not.
    pub largest_request_bytes: u64,
    /// Held bytes in free blocks. Some may still have work pending on the stream that freed them.
    pub free_bytes: u64,
    /// The number of free blocks.
    pub free_blocks: u64,
    /// The largest free block. `1 - largest_free_bytes / free_bytes` measures fragmentation.
    /// It may read up to 1/16 low when more than 64 free blocks are about that large.
    pub largest_free_bytes: u64,
    /// Freed bytes that wait for a recorded stream, a graph, an importer or their release, and so are not in `free_bytes`.
    pub pending_bytes: u64,
    /// Physical handles and slabs held.
    pub pages: u64,
    /// The most `pages` since `pool_reset_peaks`.
    pub peak_pages: u64,
    /// Pages ever mapped at another address: in a view, or in the heap that has taken them.
    pub moves: u64,
    /// Bytes of old addresses that stay mapped until the work on them has finished.
    pub retiring_bytes: u64,
    /// Bytes of reserved addresses. They cost no memory.
    pub reserved_bytes: u64,
    /// Times that the pool made one stream wait for another.
    pub stream_waits: u64,
    /// Times that the pool blocked the host on the device, `pool_free_sync` included.
    pub host_stalls: u64,
    /// Calls of `cuMemSetAccess` and `cuMemUnmap`, which a driver may also stall in.
    pub mapping_calls: u64,
    /// The limit in force, or a heap's own; or `UINT64_MAX`.
    pub limit_bytes: u64,
    /// The part of `used_bytes` that is asleep, and so is not in `held_bytes`.
    pub sleeping_bytes: u64,
}

/// A live block, from `pool_query`. It only ever grows at its end.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct pool_block_info_t {
    /// Never 0, and never given to another block of this process.
    pub id: u64,
    /// Where the block starts.
    pub address: u64,
    /// Its size, as asked for.
    pub requested_bytes: u64,
    /// Its size, rounded up.
    pub used_bytes: u64,
    /// The handle of the stream it was allocated on, as a number: 0 for the legacy default
    /// stream. That stream may be gone.
    pub stream: u64,
    /// Nanoseconds since it was allocated, to within a few milliseconds.
    pub age_ns: u64,
    /// `pool_options_t.tag`.
    pub tag: u64,
    /// Its device.
    pub device: i32,
    /// One of `POOL_KIND_*`.
    pub kind: pool_kind_t,
    /// Its heap, which may have been released since.
    pub heap: pool_heap_t,
}

/// Names a block to another process, from `pool_export`. It is plain bytes, to be sent in any way.
#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct pool_ipc_handle_t {
    /// Opaque. Any process of the same user that learns them can read and write the block.
    pub bytes: [u8; 128],
}

/// Called when an allocation of `size` bytes on `device` is about to fail for want of memory.
///
/// Free what you can and return non-zero to have it tried again; return 0 to let it fail. It is
/// called again for as long as it returns non-zero and blocks get freed, at most 16 times. It runs
/// on the allocating thread with no lock held, and may call the pool: an allocation made inside
/// it does not call it again. It must return: no exception, no `longjmp`.
pub type pool_oom_callback_t =
    Option<unsafe extern "C" fn(device: c_int, size: usize, user: *mut c_void) -> c_int>;
