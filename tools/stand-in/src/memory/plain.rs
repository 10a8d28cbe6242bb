//! Allocations that come with their own addresses: plain, async, managed and pinned.

use super::addresses::DEVICE_SPACE;
use super::backing::Backing;
use super::{Kind, Memory, Region};
use crate::cost;
use crate::error::{Code, Result};
use crate::settings;
use crate::time::{Clock, Timelines};

/// Requests up to this share pages; larger ones take whole granules.
const SMALL: u64 = 1 << 20;
/// Managed memory has host addresses too, and a process has this many.
const HOST_ADDRESSES: u64 = 1 << 47;

fn alignment(kind: Kind, size: u64) -> u64 {
    if size <= SMALL || kind == Kind::Async { 512 } else { settings::GRANULARITY.get() }
}

impl Memory {
    pub fn allocate(
        &mut self,
        kind: Kind,
        size: u64,
        device: usize,
        context: usize,
    ) -> Result<u64> {
        if size == 0 {
            return Err(Code::INVALID_VALUE);
        }
        if kind == Kind::Pinned
            && size > settings::PINNED_CAPACITY.get().saturating_sub(self.total.pinned_bytes)
        {
            return Err(Code::OUT_OF_MEMORY);
        }
        let alignment = alignment(kind, size);
        let rounded = size.checked_next_multiple_of(alignment).ok_or(Code::OUT_OF_MEMORY)?;
        let held = if matches!(kind, Kind::Pinned | Kind::Imported) { 0 } else { rounded };
        let free = self.free_bytes(device);
        let key = match settings::OVERSUBSCRIBE.get() {
            1 if kind == Kind::Managed && held < HOST_ADDRESSES => {
                self.add_physical(device, size, held)
            }
            2 if kind == Kind::Managed && size > free => {
                return Err(broken!(
                    OUT_OF_MEMORY,
                    "{size} managed bytes asked of a device with {free} free, which can hang a real card"
                ));
            }
            _ => self.new_physical(device, size, held)?,
        };
        let address = if matches!(kind, Kind::Managed | Kind::Pinned) {
            Backing::new(size, None)
                .ok()
                .map(|backing| self.physical[key].backing.insert(backing).address)
        } else {
            self.addresses.take(rounded, alignment)
        };
        let Some(address) = address else {
            self.collect(key);
            return Err(Code::OUT_OF_MEMORY);
        };
        self.physical[key].regions = 1;
        self.regions.insert(address, Region::new(kind, size, device, Some(context), key));
        self.account(device, |usage| {
            usage.allocations += u64::from(held != 0);
            usage.held_async += if kind == Kind::Async { held } else { 0 };
            usage.ipc_mappings += u64::from(kind == Kind::Imported);
            usage.pinned_allocations += u64::from(kind == Kind::Pinned);
            usage.pinned_bytes += if kind == Kind::Pinned { size } else { 0 };
        });
        if matches!(kind, Kind::Plain | Kind::Managed) {
            self.modelled_us += cost::ALLOC.of(size);
        }
        Ok(address)
    }

    /// The allocation, of one of these kinds, that starts at an address.
    pub fn allocation(&self, address: u64, kinds: &[Kind]) -> Result<&Region> {
        let region = self.regions.get(&address).filter(|region| kinds.contains(&region.kind));
        region.ok_or_else(|| {
            broken!(
                INVALID_VALUE,
                "{address:#x} is not the start of a live allocation of this kind"
            )
        })
    }

    /// Frees an allocation whose uses must all be seen by the host, or ordered before `clock`.
    pub fn free(
        &mut self,
        address: u64,
        kinds: &[Kind],
        clock: &Clock,
        time: &Timelines,
    ) -> Result {
        let region = self.allocation(address, kinds)?;
        region.check_idle(address, clock, time);
        if matches!(region.kind, Kind::Plain | Kind::Managed) {
            self.modelled_us += cost::FREE.of(region.size);
        }
        self.remove_allocation(address);
        Ok(())
    }

    /// Asynchronous memory is its pool's, and stays: the header's note on `cudaDeviceReset` says so.
    pub fn free_all_of(&mut self, context: usize) {
        let owned = self
            .regions
            .iter()
            .filter(|(_, region)| region.context == Some(context) && region.kind != Kind::Async);
        for address in owned.map(|(&address, _)| address).collect::<Vec<_>>() {
            self.remove_allocation(address);
        }
    }

    fn remove_allocation(&mut self, address: u64) {
        let Region { kind, size, device, physical, .. } =
            self.regions.remove(&address).expect("a checked allocation");
        if DEVICE_SPACE.contains(&address) {
            self.addresses.give_back(address, size.next_multiple_of(alignment(kind, size)));
        }
        let held = self.physical[physical].held;
        self.physical[physical].regions = 0;
        self.physical[physical].withdraw();
        self.collect(physical);
        self.account(device, |usage| {
            usage.allocations -= u64::from(held != 0);
            usage.held_async -= if kind == Kind::Async { held } else { 0 };
            usage.ipc_mappings -= u64::from(kind == Kind::Imported);
            usage.pinned_allocations -= u64::from(kind == Kind::Pinned);
            usage.pinned_bytes -= if kind == Kind::Pinned { size } else { 0 };
        });
    }
}
