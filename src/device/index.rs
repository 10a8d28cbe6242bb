//! The index from an address to its heap. Devices share one, since a free names no device.
//!
//! It owns the list of every heap's regions. What readers search, with no lock, is shorter: only the
//! addresses at which the heap changes. So a process with one heap has one entry there.
//!
//! Invariant: an address in a region finds that region's heap, even during a change. Any other
//! address may find any heap, which then has no block there.

use std::collections::BTreeMap;
use std::ops::Range;

use crate::heap::Heap;
use crate::lock_free::SortedMap;
use crate::sync::Lock;

static INDEX: Index<Heap> = Index::new();

#[inline(always)]
pub fn heap_of(address: u64) -> Option<&'static Heap> {
    INDEX.find(address)
}

pub(super) fn add(heap: &'static Heap, region: Range<u64>) {
    INDEX.add(heap, region);
}

pub(super) fn remove(heap: &Heap, start: u64) {
    INDEX.remove(heap, start);
}

/// The end and the owner of each region, by its start.
type Regions<T> = BTreeMap<u64, (u64, &'static T)>;

struct Index<T: 'static> {
    regions: Lock<Regions<T>>,
    boundaries: SortedMap<T>,
}

impl<T> Index<T> {
    const fn new() -> Self {
        Self { regions: Lock::new(BTreeMap::new()), boundaries: SortedMap::new() }
    }

    #[inline(always)]
    fn find(&self, address: u64) -> Option<&'static T> {
        self.boundaries.at_or_before(address).map(|(_, owner)| owner)
    }

    /// A region in the way is dropped. The driver has given its addresses out again, so its heap is
    /// just giving it back, or has lost it in a reset.
    fn add(&self, owner: &'static T, region: Range<u64>) {
        let regions = &mut *self.regions.lock();
        while let Some((&start, &(end, _))) = regions.range(..region.end).next_back()
            && end > region.start
        {
            regions.remove(&start);
            self.publish_change(regions, start);
        }
        regions.insert(region.start, (region.end, owner));
        self.publish_change(regions, region.start);
    }

    fn remove(&self, owner: &T, start: u64) {
        let regions = &mut *self.regions.lock();
        if regions.get(&start).is_some_and(|&(_, known)| std::ptr::eq(known, owner)) {
            regions.remove(&start);
            self.publish_change(regions, start);
        }
    }

    /// The next region gets a boundary of its own first, so that it stays right whatever happens here.
    fn publish_change(&self, regions: &Regions<T>, start: u64) {
        let boundary = |start: u64| {
            let (_, owner) = *regions.get(&start)?;
            let before = regions.range(..start).next_back();
            before.is_none_or(|(_, &(_, before))| !std::ptr::eq(before, owner)).then_some(owner)
        };
        let next = regions.range(start + 1..).next().map(|(&next, _)| (next, boundary(next)));
        if let Some((next, owner @ Some(_))) = next {
            self.boundaries.set(next, owner);
        }
        self.boundaries.set(start, boundary(start));
        if let Some((next, None)) = next {
            self.boundaries.set(next, None);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    static OWNERS: [u8; 3] = [0, 1, 2];

    #[test]
    fn every_address_of_every_region_finds_its_owner() {
        let (index, mut random) = (Index::new(), fastrand::Rng::with_seed(1));
        let mut model: Vec<(Range<u64>, u8)> = Vec::new();
        for _ in 0..5000 {
            let (start, owner) = (random.u64(..100), &OWNERS[random.usize(..3)]);
            if random.bool() {
                let region = start..start + random.u64(1..6);
                model.retain(|(old, _)| old.end <= region.start || region.end <= old.start);
                model.push((region.clone(), *owner));
                index.add(owner, region);
            } else {
                model.retain(|(old, of)| (old.start, of) != (start, owner));
                index.remove(owner, start);
            }
            for (region, owner) in &model {
                assert!(region.clone().all(|address| index.find(address) == Some(owner)));
            }
        }
    }

    #[test]
    fn one_owner_has_one_boundary_however_many_regions() {
        let index = Index::new();
        (1..100).rev().for_each(|n| index.add(&OWNERS[0], n * 10..n * 10 + 5));
        assert_eq!(index.boundaries.at_or_before(u64::MAX), Some((10, &0)));
        (1..100).for_each(|n| index.remove(&OWNERS[0], n * 10));
        assert_eq!(index.find(u64::MAX), None);
    }
}
