//! Order and completion, which are kept apart.
//!
//! *Order* decides races. It comes from streams, events and what the host has seen, never from
//! ticks. *Completion* decides only what a query answers.

mod clock;
mod timelines;

pub use clock::Clock;
pub use timelines::{Line, Stamp, Timelines};
