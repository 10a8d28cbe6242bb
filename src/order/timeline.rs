//! One timeline: handing out its fences, and learning which are complete.
//!
//! It owns its events, which it records, queries and waits for. A *stamp* is a fence that is handed out
//! before its event is recorded. Invariant: `completed` only rises, and never passes unfinished work.

use std::cell::LazyCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed as Loose, Ordering::SeqCst};

use super::events::{EventLog, RecordedEvent};
use crate::driver::{Capture, Context, ContextGuard, Event, Graph, Node, Relaxed, Stream, code};
use crate::error::Result;
use crate::fence::{Fence, TimelineId};
use crate::lock_free::AtomicRef;
use crate::sync::Lock;

/// A free on a registered stream, and the bytes of such frees that earn it an event. One that is
/// only recorded when another stream needs the memory is still pending at that moment.
#[derive(Clone, Copy)]
pub struct FreedBytes {
    pub bytes: u64,
    pub between_events: u64,
}

/// Sequences only ever rise, also when the timeline passes to another stream or graph. So a fence
/// from an earlier life reads as complete, which it is.
pub struct Timeline {
    pub id: TimelineId,
    /// Raised *before* an event is recorded, so `issued + 1` is always a record yet to begin.
    issued: AtomicU64,
    recorded: AtomicU64,
    completed: AtomicU64,
    /// The latest fence that was handed out with no event of the stream's to come.
    deferred: AtomicU64,
    unfenced_bytes: AtomicU64,
    /// Whether it is a branch whose graph still lives. This and the next are apart from `inner`,
    /// whose lock may be held over a driver call.
    graph: AtomicBool,
    /// `None` for a branch whose graph's end is all that its fence waits for. It changes only with
    /// `inner` locked.
    context: AtomicRef<Context>,
    inner: Lock<Inner>,
}

#[derive(Default)]
struct Inner {
    /// The stream, while it is registered.
    registered_stream: Option<Stream>,
    events: EventLog,
    /// Of a branch: its capture's id, and where its stream stood in the graph at the last call.
    capture: u64,
    tips: Vec<Node>,
}

impl Timeline {
    pub(super) fn new(id: TimelineId) -> Self {
        Self {
            id,
            issued: 0.into(),
            recorded: 0.into(),
            completed: 0.into(),
            deferred: 0.into(),
            unfenced_bytes: 0.into(),
            graph: false.into(),
            context: AtomicRef::none(),
            inner: Lock::default(),
        }
    }

    /// Begins a new life. A branch that is given a context waits for its graph's end, and after
    /// that for a device fence. The timeline must be idle.
    pub(super) fn assign(&self, context: Option<&'static Context>, is_branch: bool) {
        let mut inner = self.inner.lock();
        if let Some(earlier) = self.context() {
            inner.events.give_back_thinned(0, earlier);
        }
        *inner = Inner::default();
        self.graph.store(is_branch, SeqCst);
        self.context.set(context);
        let start = self.issued.load(SeqCst).max(self.completed());
        self.issued.store(start, SeqCst);
        self.completed.store(start, SeqCst);
    }

    #[inline]
    pub fn completed(&self) -> u64 {
        self.completed.load(SeqCst)
    }

    /// Whether every fence handed out is complete. Not for a registered stream's timeline.
    pub(super) fn is_idle(&self) -> bool {
        self.completed() >= self.recorded.load(SeqCst).max(self.deferred.load(SeqCst))
    }

    /// Whether it is a branch whose graph still lives.
    #[inline]
    pub fn is_graph(&self) -> bool {
        self.graph.load(SeqCst)
    }

    /// Completing comes last, since the timeline may begin a new life right after it.
    pub(super) fn end_graph(&self) {
        let completes = self.context().is_none();
        self.graph.store(false, SeqCst);
        if completes {
            self.completed.fetch_add(1, SeqCst);
        }
    }

    fn context(&self) -> Option<&'static Context> {
        self.context.get()
    }

    pub fn is_on_another_device(&self, than: i32) -> bool {
        self.context().is_some_and(|context| context.device != than)
    }

    /// A fence for all work so far, which the next record will complete.
    #[inline]
    pub(super) fn stamp(&self) -> Fence {
        Fence { timeline: self.id, sequence: self.issued.load(SeqCst) + 1 }
    }

    /// A stamp that keeps the timeline from being reused, and that the next device fence covers.
    #[inline]
    pub fn defer(&self) -> Fence {
        let fence = self.stamp();
        if self.deferred.load(SeqCst) < fence.sequence {
            self.deferred.fetch_max(fence.sequence, SeqCst);
        }
        fence
    }

    pub fn last_recorded(&self) -> Fence {
        Fence { timeline: self.id, sequence: self.recorded.load(SeqCst) }
    }

    /// Whether a deferred fence has no event yet, and could be given one.
    pub fn lacks_device_fence(&self) -> bool {
        self.deferred.load(SeqCst) > self.recorded.load(SeqCst).max(self.completed())
            && !self.is_graph()
    }

    /// Gives a sequence from `close` the event of a device fence that was recorded after it.
    pub(super) fn add_event(&self, sequence: u64, event: Arc<Event>) {
        let mut inner = self.inner.lock();
        if let Some(context) = self.context().filter(|_| self.recorded.load(SeqCst) < sequence) {
            inner.events.push(RecordedEvent { sequence, event }, context);
            self.recorded.store(sequence, SeqCst);
        }
    }

    /// Counts stamped bytes, and says whether an event is due. A lost update only delays one.
    #[inline]
    pub fn count_freed(&self, freed: FreedBytes) -> bool {
        let total = self.unfenced_bytes.load(Loose) + freed.bytes;
        self.unfenced_bytes.store(total, Loose);
        total >= freed.between_events
    }

    /// Records an event on this timeline's own stream, which must not be capturing.
    pub(super) fn record(&self, stream: Stream, entered: &ContextGuard) -> Result<Fence> {
        self.record_locked(&mut self.inner.lock(), stream, entered)
    }

    /// Like `record`, for a caller that holds no reference. `None` unless the timeline
    /// `is_still_the_streams` once it is locked.
    #[inline(always)]
    pub(super) fn record_if(
        &self,
        is_still_the_streams: impl FnOnce() -> bool,
        stream: Stream,
        entered: &ContextGuard,
    ) -> Result<Option<Fence>> {
        let mut inner = self.inner.lock();
        if !is_still_the_streams() {
            return Ok(None);
        }
        self.record_locked(&mut inner, stream, entered).map(Some)
    }

    pub(super) fn may_be_recording(&self) -> bool {
        self.inner.try_lock().is_none()
    }

    #[inline(always)]
    fn record_locked(&self, inner: &mut Inner, stream: Stream, _: &ContextGuard) -> Result<Fence> {
        let context = self.context().expect("a graph's timeline takes no events");
        let sequence = self.issued.fetch_add(1, SeqCst) + 1;
        self.unfenced_bytes.store(0, Loose);
        inner.events.record(sequence, stream, context)?;
        self.recorded.store(sequence, SeqCst);
        Ok(Fence { timeline: self.id, sequence })
    }

    /// Like `record`, for a stream that the caller did not name, and that another thread may
    /// therefore begin to capture at any moment. `None` if it has.
    #[inline(always)]
    pub(super) fn record_unless_captured(
        &self,
        stream: Stream,
        entered: &ContextGuard,
    ) -> Result<Option<Fence>> {
        let mut inner = self.inner.lock();
        let fence = self.record_locked(&mut inner, stream, entered)?;
        let runs = stream.capture().map(|capture| capture == Capture::None);
        if !matches!(runs, Ok(true)) {
            self.discard_event(&mut inner, fence.sequence);
        }
        Ok(runs?.then_some(fence))
    }

    /// Drops an event that a capture may have taken. Its fences then need a device fence.
    fn discard_event(&self, inner: &mut Inner, sequence: u64) {
        let Some(context) = self.context() else { return };
        self.deferred.fetch_max(sequence, SeqCst);
        self.recorded.store(inner.events.remove(sequence, context), SeqCst);
    }

    /// Whether an event is complete, or `None` if a capture turns out to have taken it.
    #[inline(always)]
    fn query(&self, recorded: &RecordedEvent, relaxed: &Relaxed) -> Result<Option<bool>> {
        match recorded.event.is_complete(relaxed) {
            Err(error) if error.is(code::CAPTURED_EVENT) => {
                self.discard_event(&mut self.inner.lock(), recorded.sequence);
                Ok(None)
            }
            result => result.map(Some),
        }
    }

    /// Moves a branch on to where `graph` stands. False if that is not after its last call: the
    /// handle has come back as another stream, or the stream's dependencies were set anew.
    pub(super) fn continue_branch(&self, graph: &Graph) -> Result<bool> {
        let mut inner = self.inner.lock();
        let follows = graph.follows(&inner.tips)?;
        if follows {
            inner.capture = graph.capture;
            inner.tips.clone_from(&graph.tips);
        }
        Ok(follows)
    }

    /// Of a branch.
    pub(super) fn capture(&self) -> u64 {
        self.inner.lock().capture
    }

    pub(super) fn remember_stream(&self, stream: Stream) {
        self.inner.lock().registered_stream = Some(stream);
    }

    /// Fences every stamp, and never touches the handle again.
    pub(super) fn forget_stream(&self) -> Result<()> {
        let sequence = self.defer().sequence;
        if self.pending_in(sequence)?.is_some() {
            self.cover(sequence)?;
        }
        self.inner.lock().registered_stream = None;
        Ok(())
    }

    /// The event that will complete `sequence`, recorded now if need be. `None` if it is complete
    /// already, or if there is no event and the stream cannot be given one.
    fn cover(&self, sequence: u64) -> Result<Option<RecordedEvent>> {
        Ok(self.cover_locked(&mut self.inner.lock(), sequence)?.cloned())
    }

    #[inline(always)]
    fn cover_locked<'a>(
        &self,
        inner: &'a mut Inner,
        sequence: u64,
    ) -> Result<Option<&'a RecordedEvent>> {
        if self.completed() >= sequence {
            return Ok(None);
        }
        if let (Some(stream), Some(context)) = (inner.registered_stream, self.context())
            && inner.events.covering(sequence).is_none()
        {
            let entered = context.enter()?;
            if stream != Stream::LEGACY || stream.capture()? == Capture::None {
                self.record_locked(inner, stream, &entered)?;
            }
        }
        Ok(inner.events.covering(sequence))
    }

    /// Records an event for the stamps so far. If that fails, a later one covers them.
    pub fn fence_stamps(&self) {
        let _ = self.cover(self.stamp().sequence);
    }

    /// The context, if `sequence` is pending there. A reset has ended all of a context's work.
    fn pending_in(&self, sequence: u64) -> Result<Option<&'static Context>> {
        let Some(context) = self.context().filter(|_| self.completed() < sequence) else {
            return Ok(None);
        };
        if context.is_alive()? {
            return Ok(Some(context));
        }
        self.end(context);
        Ok(None)
    }

    /// Completes every fence, if the timeline still belongs to `context`, which has been reset.
    pub(super) fn end(&self, context: &Context) {
        if let Some(sequence) = self.close(context) {
            self.complete(sequence);
        }
    }

    /// A sequence that covers every fence so far and no later one, if the timeline is `context`'s
    /// and no graph holds it up.
    pub(super) fn close(&self, context: &Context) -> Option<u64> {
        let _locked = self.inner.lock();
        let closes = self.context().is_some_and(|own| own.is(context)) && !self.is_graph();
        closes.then(|| self.issued.fetch_add(1, SeqCst) + 1)
    }

    pub(super) fn complete(&self, sequence: u64) {
        self.complete_locked(&mut self.inner.lock(), sequence);
    }

    #[inline(always)]
    fn complete_locked(&self, inner: &mut Inner, sequence: u64) {
        // If the timeline has passed to a graph meanwhile, `sequence` is from its past.
        if let Some(context) = self.context() {
            self.completed.fetch_max(sequence, SeqCst);
            inner.events.drop_through(sequence, context);
        }
    }

    /// Learns how far the stream has come, up to `sequence`, without waiting. It costs one query
    /// on a busy stream, two on an idle one, and otherwise a binary search.
    pub fn poll(&self, sequence: u64) -> Result<()> {
        let Some(context) = self.pending_in(sequence)? else { return Ok(()) };
        self.poll_in(sequence, &context.enter()?, &Relaxed::enter()?)
    }

    /// The same in the timeline's context, which is known to live.
    fn poll_in(&self, sequence: u64, _: &ContextGuard, relaxed: &Relaxed) -> Result<()> {
        let mut inner = self.inner.lock();
        let covering = self.cover_locked(&mut inner, sequence)?;
        let mut below = covering.map_or(sequence, |recorded| recorded.sequence + 1);
        for round in 0.. {
            let count = inner.events.count_below(below);
            let Some(last) = count.checked_sub(1) else { break };
            let recorded = inner.events.get([0, last, count / 2][round.min(2)]).cloned();
            let Some(recorded) = recorded else { break };
            drop(inner);
            let (sequence, done) = (recorded.sequence, self.query(&recorded, relaxed)?);
            drop(recorded);
            if round == 0 && done != Some(true) {
                break;
            }
            inner = self.inner.lock();
            match done {
                Some(true) => self.complete_locked(&mut inner, sequence),
                _ => below = sequence,
            }
        }
        Ok(())
    }

    /// `poll` for several timelines. It asks about a reset, and enters, once for those of `context`.
    /// After a failure, fences just stay pending.
    #[inline]
    pub fn poll_each<'a>(context: &Context, each: impl Iterator<Item = (&'a Self, u64)>) {
        let enter = || {
            context.is_alive().ok().filter(|&is_alive| is_alive)?;
            Some((context.enter().ok()?, Relaxed::enter().ok()?))
        };
        let entered = LazyCell::new(enter);
        for (timeline, sequence) in
            each.filter(|&(timeline, sequence)| timeline.completed() < sequence)
        {
            let _ = match timeline
                .context()
                .filter(|own| own.is(context))
                .and_then(|_| entered.as_ref())
            {
                Some((entered, relaxed)) => timeline.poll_in(sequence, entered, relaxed),
                None => timeline.poll(sequence),
            };
        }
    }

    /// Polls for every event recorded.
    pub(super) fn poll_recorded(&self) -> Result<()> {
        self.poll(self.recorded.load(SeqCst))
    }

    /// Blocks until `sequence` is complete or, if it has no event, as much before it as has one.
    /// Says whether it blocked.
    pub fn wait(&self, sequence: u64) -> Result<bool> {
        let Some(context) = self.pending_in(sequence)? else { return Ok(false) };
        let latest = || self.inner.lock().events.covering(self.recorded.load(SeqCst)).cloned();
        let Some(recorded) = self.cover(sequence)?.or_else(latest) else { return Ok(false) };
        let (_entered, relaxed) = (context.enter()?, Relaxed::enter()?);
        let Some(done) = self.query(&recorded, &relaxed)? else { return Ok(false) };
        let RecordedEvent { sequence, event } = recorded;
        if !done {
            event.synchronize(&relaxed)?;
        }
        drop(event);
        self.complete(sequence);
        Ok(!done)
    }

    /// Whether `order_after` can be expected to work.
    pub fn can_order(&self, sequence: u64) -> Result<bool> {
        let covered = self.pending_in(sequence)?.is_some() && self.cover(sequence)?.is_some();
        Ok(covered || self.completed() >= sequence)
    }

    /// Orders later work on `stream` after `sequence`. Gives the number of waits that took, or
    /// `None` if there is no event to wait for.
    pub fn order_after(&self, sequence: u64, stream: Stream) -> Result<Option<u64>> {
        if self.pending_in(sequence)?.is_some()
            && let Some(recorded) = self.cover(sequence)?
        {
            return stream.wait(&recorded.event).map(|()| Some(1));
        }
        Ok((self.completed() >= sequence).then_some(0))
    }
}
