//! Streams: their handles, their timelines, and the legacy stream's implicit order.

use std::ffi::c_void;
use std::sync::LazyLock;

use super::capture::Membership;
use super::{Driver, lock};
use crate::entry::{process, thread};
use crate::error::Result;
use crate::time::{Clock, Line};

const LEGACY: u64 = 1;
const PER_THREAD: u64 = 2;
const FIRST_HANDLE: u64 = 0x5700_0000;

pub struct Stream {
    pub id: u64,
    pub context: usize,
    pub is_blocking: bool,
    pub priority: i32,
    /// In place of the `latency` setting.
    pub latency: Option<u64>,
    pub(super) clock: Clock,
    pub(super) capture: Option<Membership>,
    is_ahead_of_legacy: bool,
    /// How many of the legacy stream's operations it is ordered after.
    legacy_operations: u64,
}

#[derive(Default)]
pub struct Streams {
    pub lines: Vec<Stream>,
    /// Lines of destroyed streams, whose work the host may not have seen yet.
    closed: Vec<Line>,
    sweep_above: usize,
    free_lines: Vec<Line>,
    handles: Vec<Option<Line>>,
    /// The last handle freed is the next given out.
    free_handles: Vec<usize>,
}

impl Streams {
    pub fn created(&self) -> usize {
        self.handles.len() - self.free_handles.len()
    }

    fn slot(&self, handle: u64) -> Result<(usize, Line)> {
        let slot = (handle.wrapping_sub(FIRST_HANDLE) / 16) as usize;
        match self.handles.get(slot) {
            Some(&Some(line)) if handle.is_multiple_of(16) => Ok((slot, line)),
            _ => Err(broken!(
                INVALID_HANDLE,
                "stream {handle:#x} was destroyed, by a reset perhaps, or never created"
            )),
        }
    }
}

impl Driver {
    pub(super) fn open_stream(&mut self, context: usize, is_blocking: bool, priority: i32) -> Line {
        let stream = Stream {
            id: self.new_id(),
            context,
            is_blocking,
            priority,
            latency: None,
            clock: Clock::default(),
            capture: None,
            is_ahead_of_legacy: false,
            legacy_operations: 0,
        };
        let lines = &mut self.streams.lines;
        let line = self.streams.free_lines.pop().unwrap_or(lines.len());
        self.time.open(line, stream.id);
        match lines.get_mut(line) {
            Some(old) => *old = stream,
            None => lines.push(stream),
        }
        line
    }

    /// The stream's work goes on; its line is reused once the host has seen all of it.
    pub(super) fn close_stream(&mut self, line: Line) {
        self.leave_capture(line);
        let Streams { lines, closed, sweep_above, free_lines, .. } = &mut self.streams;
        closed.push(line);
        if closed.len() > *sweep_above {
            for line in closed.extract_if(.., |&mut line| lines[line].clock.is_seen(&self.time)) {
                free_lines.push(line);
            }
            for &line in free_lines.iter() {
                lines[line].is_ahead_of_legacy = false;
                lines[line].clock = Clock::default();
            }
            for context in &mut self.contexts {
                context.ahead_of_legacy.retain(|&line| lines[line].is_ahead_of_legacy);
            }
            *sweep_above = 2 * closed.len() + 64;
        }
    }

    pub fn create_stream(&mut self, context: usize, is_blocking: bool, priority: i32) -> u64 {
        let line = self.open_stream(context, is_blocking, priority);
        let Streams { handles, free_handles, .. } = &mut self.streams;
        let slot = free_handles.pop().unwrap_or_else(|| {
            handles.push(None);
            handles.len() - 1
        });
        handles[slot] = Some(line);
        FIRST_HANDLE + 16 * slot as u64
    }

    pub fn destroy_stream(&mut self, handle: u64) -> Result {
        let (slot, _) = self.streams.slot(handle)?;
        self.destroy_slot(slot);
        Ok(())
    }

    fn destroy_slot(&mut self, slot: usize) {
        if let Some(line) = self.streams.handles[slot].take() {
            self.streams.free_handles.push(slot);
            self.close_stream(line);
        }
    }

    pub(super) fn destroy_streams_of(&mut self, context: usize) {
        for slot in 0..self.streams.handles.len() {
            if self.streams.handles[slot]
                .is_some_and(|line| self.streams.lines[line].context == context)
            {
                self.destroy_slot(slot);
            }
        }
        let per_thread = std::mem::take(&mut self.contexts[context].per_thread);
        for line in per_thread.into_values().chain([self.contexts[context].legacy]) {
            self.close_stream(line);
        }
    }

    /// The line behind a handle. Default streams are the current context's.
    pub fn line(&mut self, handle: u64) -> Result<Line> {
        match handle {
            0 if thread::null_is_per_thread() => self.per_thread_line(),
            PER_THREAD => self.per_thread_line(),
            0 | LEGACY => Ok(self.contexts[self.current()?].legacy),
            _ => Ok(self.streams.slot(handle)?.1),
        }
    }

    fn per_thread_line(&mut self) -> Result<Line> {
        let context = self.current()?;
        if let Some(&line) = self.contexts[context].per_thread.get(&thread::id()) {
            return Ok(line);
        }
        let line = self.open_stream(context, true, 0);
        self.contexts[context].per_thread.insert(thread::id(), line);
        close_at_thread_exit(1);
        Ok(line)
    }

    pub(super) fn is_legacy(&self, line: Line) -> bool {
        self.contexts[self.streams.lines[line].context].legacy == line
    }

    /// Everything that a query or a synchronize of the stream covers.
    pub fn stream_clock(&self, line: Line) -> Clock {
        let lines = &self.streams.lines;
        let mut clock = lines[line].clock.clone();
        if self.is_legacy(line) {
            let ahead = &self.contexts[lines[line].context].ahead_of_legacy;
            clock.join(ahead.iter().flat_map(|&other| lines[other].clock.stamps()), &self.time);
        }
        clock
    }

    /// Gives the stream's next operation its implicit order: the legacy stream's comes after the
    /// work of all blocking streams, and theirs after the legacy stream's.
    pub(super) fn begin_operation(&mut self, line: Line) {
        let Stream { context, is_blocking, .. } = self.streams.lines[line];
        if !is_blocking {
            return;
        }
        if self.is_legacy(line) {
            if !self.contexts[context].ahead_of_legacy.is_empty() {
                self.streams.lines[line].clock = self.stream_clock(line);
            }
            let context = &mut self.contexts[context];
            context.legacy_operations += 1;
            for other in context.ahead_of_legacy.drain(..) {
                self.streams.lines[other].is_ahead_of_legacy = false;
            }
            return;
        }
        let context = &mut self.contexts[context];
        let [stream, legacy] =
            self.streams.lines.get_disjoint_mut([line, context.legacy]).expect("two streams");
        if stream.legacy_operations != context.legacy_operations {
            stream.legacy_operations = context.legacy_operations;
            stream.clock.join(legacy.clock.stamps(), &self.time);
        }
        if !std::mem::replace(&mut stream.is_ahead_of_legacy, true) {
            context.ahead_of_legacy.push(line);
        }
    }

    pub(super) fn order_after(&mut self, line: Line, clock: &Clock) {
        self.streams.lines[line].clock.join(clock.stamps(), &self.time);
    }
}

/// Closes the calling thread's own streams when it ends. That is put off to the third round of
/// thread destructors, so that the program's own destructors still find the same streams.
fn close_at_thread_exit(round: usize) {
    extern "C" fn on_exit(round: *mut c_void) {
        if round.addr() < 3 {
            close_at_thread_exit(round.addr() + 1);
        } else if !process::is_forked() {
            let mut driver = lock();
            for context in 0..driver.contexts.len() {
                if let Some(line) = driver.contexts[context].per_thread.remove(&thread::id()) {
                    driver.close_stream(line);
                }
            }
        }
    }
    static KEY: LazyLock<libc::pthread_key_t> = LazyLock::new(|| {
        let mut key = 0;
        // SAFETY: `key` is writable, and the destructor's library is never unloaded.
        if unsafe { libc::pthread_key_create(&mut key, Some(on_exit)) } != 0 {
            stop!("the process has no thread-specific key left");
        }
        key
    });
    // SAFETY: the key is valid, and the value is only ever read as a number.
    unsafe { libc::pthread_setspecific(*KEY, std::ptr::without_provenance(round)) };
}
