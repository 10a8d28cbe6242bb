//! Taking addresses and slabs from the driver.

use super::Miss;
use super::attempt::{Growth, Reach};
use super::supply::Moves;
use crate::blocks::{ALIGNMENT, Merge, NodeId};
use crate::driver::memory;
use crate::error::Result;
use crate::fence::{Fence, NOBODY};
use crate::log::log;
use crate::pages::stale;
use crate::pool::Backing;
use crate::pool::request::{Cut, Kind, Request, Space};

impl Miss<'_> {
    /// Whether the request is served by mapped pages, and not by a slab.
    pub(super) fn maps(&self, backing: &Backing) -> bool {
        let Request { space, cut, .. } = self.request;
        self.shape.maps
            && space.kind() == Kind::Device
            && cut == Cut::Shared
            && self.least_reservation() < backing.refused_reservation
    }

    fn least_reservation(&self) -> u64 {
        self.request.padded().next_multiple_of(self.shape.page(self.request.space))
    }

    /// Adds addresses that are enough for the request, or notes that slabs must serve it.
    pub(super) fn reserve(&mut self, backing: &mut Backing) -> Result<()> {
        let (space, least) = (self.request.space, self.least_reservation());
        let page = self.shape.page(space);
        // Small blocks leave no long holes behind, so they need no spare addresses.
        let wanted = if space.is_small() {
            self.shape.reservation.min(self.shape.total)
        } else {
            self.shape.reservation
        };
        match backing.pages.reserve(wanted.next_multiple_of(page), least, page) {
            Ok(range) => {
                log!(
                    info,
                    device = self.pool.device,
                    bytes = range.end - range.start,
                    "reserved addresses"
                );
                let heap = &mut self.pool.state.lock().heap;
                let region = heap.add_region(space.0, range);
                if !space.is_small() {
                    heap.add_stamps(region, page);
                }
                heap.make_hole(region);
            }
            Err(error) => {
                // A device that is broken, and not merely short of addresses, fails this too.
                memory::free_bytes()?;
                log!(warn, device = self.pool.device, "using slabs, which cannot move: {error}");
                backing.refused_reservation = least;
            }
        }
        Ok(())
    }

    pub(super) fn add_slab(
        &mut self,
        backing: &mut Backing,
        growth: Growth,
    ) -> Result<Option<NodeId>> {
        let Request { requested, size, align, space, cut, .. } = self.request;
        let (room, page) = (self.room(backing, growth), self.shape.page(space));
        let rounded = size.next_multiple_of(self.shape.small_page);
        let bytes = match cut {
            Cut::Shared if rounded < page && page + align - ALIGNMENT <= room => page,
            Cut::Shared => rounded,
            Cut::Whole => self.request.whole(),
            Cut::Exact => requested,
        };
        self.short = (bytes + align - ALIGNMENT).saturating_sub(room);
        let managed = space.kind() == Kind::Managed;
        let start = match backing.pages.add_slab((bytes, align), managed, room, self.scope.proof())
        {
            Ok(Some(start)) => start,
            other => {
                self.short = self.short.max(if other.is_err() { bytes } else { 0 });
                let held = backing.pages.held();
                return self.refused(backing, other, held).map(|()| None);
            }
        };
        log!(debug, device = self.pool.device, bytes, "new slab");
        let mut state = self.pool.state.lock();
        if cut == Cut::Shared {
            state
                .stale
                .extend(stale::within(start + 1..start + bytes).into_iter().map(|at| (at, ())));
        }
        let heap = &mut state.heap;
        let node = heap.add_region(space.0, start..start + bytes.next_multiple_of(ALIGNMENT));
        if cut == Cut::Shared && size < bytes {
            let rest = heap.cut(node, start + size);
            heap.free(rest, Fence::DONE, Merge::Equals);
        }
        Ok(Some(node))
    }

    /// Once for each context, as much of `VMMPOOL_PREALLOCATE` as there is room for.
    pub(super) fn preallocate(&mut self, backing: &mut Backing) -> Result<()> {
        if backing.preallocated
            || self.request.cut != Cut::Shared
            || self.request.space.kind() != Kind::Device
        {
            return Ok(());
        }
        let (request, page) = (self.request, self.shape.small_page);
        let room =
            self.room(backing, Growth::Full).min(self.capacity.saturating_sub(self.shape.headroom));
        let size = self.shape.preallocate.next_multiple_of(page).min(room / page * page);
        if size > 0 {
            self.request = Request {
                requested: size,
                size,
                align: ALIGNMENT,
                space: Space::LARGE,
                owner: NOBODY,
                ..request
            };
            let found = self.attempt(
                backing,
                Reach { borrow: false, moves: Moves::None, growth: Growth::Full },
            );
            self.request = request;
            let heap = &mut self.pool.state.lock().heap;
            // Without stamps, the first stream to free a block beside it would own all of it.
            heap.start_stamping();
            if let Some(node) = found? {
                heap.free(node, Fence::DONE, Merge::Equals);
            }
        }
        backing.preallocated = true;
        Ok(())
    }
}
