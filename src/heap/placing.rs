//! Choosing a free block for a request, with no wait and no driver call.
//!
//! Best fit decides, except where a block would pin memory far larger than itself. Such a request is
//! kept *apart*: it misses, and gets a page or a slab of its own while that can be afforded.
//!
//! Invariant: what it claims is the request's own or ownerless.

use std::sync::atomic::Ordering::Relaxed;

use super::planner::{IdleRuns, InView, in_mapped_view};
use super::request::{Placement, Request, Space, shared_slab};
use super::state::HeapState;
use crate::blocks::{NodeId, State};
use crate::config::units::MIB;
use crate::fence::NOBODY;
use crate::tuning;

/// Free blocks of an owner that are looked at when its best fit is passed over.
const ALTERNATIVES: usize = 64;

impl HeapState {
    #[inline(always)]
    pub fn take(&mut self, request: &Request) -> Option<NodeId> {
        self.take_from(request, |state, run| !state.would_pin(run, request))
    }

    /// The same, even if the block then pins what it was to be kept apart from.
    pub fn take_anywhere(&mut self, request: &Request) -> Option<NodeId> {
        self.take_from(request, |_, _| true)
    }

    /// Whether `take` has passed over a free block that fits.
    pub fn keeps_apart(&self, request: &Request) -> bool {
        let Request { space, owner, placement, .. } = *request;
        let best = || self.blocks.best_fit(space.0, owner, request.padded());
        placement == Placement::Shared && best().is_some_and(|run| self.would_pin(run, request))
    }

    /// Whether it is for pages, and is far smaller than the blocks that the heap has lately grown for.
    #[inline(always)]
    pub fn is_middle(&self, request: &Request) -> bool {
        request.space == Space::LARGE
            && request.size <= self.largest_middle.max(tuning::middle_mib() as u64 * MIB)
    }

    /// Notes that pages were created for a block.
    pub fn note_growth(&mut self, request: &Request) {
        if request.space == Space::LARGE {
            self.grows_by_need = true;
            let far_smaller = (request.size / tuning::middle_ratio() as u64)
                .min(tuning::largest_middle_mib() as u64 * MIB);
            self.largest_middle = far_smaller
                .max(self.largest_middle - self.largest_middle / tuning::middle_memory() as u64);
        }
    }

    #[inline(always)]
    pub fn grows_to_new_peak(&self, size: u64) -> bool {
        self.grows_by_need && self.passes_peak(size)
    }

    /// While a heap grows to a new peak, each new page is filled as soon as it is made. If large and middle
    /// blocks shared those, the middle ones would lie in every page, and keep them all if they live longer.
    #[inline(always)]
    pub fn would_pin(&self, run: NodeId, request: &Request) -> bool {
        let is_others_newest = request.space == Space::LARGE
            && self.blocks.is_beside_hole(run, self.is_middle(request));
        (is_others_newest && self.grows_to_new_peak(request.size))
            || (self.guards_slabs && self.is_in_far_larger_slab(run, request.size))
    }

    #[inline(never)]
    fn is_in_far_larger_slab(&self, run: NodeId, size: u64) -> bool {
        let most = size
            .saturating_mul(tuning::pinning_ratio() as u64)
            .max(shared_slab(self.shared.settings));
        self.blocks.slab_size(run).is_some_and(|slab| slab > most)
    }

    /// A limit that was set below what is held leaves cached blocks that are larger than it.
    #[inline(always)]
    fn is_within_limits(&self, request: &Request) -> bool {
        request.size <= self.limit.min(self.shared.largest_block.load(Relaxed))
    }

    #[inline(always)]
    fn take_from(
        &mut self,
        request: &Request,
        suits: impl Fn(&Self, NodeId) -> bool,
    ) -> Option<NodeId> {
        let Request { space, owner, size, align, .. } = *request;
        if !self.is_within_limits(request) {
            return None;
        }
        match request.placement {
            Placement::Shared if self.stale.is_empty() => {
                let mut run = self.blocks.best_fit(space.0, owner, request.padded())?;
                if !suits(self, run) {
                    run = self.next_best_fit(request)?;
                }
                if self.several_streams && self.is_anybodys(run, request) {
                    return Some(self.take_beside_its_stream(run, request));
                }
                // Middle blocks gather at the far end from large ones, in case they live longer.
                Some(self.blocks.cut_from(run, size, align, self.is_middle(request)))
            }
            Placement::Shared => self.take_off_stale_addresses(request),
            Placement::Whole => {
                let sizes = (size, request.largest_whole());
                let slab = self.blocks.best_uncut(space.0, &[owner, NOBODY], sizes, align)?;
                Some(self.blocks.carve(slab, self.blocks[slab].range()))
            }
            Placement::Exact => None,
        }
    }

    /// The smallest free blocks that fit, and that the request would not pin.
    fn alternatives(&self, request: &Request) -> impl Iterator<Item = NodeId> {
        let of = |owner| self.blocks.smallest_first(owner, request.space.0, request.padded());
        (of(request.owner).take(ALTERNATIVES).chain(of(NOBODY).take(ALTERNATIVES)))
            .filter(|&run| !self.would_pin(run, request))
    }

    #[cold]
    fn next_best_fit(&self, request: &Request) -> Option<NodeId> {
        self.alternatives(request).next()
    }

    /// Stream-bound memory stays with its stream, so only the other kind mixes.
    #[inline(always)]
    fn is_anybodys(&self, run: NodeId, request: &Request) -> bool {
        (request.space, request.bound_to) == (Space::LARGE, NOBODY)
            && self.blocks[run].fence().is_done()
    }

    /// One stream's blocks tend to die together. Best fit would scatter them over the holes among
    /// another's, so a block goes beside one of its own stream, or else where there is most room.
    #[inline(never)]
    fn take_beside_its_stream(&mut self, best: NodeId, request: &Request) -> NodeId {
        let (blocks, stream) = (&self.blocks, request.stream.number());
        let is_kin = |id: Option<NodeId>| {
            id.is_some_and(|id| {
                blocks[id].state == State::Live && blocks[id].label().stream == stream
            })
        };
        let sides = |run: NodeId| (is_kin(blocks[run].before()), is_kin(blocks[run].after()));
        let mut run = best;
        for other in std::iter::once(best).chain(self.alternatives(request)) {
            if sides(other) != (false, false) {
                run = other;
                break;
            }
            run = std::cmp::max_by_key(other, run, |&run| blocks[run].size);
        }
        let high = match sides(run) {
            (true, false) if !blocks.is_beside_hole(run, true) => false,
            (false, true) => true,
            _ => self.is_middle(request),
        };
        self.blocks.cut_from(run, request.size, request.align, high)
    }

    /// Takes ever more than the request until a part of it starts at an address that is not stale.
    #[cold]
    fn take_off_stale_addresses(&mut self, request: &Request) -> Option<NodeId> {
        let Request { space, owner, size, align, .. } = *request;
        let mut spare = 0;
        loop {
            let run = self.blocks.best_fit(space.0, owner, request.padded() + spare)?;
            let first = self.blocks[run].address.next_multiple_of(align);
            let mut starts = (first..=first + spare).step_by(align as usize);
            if let Some(start) = starts.find(|start| !self.stale.contains_key(start)) {
                return Some(self.blocks.carve(run, start..start + size));
            }
            spare = (2 * spare).max(align);
        }
    }

    /// Claims an idle stretch of a view that is mapped already, for a request that no free block fits.
    #[cold]
    pub(super) fn take_in_view(&mut self, request: &Request) -> Option<NodeId> {
        let Request { space, owner, size, align, placement, .. } = *request;
        if (space, placement) != (Space::LARGE, Placement::Shared)
            || !self.is_within_limits(request)
            || size > self.blocks.free_bytes()
            || !self.blocks.views().any(|view| view.suits(size))
            || self.keeps_apart(request)
        {
            return None;
        }
        let owners = if owner == NOBODY { &[NOBODY][..] } else { &[owner, NOBODY] };
        let plan = in_mapped_view(
            &self.blocks,
            &IdleRuns::without(&self.blocks, owners, size, |run| self.would_pin(run, request)),
            size,
            align,
        )?;
        let InView::Mapped(view) = plan.view else { return None };
        Some(self.blocks.lend_parts(view + plan.block.start..view + plan.block.end, plan.lent))
    }
}
