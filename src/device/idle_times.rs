//! When each page and slab was last in use, for `VMMPOOL_IDLE_TIMEOUT`. It is bookkeeping only.

use std::ops::Range;
use std::time::{Duration, Instant};

use crate::hash::Map;

/// Old memory is looked for this many times in a timeout, so it goes at most one step late.
const STEPS: u32 = 8;

#[derive(Default)]
pub struct IdleTimes {
    /// By start: when a block on it was last freed, or else when it was first seen.
    used: Map<u64, Instant>,
    last_search: Option<Instant>,
}

impl IdleTimes {
    /// Notes that blocks have just been freed. `units` are all of the device's pages and slabs.
    pub fn update(
        &mut self,
        units: impl Iterator<Item = Range<u64>>,
        mut freed: Vec<Range<u64>>,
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
        self.last_search.take_if(|last_search| now - *last_search >= timeout / STEPS);
        *self.last_search.get_or_insert(now) == now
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
    fn a_free_renews_just_the_pages_that_it_touches() {
        let (mut times, start, timeout) =
            (IdleTimes::default(), Instant::now(), Duration::from_secs(9));
        let pages = || (0..6).map(|page| page * 100..page * 100 + 100);
        times.update(pages(), Vec::new(), start);
        times.update(pages(), vec![499..500, 100..201, 110..120], start + timeout / 2);
        let mut old: Vec<_> = times.older_than(start + timeout, timeout).into_keys().collect();
        old.sort_unstable();
        assert_eq!(old, [0, 300, 500]);
    }
}
