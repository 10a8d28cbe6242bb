//! Planning a miss: where the block goes, and which pages come there.
//!
//! `plan` is a pure function of the blocks, the pages under them and the rules of one attempt. It
//! owns nothing, changes nothing and calls no driver. `tests.rs` states the policy case by case.
//!
//! Invariant: a plan's kept parts and filled holes cover its window, and it moves only pages that
//! lie wholly in a free block outside that window.
#![forbid(unsafe_code)]

mod rules;
mod sources;
#[cfg(test)]
mod tests;
mod windows;

pub use rules::{Moves, Offered, Rules};
pub use sources::Source;
pub use windows::{Obstacle, Plan, plan, plan_whole};
