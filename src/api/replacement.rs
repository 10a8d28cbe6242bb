//! What the hooks on `cudaMalloc` ask for. Every copy of the hooks in a process shares this state.
//!
//! Invariant: where the result would differ from CUDA's, the call is left to CUDA.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use super::allocate::allocate as allocate_in_pool;
use super::free::{find_block, free_behind_device_fence, free_sync, record_default_streams};
use super::trim_thread;
use crate::abi::{POOL_ERROR_INVALID_CONTEXT, POOL_ERROR_OUT_OF_MEMORY};
use crate::device::{ASYNC_TAG, Cached, Device, heap_of};
use crate::driver::{Capture, Context, CurrentContext, Stream, code};
use crate::error::{Error, Result};
use crate::heap::Options;
use crate::order;
use crate::process::{self, Process};
use crate::sync::{Lock, this_thread};

/// Whether the program has chosen a pool of its own, whose properties a block would lack.
static HAS_OWN_POOL: AtomicBool = AtomicBool::new(false);

/// A stream. A per-thread one has its thread and device too.
type StreamKey = (Stream, usize, i32);

/// The streams on which the hooks have seen a capture begin, with their contexts if those are primary.
static CAPTURING: Lock<Vec<(StreamKey, Option<&'static Context>)>> = Lock::new(Vec::new());

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Outcome {
    Done,
    LeftToCuda,
    /// Only CUDA's own free can wait for the device now. The call is to be repeated after one.
    NeedsWait,
}

/// No stream means `cudaMalloc`. `None` leaves the call to CUDA.
pub fn allocate(size: usize, stream: Option<Stream>) -> Result<Option<u64>> {
    let process = process::get()?;
    let address = match stream {
        Some(_) if HAS_OWN_POOL.load(Relaxed) => return Ok(None),
        Some(stream) => {
            allocate_in_pool(size, stream, &Options { tag: ASYNC_TAG, ..Options::DEFAULT })?
        }
        None if process.settings.pool_malloc => {
            allocate_in_pool(size, Stream::LEGACY, &Options::SYNC)?
        }
        None if process.settings.sanitize => return Ok(None),
        None => return allocate_cached(process, size as u64).map(Some),
    };
    if let Some(heap) = heap_of(address)
        && let uses_pool = &process.device_of(heap).replacement.uses_pool
        && !uses_pool.load(Relaxed)
    {
        uses_pool.store(true, Relaxed);
    }
    Ok(Some(address))
}

fn allocate_cached(process: &'static Process, size: u64) -> Result<u64> {
    trim_thread::start(process);
    let context = CurrentContext::get()?.or_first()?;
    let device = process.device(context.device)?;
    let result = device.allocate_cached(context, size);
    if let Some(recorder) = &process.recorder {
        let request = (size, Stream::LEGACY, &Options::SYNC, device.default_heap, None);
        match &result {
            Ok(address) => {
                // An allocation that was there has been freed unseen.
                recorder.freed(*address, None, None);
                recorder.allocated(device, context, *address, request);
            }
            Err(error) if error.status() == POOL_ERROR_OUT_OF_MEMORY => {
                recorder.refused(device, context, request);
            }
            Err(_) => {}
        }
    }
    result
}

/// `cudaFree`. `has_waited` says that the caller has done what `Outcome::NeedsWait` asks.
pub fn free(address: u64, has_waited: bool) -> Result<Outcome> {
    let Some((device, block)) = find_block(address)? else { return free_cached(address, true) };
    let is_ordinary = block.bound_to.is_none() && block.uses.streams.is_empty();
    if is_ordinary && (has_waited || block.label.tag == ASYNC_TAG) {
        free_behind_device_fence(address)?;
    } else if is_ordinary && order::any_captures(&[device.number]).unwrap_or(false) {
        return Ok(Outcome::NeedsWait);
    } else {
        match free_sync(address) {
            Err(error) if is_ordinary && error.status() == POOL_ERROR_INVALID_CONTEXT => {
                return Ok(Outcome::NeedsWait);
            }
            result => result?,
        }
    }
    // The block is freed, whatever becomes of the idle memory.
    let _ = device.bound_pool();
    Ok(Outcome::Done)
}

/// `cudaFreeAsync`. A cached allocation would need a fence, so CUDA frees it.
pub fn free_async(address: u64, stream: Stream) -> Result<Outcome> {
    let Some((device, block)) = find_block(address)? else { return free_cached(address, false) };
    // To CUDA a default stream is the current device's, where the pool takes it for the block's.
    if stream.is_default()
        && let Ok(current) = CurrentContext::get()
        && !current.selects(block.context)
        && let here = current.or_first()?.device
        && here != device.number
        && !device.has_peer(here)
    {
        record_default_streams(address, here..here + 1)?;
    }
    super::free::free(address, stream).map(|()| Outcome::Done)
}

/// For an address at which no live block of the pool starts.
fn free_cached(address: u64, may_keep: bool) -> Result<Outcome> {
    let Some(process) = process::started()? else { return Ok(Outcome::LeftToCuda) };
    // CUDA must not see a second free of a block, or it might free one of the pool's slabs.
    if heap_of(address).is_some_and(|heap| process.device_of(heap).query(heap, address).is_some()) {
        return Err(Error::invalid_pointer(address));
    }
    for device in &process.devices {
        match device.replacement.find(address) {
            Ok(Some(Cached::Live(context, allocation))) => {
                process.recorder.as_ref().inspect(|recorder| recorder.freed(address, None, None));
                // After a failure CUDA's own free either works, or gives the error that the program expects.
                if may_keep && device.keep_cached(context, allocation).unwrap_or(false) {
                    return Ok(Outcome::Done);
                }
                device.replacement.forget(allocation);
                break;
            }
            Ok(Some(Cached::Idle)) => return Err(Error::invalid_pointer(address)),
            Err(error) if error.is(code::DEINITIALIZED) => return Ok(Outcome::Done),
            Ok(None) | Err(_) => {}
        }
    }
    Ok(Outcome::LeftToCuda)
}

/// The device of that number, or for -1 the current one. Under a context that is not primary, all.
fn devices(number: i32) -> Result<&'static [Device]> {
    let Some(process) = process::started()? else { return Ok(&[]) };
    let number = match CurrentContext::get()? {
        _ if number >= 0 => number,
        CurrentContext::NONE => 0,
        current => match current.or_first() {
            Ok(context) => context.device,
            Err(_) => return Ok(&process.devices),
        },
    };
    process.device(number).map(std::slice::from_ref)
}

/// After an allocation of CUDA's own has failed. It may wait for work on freed blocks.
pub fn make_room(device: i32) -> Result<()> {
    devices(device)?.iter().try_for_each(|device| device.trim(0))
}

/// Before `make_room`. An open capture forbids the device fence that a `cudaFree` of a block needs, so
/// `wait` takes its place: it says whether it has waited for the current device, as CUDA's free does.
/// True if that has finished any free.
pub fn finish_frees(wait: impl Fn() -> bool) -> Result<bool> {
    let [device] = devices(-1)? else { return Ok(false) };
    let wait_for = |other| match Context::if_active(other) {
        Ok(context) => context.is_none_or(|it| it.enter().is_ok_and(|_entered| wait())),
        Err(_) => false,
    };
    let wait_for_all = || wait() && device.fenced_devices().into_iter().all(wait_for);
    Ok(order::any_captures(&[device.number])?
        && order::wait_in_place_of_fence(CurrentContext::get()?.or_first()?, wait_for_all))
}

/// Before the program asks what is free, since it may give the answer to code that the hooks miss.
pub fn release_idle() -> Result<()> {
    devices(-1)?.iter().try_for_each(Device::release_replaced)
}

/// What the current device's limit leaves, if it has one.
pub fn room_under_limit() -> Result<Option<u64>> {
    match devices(-1)? {
        [device] => device.room_under_limit(),
        _ => Ok(None),
    }
}

/// After the host has waited for work, which is when CUDA's own pools give memory back.
pub fn synchronized() -> Result<()> {
    let Some(process) = process::started()? else { return Ok(()) };
    process.devices.iter().try_for_each(|device| device.unless_resetting(Device::bound_pool))
}

pub fn set_threshold(device: i32, bytes: u64) -> Result<()> {
    process::get()?.device(device).map(|device| device.replacement.threshold.store(bytes, Relaxed))
}

pub fn leave_async_to_cuda() {
    HAS_OWN_POOL.store(true, Relaxed);
}

/// Keeps device fences out of the capture on `stream`. It is called before one begins, and after
/// each call that may have ended it or failed to begin it.
pub fn note_capture(stream: Stream, begins: bool) -> Result<()> {
    let process = process::get()?;
    let key = match stream == Stream::PER_THREAD {
        true => {
            (stream, this_thread(), CurrentContext::get()?.or_first().map_or(-1, |on| on.device))
        }
        false => (stream, 0, 0),
    };
    // The legacy stream never captures, but reads as blocked while a blocking one does.
    // On a stream that captures, nothing begins or has ended, and asking for its context would harm it.
    if stream == Stream::LEGACY || stream.capture().is_ok_and(|it| it != Capture::None) {
        return Ok(());
    }
    let begun = begins.then(|| (key, stream.context().ok()));
    edit_captures(|capturing| {
        capturing.retain(|&(other, _)| other != key);
        capturing.extend(begun);
    });
    if begins { Ok(()) } else { fence_freed_blocks(process) }
}

fn edit_captures(edit: impl FnOnce(&mut Vec<(StreamKey, Option<&'static Context>)>)) {
    let mut capturing = CAPTURING.lock();
    let before = capturing.len() as isize;
    edit(&mut capturing);
    // Events can bring any device's streams into the capture.
    order::hold_fences(order::EVERY_DEVICE, capturing.len() as isize - before);
}

/// `cudaDeviceReset`, which `reset` makes. It is not called if the pool has no part in it.
pub fn reset(number: i32, reset: impl FnOnce()) -> Result<()> {
    let Some(process) = process::started()? else { return Ok(()) };
    let device = process.device(number)?;
    let lives = |context: &Context| context.is_alive().unwrap_or(true);
    let kept = device.reset_with(|| {
        reset();
        edit_captures(|capturing| capturing.retain(|(_, context)| context.is_none_or(lives)));
    });
    let _ = fence_freed_blocks(process);
    if let (Some(context), Some(recorder)) = (kept?, &process.recorder) {
        recorder.kept_through_reset(device, context, |address| heap_of(address).is_some());
    }
    Ok(())
}

/// After a capture has ended.
fn fence_freed_blocks(process: &Process) -> Result<()> {
    process
        .devices
        .iter()
        .try_for_each(|device| device.unless_resetting(Device::fence_freed_blocks))
}
