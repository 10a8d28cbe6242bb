//! Reservations, handles and mappings, and the rules of each call on them.

use super::{Abilities, Kind, Memory, Physical, Region};
use crate::cost;
use crate::error::{Code, Result};
use crate::settings;
use crate::time::{Clock, Timelines};

/// A ceiling near this has been reported.
const MAX_MAPPINGS: u64 = 523_000;

/// What one device may do with a mapping.
pub struct Rights {
    pub device: usize,
    pub read: bool,
    pub write: bool,
}

fn check_granules(address: u64, size: u64) -> Result {
    let granularity = settings::GRANULARITY.get();
    require!(
        size != 0 && size.is_multiple_of(granularity),
        "size {size} is not a positive multiple of the granularity, {granularity}"
    );
    require!(
        address.is_multiple_of(granularity),
        "address {address:#x} is not a multiple of the granularity, {granularity}"
    );
    Ok(())
}

impl Memory {
    /// The hint is checked and then ignored, which a driver may do.
    pub fn reserve(&mut self, size: u64, alignment: u64, hint: u64) -> Result<u64> {
        check_granules(hint, size)?;
        require!(
            alignment == 0 || alignment.is_power_of_two(),
            "alignment {alignment} is not 0 or a power of two"
        );
        if size > settings::MAX_RESERVATION.get() {
            return Err(Code::OUT_OF_MEMORY);
        }
        let alignment = alignment.max(settings::GRANULARITY.get());
        let address = self.addresses.take(size, alignment).ok_or(Code::OUT_OF_MEMORY)?;
        self.reservations.insert(address, size);
        Ok(address)
    }

    pub fn unreserve(&mut self, address: u64, size: u64) -> Result {
        require!(
            self.reservations.get(&address) == Some(&size),
            "{size} bytes at {address:#x} are not exactly one reservation"
        );
        require!(
            self.regions.range(address..address + size).next().is_none(),
            "the reservation at {address:#x} still has a mapping inside"
        );
        self.reservations.remove(&address);
        self.addresses.give_back(address, size);
        Ok(())
    }

    pub fn create(&mut self, device: usize, size: u64, abilities: Abilities) -> Result<u64> {
        check_granules(0, size)?;
        let handle = self.new_physical(device, size, size)?;
        self.physical[handle].handles = 1;
        self.physical[handle].abilities = abilities;
        self.account(device, |usage| usage.handles += 1);
        self.modelled_us += cost::CREATE;
        Ok(handle)
    }

    pub(super) fn handle(&mut self, handle: u64) -> Result<&mut Physical> {
        let physical = self.physical.get_mut(handle).filter(|physical| physical.handles > 0);
        physical.ok_or_else(|| {
            broken!(INVALID_VALUE, "handle {handle:#x} was released, or never created")
        })
    }

    /// A handle's device, and what it was created for.
    pub fn properties(&mut self, handle: u64) -> Result<(usize, Abilities)> {
        self.handle(handle).map(|physical| (physical.device, physical.abilities))
    }

    pub fn retain(&mut self, address: u64) -> Result<u64> {
        let found = self.find(address).filter(|(_, region)| region.kind == Kind::Mapping);
        let handle = found.ok_or(Code::INVALID_VALUE)?.1.physical;
        self.physical[handle].handles += 1;
        Ok(handle)
    }

    pub fn release(&mut self, handle: u64) -> Result {
        self.handle(handle)?.handles -= 1;
        self.modelled_us += cost::RELEASE.of(self.physical[handle].size);
        self.collect_handle(handle);
        Ok(())
    }

    pub(super) fn collect_handle(&mut self, handle: u64) {
        let Physical { device, held, .. } = self.physical[handle];
        let is_created_here = held != 0;
        if self.collect(handle) && is_created_here {
            self.account(device, |usage| usage.handles -= 1);
        }
    }

    fn check_reserved(&self, address: u64, size: u64) -> Result {
        check_granules(address, size)?;
        let around = self.reservations.range(..=address).next_back();
        let room = around.map_or(0, |(start, length)| (start + length).saturating_sub(address));
        require!(size <= room, "{size} bytes at {address:#x} are not inside one reservation");
        Ok(())
    }

    pub fn map(&mut self, address: u64, size: u64, offset: u64, handle: u64) -> Result {
        let &mut Physical { device, size: whole, .. } = self.handle(handle)?;
        require!(
            offset == 0 && size == whole,
            "a handle maps whole: this one has {whole} bytes, not {size} from offset {offset}"
        );
        self.check_reserved(address, size)?;
        let last = self.regions.range(..address + size).next_back();
        require!(
            last.is_none_or(|(start, region)| start + region.size <= address),
            "some of the {size} bytes at {address:#x} are already mapped"
        );
        if self.devices[device].mappings >= MAX_MAPPINGS {
            return Err(Code::OUT_OF_MEMORY);
        }
        self.regions.insert(address, Region::new(Kind::Mapping, size, device, None, handle));
        self.physical[handle].regions += 1;
        let imported = if self.physical[handle].is_import() { size } else { 0 };
        self.account(device, |usage| {
            usage.mappings += 1;
            usage.imported_mapped_bytes += imported;
        });
        self.modelled_us += cost::MAP.of(size);
        Ok(())
    }

    /// Checks that a range is whole mappings, side by side in one reservation.
    fn check_mapped(&self, address: u64, size: u64) -> Result {
        self.check_reserved(address, size)?;
        let mut reached = address;
        for (&start, region) in self.regions.range(address..address + size) {
            if start != reached {
                break;
            }
            reached += region.size;
        }
        if reached != address + size {
            let is_partial = reached > address + size || self.find(reached).is_some();
            let fault = if is_partial {
                "cover only part of a mapping"
            } else {
                "have a hole that is not mapped"
            };
            return Err(broken!(INVALID_VALUE, "the {size} bytes at {address:#x} {fault}"));
        }
        Ok(())
    }

    pub fn set_access(
        &mut self,
        address: u64,
        size: u64,
        grants: &[Rights],
        time: &Timelines,
    ) -> Result {
        self.check_mapped(address, size)?;
        for (start, region) in self.regions.range(address..address + size) {
            require!(!region.is_stale, "{start:#x} was mapped before its device was reset");
            if !settings::PEER.is_on() && grants.iter().any(|rights| rights.device != region.device)
            {
                return Err(Code::INVALID_DEVICE);
            }
            if settings::RDMA_FAILS.is_on()
                && self.physical[region.physical].abilities.is_rdma_capable
            {
                return Err(Code::UNKNOWN);
            }
        }
        for (&start, region) in self.regions.range_mut(address..address + size) {
            let before = (region.readers, region.writers);
            for &Rights { device, read, write } in grants {
                region.readers = region.readers & !(1 << device) | u16::from(read) << device;
                region.writers = region.writers & !(1 << device) | u16::from(write) << device;
            }
            if before.0 & !region.readers != 0 || before.1 & !region.writers != 0 {
                region.check_idle(start, &Clock::default(), time);
            }
        }
        Ok(())
    }

    pub fn unmap(&mut self, address: u64, size: u64, time: &Timelines) -> Result {
        self.check_mapped(address, size)?;
        let each = self.regions[&address].size;
        for (&start, region) in self.regions.range(address..address + size) {
            require!(
                region.size == each,
                "the {size} bytes at {address:#x} cover mappings of different sizes"
            );
            region.check_idle(start, &Clock::default(), time);
        }
        for start in (address..address + size).step_by(each as usize) {
            let region = self.regions.remove(&start).expect("a checked mapping");
            self.physical[region.physical].regions -= 1;
            let imported = if self.physical[region.physical].is_import() { each } else { 0 };
            self.collect_handle(region.physical);
            self.account(region.device, |usage| {
                usage.mappings -= 1;
                usage.imported_mapped_bytes -= imported;
            });
            self.modelled_us += cost::UNMAP;
        }
        Ok(())
    }

    /// Nothing says what a reset does to mappings, so from here on they may only be unmapped.
    pub fn spoil_mappings(&mut self, device: usize) {
        for region in self.regions.values_mut().filter(|region| region.device == device) {
            region.is_stale = true;
        }
    }
}
