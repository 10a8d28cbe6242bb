//! Mapping and unmapping a heap's views, with the supply locked.
//!
//! Each view has a reservation of its own. Invariant: a page leaves a view only when the host has seen
//! the end of all work on that page, or of all work through that view.

use std::ops::Range;

use super::index;
use super::supply::PageSupply;
use crate::blocks::View;
use crate::error::Result;
use crate::heap::Heap;
use crate::{order, tuning};

impl PageSupply {
    /// Maps the pages at `homes` side by side, and gives the address, unless none can be reserved. The
    /// view is closed, so unless its caller opens it, what was mapped is soon dropped.
    pub fn map_view(
        &mut self,
        heap: &'static Heap,
        homes: &[Range<u64>],
        unit: u64,
    ) -> Result<Option<u64>> {
        let size = homes.iter().map(|page| page.end - page.start).sum();
        let Ok(range) = self.pages.reserve(&heap.pages, size, size, unit) else { return Ok(None) };
        index::add(heap, range.clone());
        let (mut address, mut mapped) = (range.start, 0);
        let result = homes.iter().try_for_each(|page| {
            self.pages.alias(page.start, address)?;
            (address, mapped) = (address + (page.end - page.start), mapped + 1);
            Ok(())
        });
        heap.lock().blocks.add_view(range.start, homes.to_vec(), mapped);
        result.and_then(|()| self.pages.grant(range.clone())).map(|()| Some(range.start))
    }

    /// Unmaps from every view a page on which all work has finished.
    pub fn unmap_from_views(&mut self, heap: &Heap, home: u64) -> Result<()> {
        let aliases = heap.lock().blocks.aliases_of(home);
        aliases.into_iter().try_for_each(|alias| self.unmap_alias(heap, (home, alias)))
    }

    fn unmap_alias(&mut self, heap: &Heap, (home, alias): (u64, u64)) -> Result<()> {
        self.pages.unmap(alias)?;
        heap.lock().blocks.remove_alias(home, alias);
        Ok(())
    }

    /// Gives back the closed views that nothing uses any more. What fails is tried again next time.
    pub fn drop_finished_views(&mut self, heap: &Heap) -> Result<()> {
        if self.keeps_idle_addresses() {
            return Ok(());
        }
        let finished: Vec<_> = {
            let blocks = &heap.lock().blocks;
            let unused = blocks.unused_views();
            let finished =
                unused.filter(|view| view.fences.iter().all(|&fence| order::is_complete(fence)));
            finished.map(|view| (view.address, blocks.mapped_in(view))).collect()
        };
        for (address, mapped) in finished {
            mapped.into_iter().try_for_each(|pair| self.unmap_alias(heap, pair))?;
            self.pages.unreserve(address)?;
            index::remove(heap, address);
            heap.lock().blocks.remove_view(address);
        }
        Ok(())
    }

    /// Whether a heap may have another view. Views that have no block and no graph take a bounded
    /// number of mappings and at most `addresses`. Past that they close, and have to finish first.
    pub fn has_room_for_view(&mut self, heap: &Heap, addresses: u64) -> Result<bool> {
        let has_room = || {
            let is_spare = |view: &&View| {
                view.blocks == 0
                    && !view.fences.iter().any(|fence| order::timeline(fence.timeline).is_graph())
            };
            let (pages, bytes) = (heap.lock().blocks.views().filter(is_spare))
                .fold((0, 0), |(pages, bytes), view| {
                    (pages + view.page_count(), bytes + view.size)
                });
            pages < tuning::spare_mappings() as usize && bytes < addresses
        };
        // The oldest go first, so that a loop keeps as many of its views as it can.
        let mut kept = tuning::open_views() as usize;
        while !has_room() {
            if kept == 0 {
                return Ok(false);
            }
            kept /= 2;
            heap.lock().blocks.close_old_views(kept);
            self.drop_finished_views(heap)?;
        }
        Ok(true)
    }
}
