//! Learning which of a heap's freed blocks have finished.
//!
//! It queries events with the heap unlocked, and never waits. Invariant: a block becomes ownerless
//! only once the host has seen its fence complete.

use super::state::HeapState;
use super::{Heap, LockedHeap};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId, keep_latest};
use crate::order::{self, Timeline};
use crate::{hash, tuning};

/// Timelines polled at once for each of: recorded streams, old addresses.
const POLLED: usize = 4;
/// Unfinished blocks of one owner that a miss looks past, so that its cost has a bound. Looking
/// past this many takes less time than the one mapping that a find would save.
const MOST_UNFINISHED: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Polling {
    /// A few timelines in turn, but not the caller's, whose free blocks it can use anyway.
    Few {
        caller: TimelineId,
    },
    All,
}

fn passed(timeline: &Timeline) -> Fence {
    Fence { timeline: timeline.id, sequence: timeline.completed() }
}

impl HeapState {
    /// The newest fences of up to `most` timelines that own free blocks, each in its turn. A living
    /// graph is left out until it ends, so that any number of them cost nothing.
    fn next_owners(&mut self, most: usize, except: TimelineId) -> Vec<Fence> {
        let mut fences = Vec::new();
        for _ in 0..self.blocks.owner_count() {
            let Some(fence) = (fences.len() < most).then(|| self.blocks.next_owner()).flatten()
            else {
                break;
            };
            if order::timeline(fence.timeline).is_graph() {
                self.blocks.suspend_last_owner();
            } else if fence.timeline != except {
                fences.push(fence);
            }
        }
        fences
    }

    /// What the views that have no more use wait for, but for graphs.
    fn closed_view_fences(&self) -> impl Iterator<Item = Fence> {
        let fences = self.blocks.unused_views().flat_map(|view| view.fences.iter().copied());
        fences.filter(|&fence| {
            !order::is_complete(fence) && !order::timeline(fence.timeline).is_graph()
        })
    }

    /// The latest fence of every timeline that idle memory or `more` wait for, but for living graphs.
    pub fn all_awaited(&mut self, more: impl Iterator<Item = Fence>) -> Vec<Fence> {
        let mut latest = hash::new();
        let free = self.next_owners(usize::MAX, NOBODY).into_iter();
        let more = more.chain(self.closed_view_fences());
        for fence in free.chain(self.pending.all_fences()).chain(more).filter(|f| !f.is_done()) {
            let kept = latest.entry(fence.timeline).or_insert(fence);
            *kept = fence.max(*kept);
        }
        latest.into_values().collect()
    }

    fn some_awaited(
        &mut self,
        more: impl Iterator<Item = Fence>,
        caller: TimelineId,
    ) -> Vec<Fence> {
        let mut fences: Vec<Fence> = Vec::new();
        for fence in more.chain(self.closed_view_fences()) {
            if fences.len() < POLLED || fences.iter().any(|kept| kept.timeline == fence.timeline) {
                keep_latest(&mut fences, fence);
            }
        }
        let pending = self.pending.next_streams(&mut [Fence::DONE; POLLED]).to_vec();
        let free = self.next_owners(tuning::streams_polled() as usize, caller);
        pending.into_iter().chain(free).for_each(|fence| keep_latest(&mut fences, fence));
        fences
    }

    /// Puts what a graph has kept back among the rest.
    pub fn graph_ended(&mut self, timeline: TimelineId) {
        self.blocks.resume_owner(timeline);
        self.pending.graph_ended(&mut self.blocks, timeline);
    }

    /// Whether graphs that were not known to have ended keep idle memory.
    pub fn waits_for_graphs(&self) -> bool {
        self.blocks.has_suspended_owners() || self.pending.waits_for_graphs()
    }

    /// The idle bytes that living graphs keep, by a walk over them.
    pub fn bytes_for_graphs(&self) -> u64 {
        let free = self.blocks.free_bytes_of(|owner| order::timeline(owner).is_graph());
        free + self.pending.bytes_for_graphs(&self.blocks)
    }
}

impl Heap {
    /// Makes finished memory ownerless. `retiring` are the fences of old addresses, polled with it.
    pub fn poll(&self, polling: Polling, retiring: impl Iterator<Item = Fence>) -> Result<()> {
        let (awaited, except, most_unfinished) = match polling {
            Polling::Few { caller } => {
                (self.lock().some_awaited(retiring, caller), caller, MOST_UNFINISHED)
            }
            Polling::All => (self.lock().all_awaited(retiring), NOBODY, usize::MAX),
        };
        let mut finished = Vec::new();
        for fence in awaited {
            let timeline = order::timeline(fence.timeline);
            match timeline.poll(fence.sequence) {
                // Another device's trouble only keeps its fences pending.
                Err(error) if !timeline.is_on_another_device(self.device) => return Err(error),
                _ => finished.push(passed(timeline)),
            }
        }
        let state = &mut *self.lock();
        finished.iter().for_each(|&fence| _ = state.pending.advance(&mut state.blocks, fence));
        for fence in finished.into_iter().filter(|fence| fence.timeline != except) {
            state.blocks.reclaim(fence, most_unfinished);
        }
        state.check();
        Ok(())
    }

    /// Polls only the streams that pending blocks wait for, and locks the heap again.
    #[inline(never)]
    pub(super) fn poll_pending<'a>(&'a self, mut locked: LockedHeap<'a>) -> LockedHeap<'a> {
        let mut room = [Fence::DONE; POLLED];
        // A block is filed under one of its streams at a time, so it may take a round for each.
        loop {
            let awaited = locked.pending.next_streams(&mut room);
            let Some(context) = locked.context else { return locked };
            drop(locked);
            let timelines =
                || awaited.iter().map(|fence| (order::timeline(fence.timeline), fence.sequence));
            // After a failure the blocks stay pending, and a miss reports it.
            Timeline::poll_each(context, timelines());
            locked = self.lock();
            let HeapState { blocks, pending, .. } = &mut *locked;
            if timelines().filter(|(timeline, _)| pending.advance(blocks, passed(timeline))).count()
                == 0
            {
                return locked;
            }
        }
    }
}
