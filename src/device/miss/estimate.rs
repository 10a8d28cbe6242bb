//! How much the device has. `cuMemGetInfo` steers the policy, but on WSL2 and integrated GPUs the
//! driver gives more than it calls free. Invariant: the estimate alone never refuses a request.

use super::Miss;
use crate::device::supply::PageSupply;
use crate::driver::{code, memory};
use crate::error::Result;
use crate::heap::Kind;
use crate::log::log;

impl Miss<'_> {
    /// What the device is thought to have free, plus what the pool holds.
    pub(super) fn estimate(&self, supply: &PageSupply) -> Result<u64> {
        let reported = memory::free_bytes()? + supply.pages.held();
        let believed = if supply.estimate_is_low { u64::MAX } else { reported };
        Ok(believed.min(self.config.total).max(self.least_capacity))
    }

    /// Managed memory may be more than the device has, as with `cudaMallocManaged`.
    pub(super) fn oversubscribes(&self) -> bool {
        self.request.space.kind() == Kind::Managed
    }

    /// Once every attempt has failed: if it was the estimate that stood in the way, asks the driver
    /// for what is missing. True means to try again.
    pub(super) fn estimate_proves_low(&mut self) -> Result<bool> {
        let stats = self.device.read_stats(self.config);
        let (held, page) = (stats.held_bytes, self.config.small_page);
        let beside_live =
            (stats.used_bytes - stats.sleeping_bytes + self.request.size).saturating_sub(held);
        let missing = match self.could_fit() {
            true => self.capacity.saturating_sub(held) + self.short,
            false => beside_live,
        };
        let missing = missing.max(1).next_multiple_of(page);
        let hopeless = self.request.size > self.config.total && !self.oversubscribes();
        let wanted = held + missing;
        if self.refusal.is_some()
            || hopeless
            || wanted > stats.limit_bytes
            || wanted <= self.capacity
        {
            return Ok(false);
        }
        // For managed memory the slab itself is the question.
        if !self.oversubscribes() {
            let reported = memory::free_bytes()?;
            match memory::allocate(missing, false) {
                Ok(probe) => memory::free(probe)?,
                Err(error) if error.is(code::OUT_OF_MEMORY) => return Ok(false),
                Err(error) => return Err(error),
            }
            if missing > reported {
                log!(info, device = self.device.number, "the driver gives more than it calls free");
                self.device.supply.lock().estimate_is_low = true;
            }
        }
        self.least_capacity = wanted;
        Ok(true)
    }
}
