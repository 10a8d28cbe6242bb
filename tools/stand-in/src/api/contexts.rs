//! Context calls. A green context is only a context of its own, with the same handle as both types.

use std::ffi::c_void;

use super::arguments::{In, Out, valid};
use crate::entry::thread;
use crate::error::{Code, Result};
use crate::model::{ContextKind, Driver, context_handle, device_index, lock, synchronize};
use crate::settings;

driver_calls! {
    fn cuDevicePrimaryCtxRetain(context: Out<u64>, device: i32) {
        let primary = device_index(device)?;
        context.put(context_handle(primary))?;
        let mut driver = lock();
        driver.activate(primary);
        driver.contexts[primary].retains += 1;
        Ok(())
    }

    fn cuDevicePrimaryCtxRelease_v2 | cuDevicePrimaryCtxRelease(device: i32) {
        let primary = device_index(device)?;
        let mut driver = lock();
        let retains = &mut driver.contexts[primary].retains;
        *retains = retains.checked_sub(1).ok_or_else(|| broken!(INVALID_CONTEXT, "device {device}'s context is not retained"))?;
        if *retains == 0 {
            Driver::destroy_context(driver, primary);
        }
        Ok(())
    }

    fn cuDevicePrimaryCtxReset_v2 | cuDevicePrimaryCtxReset(device: i32) {
        Driver::destroy_context(lock(), device_index(device)?);
        Ok(())
    }

    fn cuDevicePrimaryCtxGetState(device: i32, flags: Out<u32>, active: Out<i32>) {
        flags.put(0)?;
        active.put(lock().contexts[device_index(device)?].is_alive.into())
    }

    fn cuDevicePrimaryCtxSetFlags_v2(device: i32, _flags: u32) {
        device_index(device).map(drop)
    }

    fn cuCtxCreate_v2(context: Out<u64>, _flags: u32, device: i32) {
        create(ContextKind::Created, device, &context).map(thread::push_context)
    }

    fn cuCtxCreate_v4(context: Out<u64>, _parameters: In<c_void>, _flags: u32, device: i32) {
        create(ContextKind::Created, device, &context).map(thread::push_context)
    }

    fn cuCtxDestroy_v2(context: u64) {
        destroy(ContextKind::Created, context)
    }

    fn cuCtxGetCurrent(context: Out<u64>) {
        context.put(thread::context())
    }

    fn cuCtxSetCurrent(context: u64) {
        if context == 0 {
            thread::pop_context();
            return Ok(());
        }
        lock().any_context(context)?;
        thread::pop_context();
        thread::push_context(context);
        Ok(())
    }

    fn cuCtxPushCurrent_v2(context: u64) {
        lock().any_context(context)?;
        thread::push_context(context);
        Ok(())
    }

    fn cuCtxPopCurrent_v2(context: Out<u64>) {
        context.offer(thread::pop_context().ok_or(Code::INVALID_CONTEXT)?);
        Ok(())
    }

    fn cuCtxGetDevice(device: Out<i32>) {
        device.put(device_of(0)?)
    }

    fn cuCtxGetDevice_v2(device: Out<i32>, context: u64) {
        device.put(device_of(context)?)
    }

    fn cuCtxGetId(context: u64, id: Out<u64>) {
        let driver = lock();
        id.put(driver.contexts[driver.context(context)?].id)
    }

    fn cuCtxGetStreamPriorityRange(least: Out<i32>, greatest: Out<i32>) {
        lock().current()?;
        least.offer(*super::streams::PRIORITIES.end());
        greatest.offer(*super::streams::PRIORITIES.start());
        Ok(())
    }

    fn cuCtxGetLimit(value: Out<u64>, limit: u32) {
        let driver = lock();
        value.put(*driver.contexts[driver.current()?].limits.get(&limit).unwrap_or(&0))
    }

    /// Limits are kept, and limit nothing.
    fn cuCtxSetLimit(limit: u32, value: u64) {
        let mut driver = lock();
        let context = driver.current()?;
        driver.contexts[context].limits.insert(limit, value);
        Ok(())
    }

    fn cuCtxSynchronize() {
        synchronize_context(0)
    }

    fn cuCtxSynchronize_v2(context: u64) {
        synchronize_context(context)
    }

    fn cuCtxEnablePeerAccess(peer: u64, flags: u32) {
        valid(flags == 0)?;
        set_peer_access(peer, true)
    }

    fn cuCtxDisablePeerAccess(peer: u64) {
        set_peer_access(peer, false)
    }

    fn cuDeviceGetDevResource(device: i32, resource: Out<i32>, kind: i32) {
        device_index(device)?;
        resource.put(kind)
    }

    fn cuDevResourceGenerateDesc(description: Out<u64>, resources: In<i32>, count: u32) {
        resources.get()?;
        valid(count > 0)?;
        description.put(count.into())
    }

    fn cuGreenCtxCreate(green: Out<u64>, description: u64, device: i32, _flags: u32) {
        valid(description != 0)?;
        create(ContextKind::Green, device, &green).map(drop)
    }

    fn cuGreenCtxDestroy(green: u64) {
        destroy(ContextKind::Green, green)
    }

    fn cuCtxFromGreenCtx(context: Out<u64>, green: u64) {
        of_kind(&lock(), ContextKind::Green, green)?;
        context.put(green)
    }

    fn cuGreenCtxStreamCreate(stream: Out<u64>, green: u64, flags: u32, priority: i32) {
        valid(flags == 1 && !stream.is_null())?;
        let mut driver = lock();
        let context = of_kind(&driver, ContextKind::Green, green)?;
        stream.put(driver.create_stream(context, false, priority))
    }
}

fn create(kind: ContextKind, device: i32, out: &Out<u64>) -> Result<u64> {
    valid(!out.is_null())?;
    let mut driver = lock();
    let context = driver.add_context(kind, device_index(device)?);
    driver.activate(context);
    out.put(context_handle(context)).map(|()| context_handle(context))
}

fn of_kind(driver: &Driver, kind: ContextKind, handle: u64) -> Result<usize> {
    valid(handle != 0)?;
    let context = driver.context(handle)?;
    if driver.contexts[context].kind == kind { Ok(context) } else { Err(Code::INVALID_CONTEXT) }
}

fn destroy(kind: ContextKind, handle: u64) -> Result {
    let driver = lock();
    let context = of_kind(&driver, kind, handle)?;
    Driver::destroy_context(driver, context);
    if thread::context() == handle {
        thread::pop_context();
    }
    Ok(())
}

fn device_of(context: u64) -> Result<i32> {
    let driver = lock();
    Ok(driver.contexts[driver.context(context)?].device as i32)
}

fn synchronize_context(handle: u64) -> Result {
    let mut driver = lock();
    let context = driver.context(handle)?;
    driver.forbid_captures_in(context)?;
    let clock = driver.context_clock(context);
    drop(synchronize(driver, &clock));
    Ok(())
}

fn set_peer_access(peer: u64, is_enabled: bool) -> Result {
    valid(peer != 0)?;
    let mut driver = lock();
    let (current, peer) = (driver.current()?, driver.contexts[driver.context(peer)?].device);
    let context = &mut driver.contexts[current];
    if peer == context.device || !settings::PEER.is_on() {
        return Err(Code::PEER_ACCESS_UNSUPPORTED);
    }
    match (context.peers & 1 << peer != 0, is_enabled) {
        (true, true) => return Err(Code::PEER_ACCESS_ALREADY_ENABLED),
        (false, false) => return Err(Code::PEER_ACCESS_NOT_ENABLED),
        _ => context.peers ^= 1 << peer,
    }
    Ok(())
}
