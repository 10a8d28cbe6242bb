//! Allocation calls other than the virtual memory ones.

use std::ffi::c_void;

use super::arguments::{In, Out, valid};
use crate::error::{Code, Result};
use crate::memory::{IpcHandle, Kind};
use crate::model::{Work, device_index, lock, synchronize};
use crate::settings;
use crate::time::Clock;

const FIRST_POOL: u64 = 0x9001_0000;
const LAZY_PEER_ACCESS: u32 = 1;

driver_calls! {
    fn cuMemGetInfo_v2(free: Out<u64>, total: Out<u64>) {
        let driver = lock();
        let bytes = driver.memory.free_bytes(driver.contexts[driver.current()?].device);
        free.offer(bytes.saturating_sub(settings::UNREPORTED.get()));
        total.offer(settings::CAPACITY.get());
        Ok(())
    }

    fn cuMemAlloc_v2(address: Out<u64>, size: u64) {
        allocate(Kind::Plain, &address, size)
    }

    fn cuMemAllocManaged(address: Out<u64>, size: u64, flags: u32) {
        valid(flags == 1 || flags == 2)?;
        if settings::MANAGED.is_on() { allocate(Kind::Managed, &address, size) } else { Err(Code::NOT_SUPPORTED) }
    }

    fn cuMemFree_v2(address: u64) {
        free(&[Kind::Plain, Kind::Managed, Kind::Async], address, settings::FREE_WAITS.is_on())
    }

    fn cuMemAllocHost_v2(address: Out<u64>, size: u64) {
        allocate(Kind::Pinned, &address, size)
    }

    fn cuMemHostAlloc(address: Out<u64>, size: u64, flags: u32) {
        valid(flags < 8)?;
        allocate(Kind::Pinned, &address, size)
    }

    fn cuMemFreeHost(address: u64) {
        free(&[Kind::Pinned], address, settings::FREE_WAITS.is_on())
    }

    fn cuMemHostGetDevicePointer_v2(device_address: Out<u64>, address: u64, _flags: u32) {
        valid(lock().memory.find(address).is_some_and(|(_, region)| region.kind == Kind::Pinned))?;
        device_address.put(address)
    }

    /// Nothing is cached, so this says nothing of what the real pool holds. It cannot be captured.
    fn cuMemAllocAsync / cuMemAllocAsync_ptsz(address: Out<u64>, size: u64, stream: u64) {
        address.put(0)?;
        let mut driver = lock();
        let line = driver.uncaptured_line(stream)?;
        if size == 0 {
            return Ok(());
        }
        let context = driver.streams.lines[line].context;
        let device = driver.contexts[context].device;
        let block = driver.memory.allocate(Kind::Async, size, device, context)?;
        address.put(block)?;
        // A use that is not ordered after the allocation then shows as a race.
        driver.submit(stream, Work::Touch { address: block, size, is_write: true })
    }

    fn cuMemFreeAsync / cuMemFreeAsync_ptsz(address: u64, stream: u64) {
        let driver = &mut *lock();
        let line = driver.uncaptured_line(stream)?;
        driver.submit(stream, Work::Nothing)?;
        let clock = driver.stream_clock(line);
        if address == 0 { Ok(()) } else { driver.memory.free(address, &[Kind::Async, Kind::Plain], &clock, &driver.time) }
    }

    fn cuDeviceGetDefaultMemPool | cuDeviceGetMemPool(pool: Out<u64>, device: i32) {
        pool.put(FIRST_POOL + device_index(device)? as u64)
    }

    /// Of the attributes, only resetting the two peaks (6 and 8) has an effect.
    fn cuMemPoolSetAttribute(pool: u64, attribute: i32, value: In<u8>) {
        value.get()?;
        let usage = &mut lock().memory.devices[pool_device(pool)?];
        if matches!(attribute, 6 | 8) {
            usage.peak_held_async = usage.held_async;
        }
        valid(matches!(attribute, 1..=4 | 6 | 8))
    }

    fn cuMemPoolGetAttribute(pool: u64, attribute: i32, value: Out<c_void>) {
        let usage = lock().memory.devices[pool_device(pool)?];
        match attribute {
            5 | 7 => value.of().put(usage.held_async),
            6 | 8 => value.of().put(usage.peak_held_async),
            _ => Err(Code::NOT_SUPPORTED),
        }
    }

    fn cuMemPoolTrimTo(pool: u64, _keep: u64) {
        pool_device(pool).map(drop)
    }

    fn cuIpcGetMemHandle(handle: Out<IpcHandle>, address: u64) {
        let mut driver = lock();
        driver.current()?;
        handle.put(driver.memory.ipc_handle(address)?)
    }

    fn cuIpcOpenMemHandle_v2 | cuIpcOpenMemHandle(address: Out<u64>, handle: IpcHandle, flags: u32) {
        valid(!address.is_null())?;
        require!(flags == LAZY_PEER_ACCESS, "flags must be CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS, not {flags}");
        let mut driver = lock();
        let context = driver.current()?;
        let device = driver.contexts[context].device;
        address.put(driver.memory.open_ipc(handle, device, context)?)
    }

    fn cuIpcCloseMemHandle(address: u64) {
        let mut driver = lock();
        driver.current()?;
        if driver.memory.close_repeated_ipc(address) {
            return Ok(());
        }
        drop(driver);
        free(&[Kind::Imported], address, true)
    }
}

fn pool_device(pool: u64) -> Result<usize> {
    device_index(i32::try_from(pool.wrapping_sub(FIRST_POOL)).map_err(|_| Code::INVALID_VALUE)?)
}

fn allocate(kind: Kind, address: &Out<u64>, size: u64) -> Result {
    valid(!address.is_null())?;
    let mut driver = lock();
    let context = driver.current()?;
    driver.check_unsafe_call()?;
    let device = driver.contexts[context].device;
    address.put(driver.memory.allocate(kind, size, device, context)?)
}

fn free(kinds: &[Kind], address: u64, waits: bool) -> Result {
    let mut driver = lock();
    let current = driver.current()?;
    if address == 0 {
        return Ok(());
    }
    driver.check_unsafe_call()?;
    if waits {
        let owner = driver.memory.allocation(address, kinds)?.context.unwrap_or(current);
        let mut clock = driver.context_clock(owner);
        clock.join(driver.context_clock(current).stamps(), &driver.time);
        driver = synchronize(driver, &clock);
    }
    let driver = &mut *driver;
    driver.memory.free(address, kinds, &Clock::default(), &driver.time)
}
