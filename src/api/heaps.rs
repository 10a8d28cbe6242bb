//! The calls on named heaps, and the heap that a thread has chosen for its host's allocations.
//!
//! It owns that choice. A handle is checked at every use, so a stale one is only ever an error.

use std::cell::Cell;

use crate::abi::{pool_heap_t, pool_stats_t};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::heap::{Heap, HeapId, Kind};
use crate::process;

/// PyTorch has at most this many devices.
const DEVICES: usize = 64;

// No destructor, so it works inside other thread-local destructors.
thread_local! {
    static THREAD_HEAPS: [Cell<Option<HeapId>>; DEVICES] = const { [const { Cell::new(None) }; DEVICES] };
    static THREAD_KINDS: [Cell<Kind>; DEVICES] = const { [const { Cell::new(Kind::Device) }; DEVICES] };
}

pub fn heap_get(device: i32, name: &str) -> Result<pool_heap_t> {
    process::get()?.device(device)?.heap_named(name).map(HeapId::number)
}

pub fn graph_heap_create(device: i32) -> Result<pool_heap_t> {
    process::get()?.device(device)?.new_graph_heap(None).map(HeapId::number)
}

/// It starts no CUDA: before that there is no heap.
pub(super) fn find(handle: pool_heap_t) -> Result<(&'static Device, &'static Heap, HeapId)> {
    let (Some(process), Some(id)) = (process::started()?, HeapId::from_number(handle)) else {
        return Err(Error::invalid_heap(handle));
    };
    let heap = process.heap(id)?;
    Ok((process.device_of(heap), heap, id))
}

pub fn heap_stats(handle: pool_heap_t) -> Result<pool_stats_t> {
    let (device, _, id) = find(handle)?;
    device.heap_stats(id)
}

pub fn heap_set_limit(handle: pool_heap_t, bytes: u64) -> Result<()> {
    let (device, heap, id) = find(handle)?;
    let record =
        || _ = process::recorder().inspect(|recorder| recorder.heap_limited(device, heap, bytes));
    device.set_heap_limit(id, bytes, record)
}

pub fn heap_release(handle: pool_heap_t) -> Result<()> {
    let (device, _, id) = find(handle)?;
    device
        .release_heap(id, || _ = process::recorder().inspect(|recorder| recorder.heap_released(id)))
}

/// The heap of this thread's innermost `with heap:` on a device. `None` is the default heap.
#[inline]
pub fn thread_heap(device: i32) -> Option<HeapId> {
    THREAD_HEAPS.with(|heaps| heaps.get(device as usize)?.get())
}

/// The kind of memory that this thread takes from that heap.
pub fn thread_kind(device: i32) -> Kind {
    THREAD_KINDS.with(|kinds| kinds.get(device as usize).map_or(Kind::Device, Cell::get))
}

/// A stale handle is an error, but is kept all the same: the end of a `with` restores the outer heap,
/// which may have been released meanwhile.
pub fn set_thread_heap(device: i32, handle: pool_heap_t, kind: Kind) -> Result<()> {
    let id = HeapId::from_number(handle);
    let kept = THREAD_HEAPS.with(|heaps| heaps.get(device as usize).map(|heap| heap.set(id)));
    let refusal = || format!("a thread can choose a heap on devices 0 to {} only", DEVICES - 1);
    kept.ok_or_else(|| Error::invalid_argument(refusal()))?;
    THREAD_KINDS.with(|kinds| kinds[device as usize].set(kind));
    id.map_or(Ok(()), |_| find(handle).map(drop))
}
