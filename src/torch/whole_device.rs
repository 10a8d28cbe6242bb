//! The calls that concern a whole device: statistics, segments and `empty_cache`.
//!
//! It owns nothing. A call that looks at the device first makes the frees that are due, so that none
//! shows late.

use super::accounts::Accounts;
use super::types::{Observer, PoolId, Refresh, SIZE_CLASSES, SegmentPart, Stat, Stats};
use super::{budget, free};
use crate::api;
use crate::error::Result;

/// Brings the accounts up to date with both allocators.
pub fn refresh(device: i32, refresh: Refresh, observer: Option<&Observer>) -> Result<Stats> {
    let accounts = Accounts::of(device, observer)?;
    free::free_held_back(observer);
    budget::read_native(accounts)?;
    Ok(accounts.stats(refresh))
}

/// The mapped bytes of each graph pool and `MemPool`, as of the last `refresh`.
pub fn reserved_by_pools(device: i32) -> Result<Vec<(PoolId, [Stat; SIZE_CLASSES])>> {
    Ok(Accounts::of(device, None)?.reserved_by_pools())
}

/// The parts of each mapped run, with whether it is for small blocks.
pub fn segments(device: i32, observer: Option<&Observer>) -> Result<Vec<(Vec<SegmentPart>, bool)>> {
    let accounts = Accounts::of(device, observer)?;
    free::free_held_back(observer);
    Ok(accounts.segments())
}

pub fn trim(device: i32, observer: Option<&Observer>) -> Result<()> {
    let accounts = Accounts::of(device, observer)?;
    free::free_held_back(observer);
    api::trim(device, 0)?;
    accounts.follow();
    Ok(())
}
