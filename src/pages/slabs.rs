//! Plain driver allocations, for where pages cannot be mapped.
//!
//! Invariant: a slab that is not padded for alignment starts where the driver's allocation does.

use std::ops::Range;

use super::counts::{Account, PageCounts};
use super::{PageId, Pages, new_id, stale};
use crate::driver::{Context, ContextGuard, Relaxed, memory};
use crate::error::Result;

/// What an allocation takes of the device: the driver packs small ones, and rounds large ones up.
pub fn footprint(size: u64) -> u64 {
    size.next_multiple_of(if size > 1 << 20 { 2 << 20 } else { 512 })
}

/// The driver chooses a slab's address, so while it chooses a stale one, decoys are made to take
/// it. They need `room`, and without that the slab is taken where it comes.
fn allocate_off_stale_addresses(size: u64, managed: bool, room: u64) -> Result<u64> {
    let mut decoys = Vec::new();
    let result = place(size, managed, room, &mut decoys);
    decoys.into_iter().for_each(|decoy| drop(memory::free(decoy)));
    result
}

fn place(size: u64, managed: bool, room: u64, decoys: &mut Vec<u64>) -> Result<u64> {
    let (mut decoy_size, mut taken) = (size, 0);
    loop {
        let base = memory::allocate(size, managed)?;
        if !stale::contains(base) {
            return Ok(base);
        }
        decoys.push(base);
        taken += footprint(size);
        let left = memory::free_bytes()?.min(room.saturating_sub(taken));
        if left < footprint(size) {
            break;
        }
        // Doubling gets past any number of stale blocks in a few steps.
        if 2 * (decoy_size + footprint(size)) <= left {
            decoy_size *= 2;
            taken += decoy_size;
            decoys.extend(memory::allocate(decoy_size, managed).ok());
        }
    }
    // A small decoy may be enough to move it.
    decoys.drain(..).for_each(|decoy| drop(memory::free(decoy)));
    let small = footprint(size).min(2 << 20);
    if memory::free_bytes()? >= small + footprint(size) {
        decoys.extend(memory::allocate(small, managed).ok());
    }
    memory::allocate(size, managed)
}

pub(super) struct Slab {
    /// What the driver gave, which is below the usable start if that had to be aligned.
    pub base: u64,
    pub size: u64,
    pub managed: bool,
    pub id: PageId,
    account: Account,
}

impl Pages {
    /// Allocates `size` bytes at a multiple of `align`. `None` if that takes more than `room`.
    pub fn add_slab(
        &mut self,
        heap: &'static PageCounts,
        (size, align): (u64, u64),
        managed: bool,
        room: u64,
        scope: (&ContextGuard, &Relaxed),
    ) -> Result<Option<u64>> {
        // Padding would part a block from the start of its allocation, which IPC handles name.
        // The driver promises 256 bytes of alignment and gives more, so it is seldom needed.
        // For managed memory, which has no such handles, it is also a way off a stale address.
        for padded in [size, size + align] {
            if footprint(padded) > room {
                break;
            }
            let base = allocate_off_stale_addresses(padded, managed, room)?;
            let is_stale = stale::contains(base);
            let start = if padded == size {
                base
            } else {
                (base + u64::from(is_stale)).next_multiple_of(align)
            };
            let more = footprint(size + align);
            let can_pad = |free| padded == size && more <= room.min(free + footprint(size));
            let needs_padding = is_stale && managed && memory::free_bytes().is_ok_and(can_pad);
            let (size, account) = (footprint(padded), self.account(Some(heap)));
            let slab = Slab { base, size, managed, id: new_id(), account };
            slab.account.gain(slab.size);
            self.slabs.insert(start, slab);
            let opened = if managed { Ok(()) } else { self.reach_from_peers() };
            if opened.is_ok() && start.is_multiple_of(align) && !needs_padding {
                return Ok(Some(start));
            }
            self.remove_slab(start, scope)?;
            opened?;
        }
        Ok(None)
    }

    /// After a failure the slab is still there.
    pub fn remove_slab(&mut self, start: u64, _: (&ContextGuard, &Relaxed)) -> Result<()> {
        if self.network.has_slab(start) {
            return self.remove_network_slab(start);
        }
        memory::free(self.slabs[&start].base)?;
        let slab = self.slabs.remove(&start).expect("just read");
        slab.account.lose(slab.size);
        Ok(())
    }

    pub fn hand_slab_over(&mut self, start: u64, heap: &'static PageCounts) {
        let to = self.account(Some(heap));
        if self.network.has_slab(start) {
            return self.hand_network_slab_over(start, to);
        }
        let slab = self.slabs.get_mut(&start).expect("it is a slab");
        slab.account.hand_over(to, slab.size);
    }

    /// The bytes held by the slab at `start`, if there is one.
    pub fn slab_at(&self, start: u64) -> Option<u64> {
        match self.network.has_slab(start) {
            true => Some(self.mappings[&start].size),
            false => self.slabs.get(&start).map(|slab| slab.size),
        }
    }

    /// The addresses of every mapping and slab.
    pub fn pages_and_slabs(&self) -> impl Iterator<Item = Range<u64>> {
        let slabs = self.slabs.iter().map(|(&start, slab)| start..slab.base + slab.size);
        self.inside(0..u64::MAX).chain(slabs)
    }

    /// A program's own `cudaDeviceEnablePeerAccess` fails if the pool got there first, so the
    /// pool leaves that switch alone until it has a slab that needs it.
    pub(super) fn open_slabs(&self) -> Result<()> {
        if self.slabs.values().all(|slab| slab.managed) { Ok(()) } else { self.reach_from_peers() }
    }

    fn reach_from_peers(&self) -> Result<()> {
        let reach = |&peer| Context::primary(peer)?.reach(Context::primary(self.device)?);
        self.peers.iter().try_for_each(reach)
    }

    pub(super) fn forget_slabs(&mut self) {
        std::mem::take(&mut self.slabs).into_values().for_each(|slab| slab.account.lose(slab.size));
    }
}
