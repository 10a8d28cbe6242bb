//! What a PyTorch history means: turns a snapshot's records into traces.

use std::collections::{BTreeMap, HashMap, HashSet};

use anyhow::{Context, Result, ensure};

use super::builder::{Builder, MAX_DEVICES};
use super::records::{Action, Entry, Frames, Segment, Snapshot};
use crate::trace::{Block, BlockId, Event, Trace};

/// One trace for each device that has a history. There may be none.
pub fn traces(snapshot: &Snapshot) -> Result<Vec<Trace>> {
    ensure!(
        snapshot.device_traces.len() as u64 <= MAX_DEVICES,
        "there may be at most {MAX_DEVICES} devices"
    );

    let mut traces = Vec::new();
    for (device, history) in snapshot.device_traces.iter().enumerate() {
        // Dumping a snapshot leaves an entry of its own, which is no history.
        if history.iter().any(|entry| entry.action != Action::Other) {
            let segments: Vec<_> =
                snapshot.segments.iter().filter(|segment| segment.device == device).collect();
            let trace = convert(device as u32, &segments, history);
            traces.extend(trace.with_context(|| format!("device {device}"))?);
        }
    }
    Ok(traces)
}

/// A block that was allocated before the history began.
struct Earlier {
    bytes: u64,
    stream: u64,
    frames: Frames,
    /// The job had already let go of it.
    released: bool,
}

/// Finds the blocks that the history frees, or ends with, but never allocates.
fn earlier_blocks(segments: &[&Segment], history: &[Entry]) -> BTreeMap<u64, Earlier> {
    let mut seen = HashSet::new();
    let mut earlier = BTreeMap::new();
    for entry in history {
        let frees = entry.action.frees();
        if let Some(address) = entry.addr
            && (frees || entry.action == Action::Allocate)
            && seen.insert(address)
            && frees
        {
            let released = entry.action == Action::FreeCompleted;
            // A free's frames may be those of the free, which would mislead.
            let frames = Frames::default();
            earlier.insert(
                address,
                Earlier { bytes: entry.size, stream: entry.stream, frames, released },
            );
        }
    }
    for segment in segments {
        let mut address = segment.address;
        for block in &segment.blocks {
            if block.state.starts_with("active") && !seen.contains(&address) {
                let block = Earlier {
                    bytes: block.requested_size.unwrap_or(block.size),
                    stream: segment.stream,
                    frames: block.frames.clone(),
                    released: block.state != "active_allocated",
                };
                earlier.insert(address, block);
            }
            address = address.wrapping_add(block.size);
        }
    }
    earlier
}

fn convert(device: u32, segments: &[&Segment], history: &[Entry]) -> Result<Option<Trace>> {
    let earlier = earlier_blocks(segments, history);
    // With `enabled="state"`, PyTorch keeps only the last entry, which says nothing of the peak.
    if matches!(history, [only] if only.action != Action::OutOfMemory) && !earlier.is_empty() {
        return Ok(None);
    }
    // Only the final segments are listed, so what was reserved at first is counted backwards.
    let change = |entry: &Entry| match entry.action {
        Action::SegmentAllocate | Action::SegmentMap => i128::from(entry.size),
        Action::SegmentFree | Action::SegmentUnmap => -i128::from(entry.size),
        _ => 0,
    };
    let at_end: i128 = segments.iter().map(|segment| i128::from(segment.total_size)).sum();
    let mut reserved = at_end - history.iter().map(change).sum::<i128>();

    let mut converter = Converter { builder: Builder::new(device), live: HashMap::new() };
    converter.note_reserved(reserved);
    for (address, block) in earlier {
        let request = converter.request(block.bytes, block.stream, &block.frames)?;
        converter.allocate(address, request)?;
        if block.released {
            converter.release(address)?;
        }
    }
    for (at, entry) in history.iter().enumerate() {
        if change(entry) != 0 {
            reserved += change(entry);
            converter.note_reserved(reserved);
        }
        let converted = converter.entry(entry, history.get(at + 1));
        converted.with_context(|| format!("history entry {at}"))?;
    }
    Ok(converter.builder.finish())
}

struct Converter {
    builder: Builder,
    /// By address: each block that is not yet reusable, and whether the job has let go of it.
    live: HashMap<u64, (BlockId, bool)>,
}

impl Converter {
    fn entry(&mut self, entry: &Entry, next: Option<&Entry>) -> Result<()> {
        let address = || entry.addr.context("it has no addr");
        let completes =
            |next: &Entry| next.action == Action::FreeCompleted && next.addr == entry.addr;
        match entry.action {
            Action::Allocate => {
                let request = self.request(entry.size, entry.stream, &entry.frames)?;
                self.allocate(address()?, request)
            }
            Action::FreeRequested if next.is_some_and(completes) => Ok(()),
            Action::FreeRequested => self.release(address()?),
            Action::FreeCompleted => self.free(address()?),
            Action::OutOfMemory => {
                let request = self.request(entry.size, entry.stream, &entry.frames)?;
                let recorded = &mut self.builder.trace.recorded;
                let reserved = recorded.reserved.last().map_or(0, |&(_, bytes)| bytes);
                recorded.available_bytes =
                    entry.device_free.map(|free| free.saturating_add(reserved));
                self.builder.refuse(request)
            }
            _ => Ok(()),
        }
    }

    fn request(&mut self, bytes: u64, stream: u64, frames: &Frames) -> Result<Block> {
        let stream = Some(self.builder.stream(stream)?);
        Ok(Block { bytes, stream, frames: frames.0.clone(), ..Block::default() })
    }

    fn allocate(&mut self, address: u64, block: Block) -> Result<()> {
        // A history can be recorded without its frees' entries; a reused address implies one.
        self.free(address)?;
        self.live.insert(address, (self.builder.allocate(block)?, false));
        Ok(())
    }

    fn release(&mut self, address: u64) -> Result<()> {
        match self.live.get_mut(&address) {
            Some((block, released @ false)) => {
                *released = true;
                self.builder.push(Event::Release(*block))
            }
            _ => Ok(()),
        }
    }

    fn free(&mut self, address: u64) -> Result<()> {
        let Some((block, _)) = self.live.remove(&address) else {
            return Ok(());
        };
        self.builder.push(Event::Free(block, self.builder.trace.block(block).stream))
    }

    fn note_reserved(&mut self, bytes: i128) {
        let trace = &mut self.builder.trace;
        trace.recorded.reserved.push((trace.events.len(), bytes.clamp(0, 1 << 60) as u64));
    }
}
