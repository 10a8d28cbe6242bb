//! Finding a registered stream's timeline, without a lock or a driver call.
//!
//! It owns the published list of registrations, which `registering` writes, and each thread's cache
//! of it. Invariant: the epoch rises after every change, so an answer holds for as long as its epoch.

use std::cell::Cell;

use super::table::{self, KnownStream, Slot, TimelineRef};
use crate::driver::{Context, CurrentContext, Stream};
use crate::error::Result;
use crate::fence::Fence;
use crate::hash;
use crate::lock_free::SortedMap;

const CACHED: usize = 128;

/// A call's stream argument. A default stream goes with the context that is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct StreamArg {
    pub stream: Stream,
    /// `CurrentContext::NONE` unless the stream is a default one.
    pub current: CurrentContext,
    /// Whether the call asks for a stream-bound block.
    pub bound: bool,
}

impl StreamArg {
    #[inline]
    pub fn new(stream: Stream) -> Result<Self> {
        let current =
            if stream.is_default() { CurrentContext::get()? } else { CurrentContext::NONE };
        Ok(Self { stream, current, bound: false })
    }
}

/// What is registered: a stream or a device's legacy stream, for stream-bound blocks or the others.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) struct Key(u64);

impl Key {
    /// `device` matters only for the legacy stream. No handle is as large as 2^62.
    pub fn new(stream: Stream, device: i32, bound: bool) -> Self {
        let number =
            if stream == Stream::LEGACY { 1 << 62 | device as u64 } else { stream.number() };
        Self(number << 1 | u64::from(bound))
    }
}

static PUBLISHED: SortedMap<Slot> = SortedMap::new();

/// Makes a stream registered, or no longer so. The caller keeps `timeline` until it is withdrawn.
pub(super) fn publish(key: Key, timeline: Option<&TimelineRef>) {
    PUBLISHED.set(key.0, timeline.map(TimelineRef::slot));
    table::raise_epoch();
}

/// A stream that was registered a moment ago.
#[derive(Clone, Copy)]
pub struct RegisteredStream {
    pub known: KnownStream,
}

type Found = Option<(&'static Slot, &'static Context)>;

/// Each field is a cell of its own, so that a hit reads them one by one and copies nothing.
struct Cached {
    stream: Cell<Stream>,
    current: Cell<CurrentContext>,
    epoch: Cell<u64>,
    found: Cell<Found>,
}

impl Cached {
    const fn empty() -> Self {
        let (stream, current) = (Cell::new(Stream::LEGACY), Cell::new(CurrentContext::NONE));
        Self { stream, current, epoch: Cell::new(0), found: Cell::new(None) }
    }

    #[cold]
    fn fill(&self, stream: Stream, current: CurrentContext, bound: bool, epoch: u64) {
        let on = |device| {
            let slot = PUBLISHED.get(Key::new(stream, device, bound).0)?;
            Some((slot, slot.context()))
        };
        self.found.set(match stream {
            Stream::LEGACY => (0..Context::devices())
                .filter_map(on)
                .find(|&(_, context)| current.selects(context)),
            _ => on(0),
        });
        self.stream.set(stream);
        self.current.set(current);
        self.epoch.set(epoch);
    }
}

// The odd entries are for stream-bound blocks. It has no destructor, so it works inside other
// thread-local destructors.
thread_local! {
    static CACHE: [Cached; CACHED] = const { [const { Cached::empty() }; CACHED] };
}

impl RegisteredStream {
    #[inline(always)]
    pub fn find(StreamArg { stream, current, bound }: StreamArg) -> Option<Self> {
        let number = stream.number() ^ current.number() as u64;
        let index = 2 * hash::spread(number, CACHED / 2) + usize::from(bound);
        let epoch = table::epoch();
        let found = CACHE.with(|cache| {
            let cached = &cache[index];
            if cached.epoch.get() != epoch
                || cached.stream.get() != stream
                || cached.current.get() != current
            {
                cached.fill(stream, current, bound, epoch);
            }
            cached.found.get()
        });
        found.map(|(slot, context)| Self { known: KnownStream { slot, context, epoch } })
    }

    /// The same with a reference that keeps the timeline. A default stream is that of `context`.
    pub(super) fn find_and_keep(
        arg: StreamArg,
        context: Option<&Context>,
    ) -> Option<(Self, TimelineRef)> {
        let arg = StreamArg { current: context.map_or(arg.current, CurrentContext::of), ..arg };
        loop {
            let found @ Self { known } = Self::find(arg)?;
            if let Some(timeline) = TimelineRef::new_if(known.slot, || known.is_current()) {
                let is_this_life = context.is_none_or(|context| context.is(known.context));
                return is_this_life.then_some((found, timeline));
            }
        }
    }

    /// A fence for the stream's work so far, at no driver call. The stamp is read first: an
    /// unregistration that comes later than the check then records an event that covers it.
    #[inline]
    pub fn stamp(&self) -> Option<Fence> {
        Some(self.known.timeline().stamp()).filter(|_| self.known.is_current())
    }
}
