//! One device's statistics as PyTorch shows them: arithmetic only, with no lock and no device.
//!
//! `current` is always the sum of both allocators', so a peak is that of the sum, and not the sum
//! of two peaks.

use std::collections::BTreeMap;

use super::types::{PoolId, SIZE_CLASSES, Stat, Stats, Usage};
use crate::blocks::ALIGNMENT;
use crate::config::units::MIB;

/// PyTorch's statistics, in the order of `kMeasureFields` in the adapter's `host.h`.
#[derive(Clone, Copy)]
pub enum Measure {
    Allocations,
    Segments,
    Active,
    AllocatedBytes,
    ReservedBytes,
    ActiveBytes,
    RequestedBytes,
}

pub const ALL: usize = 0;
const SMALL: usize = 1;
const LARGE: usize = 2;

#[derive(Default)]
pub struct Counts {
    pub stats: Stats,
    native: Usage,
    /// The mapped bytes of each graph pool and `MemPool`. As in PyTorch, an entry outlasts its pool.
    pub pools: BTreeMap<PoolId, [Stat; SIZE_CLASSES]>,
    /// The pools that have any now.
    mapped_pools: Vec<PoolId>,
}

impl Stat {
    #[inline(always)]
    fn rise(&mut self, amount: i64) {
        self.current += amount;
        self.allocated += amount;
        self.peak = self.peak.max(self.current);
    }

    #[inline(always)]
    fn fall(&mut self, amount: i64) {
        self.current -= amount;
        self.freed += amount;
    }

    fn set(&mut self, value: i64) {
        let change = value - self.current;
        if change < 0 { self.fall(-change) } else { self.rise(change) }
    }
}

#[inline(always)]
fn class_and_used(requested: u64) -> (usize, u64) {
    (if requested <= MIB { SMALL } else { LARGE }, requested.next_multiple_of(ALIGNMENT))
}

impl Counts {
    #[inline(always)]
    fn rise(&mut self, measure: Measure, class: usize, amount: u64) {
        self.stats.measures[measure as usize][ALL].rise(amount as i64);
        self.stats.measures[measure as usize][class].rise(amount as i64);
    }

    #[inline(always)]
    fn fall(&mut self, measure: Measure, class: usize, amount: u64) {
        self.stats.measures[measure as usize][ALL].fall(amount as i64);
        self.stats.measures[measure as usize][class].fall(amount as i64);
    }

    pub fn current(&self, measure: Measure) -> i64 {
        self.stats.measures[measure as usize][ALL].current
    }

    #[inline(always)]
    pub fn allocated(&mut self, requested: u64) {
        let (class, used) = class_and_used(requested);
        self.rise(Measure::Allocations, class, 1);
        self.rise(Measure::AllocatedBytes, class, used);
        self.rise(Measure::Active, class, 1);
        self.rise(Measure::ActiveBytes, class, used);
        self.rise(Measure::RequestedBytes, class, requested);
    }

    #[inline(always)]
    pub fn free_requested(&mut self, requested: u64) {
        let (class, used) = class_and_used(requested);
        self.fall(Measure::Allocations, class, 1);
        self.fall(Measure::AllocatedBytes, class, used);
    }

    #[inline(always)]
    pub fn free_completed(&mut self, requested: u64) {
        let (class, used) = class_and_used(requested);
        self.fall(Measure::Active, class, 1);
        self.fall(Measure::ActiveBytes, class, used);
        self.fall(Measure::RequestedBytes, class, requested);
    }

    /// Sets the pool's part of a measure. Falls come first, so that the sum shows no false peak.
    pub fn set(&mut self, measure: Measure, small: u64, large: u64) {
        let changes = [(SMALL, small), (LARGE, large)].map(|(class, value)| {
            let sum = self.stats.measures[measure as usize][class].current;
            (class, value as i64 + self.native[measure as usize][class] - sum)
        });
        for (class, change) in changes.into_iter().filter(|&(_, change)| change < 0) {
            self.fall(measure, class, change.unsigned_abs());
        }
        for (class, change) in changes.into_iter().filter(|&(_, change)| change > 0) {
            self.rise(measure, class, change.unsigned_abs());
        }
    }

    /// Sets every pool's bytes from its mapped runs: their sizes, and whether they are for small blocks.
    pub fn set_pools(&mut self, runs: impl Iterator<Item = (PoolId, u64, bool)>) {
        let mut mapped: BTreeMap<_, _> =
            self.mapped_pools.drain(..).map(|id| (id, [0; SIZE_CLASSES])).collect();
        for (id, size, is_small) in runs {
            let bytes = mapped.entry(id).or_default();
            bytes[ALL] += size as i64;
            bytes[if is_small { SMALL } else { LARGE }] += size as i64;
        }
        for (id, bytes) in mapped {
            self.mapped_pools.extend((bytes[ALL] > 0).then_some(id));
            let stats = self.pools.entry(id).or_default();
            std::iter::zip(stats, bytes).for_each(|(stat, value)| stat.set(value));
        }
    }

    /// Sets the native allocator's part. The caller sets the pool's too before it has the peaks
    /// raised, so that pages which the pool has given back make no peak with native's new ones.
    pub fn set_native(&mut self, usage: Usage) {
        let changes = std::iter::zip(usage.as_flattened(), self.native.as_flattened());
        for (stat, (now, before)) in self.stats.measures.as_flattened_mut().iter_mut().zip(changes)
        {
            stat.current += now - before;
        }
        self.native = usage;
    }

    pub fn raise_peaks(&mut self) {
        for stat in self.stats.measures.as_flattened_mut() {
            stat.peak = stat.peak.max(stat.current);
        }
    }

    pub fn reset_peaks(&mut self) {
        self.each_stat(|stat| stat.peak = stat.current);
    }

    pub fn reset_accumulated(&mut self) {
        self.each_stat(|stat| (stat.allocated, stat.freed) = (0, 0));
        self.stats = Stats { measures: self.stats.measures, ..Stats::default() };
    }

    fn each_stat(&mut self, edit: impl Fn(&mut Stat)) {
        self.stats.measures.iter_mut().chain(self.pools.values_mut()).flatten().for_each(edit);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn native_holding(measure: Measure, bytes: i64) -> Usage {
        let mut usage = Usage::default();
        usage[measure as usize] = [bytes, 0, bytes];
        usage
    }

    fn stat(counts: &Counts, measure: Measure) -> Stat {
        counts.stats.measures[measure as usize][ALL]
    }

    #[test]
    fn a_peak_is_that_of_the_sum() {
        let (mut counts, measure) = (Counts::default(), Measure::AllocatedBytes);
        counts.set_native(native_holding(measure, 1000));
        counts.raise_peaks();
        counts.set_native(native_holding(measure, 600));
        counts.allocated(500);
        counts.free_requested(500);
        let expected = Stat { current: 600, peak: 1112, allocated: 512, freed: 512 };
        assert_eq!(stat(&counts, measure), expected);
    }

    #[test]
    fn memory_that_changes_hands_makes_no_peak() {
        let (mut counts, measure) = (Counts::default(), Measure::ReservedBytes);
        counts.set(measure, 0, 100);
        counts.set(measure, 100, 0);
        counts.set_native(native_holding(measure, 100));
        counts.set(measure, 0, 0);
        counts.raise_peaks();
        assert_eq!((stat(&counts, measure).current, stat(&counts, measure).peak), (100, 100));
    }
}
