//! The events recorded on one timeline, and the spare ones of each context.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use crate::driver::{Context, Event, Stream};
use crate::error::Result;
use crate::sync::Lock;

/// The most events on one timeline. A warm loop never polls, so they must be bounded another way.
const MOST: usize = 128;
/// The most on one timeline once the process has `CROWD` in use: a thousand streams must not
/// hold a hundred thousand events.
const MOST_IN_A_CROWD: usize = 8;
const CROWD: usize = 4096;

static IN_USE: AtomicUsize = AtomicUsize::new(0);
static SPARE: Lock<Vec<(u64, Vec<Arc<Event>>)>> = Lock::new(Vec::new());

/// An event that completes every fence up to `sequence`. Cloning it keeps the event from being
/// recorded again while it is queried or waited for outside the timeline's lock.
#[derive(Clone)]
pub struct Mark {
    pub sequence: u64,
    pub event: Arc<Event>,
}

/// Oldest first.
#[derive(Default)]
pub struct Marks(VecDeque<Mark>);

impl Marks {
    /// `context` must be current.
    pub fn record(
        &mut self,
        sequence: u64,
        stream: Stream,
        context: &'static Context,
    ) -> Result<()> {
        let event = spare_event(context)?;
        if let Err(error) = event.record(stream) {
            spare_of(&mut SPARE.lock(), context).push(event);
            return Err(error);
        }
        self.push(Mark { sequence, event }, context);
        Ok(())
    }

    /// Adds a mark that is newer than all others.
    pub fn push(&mut self, mark: Mark, context: &'static Context) {
        let most = if IN_USE.load(Ordering::Relaxed) > CROWD { MOST_IN_A_CROWD } else { MOST };
        if self.0.len() >= most {
            let keep = thinned(self.0.iter().map(|mark| mark.sequence).collect(), most / 2);
            self.retain(context, |mark| keep.binary_search(&mark.sequence).is_ok());
        }
        IN_USE.fetch_add(1, Ordering::Relaxed);
        self.0.push_back(mark);
    }

    pub fn drop_through(&mut self, sequence: u64, context: &'static Context) {
        if self.0.front().is_some_and(|oldest| oldest.sequence <= sequence) {
            self.retain(context, |mark| mark.sequence > sequence);
        }
    }

    /// Drops one mark, and gives the sequence of the newest that is left, or 0.
    pub fn remove(&mut self, sequence: u64, context: &'static Context) -> u64 {
        self.retain(context, |mark| mark.sequence != sequence);
        self.0.back().map_or(0, |mark| mark.sequence)
    }

    fn retain(&mut self, context: &'static Context, keep: impl Fn(&Mark) -> bool) {
        let (kept, dropped): (VecDeque<_>, VecDeque<_>) = self.0.drain(..).partition(keep);
        self.0 = kept;
        IN_USE.fetch_sub(dropped.len(), Ordering::Relaxed);
        // One that somebody still looks at is destroyed when they let go.
        let events = dropped.into_iter().map(|mark| mark.event);
        let unshared: Vec<_> = events.filter(|event| Arc::strong_count(event) == 1).collect();
        if !context.has_ended() {
            spare_of(&mut SPARE.lock(), context).extend(unshared);
        }
    }

    /// The first mark that covers `sequence`.
    pub fn covering(&self, sequence: u64) -> Option<&Mark> {
        self.0.get(self.count_below(sequence))
    }

    pub fn count_below(&self, sequence: u64) -> usize {
        self.0.partition_point(|mark| mark.sequence < sequence)
    }

    pub fn get(&self, index: usize) -> Option<&Mark> {
        self.0.get(index)
    }
}

/// `context` must be current.
pub fn spare_event(context: &'static Context) -> Result<Arc<Event>> {
    let spare = spare_of(&mut SPARE.lock(), context).pop();
    spare.map_or_else(|| Event::new(context).map(Arc::new), Ok)
}

/// Lends an event for a record and the waits for it. `context` must be current.
pub fn with_spare_event(
    context: &'static Context,
    work: impl FnOnce(&Event) -> Result<()>,
) -> Result<()> {
    let event = spare_event(context)?;
    let result = work(&event);
    spare_of(&mut SPARE.lock(), context).push(event);
    result
}

fn spare_of<'a>(
    all: &'a mut Vec<(u64, Vec<Arc<Event>>)>,
    context: &Context,
) -> &'a mut Vec<Arc<Event>> {
    let index = all.iter().position(|(id, _)| *id == context.id).unwrap_or_else(|| {
        all.push((context.id, Vec::new()));
        all.len() - 1
    });
    &mut all[index].1
}

pub fn forget_context(context: &Context) {
    SPARE.lock().retain(|(id, _)| *id != context.id);
}

/// At most `most` of the ascending `sequences`, the newest among them, with gaps that grow with
/// age. A dropped mark's fences fall to the next one, so each is seen complete later than it might
/// be by only a fraction of its age.
fn thinned(mut sequences: Vec<u64>, most: usize) -> Vec<u64> {
    let Some(&newest) = sequences.last() else { return sequences };
    let mut sixteenths = 1u64;
    while sequences.len() > most {
        let mut last = u64::MAX;
        sequences.reverse();
        sequences.retain(|&sequence| {
            let gap = (newest - sequence.max(last.min(newest))).saturating_mul(sixteenths) / 16;
            let keep = last - sequence > gap;
            last = if keep { sequence } else { last };
            keep
        });
        sequences.reverse();
        sixteenths = sixteenths.saturating_mul(2);
    }
    sequences
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn thinning_keeps_the_newest_and_a_mark_near_every_age() {
        for (most, slack) in [(MOST, 2), (MOST_IN_A_CROWD, u64::MAX)] {
            let mut marks: Vec<u64> = Vec::new();
            for sequence in 1..=100_000 {
                if marks.len() >= most {
                    marks = thinned(marks, most / 2);
                    assert!(marks.len() <= most / 2);
                    assert_eq!(marks.last(), Some(&(sequence - 1)));
                }
                marks.push(sequence);
            }
            for age in [10, 100, 1000, 10_000] {
                let covering = marks.iter().find(|&&mark| mark >= 100_000 - age).unwrap();
                assert!(100_000 - covering >= age / slack, "{age}: {marks:?}");
            }
        }
    }
}
