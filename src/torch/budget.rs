//! PyTorch's memory fraction: one budget for the pool and the native allocator together.
//!
//! It sets the device's budget, the native allocator's fraction and native's part of the accounts.
//! Before either allocator grows, its bound is the budget less what the other holds.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::accounts::Accounts;
use super::counts::{ALL, Measure};
use super::host;
use super::per_device::PerDevice;
use super::types::Usage;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::sync::Lock;
use crate::{api, process};

/// The bits of `garbage_collection_threshold`, which is the whole process's.
static THRESHOLD: AtomicU64 = AtomicU64::new(0);

/// Rises whenever the native allocator's usage or the threshold may have changed.
static CHANGES: AtomicU64 = AtomicU64::new(0);

#[derive(Default)]
struct Native {
    /// `CHANGES` when its usage was last read.
    changes_seen: AtomicU64,
    /// The fraction that it was last given.
    fraction: Lock<Option<f64>>,
}

static NATIVE: PerDevice<Native> = PerDevice::new();

pub fn native_changed() {
    CHANGES.fetch_add(1, AcqRel);
}

/// It starts no CUDA, and holds from a device's next change of fraction or next `read_native`.
pub fn set_threshold(threshold: f64) {
    THRESHOLD.store(threshold.to_bits(), Release);
    native_changed();
}

fn threshold() -> f64 {
    f64::from_bits(THRESHOLD.load(Acquire))
}

pub fn set_fraction(fraction: f64, device: i32) -> Result<()> {
    if !(0.0..=1.0).contains(&fraction) {
        return Err(Error::invalid_argument(format!("{fraction} is no fraction from 0 to 1")));
    }
    let total = process::get()?.device(device)?.total_bytes()?;
    let bytes = (fraction < 1.0).then_some((fraction * total as f64) as u64);
    api::set_budget(device, |budget| (budget.bytes, budget.threshold) = (bytes, threshold()))
}

/// Whether `read_native` would learn nothing.
#[inline(always)]
pub fn is_up_to_date(device: &Device) -> bool {
    NATIVE.of(device).changes_seen.load(Acquire) == CHANGES.load(Acquire)
}

pub fn reserved_bytes(usage: &Usage) -> u64 {
    usage[Measure::ReservedBytes as usize][ALL] as u64
}

/// Takes what the native allocator holds out of the pool's limit, and into the accounts.
pub fn read_native(accounts: Accounts) -> Result<()> {
    let (device, changes) = (accounts.device, CHANGES.load(Acquire));
    let usage = host::native_usage(device.number)?;
    let taken = reserved_bytes(&usage);
    // A lower limit trims the pool, so this comes before the accounts. It is set even if the trim
    // fails, and the statistics of a broken device are still wanted.
    let _ = api::set_budget(device.number, |budget| {
        (budget.taken, budget.threshold) = (taken, threshold());
    });
    accounts.set_native(usage);
    NATIVE.of(device).changes_seen.store(changes, Release);
    Ok(())
}

/// Bounds the native allocator by what the pool leaves of the budget.
pub fn bound_native(device: &Device) -> Result<()> {
    let fraction = match device.budget().bytes {
        Some(bytes) => {
            bytes.saturating_sub(device.held_bytes()) as f64 / device.total_bytes()? as f64
        }
        None => 1.0,
    };
    let before = NATIVE.of(device).fraction.lock().replace(fraction);
    if before == Some(fraction) {
        Ok(())
    } else {
        host::native_set_fraction(device.number, fraction)
    }
}
