//! The race detector: who last wrote, and who has since read, each byte of a physical object.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::time::{Clock, Stamp, Timelines};

/// One read or write.
#[derive(Clone, Copy)]
pub struct Touch {
    pub stamp: Stamp,
    /// The call that submitted it.
    pub function: &'static str,
    pub is_write: bool,
}

impl Touch {
    pub fn describe(&self, time: &Timelines) -> String {
        let verb = if self.is_write { "write" } else { "read" };
        format!("a {verb} on stream {} ({})", time.owner(self.stamp.line), self.function)
    }
}

/// Bytes with one history.
#[derive(Clone)]
struct Span {
    end: u64,
    write: Option<Touch>,
    reads: Vec<Touch>,
}

impl Span {
    fn new(end: u64, touch: Touch) -> Self {
        match touch.is_write {
            true => Self { end, write: Some(touch), reads: Vec::new() },
            false => Self { end, write: None, reads: vec![touch] },
        }
    }

    fn conflict(&self, touch: Touch, clock: &Clock, time: &Timelines) -> Option<Touch> {
        let reads = if touch.is_write { &self.reads[..] } else { &[] };
        self.write.iter().chain(reads).find(|earlier| !clock.is_after(earlier.stamp, time)).copied()
    }

    fn add(&mut self, touch: Touch, clock: &Clock, time: &Timelines) {
        if touch.is_write {
            self.write = Some(touch);
            self.reads.clear();
        } else {
            // Whatever is ordered after this read is ordered after those before it.
            self.reads.retain(|earlier| !clock.is_after(earlier.stamp, time));
            self.reads.push(touch);
        }
    }
}

#[derive(Default)]
pub struct Shadow {
    /// Disjoint, by their first offset.
    spans: BTreeMap<u64, Span>,
    /// With more spans than this, those that the host has seen are dropped.
    sweep_above: usize,
}

/// An earlier access that the new one is not ordered after, and the first offset they share.
pub struct Race {
    pub earlier: Touch,
    pub offset: u64,
}

impl Shadow {
    pub fn record(
        &mut self,
        range: Range<u64>,
        touch: Touch,
        clock: &Clock,
        time: &Timelines,
    ) -> Result<(), Race> {
        let check = |offset: u64, span: &Span| {
            span.conflict(touch, clock, time)
                .map_or(Ok(()), |earlier| Err(Race { earlier, offset }))
        };
        // By far the usual case: a page inside a large block, or a block used again.
        if let Some(span) = self.spans.get_mut(&range.start).filter(|span| span.end == range.end) {
            check(range.start, span)?;
            span.add(touch, clock, time);
            return Ok(());
        }

        self.split(range.start);
        self.split(range.end);
        let mut offset = range.start;
        while offset < range.end {
            let Some((&start, span)) = self.spans.range_mut(offset..range.end).next() else {
                break;
            };
            check(start, span)?;
            let end = span.end;
            if touch.is_write {
                self.spans.remove(&start);
            } else {
                span.add(touch, clock, time);
                self.fill(offset..start, touch);
            }
            offset = end;
        }
        self.fill(if touch.is_write { range } else { offset..range.end }, touch);
        self.sweep(time);
        Ok(())
    }

    fn fill(&mut self, gap: Range<u64>, touch: Touch) {
        if !gap.is_empty() {
            self.spans.insert(gap.start, Span::new(gap.end, touch));
        }
    }

    fn split(&mut self, offset: u64) {
        if let Some((_, span)) = self.spans.range_mut(..offset).next_back()
            && span.end > offset
        {
            let tail = span.clone();
            span.end = offset;
            self.spans.insert(offset, tail);
        }
    }

    fn sweep(&mut self, time: &Timelines) {
        if self.spans.len() > self.sweep_above {
            self.spans.retain(|_, span| {
                span.write.iter().chain(&span.reads).any(|touch| !time.is_seen(touch.stamp))
            });
            self.sweep_above = 2 * self.spans.len() + 16;
        }
    }
}
