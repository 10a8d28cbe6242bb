//! The timelines that live stream-bound blocks will return to.

use crate::fence::TimelineId;
use crate::order::{Pinned, Timeline};

struct Home {
    /// Pinned, so that it cannot pass to another stream while a block is away.
    timeline: Pinned,
    live_blocks: u64,
}

/// By timeline.
#[derive(Default)]
pub struct Homes(Vec<Option<Home>>);

impl Homes {
    pub fn add(&mut self, timeline: Pinned) {
        let index = timeline.id as usize;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index].get_or_insert(Home { timeline, live_blocks: 0 });
    }

    #[inline(always)]
    pub fn timeline(&self, id: TimelineId) -> Option<&'static Timeline> {
        Some(self.0.get(id as usize)?.as_ref()?.timeline.unpinned())
    }

    #[inline(always)]
    pub fn live_blocks(&mut self, id: TimelineId) -> &mut u64 {
        &mut self.0[id as usize].as_mut().expect("a home is added before its blocks").live_blocks
    }

    /// Lets go of those with no live block. Before a device fence they could not be reused anyway.
    pub fn drop_unused(&mut self) {
        self.0.iter_mut().for_each(|home| drop(home.take_if(|home| home.live_blocks == 0)));
    }
}
