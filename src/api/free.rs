//! Freeing: finding the block's heap, and every fence that must complete before it is reused.
//!
//! It owns nothing. Invariant: the fences are taken before the heap has the block back, so a free that
//! fails leaves it live.

use std::ops::Range;

use crate::abi::POOL_ERROR_INVALID_POINTER;
use crate::blocks::Label;
use crate::device::{Device, TrimCause, heap_of};
use crate::driver::{Context, CurrentContext, Stream, code};
use crate::error::{Error, Result};
use crate::fence::{Fence, keep_latest};
use crate::heap::{Block, FreeFences, FreedOn, Heap, RecordedStream, ReusedBy, WarmFree};
use crate::order::{self, OrdinaryStream, RegisteredStream, ResolvedStream, StreamArg};
use crate::pages::stale;
use crate::process::{self, Process};

#[inline(always)]
pub fn free(address: u64, stream: Stream) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let Some(process) = process::started()? else { return Err(Error::invalid_pointer(address)) };
    let arg = match StreamArg::new(stream) {
        Ok(arg) => arg,
        Err(error) => return quiet_at_exit(Err(error)),
    };
    let Some(registered) = RegisteredStream::find(arg) else {
        return quiet_at_exit(free_unregistered(process, address, stream, arg.current));
    };
    if let Some(heap) = heap_of(address)
        && let on = FreedOn::Registered(registered)
        && let WarmFree::Done(_) = free_warm(process, heap, address, on, |_| true)
    {
        return Ok(());
    }
    quiet_at_exit(free_resolving(address, arg))
}

/// The heap is asked first, since the stream of a stream-bound block may be gone.
#[inline(never)]
fn free_unregistered(
    process: &Process,
    address: u64,
    stream: Stream,
    current: CurrentContext,
) -> Result<()> {
    let arg = StreamArg { stream, current, bound: false };
    if let Some(heap) = heap_of(address) {
        match free_warm(process, heap, address, FreedOn::Unknown, |_| true) {
            WarmFree::Done(_) => return Ok(()),
            WarmFree::NeedsFence(context) => {
                if let Some(stream) = OrdinaryStream::find(arg)?
                    && stream.known.context.is(context)
                    && let Some(fence) = stream.fence()?
                    && let on = FreedOn::Fenced(context, fence)
                    && let WarmFree::Done(_) = free_warm(process, heap, address, on, |_| true)
                {
                    return Ok(());
                }
            }
            _ => {}
        }
    }
    free_resolving(address, arg)
}

/// `free` for a stream-bound block, which makes no driver call.
#[inline(always)]
pub fn free_bound(address: u64) -> Result<()> {
    if let Some(process) = process::started()?
        && let Some(heap) = heap_of(address)
        && let WarmFree::Done(_) = free_warm(process, heap, address, FreedOn::Unknown, |_| true)
    {
        return Ok(());
    }
    free(address, Stream::LEGACY)
}

/// Frees a tensor the long way, after which it will be among its device's finished tensors.
pub fn free_tensor(address: u64) -> Result<()> {
    quiet_at_exit(StreamArg::new(Stream::LEGACY).and_then(|arg| free_resolving(address, arg)))
}

/// Frees a block that has no recorded stream, if its label is `wanted`, and it is stream-bound or
/// `on` gives its fence.
#[inline(always)]
pub fn free_warm(
    process: &Process,
    heap: &'static Heap,
    address: u64,
    on: FreedOn,
    wanted: impl Fn(&Label) -> bool,
) -> WarmFree {
    // Only the long way writes the trace.
    if process.recorder.is_some() {
        return WarmFree::Refused;
    }
    heap.free_at_once(address, on, wanted, || trim_after_free(process, heap))
}

/// Frees a tensor after `free_warm` has named its marks, and each of those streams has been fenced.
/// It will be among its device's finished tensors. `None` if nothing was done.
#[inline(always)]
pub fn free_marked(
    process: &Process,
    heap: &'static Heap,
    address: u64,
    first: Fence,
    others: Vec<Fence>,
) -> Option<Label> {
    heap.free_marked(address, first, others, || trim_after_free(process, heap))
}

#[cold]
fn trim_after_free(process: &Process, heap: &'static Heap) {
    process.device_of(heap).trim_unasked(TrimCause::Free(heap));
}

/// Once the driver has shut down there is nothing left to protect.
#[inline(always)]
fn quiet_at_exit(result: Result<()>) -> Result<()> {
    result.or_else(|error| if error.is(code::DEINITIALIZED) { Ok(()) } else { Err(error) })
}

/// The live block that starts at `address`.
pub fn find_block(address: u64) -> Result<Option<(&'static Device, Block)>> {
    Ok(process::started()?.and_then(|process| {
        let heap = heap_of(address)?;
        Some((process.device_of(heap), heap.block(address)?))
    }))
}

fn locate(address: u64) -> Result<(&'static Device, Block)> {
    find_block(address)?.ok_or_else(|| Error::invalid_pointer(address))
}

/// Runs a free. If it names a block that a reset has taken, that address may be used again.
fn freeing(address: u64, free: impl FnOnce(&Device, &Block) -> Result<()>) -> Result<()> {
    let result = locate(address).and_then(|(device, block)| free(device, &block));
    if result.as_ref().is_err_and(|error| error.status() == POOL_ERROR_INVALID_POINTER) {
        stale::remove(address);
    }
    result
}

/// Fails if a reset has taken the block.
fn require_alive(device: &Device, block: &Block) -> Result<()> {
    if device.notice_reset()? { Err(Error::invalid_pointer(block.address)) } else { Ok(()) }
}

/// Calls `each` with every stream that `arg` stands for in a call on `block`: first its own,
/// then, for a default stream, the current device's if that is a peer.
fn for_each_stream(
    device: &Device,
    block: &Block,
    arg: StreamArg,
    mut each: impl FnMut(&ResolvedStream) -> Result<()>,
) -> Result<()> {
    let mut each =
        |stream: &ResolvedStream| stream.watch_capture_on_any_device().and_then(|()| each(stream));
    if !arg.stream.is_default() {
        let stream = ResolvedStream::new(arg, None)?;
        if stream.context.device == device.number && !stream.context.is(block.context) {
            require_alive(device, block)?;
        }
        return each(&stream);
    }
    if !block.context.is_alive()? {
        require_alive(device, block)?;
    }
    let here = arg.current.selects(block.context) || arg.current == CurrentContext::NONE;
    let current = if here { None } else { Some(arg.current.or_first()?) };
    each(&ResolvedStream::new(arg, Some(block.context))?)?;
    match current.filter(|current| device.has_peer(current.device)) {
        Some(peer) => each(&ResolvedStream::new(arg, Some(peer))?),
        None => Ok(()),
    }
}

#[cold]
#[inline(never)]
fn free_resolving(address: u64, arg: StreamArg) -> Result<()> {
    freeing(address, |device, block| {
        if block.is_captured && !block.label.is_tensor {
            return finish(
                device,
                block,
                Some(arg.stream),
                None,
                fences_in_graph_heap(device, block, arg)?,
            );
        }
        let mut fences = FreeFences::default();
        // The capture in which the block may be used again.
        let mut reusing = None;
        if let Some(bound_to) = block.bound_to {
            (fences.own, fences.captured) = (bound_to.defer(), bound_to.is_graph());
            if bound_to.is_graph() && !block.is_captured {
                // One graph's output may be the input of another that is being captured.
                fences.others = order::open_graphs(block.context, Some(bound_to))?;
            }
        } else {
            let mut first = true;
            for_each_stream(device, block, arg, |stream| {
                let is_own = std::mem::take(&mut first);
                match stream.graph() {
                    Some((capture, fence))
                        if is_own && block.uses.allocated_in == Some(capture) =>
                    {
                        (fences.own, fences.captured, reusing) = (fence, true, Some(capture));
                        Ok(())
                    }
                    _ => add_fences(stream, block, is_own, &mut fences),
                }
            })?;
        }
        for recorded in &block.uses.streams {
            if let Some(stream) = recorded.resolve()? {
                add_fences(&stream, block, false, &mut fences)?;
            }
            // Asked anew, since a capture may have begun during the record.
            if let Some(stream) = fences.captured.then(|| recorded.resolve()).transpose()?.flatten()
            {
                match recorded.timeline {
                    Some(_) => stream.watch_capture()?,
                    None => stream.watch_capture_on_any_device()?,
                }
            }
        }
        let stream = if block.bound_to.is_some() {
            Stream::from_number(block.label.stream)
        } else {
            arg.stream
        };
        finish(device, block, Some(stream), reusing, fences)
    })
}

/// A captured block goes back to its graph heap: for the branch that frees it, or for anyone once the
/// open captures that may use it have ended. Either way it waits for the streams that do not capture.
fn fences_in_graph_heap(device: &Device, block: &Block, arg: StreamArg) -> Result<FreeFences> {
    let Block { heap, context, uses, .. } = block;
    // The captures of a context that is gone cannot be asked about.
    if !context.is_alive()? {
        require_alive(device, block)?;
    }
    let mut fences = FreeFences { captured: true, ..FreeFences::default() };
    uses.graphs.iter().for_each(|&graph| heap.lock().graphs().add_graph(graph, context));
    let mut users = heap.open_captures(context)?;
    // Such a block has had no work run on it, and another capture uses it only if it has said so.
    let is_new = uses.allocated_in.is_some_and(|capture| users.contains(&capture));
    if is_new {
        let is_recorded = |user: u64| uses.graphs.iter().any(|&(capture, _)| capture == user);
        users.retain(|&user| uses.allocated_in == Some(user) || is_recorded(user));
    }
    // Each stream's capture and branch, if it has one. The freeing stream is first.
    let mut branches = Vec::new();
    let mut add = |stream: &ResolvedStream| {
        branches.push(stream.graph().map(|(capture, _)| (capture, stream.owner())));
        match stream.graph() {
            Some(graph) => heap.lock().graphs().add_graph(graph, context),
            None if is_new && !stream.runs()? => {}
            None => add_fences(stream, block, false, &mut fences)?,
        }
        Ok(())
    };
    for_each_stream(device, block, arg, &mut add)?;
    for recorded in &uses.streams {
        recorded.resolve()?.map_or(Ok(()), |stream| add(&stream))?;
    }
    let mut capturing = branches.iter().flatten();
    if !is_new && capturing.clone().next().is_some() {
        let fence = order::device_timeline(context).defer();
        heap.lock().graphs().earlier_work = Some(fence);
    }
    users.extend(capturing.clone().map(|&(capture, _)| capture));
    let reused_by = match branches[0] {
        Some(own @ (capture, branch))
            if capturing.all(|&other| other == own)
                && users.iter().all(|&user| user == capture) =>
        {
            ReusedBy::Branch { capture, branch }
        }
        _ => users.into_iter().max().map_or(ReusedBy::Anyone, ReusedBy::AfterCaptures),
    };
    fences.own = heap.keeper(reused_by, context).defer();
    Ok(fences)
}

/// Adds what the block must wait for on one stream. `is_own` is whether that stream frees it.
fn add_fences(
    stream: &ResolvedStream,
    block: &Block,
    is_own: bool,
    fences: &mut FreeFences,
) -> Result<()> {
    match stream.fence(block.freed)? {
        Some(fence) if is_own => fences.own = fence,
        // The freeing stream's fence was taken in this same call.
        Some(fence) if fence.timeline == fences.own.timeline => {}
        Some(fence) => keep_latest(&mut fences.others, fence),
        None => {
            fences.captured = true;
            let graph = stream.graph();
            match graph {
                Some((_, fence)) => fences.others.push(fence),
                // The legacy stream orders after the blocking one that captures, whichever it is.
                None if stream.stream == Stream::LEGACY => {
                    fences.others.extend(order::open_graphs(stream.context, None)?);
                }
                None => {}
            }
            // Work from before the capture may be on any stream, as CUDA does not tell where a
            // capture began, and a graph that is never launched covers none of it.
            if graph.is_none_or(|(capture, _)| block.uses.allocated_in != Some(capture)) {
                fences.devices_to_fence.push(stream.context.device);
            }
        }
    }
    Ok(())
}

/// `stream` is for the trace, and `reusing` is the capture in which the block may be used again.
fn finish(
    device: &Device,
    block: &Block,
    stream: Option<Stream>,
    reusing: Option<u64>,
    mut fences: FreeFences,
) -> Result<()> {
    if !fences.devices_to_fence.is_empty() {
        let device_fence = order::device_timeline(block.context).defer();
        // Captured memory must return to its keeper, whose fence ends only with the heap.
        let other = match block.is_captured {
            true => device_fence,
            false => std::mem::replace(&mut fences.own, device_fence),
        };
        keep_latest(&mut fences.others, other);
    }
    for &(capture, fence) in &block.uses.graphs {
        if block.is_captured && !block.label.is_tensor {
            block.heap.lock().graphs().add_graph((capture, fence), block.context);
        } else if Some(capture) != reusing && !order::is_complete(fence) {
            fences.captured = true;
            keep_latest(&mut fences.others, fence);
        }
    }
    if let Some(closed) = block.uses.export.as_ref().and_then(|export| export.end(block.context)) {
        fences.captured = true;
        fences.others.push(closed);
    }
    if let Some(recorder) = process::recorder() {
        recorder.freed(block.address, stream, stream.and_then(|stream| graph_of(block, stream)));
    }
    device.free(block, fences)
}

/// The capture that frees `block` on `stream`. A stream-bound block's stream may be gone, so it is
/// not asked.
#[cold]
fn graph_of(block: &Block, stream: Stream) -> Option<(u64, Fence)> {
    let is_callers = block.bound_to.is_none() || (block.is_captured && !block.label.is_tensor);
    if !is_callers || stream == Stream::LEGACY {
        return None;
    }
    let context = stream.is_default().then_some(block.context);
    ResolvedStream::new(StreamArg::new(stream).ok()?, context).ok()?.graph()
}

/// Another thread cannot name a per-thread stream, but the legacy stream orders after all of them.
fn reachable(stream: Stream) -> Stream {
    if stream.is_default() { Stream::LEGACY } else { stream }
}

pub fn free_sync(address: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    quiet_at_exit(freeing(address, |device, block| {
        require_alive(device, block)?;
        // What was launched in a context that is not primary would not be waited for.
        let current = CurrentContext::get()?;
        if current != CurrentContext::NONE && !current.selects(block.context) {
            current.or_first()?;
        }
        device.count_stall(block.heap);
        order::synchronize(block.context, &device.fenced_devices())?;
        let mut fences = FreeFences::default();
        if let Some(graph) = block.bound_to.filter(|timeline| timeline.is_graph()) {
            (fences.own, fences.captured) = (graph.defer(), true);
        }
        for recorded in &block.uses.streams {
            // A managed block may be in use on a device that is no peer.
            if let Some(stream) =
                recorded.resolve()?.filter(|stream| stream.context.device != device.number)
            {
                add_fences(&stream, block, false, &mut fences)?;
            }
        }
        finish(device, block, None, None, fences)
    }))
}

/// Frees a block with no stream and no wait. Even if the caller has never used it, work on the block
/// that had its memory before may still run, so it waits for a device fence.
pub fn free_behind_device_fence(address: u64) -> Result<()> {
    quiet_at_exit(freeing(address, |device, block| {
        require_alive(device, block)?;
        let fences = FreeFences { devices_to_fence: vec![device.number], ..FreeFences::default() };
        finish(device, block, None, None, fences)?;
        if Context::can_record() {
            // The block is freed, and a later fence would do as well.
            let _ = device.fence_device();
        }
        Ok(())
    }))
}

pub fn record_stream(address: u64, stream: Stream) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let (device, block) = locate(address)?;
    for_each_stream(device, &block, StreamArg::new(stream)?, |stream| add_use(&block, stream))?;
    process::recorder().inspect(|recorder| recorder.used(address, stream));
    Ok(())
}

/// `record_stream` with the legacy stream of each of these devices that is at work.
pub fn record_default_streams(address: u64, devices: Range<i32>) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    let (_, block) = locate(address)?;
    for device in devices {
        if let Some(context) = Context::if_active(device)? {
            add_use(&block, &ResolvedStream::new(StreamArg::new(Stream::LEGACY)?, Some(context))?)?;
        }
    }
    process::recorder().inspect(|recorder| recorder.used(address, Stream::LEGACY));
    Ok(())
}

fn add_use(block: &Block, stream: &ResolvedStream) -> Result<()> {
    let (context, timeline) = (stream.context, stream.timeline());
    let recorded = RecordedStream { stream: reachable(stream.stream), context, timeline };
    block.add_use(recorded, stream.graph())
}
