//! Stream calls.

use std::ffi::c_void;
use std::ops::RangeInclusive;

use super::arguments::{Out, valid};
use crate::error::{Code, Result};
use crate::model::{Callback, ContextKind, Driver, Work, context_handle, lock, synchronize};
use crate::time::Clock;

pub const PRIORITIES: RangeInclusive<i32> = -5..=0;
const NON_BLOCKING: u32 = 1;

driver_calls! {
    fn cuStreamCreate(stream: Out<u64>, flags: u32) {
        create(&stream, flags, 0)
    }

    fn cuStreamCreateWithPriority(stream: Out<u64>, flags: u32, priority: i32) {
        create(&stream, flags, priority.clamp(*PRIORITIES.start(), *PRIORITIES.end()))
    }

    fn cuStreamDestroy_v2(stream: u64) {
        lock().destroy_stream(stream)
    }

    fn cuStreamQuery / cuStreamQuery_ptsz(stream: u64) {
        let mut driver = lock();
        let clock = asked_clock(&mut driver, stream)?;
        driver.wake_callbacks();
        if clock.query(&mut driver.time) { Ok(()) } else { Err(Code::NOT_READY) }
    }

    fn cuStreamSynchronize / cuStreamSynchronize_ptsz(stream: u64) {
        let mut driver = lock();
        let clock = asked_clock(&mut driver, stream)?;
        drop(synchronize(driver, &clock));
        Ok(())
    }

    fn cuStreamGetId / cuStreamGetId_ptsz(stream: u64, id: Out<u64>) {
        let mut driver = lock();
        let line = driver.uncaptured_line(stream)?;
        id.put(driver.streams.lines[line].id)
    }

    fn cuStreamGetCtx / cuStreamGetCtx_ptsz(stream: u64, context: Out<u64>) {
        context.put(context_handle(context_of(&mut lock(), stream)?))
    }

    /// For a green stream this form gives the primary context, and the green one beside it.
    fn cuStreamGetCtx_v2 / cuStreamGetCtx_v2_ptsz(stream: u64, context: Out<u64>, green: Out<u64>) {
        let mut driver = lock();
        let own = context_of(&mut driver, stream)?;
        let is_green = driver.contexts[own].kind == ContextKind::Green;
        context.offer(context_handle(if is_green { driver.contexts[own].device } else { own }));
        green.offer(if is_green { context_handle(own) } else { 0 });
        Ok(())
    }

    fn cuStreamGetGreenCtx(stream: u64, green: Out<u64>) {
        let mut driver = lock();
        let own = context_of(&mut driver, stream)?;
        green.put(if driver.contexts[own].kind == ContextKind::Green { context_handle(own) } else { 0 })
    }

    fn cuStreamGetDevice / cuStreamGetDevice_ptsz(stream: u64, device: Out<i32>) {
        let mut driver = lock();
        let context = context_of(&mut driver, stream)?;
        device.put(driver.contexts[context].device as i32)
    }

    fn cuStreamGetFlags / cuStreamGetFlags_ptsz(stream: u64, flags: Out<u32>) {
        let mut driver = lock();
        let line = driver.line(stream)?;
        flags.put(if driver.streams.lines[line].is_blocking { 0 } else { NON_BLOCKING })
    }

    fn cuStreamGetPriority / cuStreamGetPriority_ptsz(stream: u64, priority: Out<i32>) {
        let mut driver = lock();
        let line = driver.line(stream)?;
        priority.put(driver.streams.lines[line].priority)
    }

    fn cuLaunchHostFunc / cuLaunchHostFunc_ptsz(stream: u64, function: Option<extern "C" fn(*mut c_void)>, data: usize) {
        lock().submit(stream, Work::Host(Callback { function: function.ok_or(Code::INVALID_VALUE)?, data }))
    }
}

fn create(stream: &Out<u64>, flags: u32, priority: i32) -> Result {
    valid(flags <= NON_BLOCKING && !stream.is_null())?;
    let mut driver = lock();
    let context = driver.current()?;
    stream.put(driver.create_stream(context, flags != NON_BLOCKING, priority))
}

fn context_of(driver: &mut Driver, stream: u64) -> Result<usize> {
    let line = driver.uncaptured_line(stream)?;
    Ok(driver.streams.lines[line].context)
}

fn asked_clock(driver: &mut Driver, stream: u64) -> Result<Clock> {
    let line = driver.uncaptured_line(stream)?;
    driver.check_unsafe_call()?;
    Ok(driver.stream_clock(line))
}
