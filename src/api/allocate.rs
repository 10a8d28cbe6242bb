//! Allocating: the short way for a stream that has been met, and the long way.

use super::oom_callback::Callbacks;
use super::trim_thread;
use crate::abi::POOL_ERROR_OUT_OF_MEMORY;
use crate::driver::{Context, CurrentContext, Stream};
use crate::error::{Error, Result};
use crate::heap::{Heap, Options, Request};
use crate::log::log;
use crate::order::{KnownStream, OrdinaryStream, RegisteredStream, ResolvedStream, StreamArg};
use crate::process::{self, Process};
use crate::snapshot;

#[inline(always)]
pub fn allocate(size: usize, stream: Stream, options: &Options) -> Result<u64> {
    if size == 0 {
        return Ok(0);
    }
    let process = process::get()?;
    let arg = StreamArg { bound: options.bound, ..StreamArg::new(stream)? };
    let Some(RegisteredStream { known }) = RegisteredStream::find(arg) else {
        return allocate_unregistered(process, size as u64, stream, arg.current, options);
    };
    match allocate_warm(process, size as u64, stream, known, options) {
        Some(address) => Ok(address),
        None => allocate_resolving(process, size as u64, arg, options),
    }
}

#[inline(never)]
fn allocate_unregistered(
    process: &'static Process,
    size: u64,
    stream: Stream,
    current: CurrentContext,
    options: &Options,
) -> Result<u64> {
    let arg = StreamArg { stream, current, bound: options.bound };
    if may_be_warm(process, options)
        && let Some(found) = OrdinaryStream::find(arg)?
        && let Some(address) = allocate_warm(process, size, stream, found.known, options)
    {
        return Ok(address);
    }
    allocate_resolving(process, size, arg, options)
}

#[inline(always)]
fn may_be_warm(process: &Process, options: &Options) -> bool {
    // Only the long way writes the trace.
    !options.sync && !options.captures && process.recorder.is_none()
}

/// A free block of a stream, or `None` if the request takes more than that. It changes no page.
/// `size` is not 0.
#[inline(always)]
pub fn allocate_warm(
    process: &Process,
    size: u64,
    handle: Stream,
    stream: KnownStream,
    options: &Options,
) -> Option<u64> {
    if !may_be_warm(process, options) {
        return None;
    }
    let device = Some(stream.context.device)
        .filter(|&own| options.device.is_none_or(|named| named == own))?;
    let heap = process.devices[device as usize].heap(options.heap).ok()?;
    let request = Request::new(size, handle, stream.timeline().id, options, process.settings);
    heap.allocate_at_once(stream, &request)
}

#[cold]
#[inline(never)]
fn allocate_resolving(
    process: &'static Process,
    size: u64,
    arg: StreamArg,
    options: &Options,
) -> Result<u64> {
    crate::background::watch_for_exit();
    trim_thread::start(process);
    let mut callbacks = Callbacks::default();
    loop {
        // A resolved stream may keep its context current, so it is dropped before the callback.
        let (device, heap, context, graph, result) = {
            let stream = resolve(process, arg, options)?;
            let device = &process.devices[stream.context.device as usize];
            let heap = device.heap(options.heap)?;
            stream.watch_capture()?;
            // New memory must keep off the addresses that any device's reset has made stale.
            let others = process.devices.iter().filter(|other| other.number != device.number);
            let notice_resets = || others.for_each(|other| drop(other.notice_reset()));
            (
                device,
                heap,
                stream.context,
                process.recorder.as_ref().and_then(|_| stream.graph()),
                device.allocate(heap, &stream, size, options, notice_resets),
            )
        };
        let request = (size, arg.stream, options, heap, graph);
        if let (Some(recorder), &Ok(address)) = (&process.recorder, &result) {
            recorder.allocated(device, context, address, request);
        }
        let Err(error) = result else { return result };
        if error.status() == POOL_ERROR_OUT_OF_MEMORY && device.release_cached(0).unwrap_or(false) {
            continue;
        }
        if !callbacks.ask_for_retry(&error, device, size) {
            device.count_failure(heap, options.heap, size);
            log!(warn, "{error}");
            if error.status() == POOL_ERROR_OUT_OF_MEMORY {
                if let Some(recorder) = &process.recorder {
                    recorder.refused(device, context, request);
                }
                snapshot::out_of_memory(process.settings, &process.devices, heap, size, &error);
            }
            return Err(error);
        }
    }
}

/// Takes a captured tensor again: see `Device::allocate_at`.
pub fn allocate_at(
    heap: &'static Heap,
    tensor: (u64, u64, Stream),
    options: &Options,
) -> Result<()> {
    let (process, (address, size, stream)) = (process::get()?, tensor);
    let (device, context) = (process.device_of(heap), Context::primary(heap.device)?);
    device.allocate_at(heap, tensor, options)?;
    if let Some(recorder) = &process.recorder {
        recorder.allocated(device, context, address, (size, stream, options, heap, None));
    }
    Ok(())
}

/// Finds the stream, on the device that the options name, if they name one.
fn resolve(process: &Process, arg: StreamArg, options: &Options) -> Result<ResolvedStream> {
    let heap = options.heap.map(|id| process.heap(id)).transpose()?;
    let Some(device) = heap.map(|heap| heap.device).or(options.device) else {
        return ResolvedStream::new(arg, None);
    };
    let mismatch = |other: String| {
        let named = match heap {
            Some(heap) => format!("heap \"{}\" is on device {device}", heap.id_and_name().1),
            None => format!("pool_options_t names device {device}"),
        };
        Err(Error::invalid_argument(format!("{named}, but {other}")))
    };
    if let Some(other) = options.device.filter(|&other| other != device) {
        return mismatch(format!("the request is for device {other}"));
    }
    process.device(device)?;
    let context = arg.stream.is_default().then(|| Context::primary(device)).transpose()?;
    if context.is_some_and(|context| !arg.current.selects(context))
        && arg.current != CurrentContext::NONE
    {
        // Work on the default stream of a context that is not primary could never be fenced.
        arg.current.or_first()?;
    }
    let stream = ResolvedStream::new(arg, context)?;
    match stream.context.device {
        actual if actual == device => Ok(stream),
        actual => mismatch(format!("the stream belongs to device {actual}")),
    }
}
