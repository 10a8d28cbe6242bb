//! Device fences: each covers the work queued so far on all of a device's streams, known or not.
//!
//! CUDA invalidates every capture that is open in a context that is fenced. So no fence is made
//! while a capture is known to be open, and callers ask for one only when they need the memory.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, Instant};

use super::table::{self, Key, TimelineRef};
use super::{captures, events};
use crate::driver::{Context, Event, Relaxed, Stream, code};
use crate::error::Result;
use crate::hash::{self, Map};
use crate::sync::Lock;

/// As the device of `hold_fences`.
pub const EVERY_DEVICE: i32 = -1;

struct Fencing {
    /// By a context's id: the stream on which it waits for its peers.
    peer_waiting_streams: Map<u64, Stream>,
    /// By device: the threads that are about to begin a capture.
    holders: Map<i32, isize>,
}

/// Held from the look for open captures until the fence is made.
static FENCING: Lock<Fencing> =
    Lock::new(Fencing { peer_waiting_streams: hash::new(), holders: hash::new() });

/// A capture may itself be waiting for this thread, so the wait for it has an end.
const CAPTURE_PATIENCE: Duration = Duration::from_millis(250);

impl Fencing {
    fn is_forbidden(&self, context: &Context) -> Result<bool> {
        let is_held = |device| self.holders.get(&device).is_some_and(|&holders| holders > 0);
        Ok(is_held(context.device) || is_held(EVERY_DEVICE) || captures::any_open(context)?)
    }
}

/// While a device's changes add up to more than 0, it is not fenced. A fence under way ends first.
pub fn hold_fences(device: i32, change: isize) {
    *FENCING.lock().holders.entry(device).or_default() += change;
}

/// Waits while captures forbid a fence that is needed, unless one is known to be this thread's.
/// Nothing reports a capture's end, so this asks ever less often. Says whether it gave up.
pub fn wait_for_captures(context: &Context) -> Result<bool> {
    let began = Instant::now();
    let is_needed = !table::lacking_device_fence(context).is_empty();
    while is_needed && FENCING.lock().is_forbidden(context)? {
        if began.elapsed() > CAPTURE_PATIENCE || captures::is_this_thread_capturing(context)? {
            return Ok(true);
        }
        std::thread::sleep(began.elapsed() / 4);
    }
    Ok(false)
}

/// The timeline of memory that waits for a device fence, and belongs to no stream.
pub fn device_timeline(context: &'static Context) -> TimelineRef {
    table::find_or_add(Key::Device(context.id), None, context)
}

fn active(devices: &[i32]) -> Result<Vec<&'static Context>> {
    devices.iter().filter_map(|&device| Context::if_active(device).transpose()).collect()
}

/// False if a capture was open that the pool did not know of.
fn unless_capturing(result: Result<()>) -> Result<bool> {
    match result {
        Err(error) if error.is(code::STREAM_CAPTURE_UNSUPPORTED) => Ok(false),
        result => result.map(|()| true),
    }
}

/// Makes a device fence, with `peers`' work too, for each of the context's timelines that lacks one.
/// It blocks only on a driver before CUDA 12.5. False if none lacks one, or a capture forbids it.
pub fn fence_device(context: &'static Context, peers: &[i32]) -> Result<bool> {
    let mut fencing = FENCING.lock();
    let mut unfenced = table::lacking_device_fence(context);
    if unfenced.is_empty() || fencing.is_forbidden(context)? {
        return Ok(false);
    }
    let mut free_peers = Vec::new();
    for peer in active(peers)? {
        if fencing.is_forbidden(peer)? {
            // A stream-bound block is promised only its own device's streams, so a peer's capture
            // need not keep it. A block that was freed in a capture may be in use on that peer.
            let device = device_timeline(context).id;
            unfenced.retain(|timeline| timeline.id != device);
        } else {
            free_peers.push(peer);
        }
    }
    let closed: Vec<_> = unfenced.iter().filter_map(|t| Some((t, t.close(context)?))).collect();
    if !Context::can_record() {
        let mut all = free_peers.into_iter().chain([context]);
        let waited = unless_capturing(all.try_for_each(Context::synchronize))?;
        closed.iter().filter(|_| waited).for_each(|(t, sequence)| t.complete(*sequence));
        return Ok(waited);
    }
    let _entered = context.enter()?;
    let event = events::spare_event(context)?;
    let recorded =
        unless_capturing(record(&event, context, &free_peers, &mut fencing.peer_waiting_streams))?;
    for (timeline, sequence) in closed.into_iter().filter(|_| recorded) {
        timeline.add_event(sequence, Arc::clone(&event));
    }
    Ok(recorded)
}

/// A stream of the context waits for each peer, and the context's event then covers that wait.
fn record(
    event: &Event,
    context: &'static Context,
    peers: &[&'static Context],
    peer_waiting_streams: &mut Map<u64, Stream>,
) -> Result<()> {
    if !peers.is_empty() && !peer_waiting_streams.contains_key(&context.id) {
        peer_waiting_streams
            .insert(context.id, Stream::create(&context.enter()?, &Relaxed::enter()?)?);
    }
    for &peer in peers {
        let _entered = peer.enter()?;
        events::with_spare_event(peer, |theirs| {
            theirs.record_context()?;
            peer_waiting_streams[&context.id].wait(theirs)
        })?;
    }
    event.record_context()
}

/// Whether a capture is known to be open, or about to begin, on one of these devices.
pub fn any_captures(devices: &[i32]) -> Result<bool> {
    let fencing = FENCING.lock();
    active(devices)?
        .into_iter()
        .try_fold(false, |any, context| Ok(any || fencing.is_forbidden(context)?))
}

/// Blocks until these devices' work so far has finished. False if a capture forbids it.
pub fn wait_for_devices(devices: &[i32]) -> Result<bool> {
    for context in active(devices)? {
        let is_forbidden = FENCING.lock().is_forbidden(context)?;
        if is_forbidden || !unless_capturing(context.synchronize())? {
            return Ok(false);
        }
    }
    Ok(true)
}

/// `wait_for_devices` for a wait so frequent that it would meet the start of a capture. Only the
/// record can harm one, and `hold_fences` keeps the two apart.
pub fn wait_beside_captures(devices: &[i32]) -> Result<bool> {
    // A process that has had one capture which nobody announced is likely to have more.
    static MET_UNKNOWN_CAPTURE: AtomicBool = AtomicBool::new(false);
    if !Context::can_record() {
        return wait_for_devices(devices);
    }
    for context in active(devices)? {
        let (_entered, fencing) = (context.enter()?, FENCING.lock());
        if MET_UNKNOWN_CAPTURE.load(Ordering::Relaxed) || fencing.is_forbidden(context)? {
            return Ok(false);
        }
        let waited = events::with_spare_event(context, |event| {
            event.record_context()?;
            drop(fencing);
            event.synchronize(&Relaxed::enter()?)
        });
        if !unless_capturing(waited)? {
            MET_UNKNOWN_CAPTURE.store(true, Ordering::Relaxed);
            return Ok(false);
        }
    }
    Ok(true)
}

/// Completes what waits for a device fence alone, if `wait` says that it has waited for the device.
/// True if it did.
pub fn wait_in_place_of_fence(context: &'static Context, wait: impl FnOnce() -> bool) -> bool {
    let timeline = device_timeline(context);
    let is_needed = table::lacking_device_fence(context).iter().any(|t| t.id == timeline.id);
    if is_needed
        && let Some(sequence) = timeline.close(context)
        && wait()
    {
        timeline.complete(sequence);
        return true;
    }
    false
}

/// Waits for all work of a context and of `peers`, whether or not a capture is open. That completes
/// every fence of the context's streams.
pub fn synchronize(context: &'static Context, peers: &[i32]) -> Result<()> {
    // These are not counted references, or no timeline could be reused during the wait. One that is
    // reused starts past the sequence taken here, so completing that does no harm.
    let timelines = table::all();
    let closed: Vec<_> = timelines.iter().filter_map(|t| Some((t, t.close(context)?))).collect();
    context.synchronize()?;
    active(peers)?.into_iter().try_for_each(Context::synchronize)?;
    closed.into_iter().for_each(|(timeline, sequence)| timeline.complete(sequence));
    Ok(())
}
