//! The settings in bytes, for one device. It asks the driver once, with no context, and never changes.

use crate::abi::POOL_ERROR_INVALID_SETTING;
use crate::config::Settings;
use crate::config::units::{MIB, Shown, Size};
use crate::driver;
use crate::error::{Error, Result};
use crate::heap::Space;
use crate::tuning;

/// Addresses are cheap but finite. Twice the device gave false out-of-memory errors, and far more
/// lets a job with many devices use up the process's 128 TiB.
const RESERVATION: Size = Size::Percent(800.0);

pub struct DeviceConfig {
    pub total: u64,
    /// Whether the device has the virtual memory calls.
    pub maps: bool,
    pub small_page: u64,
    /// `VMMPOOL_PAGE_SIZE`.
    pub page_size: Option<u64>,
    pub reservation: u64,
    pub preallocate: u64,
    /// Until `pool_set_limit` replaces it.
    pub limit: u64,
    pub max_idle: u64,
    pub headroom: u64,
}

impl DeviceConfig {
    pub fn of(device: i32, settings: &Settings) -> Result<Self> {
        let total = driver::device::total_bytes(device)?;
        let granularity = driver::device::granularity(device)?;
        let small_page = (2 * MIB).next_multiple_of(granularity.unwrap_or(1));
        if settings.page_size.is_some_and(|size| !size.is_multiple_of(small_page)) {
            let unit = Shown(small_page);
            let message = format!("VMMPOOL_PAGE_SIZE: device {device} needs a multiple of {unit}");
            return Err(Error::new(POOL_ERROR_INVALID_SETTING, message));
        }
        let bytes = |size: Option<Size>, unset| size.map_or(unset, |size| size.of(total));
        Ok(Self {
            total,
            maps: granularity.is_some(),
            small_page,
            page_size: settings.page_size,
            reservation: bytes(settings.reservation_size, RESERVATION.of(total)),
            preallocate: bytes(settings.preallocate, 0),
            limit: bytes(settings.limit, u64::MAX),
            max_idle: bytes(settings.max_idle, u64::MAX),
            headroom: bytes(settings.headroom, 0),
        })
    }

    /// The size of an empty heap's first page in a space.
    pub fn first_page(&self, space: Space) -> u64 {
        let first = (tuning::first_page_mib() as u64 * MIB).next_multiple_of(self.small_page);
        if space.is_small() { self.small_page } else { self.page_size.unwrap_or(first) }
    }
}
