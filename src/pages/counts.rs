//! How much a device, or one of its heaps, has from the driver.
//!
//! Only `Pages` writes these counts, under its lock. Anyone may read them without it.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

#[derive(Default)]
pub struct PageCounts {
    pub held: AtomicU64,
    pub peak_held: AtomicU64,
    pub pages: AtomicU64,
    pub peak_pages: AtomicU64,
    pub reserved: AtomicU64,
    pub mapping_calls: AtomicU64,
    /// Rises whenever the held bytes or the mapped addresses may have changed.
    pub changes: AtomicU64,
}

impl PageCounts {
    #[inline]
    pub fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    fn gain(&self, size: u64) {
        self.peak_held.fetch_max(self.held.fetch_add(size, Relaxed) + size, Relaxed);
        self.peak_pages.fetch_max(self.pages.fetch_add(1, Relaxed) + 1, Relaxed);
        self.changes.fetch_add(1, Relaxed);
    }

    fn lose(&self, size: u64) {
        self.held.fetch_sub(size, Relaxed);
        self.pages.fetch_sub(1, Relaxed);
        self.changes.fetch_add(1, Relaxed);
    }

    pub fn reset_peaks(&self) {
        for (peak, now) in [(&self.peak_held, &self.held), (&self.peak_pages, &self.pages)] {
            peak.store(0, Relaxed);
            peak.fetch_max(now.load(Relaxed), Relaxed);
        }
    }

    /// For an empty heap that starts a new life.
    pub fn clear(&self) {
        self.reset_peaks();
        self.mapping_calls.store(0, Relaxed);
    }
}

/// Whom a page, slab or reservation counts for. What a reset has left over has no heap.
#[derive(Clone, Copy)]
pub(super) struct Account {
    pub device: &'static PageCounts,
    pub heap: Option<&'static PageCounts>,
}

impl Account {
    fn both(self) -> impl Iterator<Item = &'static PageCounts> {
        [self.device].into_iter().chain(self.heap)
    }

    pub fn gain(self, size: u64) {
        self.both().for_each(|counts| counts.gain(size));
    }

    pub fn lose(self, size: u64) {
        self.both().for_each(|counts| counts.lose(size));
    }

    /// Moves one page or slab to another heap of the same device.
    pub fn hand_over(&mut self, to: Self, size: u64) {
        self.heap.inspect(|heap| heap.lose(size));
        to.heap.inspect(|heap| heap.gain(size));
        *self = to;
    }

    pub fn reserve(self, size: u64) {
        self.both().for_each(|counts| _ = counts.reserved.fetch_add(size, Relaxed));
    }

    pub fn unreserve(self, size: u64) {
        self.both().for_each(|counts| _ = counts.reserved.fetch_sub(size, Relaxed));
    }

    pub fn count_mapping_call(self) {
        self.both().for_each(|counts| _ = counts.mapping_calls.fetch_add(1, Relaxed));
        self.device.changes.fetch_add(1, Relaxed);
    }
}
