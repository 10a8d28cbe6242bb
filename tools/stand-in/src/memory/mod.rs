//! Addresses, and the physical memory behind them.

mod access;
mod addresses;
mod arena;
mod backing;
mod ipc;
mod plain;
mod shadow;
mod shareable;
mod vmm;

use std::collections::BTreeMap;

pub use access::{Actor, Reach};
pub use arena::{Content, IpcHandle, Record, Slot, Ticket};
pub use backing::Backing;
pub use vmm::Rights;

use crate::error::{Code, Result};
use crate::settings::{self, MAX_DEVICES};
use crate::slots::Slots;
use crate::time::{Clock, Timelines};
use addresses::Addresses;
use arena::Identity;
use shadow::{Shadow, Touch};

/// A set of devices, one bit each.
pub type Devices = u16;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Kind {
    Mapping,
    Plain,
    Async,
    Managed,
    Pinned,
    /// Another process's plain allocation.
    Imported,
}

/// A mapping or an allocation: addresses that lead to one physical object, from its start.
pub struct Region {
    pub kind: Kind,
    pub size: u64,
    pub device: usize,
    /// The context that it goes with. A mapping has none.
    pub context: Option<usize>,
    pub physical: u64,
    readers: Devices,
    writers: Devices,
    /// Mapped before its device was reset: good only for unmapping.
    is_stale: bool,
    /// The last uses through these addresses; each earlier one is ordered before one of them.
    uses: Vec<Touch>,
}

/// What was asked for when a handle was created.
#[derive(Clone, Copy, Default)]
pub struct Abilities {
    pub is_exportable: bool,
    pub is_rdma_capable: bool,
}

enum Sharing {
    Private,
    /// Its bytes are where other processes can map them.
    Exported(Slot),
    /// The bytes behind imported handles, whose creator is another process or has let go of them.
    Foreign(Identity),
    /// An imported handle. The bytes and their history are those of the object with this key.
    Import(u64),
    /// Another process's plain allocation.
    Opened {
        identity: Identity,
        times: u64,
    },
}

struct Physical {
    device: usize,
    size: u64,
    /// What it takes of the device.
    held: u64,
    /// Unreleased handles to it: the one from `cuMemCreate`, and retained ones.
    handles: u32,
    abilities: Abilities,
    regions: u32,
    /// Imported handles that lead to it.
    imports: u32,
    backing: Option<Backing>,
    sharing: Sharing,
    shadow: Shadow,
}

#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub held: u64,
    pub peak_held: u64,
    pub handles: u64,
    pub mappings: u64,
    pub allocations: u64,
    /// The part of `held` that came from `cuMemAllocAsync`.
    pub held_async: u64,
    pub peak_held_async: u64,
    pub imported_handles: u64,
    pub imported_bytes: u64,
    pub imported_mapped_bytes: u64,
    pub ipc_mappings: u64,
    pub pinned_allocations: u64,
    pub pinned_bytes: u64,
    pub peak_pinned_bytes: u64,
}

/// What has gone to or come from other processes and the host, since the counts were reset.
#[derive(Clone, Copy, Default)]
pub struct Transfers {
    pub exports: u64,
    pub imports: u64,
    pub ipc_exports: u64,
    pub ipc_opens: u64,
    pub bytes_to_host: u64,
    pub bytes_to_device: u64,
}

#[derive(Default)]
pub struct Memory {
    addresses: Addresses,
    /// Sizes, by address.
    reservations: BTreeMap<u64, u64>,
    regions: BTreeMap<u64, Region>,
    physical: Slots<Physical>,
    /// The objects behind exported and imported handles.
    shared: BTreeMap<Identity, u64>,
    /// The addresses of other processes' plain allocations, for each device that opened them.
    opened: BTreeMap<(Identity, usize), u64>,
    pub transfers: Transfers,
    pub devices: [Usage; MAX_DEVICES],
    pub total: Usage,
    pub modelled_us: f64,
}

impl Region {
    fn new(kind: Kind, size: u64, device: usize, context: Option<usize>, physical: u64) -> Self {
        Self {
            kind,
            size,
            device,
            context,
            physical,
            readers: 0,
            writers: 0,
            is_stale: false,
            uses: Vec::new(),
        }
    }

    /// Stops the program unless every use is ordered before `clock`, or was seen by the host.
    fn check_idle(&self, address: u64, clock: &Clock, time: &Timelines) {
        let pending = self.uses.iter().find(|touch| !clock.is_after(touch.stamp, time));
        if let Some(touch) = pending.filter(|_| settings::RACES.is_on()) {
            stop!(
                "{}: the {} bytes at {address:#x} are still in use by {}, which the host has not seen complete",
                crate::entry::thread::function(),
                self.size,
                touch.describe(time),
            );
        }
    }
}

impl Physical {
    /// The key of the object that has the bytes of this one, whose own key is given.
    fn original(&self, key: u64) -> u64 {
        if let Sharing::Import(original) = self.sharing { original } else { key }
    }

    fn is_import(&self) -> bool {
        matches!(self.sharing, Sharing::Import(_))
    }
}

impl Memory {
    /// The region around an address, and where it starts.
    pub fn find(&self, address: u64) -> Option<(u64, &Region)> {
        let (&start, region) = self.regions.range(..=address).next_back()?;
        (address - start < region.size).then_some((start, region))
    }

    pub fn free_bytes(&self, device: usize) -> u64 {
        settings::CAPACITY.get().saturating_sub(self.devices[device].held)
    }

    /// How many reservations there are, and their bytes.
    pub fn reserved(&self) -> (u64, u64) {
        (self.reservations.len() as u64, self.reservations.values().sum())
    }

    pub fn reset_counts(&mut self) {
        self.modelled_us = 0.0;
        self.transfers = Transfers::default();
        for usage in self.devices.iter_mut().chain([&mut self.total]) {
            usage.peak_held = usage.held;
            usage.peak_held_async = usage.held_async;
            usage.peak_pinned_bytes = usage.pinned_bytes;
        }
    }

    fn account(&mut self, device: usize, change: impl Fn(&mut Usage)) {
        for usage in [&mut self.devices[device], &mut self.total] {
            change(usage);
            usage.peak_held = usage.peak_held.max(usage.held);
            usage.peak_held_async = usage.peak_held_async.max(usage.held_async);
            usage.peak_pinned_bytes = usage.peak_pinned_bytes.max(usage.pinned_bytes);
        }
    }

    fn new_physical(&mut self, device: usize, size: u64, held: u64) -> Result<u64> {
        if held > self.free_bytes(device) {
            return Err(Code::OUT_OF_MEMORY);
        }
        Ok(self.add_physical(device, size, held))
    }

    /// Whether or not the device has room.
    fn add_physical(&mut self, device: usize, size: u64, held: u64) -> u64 {
        self.account(device, |usage| usage.held += held);
        self.physical.insert(Physical {
            device,
            size,
            held,
            handles: 0,
            abilities: Abilities::default(),
            imports: 0,
            sharing: Sharing::Private,
            regions: 0,
            backing: None,
            shadow: Shadow::default(),
        })
    }

    /// Gives the memory back if nothing leads to it any more, and says whether it did.
    fn collect(&mut self, key: u64) -> bool {
        let &Physical { device, size, held, handles, regions, imports, .. } = &self.physical[key];
        if handles != 0 || regions != 0 || imports != 0 {
            return false;
        }
        self.account(device, |usage| usage.held -= held);
        match self.physical.remove(key).expect("a checked key").sharing {
            Sharing::Private => {}
            Sharing::Exported(Slot { identity, .. }) | Sharing::Foreign(identity) => {
                self.shared.remove(&identity);
            }
            Sharing::Opened { identity, .. } => {
                self.opened.remove(&(identity, device));
            }
            Sharing::Import(original) => {
                self.account(device, |usage| {
                    usage.imported_handles -= 1;
                    usage.imported_bytes -= size;
                });
                self.physical[original].imports -= 1;
                self.collect_handle(original);
            }
        }
        true
    }
}
