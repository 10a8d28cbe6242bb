//! A timeline that reads as a living graph's for as long as its holder wants.
//!
//! Invariant: its fences complete only after it is dropped, and unless it is `unfenced` behind a device fence.

use std::ops::Deref;

use super::graph_ends;
use super::table::{self, TimelineRef};
use crate::driver::Context;

pub struct Keeper(TimelineRef);

impl Keeper {
    /// It may poll events, so no heap may be locked.
    pub fn new(context: &'static Context) -> Self {
        Self::fenced_in(context, Some(context))
    }

    /// The same, where it stands for no work of this process.
    pub fn unfenced(context: &'static Context) -> Self {
        Self::fenced_in(context, None)
    }

    fn fenced_in(context: &'static Context, fenced: Option<&'static Context>) -> Self {
        let timeline = table::take_unused(context);
        timeline.assign(fenced, true);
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
