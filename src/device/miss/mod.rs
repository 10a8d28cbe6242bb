//! A miss: the order of attempts, cheapest first.

mod attempt;
mod borrow;
mod carry;
mod estimate;
mod grow;
mod plan;
mod stall;
mod supply;

use super::device::Shape;
use super::reclaim::{Look, Scope};
use super::request::{Cut, Options, Request, Space};
use super::{Backing, Pool, tuning};
use crate::blocks::NodeId;
use crate::config::When;
use crate::error::{Error, Result};
use crate::fence::Fence;
use crate::order::{Pinned, Route};
use attempt::{Growth, Reach};
use supply::Moves;

struct Miss<'a> {
    pool: &'a Pool,
    shape: &'a Shape,
    route: &'a Route,
    request: Request,
    scope: Scope,
    /// What the device is thought to have free, plus what the pool holds.
    capacity: u64,
    /// What the driver has shown the capacity to be at least, whatever its estimate says.
    least_capacity: u64,
    /// The bytes that the last attempt lacked.
    short: u64,
    /// The driver's last word, if it was the driver that said no.
    refusal: Option<Error>,
    /// Whether other streams' memory is claimed first, for the host to wait for afterwards.
    claims_first: bool,
    /// The fences of what was so claimed.
    unfinished: Vec<Fence>,
    /// Whether it has made a device fence, and so can expect to make another.
    has_fenced: bool,
    gave_up_on_captures: bool,
    /// See `Options::trusts_handle`. It is taken only with `claims_first`, as a last resort.
    before_capture: Option<Pinned>,
}

impl Pool {
    #[cold]
    pub(super) fn miss(&self, route: &Route, request: &Request, options: &Options) -> Result<u64> {
        let shape = self.shape()?;
        self.notice_reset()?;
        self.release_leftovers()?;
        let scope = Scope::enter(route.context)?;
        let mut miss = Miss {
            pool: self,
            shape,
            route,
            request: *request,
            scope,
            capacity: 0,
            least_capacity: 0,
            short: 0,
            refusal: None,
            claims_first: false,
            unfinished: Vec::new(),
            has_fenced: false,
            gave_up_on_captures: false,
            before_capture: options.trusts_handle.then(|| route.before_capture()).flatten(),
        };
        loop {
            if let Some(address) = miss.every_attempt()? {
                return Ok(address);
            }
            if !miss.estimate_proves_low()? {
                // If a capture stood in the way, at least the next try after it finds the memory.
                let mut state = self.state.lock();
                state.wants_fence |= state.unfenced_bytes > 0;
                drop(state);
                return Err(self.out_of_memory(shape, request, miss.capacity, miss.refusal));
            }
        }
    }
}

impl Miss<'_> {
    fn every_attempt(&mut self) -> Result<Option<u64>> {
        // Other streams' stream-bound memory can be had only behind a device fence, which otherwise
        // comes when the device is full. Streams that are not registered may come and go, each
        // leaving memory behind, so for them it comes at the growth cap.
        if self.route.bound && self.pool.settings.stream_waits == When::Always {
            self.claims_first = true;
            self.fence_device()?;
        } else if self.route.bound && !self.route.is_registered() {
            if let Some(address) = self.under_lock(Self::growing_modestly)? {
                return Ok(Some(address));
            }
            if self.could_fit() {
                self.fence_device()?;
            }
        }
        match self.under_lock(Self::without_stalling)? {
            None => self.stalling(),
            found => Ok(found),
        }
    }

    fn fence_device(&mut self) -> Result<()> {
        self.has_fenced |= self.route.runs()? && self.pool.fence_device()?;
        Ok(())
    }

    /// Runs attempts with the pages locked, and makes the node that they claim the caller's block.
    fn under_lock(
        &mut self,
        attempts: fn(&mut Self, &mut Backing) -> Result<Option<NodeId>>,
    ) -> Result<Option<u64>> {
        let mut backing = self.pool.backing.lock();
        self.capacity = self.estimate(&backing)?;
        let mut state = self.pool.state.lock();
        state.context.get_or_insert(self.route.context);
        state.note_caller(self.request.owner);
        drop(state);

        let found = self.preallocate(&mut backing).and_then(|()| attempts(self, &mut backing));
        let device_free = self.capacity.saturating_sub(backing.pages.held());
        self.pool.allow_idle(&backing, self.shape, Some(device_free));
        let most = self.capacity.min(self.pool.limit(self.shape));
        self.pool.state.lock().unfenced_allowed = (most as f64 * tuning::unfenced_share()) as u64;
        drop(backing);
        let Some(node) = found? else { return Ok(None) };
        if !self.wait_for_claimed(node)? {
            return Ok(None);
        }
        let mut state = self.pool.state.lock();
        state.counts.misses += 1;
        Ok(Some(state.occupy_on(node, &self.request, self.route)))
    }

    /// A request that cannot fit beside the live blocks is refused without emptying the cache.
    fn could_fit(&self) -> bool {
        let needed = self.pool.state.lock().counts.used + self.request.size;
        needed <= self.pool.limit(self.shape)
            && (needed <= self.capacity.max(self.pool.gauges().held_bytes) || self.oversubscribes())
    }

    fn without_stalling(&mut self, backing: &mut Backing) -> Result<Option<NodeId>> {
        match self.growing_modestly(backing)? {
            None if self.could_fit() => self.trade(backing),
            found => Ok(found),
        }
    }

    fn growing_modestly(&mut self, backing: &mut Backing) -> Result<Option<NodeId>> {
        let settings = self.pool.settings;
        self.pool.collect(backing, Look::Brief(self.request.owner))?;
        if self.request.cut == Cut::Exact {
            self.pool.collect(backing, Look::Thorough)?;
            self.pool.release(backing, &self.scope, &Space::ALL, u64::MAX)?;
        }
        if let Some(node) = self.pool.state.lock().take(&self.request) {
            return Ok(Some(node));
        }
        if !self.could_fit() {
            return Ok(None);
        }

        let (budgeted, freely) = match settings.remap {
            When::Never => (Moves::None, Moves::None),
            When::Auto => (Moves::Budgeted(backing.move_budget as u64), Moves::Freely),
            When::Always => (Moves::First, Moves::First),
        };
        let eager = settings.stream_waits == When::Always;
        let cheap = Reach { borrow: eager, moves: budgeted, growth: Growth::Modest };
        if let Some(node) = self.attempt(backing, cheap)? {
            return Ok(Some(node));
        }

        // Growth is refused. A wait costs less than a move, so memory that fits in place is first.
        let in_place = Reach { borrow: true, moves: Moves::None, growth: Growth::None };
        let moving = Reach { borrow: true, moves: freely, growth: Growth::Modest };
        for (reach, parked_bytes) in [(in_place, self.request.size), (moving, u64::MAX)] {
            if let Some(node) = self.attempt(backing, reach)? {
                return Ok(Some(node));
            }
            if self.adopt_parked(parked_bytes)?
                && let Some(node) = self.attempt(backing, reach)?
            {
                return Ok(Some(node));
            }
        }
        Ok(None)
    }

    /// Tries with everything that has finished, releasing idle pages and slabs to make room.
    fn trade(&mut self, backing: &mut Backing) -> Result<Option<NodeId>> {
        let Self { pool, request, .. } = *self;
        pool.collect(backing, Look::Thorough)?;
        if let Some(node) = pool.state.lock().take(&request) {
            return Ok(Some(node));
        }
        if !self.maps(backing) && self.room(backing, Growth::Modest) < request.size {
            // Slabs cannot be joined, so those that fit nothing would pile up to the device's end.
            pool.release(backing, &self.scope, &[request.space], request.size)?;
        }
        let moves = if pool.settings.remap == When::Never { Moves::None } else { Moves::Freely };
        let reach = Reach { borrow: true, moves, growth: Growth::Full };
        let others: Vec<_> =
            Space::ALL.into_iter().filter(|&space| space != request.space).collect();
        loop {
            if let Some(node) = self.attempt(backing, reach)? {
                return Ok(Some(node));
            }
            // The request's own space has something to give only if its pages cannot move, or are
            // too large for the holes.
            let (held, bytes) = (backing.pages.held(), self.short.max(1));
            if !pool.release(backing, &self.scope, &others, bytes)?
                && !pool.release(backing, &self.scope, &[request.space], bytes)?
            {
                return Ok(None);
            }
            if self.refusal.is_some() {
                self.capacity = self.capacity.max(held);
            }
        }
    }

    fn after_stalling(&mut self, backing: &mut Backing) -> Result<Option<NodeId>> {
        backing.refused_reservation = u64::MAX;
        if let Some(node) = self.trade(backing)? {
            return Ok(Some(node));
        }
        // Last of all, what is left of the pages that are kept for the other sizes.
        let sibling = self.request.space.sibling().map(|space| Request { space, ..self.request });
        Ok(sibling.and_then(|request| self.pool.state.lock().take(&request)))
    }
}
