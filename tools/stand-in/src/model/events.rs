//! Events: recording, waiting, and what a query covers.

use std::time::Instant;

use super::Driver;
use super::capture::Mark;
use crate::cost;
use crate::entry::thread;
use crate::error::{Code, Result};
use crate::time::Clock;

enum Snapshot {
    /// Reads as complete.
    NeverRecorded,
    Work(Clock),
    Captured(Mark),
}

pub struct Event {
    pub(super) context: usize,
    is_timed: bool,
    /// The host's time at the last record of a timed event: no device time exists.
    recorded_at: Option<Instant>,
    snapshot: Snapshot,
}

impl Driver {
    pub fn create_event(&mut self, is_timed: bool) -> Result<u64> {
        let context = self.current()?;
        self.tally.event_us += cost::EVENT_CREATE;
        Ok(self.events.insert(Event {
            context,
            is_timed,
            recorded_at: None,
            snapshot: Snapshot::NeverRecorded,
        }))
    }

    /// Any call on an event needs some context to be current.
    fn event(&self, handle: u64) -> Result<&Event> {
        if thread::context() == 0 {
            return Err(Code::INVALID_CONTEXT);
        }
        self.events.get(handle).ok_or_else(|| {
            broken!(
                INVALID_HANDLE,
                "event {handle:#x} was destroyed, by a reset perhaps, or never created"
            )
        })
    }

    pub fn destroy_event(&mut self, handle: u64) -> Result {
        self.event(handle)?;
        self.events.remove(handle);
        Ok(())
    }

    fn check_event_context(&self, handle: u64, context: usize) -> Result {
        if self.event(handle)?.context != context {
            return Err(broken!(
                INVALID_HANDLE,
                "event {handle:#x} belongs to another context than the work it is to record"
            ));
        }
        Ok(())
    }

    fn overwrite(&mut self, handle: u64, snapshot: Snapshot) {
        let event = &mut self.events[handle];
        event.snapshot = snapshot;
        event.recorded_at = event.is_timed.then(Instant::now);
        self.tally.event_us +=
            if event.is_timed { cost::EVENT_RECORD_TIMED } else { cost::EVENT_RECORD };
    }

    pub fn record_event(&mut self, handle: u64, stream: u64) -> Result {
        let line = self.line(stream)?;
        self.check_event_context(handle, self.streams.lines[line].context)?;
        let snapshot = if let Some(member) = self.route(line)? {
            Snapshot::Captured(self.capture_mark(member))
        } else {
            self.begin_operation(line);
            let clock = &mut self.streams.lines[line].clock;
            clock.tidy(&self.time);
            Snapshot::Work(clock.clone())
        };
        self.overwrite(handle, snapshot);
        Ok(())
    }

    pub fn record_context(&mut self, context: usize, handle: u64) -> Result {
        self.check_event_context(handle, context)?;
        self.forbid_captures_in(context)?;
        self.overwrite(handle, Snapshot::Work(self.context_clock(context)));
        Ok(())
    }

    pub fn wait_event(&mut self, stream: u64, handle: u64) -> Result {
        let line = self.line(stream)?;
        self.event(handle)?;
        self.tally.event_us += cost::EVENT_WAIT;
        let member = self.route(line)?;
        match (&self.events[handle].snapshot, member) {
            (Snapshot::Captured(mark), _) => self.capture_wait(line, &mark.clone()),
            (Snapshot::NeverRecorded, _) => Ok(()),
            (Snapshot::Work(_), Some(member)) => {
                Err(self.invalidate(member.capture, Code::STREAM_CAPTURE_ISOLATION))
            }
            (Snapshot::Work(clock), None) => {
                let clock = clock.clone();
                self.begin_operation(line);
                self.order_after(line, &clock);
                Ok(())
            }
        }
    }

    /// What the host asks about when it queries or synchronizes the event.
    pub fn event_clock(&mut self, handle: u64) -> Result<Clock> {
        let clock = match &self.event(handle)?.snapshot {
            Snapshot::NeverRecorded => Clock::default(),
            Snapshot::Work(clock) => clock.clone(),
            &Snapshot::Captured(Mark { capture, .. }) => {
                return Err(self.invalidate(capture, Code::CAPTURED_EVENT));
            }
        };
        self.check_unsafe_call()?;
        Ok(clock)
    }

    pub fn query_event(&mut self, handle: u64) -> Result {
        let clock = self.event_clock(handle)?;
        self.tally.event_us += cost::EVENT_QUERY;
        if clock.query(&mut self.time) { Ok(()) } else { Err(Code::NOT_READY) }
    }

    pub fn elapsed_ms(&mut self, start: u64, end: u64) -> Result<f32> {
        let time = |handle| self.event(handle)?.recorded_at.ok_or(Code::INVALID_HANDLE);
        let elapsed = time(end)?.saturating_duration_since(time(start)?);
        self.query_event(start)?;
        self.query_event(end)?;
        Ok(elapsed.as_secs_f32() * 1000.0)
    }
}
