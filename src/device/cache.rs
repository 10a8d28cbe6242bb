//! The books of the driver allocations that serve a replaced `cudaMalloc`. It calls no driver.
//!
//! Invariant: an allocation is reused only for a request that would take just as much of the device.
//! So with the idle ones released, a program holds what it would hold without the cache.

use std::collections::BTreeSet;
use std::time::Instant;

use crate::config::units::MIB;
use crate::hash::Map;

/// A `cuMemAlloc` and its `cuMemFree` cost about 163 us, and 0.47 us more for each MiB.
const PAIR_NS: u64 = 163_000;
const PAIR_NS_PER_MIB: u64 = 470;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Allocation {
    pub address: u64,
    pub size: u64,
    /// The driver's. It tells this allocation from a later one at the same address.
    pub id: u64,
}

#[derive(Clone, Copy)]
struct Idle {
    worth: u64,
    since: Instant,
}

#[derive(Default)]
pub struct Cache {
    entries: Map<u64, (Allocation, Option<Idle>)>,
    /// The idle ones' sizes, worths and addresses.
    by_size: BTreeSet<(u64, u64, u64)>,
    /// The idle ones' worths and addresses.
    by_worth: BTreeSet<(u64, u64)>,
    /// The worth of the last one evicted. New worths start here, so that old ones fall behind.
    floor: u64,
    pub held: u64,
    pub idle: u64,
}

impl Cache {
    /// Enters a live allocation. One that was at its address has been freed unseen.
    pub fn add(&mut self, allocation: Allocation) {
        self.remove(allocation.address);
        self.entries.insert(allocation.address, (allocation, None));
        self.held += allocation.size;
    }

    pub fn remove(&mut self, address: u64) -> Option<Allocation> {
        let allocation = self.make_live(address)?;
        self.entries.remove(&address);
        self.held -= allocation.size;
        Some(allocation)
    }

    /// Removes it, unless another allocation has taken its address since.
    pub fn forget(&mut self, allocation: Allocation) {
        if self.find(allocation.address).is_some_and(|(found, _)| found == allocation) {
            self.remove(allocation.address);
        }
    }

    /// The allocation that starts here, and whether it is live.
    pub fn find(&self, address: u64) -> Option<(Allocation, bool)> {
        self.entries.get(&address).map(|(allocation, idle)| (*allocation, idle.is_none()))
    }

    pub fn all(&self) -> Vec<Allocation> {
        self.entries.values().map(|&(allocation, _)| allocation).collect()
    }

    /// Makes an idle allocation of this size live.
    pub fn take(&mut self, size: u64) -> Option<Allocation> {
        let &(.., address) = self.by_size.range((size, 0, 0)..(size + 1, 0, 0)).next_back()?;
        self.make_live(address)
    }

    /// Makes a live allocation idle. False if it was not live.
    pub fn keep(&mut self, allocation: Allocation) -> bool {
        let Allocation { address, size, .. } = allocation;
        if self.find(address) != Some((allocation, true)) {
            return false;
        }
        // This is GreedyDual-Size: the worth is the driver time that each MiB would save.
        let worth = self.floor.saturating_add(PAIR_NS * MIB / size + PAIR_NS_PER_MIB);
        self.entries.insert(address, (allocation, Some(Idle { worth, since: Instant::now() })));
        self.by_size.insert((size, worth, address));
        self.by_worth.insert((worth, address));
        self.idle += size;
        true
    }

    /// Removes the idle allocation of least worth, if more than `keep` bytes are idle.
    pub fn evict(&mut self, keep: u64) -> Option<Allocation> {
        let &(worth, address) = self.by_worth.first().filter(|_| self.idle > keep)?;
        self.floor = worth;
        self.remove(address)
    }

    pub fn evict_idle_since(&mut self, time: Instant) -> Vec<Allocation> {
        let is_old = |address: &u64| self.entries[address].1.is_some_and(|idle| idle.since <= time);
        let old: Vec<_> =
            self.by_worth.iter().map(|&(_, address)| address).filter(is_old).collect();
        old.into_iter().filter_map(|address| self.remove(address)).collect()
    }

    fn make_live(&mut self, address: u64) -> Option<Allocation> {
        let (allocation, idle) = self.entries.get_mut(&address)?;
        if let Some(Idle { worth, .. }) = idle.take() {
            self.by_size.remove(&(allocation.size, worth, address));
            self.by_worth.remove(&(worth, address));
            self.idle -= allocation.size;
        }
        Some(*allocation)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn idle(cache: &mut Cache, address: u64, size: u64) -> Allocation {
        let allocation = Allocation { address, size, id: address };
        cache.add(allocation);
        assert!(cache.keep(allocation));
        allocation
    }

    #[test]
    fn large_allocations_go_first_until_a_small_one_has_long_been_idle() {
        let mut cache = Cache::default();
        let small = idle(&mut cache, 1, 16 * MIB);
        let rounds = (2..100).position(|address| {
            idle(&mut cache, address, 128 * MIB);
            cache.evict(16 * MIB) == Some(small)
        });
        assert!(rounds.is_some_and(|rounds| rounds > 2), "{rounds:?}");
    }

    #[test]
    fn an_address_that_comes_back_replaces_its_entry() {
        let mut cache = Cache::default();
        let old = idle(&mut cache, 1, 4 * MIB);
        cache.add(Allocation { address: 1, size: 2 * MIB, id: 2 });
        cache.forget(old);
        assert!(!cache.keep(old));
        assert_eq!((cache.held, cache.idle, cache.take(4 * MIB)), (2 * MIB, 0, None));
    }
}
