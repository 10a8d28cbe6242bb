//! The contract's calls in Rust: each finds the right pool and stream, and hands over.

mod allocate;
mod free;
mod janitor;

pub use allocate::{allocate, set_oom_callback};
pub use free::{free, free_bound, free_sync, record_every_default_stream, record_stream};

use crate::driver::Stream;
use crate::error::Result;
use crate::ffi::types::{pool_block_info_t, pool_stats_t};
use crate::pool::{Budget, Pool};
pub use crate::pool::{Kind, Options};
pub use crate::snapshot::take as snapshot;
use crate::{order, process};

pub fn stats(device: i32) -> Result<pool_stats_t> {
    process::get()?.pool(device)?.stats()
}

pub fn reset_peaks(device: i32) -> Result<()> {
    process::get()?.pool(device).map(Pool::reset_peaks)
}

/// An id of 0 means that no live block is there.
pub fn query(address: u64) -> Result<pool_block_info_t> {
    if address == 0 {
        return Ok(pool_block_info_t::default());
    }
    let pools = process::started()?.map_or(&[][..], |process| &process.pools);
    let mut idle = pool_block_info_t::default();
    for info in pools.iter().filter_map(|pool| pool.query(address)) {
        if info.id != 0 {
            return Ok(info);
        }
        // A pool still lists addresses while it gives them back, and another may have them by now.
        idle = info;
    }
    Ok(idle)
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
    let trim = |pool: &Pool| {
        process::recorder().inspect(|recorder| recorder.trimmed(pool, keep));
        pool.trim(keep)
    };
    match device {
        // One device's failure must not spare the others.
        -1 => process.pools.iter().map(trim).reduce(Result::and).unwrap_or(Ok(())),
        _ => trim(process.pool(device)?),
    }
}

fn record_limit(pool: &Pool) -> impl FnOnce(u64) {
    |limit| _ = process::recorder().inspect(|recorder| recorder.limited(pool, limit))
}

pub fn set_limit(device: i32, bytes: u64) -> Result<()> {
    let pool = process::get()?.pool(device)?;
    pool.set_limit(bytes, record_limit(pool))
}

pub fn set_budget(device: i32, edit: impl Fn(&mut Budget)) -> Result<()> {
    let pool = process::get()?.pool(device)?;
    pool.set_budget(edit, record_limit(pool))
}

pub fn enable_peer(device: i32, peer: i32) -> Result<()> {
    let process = process::get()?;
    process.pool(peer)?;
    process.pool(device)?.enable_peer(peer)
}
