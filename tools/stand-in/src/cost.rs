//! The cost model, in microseconds. The figures are public measurements of other people's cards
//! (an H100 for the memory calls, an RTX 4050 for how they grow with size, a V100 for events): good
//! for comparing policies, and no more.

/// The cost of a call on one handle or allocation.
pub struct BySize {
    fixed: f64,
    per_mib: f64,
}

impl BySize {
    pub fn of(&self, bytes: u64) -> f64 {
        self.fixed + self.per_mib * bytes as f64 / f64::from(1 << 20)
    }
}

pub const CREATE: f64 = 10.0;
/// With granting access to the mapping.
pub const MAP: BySize = BySize { fixed: 77.0, per_mib: 0.036 };
/// For each handle.
pub const UNMAP: f64 = 36.0;
pub const RELEASE: BySize = BySize { fixed: 38.0, per_mib: 0.37 };
pub const ALLOC: BySize = BySize { fixed: 88.0, per_mib: 0.1 };
pub const FREE: BySize = BySize { fixed: 75.0, per_mib: 0.37 };

pub const EVENT_CREATE: f64 = 0.42;
pub const EVENT_RECORD: f64 = 0.24;
pub const EVENT_RECORD_TIMED: f64 = 2.5;
pub const EVENT_QUERY: f64 = 1.0;
pub const EVENT_WAIT: f64 = 0.25;
