//! Registered streams, and finding one without a lock or a driver call.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};

use super::route::Route;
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
    /// Whether the call asks for a stream-bound block.
    pub bound: bool,
}

impl Named {
    #[inline]
    pub fn new(stream: Stream) -> Result<Self> {
        let current = if stream.is_default() { Current::get()? } else { Current::NONE };
        Ok(Self { stream, current, bound: false })
    }
}

/// A stream; for the legacy one its device; and whether it is for stream-bound blocks.
type Key = (Stream, Option<i32>, bool);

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
        named: Named { stream: Stream::LEGACY, current: Current::NONE, bound: false },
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
        let number = named.stream.number() ^ named.current.number() as u64;
        let slot = hash::spread(number, CACHED) ^ usize::from(named.bound);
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
                .filter_map(|device| {
                    table.registered.get(&(named.stream, Some(device), named.bound))
                })
                .find(|found| named.current.selects(found.timeline.context))
        } else {
            table.registered.get(&(named.stream, None, named.bound))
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
pub(super) fn find(named: Named, context: Option<&Context>) -> Option<(Pinned, Lease)> {
    let table = TABLE.lock();
    let key = (named.stream, context.map(|context| context.device), named.bound);
    let found = table.registered.get(&key)?;
    let (timeline, epoch) = (found.timeline.clone(), EPOCH.load(SeqCst));
    let lease = Lease { timeline: timeline.unpinned(), context: timeline.context, epoch };
    let living = context.is_none_or(|context| context.is(lease.context));
    (found.count > 0 && living).then_some((timeline, lease))
}

pub fn register(stream: Stream) -> Result<()> {
    add(stream, &[false, true])
}

/// For a stream that lives for ever but may be captured. That is promise enough for stream-bound
/// blocks, as no event is ever recorded on their stream.
pub fn register_for_bound_blocks(stream: Stream) -> Result<()> {
    add(stream, &[true])
}

fn add(stream: Stream, bounds: &[bool]) -> Result<()> {
    if stream == Stream::PER_THREAD {
        return Err(Error::invalid_argument("the per-thread default stream cannot be registered"));
    }
    let _changing = CHANGING.lock();
    let (named, mut timelines) = (Named::new(stream)?, Vec::new());
    for &bound in bounds {
        // The driver is asked, since a registration from before a reset may hold this same handle.
        let timeline = Route::ask_driver(Named { bound, ..named }, None)?.timeline();
        let refusal = || Error::invalid_argument("a capturing stream cannot be registered");
        timelines.push((bound, timeline.ok_or_else(refusal)?));
    }
    for (bound, timeline) in timelines {
        if !bound {
            timeline.keep_stream(stream);
        }
        let key = (stream, stream.is_default().then_some(timeline.context.device), bound);
        let mut table = TABLE.lock();
        let fresh = || Registration { timeline: timeline.clone(), count: 0 };
        let registration = table.registered.entry(key).or_insert_with(fresh);
        if registration.timeline.id != timeline.id {
            *registration = fresh();
        }
        registration.count += 1;
        if registration.count == 1 {
            EPOCH.fetch_add(1, SeqCst);
        }
    }
    Ok(())
}

pub fn unregister(stream: Stream) -> Result<()> {
    let _changing = CHANGING.lock();
    let context = stream.is_default().then(|| Current::get()?.or_first()).transpose()?;
    let device = context.map(|context| context.device);
    remove((stream, device, false))?;
    remove((stream, device, true))
}

fn remove(key: Key) -> Result<()> {
    let (stream, _, bound) = key;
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
    let fenced = if bound { Ok(()) } else { timeline.let_stream_go() };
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
