//! Taking memory that other streams still have work on, behind a stream wait.

use super::Miss;
use crate::blocks::Merge;
use crate::config::When;
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId, keep_latest};
use crate::order;
use crate::pool::request::Request;
use crate::pool::state::State;

/// Other streams whose memory one attempt considers waiting for, unless it is thorough.
const LENDERS: usize = 16;

impl Miss<'_> {
    /// Makes the request's stream wait for `fences` or, if it cannot, leaves them for the host to
    /// wait for. False if one of them turns out to have no event.
    pub(super) fn order_after(&mut self, fences: impl Iterator<Item = Fence>) -> Result<bool> {
        let own = [Some(self.request.owner), self.before_capture.as_ref().map(|own| own.id)];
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
                Some(added) => self.pool.state.lock().counts.stream_waits += added,
                None => return Ok(false),
            }
        }
        Ok(true)
    }

    /// Whether a wait on the stream would do. A capture cannot wait, and a `_sync` block is for any
    /// stream. A stream-bound one may be used by a stream that waited for its own before this call.
    pub(super) fn may_wait(&self) -> Result<bool> {
        Ok(self.request.owner != NOBODY
            && !self.route.bound
            && self.pool.settings.stream_waits != When::Never
            && self.route.runs()?)
    }

    /// The other streams that have free blocks here, and can be waited for.
    pub(super) fn lenders(&self, all: bool) -> Vec<TimelineId> {
        let Request { space, owner, .. } = self.request;
        let fences: Vec<Fence> = {
            let heap = &self.pool.state.lock().heap;
            let lends = |&lane: &_| lane != owner && heap.falling(lane, space.0).next().is_some();
            let streams =
                heap.owners().filter(lends).filter(|&lane| !order::timeline(lane).is_graph());
            streams
                .filter_map(|lane| heap.newest(lane))
                .take(if all { usize::MAX } else { LENDERS })
                .collect()
        };
        let can_wait = |fence: &Fence| {
            let timeline = order::timeline(fence.timeline);
            matches!(timeline.can_order(fence.sequence), Ok(true))
                || (self.claims_first && self.has_fenced && timeline.lacks_device_fence())
        };
        fences.into_iter().filter(can_wait).map(|fence| fence.timeline).collect()
    }

    /// Makes the stream wait for blocks that wait for recorded streams, and makes them its own.
    pub(super) fn adopt_parked(&mut self, bytes: u64) -> Result<bool> {
        if !self.pool.state.lock().parked.is_worth_polling() || !self.may_wait()? {
            return Ok(false);
        }
        let blocks = {
            let State { heap, parked, .. } = &mut *self.pool.state.lock();
            parked.claim(heap, self.request.space, bytes)
        };
        if blocks.is_empty() {
            return Ok(false);
        }
        let fences = blocks.iter().flat_map(|(_, release)| release.fences());
        let adopted = (self.order_after(fences))
            .and_then(|ordered| if ordered { self.route.fence(None) } else { Ok(None) });
        let State { heap, parked, .. } = &mut *self.pool.state.lock();
        let unfinished = !std::mem::take(&mut self.unfinished).is_empty();
        let adopted = adopted.map(|fence| fence.filter(|_| !unfinished));
        for (node, release) in blocks {
            match adopted {
                Ok(Some(fence)) => _ = heap.free(node, fence, Merge::Freely),
                _ => _ = parked.park_or_free(heap, node, release),
            }
        }
        adopted.map(|fence| fence.is_some())
    }
}
