//! The plain types that the adapter shares with this layer. It uses nothing but `abi`.
//!
//! `python/vmmpool/_adapter/library.h` mirrors them. When one changes, each export that carries it
//! gets a new name.

use std::ffi::{c_char, c_int, c_void};

use crate::abi::pool_stream_t;

/// The variants of `counts::Measure`.
pub const MEASURES: usize = 7;
/// All blocks, the small ones and the large ones.
pub const SIZE_CLASSES: usize = 3;

/// PyTorch's id of a graph pool or a `MemPool`.
pub type PoolId = [u64; 2];

/// What has happened to such a pool.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "only the adapter makes these")]
pub enum PoolEvent {
    /// It has one more user, and may be new.
    Used,
    /// The same for a `MemPool` that has the user's allocator.
    UsedWithAllocator,
    NoSplit,
    Lends,
    StopsLending,
    CaptureBegins,
    CaptureEnded,
    /// Its last user has gone.
    Released,
}

/// What the adapter knows of an allocation's stream.
#[repr(u32)]
#[derive(Clone, Copy, PartialEq, Eq)]
#[allow(dead_code, reason = "only the adapter makes these")]
pub enum Route {
    /// One of PyTorch's own, which it never destroys.
    OwnStream,
    /// An `ExternalStream`, or a bare handle.
    OtherStream,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Action {
    Alloc,
    FreeRequested,
    FreeCompleted,
    Map,
    Unmap,
}

#[repr(u32)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    /// Free, or another library's block.
    Idle,
    Allocated,
    /// Dropped by the program, but not yet fit for reuse.
    FreeRequested,
}

/// What to reset once the counts are up to date.
#[repr(u32)]
#[derive(Clone, Copy)]
#[allow(dead_code, reason = "only the adapter makes these")]
pub enum Refresh {
    Only,
    ResetPeaks,
    ResetAccumulated,
}

/// A tensor's block or, with an id of 0, a range of addresses.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub id: u64,
    pub address: u64,
    pub requested: u64,
    pub used: u64,
    /// The handle that it was allocated on, as PyTorch gave it.
    pub stream: usize,
    pub device: c_int,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SegmentPart {
    pub block: Block,
    pub state: State,
}

/// `current` and `peak` are those of both allocators' sum. The other two are the pool's alone.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Stat {
    pub current: i64,
    pub peak: i64,
    pub allocated: i64,
    pub freed: i64,
}

#[repr(C)]
#[derive(Clone, Copy, Debug, Default)]
pub struct Stats {
    pub measures: [[Stat; SIZE_CLASSES]; MEASURES],
    /// Ranges that the pool has mapped and unmapped.
    pub maps: i64,
    pub unmaps: i64,
    /// Times that one allocator was short and the other was asked to give way.
    pub retries: i64,
    /// Out-of-memory errors that reached the program.
    pub ooms: i64,
}

/// The native allocator's current value of each measure.
pub type Usage = [[i64; SIZE_CLASSES]; MEASURES];

/// Gets the parts that fill one mapped run exactly, in address order. There is at least one.
pub type SegmentVisitor =
    extern "C" fn(user: *mut c_void, is_small: bool, parts: *const SegmentPart, count: usize);

/// Gets the bytes that one graph pool or `MemPool` has mapped.
pub type PoolVisitor =
    extern "C" fn(user: *mut c_void, id: &PoolId, reserved: &[Stat; SIZE_CLASSES]);

pub type BlockVisitor = extern "C" fn(user: *mut c_void, block: &Block);

/// Hears of the events of one call.
#[repr(C)]
pub struct Observer {
    /// For the history. It runs with the device's accounts locked, which puts all threads' events
    /// in one order, so it must not wait for Python, or call the library but for `pool_at`.
    pub record: extern "C" fn(user: *mut c_void, action: Action, block: &Block),
    /// For the profiler and the sanitizer, with the device's totals in bytes. It runs with no lock
    /// held, and for a free before the address can be reused.
    pub announce: extern "C" fn(block: &Block, is_free: bool, allocated: i64, reserved: i64),
    pub user: *mut c_void,
}

/// What the adapter does for the library. Unless said otherwise, false means that PyTorch threw:
/// the call must then fail, so that the adapter throws that again.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Host {
    /// Gives 0 if it is out of memory. `is_fixed` asks for `cudaMalloc` memory.
    pub native_allocate:
        extern "C" fn(size: usize, stream: pool_stream_t, is_fixed: bool, out: &mut usize) -> bool,
    /// Empties the cache of every device.
    pub native_empty_cache: extern "C" fn() -> bool,
    pub native_usage: extern "C" fn(device: c_int, out: &mut Usage) -> bool,
    pub native_set_fraction: extern "C" fn(device: c_int, fraction: f64) -> bool,
    /// Frees the tensors that were sent to a process which has since dropped them, and the pools
    /// of failed captures.
    pub free_leftovers: extern "C" fn(any_freed: &mut bool) -> bool,
    /// Whether a capture of PyTorch's may be open on the device or, for -1, on any.
    pub may_be_capturing: extern "C" fn(device: c_int) -> bool,
    /// Whether one of PyTorch's own streams captures, whoever began that.
    pub own_stream_captures: extern "C" fn(device: c_int) -> bool,
    pub warn_not_freed: extern "C" fn(reason: *const c_char),
}
