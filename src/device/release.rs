//! Giving pages, slabs and addresses back to the driver, with the supply locked.
//!
//! Invariant: an address is unmapped only once the host has seen its fence complete. An unmap does
//! not wait for running work, so nothing less will do.

use super::supply::{DriverScope, PageSupply, RetiringPage};
use super::{Device, Extent, index};
use crate::blocks::{Merge, NodeId};
use crate::error::Result;
use crate::fence::{Fence, NOBODY};
use crate::heap::{Heap, HeapState, Space};
use crate::log::log;
use crate::order;

#[derive(Clone, Copy)]
pub struct PageOrSlab {
    pub start: u64,
    pub is_slab: bool,
}

/// Which of the ownerless pages and slabs may go.
#[derive(Clone, Copy)]
pub struct Releasable<'a> {
    pub heaps: &'a [&'static Heap],
    pub spaces: &'a [Space],
    pub may_go: &'a dyn Fn(PageOrSlab) -> bool,
}

impl<'a> Releasable<'a> {
    pub fn all_of(heaps: &'a [&'static Heap]) -> Self {
        Self { heaps, spaces: &Space::ALL, may_go: &|_| true }
    }
}

/// What a release has claimed. Its pages are among the retiring ones.
#[derive(Default)]
pub(super) struct Claimed {
    bytes: u64,
    slabs: Vec<(&'static Heap, NodeId, u64)>,
}

impl Device {
    /// Unmaps the old addresses and the closed views that have finished. What fails is tried again next time.
    pub(super) fn unmap_retired(&self, supply: &mut PageSupply) -> Result<()> {
        // Thousands in a row may wait for the same fence.
        let mut pending = None;
        let is_due = |&mut RetiringPage { fence, .. }: &mut RetiringPage| {
            let due = pending != Some(fence) && order::is_complete(fence);
            pending = if due { pending } else { Some(fence) };
            due
        };
        let due: Vec<_> = supply.retiring.extract_if(.., is_due).collect();
        let mut result = Ok(());
        for page @ RetiringPage { heap, node, address, .. } in due {
            let in_views = supply.unmap_from_views(heap, address);
            if let Err(error) = in_views.and_then(|()| supply.pages.unmap(address)) {
                supply.retiring.push(page);
                result = Err(error);
                continue;
            }
            let mut state = heap.lock();
            *page.count(&mut state) -= state.blocks[node].size;
            let hole = state.blocks.make_hole(node);
            // A space keeps its only hole, so that a trim does not cost the next miss more.
            let has_another = state.blocks.hole_count(state.blocks[hole].space) > 1;
            if state.blocks[hole].is_whole_region() && has_another {
                drop(state);
                result = result.and(supply.unreserve(heap, hole));
            }
        }
        for heap in self.heaps_in(Extent::Device) {
            result = result.and(supply.drop_finished_views(heap));
        }
        result.and(supply.pages.release_unmapped())
    }

    /// Gives back at least `bytes`, if there are as many. Says whether it found any.
    pub(super) fn release(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        which: Releasable,
        bytes: u64,
    ) -> Result<bool> {
        let mut claimed = Claimed::default();
        for &heap in which.heaps {
            if claimed.bytes < bytes {
                claim(supply, (heap, &mut heap.lock()), which, bytes, &mut claimed);
            }
        }
        self.release_claimed(supply, scope, claimed)
    }

    /// Says whether there was anything.
    pub(super) fn release_claimed(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        claimed: Claimed,
    ) -> Result<bool> {
        let mut result = Ok(());
        for (heap, node, start) in claimed.slabs {
            let removed = supply.pages.remove_slab(start, scope.guards());
            match removed {
                Ok(()) => {
                    index::remove(heap, start);
                    heap.lock().blocks.remove_region(node);
                }
                Err(_) => _ = heap.lock().blocks.free(node, Fence::DONE, Merge::Equals),
            }
            result = result.and(removed);
        }
        if claimed.bytes > 0 {
            log!(debug, device = self.number, bytes = claimed.bytes, "released");
        }
        result.and(self.unmap_retired(supply)).map(|()| claimed.bytes > 0)
    }

    /// Releases until `keep` bytes are held. A page that has changed heap stays held while its old address
    /// does, so one round may fall short.
    pub(super) fn release_down_to(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        (extent, keep): (Extent, u64),
        may_go: &dyn Fn(PageOrSlab) -> bool,
    ) -> Result<()> {
        // Named heaps go first, as the default one is the likeliest to need its memory again.
        let heaps: Vec<_> = self.heaps_in(extent).into_iter().rev().collect();
        let which = Releasable { may_go, ..Releasable::all_of(&heaps) };
        while self.held_in(extent) > keep
            && self.release(supply, scope, which, self.held_in(extent) - keep)?
        {}
        Ok(())
    }
}

/// Claims from one heap until there are `bytes` in all.
pub(super) fn claim(
    supply: &mut PageSupply,
    (heap, state): (&'static Heap, &mut HeapState),
    Releasable { spaces, may_go, .. }: Releasable,
    bytes: u64,
    claimed: &mut Claimed,
) {
    // The shortest runs first: long ones serve more sizes.
    let runs = spaces.iter().flat_map(|space| state.blocks.smallest_first(NOBODY, space.0, 1));
    for run in runs.collect::<Vec<_>>() {
        let range = state.blocks[run].range();
        if claimed.bytes >= bytes {
            break;
        }
        let slab =
            supply.pages.slab_at(range.start).filter(|_| state.blocks[run].is_whole_region());
        if let Some(size) = slab {
            if may_go(PageOrSlab { start: range.start, is_slab: true }) {
                claimed.slabs.push((heap, state.blocks.carve(run, range.clone()), range.start));
                claimed.bytes += size;
            }
            continue;
        }
        // From the top, since what is left below a cut keeps its id.
        for page in supply.pages.inside(range).rev().collect::<Vec<_>>() {
            if claimed.bytes < bytes && may_go(PageOrSlab { start: page.start, is_slab: false }) {
                claimed.bytes += page.end - page.start;
                let node = state.blocks.carve(run, page);
                supply.retire(heap, state, node, Fence::DONE);
            }
        }
    }
}
