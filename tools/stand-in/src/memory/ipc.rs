//! Sharing a plain allocation's bytes with another process. Races between processes go unseen.

use std::sync::atomic::Ordering::SeqCst;

use super::arena::{Content, IpcHandle, Ticket};
use super::backing::Backing;
use super::{Kind, Memory, Physical, Sharing};
use crate::error::{Code, Result};

impl Physical {
    /// Whether this is another process's allocation, which that process has freed.
    pub(super) fn is_withdrawn(&self) -> bool {
        matches!(self.sharing, Sharing::Opened { .. })
            && self.backing.as_ref().is_some_and(|it| it.notices().is_withdrawn.load(SeqCst) != 0)
    }

    /// Tells the processes that have this allocation open that it is freed.
    pub(super) fn withdraw(&self) {
        if let (Sharing::Exported(_), Some(backing)) = (&self.sharing, &self.backing) {
            backing.notices().is_withdrawn.store(1, SeqCst);
        }
    }
}

impl Memory {
    pub fn ipc_handle(&mut self, address: u64) -> Result<IpcHandle> {
        let found = self.find(address).filter(|(_, region)| region.kind == Kind::Plain);
        let key = found.ok_or(Code::INVALID_VALUE)?.1.physical;
        let handle = self.physical[key].share(Content::Allocation)?.ipc_handle();
        self.transfers.ipc_exports += 1;
        Ok(handle)
    }

    /// A context that has the handle open gets the same address again, and must close it again.
    pub fn open_ipc(&mut self, handle: IpcHandle, device: usize, context: usize) -> Result<u64> {
        let ticket = Ticket::from_ipc_handle(handle, Content::Allocation)?;
        let identity = ticket.identity;
        let address = match self.opened.get(&(identity, device)) {
            Some(address) if self.regions[address].context != Some(context) => {
                return Err(Code::INVALID_CONTEXT);
            }
            Some(&address) => address,
            None => {
                let backing = Backing::new(ticket.record.size, Some(ticket.place()))?;
                let address = self.allocate(Kind::Imported, ticket.record.size, device, context)?;
                let physical = &mut self.physical[self.regions[&address].physical];
                physical.backing = Some(backing);
                physical.sharing = Sharing::Opened { identity, times: 0 };
                self.opened.insert((identity, device), address);
                address
            }
        };
        *self.times_opened(address).expect("opened above") += 1;
        self.transfers.ipc_opens += 1;
        Ok(address)
    }

    fn times_opened(&mut self, address: u64) -> Option<&mut u64> {
        match &mut self.physical[self.regions.get(&address)?.physical].sharing {
            Sharing::Opened { times, .. } => Some(times),
            _ => None,
        }
    }

    /// Undoes one opening unless it is the last, and says whether it did.
    pub fn close_repeated_ipc(&mut self, address: u64) -> bool {
        self.times_opened(address).filter(|times| **times > 1).map(|times| *times -= 1).is_some()
    }
}
