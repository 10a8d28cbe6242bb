//! What may be held: the user's limit and a host's budget on the device, and each heap's own limit.
//!
//! Invariant: a limit changes only with the supply locked, so that a miss under way cannot grow past
//! it afterwards.

use std::sync::atomic::Ordering::Relaxed;

use super::config::DeviceConfig;
use super::{Device, Extent};
use crate::error::Result;
use crate::heap::HeapId;

/// PyTorch's memory fraction, which is one budget for the pool and PyTorch's own allocator.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Budget {
    pub bytes: Option<u64>,
    /// What the other allocator holds.
    pub taken: u64,
    /// The share of the budget above which idle memory is given back, or 0.
    pub threshold: f64,
}

impl Budget {
    /// What a share of the budget leaves to the pool.
    fn share(&self, share: f64) -> u64 {
        let bytes = self.bytes.map(|bytes| (bytes as f64 * share) as u64);
        bytes.map_or(u64::MAX, |bytes| bytes.saturating_sub(self.taken))
    }
}

/// The smaller of the two holds.
#[derive(Default)]
pub(super) struct Limits {
    /// From `pool_set_limit`, which replaces `VMMPOOL_LIMIT`.
    own: Option<u64>,
    budget: Budget,
}

impl Limits {
    pub fn in_force(&self, config: &DeviceConfig) -> u64 {
        self.budget.share(1.0).min(self.own.unwrap_or(config.limit))
    }

    /// Whether it is the budget that is in force.
    pub fn is_budget(&self, config: &DeviceConfig) -> bool {
        self.budget.share(1.0) < self.own.unwrap_or(config.limit)
    }
}

impl Device {
    /// What the limit leaves to the heaps, beside the allocations of a replaced `cudaMalloc`.
    pub(super) fn limit(&self, config: &DeviceConfig) -> u64 {
        let limit = self.state.lock().limits.in_force(config);
        if limit == u64::MAX { limit } else { limit.saturating_sub(self.replacement.held()) }
    }

    pub fn budget(&self) -> Budget {
        self.state.lock().limits.budget
    }

    /// `changed` hears of the limit that is then in force.
    pub fn set_limit(&self, bytes: u64, changed: impl FnOnce(u64)) -> Result<()> {
        self.change_limits(|limits| limits.own = Some(bytes), true, changed)
    }

    /// The same for the budget. It calls `changed`, and trims, only if the limit in force has changed.
    pub fn set_budget(&self, edit: impl Fn(&mut Budget), changed: impl FnOnce(u64)) -> Result<()> {
        let before = self.budget();
        let mut after = before;
        edit(&mut after);
        if before == after {
            return Ok(());
        }
        self.change_limits(|limits| edit(&mut limits.budget), false, changed)
    }

    fn change_limits(
        &self,
        edit: impl FnOnce(&mut Limits),
        always_trims: bool,
        changed: impl FnOnce(u64),
    ) -> Result<()> {
        let config = self.config()?;
        let (held, before, limit) = {
            let (supply, limits) = (self.supply.lock(), &mut self.state.lock().limits);
            let before = limits.in_force(config);
            edit(limits);
            let Limits { own, budget } = *limits;
            let threshold =
                if budget.threshold > 0.0 { budget.share(budget.threshold) } else { u64::MAX };
            self.shared.collection.threshold.store(threshold, Relaxed);
            self.shared
                .largest_block
                .store(budget.share(1.0).min(own.unwrap_or(u64::MAX)), Relaxed);
            (supply.pages.held(), before, limits.in_force(config))
        };
        if limit == before && !always_trims {
            return Ok(());
        }
        changed(limit);
        let is_over = held + self.replacement.held() > limit;
        let trimmed = if is_over { self.trim(self.limit(config)) } else { Ok(()) };
        self.allow_idle(&self.supply.lock(), config, None);
        trimmed
    }

    /// `changed` runs once the limit is set, before any trim.
    pub fn set_heap_limit(&self, id: HeapId, bytes: u64, changed: impl FnOnce()) -> Result<()> {
        let heap = {
            // The state's lock keeps the heap from being released meanwhile.
            let _locked = (self.supply.lock(), self.state.lock());
            let heap = self.heap(Some(id))?;
            let mut state = heap.lock();
            (state.limit, state.is_over_limit) = (bytes, heap.pages.held() > bytes);
            heap
        };
        changed();
        if heap.pages.held() > bytes { self.trim_extent(Extent::Heap(heap), bytes) } else { Ok(()) }
    }
}
