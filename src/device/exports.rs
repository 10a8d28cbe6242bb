//! The exporter's side of a shared block, as far as that concerns the device.
//!
//! Invariant: an imported block's bytes are in no bin, so no page under it is released or changes heap.

use std::os::fd::OwnedFd;

use super::Device;
use super::supply::DriverScope;
use crate::abi::POOL_ERROR_NOT_NOW;
use crate::driver::Context;
use crate::error::{Error, Result};
use crate::heap::{Block, Lease, Token};
use crate::pages::{Backing, ImportedPage};

/// A block of this process, for as long as another one has it.
pub struct Imported {
    pub size: u64,
    pub backing: Backing,
    /// Of the block in its backing.
    pub offset: u64,
    device: &'static Device,
    context: &'static Context,
    lease: Option<Lease>,
}

impl Device {
    /// Gives the block's token, which is `new` unless it has one.
    pub fn export(&self, block: &Block, new: Token) -> Result<Token> {
        if self.notice_reset()? {
            return Err(Error::invalid_pointer(block.address));
        }
        self.supply.lock().pages.check_exportable(block.requested_range())?;
        block.export(new)
    }

    /// `None` if the token is not this block's, or the block is gone.
    pub fn lend(&'static self, block: &Block, token: Token) -> Result<Option<Imported>> {
        let lease = block.uses.export.as_ref().and_then(|export| export.lease(token));
        if lease.is_none() || self.notice_reset()? {
            return Ok(None);
        }
        let scope = DriverScope::enter(block.context)?;
        let mut supply = self.supply.lock();
        if block.heap.lock().blocks.is_asleep(block.address) {
            return Err(Error::new(POOL_ERROR_NOT_NOW, "the block is asleep: wake its heap first"));
        }
        let (backing, offset) = supply.pages.backing(block.requested_range(), scope.guards())?;
        Ok(Some(Imported {
            size: block.label.requested,
            backing,
            offset,
            device: self,
            context: block.context,
            lease,
        }))
    }
}

impl Imported {
    /// Gives `keep` the way to make a descriptor of one of its pages. The supply is locked first, since
    /// `keep` may lock out forks.
    pub fn descriptor<T>(
        &self,
        page: &ImportedPage,
        keep: impl FnOnce(&dyn Fn() -> Result<OwnedFd>) -> Result<T>,
    ) -> Result<T> {
        let (_entered, supply) = (self.context.enter()?, self.device.supply.lock());
        keep(&|| supply.pages.descriptor(page))
    }
}

impl Drop for Imported {
    /// If the block has been freed, this may give its bytes back to the heap.
    fn drop(&mut self) {
        self.lease = None;
        if !std::thread::panicking() {
            self.device.apply_graph_ends(&self.device.supply.lock());
        }
    }
}
