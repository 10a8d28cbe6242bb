//! The contract's calls in Rust. Each finds its device, heap and stream, and hands over.
//!
//! It holds no lock of the devices', and writes the trace. Invariant: a call that names no memory
//! starts no context.

mod allocate;
mod free;
mod heaps;
mod oom_callback;
pub mod replacement;
mod sleep;
mod trim_thread;

pub use allocate::{allocate, allocate_at, allocate_warm};
pub use free::{
    find_block, free, free_bound, free_marked, free_sync, free_tensor, free_warm,
    record_default_streams, record_stream,
};
pub use heaps::{
    graph_heap_create, heap_get, heap_release, heap_set_limit, heap_stats, set_thread_heap,
    thread_heap, thread_kind,
};
pub use oom_callback::set_oom_callback;

pub use sleep::{
    bytes_unable_to_sleep, heap_sleep, heap_sleep_except, heap_wake, read_saved, sleep, wake,
};

pub use crate::sharing::{Wait, close_import, export, has_exported, import};

use crate::abi::{pool_block_info_t, pool_stats_t};
use crate::device::{Budget, Device, heap_of};
use crate::driver::Stream;
use crate::error::Result;
use crate::{order, process, sharing};

pub fn stats(device: i32) -> Result<pool_stats_t> {
    process::get()?.device(device)?.stats()
}

pub fn reset_peaks(device: i32) -> Result<()> {
    process::get()?.device(device).map(Device::reset_peaks)
}

/// An id of 0 means that no live block is there.
pub fn query(address: u64) -> Result<pool_block_info_t> {
    if address == 0 {
        return Ok(pool_block_info_t::default());
    }
    let found = process::started()?.and_then(|process| {
        let heap = heap_of(address)?;
        process.device_of(heap).query(heap, address)
    });
    Ok(found.unwrap_or_default())
}

/// Device -1 is each one that has been asked for memory.
pub fn snapshot(device: i32) -> Result<String> {
    let process = process::get()?;
    let devices = match device {
        -1 => crate::snapshot::devices_in_use(&process.devices),
        _ => vec![process.device(device)?],
    };
    crate::snapshot::of_devices(process.settings, &devices)
}

pub fn register_stream(stream: Stream) -> Result<()> {
    process::get()?;
    order::register(stream)
}

pub fn unregister_stream(stream: Stream) -> Result<()> {
    process::get()?;
    order::unregister(stream)
}

pub fn trim(device: i32, keep: u64) -> Result<()> {
    let process = process::get()?;
    // Another process's memory is no reason to keep this one's.
    let _ = sharing::finish_closes();
    let trim = |device: &Device| {
        process::recorder().inspect(|recorder| recorder.trimmed(device, keep));
        device.trim(keep)
    };
    match device {
        // One device's failure must not spare the others.
        -1 => process.devices.iter().map(trim).reduce(Result::and).unwrap_or(Ok(())),
        _ => trim(process.device(device)?),
    }
}

fn record_limit(device: &Device) -> impl FnOnce(u64) {
    |limit| _ = process::recorder().inspect(|recorder| recorder.limited(device, limit))
}

pub fn set_limit(device: i32, bytes: u64) -> Result<()> {
    let device = process::get()?.device(device)?;
    device.set_limit(bytes, record_limit(device))
}

pub fn set_budget(device: i32, edit: impl Fn(&mut Budget)) -> Result<()> {
    let device = process::get()?.device(device)?;
    device.set_budget(edit, record_limit(device))
}

pub fn enable_peer(device: i32, peer: i32) -> Result<()> {
    let process = process::get()?;
    process.device(peer)?;
    process.device(device)?.enable_peer(peer)?;
    if peer == device { Ok(()) } else { sharing::open_imports_to(device, peer) }
}
