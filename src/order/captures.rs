//! Which captures are open, as far as that can be known. A device fence would invalidate them.
//!
//! CUDA cannot be asked whether a context has an open capture, and a caller's stream cannot be asked
//! later, as it may have been destroyed. So the pool forks a stream of its own into each capture that
//! it meets, and joins it back with no work. That *watcher* captures for exactly as long.
//! This module owns the watchers. Invariant: a watcher adds no node to a graph.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

use once_cell::sync::OnceCell;

use super::timeline::Timeline;
use super::{events, table};
use crate::driver::{Capture, Context, Relaxed, Stream};
use crate::error::Result;
use crate::fence::Fence;
use crate::sync::{Lock, this_thread};

#[derive(Clone, Copy)]
struct Watcher {
    stream: Stream,
    context: &'static Context,
    /// The last capture that it was in, and the fence of that capture's graph.
    graph: Option<(u64, Fence)>,
    /// The thread that met that capture.
    thread: usize,
}

static WATCHERS: Lock<Vec<Watcher>> = Lock::new(Vec::new());

/// Captures that could be given no watcher, as their device is unknown, each with its stream and
/// its graph's fence. They count as open until the graph is gone or the stream is seen to run.
static UNWATCHED: Lock<Vec<(Stream, (u64, Fence))>> = Lock::new(Vec::new());
static ANY_UNWATCHED: AtomicBool = AtomicBool::new(false);

/// Drops the unwatched captures that are over, and says whether any is left.
fn any_unwatched(is_over: impl Fn(Stream, u64) -> bool) -> bool {
    ANY_UNWATCHED.load(SeqCst) && {
        let mut unwatched = UNWATCHED.lock();
        unwatched
            .retain(|&(stream, (id, fence))| !is_over(stream, id) && !table::is_complete(fence));
        ANY_UNWATCHED.store(!unwatched.is_empty(), SeqCst);
        !unwatched.is_empty()
    }
}

pub(super) fn note_unwatched(stream: Stream, graph: (u64, Fence)) {
    let watchers = WATCHERS.lock();
    if !watchers.iter().any(|watcher| watcher.has_been_in(graph.0)) {
        // A stream is in one capture at a time.
        any_unwatched(|earlier, _| earlier == stream);
        let mut unwatched = UNWATCHED.lock();
        unwatched.push((stream, graph));
        ANY_UNWATCHED.store(true, SeqCst);
    }
}

#[inline]
pub(super) fn note_not_capturing(stream: Stream) {
    any_unwatched(|noted, _| noted == stream);
}

impl Watcher {
    fn has_been_in(&self, capture: u64) -> bool {
        self.graph.is_some_and(|(id, _)| id == capture)
    }
}

/// A host's answer to whether it may be capturing on a device, whose context is current.
pub type CaptureProbe = extern "C" fn(device: i32) -> bool;

static HOST_PROBE: OnceCell<CaptureProbe> = OnceCell::new();

/// Only the first call has an effect.
pub fn set_capture_probe(probe: CaptureProbe) {
    let _ = HOST_PROBE.set(probe);
}

/// Puts a watcher in the capture of `stream`, which belongs to `context`, unless it has one.
pub(super) fn watch(stream: Stream, context: &'static Context, graph: (u64, Fence)) -> Result<()> {
    let mut watchers = WATCHERS.lock();
    if watchers.iter().any(|watcher| watcher.has_been_in(graph.0)) {
        return Ok(());
    }
    let (entered, relaxed) = (context.enter()?, Relaxed::enter()?);
    let mut idle = None;
    for (index, watcher) in watchers.iter().enumerate() {
        if watcher.context.is(context) && watcher.stream.capture()? == Capture::None {
            idle = Some(index);
        }
    }
    if idle.is_none() {
        watchers.push(Watcher {
            stream: Stream::create(&entered, &relaxed)?,
            context,
            graph: None,
            thread: 0,
        });
    }
    let index = idle.unwrap_or(watchers.len() - 1);
    let watcher = &mut watchers[index];
    events::with_spare_event(context, |event| {
        event.record(stream)?;
        watcher.stream.wait(event)?;
        event.record(watcher.stream)?;
        stream.wait(event)
    })?;
    (watcher.graph, watcher.thread) = (Some(graph), this_thread());
    any_unwatched(|noted, id| noted == stream || id == graph.0);
    Ok(())
}

/// The watchers that are in an open capture in a context.
fn open(context: &Context) -> Result<Vec<Watcher>> {
    let mut open = Vec::new();
    for watcher in WATCHERS.lock().iter().filter(|watcher| watcher.context.is(context)) {
        if watcher.stream.capture()? != Capture::None {
            open.push(*watcher);
        }
    }
    Ok(open)
}

/// A fence of each graph that is being captured in a context, but for the one that `except` is in.
pub fn open_graphs(context: &Context, except: Option<&Timeline>) -> Result<Vec<Fence>> {
    let graphs = open(context)?.into_iter().filter_map(|watcher| watcher.graph);
    let except = except.map(Timeline::capture);
    Ok(graphs.filter(|&(id, _)| Some(id) != except).map(|(_, fence)| fence).collect())
}

/// The captures that the pool has met and that may still be open in a context.
pub fn open_captures(context: &Context) -> Result<Vec<u64>> {
    let mut captures: Vec<_> = UNWATCHED.lock().iter().map(|&(_, (id, _))| id).collect();
    captures.extend(open(context)?.iter().filter_map(|watcher| Some(watcher.graph?.0)));
    Ok(captures)
}

pub(super) fn is_this_thread_capturing(context: &Context) -> Result<bool> {
    Ok(open(context)?.iter().any(|capture| capture.thread == this_thread()))
}

/// Whether a capture is known to be open in a living context.
pub(super) fn any_open(context: &Context) -> Result<bool> {
    let _entered = context.enter()?;
    // The legacy stream tells of every blocking stream's capture, met or not.
    Ok(Stream::LEGACY.capture()? != Capture::None
        || !open(context)?.is_empty()
        || any_unwatched(|_, _| false)
        || HOST_PROBE.get().is_some_and(|probe| probe(context.device)))
}

pub(super) fn forget_context(context: &Context) {
    WATCHERS.lock().retain(|watcher| !watcher.context.is(context));
}
