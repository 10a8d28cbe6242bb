//! One attempt at a miss: what it may do, and planning and carrying that out.

use super::Miss;
use super::carry::Claim;
use super::plan::{Obstacle, plan, plan_whole};
use super::supply::{Moves, Terms};
use crate::blocks::NodeId;
use crate::config::units::GIB;
use crate::driver::{code, memory};
use crate::error::Result;
use crate::fence::NOBODY;
use crate::log::log;
use crate::order::Target;
use crate::pages::is_mapping_trouble;
use crate::pool::request::{Cut, Request};
use crate::pool::{Backing, tuning};

/// How far one attempt may go.
#[derive(Clone, Copy, Debug)]
pub struct Reach {
    /// Whether it may take other streams' memory behind a wait.
    pub borrow: bool,
    pub moves: Moves,
    pub growth: Growth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Growth {
    None,
    /// Short of the growth cap and the headroom.
    Modest,
    /// Up to the device and the limit. Such an attempt is also thorough.
    Full,
}

impl Miss<'_> {
    /// The most bytes that were or will now be used.
    fn peak(&self) -> u64 {
        let counts = &mut self.pool.state.lock().counts;
        (counts.used + self.request.size).max(counts.peaks().policy)
    }

    /// The bytes that may still be taken from the driver.
    pub(super) fn room(&self, backing: &Backing, growth: Growth) -> u64 {
        let most = match growth {
            Growth::None => 0,
            Growth::Modest => {
                let cap = (self.peak() as f64 * tuning::growth_cap()) as u64 + GIB;
                cap.min(self.capacity.saturating_sub(self.shape.headroom))
            }
            Growth::Full => self.capacity,
        };
        most.min(self.pool.limit(self.shape)).saturating_sub(backing.pages.held())
    }

    fn terms(&self, backing: &Backing, reach: Reach) -> Result<Terms> {
        let Request { space, owner, align, .. } = self.request;
        let thorough = reach.growth == Growth::Full;
        let mut lanes = vec![NOBODY, owner];
        lanes.extend(self.before_capture.iter().filter(|_| self.claims_first).map(|own| own.id));
        if reach.borrow && (self.claims_first || self.may_wait()?) {
            lanes.extend(self.lenders(thorough));
        }
        lanes.sort_unstable();
        lanes.dedup();

        let held = backing.pages.held();
        let above = |bytes: u64, share: f64| ((bytes as f64 * share) as u64).saturating_sub(held);
        let crowded = backing.retiring.len() >= tuning::retiring_cap() as usize;
        let cannot_map = backing.refused_reservation == 0;
        let page = self.shape.page(space);
        let holes = self.pool.state.lock().heap.hole_count(space.0);
        let most = self.capacity.min(self.pool.limit(self.shape));
        let stranded = (holes * page) as f64 / most.max(1) as f64;
        Ok(Terms {
            space,
            align,
            owner,
            owner_is_graph: matches!(self.route.target, Target::Branch { .. }) && owner != NOBODY,
            lanes,
            small_page: self.shape.small_page,
            large_page: page,
            long_run: ((stranded * tuning::hole_price()) as u64).saturating_mul(page),
            moves: if crowded || cannot_map { Moves::None } else { reach.moves },
            room: if self.maps(backing) { self.room(backing, reach.growth) } else { 0 },
            large_room: above(most, tuning::large_pages_until()),
            slack: above(self.peak(), tuning::slack()),
            thorough,
        })
    }

    /// One attempt. It gives a claimed node, or notes what it was short of.
    pub(super) fn attempt(
        &mut self,
        backing: &mut Backing,
        reach: Reach,
    ) -> Result<Option<NodeId>> {
        let (pool, request) = (self.pool, self.request);
        self.short = request.padded();
        let terms = self.terms(backing, reach)?;
        let mut state = pool.state.lock();
        let planned = match request.cut {
            Cut::Shared => plan(&state.heap, &backing.pages, request.size, &terms),
            Cut::Whole => plan_whole(&state.heap, &request, &terms),
            Cut::Exact => Err(Obstacle::Addresses),
        };
        let planned = planned.and_then(|plan| match state.stale.contains_key(&plan.window.start) {
            true if request.cut == Cut::Shared => Err(Obstacle::Memory(request.size)),
            _ => Ok(plan),
        });
        let mut claim = match planned {
            Ok(plan) => Claim::new(&mut state.heap, plan),
            Err(obstacle) => {
                drop(state);
                return match obstacle {
                    _ if !self.maps(backing) => self.add_slab(backing, reach.growth),
                    Obstacle::Addresses if reach.growth != Growth::None => {
                        self.reserve(backing)?;
                        self.attempt(backing, reach)
                    }
                    Obstacle::Addresses => Ok(None),
                    Obstacle::Memory(bytes) => {
                        self.short = bytes;
                        Ok(None)
                    }
                };
            }
        };
        drop(state);

        let held = backing.pages.held();
        let mapped = claim.map(&mut backing.pages);
        let trouble = mapped.as_ref().is_err_and(is_mapping_trouble);
        // The wait is last, since it cannot be taken back.
        let prepared = mapped.and_then(|()| self.order_after(claim.fences()));
        if let Ok(true) = prepared {
            let (created, moved) = claim.pages();
            log!(debug, device = pool.device, bytes = request.requested, created, moved, "miss");
            let node = claim.commit(&mut pool.state.lock(), backing, self.route.bound);
            // The block is served. What cannot be unmapped now stays retiring.
            let _ = pool.sweep(backing);
            return Ok(Some(node));
        }
        let reached = backing.pages.held().max(held);
        claim.roll_back(&mut pool.state.lock(), backing);
        let swept = pool.sweep(backing);
        // A device that is broken, and not merely unable to map, fails this too.
        if let (Err(error), true) = (&prepared, trouble)
            && memory::free_bytes().is_ok()
        {
            log!(warn, device = pool.device, "using slabs, which cannot move: {error}");
            backing.refused_reservation = 0;
            return self.attempt(backing, reach);
        }
        self.refused(backing, prepared, reached).and(swept).map(|()| None)
    }

    /// Takes the driver's "out of memory" as news about the device: others use it too, and its
    /// page tables need memory of their own. `reached` is what was held at that moment.
    pub(super) fn refused<T>(
        &mut self,
        backing: &mut Backing,
        result: Result<T>,
        reached: u64,
    ) -> Result<()> {
        match result {
            Err(error) if error.is(code::OUT_OF_MEMORY) => {
                // A large page may have been too much where a small one is not.
                let hope = if self.refusal.is_none() {
                    self.shape.large_page - self.shape.small_page
                } else {
                    0
                };
                self.capacity = self.capacity.min(reached + hope);
                (self.refusal, self.least_capacity) = (Some(error), 0);
                backing.estimate_is_low = false;
                Ok(())
            }
            result => result.map(drop),
        }
    }
}
