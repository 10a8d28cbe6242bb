//! Registered streams, and finding one without a lock or a driver call.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::route::{Route, Target};
use super::table::{Pinned, TABLE};
use super::timeline::Timeline;
use crate::driver::{Context, Current, Stream};
use crate::error::{Error, Result};
use crate::fence::Fence;
use crate::hash::{self, Map};
use crate::sync::Lock;

const CACHED: usize = 64;

/// A stream as a call names it: a default one goes with the context that is current.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Named {
    pub stream: Stream,
    /// `Current::NONE` unless the stream is a default one.
    pub current: Current,
}

impl Named {
    #[inline]
    pub fn new(stream: Stream) -> Result<Self> {
        let current = if stream.is_default() { Current::get()? } else { Current::NONE };
        Ok(Self { stream, current })
    }
}

/// A stream, and for the legacy one its device.
type Key = (Stream, Option<i32>);

fn key(stream: Stream, context: &Context) -> Key {
    (stream, stream.is_default().then_some(context.device))
}

pub struct Registration {
    timeline: Pinned,
    /// 0 while the last unregistration is under way.
    count: u64,
}

pub type Registrations = Map<Key, Registration>;

/// Rises whenever a stream becomes registered or stops being so.
static EPOCH: AtomicU64 = AtomicU64::new(1);

/// Keeps registering and unregistering apart, as they call the driver between their steps.
static CHANGING: Lock<()> = Lock::new(());

/// Word that a stream was registered at some epoch. It pins nothing, so it must be checked with
/// the pool's state locked: by then the timeline may have passed to another stream.
#[derive(Clone, Copy)]
pub struct Lease {
    pub timeline: &'static Timeline,
    pub context: &'static Context,
    epoch: u64,
}

#[derive(Clone, Copy)]
struct Cached {
    named: Named,
    epoch: u64,
    found: Option<(&'static Timeline, &'static Context)>,
}

impl Cached {
    const EMPTY: Self = Self {
        named: Named { stream: Stream::LEGACY, current: Current::NONE },
        epoch: 0,
        found: None,
    };
}

// No destructor, so it works inside other thread-local destructors.
thread_local! {
    static CACHE: [Cell<Cached>; CACHED] = const { [const { Cell::new(Cached::EMPTY) }; CACHED] };
}

impl Lease {
    #[inline]
    pub fn find(named: Named) -> Option<Self> {
        let slot = hash::spread(named.stream.number() ^ named.current.number() as u64, CACHED);
        let epoch = EPOCH.load(SeqCst);
        let mut cached = CACHE.with(|cache| cache[slot].get());
        if cached.epoch != epoch || cached.named != named {
            cached = Self::look_up(named, epoch, slot);
        }
        cached.found.map(|(timeline, context)| Self { timeline, context, epoch })
    }

    #[cold]
    fn look_up(named: Named, epoch: u64, slot: usize) -> Cached {
        let table = TABLE.lock();
        let registration = if named.stream.is_default() {
            (0..Context::devices())
                .filter_map(|device| table.registered.get(&(named.stream, Some(device))))
                .find(|found| named.current.selects(found.timeline.context))
        } else {
            table.registered.get(&(named.stream, None))
        };
        let timeline = registration.filter(|found| found.count > 0).map(|found| &found.timeline);
        let cached = Cached { named, epoch, found: timeline.map(|t| (t.unpinned(), t.context)) };
        CACHE.with(|cache| cache[slot].set(cached));
        cached
    }

    #[inline]
    pub fn holds(&self) -> bool {
        EPOCH.load(SeqCst) == self.epoch
    }

    /// A fence for the stream's work so far, at no driver call. The stamp is read first: an
    /// unregistration that comes later than the check then records an event that covers it.
    #[inline]
    pub fn stamp(&self) -> Option<Fence> {
        Some(self.timeline.stamp()).filter(|_| self.holds())
    }
}

/// The timeline of a registered stream, pinned. `context` matters for a default stream only.
pub(super) fn find(stream: Stream, context: Option<&Context>) -> Option<(Pinned, Lease)> {
    let table = TABLE.lock();
    let found = table.registered.get(&(stream, context.map(|context| context.device)))?;
    let (timeline, epoch) = (found.timeline.clone(), EPOCH.load(SeqCst));
    let lease = Lease { timeline: timeline.unpinned(), context: timeline.context, epoch };
    let living = context.is_none_or(|context| context.is(lease.context));
    (found.count > 0 && living).then_some((timeline, lease))
}

pub fn register(stream: Stream) -> Result<()> {
    if stream == Stream::PER_THREAD {
        return Err(Error::invalid_argument("the per-thread default stream cannot be registered"));
    }
    let _changing = CHANGING.lock();
    // The driver is asked, since a registration from before a reset may hold this same handle.
    let route = Route::ask_driver(Named::new(stream)?, None)?;
    let Target::Stream(timeline) = &route.target else {
        return Err(Error::invalid_argument("a capturing stream cannot be registered"));
    };
    timeline.keep_stream(stream);
    let mut table = TABLE.lock();
    let fresh = || Registration { timeline: timeline.clone(), count: 0 };
    let registration = table.registered.entry(key(stream, route.context)).or_insert_with(fresh);
    if registration.timeline.id != timeline.id {
        *registration = fresh();
    }
    registration.count += 1;
    if registration.count == 1 {
        EPOCH.fetch_add(1, SeqCst);
    }
    Ok(())
}

pub fn unregister(stream: Stream) -> Result<()> {
    let _changing = CHANGING.lock();
    let context = stream.is_default().then(|| Current::get()?.or_first()).transpose()?;
    let key = (stream, context.map(|context| context.device));
    let timeline = {
        let mut table = TABLE.lock();
        let registration = table.registered.get_mut(&key).ok_or_else(|| {
            Error::invalid_argument(format!("stream {:#x} is not registered", stream.number()))
        })?;
        registration.count -= 1;
        if registration.count > 0 {
            return Ok(());
        }
        EPOCH.fetch_add(1, SeqCst);
        registration.timeline.clone()
    };
    let fenced = timeline.let_stream_go();
    let mut table = TABLE.lock();
    if fenced.is_ok() {
        table.registered.remove(&key);
    } else if let Some(registration) = table.registered.get_mut(&key) {
        registration.count = 1;
        EPOCH.fetch_add(1, SeqCst);
    }
    fenced
}

pub(super) fn forget_context(context: &Context) {
    let mut table = TABLE.lock();
    table.registered.retain(|_, registration| !registration.timeline.context.is(context));
    EPOCH.fetch_add(1, SeqCst);
}
