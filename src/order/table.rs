//! The process's timelines: whose each is, and reusing those of streams and graphs that are gone.
//!
//! Finding a timeline by its number or by a known stream takes no lock. The table's lock is for new
//! streams and for captures. Invariant: a timeline passes to another owner only while it is idle and
//! no `TimelineRef` to it exists, and after the epoch has risen.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering::SeqCst};

use super::timeline::Timeline;
use crate::driver::{Context, Stream};
use crate::fence::{Fence, TimelineId};
use crate::hash::{self, Map};
use crate::lock_free::{AtomicRef, GrowingArray, SortedMap};
use crate::sync::{Lock, this_thread};

/// Nothing says when a stream is destroyed, unless its handle comes back. Past this many
/// timelines, an idle one is taken from a stream that may still live, which costs it one miss.
const MANY: usize = 2048;
/// Candidates for reuse tried for each new timeline. Above one, so that they cannot pile up.
const CANDIDATES: usize = 4;

/// Whose a timeline is. A stream has a second one for its stream-bound blocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    /// By `cuStreamGetId`.
    Stream { id: u64, bound: bool },
    /// By the context's id.
    Legacy { context: u64, bound: bool },
    /// No stream's, by the context's id.
    Device(u64),
    /// A stream's branch of a capture, by the capture's id.
    Branch(u64, StreamHandle),
}

impl Key {
    /// Its key in `BY_STREAM`. The drivers' ids are counters, far below 2^62.
    #[inline]
    fn of_stream(self) -> Option<u64> {
        let (id, is_legacy, bound) = match self {
            Self::Stream { id, bound } => (id, false, bound),
            Self::Legacy { context, bound } => (context, true, bound),
            Self::Device(_) | Self::Branch(..) => return None,
        };
        Some(id.checked_mul(4)? | u64::from(is_legacy) << 1 | u64::from(bound))
    }
}

/// The handle under which a stream was met. Another stream may have the same one later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StreamHandle {
    stream: Stream,
    bound: bool,
    thread_and_device: Option<(usize, i32)>,
}

impl StreamHandle {
    pub fn of(stream: Stream, bound: bool, context: &Context) -> Self {
        let thread = || (this_thread(), context.device);
        Self { stream, bound, thread_and_device: (stream == Stream::PER_THREAD).then(thread) }
    }
}

/// A timeline's place in memory, which outlasts its owners. No two share a cache line.
#[repr(align(128))]
pub(super) struct Slot {
    pub timeline: Timeline,
    context: AtomicRef<Context>,
    references: AtomicUsize,
}

impl Slot {
    pub fn context(&self) -> &'static Context {
        self.context.get().expect("a slot is made with a context")
    }

    /// References are read first: once there are none, nobody can hand out another fence.
    fn is_reusable(&self) -> bool {
        self.references.load(SeqCst) == 0 && self.timeline.is_idle()
    }
}

static EPOCH: AtomicU64 = AtomicU64::new(1);

/// It rises before a timeline passes to another owner, and after a registration has changed.
#[inline(always)]
pub(super) fn epoch() -> u64 {
    EPOCH.load(SeqCst)
}

pub(super) fn raise_epoch() {
    EPOCH.fetch_add(1, SeqCst);
}

/// A stream's timeline, as it was found a moment ago. This does not keep it from passing to another
/// stream, so `is_current` must be asked with the heap or the timeline locked.
#[derive(Clone, Copy)]
pub struct KnownStream {
    pub(super) slot: &'static Slot,
    pub context: &'static Context,
    /// From before the slot was found.
    pub(super) epoch: u64,
}

impl KnownStream {
    #[inline(always)]
    pub(super) fn find(key: Key) -> Option<Self> {
        let epoch = epoch();
        let slot = BY_STREAM.get(key.of_stream()?)?;
        Some(Self { slot, context: slot.context(), epoch })
    }

    #[inline]
    pub fn timeline(&self) -> &'static Timeline {
        &self.slot.timeline
    }

    /// Whether no timeline has changed its owner, and no registration has changed, since it was found.
    #[inline]
    pub fn is_current(&self) -> bool {
        epoch() == self.epoch
    }
}

/// A counted reference, which keeps a timeline from passing to another stream or graph.
pub struct TimelineRef {
    slot: &'static Slot,
    /// The stream's context; for a branch, the one that was current.
    pub context: &'static Context,
}

impl TimelineRef {
    /// The caller holds the table's lock, or another reference.
    fn new(slot: &'static Slot) -> Self {
        slot.references.fetch_add(1, SeqCst);
        Self { slot, context: slot.context() }
    }

    /// A reference to a slot that was found with no lock, if it `is_still_the_one` once counted.
    #[inline]
    pub(super) fn new_if(slot: &'static Slot, is_still_the_one: impl Fn() -> bool) -> Option<Self> {
        let mut counted = Self::new(slot);
        is_still_the_one().then(|| {
            counted.context = slot.context();
            counted
        })
    }

    pub(super) fn slot(&self) -> &'static Slot {
        self.slot
    }

    pub fn uncounted(&self) -> &'static Timeline {
        &self.slot.timeline
    }
}

impl Clone for TimelineRef {
    fn clone(&self) -> Self {
        Self::new(self.slot)
    }
}

impl Deref for TimelineRef {
    type Target = Timeline;

    fn deref(&self) -> &Timeline {
        &self.slot.timeline
    }
}

impl Drop for TimelineRef {
    fn drop(&mut self) {
        self.slot.references.fetch_sub(1, SeqCst);
    }
}

struct Entry {
    slot: &'static Slot,
    key: Option<Key>,
    handle: Option<StreamHandle>,
    is_queued_for_reuse: bool,
}

struct Table {
    /// Timeline `n` is at `n - 1`.
    entries: Vec<Entry>,
    by_key: Map<Key, usize>,
    by_handle: Map<StreamHandle, usize>,
    /// Entries to reuse once they are idle.
    reuse_queue: VecDeque<usize>,
    clock_hand: usize,
}

static TABLE: Lock<Table> = Lock::new(Table {
    entries: Vec::new(),
    by_key: hash::new(),
    by_handle: hash::new(),
    reuse_queue: VecDeque::new(),
    clock_hand: 0,
});

// Copies of the table's parts for readers with no lock. They are written with the table locked.
static BY_NUMBER: GrowingArray<Slot> = GrowingArray::new();
static BY_STREAM: SortedMap<Slot> = SortedMap::new();

impl Table {
    fn find(&self, key: Key) -> Option<TimelineRef> {
        self.by_key.get(&key).map(|&index| TimelineRef::new(self.entries[index].slot))
    }

    fn queue_for_reuse(&mut self, index: usize) {
        if !std::mem::replace(&mut self.entries[index].is_queued_for_reuse, true) {
            self.reuse_queue.push_back(index);
        }
    }

    /// Shows an entry to the readers that take no lock, or hides it from them.
    fn publish(&self, index: usize, shown: bool) {
        let Entry { slot, key, .. } = self.entries[index];
        if let Some(key) = key.and_then(Key::of_stream) {
            BY_STREAM.set(key, shown.then_some(slot));
        }
    }

    fn remove_name(&mut self, index: usize) {
        self.publish(index, false);
        let entry = &mut self.entries[index];
        if let Some(key) = entry.key.take() {
            self.by_key.remove(&key);
        }
        if let Some(handle) = entry.handle.take() {
            self.by_handle.remove(&handle);
        }
    }

    /// Takes the first queued entry if it is idle, and otherwise sends it to the back.
    fn reuse_first(&mut self, context: &'static Context) -> Option<TimelineRef> {
        let index = self.reuse_queue.pop_front()?;
        let slot = self.entries[index].slot;
        if slot.is_reusable() {
            // A reader may have counted itself or begun a record meanwhile. After this no new one can.
            self.publish(index, false);
            raise_epoch();
            if !slot.timeline.may_be_recording() && slot.is_reusable() {
                self.entries[index].is_queued_for_reuse = false;
                self.remove_name(index);
                slot.context.set(Some(context));
                return Some(TimelineRef::new(slot));
            }
            self.publish(index, true);
        }
        self.reuse_queue.push_back(index);
        None
    }

    /// How many queued entries to try before the table grows. A few in a row may all be busy, as
    /// living graphs are, so it doubles only after all have been tried.
    fn candidates(&self) -> usize {
        let is_full = self.entries.len().is_power_of_two();
        if is_full { self.reuse_queue.len().max(CANDIDATES) } else { CANDIDATES }
    }

    fn add(&mut self, context: &'static Context) -> TimelineRef {
        let timeline = Timeline::new(self.entries.len() as TimelineId + 1);
        let slot = Slot { timeline, context: AtomicRef::none(), references: 0.into() };
        let slot = &*Box::leak(Box::new(slot));
        slot.context.set(Some(context));
        BY_NUMBER.set(slot.timeline.id, slot);
        self.entries.push(Entry { slot, key: None, handle: None, is_queued_for_reuse: false });
        TimelineRef::new(slot)
    }
}

#[inline]
pub fn find(key: Key) -> Option<TimelineRef> {
    let published = key.of_stream().and_then(|key| {
        let slot = BY_STREAM.get(key)?;
        TimelineRef::new_if(slot, || BY_STREAM.get(key).is_some_and(|now| std::ptr::eq(now, slot)))
    });
    published.or_else(|| TABLE.lock().find(key))
}

/// The timeline of the last stream that was met under a handle.
pub fn last_at(handle: StreamHandle) -> Option<TimelineRef> {
    let table = TABLE.lock();
    table.by_handle.get(&handle).map(|&index| TimelineRef::new(table.entries[index].slot))
}

/// The timeline of a key that is no branch's. `handle` matters only if it is new.
pub fn find_or_add(
    key: Key,
    handle: Option<StreamHandle>,
    context: &'static Context,
) -> TimelineRef {
    find(key).unwrap_or_else(|| {
        let timeline = take_unused(context);
        timeline.assign(Some(context), false);
        name(timeline, key, handle)
    })
}

/// Takes a timeline's name, and lets it be reused once its fences are complete.
pub fn retire(timeline: &TimelineRef) {
    let (mut table, index) = (TABLE.lock(), timeline.id as usize - 1);
    table.remove_name(index);
    table.queue_for_reuse(index);
}

#[inline]
pub fn timeline(id: TimelineId) -> &'static Timeline {
    &BY_NUMBER.get(id).expect("a fence names a timeline").timeline
}

/// Whether the host has seen the fence complete. It calls no driver function.
pub fn is_complete(fence: Fence) -> bool {
    fence.is_done() || timeline(fence.timeline).completed() >= fence.sequence
}

pub fn lacks_device_fence(id: TimelineId) -> bool {
    timeline(id).lacks_device_fence()
}

/// An idle timeline with no name. The caller assigns it, then names it.
pub fn take_unused(context: &'static Context) -> TimelineRef {
    let candidates = TABLE.lock().candidates();
    for _ in 0..candidates {
        let first = {
            let mut table = TABLE.lock();
            if table.entries.len() >= MANY {
                table.clock_hand = (table.clock_hand + 1) % table.entries.len();
                let index = table.clock_hand;
                table.queue_for_reuse(index);
            }
            table.reuse_queue.front().map(|&index| table.entries[index].slot)
        };
        let Some(slot) = first else { break };
        // One that cannot be polled is not idle, and is passed over.
        let _ = slot.timeline.poll_recorded();
        if let Some(reused) = TABLE.lock().reuse_first(context) {
            return reused;
        }
    }
    TABLE.lock().add(context)
}

/// Gives an unused timeline its name, or gives the one that another thread has named so first.
pub fn name(timeline: TimelineRef, key: Key, handle: Option<StreamHandle>) -> TimelineRef {
    let mut table = TABLE.lock();
    let index = timeline.id as usize - 1;
    if let Some(first) = table.find(key) {
        table.queue_for_reuse(index);
        return first;
    }
    table.by_key.insert(key, index);
    (table.entries[index].key, table.entries[index].handle) = (Some(key), handle);
    table.publish(index, true);
    if let Some(earlier) = handle.and_then(|handle| table.by_handle.insert(handle, index)) {
        // Its handle has come back, so that stream is destroyed.
        table.entries[earlier].handle = None;
        table.queue_for_reuse(earlier);
    }
    if let Key::Branch(..) = key {
        table.queue_for_reuse(index);
    }
    timeline
}

fn of_context(context: &Context, wanted: impl Fn(&Timeline) -> bool) -> Vec<TimelineRef> {
    let table = TABLE.lock();
    let slots = table.entries.iter().map(|entry| entry.slot);
    let found = slots.filter(|slot| slot.context().is(context) && wanted(&slot.timeline));
    found.map(TimelineRef::new).collect()
}

/// The context's timelines that lack a device fence. The others stay free to be reused.
pub fn lacking_device_fence(context: &Context) -> Vec<TimelineRef> {
    of_context(context, Timeline::lacks_device_fence)
}

pub fn all() -> Vec<&'static Timeline> {
    TABLE.lock().entries.iter().map(|entry| &entry.slot.timeline).collect()
}

pub(super) fn forget_context(context: &Context) {
    for timeline in of_context(context, |_| true) {
        timeline.end(context);
        retire(&timeline);
    }
}
