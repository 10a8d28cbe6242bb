//! Exporting a created handle as a file descriptor, and importing one.
//!
//! Each import is a handle of its own that leads to one object for each process, so races are seen
//! through every alias in a process. Races between processes go unseen.

use std::os::fd::IntoRawFd;

use super::arena::{Content, Record, Slot, Ticket};
use super::backing::Backing;
use super::{Abilities, Memory, Physical, Sharing};
use crate::error::{Code, Result};
use crate::settings;

impl Physical {
    /// Moves the bytes to where other processes can map them, the first time.
    pub(super) fn share(&mut self, content: Content) -> Result<&Slot> {
        if matches!(self.sharing, Sharing::Private) {
            let Self { size, device, abilities: Abilities { is_rdma_capable, .. }, .. } = *self;
            let slot = Slot::new(content, Record { size, device, is_rdma_capable })?;
            let mut shared = Backing::new(size, Some(slot.place()))?;
            if let Some(old) = &mut self.backing {
                shared.copy_from(old);
            }
            self.backing = Some(shared);
            self.sharing = Sharing::Exported(slot);
        }
        match &self.sharing {
            Sharing::Exported(slot) => Ok(slot),
            _ => Err(broken!(INVALID_VALUE, "an imported handle cannot be exported again")),
        }
    }
}

impl Memory {
    /// Gives a new descriptor, which the caller owns.
    pub fn export(&mut self, handle: u64) -> Result<i32> {
        let physical = self.handle(handle)?;
        require!(
            physical.abilities.is_exportable,
            "export was not asked for when handle {handle:#x} was created"
        );
        let slot = physical.share(Content::Handle)?;
        let (identity, ticket) = (slot.identity, slot.ticket()?);
        self.shared.insert(identity, handle);
        self.transfers.exports += 1;
        Ok(ticket.into_raw_fd())
    }

    pub fn import(&mut self, descriptor: i32) -> Result<u64> {
        let ticket = Ticket::from_descriptor(descriptor)?;
        let Record { size, device, is_rdma_capable } = ticket.record;
        if device as u64 >= settings::DEVICES.get() {
            return Err(Code::NOT_SUPPORTED);
        }
        let original = match self.shared.get(&ticket.identity) {
            Some(&key) => key,
            None => {
                let backing = Backing::new(size, Some(ticket.place()))?;
                let key = self.add_physical(device, size, 0);
                self.physical[key].backing = Some(backing);
                self.physical[key].sharing = Sharing::Foreign(ticket.identity);
                self.shared.insert(ticket.identity, key);
                key
            }
        };
        self.physical[original].imports += 1;
        let handle = self.add_physical(device, size, 0);
        let physical = &mut self.physical[handle];
        physical.handles = 1;
        physical.abilities = Abilities { is_exportable: true, is_rdma_capable };
        physical.sharing = Sharing::Import(original);
        self.transfers.imports += 1;
        self.account(device, |usage| {
            usage.imported_handles += 1;
            usage.imported_bytes += size;
        });
        Ok(handle)
    }
}
