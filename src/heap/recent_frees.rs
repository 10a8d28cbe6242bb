//! The addresses that a heap has freed since the trim thread last asked, for `VMMPOOL_IDLE_TIMEOUT`.
//!
//! Invariant: it covers every such free, in a fixed space, since that thread may be held up for long.

use std::ops::Range;

#[derive(Default)]
pub struct RecentFrees(pub Vec<Range<u64>>);

impl RecentFrees {
    const MOST: usize = 4096;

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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn any_number_of_frees_is_covered_in_a_fixed_space() {
        let ranges = || (0..50_000u64).map(|n| (n * 7919 % 50_000) << 23).map(|at| at..at + 512);
        let mut recent = RecentFrees::default();
        ranges().for_each(|range| recent.note(range));
        assert_eq!(recent.0.capacity(), RecentFrees::MOST);
        let covers = |kept: &Range<u64>, range: &Range<u64>| {
            kept.start <= range.start && range.end <= kept.end
        };
        assert!(ranges().all(|range| recent.0.iter().any(|kept| covers(kept, &range))));
    }
}
