//! When each page and slab was last in use, for `VMMPOOL_IDLE_TIMEOUT`.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::hash::Map;

/// Old memory is looked for this many times in a timeout, so it goes at most one step late.
const STEPS: u32 = 8;

/// Ranges that cover what was freed lately, in a fixed space: the janitor may be held up for long.
pub struct Lately(Vec<Range<u64>>);

impl Lately {
    const MOST: usize = 4096;

    pub fn new() -> Self {
        Self(Vec::with_capacity(Self::MOST))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    pub fn note(&mut self, range: Range<u64>) {
        if self.0.len() == Self::MOST {
            self.0.sort_unstable_by_key(|range| range.start);
            // The nearest are joined first, so that as few idle pages as may be look used.
            let mut gap = 1 << 20;
            while self.0.len() > Self::MOST / 2 {
                self.0.dedup_by(|next, kept| {
                    let near = next.start.saturating_sub(kept.end) <= gap;
                    kept.end = if near { kept.end.max(next.end) } else { kept.end };
                    near
                });
                gap *= 2;
            }
        }
        self.0.push(range);
    }
}

#[derive(Default)]
pub struct Ages {
    /// By start: when a block on it was last freed, or else when it was first seen.
    used: Map<u64, Instant>,
    looked: Option<Instant>,
}

impl Ages {
    /// Notes that blocks have just been freed. `units` are all the pages and slabs that there are.
    pub fn update(
        &mut self,
        units: impl Iterator<Item = Range<u64>>,
        Lately(mut freed): Lately,
        now: Instant,
    ) {
        freed.sort_unstable_by_key(|range| range.start);
        // Each then reaches as far as any before it, so one search finds an overlap.
        let mut reach = 0;
        for range in &mut freed {
            reach = reach.max(range.end);
            range.end = reach;
        }
        let used = units.map(|unit| {
            let before = &freed[..freed.partition_point(|range| range.start < unit.end)];
            let untouched = before.last().is_none_or(|range| range.end <= unit.start);
            (unit.start, *self.used.get(&unit.start).filter(|_| untouched).unwrap_or(&now))
        });
        self.used = used.collect();
    }

    /// Whether it is time to look for old memory again.
    pub fn is_due(&mut self, now: Instant, timeout: Duration) -> bool {
        self.looked.take_if(|looked| now - *looked >= timeout / STEPS);
        *self.looked.get_or_insert(now) == now
    }

    /// The starts of those that nothing was freed on for `timeout`. Some are under live blocks.
    pub fn older_than(&self, now: Instant, timeout: Duration) -> Map<u64, ()> {
        let old = self.used.iter().filter(|&(_, &used)| now - used >= timeout);
        old.map(|(&start, _)| (start, ())).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_frees_is_covered_in_a_fixed_space() {
        let ranges = || (0..50_000u64).map(|n| (n * 7919 % 50_000) << 23).map(|at| at..at + 512);
        let mut lately = Lately::new();
        ranges().for_each(|range| lately.note(range));
        assert_eq!(lately.0.capacity(), Lately::MOST);
        let covers = |kept: &Range<u64>, range: &Range<u64>| {
            kept.start <= range.start && range.end <= kept.end
        };
        assert!(ranges().all(|range| lately.0.iter().any(|kept| covers(kept, &range))));
    }

    #[test]
    fn a_free_renews_just_the_pages_that_it_touches() {
        let (mut ages, start, timeout) = (Ages::default(), Instant::now(), Duration::from_secs(9));
        let pages = || (0..6).map(|page| page * 100..page * 100 + 100);
        ages.update(pages(), Lately::new(), start);
        ages.update(pages(), Lately(vec![499..500, 100..201, 110..120]), start + timeout / 2);
        let mut old: Vec<_> = ages.older_than(start + timeout, timeout).into_keys().collect();
        old.sort_unstable();
        assert_eq!(old, [0, 300, 500]);
    }
}
