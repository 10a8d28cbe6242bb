//! Planning a miss: where the block goes, and which pages come there.
//!
//! Each plan is a pure function of the blocks, the pages under them and the rules of one attempt. It
//! owns nothing, changes nothing and calls no driver. `tests.rs` states the policy case by case.
//!
//! Invariant: a plan uses only holes, and free blocks of the owners that its rules name.
#![forbid(unsafe_code)]

mod idle;
mod rules;
mod sizes;
mod sources;
#[cfg(test)]
mod tests;
mod views;
mod windows;

pub use idle::IdleRuns;
pub use rules::{End, Obstacle, Part, Rules};
pub use sizes::{Fullness, PageSizes};
pub use sources::{Fill, Source};
pub use views::{InView, ViewPlan, ViewPrice, in_mapped_view, plan_view};
pub use windows::{Plan, plan, plan_whole};
