//! What the pool may hold: the user's limit, and a host's budget. The smaller of the two holds.

use super::Pool;
use super::device::Shape;
use crate::config::units::MIB;
use crate::error::Result;

/// Less than this over the threshold is not worth waiting for the device.
const WORTH_COLLECTING: u64 = 32 * MIB;
/// The most chances to collect that are passed over in a row.
const LONGEST_PAUSE: u64 = 1 << 16;

/// PyTorch's memory fraction, which is one budget for the pool and PyTorch's own allocator.
#[derive(Clone, Copy, PartialEq)]
pub struct Budget {
    pub bytes: Option<u64>,
    /// What the other allocator holds.
    pub taken: u64,
    /// The share of the budget above which idle memory is given back, or 0.
    pub threshold: f64,
}

pub struct Limits {
    /// From `pool_set_limit`, which replaces `VMMPOOL_LIMIT`.
    own: Option<u64>,
    pub budget: Budget,
    /// The smaller of the two, leaving `VMMPOOL_LIMIT` aside.
    pub lowest: u64,
    /// The threshold, in bytes of the pool's.
    pub collect_above: u64,
    /// Chances to collect since the pool last held more than ever, and how much that was.
    chances: u64,
    most_held: u64,
}

impl Limits {
    pub fn new() -> Self {
        let budget = Budget { bytes: None, taken: 0, threshold: 0.0 };
        Self {
            own: None,
            budget,
            lowest: u64::MAX,
            collect_above: u64::MAX,
            chances: 0,
            most_held: 0,
        }
    }

    fn share(&self, share: f64) -> u64 {
        let Budget { bytes, taken, .. } = self.budget;
        bytes.map_or(u64::MAX, |bytes| ((bytes as f64 * share) as u64).saturating_sub(taken))
    }

    fn derive(&mut self) {
        let threshold = self.budget.threshold;
        self.lowest = self.own.unwrap_or(u64::MAX).min(self.share(1.0));
        self.collect_above = if threshold > 0.0 { self.share(threshold) } else { u64::MAX };
    }

    pub fn in_force(&self, shape: &Shape) -> u64 {
        self.lowest.min(self.own.unwrap_or(shape.limit))
    }

    /// Whether it is the budget that is in force.
    pub fn is_budget(&self, shape: &Shape) -> bool {
        self.share(1.0) < self.own.unwrap_or(shape.limit)
    }

    /// Whether to collect now, with more than the threshold `held`. A loop that needs the memory
    /// again in each step would pay for it in each, so ever more chances are passed over.
    #[cold]
    pub fn is_time_to_collect(&mut self, held: u64, idle: u64) -> bool {
        if held > self.most_held {
            (self.most_held, self.chances) = (held, 0);
        }
        let excess = held - self.collect_above;
        if excess < WORTH_COLLECTING || idle < excess / 2 {
            return false;
        }
        self.chances += 1;
        self.chances.is_power_of_two() || self.chances.is_multiple_of(LONGEST_PAUSE)
    }
}

impl Pool {
    pub(super) fn limit(&self, shape: &Shape) -> u64 {
        self.state.lock().limits.in_force(shape)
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
        let shape = self.shape()?;
        // With the pages locked, so that a miss under way cannot grow past it afterwards.
        let (held, before, limit) = {
            let (backing, limits) = (self.backing.lock(), &mut self.state.lock().limits);
            let before = limits.in_force(shape);
            edit(limits);
            limits.derive();
            (backing.pages.held(), before, limits.in_force(shape))
        };
        if limit == before && !always_trims {
            return Ok(());
        }
        changed(limit);
        let trimmed = if held > limit { self.trim(limit) } else { Ok(()) };
        self.allow_idle(&self.backing.lock(), shape, None);
        trimmed
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::config::units::GIB;

    #[test]
    fn a_loop_that_needs_its_peak_in_each_step_is_collected_ever_less_often() {
        let mut limits = Limits { collect_above: 4 * GIB, ..Limits::new() };
        assert!(!limits.is_time_to_collect(6 * GIB, GIB / 2), "most of the excess is in use");
        let times = (0..1000).filter(|_| limits.is_time_to_collect(6 * GIB, 5 * GIB)).count();
        assert_eq!(times, 10);
        assert!(limits.is_time_to_collect(7 * GIB, 5 * GIB), "a new peak starts again");
    }
}
