//! Taking memory that other streams still have work on, behind a stream wait.
//!
//! Invariant: a block is served only once its stream, or the host, is ordered after all earlier work on it.

use super::Miss;
use crate::blocks::Merge;
use crate::config::When;
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId, keep_latest};
use crate::heap::{Heap, HeapState, Request};
use crate::order;

/// Other streams whose memory one attempt considers waiting for, unless it is thorough.
const MOST_STREAMS: usize = 16;

impl Miss<'_> {
    /// Makes the request's stream wait for `fences` or, if it cannot, leaves them for the host to
    /// wait for. False if one of them turns out to have no event.
    pub(super) fn order_after(&mut self, fences: impl Iterator<Item = Fence>) -> Result<bool> {
        let own = [Some(self.request.owner), self.reuse.timeline().map(|own| own.id)];
        let mut latest = Vec::new();
        fences
            .filter(|fence| !own.contains(&Some(fence.timeline)))
            .for_each(|fence| keep_latest(&mut latest, fence));
        if !latest.is_empty() && !self.may_wait()? {
            self.unfinished = latest;
            return Ok(true);
        }
        for fence in latest {
            let timeline = order::timeline(fence.timeline);
            match timeline.order_after(fence.sequence, self.request.stream)? {
                Some(added) => self.heap.lock().counts.stream_waits += added,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Whether a wait on the stream would do. A capture cannot wait, and a `_sync` block is for any
    /// stream. A stream-bound one may be used by a stream that waited for its own before this call.
    pub(super) fn may_wait(&self) -> Result<bool> {
        Ok(self.request.owner != NOBODY
            && !self.stream.bound
            && self.device.settings.stream_waits != When::Never
            && self.stream.runs()?)
    }

    /// The other streams that have free blocks of the request's space in `heap`, and can be waited for.
    pub(super) fn streams_to_wait_for(&self, heap: &Heap, all: bool) -> Vec<TimelineId> {
        let Request { space, owner: caller, .. } = self.request;
        let fences: Vec<Fence> = {
            let blocks = &heap.lock().blocks;
            let has_blocks = |&owner: &_| {
                owner != caller && blocks.largest_first(owner, space.0).next().is_some()
            };
            let streams = blocks
                .owners()
                .filter(has_blocks)
                .filter(|&owner| !order::timeline(owner).is_graph());
            let most = if all { usize::MAX } else { MOST_STREAMS };
            streams.filter_map(|owner| blocks.newest(owner)).take(most).collect()
        };
        let can_wait = |fence: &Fence| {
            let timeline = order::timeline(fence.timeline);
            matches!(timeline.can_order(fence.sequence), Ok(true))
                || (self.claims_unfinished && self.has_fenced && timeline.lacks_device_fence())
        };
        fences.into_iter().filter(can_wait).map(|fence| fence.timeline).collect()
    }

    /// Makes the stream wait for blocks that wait for recorded streams, and makes them its own.
    pub(super) fn adopt_pending(&mut self, bytes: u64) -> Result<bool> {
        if !self.heap.lock().pending.waits_for_streams() || !self.may_wait()? {
            return Ok(false);
        }
        let claimed = {
            let HeapState { blocks, pending, .. } = &mut *self.heap.lock();
            pending.claim(blocks, self.request.space, bytes)
        };
        if claimed.is_empty() {
            return Ok(false);
        }
        let fences = claimed.iter().flat_map(|(_, fences)| fences.all());
        let adopted = (self.order_after(fences))
            .and_then(|ordered| if ordered { self.stream.fence(None) } else { Ok(None) });
        let HeapState { blocks, pending, .. } = &mut *self.heap.lock();
        let unfinished = !std::mem::take(&mut self.unfinished).is_empty();
        let adopted = adopted.map(|fence| fence.filter(|_| !unfinished));
        for (node, fences) in claimed {
            match adopted {
                Ok(Some(fence)) => {
                    _ = pending.finish(blocks, node, &fences, (fence, Merge::Freely))
                }
                _ => _ = pending.free_or_queue(blocks, node, fences),
            }
        }
        adopted.map(|fence| fence.is_some())
    }
}
