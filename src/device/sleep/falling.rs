//! The steps of a sleep on one device.
//!
//! Invariant: until the commit, every page still has its memory, so mapping it again undoes everything.

use std::collections::BTreeSet;
use std::ops::Range;

use super::{Locked, SleepOptions, Sleepers};
use crate::abi::POOL_ERROR_OUT_OF_MEMORY;
use crate::blocks::{IN_VIEW, State, overlaps};
use crate::config::units::Shown;
use crate::device::sleeping::{Chunk, pack};
use crate::device::supply::{DriverScope, PageSupply};
use crate::device::{Device, Extent};
use crate::driver::code;
use crate::error::{Error, Result};
use crate::heap::planner::PageSizes;
use crate::heap::{Heap, HeapState};
use crate::log::log;
use crate::order;

impl Device {
    /// Waits for all work, and gives back what is idle.
    pub(super) fn settle(&self, which: Sleepers) -> Result<()> {
        let heaps = self.heaps_among(which);
        let (Some(context), Some(first)) = (self.living_context()?, heaps.first()) else {
            return Ok(());
        };
        self.count_stall(first);
        order::synchronize(context, &self.fenced_devices())?;
        heaps.into_iter().try_for_each(|heap| self.trim_extent(Extent::Heap(heap), 0))
    }
}

/// The homes of a heap's pages, but for those that another process has, and old addresses.
fn pages_of(supply: &PageSupply, heap: &Heap, state: &HeapState) -> BTreeSet<u64> {
    let starts = state.blocks.regions().map(|first| state.blocks[first].address);
    let homes =
        starts.flat_map(|start| supply.pages.starts_in(start..state.blocks.region_end(start)));
    let mut homes: BTreeSet<_> = homes.filter(|&home| !supply.pages.is_imported(home)).collect();
    supply
        .retiring
        .iter()
        .filter(|page| page.heap.is(heap))
        .for_each(|page| _ = homes.remove(&page.address));
    homes
}

impl Locked<'_> {
    pub(super) fn save_and_unmap(
        &mut self,
        options: SleepOptions,
        scope: &DriverScope,
    ) -> Result<()> {
        self.undo_sleep()?;
        for heap in self.device.heaps_among(self.which) {
            self.drop_spare_views(heap)?;
            let at = self.supply.sleeping.find_or_add(heap);
            let contents = self.mark_falling(at, options.unsaved);
            self.empty_pages(at, if options.discards { Vec::new() } else { contents }, scope)?;
        }
        Ok(())
    }

    /// A wake would have to map them again.
    fn drop_spare_views(&mut self, heap: &Heap) -> Result<()> {
        heap.lock().blocks.close_old_views(0);
        self.supply.gives_way = true;
        let dropped = self.supply.drop_finished_views(heap);
        self.supply.gives_way = false;
        dropped
    }

    /// Takes the heap's pages that are awake out of use, and gives the contents on them.
    fn mark_falling(&mut self, at: usize, unsaved: &[u64]) -> Vec<Range<u64>> {
        let heap = self.supply.sleeping.heaps[at].heap;
        let state = &mut *heap.lock();
        let homes = pages_of(&self.supply, heap, state);
        let PageSupply { pages, sleeping, .. } = &mut *self.supply;
        let sleeper = &mut sleeping.heaps[at];
        if let Some(graphs) = state.graphs.as_mut().filter(|_| sleeper.asleep.is_empty()) {
            graphs.slept_with = graphs.sleeps_with;
        }
        sleeper.falling = &homes - &sleeper.asleep;
        state.set_asleep(sleeper.ranges(pages));
        let falling = sleeper.falling.iter().filter_map(|&home| pages.page_at(home));
        // One copy may not cross from a reservation into the next.
        let (falling, contents) = (pages.runs(falling), state.contents_except(unsaved));
        falling.into_iter().flat_map(|run| overlaps(&contents, run)).collect()
    }

    /// Saves the contents and unmaps the falling pages. While one buffer is being filled, the last
    /// one's pages are unmapped and the next one is pinned.
    fn empty_pages(
        &mut self,
        at: usize,
        contents: Vec<Range<u64>>,
        scope: &DriverScope,
    ) -> Result<()> {
        let (PageSupply { pages, sleeping, .. }, relaxed) = (&mut *self.supply, scope.guards().1);
        let mut mapped = pages.addresses_of(sleeping.heaps[at].falling.iter().copied());
        let bytes = contents.iter().map(|range| range.end - range.start).sum();
        for (pieces, size) in pack(contents.into_iter()) {
            let (stream, start) = (sleeping.stream(scope.guards())?, pieces[0].0.start);
            let buffer =
                sleeping.heaps[at].buffer(size, relaxed).map_err(|error| unpinned(error, bytes))?;
            let copy = |(piece, offset): &(_, u64)| buffer.save(*offset, piece, stream);
            let copied =
                sleeping.finish_copies(relaxed).and_then(|()| pieces.iter().try_for_each(copy));
            sleeping.heaps[at].saving.push(Chunk { buffer, pieces });
            copied?;
            let unsaved = mapped.split_off(&pages.page_at(start).map_or(start, |page| page.start));
            let saved = std::mem::replace(&mut mapped, unsaved);
            pages.unmap_together(saved.into_values().flatten().collect())?;
        }
        if bytes > 0 {
            sleeping.finish_copies(relaxed)?;
        }
        pages.unmap_together(mapped.into_values().flatten().collect())
    }

    /// `None` if no page is falling asleep here.
    pub(super) fn release_one(&mut self) -> Option<Result<()>> {
        let heaps = &self.supply.sleeping.heaps;
        let &home = self.chosen().into_iter().find_map(|at| heaps[at].falling.first())?;
        Some(self.supply.pages.release_for_sleep(home))
    }

    /// A page that the driver will not release stays held until a later sleep or trim.
    pub(super) fn commit_sleep(&mut self, options: SleepOptions) {
        // A heap that has no memory left may still have buffers.
        let sleepers = self.supply.sleeping.heaps.iter_mut();
        for sleeper in sleepers.filter(|each| self.which.include(each.heap)) {
            sleeper.keeps_buffers = options.keeps_buffers;
        }
        for at in self.chosen() {
            let PageSupply { pages, sleeping, .. } = &mut *self.supply;
            let sleeper = &mut sleeping.heaps[at];
            sleeper.saved.append(&mut sleeper.saving);
            for home in std::mem::take(&mut sleeper.falling) {
                if let Err(error) = pages.release_for_sleep(home) {
                    log!(
                        warn,
                        device = self.device.number,
                        "a sleeping page is still held: {error}"
                    );
                }
                sleeper.asleep.insert(home);
            }
            self.enlarge_pages(at);
        }
    }

    /// Pages shrink as a device fills, and each costs calls in every sleep and wake. Those inside one
    /// block strand nothing while it lives, so they come back larger.
    fn enlarge_pages(&mut self, at: usize) {
        let Ok(config) = self.device.config() else { return };
        if config.page_size.is_some() {
            return;
        }
        let most = config.total.min(self.device.limit(config));
        let PageSupply { pages, sleeping, .. } = &mut *self.supply;
        let sleeper = &mut sleeping.heaps[at];
        let state = sleeper.heap.lock();
        let sizes = PageSizes::woken(most.min(state.limit), config.small_page);
        let at_home = state.blocks.walk().filter(|node| node.space != IN_VIEW);
        for block in at_home.filter(|node| node.state == State::Live && node.size > sizes.granule) {
            pages.cut_again(block.range(), &mut sleeper.asleep, |bytes| sizes.next(bytes));
        }
    }

    /// Maps the falling pages again. Those of a heap for which that fails stay falling.
    pub(super) fn undo_sleep(&mut self) -> Result<()> {
        let mut result = Ok(());
        for at in self.chosen() {
            let PageSupply { pages, sleeping, .. } = &mut *self.supply;
            let sleeper = &mut sleeping.heaps[at];
            if sleeper.falling.is_empty() {
                continue;
            }
            sleeper.spare.extend(sleeper.saving.drain(..).map(|chunk| chunk.buffer));
            let addresses = pages.addresses_of(sleeper.falling.iter().copied());
            let mapped = pages.map_again(addresses.into_values().flatten().collect());
            // A copy that is still pending reads blocks which the caller may now write.
            let finished = DriverScope::enter(self.context)
                .and_then(|scope| sleeping.finish_copies(scope.guards().1));
            let (undone, sleeper) = (mapped.and(finished), &mut sleeping.heaps[at]);
            if undone.is_ok() {
                sleeper.falling.clear();
                sleeper.heap.lock().set_asleep(sleeper.ranges(pages));
            }
            result = result.and(undone);
        }
        result
    }
}

fn unpinned(error: Error, bytes: u64) -> Error {
    if !error.is(code::OUT_OF_MEMORY) {
        return error;
    }
    let message = format!(
        "out of host memory: {} cannot be pinned for a sleeping heap's contents. Free some, or discard \
         what can be made again",
        Shown(bytes)
    );
    Error::new(POOL_ERROR_OUT_OF_MEMORY, message)
}
