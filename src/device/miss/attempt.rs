//! One attempt at a miss: setting the planner's rules, planning, and carrying the plan out.
//!
//! The supply is locked throughout. Invariant: an attempt that fails has put every node back.

use super::claim::Claim;
use super::{Attempt, Growth, Miss, Place, Reuse, Views};
use crate::blocks::NodeId;
use crate::config::When;
use crate::config::units::{GIB, MIB};
use crate::device::supply::{Mapping, PageSupply};
use crate::driver::{code, memory};
use crate::error::Result;
use crate::fence::{NOBODY, TimelineId};
use crate::heap::planner::{
    End, Fullness, IdleRuns, Obstacle, PageSizes, Plan, Rules, ViewPlan, ViewPrice, in_mapped_view,
    plan, plan_view, plan_whole,
};
use crate::heap::{Heap, HeapState, Placement, Request, Space};
use crate::log::log;
use crate::pages::is_mapping_trouble;
use crate::tuning;

impl Miss<'_> {
    /// The most bytes that were or will now be used on the device.
    pub(super) fn peak(&self) -> u64 {
        (self.device.used_bytes() + self.request.size).max(self.device.peak_used_since_trim())
    }

    /// Past this many held bytes, waiting for a stream is better than growing.
    pub(super) fn growth_cap(&self) -> u64 {
        (self.peak() as f64 * tuning::growth_cap()) as u64 + GIB
    }

    /// The bytes that the device may still take from the driver.
    pub(super) fn room(&self, growth: Growth) -> u64 {
        let most = match growth {
            Growth::None => 0,
            Growth::Slack | Growth::Modest => {
                self.growth_cap().min(self.capacity.saturating_sub(self.config.headroom))
            }
            Growth::Full => self.capacity,
        };
        most.min(self.device.limit(self.config)).saturating_sub(self.device.held_bytes())
    }

    /// The owners whose free blocks in `heap` an attempt may use, sorted.
    pub(super) fn usable_owners(&self, heap: &Heap, attempt: Attempt) -> Result<Vec<TimelineId>> {
        let mut owners = vec![NOBODY, self.request.owner];
        if attempt.waits && (self.claims_unfinished || self.may_wait()?) {
            owners.extend(self.streams_to_wait_for(heap, attempt.growth == Growth::Full));
        }
        match &self.reuse {
            Reuse::AtTheLast(Some(earlier)) if self.claims_unfinished => owners.push(earlier.id),
            Reuse::InGraphHeap(Some(also)) if heap.is(self.heap) => owners.push(also.id),
            Reuse::InGraphHeap(Some(also)) => owners.retain(|&owner| owner != also.id),
            _ => {}
        }
        owners.sort_unstable();
        owners.dedup();
        Ok(owners)
    }

    pub(super) fn page_sizes(&self, supply: &PageSupply) -> PageSizes {
        let Self { config, heap, request, .. } = *self;
        let of_heap = Fullness { held: heap.pages.held(), most: heap.lock().limit };
        let most = self.device_or_limit();
        let of_device = Fullness { held: supply.pages.held().max(self.peak()), most };
        let sizes = match config.page_size {
            _ if request.space.is_small() => PageSizes::all(config.small_page, config.small_page),
            Some(size) => PageSizes::all(size, config.small_page),
            None => PageSizes::of(request.size, of_heap, of_device, config.small_page)
                .within(self.room(Growth::Full).min(self.heap_room())),
        };
        let sizes = supply.crowding.page.map_or(sizes, |page| sizes.at_most(page));
        let sizes = match self.reuse.is_captured() && config.page_size.is_none() {
            true => PageSizes {
                least: sizes.at_most(tuning::captured_page_mib() as u64 * MIB).least,
                ..sizes
            },
            false => sizes,
        };
        // After a refusal the estimate cannot be trusted with a byte more than is needed.
        if self.refusal.is_some() { sizes.within(0) } else { sizes }
    }

    /// Sizes are kept apart so that whole pages fall idle and can be given up. Captured pages never
    /// are, so there it would only make the heap grow beside free memory.
    fn keeps_sizes_apart(&self) -> bool {
        !self.reuse.is_captured()
    }

    fn rules(&self, supply: &PageSupply, attempt: Attempt) -> Result<Rules> {
        let Request { space, owner, align, .. } = self.request;
        let most_needed = match attempt.growth {
            Growth::None => 0,
            Growth::Slack => (self.peak() + self.slack()).saturating_sub(supply.pages.held()),
            _ => u64::MAX,
        };
        let end = match attempt.growth {
            Growth::None | Growth::Full => End::Either,
            _ if !self.keeps_sizes_apart() => End::Either,
            _ if self.heap.lock().is_middle(&self.request) => End::High,
            _ => End::Low,
        };
        let spares_other_end = end == End::High
            || (end == End::Low && self.heap.lock().grows_to_new_peak(self.request.size));
        Ok(Rules {
            space,
            align,
            owner,
            usable_owners: self.usable_owners(self.heap, attempt)?,
            end,
            spares_other_end,
            sizes: self.page_sizes(supply),
            room: if self.maps(supply) { self.room(attempt.growth) } else { 0 },
            most_needed,
            offered: Vec::new(),
            heap_room: self.heap_room(),
            thorough: attempt.growth == Growth::Full,
        })
    }

    /// What may be held beyond the peak used before any effort goes into holding less.
    pub(super) fn slack(&self) -> u64 {
        let share = (self.peak() as f64 * (tuning::slack() - 1.0)) as u64;
        share.max(self.config.first_page(self.request.space))
    }

    fn uses_views(&self) -> bool {
        let Request { space, placement, align, .. } = self.request;
        (space, placement) == (Space::LARGE, Placement::Shared)
            && align <= self.config.small_page
            && self.device.settings.remap != When::Never
    }

    /// Whether a new view may be made for the request.
    pub(super) fn may_have_view(&self, supply: &mut PageSupply) -> Result<bool> {
        Ok(self.uses_views()
            && self.maps(supply)
            && !self.lacks_addresses
            && supply.has_room_for_view(self.heap, self.config.reservation.saturating_mul(2))?)
    }

    /// Views get dearer as they add up, so a rare peak costs no memory, and a loop soon stops
    /// calling the driver.
    fn view_price(&self, supply: &PageSupply) -> ViewPrice {
        if self.reuse.is_captured() {
            return ViewPrice { fixed: tuning::captured_page_mib() as u64 * MIB, per_page: 0 };
        }
        let each = (self.peak() as f64 / tuning::view_pages_per_peak()) as u64;
        ViewPrice { fixed: each.saturating_mul(supply.mapped_in_views), per_page: each }
    }

    pub(super) fn plan(
        &self,
        state: &HeapState,
        supply: &PageSupply,
        (rules, views): (&Rules, Views),
    ) -> std::result::Result<(Plan, Option<ViewPlan>), Obstacle> {
        let (request, blocks) = (&self.request, &state.blocks);
        let at_home = match (views, request.placement) {
            (Views::None, Placement::Shared) => plan(blocks, request.size, rules)?,
            (_, Placement::Whole) => plan_whole(blocks, request, rules)?,
            (_, Placement::Exact) => return Err(Obstacle::Addresses),
            (_, Placement::Shared) => {
                let wanted = if rules.thorough { u64::MAX } else { 2 * request.size };
                let spares = !rules.thorough && self.keeps_sizes_apart();
                let spared = |run| spares && state.would_pin(run, request);
                let idle = IdleRuns::without(blocks, &rules.usable_owners, wanted, spared);
                if let Some(view) = in_mapped_view(blocks, &idle, request.size, request.align) {
                    return Ok((Plan::default(), Some(view)));
                }
                let Views::NewAt(price) = views else { return Err(Obstacle::NoGain) };
                let memory = (&idle, &(|address| supply.pages.page_at(address)) as _);
                let (growth, view) = plan_view(blocks, memory, request.size, (rules, price))?;
                return Ok((growth, Some(view)));
            }
        };
        if request.placement == Placement::Shared && state.stale.contains_key(&at_home.window.start)
        {
            return Err(Obstacle::Memory { needed: request.size, short: request.size });
        }
        Ok((at_home, None))
    }

    /// One attempt. It gives a claimed node, or notes what it was short of.
    pub(super) fn attempt(
        &mut self,
        supply: &mut PageSupply,
        attempt: Attempt,
    ) -> Result<Option<NodeId>> {
        let Self { device, heap, request, .. } = *self;
        self.short = request.padded();
        let views = match attempt.place {
            Place::Home => Views::None,
            _ if !self.uses_views() => return Ok(None),
            _ if !self.may_have_view(supply)? => Views::Mapped,
            Place::ViewIfWorthIt => Views::NewAt(self.view_price(supply)),
            Place::View => Views::NewAt(ViewPrice::default()),
        };
        let mut rules = self.rules(supply, attempt)?;
        let mut offers = self.gather_offers(supply, (&rules, views), attempt)?;
        rules.offered = offers.sizes();
        let mut state = heap.lock();
        let planned = self.plan(&state, supply, (&rules, views));
        let claimed = planned.map(|plans| Claim::new(heap, &mut state.blocks, plans, &mut offers));
        drop(state);
        let idle_heaps = offers.give_back_unused();
        let mut claim = match claimed {
            Ok(claim) => claim,
            Err(Obstacle::NoGain) => return Ok(None),
            Err(_) if attempt.growth == Growth::Slack && !self.maps(supply) => return Ok(None),
            Err(_) if !self.maps(supply) => return self.find_slab(supply, attempt.growth),
            Err(Obstacle::Addresses) if attempt.growth == Growth::None => return Ok(None),
            Err(Obstacle::Addresses) => {
                self.reserve(supply)?;
                return self.attempt(supply, attempt);
            }
            Err(Obstacle::Memory { short, .. }) => {
                self.short = short;
                return Ok(None);
            }
        };
        self.release_before_growing(supply, &idle_heaps, claim.new_bytes);

        let held = supply.pages.held();
        let mapped = claim.map(supply, self.config.small_page);
        self.lacks_addresses |= matches!(mapped, Ok(false));
        let trouble = mapped.as_ref().is_err_and(is_mapping_trouble);
        // The wait is last, since it cannot be taken back.
        let prepared =
            mapped.and_then(|is_mapped| Ok(is_mapped && self.order_after(claim.fences())?));
        if let Ok(true) = prepared {
            let (created, moved) = claim.pages();
            log!(debug, device = device.number, bytes = request.requested, created, moved, "miss");
            let node = claim.commit(supply);
            if created > 0 {
                heap.lock().note_growth(&request);
            }
            // The block is served. What cannot be unmapped now stays retiring.
            let _ = device.unmap_retired(supply);
            return Ok(Some(node));
        }
        // Less than the page that was refused may still be there.
        let may_remain = claim.refused_page.saturating_sub(self.config.small_page);
        let reached = supply.pages.held().max(held) + may_remain;
        claim.roll_back(supply);
        if matches!(views, Views::NewAt(_)) {
            // It may be the cached views that have the addresses or the mappings.
            heap.lock().blocks.close_old_views(0);
        }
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
    /// page tables need memory of their own. `reached` is the most that the pool can then hold.
    pub(super) fn note_refusal<T>(
        &mut self,
        supply: &mut PageSupply,
        result: Result<T>,
        reached: u64,
    ) -> Result<()> {
        match result {
            Err(error) if error.is(code::OUT_OF_MEMORY) => {
                self.capacity = self.capacity.min(reached);
                (self.refusal, self.least_capacity) = (Some(error), 0);
                supply.estimate_is_low = false;
                Ok(())
            }
            result => result.map(drop),
        }
    }
}
