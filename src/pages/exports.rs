//! What another process needs to reach a range of this device's addresses.
//!
//! Invariant: a page counts as imported for exactly as long as an `ImportedPage` of it lives.

use std::ops::Range;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use super::{PageId, Pages};
use crate::abi::{POOL_ERROR_NOT_SUPPORTED, POOL_ERROR_SHARING};
use crate::driver::{ContextGuard, LegacyHandle, Relaxed, ipc};
use crate::error::{Error, Result};

pub struct ImportedPage {
    pub id: PageId,
    pub size: u64,
}

/// The physical memory under a block.
pub enum Backing {
    /// In the order of their addresses.
    Pages(Vec<Arc<ImportedPage>>),
    Slab(PageId, LegacyHandle),
}

fn not_supported(why: &str) -> Error {
    Error::new(POOL_ERROR_NOT_SUPPORTED, format!("the block cannot be exported: {why}"))
}

impl Pages {
    /// The starts of the mappings that `range` touches. There are none in a plain slab.
    pub fn under(&self, range: Range<u64>) -> Vec<u64> {
        let Some(first) = self.page_at(range.start) else { return Vec::new() };
        self.starts_in(first.start..range.end).collect()
    }

    pub fn check_exportable(&self, block: Range<u64>) -> Result<()> {
        let pages = self.under(block.clone());
        if pages.is_empty() && self.slab_around(block.start)?.managed {
            return Err(not_supported("CUDA cannot share managed memory between processes"));
        }
        let can_export = |start| self.mapped[&self.mappings[start].page].abilities.export;
        pages.iter().all(can_export).then_some(()).ok_or_else(|| {
            not_supported(
                "this driver gives no file descriptors for pages. Use the fixed kind (in PyTorch, \
                 vmmpool.torch.fixed()), or set VMMPOOL_FIXED=1",
            )
        })
    }

    fn slab_around(&self, address: u64) -> Result<&super::slabs::Slab> {
        let slab = self.slabs.range(..=address).next_back().map(|(_, slab)| slab);
        slab.filter(|slab| address < slab.base + slab.size)
            .ok_or_else(|| Error::invalid_pointer(address))
    }

    /// What lies under an exportable block, and how far into that the block starts.
    pub fn backing(
        &mut self,
        block: Range<u64>,
        scope: (&ContextGuard, &Relaxed),
    ) -> Result<(Backing, u64)> {
        let starts = self.under(block.clone());
        let Some(&first) = starts.first() else {
            let slab = self.slab_around(block.start)?;
            let handle = ipc::export_plain(slab.base, scope)?;
            return Ok((Backing::Slab(slab.id, handle), block.start - slab.base));
        };
        let pages = starts.into_iter().map(|start| {
            let (id, page) = (self.mappings[&start].page, self.page_mut(start));
            let known = page.imported.upgrade();
            let imported = known.unwrap_or_else(|| Arc::new(ImportedPage { id, size: page.size }));
            page.imported = Arc::downgrade(&imported);
            imported
        });
        Ok((Backing::Pages(pages.collect()), block.start - first))
    }

    pub fn is_imported(&self, home: u64) -> bool {
        self.mapped[&self.mappings[&home].page].imported.strong_count() > 0
    }

    pub fn descriptor(&self, page: &ImportedPage) -> Result<OwnedFd> {
        let was_reset =
            || Error::new(POOL_ERROR_SHARING, "the handle is stale: its device was reset");
        ipc::export(self.mapped.get(&page.id).and_then(|page| page.handle).ok_or_else(was_reset)?)
    }
}
