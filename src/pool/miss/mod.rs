//! A miss: the order of attempts, cheapest first.

mod attempt;
mod borrow;
mod carry;
mod grow;
mod plan;
mod stall;
mod supply;

use super::device::Shape;
use super::reclaim::{Look, Scope};
use super::request::{Cut, Request, Space};
use super::{Backing, Pool};
use crate::blocks::NodeId;
use crate::config::When;
use crate::driver::memory;
use crate::error::{Error, Result};
use crate::order::Route;
use attempt::{Growth, Reach};
use supply::Moves;

struct Miss<'a> {
    pool: &'a Pool,
    shape: &'a Shape,
    route: &'a Route,
    request: Request,
    scope: Scope,
    /// What the device has free, plus what the pool holds.
    capacity: u64,
    /// The bytes that the last attempt lacked.
    short: u64,
    /// The driver's last word, if it was the driver that said no.
    refusal: Option<Error>,
}

impl Pool {
    #[cold]
    pub(super) fn miss(&self, route: &Route, request: &Request) -> Result<u64> {
        let shape = self.shape()?;
        self.notice_reset()?;
        let scope = Scope::enter(route.context)?;
        let mut miss = Miss {
            pool: self,
            shape,
            route,
            request: *request,
            scope,
            capacity: 0,
            short: 0,
            refusal: None,
        };
        let found = match miss.under_lock(Miss::without_stalling)? {
            None => miss.stalling()?,
            found => found,
        };
        found.ok_or_else(|| self.out_of_memory(shape, request, miss.capacity, miss.refusal))
    }
}

impl Miss<'_> {
    /// Runs attempts with the pages locked, and makes the node that they claim the caller's block.
    fn under_lock(
        &mut self,
        attempts: fn(&mut Self, &mut Backing) -> Result<Option<NodeId>>,
    ) -> Result<Option<u64>> {
        let mut backing = self.pool.backing.lock();
        self.capacity = (memory::free_bytes()? + backing.pages.held()).min(self.shape.total);
        let mut state = self.pool.state.lock();
        state.context.get_or_insert(self.route.context);
        state.note_caller(self.request.owner);
        drop(state);

        let found = self.preallocate(&mut backing).and_then(|()| attempts(self, &mut backing));
        let device_free = self.capacity.saturating_sub(backing.pages.held());
        self.pool.allow_idle(&backing, self.shape, Some(device_free));
        let Some(node) = found? else { return Ok(None) };
        let mut state = self.pool.state.lock();
        state.counts.misses += 1;
        Ok(Some(state.occupy(node, &self.request, self.route.graph())))
    }

    /// A request that cannot fit beside the live blocks is refused without emptying the cache.
    fn could_fit(&self) -> bool {
        let limit = self.pool.limit(self.shape);
        let used = self.pool.state.lock().counts.used;
        used + self.request.size <= self.capacity.min(limit)
    }

    fn without_stalling(&mut self, backing: &mut Backing) -> Result<Option<NodeId>> {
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
        self.trade(backing)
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
