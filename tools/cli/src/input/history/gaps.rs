//! Finds what `skip_actions` has left out of a history. A snapshot does not say, so the entries
//! are checked against each other and against the final state.

use std::collections::HashSet;

use anyhow::{Result, ensure};

use super::earlier;
use crate::input::records::{Action, Entry, Segment};

const RECORD_AGAIN: &str = "Record it again without skip_actions";

/// Which of a free's two entries the history has.
#[derive(Clone, Copy, PartialEq)]
pub enum Frees {
    Both,
    OnlyRequested,
    OnlyCompleted,
}

pub struct Gaps {
    pub frees: Frees,
    /// Blocks that are gone without their last entry, or freed again without an `alloc`.
    unexplained: usize,
}

impl Gaps {
    /// Fails if too much is missing to tell the peak.
    pub fn find(segments: &[&Segment], history: &[Entry]) -> Result<Self> {
        let has = |action| history.iter().any(|entry| entry.action == action);
        let (requested, completed) = (has(Action::FreeRequested), has(Action::FreeCompleted));
        let lists_memory =
            !segments.is_empty() || has(Action::SegmentFree) || has(Action::SegmentUnmap);
        let count = |free| unexplained(lists_memory.then_some(segments), history, free);

        // Only a failed request can end a history in which nothing was allocated.
        let may_lack_allocations = has(Action::OutOfMemory)
            && !has(Action::SegmentAllocate)
            && count(if completed { Action::FreeCompleted } else { Action::FreeRequested }) == 0;
        ensure!(
            has(Action::Allocate) || may_lack_allocations,
            "the history has no \"alloc\" entry, so its peak is unknown. {RECORD_AGAIN} or \
             max_entries, from before the job allocates"
        );
        let without_completion = count(Action::FreeCompleted);
        ensure!(
            requested || completed || without_completion == 0,
            "the history has neither \"free_requested\" nor \"free_completed\" entries, though \
             {without_completion} of its blocks were freed, so its peak is unknown. {RECORD_AGAIN}"
        );
        Ok(match (requested, completed) {
            (true, false) if without_completion > 0 => {
                Self { frees: Frees::OnlyRequested, unexplained: count(Action::FreeRequested) }
            }
            (false, true) => Self { frees: Frees::OnlyCompleted, unexplained: without_completion },
            _ => Self { frees: Frees::Both, unexplained: without_completion },
        })
    }

    pub fn caveats(&self) -> impl Iterator<Item = String> {
        let skipped = match self.frees {
            Frees::Both => None,
            Frees::OnlyRequested => Some(
                "The history has no \"free_completed\" entries, so each block is reused as soon as \
                 it is freed. A job that calls record_stream holds more than this shows.",
            ),
            Frees::OnlyCompleted => Some(
                "The history has no \"free_requested\" entries, so each block counts as live until \
                 PyTorch could reuse it. A job that calls record_stream needs less than this shows.",
            ),
        };
        let unexplained = (self.unexplained > 0).then(|| {
            format!(
                "The history has gaps: the allocation or the free of {} of its blocks is missing, \
                 as when recording is paused. The real peak may be higher or lower.",
                self.unexplained
            )
        });
        skipped.map(String::from).into_iter().chain(unexplained)
    }
}

/// Counts the blocks whose story has a hole, if `free` is the entry that ends one.
fn unexplained(segments: Option<&[&Segment]>, history: &[Entry], free: Action) -> usize {
    let (mut live, mut freed, mut count) = (HashSet::new(), HashSet::new(), 0);
    for entry in history {
        let Some(address) = entry.addr else { continue };
        if entry.action == Action::Allocate {
            count += usize::from(!live.insert(address));
            freed.remove(&address);
        } else if entry.action == free {
            count += usize::from(!freed.insert(address));
            live.remove(&address);
        } else if entry.action == Action::FreeRequested && !freed.contains(&address) {
            live.insert(address);
        }
    }
    let Some(segments) = segments else { return count };
    earlier::at_end(segments).for_each(|(address, _)| _ = live.remove(&address));
    count + live.len()
}
