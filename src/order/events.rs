//! The events recorded on one timeline, and the spare ones of each context.
//!
//! It creates and records events. Invariant: an event is recorded again only once nobody else holds it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use once_cell::sync::OnceCell;

use crate::driver::{Context, Event, Stream};
use crate::error::Result;
use crate::hash::Map;
use crate::sync::{Guard, Lock};

/// The most events on one timeline. A warm loop never polls, so they must be bounded another way.
const MOST: usize = 128;
/// The most on one timeline once the process has `CROWD` in use: a thousand streams must not
/// hold a hundred thousand events.
const MOST_IN_A_CROWD: usize = 8;
const CROWD: usize = 4096;
/// Finished events that a timeline keeps, so that a record and a query in turn need no spare one.
const KEPT: usize = 2;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
/// By device, and in that by the context's id.
type Spare = Lock<Map<u64, Vec<Arc<Event>>>>;
static SPARE: OnceCell<Vec<Spare>> = OnceCell::new();

/// An event that completes every fence up to `sequence`. Cloning it keeps the event from being
/// recorded again while it is queried or waited for outside the timeline's lock.
#[derive(Clone)]
pub struct RecordedEvent {
    pub sequence: u64,
    pub event: Arc<Event>,
}

#[derive(Default)]
pub struct EventLog {
    /// Oldest first.
    recorded: VecDeque<RecordedEvent>,
    /// Thinned out or finished, and kept for the next records. So a warm loop needs nothing of the device's.
    thinned_out: Vec<Arc<Event>>,
    /// Its part of `IN_USE`.
    counted: usize,
}

impl EventLog {
    /// `context` must be current.
    #[inline(always)]
    pub fn record(
        &mut self,
        sequence: u64,
        stream: Stream,
        context: &'static Context,
    ) -> Result<()> {
        self.make_room(context);
        let event = self.thinned_out.pop().map_or_else(|| spare_event(context), Ok)?;
        let result = event.record(stream);
        match result {
            Ok(()) => self.recorded.push_back(RecordedEvent { sequence, event }),
            Err(_) => give_back([event], context),
        }
        self.count();
        result
    }

    /// Adds an event that was recorded elsewhere, and is newer than all others.
    pub fn push(&mut self, recorded: RecordedEvent, context: &'static Context) {
        self.make_room(context);
        self.recorded.push_back(recorded);
        self.give_back_thinned(0, context);
    }

    #[inline(always)]
    fn make_room(&mut self, context: &'static Context) {
        let most = if IN_USE.load(Ordering::Relaxed) > CROWD { MOST_IN_A_CROWD } else { MOST };
        if self.recorded.len() >= most {
            self.thin_out(most, context);
        }
    }

    #[inline(never)]
    fn thin_out(&mut self, most: usize, context: &'static Context) {
        let dropped = thin(self.recorded.make_contiguous(), |each| each.sequence, most / 2);
        (0..dropped).for_each(|_| self.drop_oldest());
        self.give_back_thinned(most - self.recorded.len(), context);
    }

    #[inline]
    pub fn drop_through(&mut self, sequence: u64, context: &'static Context) {
        let finished = self.count_below(sequence + 1);
        if finished > 0 {
            (0..finished).for_each(|_| self.drop_oldest());
            self.give_back_thinned(KEPT, context);
        }
    }

    /// Drops one event, and gives the sequence of the newest that is left, or 0.
    pub fn remove(&mut self, sequence: u64, context: &'static Context) -> u64 {
        if let Ok(index) = self.recorded.binary_search_by_key(&sequence, |each| each.sequence) {
            self.recorded.make_contiguous()[..=index].rotate_right(1);
            self.drop_oldest();
        }
        self.give_back_thinned(0, context);
        self.recorded.back().map_or(0, |newest| newest.sequence)
    }

    #[inline(always)]
    fn drop_oldest(&mut self) {
        // One that somebody else still holds is destroyed when they let go.
        if let Some(RecordedEvent { event, .. }) = self.recorded.pop_front()
            && Arc::strong_count(&event) == 1
        {
            self.thinned_out.push(event);
        }
    }

    #[inline]
    pub fn give_back_thinned(&mut self, keep: usize, context: &'static Context) {
        if self.thinned_out.len() > keep {
            give_back(self.thinned_out.drain(keep..), context);
        }
        self.count();
    }

    /// In a warm loop the number stays the same, and then nothing that threads share is written.
    fn count(&mut self) {
        let now = self.recorded.len() + self.thinned_out.len();
        if now != self.counted {
            IN_USE.fetch_add(now.wrapping_sub(self.counted), Ordering::Relaxed);
            self.counted = now;
        }
    }

    /// The first event that covers `sequence`.
    pub fn covering(&self, sequence: u64) -> Option<&RecordedEvent> {
        self.get(self.count_below(sequence))
    }

    /// A poll mostly asks about the two ends.
    #[inline(always)]
    pub fn count_below(&self, sequence: u64) -> usize {
        match (self.recorded.front(), self.recorded.back()) {
            (Some(oldest), _) if sequence <= oldest.sequence => 0,
            (_, Some(newest)) if sequence >= newest.sequence => {
                self.recorded.len() - usize::from(sequence == newest.sequence)
            }
            _ => self.recorded.partition_point(|each| each.sequence < sequence),
        }
    }

    pub fn get(&self, index: usize) -> Option<&RecordedEvent> {
        self.recorded.get(index)
    }
}

fn give_back(events: impl IntoIterator<Item = Arc<Event>>, context: &Context) {
    if !context.has_ended() {
        spare_on_device_of(context).entry(context.id).or_default().extend(events);
    }
}

/// `context` must be current.
pub fn spare_event(context: &'static Context) -> Result<Arc<Event>> {
    let spare = spare_on_device_of(context).entry(context.id).or_default().pop();
    spare.map_or_else(|| Event::new(context).map(Arc::new), Ok)
}

/// Lends an event for a record and the waits for it. `context` must be current.
pub fn with_spare_event(
    context: &'static Context,
    work: impl FnOnce(&Event) -> Result<()>,
) -> Result<()> {
    let event = spare_event(context)?;
    let result = work(&event);
    give_back([event], context);
    result
}

fn spare_on_device_of(context: &Context) -> Guard<'static, Map<u64, Vec<Arc<Event>>>> {
    let all = SPARE.get_or_init(|| (0..Context::devices()).map(|_| Spare::default()).collect());
    all[context.device as usize].lock()
}

pub fn forget_context(context: &Context) {
    spare_on_device_of(context).remove(&context.id);
}

/// Keeps at most `most` of the ascending `events`, the newest among them, with gaps that grow with
/// age. The others move to the front, and their number is given. A dropped event's fences fall to the
/// next one, so each is seen complete later than it might be by only a fraction of its age.
fn thin<T>(events: &mut [T], sequence_of: impl Fn(&T) -> u64, most: usize) -> usize {
    let newest = events.last().map_or(0, &sequence_of);
    let (mut dropped, mut sixteenths) = (0, 1u64);
    while events.len() - dropped > most {
        let (mut first_kept, mut keep_below) = (events.len(), u64::MAX);
        for index in (dropped..events.len()).rev() {
            let sequence = sequence_of(&events[index]);
            if sequence < keep_below {
                let gap = (newest - sequence).saturating_mul(sixteenths) / 16;
                (first_kept, keep_below) = (first_kept - 1, sequence.saturating_sub(gap));
                events.swap(index, first_kept);
            }
        }
        (dropped, sixteenths) = (first_kept, sixteenths.saturating_mul(2));
    }
    dropped
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_newest_and_an_event_near_every_age() {
        for (most, slack) in [(MOST, 2), (MOST_IN_A_CROWD, u64::MAX)] {
            let mut events: Vec<u64> = Vec::new();
            for sequence in 1..=100_000 {
                if events.len() >= most {
                    let dropped = thin(&mut events, |&sequence| sequence, most / 2);
                    events.drain(..dropped);
                    assert!(events.len() <= most / 2);
                    assert_eq!(events.last(), Some(&(sequence - 1)));
                }
                events.push(sequence);
            }
            for age in [10, 100, 1000, 10_000] {
                let covering = events.iter().find(|&&recorded| recorded >= 100_000 - age).unwrap();
                assert!(100_000 - covering >= age / slack, "{age}: {events:?}");
            }
        }
    }
}
