//! Asking the pool for a tensor's memory, on both of PyTorch's routes.
//!
//! It owns the thread's depth of `fixed()`, and calls only `api` and the driver. Every block is
//! stream-bound, which is PyTorch's rule.

use std::cell::Cell;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::graph_pools::GraphPool;
use crate::abi::{POOL_ERROR_NOT_SUPPORTED, pool_ipc_handle_t};
use crate::driver::{Capture, Context, CurrentContext, Stream};
use crate::error::Result;
use crate::heap::{HeapId, Kind, Options};
use crate::order::{RegisteredStream, StreamArg};
use crate::{api, process};

thread_local! {
    /// How many `vmmpool.torch.fixed()` blocks this thread is in.
    static FIXED_DEPTH: Cell<i32> = const { Cell::new(0) };
    static IS_BEGINNING_CAPTURE: Cell<bool> = const { Cell::new(false) };
}

/// A capture's beginning may make the random generator's state, which all graphs share. It must not
/// sleep with one heap.
pub fn set_beginning_capture(is_inside: bool) {
    IS_BEGINNING_CAPTURE.set(is_inside);
}

/// Returns the new depth.
pub fn change_fixed_depth(change: i32) -> i32 {
    FIXED_DEPTH.set(FIXED_DEPTH.get().saturating_add(change).max(0));
    FIXED_DEPTH.get()
}

#[inline(always)]
pub fn is_in_fixed() -> bool {
    FIXED_DEPTH.get() > 0
}

/// The heap of the thread's `with`. A capture's tensors are the graph's, and do not follow it.
#[inline(always)]
fn heap(device: i32, stream: Stream) -> Result<Option<HeapId>> {
    let Some(heap) = api::thread_heap(device) else { return Ok(None) };
    Ok((!IS_BEGINNING_CAPTURE.get() && !is_capturing(stream)?).then_some(heap))
}

#[inline(always)]
fn is_capturing(stream: Stream) -> Result<bool> {
    Ok(stream != Stream::LEGACY && stream.capture()? != Capture::None)
}

#[inline(always)]
fn options(device: i32, stream: Stream, is_tensor: bool) -> Result<Options> {
    let heap = heap(device, stream)?;
    Ok(Options {
        kind: heap.map_or(Kind::Device, |_| api::thread_kind(device)),
        bound: true,
        reuses_in_capture: true,
        device: Some(device),
        heap,
        is_tensor,
        ..Options::DEFAULT
    })
}

/// A free block of a registered stream, so no page changes. `None` if it takes more than that.
#[inline(always)]
pub fn allocate_warm(size: usize, device: i32, stream: Stream) -> Result<Option<u64>> {
    let arg = StreamArg { bound: true, ..StreamArg::new(stream)? };
    if stream.is_default() && arg.current == CurrentContext::NONE {
        // The thread is owed a context.
        return Ok(None);
    }
    let Some(RegisteredStream { known }) = RegisteredStream::find(arg) else { return Ok(None) };
    let options = options(device, stream, true)?;
    Ok(api::allocate_warm(process::get()?, size as u64, stream, known, &options))
}

pub fn allocate(size: usize, device: i32, stream: Stream) -> Result<u64> {
    prepare(device)?;
    api::allocate(size, stream, &options(device, stream, true)?)
}

pub fn allocate_in(pool: GraphPool, size: usize, device: i32, stream: Stream) -> Result<u64> {
    prepare(device)?;
    api::allocate(
        size,
        stream,
        &Options { captures: is_capturing(stream)?, ..pool.options(device) },
    )
}

/// This route keeps no accounts, and has no native allocator to serve `fixed()`.
pub fn allocate_pluggable(size: usize, device: i32, stream: Stream) -> Result<u64> {
    if size == 0 {
        return Ok(0);
    }
    prepare(device)?;
    let options = options(device, stream, false)?;
    let kind = if is_in_fixed() { Kind::Fixed } else { options.kind };
    api::allocate(size, stream, &Options { kind, ..options })
}

/// A tensor that was received puts its device in use, as one that was made there does.
pub fn import(handle: &pool_ipc_handle_t, device: i32) -> Result<u64> {
    prepare(device)?;
    api::import(handle, device).map(|(address, _)| address)
}

/// The pluggable hook is told no device, so a default stream may be any device's.
pub fn record_stream_pluggable(address: u64, stream: Stream) -> Result<()> {
    match stream.is_default() {
        true => api::record_default_streams(address, 0..Context::devices()),
        false => api::record_stream(address, stream),
    }
}

/// Like `cudaMalloc`, this gives a context to a thread that has none: programs make a tensor to
/// start CUDA, and then call the driver.
fn prepare(device: i32) -> Result<()> {
    process::get()?.device(device)?;
    open_to_peers(device)?;
    if CurrentContext::get()? == CurrentContext::NONE {
        std::mem::forget(Context::primary(device)?.enter()?);
    }
    Ok(())
}

/// Enabling peer access in CUDA does not open the pool's pages, and PyTorch tells an allocator of it
/// only in some cases. So at a device's first allocation, it and the devices already in use are
/// opened to each other, where they can be.
fn open_to_peers(device: i32) -> Result<()> {
    // A bit for each device. PyTorch has at most 64.
    static IN_USE: AtomicU64 = AtomicU64::new(0);
    static OPENED: AtomicU64 = AtomicU64::new(0);
    let bit = 1u64.checked_shl(device as u32).unwrap_or(0);
    if OPENED.load(Acquire) & bit == bit {
        return Ok(());
    }
    let others = IN_USE.fetch_or(bit, AcqRel) & !bit;
    for other in (0..64).filter(|other| others >> other & 1 == 1) {
        for (owner, peer) in [(device, other), (other, device)] {
            match api::enable_peer(owner, peer) {
                Err(error) if error.status() != POOL_ERROR_NOT_SUPPORTED => return Err(error),
                _ => {}
            }
        }
    }
    OPENED.fetch_or(bit, AcqRel);
    Ok(())
}
