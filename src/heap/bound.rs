//! The timelines that a heap's live stream-bound blocks will return to.
//!
//! Invariant: while such a block is live, a reference here keeps its timeline from passing to another
//! stream. That lets the block's free do without the stream, which may be gone.

use crate::fence::{Fence, TimelineId};
use crate::order::{Timeline, TimelineRef};

struct Entry {
    timeline: TimelineRef,
    live_blocks: u64,
}

/// By timeline.
#[derive(Default)]
pub struct BoundTimelines(Vec<Option<Entry>>);

impl BoundTimelines {
    pub fn add(&mut self, timeline: TimelineRef) {
        let index = timeline.id as usize;
        if self.0.len() <= index {
            self.0.resize_with(index + 1, || None);
        }
        self.0[index].get_or_insert(Entry { timeline, live_blocks: 0 });
    }

    #[inline(always)]
    pub fn get(&self, id: TimelineId) -> Option<&'static Timeline> {
        Some(self.0.get(id as usize)?.as_ref()?.timeline.uncounted())
    }

    /// The fence of a free, unless the timeline is a graph's.
    #[inline(always)]
    pub fn fence(&self, id: TimelineId) -> Option<Fence> {
        self.get(id).filter(|timeline| !timeline.is_graph()).map(Timeline::defer)
    }

    #[inline(always)]
    pub fn live_blocks(&mut self, id: TimelineId) -> &mut u64 {
        &mut self.0[id as usize].as_mut().expect("it is added before its blocks").live_blocks
    }

    /// Lets go of those with no live block. Before a device fence they could not be reused anyway.
    pub fn drop_unused(&mut self) {
        self.0.iter_mut().for_each(|entry| drop(entry.take_if(|entry| entry.live_blocks == 0)));
    }
}
