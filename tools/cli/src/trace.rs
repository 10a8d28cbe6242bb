//! One device's recorded workload, whatever file it came from.

use std::collections::BTreeMap;
use std::rc::Rc;

use crate::heap;

/// An index into [`Trace::blocks`].
pub type BlockId = u32;

/// A stream, numbered from 0 without gaps. Stream 0 is the default stream.
pub type StreamId = u32;

/// An index into [`Trace::heaps`].
pub type HeapId = u32;

/// The file's number for a CUDA graph.
pub type GraphId = u64;

pub const DEFAULT_HEAP: HeapId = 0;

/// Where a call is ordered: on a stream or, for `None`, against the whole device.
pub type Order = Option<StreamId>;

/// One thing that the job did.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Event {
    /// The block is allocated.
    Allocate(BlockId),
    /// The block was asked for and refused, so the job never had it.
    Refused(BlockId),
    /// The block is used on this stream too.
    Use(BlockId, StreamId),
    /// The job lets go of the block, but other streams' work on it goes on until its `Free`.
    Release(BlockId),
    /// The block is freed.
    Free(BlockId, Order),
    /// The host waits.
    Synchronize(Order),
    /// The job trims the pool to this many bytes.
    Trim(u64),
    /// The job limits the pool to this many bytes.
    Limit(u64),
    /// The job gets the heap. Heaps are declared in the order of their ids.
    DeclareHeap(HeapId),
    /// The job limits the heap to this many bytes.
    LimitHeap(HeapId, u64),
    /// The job releases the heap. Its blocks stay live.
    ReleaseHeap(HeapId),
    /// The heap, or each one, falls asleep.
    Sleep { heap: Option<HeapId>, discards: bool },
    /// It wakes. The block stands for the memory that this asks for, and is never live.
    Wake(Option<HeapId>, BlockId),
    /// The same was refused, so it slept on.
    RefusedWake(Option<HeapId>, BlockId),
    /// The stream begins the capture of this graph, or joins it. One capture is open at a time.
    Capture(StreamId, GraphId),
    /// The open capture ends.
    EndCapture,
    /// The graph is destroyed.
    DestroyGraph(GraphId),
    /// The block stands for the scratch memory of graphs from before the recording. It is allocated
    /// and freed at once, and is never live.
    Scratch(BlockId),
    /// A step begins.
    Step,
}

/// A `POOL_KIND_*`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Kind {
    #[default]
    Device = 0,
    Managed = 1,
    Fixed = 2,
    Network = 3,
}

impl Kind {
    fn sleeps(self) -> bool {
        !matches!(self, Self::Managed | Self::Fixed)
    }
}

/// Which streams may reuse a block once it is freed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Rule {
    /// That of `pool_malloc`.
    #[default]
    Ordinary,
    /// That of `POOL_FLAG_STREAM_BOUND`.
    Bound,
    /// It is a tensor under `VMMPOOL=1`.
    Tensor,
}

/// What makes a heap a graph heap.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum GraphHeap {
    /// It is from `pool_graph_heap_create`.
    Shared,
    /// It is a graph pool or a `MemPool`.
    PyTorch,
}

/// One of PyTorch's own allocators.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TorchAllocator {
    Default,
    Expandable,
}

/// One request.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Block {
    pub bytes: u64,
    pub stream: Order,
    pub kind: Kind,
    pub alignment: u64,
    pub tag: u64,
    pub heap: HeapId,
    pub rule: Rule,
    /// The code that asked for it, innermost call first.
    pub frames: Option<Rc<[Rc<str>]>>,
}

/// What the file says of the device, and of the allocator that served the job.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Recorded {
    /// The device's whole memory.
    pub total_bytes: Option<u64>,
    /// What the allocator held plus what the device had free, at the last refused request.
    pub available_bytes: Option<u64>,
    /// The bytes that PyTorch had reserved, from each event index on.
    pub reserved: Vec<(usize, u64)>,
    /// `None` unless it was one of PyTorch's.
    pub allocator: Option<TorchAllocator>,
    /// What the file lacks and what was assumed in its place, in sentences for the user.
    pub caveats: Vec<String>,
}

/// One device's workload. The readers guarantee that only live blocks are used and freed, and
/// that a heap other than the default is used only between its declaration and its release.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Trace {
    pub device: u32,
    pub events: Vec<Event>,
    pub blocks: Vec<Block>,
    /// The file's number for each stream.
    pub streams: Vec<u64>,
    /// Each heap's name, the default heap's first. It is empty if the file declares no heap.
    pub heaps: Vec<String>,
    pub graph_heaps: BTreeMap<HeapId, GraphHeap>,
    pub recorded: Recorded,
}

impl Trace {
    /// The index of the first event after the last successful allocation or wake. A request refused
    /// from there on is one that the job died of; it survived the earlier ones.
    pub fn fatal_from(&self) -> usize {
        let allocates = |event: &Event| matches!(event, Event::Allocate(_) | Event::Wake(..));
        self.events.iter().rposition(allocates).map_or(0, |at| at + 1)
    }

    /// The last request that the job died of, and its event's index.
    pub fn fatal_request(&self) -> Option<(&Block, usize)> {
        (self.fatal_from()..self.events.len()).rev().find_map(|at| match self.events[at] {
            Event::Refused(block) | Event::RefusedWake(_, block) => Some((self.block(block), at)),
            _ => None,
        })
    }

    /// The most bytes that the job needs at once, a request that it died of included, and the
    /// index of the first event at which it does.
    pub fn peak(&self) -> (u64, usize) {
        let fatal_from = self.fatal_from();
        let mut live = Live::new(self);
        let mut peak = (0, 0);
        for (at, &event) in self.events.iter().enumerate() {
            live.apply(event);
            let needed = match event {
                Event::Refused(block) | Event::RefusedWake(_, block) if at >= fatal_from => {
                    live.bytes.saturating_add(self.block(block).bytes)
                }
                _ => live.bytes,
            };
            if needed > peak.0 {
                peak = (needed, at);
            }
        }
        peak
    }

    /// The most that PyTorch reserved, if this is its snapshot.
    pub fn peak_reserved(&self) -> Option<u64> {
        self.recorded.reserved.iter().map(|&(_, bytes)| bytes).max()
    }

    pub fn block(&self, block: BlockId) -> &Block {
        &self.blocks[block as usize]
    }

    /// What the event at this index asks for, if it is a request.
    pub fn request_at(&self, at: usize) -> Option<&Block> {
        match self.events[at] {
            Event::Allocate(block) | Event::Refused(block) => Some(self.block(block)),
            Event::Wake(_, block) | Event::RefusedWake(_, block) => Some(self.block(block)),
            Event::Scratch(block) => Some(self.block(block)),
            _ => None,
        }
    }

    /// Gives each wake's block the size of what is then asleep.
    pub fn size_wakes(&mut self) {
        let (mut live, mut sizes) = (Live::new(self), Vec::new());
        for &event in &self.events {
            if let Event::Wake(heap, block) | Event::RefusedWake(heap, block) = event {
                let asleep = live.heaps_in(heap).iter().map(|heap| heap.asleep);
                sizes.push((block, asleep.sum()));
            }
            live.apply(event);
        }
        sizes.into_iter().for_each(|(block, bytes)| self.blocks[block as usize].bytes = bytes);
    }

    /// Whether any of it went through PyTorch's allocator interface.
    pub fn has_tensors(&self) -> bool {
        self.blocks.iter().any(|block| block.rule == Rule::Tensor)
            || self.graph_heaps.values().any(|&kind| kind == GraphHeap::PyTorch)
    }

    pub fn heap_name(&self, heap: HeapId) -> &str {
        self.heaps.get(heap as usize).map_or(heap::DEFAULT, String::as_str)
    }
}

/// Follows the bytes that the job holds, as it counts them.
pub struct Live<'a> {
    trace: &'a Trace,
    released: Vec<bool>,
    /// By `HeapId`.
    heaps: Vec<Sleeper>,
    next_block: BlockId,
    /// Requested bytes that are awake, and so need memory.
    pub bytes: u64,
}

/// A heap's bytes of the kinds that sleep.
#[derive(Clone, Default)]
struct Sleeper {
    awake: u64,
    asleep: u64,
    /// Its earlier blocks are asleep.
    first_awake: BlockId,
}

impl<'a> Live<'a> {
    pub fn new(trace: &'a Trace) -> Self {
        Self {
            trace,
            released: vec![false; trace.blocks.len()],
            heaps: vec![Sleeper::default(); trace.heaps.len().max(1)],
            next_block: 0,
            bytes: 0,
        }
    }

    pub fn apply(&mut self, event: Event) {
        match event {
            Event::Allocate(id) => {
                let bytes = self.trace.block(id).bytes;
                (self.bytes, self.next_block) = (self.bytes + bytes, id + 1);
                self.count_of(id).into_iter().for_each(|count| *count += bytes);
            }
            Event::Release(block) => {
                self.released[block as usize] = true;
                self.forget(block);
            }
            Event::Free(block, _) if self.is_released(block) => {}
            Event::Free(block, _) => self.forget(block),
            Event::Sleep { heap, .. } => {
                let first_awake = self.next_block;
                let fall = |heap: &mut Sleeper| {
                    let asleep = heap.asleep + heap.awake;
                    std::mem::replace(heap, Sleeper { awake: 0, asleep, first_awake }).awake
                };
                self.bytes -= self.heaps_in(heap).iter_mut().map(fall).sum::<u64>();
            }
            Event::Wake(heap, _) => {
                let wake = |heap: &mut Sleeper| {
                    let awake = heap.asleep + heap.awake;
                    std::mem::replace(heap, Sleeper { awake, ..Sleeper::default() }).asleep
                };
                self.bytes += self.heaps_in(heap).iter_mut().map(wake).sum::<u64>();
            }
            _ => {}
        }
    }

    pub fn is_released(&self, block: BlockId) -> bool {
        self.released[block as usize]
    }

    fn forget(&mut self, id: BlockId) {
        let bytes = self.trace.block(id).bytes;
        self.bytes -= if self.is_asleep(id) { 0 } else { bytes };
        self.count_of(id).into_iter().for_each(|count| *count -= bytes);
    }

    pub fn is_asleep(&self, id: BlockId) -> bool {
        let block = self.trace.block(id);
        block.kind.sleeps() && id < self.heaps[block.heap as usize].first_awake
    }

    /// The figure of its heap that a live block counts in, if it can sleep.
    fn count_of(&mut self, id: BlockId) -> Option<&mut u64> {
        let (block, is_asleep) = (self.trace.block(id), self.is_asleep(id));
        let heap = &mut self.heaps[block.heap as usize];
        block.kind.sleeps().then_some(if is_asleep { &mut heap.asleep } else { &mut heap.awake })
    }

    fn heaps_in(&mut self, heap: Option<HeapId>) -> &mut [Sleeper] {
        match heap {
            Some(heap) => std::slice::from_mut(&mut self.heaps[heap as usize]),
            None => &mut self.heaps,
        }
    }
}
