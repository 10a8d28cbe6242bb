//! Taking addresses and slabs from the driver for a heap, with the supply locked.
//!
//! Invariant: a region is in the index of pointers before any block is cut from it.

use std::ops::Range;

use super::{Attempt, Growth, Miss, Place};
use crate::blocks::{ALIGNMENT, Merge, NodeId};
use crate::config::units::MIB;
use crate::device::index;
use crate::device::supply::{Mapping, PageSupply};
use crate::driver::memory;
use crate::error::Result;
use crate::fence::{Fence, NOBODY};
use crate::heap::{HeapState, Kind, Placement, Request, Space, shared_slab};
use crate::log::log;
use crate::pages::{NetworkSlab, stale};
use crate::tuning;

/// A process has addresses for only some 200 reservations of the default size. So a named heap
/// reserves this many times what it will hold, and at least this many pages, then more as it grows.
const NAMED_HEAP_SPARE: u64 = 8;
const NAMED_HEAP_PAGES: u64 = 32;
/// The bytes that share a stamp. Fewer would find finished memory sooner, and slow each free.
const STAMP_CELL: u64 = 16 * MIB;

impl Miss<'_> {
    /// Whether the request is served by mapped pages, and not by a slab.
    pub(super) fn maps(&self, supply: &PageSupply) -> bool {
        let Request { space, placement, .. } = self.request;
        self.config.maps
            && space.kind() == Kind::Device
            && placement == Placement::Shared
            && supply.mapping.may_reserve(self.least_reservation())
    }

    fn least_reservation(&self) -> u64 {
        self.request.padded().next_multiple_of(self.config.small_page)
    }

    /// Adds addresses that are enough for the request, or notes that slabs must serve it.
    pub(super) fn reserve(&mut self, supply: &mut PageSupply) -> Result<()> {
        let Self { device, config, heap, request: Request { space, .. }, .. } = *self;
        let (least, page) = (self.least_reservation(), config.small_page);
        let mut wanted = config.reservation;
        if space.is_small() {
            // Small blocks leave no long holes behind, so they need no spare addresses.
            wanted = wanted.min(config.total);
        }
        if !heap.is(device.default_heap) {
            let spare = NAMED_HEAP_SPARE * (heap.pages.held() + least);
            wanted = wanted.min(spare.max(NAMED_HEAP_PAGES * config.first_page(space)));
        }
        match supply.pages.reserve(&heap.pages, wanted.next_multiple_of(page), least, page) {
            Ok(range) => {
                log!(
                    info,
                    device = device.number,
                    bytes = range.end - range.start,
                    "reserved addresses"
                );
                index::add(heap, range.clone());
                let blocks = &mut heap.lock().blocks;
                let region = blocks.add_region(space.0, range, false);
                if !space.is_small() {
                    blocks.add_stamps(region, STAMP_CELL);
                }
                blocks.make_hole(region);
            }
            Err(error) => {
                // A device that is broken, and not merely short of addresses, fails this too.
                memory::free_bytes()?;
                log!(warn, device = device.number, "using slabs, which cannot move: {error}");
                supply.mapping = Mapping::RefusedFrom(least);
            }
        }
        Ok(())
    }

    /// Gives a block that is kept apart a page or a slab of its own, if that can be afforded.
    pub(super) fn grow_apart(
        &mut self,
        supply: &mut PageSupply,
        waits: bool,
    ) -> Result<Option<NodeId>> {
        if self.maps(supply) {
            return self
                .attempt(supply, Attempt { waits, place: Place::Home, growth: Growth::Modest });
        }
        let (held, allowed) = (supply.pages.held(), self.peak() as f64 * tuning::slabs_apart());
        let is_allowed = supply.slabs_apart < allowed as u64;
        let found = if is_allowed { self.find_slab(supply, Growth::Full)? } else { None };
        supply.slabs_apart += supply.pages.held().saturating_sub(held);
        // So many blocks are no mere survivors. They share the large slabs, until there is another.
        self.heap.lock().guards_slabs &= found.is_some();
        Ok(found)
    }

    pub(super) fn shared_slab(&self) -> u64 {
        let is_small = self.request.space.is_small();
        if is_small { self.config.small_page } else { shared_slab(self.device.settings) }
    }

    /// Claims the block in another heap's idle slab, or else in a new one.
    pub(super) fn find_slab(
        &mut self,
        supply: &mut PageSupply,
        growth: Growth,
    ) -> Result<Option<NodeId>> {
        if growth != Growth::None
            && let Some(node) = self.take_idle_slab(supply)?
        {
            return Ok(Some(node));
        }
        let Request { requested, size, align, placement, .. } = self.request;
        let (room, page) = (self.room(growth).min(self.heap_room()), self.shared_slab());
        let rounded = size.next_multiple_of(self.config.small_page);
        let bytes = match placement {
            Placement::Shared if rounded < page && page + align - ALIGNMENT <= room => page,
            Placement::Shared => rounded,
            Placement::Whole => self.request.whole(),
            Placement::Exact => requested,
        };
        self.short = (bytes + align - ALIGNMENT).saturating_sub(room);
        if self.short == 0 {
            self.release_before_growing(supply, &self.heaps_with_idle(1), bytes);
        }
        let start = match self.new_slab(supply, bytes, room) {
            Ok(Some(start)) => start,
            other => {
                self.short = self.short.max(if other.is_err() { bytes } else { 0 });
                let held = supply.pages.held();
                return self.note_refusal(supply, other, held).map(|()| None);
            }
        };
        log!(debug, device = self.device.number, bytes, "new slab");
        Ok(Some(
            self.add_slab_region(start..start + bytes.next_multiple_of(ALIGNMENT), Fence::DONE),
        ))
    }

    /// `None` if that takes more than `room`.
    fn new_slab(&mut self, supply: &mut PageSupply, bytes: u64, room: u64) -> Result<Option<u64>> {
        let (kind, align, heap) = (self.request.space.kind(), self.request.align, &self.heap.pages);
        if kind == Kind::Network && self.config.maps {
            match supply.pages.add_network_slab(heap, (bytes, align), room)? {
                NetworkSlab::At(start) => return Ok(Some(start)),
                NetworkSlab::Short(short) => {
                    self.short = short;
                    return Ok(None);
                }
                NetworkSlab::Unmappable => {}
            }
        }
        supply.pages.add_slab(
            heap,
            (bytes, align),
            kind == Kind::Managed,
            room,
            self.scope.guards(),
        )
    }

    /// Adds a slab to the heap, and claims the block at its start. The rest is free under `fence`.
    pub(super) fn add_slab_region(&self, slab: Range<u64>, fence: Fence) -> NodeId {
        let Request { size, space, placement, .. } = self.request;
        index::add(self.heap, slab.clone());
        let mut state = self.heap.lock();
        let node = state.blocks.add_region(space.0, slab.clone(), true);
        if placement == Placement::Shared {
            state.guards_slabs |= slab.end - slab.start > self.shared_slab();
            state
                .stale
                .extend(stale::within(slab.start + 1..slab.end).into_iter().map(|at| (at, ())));
            if slab.start + size < slab.end {
                let rest = state.blocks.cut(node, slab.start + size);
                state.blocks.free(rest, fence, Merge::Equals);
            }
        }
        node
    }

    /// Once for each context, as much of `VMMPOOL_PREALLOCATE` as there is room for. It goes to the
    /// default heap, from which it passes to others.
    pub(super) fn preallocate(&mut self, supply: &mut PageSupply) -> Result<()> {
        let Self { heap, request, config, .. } = *self;
        if supply.preallocated
            || request.placement != Placement::Shared
            || request.space.kind() != Kind::Device
        {
            return Ok(());
        }
        let room = self.room(Growth::Full).min(self.capacity.saturating_sub(config.headroom));
        let page = config.small_page;
        let size = config.preallocate.next_multiple_of(page).min(room / page * page);
        if size > 0 {
            let (space, default_heap) = (Space::LARGE, self.device.default_heap);
            self.request = Request {
                requested: size,
                size,
                align: ALIGNMENT,
                space,
                owner: NOBODY,
                ..request
            };
            self.heap = default_heap;
            let found = self.attempt(
                supply,
                Attempt { waits: false, place: Place::Home, growth: Growth::Full },
            );
            (self.heap, self.request) = (heap, request);
            let HeapState { blocks, grows_by_need, guards_slabs, .. } = &mut *default_heap.lock();
            (*grows_by_need, *guards_slabs) = (false, false);
            // Without stamps, the first stream to free a block beside it would own all of it.
            blocks.start_stamping();
            if let Some(node) = found? {
                blocks.free(node, Fence::DONE, Merge::Equals);
            }
        }
        supply.preallocated = true;
        Ok(())
    }
}
