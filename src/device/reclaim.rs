//! Learning what has finished, and giving pages back to the driver.

use super::request::Space;
use super::state::State;
use super::{PageSupply, Pool, tuning};
use crate::blocks::{self, Merge, NodeId};
use crate::driver::{Context, ContextGuard, Relaxed};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId, keep_latest};
use crate::hash;
use crate::log::log;
use crate::order::{self, Timeline};
use crate::sync::Guard;

/// Timelines polled at once for each of: recorded streams, old addresses.
const POLLED: usize = 4;
/// Unfinished blocks that a miss looks past in one lane, so that its cost has a bound. Looking
/// past this many takes less time than the one mapping that a find would save.
const PATIENCE: usize = 1024;

/// The pool's context made current, in a mode that harms no capture.
pub struct DriverScope(Relaxed, ContextGuard);

impl DriverScope {
    pub fn enter(context: &Context) -> Result<Self> {
        let entered = context.enter()?;
        Ok(Self(Relaxed::enter()?, entered))
    }

    pub fn proof(&self) -> (&ContextGuard, &Relaxed) {
        (&self.1, &self.0)
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Look {
    /// At a few timelines in turn, and not at the caller's own free blocks, which it can use anyway.
    Brief(TimelineId),
    Thorough,
}

/// A page or a slab.
#[derive(Clone, Copy)]
pub struct Unit {
    pub start: u64,
    pub is_slab: bool,
}

/// Queues a claimed page for its unmap.
pub fn retire(state: &mut State, supply: &mut PageSupply, node: NodeId, fence: Fence) {
    state.heap.set_aside(node, blocks::State::Retiring);
    state.counts.retiring += state.heap[node].size;
    supply.retiring.push((node, fence));
}

fn passed(timeline: &Timeline) -> Fence {
    Fence { timeline: timeline.id, sequence: timeline.completed() }
}

/// The newest fences of up to `most` timelines that own free blocks, each in its turn. A living
/// graph is left out until it ends, so that any number of them cost nothing.
fn next_owners(state: &mut State, most: usize, except: TimelineId) -> Vec<Fence> {
    let mut fences = Vec::new();
    for _ in 0..state.heap.owner_count() {
        let Some(fence) = (fences.len() < most).then(|| state.heap.next_owner()).flatten() else {
            break;
        };
        if order::timeline(fence.timeline).is_graph() {
            state.heap.suspend_last_owner();
        } else if fence.timeline != except {
            fences.push(fence);
        }
    }
    fences
}

/// The latest fence of every timeline that some idle memory waits for, but for living graphs.
fn all_awaited(state: &mut State, supply: &PageSupply) -> Vec<Fence> {
    let mut latest = hash::new();
    let free = next_owners(state, usize::MAX, NOBODY).into_iter();
    let retiring = supply.retiring.iter().map(|&(_, fence)| fence);
    for fence in free.chain(state.parked.all_fences()).chain(retiring).filter(|f| !f.is_done()) {
        let kept = latest.entry(fence.timeline).or_insert(fence);
        *kept = fence.max(*kept);
    }
    latest.into_values().collect()
}

fn some_awaited(state: &mut State, supply: &PageSupply, owner: TimelineId) -> Vec<Fence> {
    let mut fences = Vec::new();
    for &(_, fence) in &supply.retiring {
        if fences.len() < POLLED
            || fences.iter().any(|kept: &Fence| kept.timeline == fence.timeline)
        {
            keep_latest(&mut fences, fence);
        }
    }
    let parked = state.parked.next_brief(POLLED);
    let free = next_owners(state, tuning::streams_polled() as usize, owner);
    parked.into_iter().chain(free).for_each(|fence| keep_latest(&mut fences, fence));
    fences
}

impl Pool {
    fn is_foreign(&self, timeline: &Timeline) -> bool {
        timeline.context().is_some_and(|context| context.device != self.device)
    }

    #[inline(never)]
    pub(super) fn poll_parked<'a>(&'a self, mut state: Guard<'a, State>) -> Guard<'a, State> {
        let poll = |fence: Fence| {
            let timeline = order::timeline(fence.timeline);
            // The blocks stay parked, and a miss reports the error.
            let _ = timeline.poll(fence.sequence);
            passed(timeline)
        };
        // A block is filed under one of its streams at a time, so it may take a round for each.
        loop {
            let awaited = state.parked.next_brief(POLLED);
            drop(state);
            let passed: Vec<_> = awaited.into_iter().map(poll).collect();
            state = self.state.lock();
            let State { heap, parked, .. } = &mut *state;
            if passed.into_iter().filter(|&fence| parked.advance(heap, fence)).count() == 0 {
                return state;
            }
        }
    }

    /// Locks the state, with what ended graphs have kept put back among the rest. The pages' lock
    /// keeps another thread from suspending a graph between the news of its end and this.
    fn lock_after_graph_ends(&self, _: &PageSupply) -> Guard<'_, State> {
        let ended = order::take_ended_graphs(self.device);
        let mut state = self.state.lock();
        let State { heap, parked, .. } = &mut *state;
        for timeline in ended {
            heap.resume_owner(timeline);
            parked.graph_ended(heap, timeline);
        }
        state
    }

    /// Polls, makes finished memory ownerless, and unmaps finished old addresses. It does not wait.
    pub(super) fn collect(&self, supply: &mut PageSupply, look: Look) -> Result<()> {
        let mut state = self.lock_after_graph_ends(supply);
        let (awaited, except, patience) = match look {
            Look::Brief(owner) => (some_awaited(&mut state, supply, owner), owner, PATIENCE),
            Look::Thorough => (all_awaited(&mut state, supply), NOBODY, usize::MAX),
        };
        drop(state);
        let mut finished = Vec::new();
        for fence in awaited {
            let timeline = order::timeline(fence.timeline);
            match timeline.poll(fence.sequence) {
                // Another device's trouble only keeps its fences pending.
                Err(error) if !self.is_foreign(timeline) => return Err(error),
                _ => {}
            }
            finished.push(passed(timeline));
        }
        {
            let mut state = self.state.lock();
            let State { heap, parked, .. } = &mut *state;
            finished.iter().for_each(|&fence| _ = parked.advance(heap, fence));
            finished
                .iter()
                .filter(|f| f.timeline != except)
                .for_each(|&fence| heap.reclaim(fence, patience));
            state.check();
        }
        self.sweep(supply)
    }

    /// Unmaps the old addresses whose fences the host has seen complete. An unmap does not wait
    /// for running work, so nothing less will do. What fails is tried again next time.
    pub(super) fn sweep(&self, supply: &mut PageSupply) -> Result<()> {
        // Thousands in a row may wait for the same fence.
        let mut pending = None;
        let is_due = |&mut (_, fence): &mut (NodeId, Fence)| {
            let due = pending != Some(fence) && order::is_complete(fence);
            pending = if due { pending } else { Some(fence) };
            due
        };
        let due: Vec<_> = supply.retiring.extract_if(.., is_due).collect();
        let addresses: Vec<_> = {
            let state = self.state.lock();
            due.iter().map(|&(node, _)| state.heap[node].address).collect()
        };
        let (mut result, mut unmapped) = (Ok(()), Vec::new());
        for (entry, address) in due.into_iter().zip(addresses) {
            match supply.pages.unmap(address) {
                Ok(()) => unmapped.push(entry.0),
                Err(error) => {
                    supply.retiring.push(entry);
                    result = Err(error);
                }
            }
        }
        let mut emptied = Vec::new();
        {
            let mut state = self.state.lock();
            for node in unmapped {
                state.counts.retiring -= state.heap[node].size;
                let hole = state.heap.make_hole(node);
                // A space keeps its only hole, so that a trim does not cost the next miss more.
                let space = state.heap[hole].space;
                if state.heap[hole].is_whole_region() && state.heap.holes(space).nth(1).is_some() {
                    let range = state.heap[hole].range();
                    emptied.push((state.heap.carve(hole, range.clone()), range.start));
                }
            }
        }
        for (region, start) in emptied {
            let freed = supply.pages.unreserve(start);
            let heap = &mut self.state.lock().heap;
            match freed {
                Ok(()) => heap.remove_region(region),
                Err(_) => _ = heap.make_hole(region),
            }
            result = result.and(freed);
        }
        result.and(supply.pages.release_unmapped())
    }

    /// Gives back at least `bytes` of ownerless pages and slabs of these spaces, if there are as
    /// many. Says whether it found any.
    pub(super) fn release(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        spaces: &[Space],
        bytes: u64,
    ) -> Result<bool> {
        self.release_if(supply, scope, spaces, bytes, |_| true)
    }

    /// The same, of those that `may_go`.
    pub(super) fn release_if(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        spaces: &[Space],
        bytes: u64,
        may_go: impl Fn(Unit) -> bool,
    ) -> Result<bool> {
        let (mut found, mut slabs) = (0, Vec::new());
        {
            let mut state = self.state.lock();
            // The shortest runs first: long ones serve more sizes.
            let runs: Vec<NodeId> =
                spaces.iter().flat_map(|space| state.heap.smallest_first(NOBODY, space.0, 1)).collect();
            for run in runs {
                let range = state.heap[run].range();
                if found >= bytes {
                    break;
                }
                if let Some(size) =
                    supply.pages.slab_at(range.start).filter(|_| state.heap[run].is_whole_region())
                {
                    if may_go(Unit { start: range.start, is_slab: true }) {
                        slabs.push((state.heap.carve(run, range.clone()), range.start));
                        found += size;
                    }
                    continue;
                }
                let pages: Vec<_> = supply.pages.inside(range).rev().collect();
                for page in pages {
                    if found < bytes && may_go(Unit { start: page.start, is_slab: false }) {
                        found += page.end - page.start;
                        let node = state.heap.carve(run, page);
                        retire(&mut state, supply, node, Fence::DONE);
                    }
                }
            }
        }
        let mut result = Ok(());
        for (node, start) in slabs {
            let removed = supply.pages.remove_slab(start, scope.proof());
            let heap = &mut self.state.lock().heap;
            match removed {
                Ok(()) => heap.remove_region(node),
                Err(_) => _ = heap.free(node, Fence::DONE, Merge::Equals),
            }
            result = result.and(removed);
        }
        if found > 0 {
            log!(debug, device = self.device, bytes = found, "released");
        }
        result.and(self.sweep(supply)).map(|()| found > 0)
    }

    /// Releases ownerless memory until `keep` bytes are held. A page that has moved stays held
    /// while its old address does, so one round may fall short.
    pub(super) fn release_down_to(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        keep: u64,
        may_go: impl Fn(Unit) -> bool,
    ) -> Result<()> {
        while supply.pages.held() > keep {
            let excess = supply.pages.held() - keep;
            if !self.release_if(supply, scope, &Space::ALL, excess, &may_go)? {
                break;
            }
        }
        Ok(())
    }

    /// The fences that idle memory still waits for.
    pub(super) fn awaited(&self) -> Vec<Fence> {
        let supply = self.supply.lock();
        let mut fences = all_awaited(&mut self.lock_after_graph_ends(&supply), &supply);
        fences.retain(|&fence| !order::is_complete(fence));
        fences
    }

    /// Blocks until those of `fences` that have events are complete. No lock may be held. Another
    /// device's failure goes to `foreign`, as the caller may do without the memory that it holds up.
    pub(super) fn stall(&self, fences: &[Fence], foreign: &mut Result<()>) -> Result<()> {
        for fence in fences {
            let timeline = order::timeline(fence.timeline);
            match timeline.wait(fence.sequence) {
                Ok(true) => {
                    log!(debug, device = self.device, "blocked the host");
                    self.count_stall();
                }
                Ok(false) => {}
                Err(error) if self.is_foreign(timeline) => *foreign = Err(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }
}
