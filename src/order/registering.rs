//! Registering and unregistering streams.
//!
//! It owns the count of each registration, and asks the driver who a stream is. Invariant: a
//! stream's handle is touched no more once its last unregistration has returned.

use super::registered::{self, Key, StreamArg};
use super::resolved::ResolvedStream;
use super::table::TimelineRef;
use crate::driver::{Context, CurrentContext, Stream};
use crate::error::{Error, Result};
use crate::hash::{self, Map};
use crate::sync::Lock;

struct Registration {
    timeline: TimelineRef,
    count: u64,
}

/// Held over the driver calls of one change, which keeps changes apart.
static REGISTRATIONS: Lock<Map<Key, Registration>> = Lock::new(hash::new());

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
    let mut registrations = REGISTRATIONS.lock();
    let (arg, mut timelines) = (StreamArg::new(stream)?, Vec::new());
    for &bound in bounds {
        // The driver is asked, since a registration from before a reset may hold this same handle.
        let timeline = ResolvedStream::ask_driver(StreamArg { bound, ..arg }, None)?.timeline();
        let refusal = || Error::invalid_argument("a capturing stream cannot be registered");
        timelines.push((bound, timeline.ok_or_else(refusal)?));
    }
    for (bound, timeline) in timelines {
        if !bound {
            timeline.remember_stream(stream);
        }
        let key = Key::new(stream, timeline.context.device, bound);
        match registrations.get_mut(&key).filter(|known| known.timeline.id == timeline.id) {
            Some(known) => known.count += 1,
            None => {
                registered::publish(key, Some(&timeline));
                registrations.insert(key, Registration { timeline, count: 1 });
            }
        }
    }
    Ok(())
}

pub fn unregister(stream: Stream) -> Result<()> {
    let mut registrations = REGISTRATIONS.lock();
    let context = stream.is_default().then(|| CurrentContext::get()?.or_first()).transpose()?;
    for bound in [false, true] {
        let key = Key::new(stream, context.map_or(0, |context| context.device), bound);
        let known = registrations.get_mut(&key).ok_or_else(|| {
            Error::invalid_argument(format!("stream {:#x} is not registered", stream.number()))
        })?;
        if known.count > 1 {
            known.count -= 1;
            continue;
        }
        registered::publish(key, None);
        if !bound {
            let stay_registered = |_: &_| registered::publish(key, Some(&known.timeline));
            known.timeline.forget_stream().inspect_err(stay_registered)?;
        }
        registrations.remove(&key);
    }
    Ok(())
}

pub(super) fn forget_context(context: &Context) {
    REGISTRATIONS.lock().retain(|&key, known| {
        let is_gone = known.timeline.context.is(context);
        if is_gone {
            registered::publish(key, None);
        }
        !is_gone
    });
}
