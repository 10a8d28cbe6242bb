//! The warm path: allocating and freeing when no page has to change.
//!
//! It takes the heap's lock, and a stream's own lock to record an event. What needs the device is
//! left to the caller: a miss, a fence or a trim.
//!
//! Invariant: the heap's lock is never held over a driver call.

use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::export::{Export, Token};
use super::id::HeapId;
use super::request::Request;
use super::state::HeapState;
use super::uses::{BlockUses, FreeFences, RecordedStream};
use super::{Heap, LockedHeap};
use crate::blocks::{Label, Merge, NodeId, State};
use crate::config::units::MIB;
use crate::driver::{Context, Stream};
use crate::error::{Error, Result};
use crate::fence::{Fence, NOBODY};
use crate::order::{self, FreedBytes, KnownStream, RegisteredStream, ResolvedStream, Timeline};
use crate::tuning;

/// A live block, as it was a moment ago.
pub struct Block {
    pub heap: &'static Heap,
    pub address: u64,
    pub size: u64,
    pub label: Label,
    pub context: &'static Context,
    /// What its free counts towards a registered stream's next event.
    pub freed: Option<FreedBytes>,
    pub uses: BlockUses,
    pub marks: u64,
    /// The timeline that it returns to, if it is stream-bound.
    pub bound_to: Option<&'static Timeline>,
    /// Whether that is a keeper of its graph heap.
    pub is_captured: bool,
}

/// What a free leaves for the device to do.
#[derive(Clone, Copy, PartialEq, Eq)]
#[must_use]
pub enum AfterFree {
    Nothing,
    /// More is idle than a setting or a limit allows.
    Trim,
}

/// What is known of the stream that frees a block.
#[derive(Clone, Copy)]
pub enum FreedOn {
    Unknown,
    Registered(RegisteredStream),
    /// A stream of this context has just been given this fence.
    Fenced(&'static Context, Fence),
}

/// What has come of a warm free. Unless it is done, nothing has changed.
pub enum WarmFree {
    Done(Label),
    /// The block waits only for the stream that frees it, and belongs to this context.
    NeedsFence(&'static Context),
    /// It is a tensor of this context, and waits only for the streams that its marks stand for.
    Marked(&'static Context, u64),
    /// It takes `Block::free`.
    Refused,
}

impl Heap {
    /// Locks the heap for an allocation. A large one first brings back the blocks whose recorded
    /// streams have finished, since cutting another block instead would fragment the heap.
    #[inline(always)]
    fn lock_for(&self, request: &Request) -> LockedHeap<'_> {
        let state = self.lock();
        let Request { space, owner, size, .. } = *request;
        if state.pending.waits_for_streams()
            && !space.is_small()
            && state.blocks.best_uncut(space.0, &[owner], (size, size), request.align).is_none()
        {
            return self.poll_pending(state);
        }
        state
    }

    /// Whether this is still the heap that a request named. It is asked with the heap locked.
    #[inline(always)]
    fn is_still(&self, named: Option<HeapId>) -> bool {
        named.is_none_or(|id| self.answers_to(id))
    }

    /// Serves a stream that does not capture. `None` means that it takes `allocate`, or a miss.
    #[inline(always)]
    pub fn allocate_at_once(&self, stream: KnownStream, request: &Request) -> Option<u64> {
        let mut state = self.lock_for(request);
        if !stream.is_current()
            || !self.is_still(request.heap)
            || !state.belongs_to(stream.context)
            || (request.heap.is_some()
                && state.graphs.as_ref().is_some_and(|graphs| graphs.is_touched))
            || (request.bound_to != NOBODY && state.bound.get(request.bound_to).is_none())
            || state.device_wants_upkeep(request.size)
        {
            return None;
        }
        state.note_caller(request.owner);
        let node = state.take(request)?;
        Some(state.occupy(node, request))
    }

    /// Gives a free block unless this is a miss, and says whether the device wants a fence or a trim.
    pub fn allocate(&self, stream: &ResolvedStream, request: &Request) -> (Option<u64>, bool) {
        let mut state = self.lock_for(request);
        let wants_upkeep = state.device_wants_upkeep(request.size);
        if !self.is_still(request.heap) || !state.belongs_to(stream.context) {
            return (None, wants_upkeep);
        }
        state.note_caller(request.owner);
        let node = state.take(request).or_else(|| state.take_in_view(request));
        (node.map(|node| state.occupy_on(node, request, stream)), wants_upkeep)
    }

    /// Frees a block that nothing else uses, if its label is `wanted`, and it is stream-bound or `on`
    /// gives its fence. `trim` runs, with the heap unlocked, if too much is then idle.
    #[inline(always)]
    pub fn free_at_once(
        &self,
        address: u64,
        on: FreedOn,
        wanted: impl Fn(&Label) -> bool,
        trim: impl FnOnce(),
    ) -> WarmFree {
        let mut state = self.lock();
        let (Some(node), Some(context)) = (state.blocks.find(address), state.context) else {
            return WarmFree::Refused;
        };
        let label = state.blocks[node].label();
        if !wanted(&label) {
            return WarmFree::Refused;
        }
        if state.blocks[node].has_uses {
            return match state.uses.contains_key(&node) {
                true => WarmFree::Refused,
                false => WarmFree::Marked(context, state.marks.of(node)),
            };
        }
        let mut event_due = None;
        let fence = match on {
            _ if label.bound_to != NOBODY => state.bound.fence(label.bound_to),
            FreedOn::Unknown => return WarmFree::NeedsFence(context),
            FreedOn::Registered(stream) if state.belongs_to(stream.known.context) => {
                stream.stamp().inspect(|fence| {
                    let timeline = stream.known.timeline();
                    state.note_caller(fence.timeline);
                    let is_due =
                        state.several_streams && timeline.count_freed(freed_bytes(&state, node));
                    event_due = is_due.then_some(timeline);
                })
            }
            FreedOn::Fenced(context, fence) if state.belongs_to(context) => {
                state.note_caller(fence.timeline);
                Some(fence)
            }
            _ => None,
        };
        let Some(fence) = fence else { return WarmFree::Refused };
        state.vacate(node);
        let run = state.blocks.free(node, fence, Merge::Freely);
        let after = after_free(&state, run);
        state.check();
        drop(state);
        if let Some(timeline) = event_due {
            timeline.fence_stamps();
        }
        if after == AfterFree::Trim {
            trim();
        }
        WarmFree::Done(label)
    }

    /// Adds `marks` to a live tensor, unless it was allocated on `except`, and says whether it did.
    /// `None` if no tensor is there.
    #[inline]
    pub fn mark_tensor(&self, address: u64, marks: u64, except: Option<Stream>) -> Option<bool> {
        let mut state = self.lock();
        let node = state.blocks.find(address)?;
        let label = Some(state.blocks[node].label()).filter(|label| label.is_tensor)?;
        let is_marked = except != Some(Stream::from_number(label.stream));
        if is_marked {
            state.blocks.mark_has_uses(node);
            state.marks.add(node, marks);
        }
        Some(is_marked)
    }

    /// Frees a tensor that `free_at_once` has found marked, under the fences of those streams.
    /// `None` means that it takes `Block::free`.
    #[inline(always)]
    pub fn free_marked(
        &self,
        address: u64,
        first: Fence,
        others: Vec<Fence>,
        trim: impl FnOnce(),
    ) -> Option<Label> {
        let mut locked = self.lock();
        let state = &mut *locked;
        let node = state.blocks.find(address).filter(|node| !state.uses.contains_key(node))?;
        let label = state.blocks[node].label();
        let own = state.bound.fence(label.bound_to)?;
        state.marks.clear(node);
        state.note_caller(own.timeline);
        state.vacate(node);
        let run = state.pending.free_or_queue_tensor(&mut state.blocks, node, own, first, others);
        let wants_trim = run.is_some_and(|run| after_free(state, run) == AfterFree::Trim);
        state.check();
        drop(locked);
        if wants_trim {
            trim();
        }
        Some(label)
    }

    /// The live block that starts at `address`.
    pub fn block(&'static self, address: u64) -> Option<Block> {
        let state = self.lock();
        let id = state.blocks.find(address)?;
        let (node, label) = (&state.blocks[id], state.blocks[id].label());
        let bound_to = state.bound.get(label.bound_to);
        Some(Block {
            heap: self,
            address,
            size: node.size,
            label,
            context: state.context?,
            freed: (state.several_streams || node.has_uses).then(|| freed_bytes(&state, id)),
            uses: state.uses.get(&id).cloned().unwrap_or_default(),
            marks: state.marks.of(id),
            bound_to,
            is_captured: state.graphs.is_some() && bound_to.is_some_and(Timeline::is_graph),
        })
    }
}

impl Block {
    pub fn requested_range(&self) -> Range<u64> {
        self.address..self.address + self.label.requested
    }

    /// Another thread may have freed the block, and even been given its address again.
    fn node(&self, state: &HeapState) -> Result<NodeId> {
        let is_the_same = |&node: &NodeId| state.blocks[node].label().id == self.label.id;
        let node = state.blocks.find(self.address).filter(is_the_same);
        node.ok_or_else(|| Error::invalid_pointer(self.address))
    }

    /// A tensor is added to the finished tensors when its wait is over, even if that is at once.
    pub fn free(&self, mut fences: FreeFences) -> Result<AfterFree> {
        let state = &mut *self.heap.lock();
        let node = self.node(state)?;
        if state.blocks[node].has_uses {
            state.uses.remove(&node);
            state.marks.clear(node);
        }
        fences.is_tensor = self.label.is_tensor;
        state.note_caller(fences.own.timeline);
        state.vacate(node);
        let run = state.pending.free_or_queue(&mut state.blocks, node, fences);
        state.check();
        Ok(run.map_or(AfterFree::Nothing, |run| after_free(state, run)))
    }

    /// Lets other processes import the block with the token that this gives, which is `new` the first time.
    pub fn export(&self, new: Token) -> Result<Token> {
        let mut state = self.heap.lock();
        let node = self.node(&state)?;
        Ok(state.uses_of(node).export.get_or_insert_with(|| Export::new(new)).token)
    }

    /// Notes one more stream that uses the block, and the capture that the stream is in.
    pub fn add_use(&self, stream: RecordedStream, graph: Option<(u64, Fence)>) -> Result<()> {
        let mut state = self.heap.lock();
        let node = self.node(&state)?;
        let uses = state.uses_of(node);
        let key = |recorded: &RecordedStream| (recorded.stream, recorded.context.id);
        match uses.streams.iter_mut().find(|known| key(known) == key(&stream)) {
            Some(known) => known.timeline = stream.timeline.or(known.timeline.take()),
            None => uses.streams.push(stream),
        }
        if let Some(graph) = graph.filter(|graph| !uses.graphs.contains(graph)) {
            // A weight may be recorded in one graph after another, for ever.
            uses.graphs.retain(|&(_, fence)| !order::is_complete(fence));
            uses.graphs.push(graph);
        }
        Ok(())
    }
}

#[inline(always)]
fn freed_bytes(state: &HeapState, node: NodeId) -> FreedBytes {
    let share = (state.counts.used + state.blocks.free_bytes()) / tuning::events_per_heap() as u64;
    FreedBytes { bytes: state.blocks[node].size, between_events: share.max(32 * MIB) }
}

/// A run that cannot contain a page or be a slab is not worth a trim's driver calls.
#[inline(always)]
fn after_free(state: &HeapState, run: NodeId) -> AfterFree {
    let allowed = state.shared.idle_allowed.load(Relaxed);
    let is_too_much =
        state.is_over_limit || (allowed != u64::MAX && state.device_bytes().free > allowed);
    let run = &state.blocks[run];
    let may_release = || run.size >= 2 * MIB || run.is_whole_region();
    // The last sleeping block's free gives back the host memory.
    let ends_sleep = run.state == State::Asleep && state.counts.asleep == 0;
    if ends_sleep || (is_too_much && may_release()) { AfterFree::Trim } else { AfterFree::Nothing }
}
