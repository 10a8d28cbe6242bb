//! One attempt at a miss: setting the planner's rules, planning, and carrying the plan out.
//!
//! The supply is locked throughout. Invariant: an attempt that fails has put every node back.

use super::claim::Claim;
use super::{Attempt, Growth, Miss};
use crate::blocks::NodeId;
use crate::config::units::GIB;
use crate::device::supply::{Mapping, PageSupply};
use crate::driver::{code, memory};
use crate::error::Result;
use crate::fence::{NOBODY, TimelineId};
use crate::heap::planner::{Moves, Obstacle, Offered, Plan, Rules, plan, plan_whole};
use crate::heap::{Heap, HeapState, Placement, Request};
use crate::log::log;
use crate::order::StreamState;
use crate::pages::is_mapping_trouble;
use crate::tuning;

impl Miss<'_> {
    /// The most bytes that were or will now be used on the device.
    pub(super) fn peak(&self) -> u64 {
        (self.device.used_bytes() + self.request.size).max(self.device.peak_used_since_trim())
    }

    /// The bytes that the device may still take from the driver.
    pub(super) fn room(&self, growth: Growth) -> u64 {
        let most = match growth {
            Growth::None => 0,
            Growth::Modest => {
                let cap = (self.peak() as f64 * tuning::growth_cap()) as u64 + GIB;
                cap.min(self.capacity.saturating_sub(self.config.headroom))
            }
            Growth::Full => self.capacity,
        };
        most.min(self.device.limit(self.config)).saturating_sub(self.device.held_bytes())
    }

    /// The owners whose free blocks in `heap` an attempt may use, sorted.
    pub(super) fn usable_owners(&self, heap: &Heap, attempt: Attempt) -> Result<Vec<TimelineId>> {
        let mut owners = vec![NOBODY, self.request.owner];
        owners.extend(
            self.before_capture.iter().filter(|_| self.claims_unfinished).map(|own| own.id),
        );
        if attempt.waits && (self.claims_unfinished || self.may_wait()?) {
            owners.extend(self.streams_to_wait_for(heap, attempt.growth == Growth::Full));
        }
        owners.sort_unstable();
        owners.dedup();
        Ok(owners)
    }

    fn rules(&self, supply: &PageSupply, attempt: Attempt) -> Result<Rules> {
        let Request { space, owner, align, .. } = self.request;
        let usable_owners = self.usable_owners(self.heap, attempt)?;
        let held = supply.pages.held();
        let above = |bytes: u64, share: f64| ((bytes as f64 * share) as u64).saturating_sub(held);
        let may_move = supply.retiring.len() < tuning::retiring_cap() as usize
            && supply.mapping != Mapping::Fails;
        let page = self.config.page(space);
        let holes = self.heap.lock().blocks.hole_count(space.0);
        let most = self.capacity.min(self.device.limit(self.config));
        let stranded = (holes * page) as f64 / most.max(1) as f64;
        Ok(Rules {
            space,
            align,
            owner,
            owner_is_graph: matches!(self.stream.state, StreamState::Capturing { .. })
                && owner != NOBODY,
            usable_owners,
            small_page: self.config.small_page,
            large_page: page,
            long_run: ((stranded * tuning::hole_price()) as u64).saturating_mul(page),
            moves: if may_move { attempt.moves } else { Moves::None },
            room: if self.maps(supply) { self.room(attempt.growth) } else { 0 },
            large_room: above(most, tuning::large_pages_until()),
            slack: above(self.peak(), tuning::slack()),
            offered: Offered::default(),
            heap_room: self.heap_room(),
            thorough: attempt.growth == Growth::Full,
        })
    }

    pub(super) fn plan(
        &self,
        state: &HeapState,
        supply: &PageSupply,
        rules: &Rules,
    ) -> std::result::Result<Plan, Obstacle> {
        let request = &self.request;
        match request.placement {
            Placement::Shared => {
                let pages = |range| supply.pages.inside(range).collect();
                let plan = plan(&state.blocks, &pages, request.size, rules)?;
                let is_stale = state.stale.contains_key(&plan.window.start);
                if is_stale { Err(Obstacle::Memory(request.size)) } else { Ok(plan) }
            }
            Placement::Whole => plan_whole(&state.blocks, request, rules),
            Placement::Exact => Err(Obstacle::Addresses),
        }
    }

    /// One attempt. It gives a claimed node, or notes what it was short of.
    pub(super) fn attempt(
        &mut self,
        supply: &mut PageSupply,
        attempt: Attempt,
    ) -> Result<Option<NodeId>> {
        let Self { device, heap, request, .. } = *self;
        self.short = request.padded();
        let mut rules = self.rules(supply, attempt)?;
        let mut offers = self.gather_offers(supply, &rules, attempt)?;
        rules.offered = offers.count(&rules);
        let mut state = heap.lock();
        let planned = self.plan(&state, supply, &rules);
        let claimed = planned.map(|plan| Claim::new(heap, &mut state.blocks, plan, &mut offers));
        drop(state);
        let idle_heaps = offers.give_back_unused();
        let mut claim = match claimed {
            Ok(claim) => claim,
            Err(_) if !self.maps(supply) => return self.find_slab(supply, attempt.growth),
            Err(Obstacle::Addresses) if attempt.growth == Growth::None => return Ok(None),
            Err(Obstacle::Addresses) => {
                self.reserve(supply)?;
                return self.attempt(supply, attempt);
            }
            Err(Obstacle::Memory(bytes)) => {
                self.short = bytes;
                return Ok(None);
            }
        };
        self.release_before_growing(supply, &idle_heaps, claim.new_bytes);

        let held = supply.pages.held();
        let mapped = claim.map(&mut supply.pages);
        let trouble = mapped.as_ref().is_err_and(is_mapping_trouble);
        // The wait is last, since it cannot be taken back.
        let prepared = mapped.and_then(|()| self.order_after(claim.fences()));
        if let Ok(true) = prepared {
            let (created, moved) = claim.pages();
            log!(debug, device = device.number, bytes = request.requested, created, moved, "miss");
            let node = claim.commit(supply, self.stream.bound);
            // The block is served. What cannot be unmapped now stays retiring.
            let _ = device.unmap_retired(supply);
            return Ok(Some(node));
        }
        let reached = supply.pages.held().max(held);
        claim.roll_back(supply);
        let unmapped = device.unmap_retired(supply);
        // A device that is broken, and not merely unable to map, fails this too.
        if let (Err(error), true) = (&prepared, trouble)
            && memory::free_bytes().is_ok()
        {
            log!(warn, device = device.number, "using slabs, which cannot move: {error}");
            supply.mapping = Mapping::Fails;
            return self.attempt(supply, attempt);
        }
        self.note_refusal(supply, prepared, reached).and(unmapped).map(|()| None)
    }

    /// Takes the driver's "out of memory" as news about the device: others use it too, and its
    /// page tables need memory of their own. `reached` is what was held at that moment.
    pub(super) fn note_refusal<T>(
        &mut self,
        supply: &mut PageSupply,
        result: Result<T>,
        reached: u64,
    ) -> Result<()> {
        match result {
            Err(error) if error.is(code::OUT_OF_MEMORY) => {
                // A large page may have been too much where a small one is not.
                let may_remain = self.config.large_page - self.config.small_page;
                let may_remain = if self.refusal.is_none() { may_remain } else { 0 };
                self.capacity = self.capacity.min(reached + may_remain);
                (self.refusal, self.least_capacity) = (Some(error), 0);
                supply.estimate_is_low = false;
                Ok(())
            }
            result => result.map(drop),
        }
    }
}
