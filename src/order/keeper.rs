//! A timeline that reads as a living graph's for as long as its holder wants.
//!
//! Invariant: its fences complete only after it is dropped, and then behind a device fence.

use std::ops::Deref;

use super::graph_ends;
use super::table::{self, TimelineRef};
use crate::driver::Context;

pub struct Keeper(TimelineRef);

impl Keeper {
    /// It may poll events, so no heap may be locked.
    pub fn new(context: &'static Context) -> Self {
        let timeline = table::take_unused(context);
        timeline.assign(Some(context), true);
        timeline.defer();
        table::retire(&timeline);
        Self(timeline)
    }
}

impl Deref for Keeper {
    type Target = TimelineRef;

    fn deref(&self) -> &TimelineRef {
        &self.0
    }
}

impl Drop for Keeper {
    fn drop(&mut self) {
        graph_ends::end(&self.0);
    }
}
