//! Finds the blocks that were allocated before a history began.

use std::collections::{BTreeMap, HashSet};

use super::gaps::Frees;
use crate::input::records::{Action, Entry, Frames, Segment};

pub struct Earlier {
    pub bytes: u64,
    pub stream: u64,
    pub frames: Frames,
    /// The job had already let go of it.
    pub released: bool,
}

/// By address: the blocks that the history frees, or ends with, but never allocates.
pub fn blocks(segments: &[&Segment], history: &[Entry], frees: Frees) -> BTreeMap<u64, Earlier> {
    let mut seen = HashSet::new();
    let mut earlier = BTreeMap::new();
    for entry in history {
        if let Some(address) = entry.addr
            && (entry.action.frees() || entry.action == Action::Allocate)
            && seen.insert(address)
            && entry.action.frees()
        {
            let released = entry.action == Action::FreeCompleted && frees == Frees::Both;
            // A free's frames may be those of the free, which would mislead.
            let frames = Frames::default();
            let block = Earlier { bytes: entry.size, stream: entry.stream, frames, released };
            earlier.insert(address, block);
        }
    }
    earlier.extend(at_end(segments).filter(|(address, _)| !seen.contains(address)));
    earlier
}

/// The blocks that the snapshot lists as active, with their addresses.
pub fn at_end(segments: &[&Segment]) -> impl Iterator<Item = (u64, Earlier)> {
    segments.iter().flat_map(|segment| {
        let mut next = segment.address;
        segment.blocks.iter().filter_map(move |block| {
            let address = next;
            next = next.wrapping_add(block.size);
            let listed = || Earlier {
                bytes: block.requested_size.unwrap_or(block.size),
                stream: segment.stream,
                frames: block.frames.clone(),
                released: block.state != "active_allocated",
            };
            block.state.starts_with("active").then(|| (address, listed()))
        })
    })
}
