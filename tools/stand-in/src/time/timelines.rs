//! How far each sequence of work has come, and how much of that the host knows.

use std::collections::VecDeque;

/// A timeline: a stream, or a branch of an executable graph.
pub type Line = usize;

/// One piece of work.
#[derive(Clone, Copy)]
pub struct Stamp {
    pub line: Line,
    /// Rises across all timelines, so one can be reused once its work has been seen.
    pub sequence: u64,
    /// The tick at which it completes unaided.
    pub due: u64,
}

#[derive(Default)]
struct Progress {
    /// The id of the stream, for messages.
    owner: u64,
    /// Work up to here was completed ahead of its tick.
    finished: u64,
    /// The host knows that work up to here is complete: all later work is ordered after it.
    seen: u64,
    /// Host functions that have not returned. Nothing at or after the first is complete.
    blockers: VecDeque<u64>,
}

#[derive(Default)]
pub struct Timelines {
    now: u64,
    sequence: u64,
    lines: Vec<Progress>,
}

impl Timelines {
    /// Starts a timeline, which is the next new one or one whose work has all been seen.
    pub fn open(&mut self, line: Line, owner: u64) {
        if line == self.lines.len() {
            self.lines.push(Progress::default());
        }
        self.lines[line].owner = owner;
    }

    pub fn owner(&self, line: Line) -> u64 {
        self.lines[line].owner
    }

    pub fn advance(&mut self, ticks: u64) {
        // Never as far as work that is due "forever".
        self.now = self.now.saturating_add(ticks).min(u64::MAX - 1);
    }

    /// Stamps new work on a line whose last work was `previous`.
    pub fn stamp(&mut self, line: Line, previous: Option<Stamp>, latency: u64) -> Stamp {
        self.sequence += 1;
        let behind = previous.filter(|stamp| stamp.sequence > self.lines[line].finished);
        let due = self.now.saturating_add(latency).max(behind.map_or(0, |stamp| stamp.due));
        Stamp { line, sequence: self.sequence, due }
    }

    pub fn is_seen(&self, stamp: Stamp) -> bool {
        stamp.sequence <= self.lines[stamp.line].seen
    }

    /// As far as its own line goes: what it waits for on others is in its clock.
    pub fn is_complete(&self, stamp: Stamp) -> bool {
        let progress = &self.lines[stamp.line];
        (stamp.due <= self.now || stamp.sequence <= progress.finished)
            && progress.blockers.front().is_none_or(|&blocker| blocker > stamp.sequence)
    }

    pub fn finish(&mut self, stamp: Stamp) {
        let progress = &mut self.lines[stamp.line];
        progress.finished = progress.finished.max(stamp.sequence);
    }

    pub fn finish_all(&mut self) {
        for progress in &mut self.lines {
            progress.finished = self.sequence;
        }
    }

    pub fn see(&mut self, stamp: Stamp) {
        self.finish(stamp);
        let progress = &mut self.lines[stamp.line];
        progress.seen = progress.seen.max(stamp.sequence);
    }

    pub fn block(&mut self, stamp: Stamp) {
        self.lines[stamp.line].blockers.push_back(stamp.sequence);
    }

    /// The first host function of the line has returned.
    pub fn unblock(&mut self, line: Line) {
        self.lines[line].blockers.pop_front();
    }
}
