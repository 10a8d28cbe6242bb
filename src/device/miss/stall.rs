//! The last resort of a miss: blocking the host, and making the device fences that this needs.
//!
//! Invariant: no lock is held while the host waits.

use super::Miss;
use crate::blocks::NodeId;
use crate::device::Extent;
use crate::error::Result;
use crate::fence::{Fence, NOBODY};
use crate::heap::{FreeFences, Placement};
use crate::order;

/// What a round of waiting does first. Each goes further than the one before.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Round {
    /// Only the events that there are.
    Streams,
    /// A device fence, for what has no event.
    Device,
    /// All of the device's work, since a destroyed graph ends only with its last launch.
    Launches,
}

impl Miss<'_> {
    pub(super) fn stalling(&mut self) -> Result<Option<u64>> {
        let mut foreign = Ok(());
        // The last is for the graphs that have then ended, and for what other threads have freed.
        for round in [Round::Streams, Round::Device, Round::Launches, Round::Device] {
            if !self.could_fit() {
                break;
            }
            self.prepare(round)?;
            // Another stream may be held up by something that waits for us. So the caller's own is
            // first, and no more are waited for than twice as many as it takes.
            let mut awaited = self.device.awaited(self.useful_extent());
            awaited.sort_unstable_by_key(|&fence| (fence.timeline != self.request.owner, fence));
            let mut waited = 0;
            loop {
                let next = (2 * waited).max(1).min(awaited.len());
                self.device.stall(self.heap, &awaited[waited..next], &mut foreign)?;
                if let Some(address) = self.with_supply(Self::after_stalling)? {
                    return Ok(Some(address));
                }
                waited = next;
                if waited == awaited.len() {
                    break;
                }
            }
            if awaited.is_empty() && !self.device.waits_for_graphs(self.useful_extent()) {
                break;
            }
            // Other threads may take whatever finishes before this one can, again and again.
            self.claims_unfinished = true;
        }
        foreign.map(|()| None)
    }

    /// A `_sync` block is for any stream, so no wait on one stream makes a busy stream's memory fit
    /// for it. The host waits instead, or frees in stream order would pile up to the device's end.
    pub(super) fn stalling_at_growth_cap(&mut self) -> Result<Option<u64>> {
        if self.request.owner != NOBODY
            || self.device.held_bytes() + self.request.size <= self.growth_cap()
            || !self.stream.runs()?
        {
            return Ok(None);
        }
        let found = self.with_supply(Self::growing_modestly)?;
        if found.is_some() || !self.could_fit() {
            return Ok(found);
        }
        if self.request.placement == Placement::Exact {
            // Such memory cannot be claimed. The next attempt releases it, once it has finished.
            let awaited = self.device.awaited(Extent::Heap(self.heap));
            return self.device.stall(self.heap, &awaited, &mut Ok(())).map(|()| None);
        }
        self.claims_unfinished = true;
        let found = self.with_supply(Self::growing_modestly);
        self.claims_unfinished = false;
        found
    }

    fn prepare(&mut self, round: Round) -> Result<()> {
        match round {
            Round::Streams => self.device.notice_ended_graphs(self.useful_extent()),
            Round::Device => self.fence_between_captures()?,
            Round::Launches => {
                if self.device.bytes_for_graphs(self.useful_extent()) >= self.short.max(1) {
                    let device = order::device_timeline(self.stream.context);
                    device.defer();
                    self.fence_between_captures()?;
                    self.device.stall(self.heap, &[device.last_recorded()], &mut Ok(()))?;
                }
                self.device.notice_ended_graphs(self.useful_extent());
            }
        }
        Ok(())
    }

    /// Where threads take turns to capture, there may be a moment for a fence only if this waits.
    fn fence_between_captures(&mut self) -> Result<()> {
        if !self.gave_up_on_captures && self.stream.runs()? {
            self.gave_up_on_captures = order::wait_for_captures(self.stream.context)?;
        }
        self.fence_device()
    }

    /// Blocks until a claimed node's memory is finished. Unless that succeeds, the node goes back.
    pub(super) fn wait_for_claimed(&mut self, node: NodeId) -> Result<bool> {
        let mut waits = std::mem::take(&mut self.unfinished);
        if waits.is_empty() {
            return Ok(true);
        }
        let lacks_fence = |fence: &Fence| order::lacks_device_fence(fence.timeline);
        let fenced = if waits.iter().any(lacks_fence) { self.fence_device() } else { Ok(()) };
        let waited = fenced.and_then(|()| self.device.stall(self.heap, &waits, &mut Ok(())));
        if waits.iter().all(|&fence| order::is_complete(fence)) {
            return Ok(true);
        }
        // It may also have the work of the caller's own stream on it.
        waits.extend(self.reuse.timeline().map(|timeline| timeline.defer()));
        if self.request.owner != NOBODY {
            waits.push(self.stream.bound_timeline().defer());
        }
        let state = &mut *self.heap.lock();
        let fences = FreeFences { others: waits, captured: true, ..FreeFences::default() };
        state.pending.free_or_queue(&mut state.blocks, node, fences);
        waited.map(|()| false)
    }
}
