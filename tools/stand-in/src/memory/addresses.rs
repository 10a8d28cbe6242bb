//! The device address space. Freed addresses come back at once, and neighbours touch, as on a GPU.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

/// Linux puts nothing here unasked, so the host faults on a device address.
pub const DEVICE_SPACE: Range<u64> = 0x2000_0000_0000..0x5000_0000_0000;
/// Ranges under a granule are cut from below this, to keep the rest aligned.
const SMALL_END: u64 = DEVICE_SPACE.start + (1 << 40);

pub struct Addresses {
    small: FreeRanges,
    large: FreeRanges,
}

impl Default for Addresses {
    fn default() -> Self {
        Self {
            // Not even the first is aligned better than promised.
            small: FreeRanges::new(DEVICE_SPACE.start + 512..SMALL_END),
            large: FreeRanges::new(SMALL_END..DEVICE_SPACE.end),
        }
    }
}

impl Addresses {
    pub fn take(&mut self, size: u64, alignment: u64) -> Option<u64> {
        let ranges = if alignment <= 512 { &mut self.small } else { &mut self.large };
        ranges.take(size, alignment)
    }

    pub fn give_back(&mut self, address: u64, size: u64) {
        let ranges = if address < SMALL_END { &mut self.small } else { &mut self.large };
        ranges.give_back(address..address + size);
    }
}

#[derive(Default)]
struct FreeRanges {
    ends: BTreeMap<u64, u64>,
    by_size: BTreeSet<(u64, u64)>,
}

impl FreeRanges {
    fn new(range: Range<u64>) -> Self {
        let mut ranges = Self::default();
        ranges.insert(range);
        ranges
    }

    fn insert(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ends.insert(range.start, range.end);
            self.by_size.insert((range.end - range.start, range.start));
        }
    }

    fn remove(&mut self, start: u64) -> Option<u64> {
        let end = self.ends.remove(&start)?;
        self.by_size.remove(&(end - start, start));
        Some(end)
    }

    fn take(&mut self, size: u64, alignment: u64) -> Option<u64> {
        let fits = |&&(length, start): &&(u64, u64)| {
            start.next_multiple_of(alignment) - start <= length - size
        };
        let &(length, start) = self.by_size.range((size, 0)..).find(fits)?;
        let address = start.next_multiple_of(alignment);
        self.remove(start);
        self.insert(start..address);
        self.insert(address + size..start + length);
        Some(address)
    }

    fn give_back(&mut self, mut range: Range<u64>) {
        if let Some((&start, &end)) = self.ends.range(..range.start).next_back()
            && end == range.start
        {
            self.remove(start);
            range.start = start;
        }
        range.end = self.remove(range.end).unwrap_or(range.end);
        self.insert(range);
    }
}
