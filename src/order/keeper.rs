//! A timeline that reads as a living graph's for as long as its holder wants.
//!
//! Invariant: its fences complete only after it has ended. If it is just dropped, that takes a device fence.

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

    /// Ends it with no device fence, as no work is left on its memory. No heap may be locked.
    pub fn end_finished(self) {
        let timeline = self.0.clone();
        drop(self);
        timeline.end(timeline.context);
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
