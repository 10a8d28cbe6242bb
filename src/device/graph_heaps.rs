//! Allocating from a graph heap, whose graphs share its memory. `heap::captured` has the bookkeeping.
//!
//! It holds no lock across calls. Invariant: a block that is served in a capture, or from captured
//! memory, is bound to a keeper.

use std::sync::atomic::Ordering::Relaxed;

use super::miss::Reuse;
use super::{Device, Extent};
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

    /// The keeper of what the captures that have ended have left. `open` is known not to be one.
    fn shared_keeper(&self, context: &'static Context, open: Option<u64>) -> Result<TimelineRef> {
        let (anyone, mut ended) = (self.keeper(ReusedBy::Anyone, context), Vec::new());
        let captures = self.lock().graphs().captures();
        for capture in captures.into_iter().filter(|&capture| Some(capture) != open) {
            ended.extend((!order::is_open(capture, context)?).then_some(capture));
        }
        self.lock().share_ended_captures(&ended, &anyone);
        Ok(anyone)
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
        let request = |keeper: &TimelineRef| {
            Request::new(size, stream.stream, keeper.id, options, self.settings)
        };
        let (keeper, also_own) = match graph {
            _ if options.captures => {
                let keeper = heap.keeper(ReusedBy::Stream(stream.stream), context);
                (keeper, stream.timeline().or_else(|| stream.before_capture()))
            }
            Some(graph @ (capture, _)) => {
                heap.lock().graphs().add_graph(graph);
                let anyone = heap.shared_keeper(context, Some(capture))?;
                let branch = ReusedBy::Branch { capture, branch: stream.owner() };
                (heap.keeper(branch, context), Some(anyone))
            }
            None => {
                let is_touched = heap.lock().graphs().is_touched;
                let keeper = match is_touched && !options.sync {
                    true if options.is_tensor => {
                        heap.lock().graphs().keeper(ReusedBy::Stream(stream.stream), context)
                    }
                    true => Some(heap.shared_keeper(context, None)?),
                    false => None,
                };
                let reused = keeper.and_then(|keeper| {
                    take_captured(
                        heap,
                        (&stream.kept_by(&keeper), &request(&keeper)),
                        [Some(&keeper), None],
                    )
                });
                let Some(address) = reused else {
                    let served = self.allocate_uncaptured(heap, stream, size, options, before_miss);
                    heap.lock().graphs().is_all_captured = false;
                    return served;
                };
                return Ok(address);
            }
        };
        heap.capture_live_blocks(context);
        let (stream, request) = (stream.kept_by(&keeper), request(&keeper));
        let owners = [Some(&keeper), also_own.as_ref()];
        match take_captured(heap, (&stream, &request), owners)
            .or_else(|| heap.allocate(&stream, &request).0)
        {
            Some(address) => Ok(address),
            None => {
                before_miss();
                self.miss(heap, &stream, &request, Reuse::InGraphHeap(also_own))
            }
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
