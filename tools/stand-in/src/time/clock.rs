//! A vector clock: the latest work on each timeline that some point is ordered after.

use std::cmp::Reverse;
use std::sync::Arc;

use super::{Line, Stamp, Timelines};

/// Work that the host has seen is left out, which keeps clocks short. A copy, which is what an
/// event holds, takes constant time.
#[derive(Clone, Default)]
pub struct Clock {
    own: Option<Stamp>,
    /// Sorted by line.
    others: Option<Arc<[Stamp]>>,
}

impl Clock {
    pub fn stamps(&self) -> impl Iterator<Item = Stamp> {
        self.own.into_iter().chain(self.others().iter().copied())
    }

    fn others(&self) -> &[Stamp] {
        self.others.as_deref().unwrap_or_default()
    }

    /// Adds work on the clock's own line.
    pub fn tick(&mut self, line: Line, latency: u64, time: &mut Timelines) -> Stamp {
        *self.own.insert(time.stamp(line, self.own, latency))
    }

    pub fn is_after(&self, stamp: Stamp, time: &Timelines) -> bool {
        let covers = |known: Stamp| known.line == stamp.line && known.sequence >= stamp.sequence;
        self.own.is_some_and(covers) || time.is_seen(stamp) || {
            let others = self.others();
            let found = others.binary_search_by_key(&stamp.line, |known| known.line);
            found.is_ok_and(|index| covers(others[index]))
        }
    }

    pub fn join(&mut self, stamps: impl Iterator<Item = Stamp>, time: &Timelines) {
        let news: Vec<_> = stamps.filter(|&stamp| !self.is_after(stamp, time)).collect();
        if !news.is_empty() {
            self.rebuild(news, time);
        }
    }

    /// Drops seen work if a glance suggests that there is some.
    pub fn tidy(&mut self, time: &Timelines) {
        if self.others().first().is_some_and(|&stamp| time.is_seen(stamp)) {
            self.rebuild(Vec::new(), time);
        }
    }

    fn rebuild(&mut self, mut stamps: Vec<Stamp>, time: &Timelines) {
        stamps.extend(self.others().iter().filter(|&&stamp| !time.is_seen(stamp)));
        stamps.sort_by_key(|stamp| (stamp.line, Reverse(stamp.sequence)));
        stamps.dedup_by_key(|stamp| stamp.line);
        self.others = (!stamps.is_empty()).then(|| stamps.into());
    }

    pub fn is_complete(&self, time: &Timelines) -> bool {
        self.stamps().all(|stamp| time.is_complete(stamp))
    }

    pub fn is_seen(&self, time: &Timelines) -> bool {
        self.stamps().all(|stamp| time.is_seen(stamp))
    }

    pub fn finish(&self, time: &mut Timelines) {
        self.stamps().for_each(|stamp| time.finish(stamp));
    }

    /// If the work is complete, the host learns so.
    pub fn query(&self, time: &mut Timelines) -> bool {
        let is_complete = self.is_complete(time);
        if is_complete {
            self.stamps().for_each(|stamp| time.see(stamp));
        }
        is_complete
    }
}
