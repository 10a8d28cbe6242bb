//! What a PyTorch history means: turns a snapshot's records into traces.
//!
//! A history has no entry for `empty_cache`, a capture or the end of a pool. docs/formats.md says
//! how each is inferred.

mod converter;
mod earlier;
mod gaps;
mod segments;

use anyhow::{Context, Result, ensure};

use super::builder::MAX_DEVICES;
use super::records::{Action, Entry, Segment, Settings, Snapshot};
use crate::trace::{TorchAllocator, Trace};
use converter::Converter;
use gaps::{Frees, Gaps};
use segments::Segments;

/// The settings that change where PyTorch's allocators put a block.
const UNMODELLED_SETTINGS: [&str; 4] =
    ["max_split_size", "roundup_power2", "garbage_collection", "large_segment_size"];

/// One trace for each device that has a history. There may be none.
pub fn traces(snapshot: &Snapshot) -> Result<Vec<Trace>> {
    ensure!(
        snapshot.device_traces.len() as u64 <= MAX_DEVICES,
        "there may be at most {MAX_DEVICES} devices"
    );
    let mut traces = Vec::new();
    for (device, history) in snapshot.device_traces.iter().enumerate() {
        let segments: Vec<_> =
            snapshot.segments.iter().filter(|segment| segment.device == device).collect();
        if is_history(&segments, history) {
            let trace = convert(device as u32, &segments, history, &snapshot.allocator_settings);
            traces.extend(trace.with_context(|| format!("device {device}"))?);
        }
    }
    Ok(traces)
}

fn is_history(segments: &[&Segment], history: &[Entry]) -> bool {
    // Dumping a snapshot leaves an entry of its own.
    let mut entries = history.iter().filter(|entry| entry.action != Action::Other);
    match (entries.next(), history.len()) {
        (None, _) => false,
        // With `enabled="state"`, PyTorch keeps only the last entry, which says nothing of the peak.
        (Some(only), 1) if only.action != Action::OutOfMemory => {
            only.action == Action::Allocate
                && earlier::blocks(segments, history, Frees::Both).is_empty()
        }
        _ => true,
    }
}

fn convert(
    device: u32,
    segments: &[&Segment],
    history: &[Entry],
    settings: &Settings,
) -> Result<Option<Trace>> {
    let gaps = Gaps::find(segments, history)?;
    let allocator = allocator(segments, history, settings);
    let reserved = Segments::follow(segments, history);
    let mut converter = Converter::new(device, allocator, gaps.frees, &reserved);
    converter.begin(earlier::blocks(segments, history, gaps.frees))?;
    for at in 0..history.len() {
        converter.entry(history, at).with_context(|| format!("history entry {at}"))?;
    }
    let mut builder = converter.finish()?;
    gaps.caveats().for_each(|caveat| builder.caveat(caveat));
    let mut unmodelled = UNMODELLED_SETTINGS.iter().filter(|name| settings.conf.contains(*name));
    if let (Some(name), Some(_)) = (unmodelled.next(), allocator) {
        builder.caveat(format!(
            "The job set {name} for PyTorch's allocator. The models of that allocator use its \
             default settings."
        ));
    }
    Ok(builder.finish())
}

/// `None` is the pool, which shows its memory as expandable segments though that setting is off.
fn allocator(
    segments: &[&Segment],
    history: &[Entry],
    settings: &Settings,
) -> Option<TorchAllocator> {
    let maps = segments.iter().any(|segment| segment.is_expandable)
        || history.iter().any(|entry| entry.action == Action::SegmentMap);
    match (maps, settings.expandable_segments) {
        (true, Some(false)) => None,
        (true, _) => Some(TorchAllocator::Expandable),
        (false, _) => Some(TorchAllocator::Default),
    }
}
