//! Which captures are open, as far as that can be known. A device fence would invalidate them.
//!
//! CUDA cannot be asked whether a context has an open capture, and a caller's stream cannot be asked
//! later, as it may have been destroyed. So the pool forks a stream of its own into each capture that
//! it meets, and joins it back with no work. That *witness* captures for exactly as long.

use once_cell::sync::OnceCell;

use super::marks;
use crate::driver::{Capture, Context, Relaxed, Stream};
use crate::error::Result;
use crate::fence::Fence;
use crate::sync::Lock;

struct Witness {
    stream: Stream,
    context: &'static Context,
    /// The last capture that it was in, and the fence of that capture's graph.
    graph: Option<(u64, Fence)>,
}

static WITNESSES: Lock<Vec<Witness>> = Lock::new(Vec::new());

/// A host's answer to whether it may be capturing on a device, whose context is current.
pub type CaptureProbe = extern "C" fn(device: i32) -> bool;

static HOST_PROBE: OnceCell<CaptureProbe> = OnceCell::new();

/// Only the first call has an effect.
pub fn set_capture_probe(probe: CaptureProbe) {
    let _ = HOST_PROBE.set(probe);
}

/// Puts a witness in the capture of `stream`, which belongs to `context`, unless it has one.
pub(super) fn watch(stream: Stream, context: &'static Context, graph: (u64, Fence)) -> Result<()> {
    let mut witnesses = WITNESSES.lock();
    if witnesses.iter().any(|witness| witness.graph.is_some_and(|(id, _)| id == graph.0)) {
        return Ok(());
    }
    let (entered, relaxed) = (context.enter()?, Relaxed::enter()?);
    let mut idle = None;
    for (index, witness) in witnesses.iter().enumerate() {
        if witness.context.is(context) && witness.stream.capture()? == Capture::None {
            idle = Some(index);
        }
    }
    if idle.is_none() {
        witnesses.push(Witness {
            stream: Stream::create(&entered, &relaxed)?,
            context,
            graph: None,
        });
    }
    let index = idle.unwrap_or(witnesses.len() - 1);
    let witness = &mut witnesses[index];
    marks::with_spare_event(context, |event| {
        event.record(stream)?;
        witness.stream.wait(event)?;
        event.record(witness.stream)?;
        stream.wait(event)
    })?;
    witness.graph = Some(graph);
    Ok(())
}

/// The fences of the graphs that are being captured in a context.
pub fn open_graphs(context: &Context) -> Result<Vec<Fence>> {
    let mut fences = Vec::new();
    for witness in WITNESSES.lock().iter().filter(|witness| witness.context.is(context)) {
        if witness.stream.capture()? != Capture::None {
            fences.extend(witness.graph.map(|(_, fence)| fence));
        }
    }
    Ok(fences)
}

/// Whether a capture is known to be open in a living context.
pub(super) fn any_open(context: &Context) -> Result<bool> {
    let _entered = context.enter()?;
    // The legacy stream tells of every blocking stream's capture, met or not.
    Ok(Stream::LEGACY.capture()? != Capture::None
        || !open_graphs(context)?.is_empty()
        || HOST_PROBE.get().is_some_and(|probe| probe(context.device)))
}

pub(super) fn forget_context(context: &Context) {
    WITNESSES.lock().retain(|witness| !witness.context.is(context));
}
