//! A fence as a plain value, so that blocks and pages can carry one without knowing streams.

/// The number of a timeline: one stream's work, or one graph's life. Process-wide.
pub type TimelineId = u32;

/// The owner of memory with no work pending.
pub const NOBODY: TimelineId = 0;

/// A point on a timeline. It is complete once the timeline has passed it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Fence {
    pub timeline: TimelineId,
    pub sequence: u64,
}

impl Fence {
    /// The fence of ownerless memory.
    pub const DONE: Self = Self { timeline: NOBODY, sequence: 0 };

    pub fn is_done(self) -> bool {
        self.timeline == NOBODY
    }
}

/// Adds `fence` to a set that keeps only the latest fence of each timeline.
pub fn keep_latest(fences: &mut Vec<Fence>, fence: Fence) {
    match fences.iter_mut().find(|kept| kept.timeline == fence.timeline) {
        Some(kept) => kept.sequence = kept.sequence.max(fence.sequence),
        None if fence.is_done() => {}
        None => fences.push(fence),
    }
}
