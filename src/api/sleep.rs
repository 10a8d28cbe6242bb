//! Sleep and wake: finding their devices, recording them, and calling back when a wake lacks memory.

use super::heaps;
use super::oom_callback::Callbacks;
use crate::abi::{
    POOL_ERROR_OUT_OF_MEMORY, POOL_SLEEP_DISCARD, POOL_SLEEP_KEEP_BUFFER, pool_heap_t,
};
use crate::device::{self, Device, SleepOptions, Sleepers};
use crate::driver::Context;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::record::Recorder;
use crate::{process, snapshot};

fn options(flags: u32) -> Result<SleepOptions<'static>> {
    if flags & !(POOL_SLEEP_DISCARD | POOL_SLEEP_KEEP_BUFFER) != 0 {
        let message = format!("flags {flags:#x} has a bit that this version does not know");
        return Err(Error::invalid_argument(message));
    }
    let has = |flag| flags & flag != 0;
    Ok(SleepOptions {
        discards: has(POOL_SLEEP_DISCARD),
        keeps_buffers: has(POOL_SLEEP_KEEP_BUFFER),
        unsaved: &[],
    })
}

/// -1 is each one.
fn devices(number: i32) -> Result<Vec<&'static Device>> {
    let process = process::get()?;
    Ok(if number == -1 { process.devices.iter().collect() } else { vec![process.device(number)?] })
}

pub fn sleep(number: i32, flags: u32) -> Result<()> {
    sleep_and_record(&devices(number)?, Sleepers::All, options(flags)?)
}

pub fn heap_sleep(handle: pool_heap_t, flags: u32) -> Result<()> {
    heap_sleep_except(handle, flags, &[])
}

/// It does not save the blocks at `unsaved`, which is in order.
pub fn heap_sleep_except(handle: pool_heap_t, flags: u32, unsaved: &[u64]) -> Result<()> {
    let (device, _, id) = heaps::find(handle)?;
    sleep_and_record(&[device], Sleepers::Heap(id), SleepOptions { unsaved, ..options(flags)? })
}

/// Of one heap, or if that is 0 of all of a device's.
pub fn bytes_unable_to_sleep(number: i32, handle: pool_heap_t) -> Result<u64> {
    if handle == 0 {
        return devices(number)?.iter().map(|each| each.bytes_unable_to_sleep(Sleepers::All)).sum();
    }
    let (device, _, id) = heaps::find(handle)?;
    device.bytes_unable_to_sleep(Sleepers::Heap(id))
}

/// False if the block at `address` is awake.
pub fn read_saved(address: u64, out: &mut [u8]) -> Result<bool> {
    let heap = device::heap_of(address).ok_or_else(|| Error::invalid_pointer(address))?;
    process::get()?.device_of(heap).read_saved(heap, address, out)
}

pub fn wake(number: i32) -> Result<()> {
    wake_with_callbacks(&devices(number)?, Sleepers::All)
}

pub fn heap_wake(handle: pool_heap_t) -> Result<()> {
    let (device, _, id) = heaps::find(handle)?;
    wake_with_callbacks(&[device], Sleepers::WakingHeap(id))
}

fn sleep_and_record(devices: &[&Device], which: Sleepers, options: SleepOptions) -> Result<()> {
    device::sleep(devices, which, options)?;
    record(devices, which, |recorder, device, heap| recorder.slept(device, heap, options.discards));
    Ok(())
}

fn wake_with_callbacks(devices: &[&Device], which: Sleepers) -> Result<()> {
    let mut callbacks = Callbacks::default();
    while let Err((error, device, bytes)) = device::wake(devices, which) {
        if !callbacks.ask_for_retry(&error, device, bytes) {
            if error.status() == POOL_ERROR_OUT_OF_MEMORY {
                note_refusal(device, which, bytes, &error);
            }
            return Err(error);
        }
    }
    record(devices, which, |recorder, device, heap| recorder.woke(device, heap, None));
    Ok(())
}

/// For `VMMPOOL_TRACE` and `VMMPOOL_OOM_SNAPSHOT`.
fn note_refusal(device: &Device, which: Sleepers, bytes: u64, error: &Error) {
    record(&[device], which, |recorder, device, heap| {
        let available = Context::primary(device.number).and_then(|it| device.available_bytes(it));
        _ = available.map(|bytes| recorder.woke(device, heap, Some(bytes)));
    });
    if let (Ok(process), Ok(heap)) = (process::get(), device.heap(which.named())) {
        snapshot::out_of_memory(process.settings, &process.devices, heap, bytes, error);
    }
}

/// A trace does not say which graph heaps follow a heap, so each gets a line of its own.
fn record(devices: &[&Device], which: Sleepers, line: impl Fn(&Recorder, &Device, Option<&Heap>)) {
    let Some(recorder) = process::recorder() else { return };
    for device in devices {
        if which.named().is_none() {
            line(recorder, device, None);
        } else if let Ok(named) = device.heap(which.named()) {
            let others = device.heaps_among(which).into_iter();
            let followers = others.filter(|heap| !heap.is(named) && !heap.is_released());
            [named]
                .into_iter()
                .chain(followers)
                .for_each(|heap| line(recorder, device, Some(heap)));
        }
    }
}
