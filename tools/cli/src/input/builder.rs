//! Builds one device's trace, within the limits that all readers share.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use crate::heap;
use crate::trace::{Block, BlockId, DEFAULT_HEAP, Event, HeapId, StreamId, Trace};

pub const MAX_DEVICES: u64 = 256;
pub const MAX_EVENTS: usize = 200_000_000;
/// The stand-in's race detector needs memory in the square of this.
const MAX_STREAMS: usize = 8192;
/// Keeps every sum of sizes, and small multiples of it, inside 64 bits.
const MAX_TOTAL_BYTES: u64 = 1 << 60;

pub struct Builder {
    pub trace: Trace,
    streams: HashMap<u64, StreamId>,
    live_bytes: u64,
    has_wakes: bool,
}

impl Builder {
    pub fn new(device: u32) -> Self {
        Self {
            trace: Trace { device, streams: vec![0], ..Trace::default() },
            streams: HashMap::from([(0, 0)]),
            live_bytes: 0,
            has_wakes: false,
        }
    }

    /// The stream that the file calls `name`.
    pub fn stream(&mut self, name: u64) -> Result<StreamId> {
        if let Some(stream) = self.known_stream(name) {
            return Ok(stream);
        }
        let stream = self.trace.streams.len();
        ensure!(stream < MAX_STREAMS, "a device may have at most {MAX_STREAMS} streams");
        self.trace.streams.push(name);
        self.streams.insert(name, stream as StreamId);
        Ok(stream as StreamId)
    }

    pub fn known_stream(&self, name: u64) -> Option<StreamId> {
        self.streams.get(&name).copied()
    }

    /// Adds a heap. The default heap is added once, ahead of any other.
    pub fn declare_heap(&mut self, name: &str) -> Result<HeapId> {
        if self.trace.heaps.is_empty() {
            self.add_heap(heap::DEFAULT)?;
        }
        if name == heap::DEFAULT { Ok(DEFAULT_HEAP) } else { self.add_heap(name) }
    }

    fn add_heap(&mut self, name: &str) -> Result<HeapId> {
        let id = self.trace.heaps.len() as HeapId;
        self.trace.heaps.push(name.into());
        self.push(Event::DeclareHeap(id))?;
        Ok(id)
    }

    pub fn allocate(&mut self, block: Block) -> Result<BlockId> {
        self.live_bytes = (self.live_bytes.checked_add(block.bytes))
            .filter(|&bytes| bytes <= MAX_TOTAL_BYTES)
            .context("the live blocks may add up to at most 2^60 bytes")?;
        self.request(block, Event::Allocate)
    }

    pub fn refuse(&mut self, block: Block) -> Result<()> {
        self.request(block, Event::Refused).map(drop)
    }

    /// No heap means each one.
    pub fn wake(&mut self, heap: Option<HeapId>, is_refused: bool) -> Result<()> {
        let event = if is_refused { Event::RefusedWake } else { Event::Wake };
        let block = Block { heap: heap.unwrap_or(DEFAULT_HEAP), ..Block::default() };
        self.has_wakes = true;
        self.request(block, |block| event(heap, block)).map(drop)
    }

    fn request(&mut self, block: Block, event: impl Fn(BlockId) -> Event) -> Result<BlockId> {
        let id = self.trace.blocks.len() as BlockId;
        self.trace.blocks.push(block);
        self.push(event(id))?;
        Ok(id)
    }

    pub fn push(&mut self, event: Event) -> Result<()> {
        ensure!(self.trace.events.len() < MAX_EVENTS, "there may be at most {MAX_EVENTS} events");
        if let Event::Free(block, _) = event {
            self.live_bytes -= self.trace.block(block).bytes;
        }
        self.trace.events.push(event);
        Ok(())
    }

    /// The trace, unless the device was never asked for memory.
    pub fn finish(mut self) -> Option<Trace> {
        if self.has_wakes {
            self.trace.size_wakes();
        }
        (!self.trace.blocks.is_empty()).then_some(self.trace)
    }
}
