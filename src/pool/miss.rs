//! A miss: the order of attempts, cheapest first.

use super::carry::Claim;
use super::device::Shape;
use super::plan::{Obstacle, plan};
use super::reclaim::{Look, Scope};
use super::request::{Cut, Kind, Request, Space};
use super::state::State;
use super::supply::{Moves, Terms};
use super::{Backing, Pool, tuning};
use crate::blocks::{ALIGNMENT, Merge, NodeId};
use crate::config::When;
use crate::config::units::GIB;
use crate::driver::{code, memory};
use crate::error::{Error, Result};
use crate::fence::{Fence, NOBODY, keep_latest};
use crate::log::log;
use crate::order::{self, Route, Target};

/// Other streams whose memory one attempt considers waiting for, unless it is thorough.
const LENDERS: usize = 16;
/// Other threads may take what a stall has freed, so it is worth repeating, but not for ever.
const STALLS: usize = 4;

/// How far one attempt may go.
#[derive(Clone, Copy, Debug)]
struct Reach {
    /// Whether it may take other streams' memory behind a wait.
    borrow: bool,
    moves: Moves,
    growth: Growth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Growth {
    None,
    /// Short of the growth cap and the headroom.
    Modest,
    /// Up to the device and the limit. Such an attempt is also thorough.
    Full,
}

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
        let mut found = miss.under_lock(Miss::without_stalling)?;
        // The caller's own stream first: another may be held up by something that waits for us.
        let own = (request.owner != NOBODY).then_some(Some(request.owner));
        for only in own.into_iter().chain([None; STALLS]) {
            if found.is_some() || !miss.could_fit() {
                break;
            }
            if self.stall(only)? {
                found = miss.under_lock(Miss::after_stalling)?;
            } else if only.is_none() {
                found = miss.under_lock(Miss::after_stalling)?;
                break;
            }
        }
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
        if let Some(node) = self.trade(backing)? {
            return Ok(Some(node));
        }
        // Last of all, what is left of the pages that are kept for the other sizes.
        let sibling = self.request.space.sibling().map(|space| Request { space, ..self.request });
        Ok(sibling.and_then(|request| self.pool.state.lock().take(&request)))
    }

    /// Whether the request is served by mapped pages, and not by a slab.
    fn maps(&self, backing: &Backing) -> bool {
        let Request { space, cut, .. } = self.request;
        self.shape.maps
            && space.kind() == Kind::Device
            && cut == Cut::Shared
            && self.least_reservation() < backing.refused_reservation
    }

    fn least_reservation(&self) -> u64 {
        self.request.padded().next_multiple_of(self.shape.page(self.request.space))
    }

    /// The most bytes that were or will now be used.
    fn peak(&self) -> u64 {
        let counts = &mut self.pool.state.lock().counts;
        (counts.used + self.request.size).max(counts.peaks().policy)
    }

    /// The bytes that may still be taken from the driver.
    fn room(&self, backing: &Backing, growth: Growth) -> u64 {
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

    /// Whether the stream can be made to wait. A capture cannot, and a `_sync` block is for any stream.
    fn may_wait(&self) -> Result<bool> {
        Ok(self.request.owner != NOBODY
            && self.pool.settings.stream_waits != When::Never
            && self.route.runs()?)
    }

    fn terms(&self, backing: &Backing, reach: Reach) -> Result<Terms> {
        let Request { space, owner, .. } = self.request;
        let thorough = reach.growth == Growth::Full;
        let mut lanes = vec![NOBODY, owner];
        if reach.borrow && self.may_wait()? {
            let lenders: Vec<Fence> = {
                let heap = &self.pool.state.lock().heap;
                let lends =
                    |&lane: &_| lane != owner && heap.falling(lane, space.0).next().is_some();
                let streams =
                    heap.owners().filter(lends).filter(|&lane| !order::timeline(lane).is_graph());
                streams
                    .filter_map(|lane| heap.newest(lane))
                    .take(if thorough { usize::MAX } else { LENDERS })
                    .collect()
            };
            for fence in lenders {
                if let Ok(true) = order::timeline(fence.timeline).can_order(fence.sequence) {
                    lanes.push(fence.timeline);
                }
            }
        }
        lanes.sort_unstable();
        lanes.dedup();

        let held = backing.pages.held();
        let above = |bytes: u64, share: f64| ((bytes as f64 * share) as u64).saturating_sub(held);
        let crowded = backing.retiring.len() >= tuning::retiring_cap() as usize;
        Ok(Terms {
            space,
            owner,
            owner_is_graph: matches!(self.route.target, Target::Branch { .. }) && owner != NOBODY,
            lanes,
            small_page: self.shape.small_page,
            large_page: self.shape.page(space),
            moves: if crowded { Moves::None } else { reach.moves },
            room: if self.maps(backing) { self.room(backing, reach.growth) } else { 0 },
            large_room: above(
                self.capacity.min(self.pool.limit(self.shape)),
                tuning::large_pages_until(),
            ),
            slack: above(self.peak(), tuning::slack()),
            thorough,
        })
    }

    /// One attempt. It gives a claimed node, or notes what it was short of.
    fn attempt(&mut self, backing: &mut Backing, reach: Reach) -> Result<Option<NodeId>> {
        let (pool, request) = (self.pool, self.request);
        self.short = request.padded();
        let terms = self.terms(backing, reach)?;
        let mut state = pool.state.lock();
        let planned = match request.cut {
            Cut::Shared => plan(&state.heap, &backing.pages, request.padded(), &terms),
            Cut::Whole | Cut::Exact => Err(Obstacle::Addresses),
        };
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
        let prepared = claim.prepare(&mut backing.pages, request.stream, request.owner);
        if let Ok(true) = prepared {
            let (created, moved) = claim.pages();
            log!(debug, device = pool.device, bytes = request.requested, created, moved, "miss");
            let node = claim.commit(&mut pool.state.lock(), backing, request.size, request.align);
            // The block is served. What cannot be unmapped now stays retiring.
            let _ = pool.sweep(backing);
            return Ok(Some(node));
        }
        let reached = backing.pages.held().max(held);
        claim.roll_back(&mut pool.state.lock(), backing);
        let swept = pool.sweep(backing);
        self.refused(prepared, reached).and(swept).map(|()| None)
    }

    /// Takes the driver's "out of memory" as news about the device: others use it too, and its
    /// page tables need memory of their own. `reached` is what was held at that moment.
    fn refused<T>(&mut self, result: Result<T>, reached: u64) -> Result<()> {
        match result {
            Err(error) if error.is(code::OUT_OF_MEMORY) => {
                // A large page may have been too much where a small one is not.
                let hope = if self.refusal.is_none() {
                    self.shape.large_page - self.shape.small_page
                } else {
                    0
                };
                self.capacity = self.capacity.min(reached + hope);
                self.refusal = Some(error);
                Ok(())
            }
            result => result.map(drop),
        }
    }

    /// Adds addresses that are enough for the request, or notes that slabs must serve it.
    fn reserve(&mut self, backing: &mut Backing) -> Result<()> {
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

    fn add_slab(&mut self, backing: &mut Backing, growth: Growth) -> Result<Option<NodeId>> {
        let Request { requested, size, align, space, cut, .. } = self.request;
        let (room, page) = (self.room(backing, growth), self.shape.page(space));
        let rounded = size.next_multiple_of(self.shape.small_page);
        let bytes = match cut {
            Cut::Shared if rounded < page && page <= room => page,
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
                return self.refused(other, backing.pages.held()).map(|()| None);
            }
        };
        log!(debug, device = self.pool.device, bytes, "new slab");
        let heap = &mut self.pool.state.lock().heap;
        let node = heap.add_region(space.0, start..start + bytes.next_multiple_of(ALIGNMENT));
        if cut == Cut::Shared && size < bytes {
            let rest = heap.cut(node, start + size);
            heap.free(rest, Fence::DONE, Merge::Equals);
        }
        Ok(Some(node))
    }

    /// Makes the stream wait for blocks that wait for recorded streams, and makes them its own.
    fn adopt_parked(&mut self, bytes: u64) -> Result<bool> {
        if !self.pool.state.lock().parked.is_worth_polling() || !self.may_wait()? {
            return Ok(false);
        }
        let blocks = {
            let State { heap, parked, .. } = &mut *self.pool.state.lock();
            parked.claim(heap, self.request.space, bytes)
        };
        let mut fences = Vec::new();
        for (_, release) in &blocks {
            release
                .waits
                .iter()
                .chain([&release.home])
                .for_each(|&fence| keep_latest(&mut fences, fence));
        }
        let mut waits = 0;
        let mut order_after_all = || {
            for fence in fences.iter().filter(|fence| fence.timeline != self.request.owner) {
                let timeline = order::timeline(fence.timeline);
                let Some(added) = timeline.order_after(fence.sequence, self.route.stream)? else {
                    return Ok(None);
                };
                waits += added;
            }
            if blocks.is_empty() { Ok(None) } else { self.route.fence(0) }
        };
        let adopted = order_after_all();
        let State { heap, parked, counts, .. } = &mut *self.pool.state.lock();
        counts.stream_waits += waits;
        for (node, release) in blocks {
            match adopted {
                Ok(Some(fence)) => _ = heap.free(node, fence, Merge::Freely),
                _ => _ = parked.park_or_free(heap, node, release),
            }
        }
        adopted.map(|fence| fence.is_some())
    }

    /// Once for each context, as much of `VMMPOOL_PREALLOCATE` as there is room for.
    fn preallocate(&mut self, backing: &mut Backing) -> Result<()> {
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
