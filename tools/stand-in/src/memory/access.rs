//! Device work reaching memory: is it there, is it granted, is it ordered; and its bytes.

use super::addresses::DEVICE_SPACE;
use super::backing::Backing;
use super::shadow::Touch;
use super::{Devices, Kind, Memory, Region};
use crate::settings;
use crate::time::{Clock, Stamp, Timelines};

/// Whose rights an access uses.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Reach {
    /// Those of the device that runs it.
    Kernel,
    /// The same, but the driver stages a copy of any device's plain memory.
    Copy,
    /// Or those of the memory's own device: a peer copy, or a copy to or from the host.
    Staged,
}

/// A piece of work, as memory sees it.
pub struct Actor<'a> {
    pub function: &'static str,
    pub device: usize,
    /// The devices whose plain memory its context has enabled.
    pub peers: Devices,
    pub stamp: Stamp,
    pub clock: &'a Clock,
    pub time: &'a Timelines,
}

impl Region {
    fn refusal(&self, actor: &Actor, reach: Reach, is_write: bool) -> Option<&'static str> {
        match self.kind {
            Kind::Mapping if self.is_stale => Some("was mapped before its device was reset"),
            Kind::Mapping => {
                let granted = if is_write { self.writers } else { self.readers };
                let helper = if reach == Reach::Staged { self.device } else { actor.device };
                (granted & (1 << actor.device | 1 << helper) == 0)
                    .then_some("is mapped, but cuMemSetAccess has not granted that")
            }
            Kind::Plain | Kind::Async | Kind::Imported => {
                let is_reachable = reach != Reach::Kernel
                    || (actor.peers | 1 << actor.device) & 1 << self.device != 0;
                (!is_reachable).then_some("is another device's, and peer access is not enabled")
            }
            Kind::Managed | Kind::Pinned => None,
        }
    }
}

impl Memory {
    /// Whether the driver knows nothing of an address, which a copy takes for pageable memory.
    pub fn is_pageable(&self, address: u64) -> bool {
        !DEVICE_SPACE.contains(&address) && self.find(address).is_none()
    }

    pub fn is_on_host(&self, address: u64) -> bool {
        self.find(address)
            .map_or(!DEVICE_SPACE.contains(&address), |(_, region)| region.kind == Kind::Pinned)
    }

    /// Checks and records an access, or stops the program.
    pub fn touch(&mut self, actor: &Actor, reach: Reach, address: u64, size: u64, is_write: bool) {
        if size == 0 {
            return;
        }
        let touch = Touch { stamp: actor.stamp, function: actor.function, is_write };
        let describe = || {
            format!(
                "{} by device {} of {size} bytes at {address:#x}",
                touch.describe(actor.time),
                actor.device
            )
        };
        let end = address.saturating_add(size);
        let first = self.find(address).map_or(address, |(start, _)| start);
        let mut reached = address;
        for (&start, region) in self.regions.range_mut(first..end) {
            if start > reached || (start > first && region.kind != Kind::Mapping) {
                break;
            }
            if let Some(reason) = region.refusal(actor, reach, is_write) {
                stop!("bad access: {}: {reached:#x} {reason}", describe());
            }
            if region.kind == Kind::Imported && self.physical[region.physical].is_withdrawn() {
                stop!("bad access: {}: {reached:#x} was freed by its exporter", describe());
            }
            let offsets = reached - start..region.size.min(end - start);
            reached = start + offsets.end;
            if reached < end && region.kind != Kind::Mapping {
                stop!(
                    "bad access: {} runs past the end of the {} bytes allocated at {start:#x}",
                    describe(),
                    region.size
                );
            }
            if !settings::RACES.is_on() {
                continue;
            }
            let original = self.physical[region.physical].original(region.physical);
            let shadow = &mut self.physical[original].shadow;
            if let Err(race) = shadow.record(offsets, touch, actor.clock, actor.time) {
                stop!(
                    "race: {} is not ordered after {} of the physical bytes now at {:#x}",
                    describe(),
                    race.earlier.describe(actor.time),
                    start + race.offset,
                );
            }
            region.uses.retain(|earlier| !actor.clock.is_after(earlier.stamp, actor.time));
            region.uses.push(touch);
        }
        if reached < end {
            stop!("bad access: {}: {reached:#x} is not mapped or allocated", describe());
        }
    }

    /// Whether the bytes at a checked address are kept.
    pub fn has_bytes(&self, address: u64) -> bool {
        settings::BYTES.is_on() || !DEVICE_SPACE.contains(&address)
    }

    /// Visits the kept bytes of a checked range, piece by piece, with each piece's offset in it.
    pub fn visit(&mut self, address: u64, size: u64, mut visitor: impl FnMut(usize, &mut [u8])) {
        let mut done = 0;
        while done < size && self.has_bytes(address) {
            let (start, region) = self.find(address + done).expect("a checked range");
            let key = self.physical[region.physical].original(region.physical);
            let offset = address + done - start;
            let length = (region.size - offset).min(size - done);
            let physical = &mut self.physical[key];
            let backing = physical.backing.get_or_insert_with(|| {
                Backing::new(physical.size, None).unwrap_or_else(|_| {
                    stop!("the host has no room to keep {} device bytes", physical.size)
                })
            });
            let range = offset as usize..(offset + length) as usize;
            if DEVICE_SPACE.contains(&address) {
                backing.prepare(range.clone(), settings::GARBAGE.get() as u8);
            }
            visitor(done as usize, &mut backing.bytes()[range]);
            done += length;
        }
    }
}
