//! After a device reset. Slabs went with the context; pages and reservations did not.
//!
//! Invariant: what is left over serves no block, and counts as held until it is released.

use std::collections::BTreeMap;

use super::{Mapping, MappingState, Page, Pages, Reservation, with_retries};
use crate::driver::memory;
use crate::error::Result;

/// What a context has left behind. It is still held, and serves no block.
#[derive(Default)]
pub(super) struct Leftovers {
    reservations: BTreeMap<u64, Reservation>,
    mappings: BTreeMap<u64, Mapping>,
    pages: Vec<Page>,
    /// The devices whose work may still be using it.
    users: Vec<i32>,
}

impl Pages {
    /// Whether all that is held is pages, and awake.
    pub fn can_outlive_reset(&self) -> bool {
        self.slabs.is_empty()
            && self.mappings.values().all(|each| each.state == MappingState::Awake)
    }

    /// In place of `forget`. Whether mappings outlive a reset is not documented, so each is made anew.
    /// After a failure, only `forget` may follow.
    pub fn map_anew(&mut self) -> Result<()> {
        let addresses: Vec<_> = self.mappings.keys().copied().collect();
        for &address in &addresses {
            if let Err(error) = with_retries(|| self.unmap_for_sleep(address)) {
                // The reset may have unmapped it already.
                if memory::allocation_id(address)?.is_some() {
                    return Err(error);
                }
                self.set_state(address, MappingState::Asleep);
            }
        }
        self.map_again(addresses)
    }

    /// The reset has ended the device's own work, but not its peers'. What is left over counts for
    /// the device alone.
    pub fn forget(&mut self) {
        self.forget_slabs();
        self.network.forget_slabs();
        let device = self.account(None);
        self.mappings.retain(|_, mapping| mapping.state != MappingState::Asleep);
        let pages = self.mapped.values_mut().chain(&mut self.unreleased);
        for page in pages.filter(|page| page.handle.is_some()) {
            page.account.hand_over(device, page.size);
        }
        self.leftovers.pages.extend(self.mapped.drain().map(|(_, page)| page));
        for Reservation { size, account, .. } in self.reservations.values_mut() {
            std::mem::replace(account, device).unreserve(*size);
            device.reserve(*size);
        }
        self.leftovers.reservations.append(&mut self.reservations);
        self.leftovers.mappings.append(&mut self.mappings);
        self.leftovers.users.append(&mut self.peers);
        if self.leftovers.users.is_empty() {
            self.release_leftovers();
        }
    }

    /// The devices to wait for before `release_leftovers`. None if nothing is left.
    pub fn users_of_leftovers(&self) -> &[i32] {
        &self.leftovers.users
    }

    pub fn release_leftovers(&mut self) {
        let Leftovers { reservations, mappings, pages, .. } = std::mem::take(&mut self.leftovers);
        // Whether mappings outlive a reset is not documented, so a failed unmap is no error.
        // Its reservation may still have the mapping, and so is abandoned, not freed.
        let mut stuck = Vec::new();
        for (address, mapping) in mappings {
            if memory::unmap(address, mapping.size).is_err() {
                stuck.push(address);
            }
        }
        for page in pages.into_iter().chain(std::mem::take(&mut self.unreleased)) {
            let _ = self.release(page);
        }
        for Reservation { base, size, account } in reservations.into_values() {
            if !stuck.iter().any(|address| (base..base + size).contains(address)) {
                let _ = memory::unreserve(base, size);
            }
            account.unreserve(size);
        }
    }
}
