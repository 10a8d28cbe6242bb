//! Allocating from a graph heap, whose graphs share its memory. `heap::captured` has the bookkeeping.
//!
//! It holds no lock across calls. Invariant: a block that is served in a capture, or from captured
//! memory, is bound to a keeper.

use std::sync::atomic::Ordering::Relaxed;

use super::miss::Reuse;
use super::{Device, Extent};
use crate::abi::POOL_ERROR_OUT_OF_MEMORY;
use crate::driver::{Context, Stream};
use crate::error::{Error, Result};
use crate::heap::{Heap, Options, Polling, PoolId, Request, ReusedBy};
use crate::order::{self, Keeper, ResolvedStream, TimelineRef};

impl Heap {
    /// The keeper of a graph heap's memory for those users, which is made if there is none.
    pub fn keeper(&self, reused_by: ReusedBy, context: &'static Context) -> TimelineRef {
        let mut new = None;
        loop {
            if let Some(keeper) = self.lock().graphs().find_or_add_keeper(reused_by, context, new) {
                return keeper;
            }
            new = Some(Keeper::new(context));
        }
    }

    /// A capture may use any block that is live in a graph heap.
    pub fn capture_live_blocks(&self, context: &'static Context) {
        loop {
            let captured = self.lock().capture_live_blocks(context);
            let Err(lacking) = captured else { return };
            self.keeper(lacking, context);
        }
    }

    /// The captures that have touched a graph heap and may still be open.
    pub fn open_captures(&self, context: &Context) -> Result<Vec<u64>> {
        let mut open = order::open_captures(context)?;
        let mut state = self.lock();
        open.retain(|&capture| state.graphs().has_met(capture));
        Ok(open)
    }

    /// The keeper of what the captures that have ended have left. `open` is known not to be one.
    fn shared_keeper(&self, context: &'static Context, open: Option<u64>) -> Result<TimelineRef> {
        let anyone = self.keeper(ReusedBy::Anyone, context);
        // These are listed first, so that none is of a capture which began after the question.
        let mut ended = self.lock().graphs().over_but_for(open.as_slice());
        if !ended.is_empty() {
            let open = self.open_captures(context)?;
            ended.retain(|key| key.is_over(&open));
        }
        self.lock().share_ended_captures(&ended, &anyone);
        Ok(anyone)
    }

    /// The keeper whose memory may serve a stream that does not capture, if there is one.
    fn keeper_outside_captures(
        &self,
        stream: &ResolvedStream,
        options: &Options,
    ) -> Result<Option<TimelineRef>> {
        if options.sync || !self.lock().graphs().is_touched {
            return Ok(None);
        }
        if options.is_tensor {
            return Ok(self
                .lock()
                .graphs()
                .keeper(ReusedBy::Stream(stream.stream), stream.context));
        }
        let anyone = self.shared_keeper(stream.context, None)?;
        let earlier_work = self.lock().graphs().earlier_work;
        if let Some(fence) = earlier_work {
            order::timeline(fence.timeline).poll(fence.sequence)?;
        }
        Ok(earlier_work.is_none_or(order::is_complete).then_some(anyone))
    }
}

/// Serves a request from the free memory of one of `owners`, as a block of `stream`'s keeper.
fn take_captured(
    heap: &Heap,
    (stream, request): (&ResolvedStream, &Request),
    owners: [Option<&TimelineRef>; 2],
) -> Option<u64> {
    let mut state = heap.lock();
    let is_usable =
        state.belongs_to(stream.context) && request.heap.is_some_and(|id| heap.answers_to(id));
    let mut owners = owners.into_iter().flatten().filter(|_| is_usable);
    let node = owners.find_map(|owner| state.take_of(request, owner.id))?;
    Some(state.occupy_on(node, request, stream))
}

impl Device {
    pub(super) fn allocate_in_graph_heap(
        &self,
        heap: &'static Heap,
        stream: &ResolvedStream,
        size: u64,
        options: &Options,
        before_miss: impl FnOnce(),
    ) -> Result<u64> {
        if options.bound && !options.is_tensor {
            return Err(Error::invalid_argument("a graph heap takes no POOL_FLAG_STREAM_BOUND"));
        }
        let (context, graph) = (stream.context, stream.graph().filter(|_| !options.sync));
        let (keeper, also_own) = match graph {
            _ if options.captures => {
                let keeper = heap.keeper(ReusedBy::Stream(stream.stream), context);
                (keeper, stream.timeline().or_else(|| stream.before_capture()))
            }
            Some(graph @ (capture, _)) => {
                heap.lock().graphs().add_graph(graph, context);
                heap.lock().graphs().has_shared_tensors |= options.is_tensor;
                let anyone = heap.shared_keeper(context, Some(capture))?;
                let branch = ReusedBy::Branch { capture, branch: stream.owner() };
                (heap.keeper(branch, context), Some(anyone))
            }
            None => {
                return self.allocate_outside_captures(heap, stream, size, options, before_miss);
            }
        };
        heap.capture_live_blocks(context);
        let request = Request::new(size, stream.stream, keeper.id, options, self.settings);
        let (stream, owners) = (stream.kept_by(&keeper), [Some(&keeper), also_own.as_ref()]);
        let address = match take_captured(heap, (&stream, &request), owners)
            .or_else(|| heap.allocate(&stream, &request).0)
        {
            Some(address) => address,
            None => {
                before_miss();
                self.miss(heap, &stream, &request, Reuse::InGraphHeap(also_own))?
            }
        };
        if let Some((capture, _)) = graph.filter(|_| !options.is_tensor) {
            heap.lock().note_allocated_in(address, capture);
        }
        Ok(address)
    }

    /// Takes captured memory if some fits, and else ordinary memory. Only a full device or limit joins
    /// the two, since that keeps the ordinary part from every later trim.
    fn allocate_outside_captures(
        &self,
        heap: &'static Heap,
        stream: &ResolvedStream,
        size: u64,
        options: &Options,
        before_miss: impl FnOnce(),
    ) -> Result<u64> {
        let kept = |keeper: TimelineRef| {
            let request = Request::new(size, stream.stream, keeper.id, options, self.settings);
            (stream.kept_by(&keeper), request, keeper)
        };
        if let Some((stream, request, keeper)) =
            heap.keeper_outside_captures(stream, options)?.map(kept)
            && let Some(address) = take_captured(heap, (&stream, &request), [Some(&keeper), None])
        {
            return Ok(address);
        }
        let served = self.allocate_uncaptured(heap, stream, size, options, before_miss);
        heap.lock().graphs().is_all_captured = false;
        if !served.as_ref().is_err_and(|error| error.status() == POOL_ERROR_OUT_OF_MEMORY) {
            return served;
        }
        let earlier_work = heap.lock().graphs().earlier_work;
        if let Some(fence) = earlier_work.filter(|&fence| !order::is_complete(fence))
            && stream.runs()?
        {
            self.fence_device()?;
            self.stall(heap, &[fence], &mut Ok(()))?;
        }
        match heap.keeper_outside_captures(stream, options)?.map(kept) {
            Some((stream, request, _)) => {
                self.miss(heap, &stream, &request, Reuse::InGraphHeap(None))
            }
            None => served,
        }
    }

    /// Takes a tensor that was once captured again, at the very `address` that it had.
    pub fn allocate_at(
        &self,
        heap: &'static Heap,
        (address, size, stream): (u64, u64, Stream),
        options: &Options,
    ) -> Result<()> {
        let context = Context::primary(self.number)?;
        let keeper = heap.keeper(ReusedBy::Stream(stream), context);
        let request = Request::new(size, stream, keeper.id, options, self.settings);
        let take = || {
            let mut state = heap.lock();
            let node = state.take_at(address, &request)?;
            state.bound.add(keeper.clone());
            Some(state.occupy(node, &request))
        };
        if take().is_some() {
            return Ok(());
        }
        // Some of it may still wait for a recorded stream.
        let (extent, _entered) = (Extent::Heap(heap), context.enter()?);
        self.stall(heap, &self.awaited(extent), &mut Ok(()))?;
        self.poll(&mut self.supply.lock(), extent, Polling::All)?;
        take().map(drop).ok_or_else(|| {
            Error::invalid_argument(format!(
                "the {size} bytes at {address:#x} are not all captured, free and this stream's"
            ))
        })
    }

    /// Trims the heaps of one of PyTorch's pools, released or not.
    pub fn trim_pool(&self, pool: PoolId) -> Result<()> {
        let heaps =
            self.heaps_in(Extent::Device).into_iter().filter(|heap| heap.pool() == Some(pool));
        heaps.map(|heap| self.trim_extent(Extent::Heap(heap), 0)).fold(Ok(()), Result::and)
    }

    /// Counts the pools that a host has captured graphs in: see `PageSupply::keeps_idle_addresses`.
    pub fn change_pools_with_graphs(&self, change: isize) {
        self.shared.pools_with_graphs.fetch_add(change, Relaxed);
    }
}
