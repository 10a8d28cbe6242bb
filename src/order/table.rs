//! The process's timelines: whose each is, and reusing those of streams and graphs that are gone.

use std::collections::VecDeque;
use std::ops::Deref;
use std::sync::atomic::{AtomicUsize, Ordering};

use super::timeline::Timeline;
use super::{captures, marks, registered};
use crate::driver::{Context, Stream};
use crate::fence::{Fence, TimelineId};
use crate::hash::{self, Map};
use crate::sync::{Lock, this_thread};

/// Nothing says when a stream is destroyed, unless its handle comes back. Past this many
/// timelines, an idle one is taken from a stream that may still live, which costs it one miss.
const MANY: usize = 2048;
/// Candidates for reuse looked at for each new timeline. Above one, so that they cannot pile up.
const LOOKS: usize = 4;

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
    Branch(u64, Place),
}

/// Where a stream was met. Another stream may be at the same place later.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    stream: Stream,
    bound: bool,
    thread_and_device: Option<(usize, i32)>,
}

impl Place {
    pub fn of(stream: Stream, bound: bool, context: &Context) -> Self {
        let thread = || (this_thread(), context.device);
        Self { stream, bound, thread_and_device: (stream == Stream::PER_THREAD).then(thread) }
    }
}

/// A timeline that cannot pass to another stream or graph while this lives.
pub struct Pinned {
    slot: &'static Slot,
    /// The stream's context; for a branch, the one that was current.
    pub context: &'static Context,
}

struct Slot {
    timeline: Timeline,
    /// Only raised with the table's lock held.
    pins: AtomicUsize,
}

impl Pinned {
    fn new(slot: &'static Slot, context: &'static Context) -> Self {
        slot.pins.fetch_add(1, Ordering::Relaxed);
        Self { slot, context }
    }

    pub fn unpinned(&self) -> &'static Timeline {
        &self.slot.timeline
    }
}

impl Clone for Pinned {
    fn clone(&self) -> Self {
        Self::new(self.slot, self.context)
    }
}

impl Deref for Pinned {
    type Target = Timeline;

    fn deref(&self) -> &Timeline {
        &self.slot.timeline
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        self.slot.pins.fetch_sub(1, Ordering::Release);
    }
}

struct Entry {
    slot: &'static Slot,
    context: &'static Context,
    key: Option<Key>,
    place: Option<Place>,
    /// Whether it is in `leaving`.
    leaving: bool,
}

pub(super) struct Table {
    /// Timeline `n` is at `n - 1`.
    entries: Vec<Entry>,
    by_key: Map<Key, usize>,
    by_place: Map<Place, usize>,
    /// Entries to reuse once they are idle.
    leaving: VecDeque<usize>,
    clock_hand: usize,
    pub registered: registered::Registrations,
}

pub(super) static TABLE: Lock<Table> = Lock::new(Table {
    entries: Vec::new(),
    by_key: hash::new(),
    by_place: hash::new(),
    leaving: VecDeque::new(),
    clock_hand: 0,
    registered: hash::new(),
});

impl Table {
    fn pin(&self, index: usize) -> Pinned {
        Pinned::new(self.entries[index].slot, self.entries[index].context)
    }

    fn find(&self, key: Key) -> Option<Pinned> {
        self.by_key.get(&key).map(|&index| self.pin(index))
    }

    fn leave(&mut self, index: usize) {
        if !std::mem::replace(&mut self.entries[index].leaving, true) {
            self.leaving.push_back(index);
        }
    }

    fn unname(&mut self, index: usize) {
        let entry = &mut self.entries[index];
        if let Some(key) = entry.key.take() {
            self.by_key.remove(&key);
        }
        if let Some(place) = entry.place.take() {
            self.by_place.remove(&place);
        }
    }

    /// Takes the first leaving entry if it is idle, and otherwise sends it to the back.
    fn reuse_first(&mut self, context: &'static Context) -> Option<Pinned> {
        let index = self.leaving.pop_front()?;
        let entry = &mut self.entries[index];
        // Pins first: once there are none, nobody can hand out another fence.
        if entry.slot.pins.load(Ordering::Acquire) > 0 || !entry.slot.timeline.is_idle() {
            self.leaving.push_back(index);
            return None;
        }
        (entry.leaving, entry.context) = (false, context);
        self.unname(index);
        Some(self.pin(index))
    }

    /// How many leaving entries to try before the table grows. A few in a row may all be busy, as
    /// living graphs are, so it doubles only after all have been tried.
    fn looks(&self) -> usize {
        if self.entries.len().is_power_of_two() { self.leaving.len().max(LOOKS) } else { LOOKS }
    }

    fn add(&mut self, context: &'static Context) -> Pinned {
        let timeline = Timeline::new(self.entries.len() as TimelineId + 1);
        let slot = Box::leak(Box::new(Slot { timeline, pins: 0.into() }));
        self.entries.push(Entry { slot, context, key: None, place: None, leaving: false });
        Pinned::new(slot, context)
    }
}

pub fn find(key: Key) -> Option<Pinned> {
    TABLE.lock().find(key)
}

/// The timeline of the last stream met at `place`.
pub fn last_at(place: Place) -> Option<Pinned> {
    let table = TABLE.lock();
    table.by_place.get(&place).map(|&index| table.pin(index))
}

/// The timeline of a key that is no branch's. `place` matters only if it is new.
pub fn find_or_add(key: Key, place: Option<Place>, context: &'static Context) -> Pinned {
    find(key).unwrap_or_else(|| {
        let timeline = vacant(context);
        timeline.assign(Some(context), false);
        name(timeline, key, place)
    })
}

/// Takes a timeline's name, and lets it be reused once its fences are complete.
pub fn dismiss(timeline: &Pinned) {
    let (mut table, index) = (TABLE.lock(), timeline.id as usize - 1);
    table.unname(index);
    table.leave(index);
}

pub fn timeline(id: TimelineId) -> &'static Timeline {
    &TABLE.lock().entries[id as usize - 1].slot.timeline
}

/// Whether the host has seen the fence complete. It calls no driver function.
pub fn is_complete(fence: Fence) -> bool {
    fence.is_done() || timeline(fence.timeline).completed() >= fence.sequence
}

pub fn lacks_device_fence(id: TimelineId) -> bool {
    timeline(id).lacks_device_fence()
}

/// An idle timeline with no name. The caller assigns it, then names it.
pub fn vacant(context: &'static Context) -> Pinned {
    let looks = TABLE.lock().looks();
    for _ in 0..looks {
        let first = {
            let mut table = TABLE.lock();
            if table.entries.len() >= MANY {
                table.clock_hand = (table.clock_hand + 1) % table.entries.len();
                let index = table.clock_hand;
                table.leave(index);
            }
            table.leaving.front().map(|&index| table.entries[index].slot)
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

/// Gives a vacant timeline its name, or gives the one that another thread has named so first.
pub fn name(timeline: Pinned, key: Key, place: Option<Place>) -> Pinned {
    let mut table = TABLE.lock();
    let index = timeline.id as usize - 1;
    if let Some(first) = table.find(key) {
        table.leave(index);
        return first;
    }
    table.by_key.insert(key, index);
    (table.entries[index].key, table.entries[index].place) = (Some(key), place);
    if let Some(earlier) = place.and_then(|place| table.by_place.insert(place, index)) {
        // Its handle has come back, so that stream is destroyed.
        table.entries[earlier].place = None;
        table.leave(earlier);
    }
    if let Key::Branch(..) = key {
        table.leave(index);
    }
    timeline
}

fn of_context(context: &Context, wanted: impl Fn(&Timeline) -> bool) -> Vec<Pinned> {
    let table = TABLE.lock();
    let entries = table.entries.iter();
    let found = entries.filter(|entry| entry.context.is(context) && wanted(&entry.slot.timeline));
    found.map(|entry| Pinned::new(entry.slot, entry.context)).collect()
}

/// The context's timelines that lack a device fence. The others stay free to be reused.
pub fn owing_device_fence(context: &Context) -> Vec<Pinned> {
    of_context(context, Timeline::lacks_device_fence)
}

pub fn all() -> Vec<&'static Timeline> {
    TABLE.lock().entries.iter().map(|entry| &entry.slot.timeline).collect()
}

/// Drops what belonged to a context that has been reset.
pub fn forget_context(context: &Context) {
    registered::forget_context(context);
    for timeline in of_context(context, |_| true) {
        timeline.end(context);
        dismiss(&timeline);
    }
    captures::forget_context(context);
    marks::forget_context(context);
}
