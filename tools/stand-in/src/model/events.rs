//! Events: recording, waiting, and what a query covers.

use std::time::Instant;

use super::Driver;
use super::capture::Mark;
use super::interprocess::{Link, SharedRecord};
use crate::cost;
use crate::entry::thread;
use crate::error::{Code, Result};
use crate::memory::IpcHandle;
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
    is_interprocess: bool,
    /// Set once another process can have the event.
    link: Option<Link>,
}

impl Driver {
    pub fn create_event(&mut self, is_timed: bool, is_interprocess: bool) -> Result<u64> {
        let context = self.current()?;
        self.tally.event_us += cost::EVENT_CREATE;
        Ok(self.events.insert(Event {
            context,
            is_timed,
            recorded_at: None,
            snapshot: Snapshot::NeverRecorded,
            is_interprocess,
            link: None,
        }))
    }

    pub fn event_ipc_handle(&mut self, handle: u64) -> Result<IpcHandle> {
        let event = self.event(handle)?;
        if event.is_interprocess && event.link.is_none() {
            self.events[handle].link = Some(Link::create(self.contexts[event.context].device)?);
            self.publish(handle);
        }
        self.events[handle].link.as_ref().and_then(Link::ipc_handle).ok_or(Code::INVALID_HANDLE)
    }

    pub fn open_event(&mut self, handle: IpcHandle) -> Result<u64> {
        let link = Link::open(handle)?;
        let event = self.create_event(false, true)?;
        self.events[event].link = Some(link);
        Ok(event)
    }

    /// Tells other processes of the event's last record.
    fn publish(&mut self, handle: u64) {
        if let Event { link: Some(link), snapshot: Snapshot::Work(clock), .. } =
            &mut self.events[handle]
        {
            self.ties.push(link.record(clock.clone()));
            self.wake_callbacks();
        }
    }

    /// The event's last record, if another process made it.
    pub fn foreign_record(&self, handle: u64) -> Result<Option<SharedRecord>> {
        Ok(self.event(handle)?.link.as_ref().and_then(Link::foreign_record))
    }

    /// An event that may be used, not only destroyed.
    fn event(&self, handle: u64) -> Result<&Event> {
        let event = self.any_event(handle)?;
        if event.link.as_ref().is_some_and(Link::is_withdrawn) {
            return Err(broken!(INVALID_HANDLE, "event {handle:#x} was destroyed by its exporter"));
        }
        Ok(event)
    }

    /// Any call on an event needs some context to be current.
    fn any_event(&self, handle: u64) -> Result<&Event> {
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
        self.any_event(handle)?;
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
        self.publish(handle);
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
        let foreign = self.foreign_record(handle)?;
        self.tally.event_us += cost::EVENT_WAIT;
        let member = self.route(line)?;
        if let Some(record) = foreign {
            if let Some(member) = member {
                return Err(self.invalidate(member.capture, Code::STREAM_CAPTURE_ISOLATION));
            }
            self.wait_for_record(line, record);
            return Ok(());
        }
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
            _ if self.foreign_record(handle)?.is_some() => Clock::default(),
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
        if !self.ties.is_empty() {
            self.wake_callbacks();
        }
        let is_complete_elsewhere = self.foreign_record(handle)?.is_none_or(|it| it.is_complete());
        if is_complete_elsewhere && clock.query(&mut self.time) {
            Ok(())
        } else {
            Err(Code::NOT_READY)
        }
    }

    pub fn elapsed_ms(&mut self, start: u64, end: u64) -> Result<f32> {
        let time = |handle| self.event(handle)?.recorded_at.ok_or(Code::INVALID_HANDLE);
        let elapsed = time(end)?.saturating_duration_since(time(start)?);
        self.query_event(start)?;
        self.query_event(end)?;
        Ok(elapsed.as_secs_f32() * 1000.0)
    }
}
