//! Event calls.

use super::arguments::{Out, valid};
use crate::error::Code;
use crate::memory::IpcHandle;
use crate::model::{lock, synchronize};

const DISABLE_TIMING: u32 = 2;
const INTERPROCESS: u32 = 4;

driver_calls! {
    fn cuEventCreate(event: Out<u64>, flags: u32) {
        valid(flags < 8 && !event.is_null())?;
        let (is_timed, is_interprocess) = (flags & DISABLE_TIMING == 0, flags & INTERPROCESS != 0);
        valid(!(is_timed && is_interprocess))?;
        event.put(lock().create_event(is_timed, is_interprocess)?)
    }

    fn cuIpcGetEventHandle(handle: Out<IpcHandle>, event: u64) {
        handle.put(lock().event_ipc_handle(event)?)
    }

    fn cuIpcOpenEventHandle(event: Out<u64>, handle: IpcHandle) {
        valid(!event.is_null())?;
        event.put(lock().open_event(handle)?)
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
        if let Some(record) = driver.foreign_record(event)? {
            driver.tally.stalls += u64::from(!record.is_complete());
            record.complete();
        }
        drop(synchronize(driver, &clock));
        Ok(())
    }

    fn cuEventElapsedTime_v2 | cuEventElapsedTime(milliseconds: Out<f32>, start: u64, end: u64) {
        milliseconds.put(lock().elapsed_ms(start, end)?)
    }
}
