//! Tells each device which graphs have ended, so that none has to look at the living ones.
//!
//! It owns the sets of ended graphs, which a driver thread writes. That thread may call no CUDA function.

use std::ffi::c_void;
use std::sync::{Mutex, PoisonError};

use super::timeline::Timeline;
use crate::driver::{Context, Graph};
use crate::error::Result;
use crate::fence::TimelineId;
use crate::hash::{self, Map};

/// By device. A set, so that it stays small for a device that is never used. Nothing else is done
/// under this lock, which a driver thread takes.
static ENDED: Mutex<Vec<Map<TimelineId, ()>>> = Mutex::new(Vec::new());

extern "C" fn graph_ended(timeline: *mut c_void) {
    // SAFETY: `report_end` passes a static timeline.
    end(unsafe { &*timeline.cast::<Timeline>() });
}

pub(super) fn end(timeline: &Timeline) {
    timeline.end_graph();
    let mut ended = ENDED.lock().unwrap_or_else(PoisonError::into_inner);
    ended.resize_with(Context::devices() as usize, hash::new);
    ended.iter_mut().for_each(|set| _ = set.insert(timeline.id, ()));
}

pub(super) fn report_end(graph: &Graph, timeline: &'static Timeline) -> Result<()> {
    graph.when_gone(graph_ended, timeline)
}

/// The timelines whose graphs have ended since the last call for this device.
pub fn take_ended_graphs(device: i32) -> Vec<TimelineId> {
    let mut ended = ENDED.lock().unwrap_or_else(PoisonError::into_inner);
    let mut taken: Vec<_> = ended
        .get_mut(device as usize)
        .map(std::mem::take)
        .unwrap_or_default()
        .into_keys()
        .collect();
    taken.sort_unstable();
    taken
}
