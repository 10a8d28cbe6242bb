//! Sleep and wake: finding their devices, and calling back when a wake lacks memory.

use super::heaps;
use super::oom_callback::Callbacks;
use crate::abi::{POOL_SLEEP_DISCARD, POOL_SLEEP_KEEP_BUFFER, pool_heap_t};
use crate::device::{self, Device, SleepOptions, Sleepers};
use crate::error::{Error, Result};
use crate::process;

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
    device::sleep(&devices(number)?, Sleepers::All, options(flags)?)
}

pub fn heap_sleep(handle: pool_heap_t, flags: u32) -> Result<()> {
    heap_sleep_except(handle, flags, &[])
}

/// It does not save the blocks at `unsaved`, which is in order.
pub fn heap_sleep_except(handle: pool_heap_t, flags: u32, unsaved: &[u64]) -> Result<()> {
    let (device, _, id) = heaps::find(handle)?;
    device::sleep(&[device], Sleepers::Heap(id), SleepOptions { unsaved, ..options(flags)? })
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
    wake_with_callbacks(&[device], Sleepers::Heap(id))
}

fn wake_with_callbacks(devices: &[&Device], which: Sleepers) -> Result<()> {
    let mut callbacks = Callbacks::default();
    loop {
        match device::wake(devices, which) {
            Err((error, device, bytes)) if callbacks.ask_for_retry(&error, device, bytes) => {}
            result => return result.map_err(|(error, ..)| error),
        }
    }
}
