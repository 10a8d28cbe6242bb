//! Events that cross processes.
//!
//! Each process has its own time, so they share two numbers for an event: how often it was recorded,
//! and the last record that is complete. Work completes when a host waits for it, in any process.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use super::{Driver, Work};
use crate::error::Result;
use crate::memory::{Backing, Content, IpcHandle, Record, Slot, Ticket};
use crate::time::{Clock, Line};

/// One process's end of an interprocess event.
pub struct Link {
    shared: Arc<Backing>,
    /// Set in the process that created the event.
    slot: Option<Slot>,
    /// The number of the last record made through this end.
    own_record: u64,
}

/// One record of an interprocess event.
pub struct SharedRecord {
    shared: Arc<Backing>,
    number: u64,
}

/// Work of this process that completes together with a record: the work before it, or a wait for it.
pub struct Tie {
    record: SharedRecord,
    clock: Clock,
    waiting_line: Option<Line>,
}

impl SharedRecord {
    pub fn is_complete(&self) -> bool {
        self.shared.notices().completed.load(SeqCst) >= self.number
    }

    pub fn complete(&self) {
        self.shared.notices().completed.fetch_max(self.number, SeqCst);
    }
}

impl Link {
    pub fn create(device: usize) -> Result<Self> {
        let slot = Slot::new(Content::Event, Record { size: 0, device, is_rdma_capable: false })?;
        let shared = Arc::new(Backing::new(0, Some(slot.place()))?);
        Ok(Self { shared, slot: Some(slot), own_record: 0 })
    }

    pub fn open(handle: IpcHandle) -> Result<Self> {
        let ticket = Ticket::from_ipc_handle(handle, Content::Event)?;
        let shared = Arc::new(Backing::new(0, Some(ticket.place()))?);
        Ok(Self { shared, slot: None, own_record: 0 })
    }

    /// Only the creator's end has one.
    pub fn ipc_handle(&self) -> Option<IpcHandle> {
        self.slot.as_ref().map(Slot::ipc_handle)
    }

    pub fn is_withdrawn(&self) -> bool {
        self.shared.notices().is_withdrawn.load(SeqCst) != 0
    }

    /// The event's last record, if it was made through another end.
    pub fn foreign_record(&self) -> Option<SharedRecord> {
        let number = self.shared.notices().recorded.load(SeqCst);
        (number != self.own_record).then(|| SharedRecord { shared: self.shared.clone(), number })
    }

    pub fn record(&mut self, clock: Clock) -> Tie {
        self.own_record = self.shared.notices().recorded.fetch_add(1, SeqCst) + 1;
        let record = SharedRecord { shared: self.shared.clone(), number: self.own_record };
        Tie { record, clock, waiting_line: None }
    }
}

impl Drop for Link {
    fn drop(&mut self) {
        if self.slot.is_some() {
            self.shared.notices().is_withdrawn.store(1, SeqCst);
        }
    }
}

impl Driver {
    /// Makes a stream's later work wait for another process's record.
    pub(super) fn wait_for_record(&mut self, line: Line, record: SharedRecord) {
        if !record.is_complete() {
            self.begin_operation(line);
            self.execute(line, Work::Spin);
            let clock = self.streams.lines[line].clock.clone();
            self.ties.push(Tie { record, clock, waiting_line: Some(line) });
        }
    }

    /// Tells other processes which records are complete here, and learns the same from them.
    pub fn exchange_progress(&mut self) {
        let Self { ties, time, streams, .. } = self;
        ties.retain(|tie| {
            if tie.clock.is_complete(time) {
                tie.record.complete();
            } else if tie.record.is_complete() {
                // Work behind a wait has no tick of its own, so it completes with the wait.
                tie.waiting_line.map_or(&tie.clock, |line| &streams.lines[line].clock).finish(time);
            } else {
                return true;
            }
            false
        });
    }
}
