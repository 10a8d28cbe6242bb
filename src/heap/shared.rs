//! What a device's heaps share with it and with each other, so that a warm call needs no second lock.
//!
//! The device owns it and sets the thresholds. Heaps add to the totals and raise the requests.
//!
//! Invariant: while the totals are kept, they are the sum of what each heap had when it was last
//! unlocked.

use std::sync::atomic::{AtomicBool, AtomicIsize, AtomicU64, Ordering::Relaxed};

use super::counts::Peaks;
use crate::blocks::Label;
use crate::config::Settings;
use crate::config::units::MIB;
use crate::pages::PageCounts;
use crate::sync::Lock;

/// Block ids that a heap takes at once.
pub const ID_BATCH: u64 = 1 << 20;
/// Less than this over the collection threshold is not worth waiting for the device.
const WORTH_COLLECTING: u64 = 32 * MIB;
/// The most chances to collect that are passed over in a row.
const LONGEST_PAUSE: u64 = 1 << 16;

pub struct DeviceShared {
    pub settings: &'static Settings,
    /// The limit that calls have set. No larger block is served, even from the cache.
    pub largest_block: AtomicU64,
    /// A free that leaves the device more free bytes than this gives some back.
    pub idle_allowed: AtomicU64,
    /// Asks the next allocation outside a capture to make a device fence.
    pub wants_fence: AtomicBool,
    /// PyTorch's pools that a graph has been captured in, and that are not released.
    pub pools_with_graphs: AtomicIsize,
    /// The sum of the heaps' `Counts::asleep`.
    pub asleep: AtomicU64,
    pub collection: Collection,
    pub pages: PageCounts,
    pub totals: Totals,
    pub finished_tensors: FinishedTensors,
    /// The device is in the top bits, so that ids are unique in the process.
    next_ids: AtomicU64,
}

impl DeviceShared {
    pub fn new(device: i32, settings: &'static Settings) -> &'static Self {
        Box::leak(Box::new(Self {
            settings,
            largest_block: u64::MAX.into(),
            idle_allowed: u64::MAX.into(),
            wants_fence: false.into(),
            pools_with_graphs: 0.into(),
            asleep: 0.into(),
            collection: Collection::above(u64::MAX),
            pages: PageCounts::default(),
            totals: Totals::default(),
            finished_tensors: FinishedTensors::default(),
            next_ids: ((device as u64) << 54).into(),
        }))
    }

    /// The first of a batch of block ids, which ends before the next multiple of `ID_BATCH`.
    #[cold]
    pub(super) fn take_ids(&self) -> u64 {
        self.next_ids.fetch_add(ID_BATCH, Relaxed) + 1
    }
}

/// PyTorch's `garbage_collection_threshold`: when allocations give idle memory back.
pub struct Collection {
    /// In bytes of the pool's.
    pub threshold: AtomicU64,
    /// Asks the next allocation outside a capture to trim to the threshold.
    pub is_wanted: AtomicBool,
    /// Chances to collect since the pool last held more than ever, and how much that was.
    chances: AtomicU64,
    most_held: AtomicU64,
}

impl Collection {
    fn above(threshold: u64) -> Self {
        let (chances, most_held) = (0.into(), 0.into());
        Self { threshold: threshold.into(), is_wanted: false.into(), chances, most_held }
    }

    /// Whether to collect now. A loop that needs the memory again in each step would pay for it in
    /// each, so ever more chances are passed over.
    pub(super) fn is_due(&self, held: u64, idle: u64) -> bool {
        let Some(excess) = held.checked_sub(self.threshold.load(Relaxed)) else { return false };
        if held > self.most_held.load(Relaxed) {
            self.most_held.store(held, Relaxed);
            self.chances.store(0, Relaxed);
        }
        if excess < WORTH_COLLECTING || idle < excess / 2 {
            return false;
        }
        let chances = self.chances.fetch_add(1, Relaxed) + 1;
        chances.is_power_of_two() || chances.is_multiple_of(LONGEST_PAUSE)
    }
}

/// The bytes of live and free blocks, in one heap or in all.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Bytes {
    pub requested: u64,
    pub used: u64,
    pub free: u64,
}

/// The sum over a device's heaps, and its peaks. It is kept only while a named heap has memory, so
/// that a program with one heap pays nothing for it.
#[derive(Default)]
pub struct Totals {
    requested: AtomicU64,
    used: AtomicU64,
    free: AtomicU64,
    peak_requested: AtomicU64,
    peak_used: AtomicU64,
    peak_used_since_trim: AtomicU64,
}

impl Totals {
    /// Replaces one heap's part.
    pub(super) fn change(&self, from: Bytes, to: Bytes) {
        let add = |total: &AtomicU64, from: u64, to: u64, peaks: &[&AtomicU64]| {
            let change = to.wrapping_sub(from);
            if change != 0 {
                let sum = total.fetch_add(change, Relaxed).wrapping_add(change);
                for peak in peaks.iter().filter(|peak| to > from && peak.load(Relaxed) < sum) {
                    peak.fetch_max(sum, Relaxed);
                }
            }
        };
        add(&self.requested, from.requested, to.requested, &[&self.peak_requested]);
        add(&self.used, from.used, to.used, &[&self.peak_used, &self.peak_used_since_trim]);
        add(&self.free, from.free, to.free, &[]);
    }

    /// What the sum would be after that change.
    pub(super) fn after(&self, from: Bytes, to: Bytes) -> Bytes {
        Bytes {
            requested: self.requested.load(Relaxed) - from.requested + to.requested,
            used: self.used.load(Relaxed) - from.used + to.used,
            free: self.free.load(Relaxed) - from.free + to.free,
        }
    }

    pub fn peaks(&self) -> Peaks {
        Peaks {
            requested: self.peak_requested.load(Relaxed),
            used: self.peak_used.load(Relaxed),
            used_since_trim: self.peak_used_since_trim.load(Relaxed),
        }
    }

    pub fn reset_peaks(&self) {
        for (peak, now) in [(&self.peak_requested, &self.requested), (&self.peak_used, &self.used)]
        {
            peak.store(0, Relaxed);
            peak.fetch_max(now.load(Relaxed), Relaxed);
        }
    }

    pub fn lower_peak_since_trim(&self, most: u64) {
        self.peak_used_since_trim.fetch_min(most, Relaxed);
    }
}

/// A tensor whose memory the heap has back.
pub struct FinishedTensor {
    pub address: u64,
    pub label: Label,
    /// Whether a device reset took it while it was live.
    pub was_lost: bool,
}

/// PyTorch counts a freed block as active until its recorded streams and graphs have finished.
/// Whoever allocates tensors must keep taking them from here.
#[derive(Default)]
pub struct FinishedTensors {
    any: AtomicBool,
    list: Lock<Vec<FinishedTensor>>,
}

impl FinishedTensors {
    #[inline(always)]
    pub(super) fn add(&self, tensor: FinishedTensor) {
        let mut list = self.list.lock();
        list.push(tensor);
        self.any.store(true, Relaxed);
    }

    /// Exchanges them, oldest first, for an empty list. It takes no lock if there are none.
    #[inline(always)]
    pub fn take(&self, empty: &mut Vec<FinishedTensor>) {
        if self.any.load(Relaxed) {
            let mut list = self.list.lock();
            self.any.store(false, Relaxed);
            std::mem::swap(&mut *list, empty);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::units::GIB;

    #[test]
    fn a_loop_that_needs_its_peak_in_each_step_is_collected_ever_less_often() {
        let collection = Collection::above(4 * GIB);
        assert!(!collection.is_due(6 * GIB, GIB / 2), "most of the excess is in use");
        assert_eq!((0..1000).filter(|_| collection.is_due(6 * GIB, 5 * GIB)).count(), 10);
        assert!(collection.is_due(7 * GIB, 5 * GIB), "a new peak starts again");
    }
}
