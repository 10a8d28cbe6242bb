//! The cost model, in microseconds. The figures are public measurements of other people's cards
//! (an H100 for memory, a V100 for events): good for comparing policies, and no more.

pub const CREATE: f64 = 10.0;
/// For each handle, with granting access to it.
pub const MAP: f64 = 77.4;
/// For each handle.
pub const UNMAP: f64 = 36.0;
pub const RELEASE: f64 = 38.0;
pub const ALLOC: f64 = 88.0;
pub const FREE: f64 = 75.0;

pub const EVENT_CREATE: f64 = 0.42;
pub const EVENT_RECORD: f64 = 0.24;
pub const EVENT_RECORD_TIMED: f64 = 2.5;
pub const EVENT_QUERY: f64 = 1.0;
pub const EVENT_WAIT: f64 = 0.25;
