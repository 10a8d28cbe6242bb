//! Builds one device's trace, within the limits that all readers share.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};

use crate::heap;
use crate::trace::{
    Block, BlockId, DEFAULT_HEAP, Event, GraphHeap, GraphId, HeapId, StreamId, Trace,
};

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
    /// The open capture, and its streams.
    capture: Option<(GraphId, Vec<StreamId>)>,
}

impl Builder {
    pub fn new(device: u32) -> Self {
        Self {
            trace: Trace { device, streams: vec![0], ..Trace::default() },
            streams: HashMap::from([(0, 0)]),
            live_bytes: 0,
            has_wakes: false,
            capture: None,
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

    pub fn declare_graph_heap(&mut self, name: &str, kind: GraphHeap) -> Result<HeapId> {
        ensure!(name != heap::DEFAULT, "the default heap cannot be a graph heap");
        let id = self.declare_heap(name)?;
        self.trace.graph_heaps.insert(id, kind);
        Ok(id)
    }

    /// The stream's next call is made in the capture of this graph.
    pub fn capture(&mut self, stream: StreamId, graph: GraphId) -> Result<()> {
        ensure!(stream != 0, "the default stream cannot be captured");
        if self.open_graph() != Some(graph) {
            self.end_capture()?;
        }
        let (_, streams) = self.capture.get_or_insert((graph, Vec::new()));
        if streams.contains(&stream) {
            return Ok(());
        }
        streams.push(stream);
        self.push(Event::Capture(stream, graph))
    }

    pub fn open_graph(&self) -> Option<GraphId> {
        self.capture.as_ref().map(|&(graph, _)| graph)
    }

    pub fn is_capturing(&self, stream: StreamId) -> bool {
        self.capture.as_ref().is_some_and(|(_, streams)| streams.contains(&stream))
    }

    pub fn end_capture(&mut self) -> Result<()> {
        self.capture.take().map_or(Ok(()), |_| self.push(Event::EndCapture))
    }

    pub fn scratch(&mut self, block: Block) -> Result<()> {
        self.request(block, Event::Scratch).map(drop)
    }

    pub fn caveat(&mut self, sentence: impl Into<String>) {
        self.trace.recorded.caveats.push(sentence.into());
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
        // No file says when a capture ends, but it has ended by the time of a call that it forbids.
        match event {
            Event::Synchronize(_) | Event::Trim(_) | Event::Free(_, None) => self.end_capture()?,
            Event::Sleep { .. } | Event::Wake(..) | Event::RefusedWake(..) => self.end_capture()?,
            Event::DestroyGraph(graph) if self.open_graph() == Some(graph) => self.end_capture()?,
            _ => {}
        }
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
