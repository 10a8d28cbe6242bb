//! Allocating and freeing when no page has to change.

use super::idle::Tidier;
use super::request::{Options, Request};
use super::state::{State, Ties, User};
use super::{Pool, tuning};
use crate::blocks::{Merge, NodeId};
use crate::config::units::MIB;
use crate::driver::{Context, Stream};
use crate::error::{Error, Result};
use crate::fence::{Fence, NOBODY};
use crate::order::{self, Freed, Lease, Route, Timeline};
use crate::sync::Guard;

/// A live block, as it was a moment ago.
pub struct Block {
    pub address: u64,
    id: u64,
    pub context: &'static Context,
    /// The handle it was allocated on, which may be stale.
    pub stream: Stream,
    /// What its free counts towards a registered stream's next event.
    pub freed: Option<Freed>,
    pub ties: Ties,
    /// The timeline that it returns to, if it is stream-bound.
    pub home: Option<&'static Timeline>,
}

/// When a freed block may be used again.
#[derive(Clone)]
pub struct Release {
    /// The fence of the stream that freed it, and that it returns to.
    pub home: Fence,
    /// Other fences. Until they are complete nobody gets the block.
    pub waits: Vec<Fence>,
    /// Whether a capture is involved, so that these fences may take for ever.
    pub captured: bool,
    /// The devices of the streams that a capture has kept from taking an event.
    pub unfenced_on: Vec<i32>,
}

impl Default for Release {
    fn default() -> Self {
        Self { home: Fence::DONE, waits: Vec::new(), captured: false, unfenced_on: Vec::new() }
    }
}

impl Release {
    pub fn fences(&self) -> impl Iterator<Item = Fence> {
        self.waits.iter().copied().chain([self.home])
    }

    /// A graph must not keep its free neighbours for as long as it lives.
    pub fn merge(&self) -> Merge {
        if self.captured { Merge::Equals } else { Merge::Freely }
    }
}

impl Pool {
    /// Locks the state for an allocation. A large one first brings back the blocks whose recorded
    /// streams have finished, since cutting another block instead would cut up the heap.
    #[inline(always)]
    fn lock_for(&self, request: &Request) -> Guard<'_, State> {
        let state = self.state.lock();
        let Request { space, owner, size, .. } = *request;
        if state.parked.is_worth_polling()
            && !space.is_small()
            && state.heap.best_uncut(space.0, &[owner], (size, size), request.align).is_none()
        {
            return self.poll_parked(state);
        }
        state
    }

    /// The warm path of a registered stream. `None` means to take the long way.
    #[inline(always)]
    pub fn allocate_leased(
        &self,
        lease: &Lease,
        size: u64,
        stream: Stream,
        options: &Options,
    ) -> Option<u64> {
        let request = Request::new(size, stream, lease.timeline.id, options, self.settings);
        let mut state = self.lock_for(&request);
        if !lease.holds()
            || !state.belongs_to(lease.context)
            || (options.bound && state.homes.timeline(request.bound_to).is_none())
            || state.has_chores(request.size)
        {
            return None;
        }
        state.note_caller(request.owner);
        let node = state.take(&request)?;
        Some(state.occupy(node, &request))
    }

    /// `before_miss` runs, with no lock held, unless a free block is at hand.
    pub fn allocate(
        &self,
        route: &Route,
        size: u64,
        options: &Options,
        before_miss: impl FnOnce(),
    ) -> Result<u64> {
        let owner = if options.sync { NOBODY } else { route.owner() };
        let request = Request::new(size, route.stream, owner, options, self.settings);
        let mut state = self.lock_for(&request);
        let (mut hit, has_chores) = (None, state.has_chores(request.size));
        if state.belongs_to(route.context) {
            state.note_caller(owner);
            hit = state.take(&request).map(|node| state.occupy_on(node, &request, route));
        }
        drop(state);
        let address = match hit {
            Some(address) => address,
            None => {
                before_miss();
                self.miss(route, &request, options)?
            }
        };
        if has_chores {
            self.do_chores(route);
        }
        Ok(address)
    }

    /// The warm path of a block with no ties that is stream-bound, or is freed on the registered
    /// stream of `lease`. False means to take the long way.
    #[inline(always)]
    pub fn free_at_once(&self, lease: Option<&Lease>, address: u64) -> bool {
        let mut state = self.state.lock();
        let Some(node) = state.heap.find(address).filter(|&node| !state.heap[node].flagged) else {
            return false;
        };
        let mut event_due = None;
        let fence = match (state.heap[node].label().bound_to, lease) {
            (NOBODY, Some(lease)) if state.belongs_to(lease.context) => {
                let Some(fence) = lease.stamp() else { return false };
                state.note_caller(fence.timeline);
                let due = state.several_streams && lease.timeline.count_freed(freed(&state, node));
                event_due = due.then_some(lease.timeline);
                fence
            }
            (NOBODY, _) => return false,
            (home, _) => match state.homes.timeline(home) {
                Some(home) if !home.is_graph() => home.defer(),
                _ => return false,
            },
        };
        state.vacate(node);
        let run = state.heap.free(node, fence, Merge::Freely);
        let tidy = has_too_much_idle(&state, run);
        state.check();
        drop(state);
        event_due.inspect(|timeline| timeline.fence_stamps());
        if tidy {
            self.tidy(Tidier::Free);
        }
        true
    }

    pub fn block(&self, address: u64) -> Option<Block> {
        let state = self.state.lock();
        let id = state.heap.find(address)?;
        let (node, label) = (&state.heap[id], state.heap[id].label());
        Some(Block {
            address,
            id: label.id,
            context: state.context?,
            stream: Stream::from_number(label.stream),
            freed: (state.several_streams || node.flagged).then(|| freed(&state, id)),
            ties: if node.flagged { state.ties[&id].clone() } else { Ties::default() },
            home: state.homes.timeline(label.bound_to),
        })
    }

    pub fn free(&self, block: &Block, release: Release) -> Result<()> {
        let mut state = self.state.lock();
        let node = still_live(&state, block)?;
        if state.heap[node].flagged {
            state.ties.remove(&node);
        }
        if !release.unfenced_on.is_empty() {
            state.unfenced_bytes += state.heap[node].size;
            state.wants_fence |= state.unfenced_bytes > state.unfenced_allowed;
        }
        for &device in &release.unfenced_on {
            if device != self.device && !state.capturing_devices.contains(&device) {
                state.capturing_devices.push(device);
            }
        }
        state.note_caller(release.home.timeline);
        state.vacate(node);
        let State { heap, parked, .. } = &mut *state;
        let run = parked.park_or_free(heap, node, release);
        let tidy = run.is_some_and(|run| has_too_much_idle(&state, run));
        state.check();
        drop(state);
        if tidy {
            self.tidy(Tidier::Free);
        }
        Ok(())
    }

    /// Notes one more stream that uses a block, and the capture that it is in.
    pub fn tie(&self, block: &Block, user: User, graph: Option<(u64, Fence)>) -> Result<()> {
        let mut state = self.state.lock();
        let node = still_live(&state, block)?;
        let ties = state.ties_of(node);
        let key = |user: &User| (user.stream, user.context.id);
        match ties.streams.iter_mut().find(|known| key(known) == key(&user)) {
            Some(known) => known.timeline = user.timeline.or(known.timeline.take()),
            None => ties.streams.push(user),
        }
        if let Some(graph) = graph.filter(|graph| !ties.graphs.contains(graph)) {
            // A weight may be recorded in one graph after another, for ever.
            ties.graphs.retain(|&(_, fence)| !order::is_complete(fence));
            ties.graphs.push(graph);
        }
        Ok(())
    }
}

#[inline(always)]
fn freed(state: &State, node: NodeId) -> Freed {
    let share = (state.counts.used + state.heap.free_bytes()) / tuning::events_per_heap() as u64;
    Freed { bytes: state.heap[node].size, between_events: share.max(32 * MIB) }
}

/// Another thread may have freed the block, and even been given its address again.
fn still_live(state: &State, block: &Block) -> Result<NodeId> {
    let node = state.heap.find(block.address).filter(|&id| state.heap[id].label().id == block.id);
    node.ok_or_else(|| Error::invalid_pointer(block.address))
}

/// A run that cannot contain a page or be a slab is not worth the driver calls.
#[inline(always)]
fn has_too_much_idle(state: &State, run: NodeId) -> bool {
    state.heap.free_bytes() > state.idle_allowed
        && (state.heap[run].size >= 2 * MIB || state.heap[run].is_whole_region())
}
