//! Event calls.

use super::arguments::{Out, valid};
use crate::error::Code;
use crate::model::{lock, synchronize};

const DISABLE_TIMING: u32 = 2;

driver_calls! {
    fn cuEventCreate(event: Out<u64>, flags: u32) {
        valid(flags < 8 && !event.is_null())?;
        event.put(lock().create_event(flags & DISABLE_TIMING == 0)?)
    }

    fn cuEventDestroy_v2(event: u64) {
        lock().destroy_event(event)
    }

    fn cuEventRecord / cuEventRecord_ptsz(event: u64, stream: u64) {
        lock().record_event(event, stream)
    }

    /// External events, which are nodes of a graph, are not modelled.
    fn cuEventRecordWithFlags / cuEventRecordWithFlags_ptsz(event: u64, stream: u64, flags: u32) {
        if flags == 0 { lock().record_event(event, stream) } else { Err(Code::NOT_SUPPORTED) }
    }

    fn cuStreamWaitEvent / cuStreamWaitEvent_ptsz(stream: u64, event: u64, flags: u32) {
        if flags == 0 { lock().wait_event(stream, event) } else { Err(Code::NOT_SUPPORTED) }
    }

    fn cuCtxRecordEvent(context: u64, event: u64) {
        let mut driver = lock();
        let context = driver.context(context)?;
        driver.record_context(context, event)
    }

    fn cuEventQuery(event: u64) {
        lock().query_event(event)
    }

    fn cuEventSynchronize(event: u64) {
        let mut driver = lock();
        let clock = driver.event_clock(event)?;
        drop(synchronize(driver, &clock));
        Ok(())
    }

    fn cuEventElapsedTime_v2 | cuEventElapsedTime(milliseconds: Out<f32>, start: u64, end: u64) {
        milliseconds.put(lock().elapsed_ms(start, end)?)
    }
}
