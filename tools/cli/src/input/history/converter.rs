//! Turns one device's entries into the calls that the job would make on the pool.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Context, Result};

use super::earlier::Earlier;
use super::gaps::Frees;
use super::segments::{self, GUESSED, NO_POOL, Segments};
use crate::heap;
use crate::input::builder::Builder;
use crate::input::records::{Action, Entry, Frames, PoolId};
use crate::size::show;
use crate::trace::{Block, BlockId, DEFAULT_HEAP, Event, GraphHeap, HeapId, Rule, TorchAllocator};

pub struct Converter<'a> {
    builder: Builder,
    frees: Frees,
    segments: &'a Segments,
    reserved_bytes: u64,
    /// By address: each block that is not yet reusable, and whether the job has let go of it.
    live: HashMap<u64, (BlockId, bool)>,
    /// The pools that are not known to have ended.
    heaps: HashMap<PoolId, HeapId>,
    /// The pools that a program named and a side stream used: graphs' or `MemPool`s.
    doubtful_pools: BTreeSet<PoolId>,
    /// The most that side streams gave back at once, of memory whose pool is unknown.
    most_unattributed: u64,
    unattributed: u64,
}

impl<'a> Converter<'a> {
    pub fn new(
        device: u32,
        allocator: Option<TorchAllocator>,
        frees: Frees,
        segments: &'a Segments,
    ) -> Self {
        let mut builder = Builder::new(device);
        builder.trace.recorded.allocator = allocator;
        Self {
            builder,
            frees,
            segments,
            reserved_bytes: 0,
            live: HashMap::new(),
            heaps: HashMap::new(),
            doubtful_pools: BTreeSet::new(),
            most_unattributed: 0,
            unattributed: 0,
        }
    }

    /// Makes what was there before the history: the ordinary blocks, then each pool.
    pub fn begin(&mut self, earlier: BTreeMap<u64, Earlier>) -> Result<()> {
        let at_first = &self.segments.at_first;
        let mut pools = BTreeMap::<(PoolId, u64), (u64, Vec<_>)>::new();
        for (range, owner) in at_first.iter() {
            let bytes = range.end - range.start;
            self.reserved_bytes += bytes;
            if let Some(pool) = owner.pool.filter(|&pool| pool != NO_POOL && owner.stream != 0) {
                pools.entry((pool, owner.stream)).or_default().0 += bytes;
            }
        }
        self.note_reserved();
        let count = earlier.len();
        let bytes = earlier.values().fold(0, |sum: u64, block| sum.saturating_add(block.bytes));
        for (address, block) in earlier {
            let pool = at_first.get(&address).and_then(|owner| owner.pool).unwrap_or(NO_POOL);
            match pools.get_mut(&(pool, block.stream)) {
                Some((_, blocks)) => blocks.push((address, block)),
                None => self.allocate_earlier(address, &block, pool)?,
            }
        }
        let has_graphs = !pools.is_empty();
        for ((pool, stream), (mut scratch, blocks)) in pools {
            for (address, block) in blocks {
                scratch = scratch.saturating_sub(block.bytes);
                self.allocate_earlier(address, &block, pool)?;
            }
            let request = self.request(scratch, stream, pool, &Frames::default())?;
            self.builder.scratch(request)?;
            self.builder.end_capture()?;
        }
        if count > 0 || (self.reserved_bytes > 0 && self.segments.is_complete) {
            let graphs = " Graphs from before it keep all that PyTorch had reserved for them.";
            self.builder.caveat(format!(
                "The history begins in the middle of the job, with {} live: recording began late, \
                 or max_entries dropped its start. Any earlier peak is missing.{}",
                show(bytes),
                if has_graphs { graphs } else { "" }
            ));
        }
        Ok(())
    }

    fn allocate_earlier(&mut self, address: u64, block: &Earlier, pool: PoolId) -> Result<()> {
        let request = self.request(block.bytes, block.stream, pool, &block.frames)?;
        self.allocate(address, request)?;
        if block.released { self.release(address) } else { Ok(()) }
    }

    pub fn entry(&mut self, history: &[Entry], at: usize) -> Result<()> {
        let (entry, pool) = (&history[at], self.segments.pools[at]);
        let address = || entry.addr.context("it has no addr");
        let completes =
            |next: &Entry| next.action == Action::FreeCompleted && next.addr == entry.addr;
        match entry.action {
            Action::Allocate => {
                self.unattributed = 0;
                let pool = pool.unwrap_or(NO_POOL);
                let request = self.request(entry.size, entry.stream, pool, &entry.frames)?;
                self.allocate(address()?, request)
            }
            Action::FreeRequested if self.frees == Frees::OnlyRequested => self.free(address()?),
            Action::FreeRequested if history.get(at + 1).is_some_and(completes) => Ok(()),
            Action::FreeRequested => self.release(address()?),
            Action::FreeCompleted => self.free(address()?),
            Action::OutOfMemory => self.refuse(entry),
            Action::SegmentAllocate | Action::SegmentMap => {
                self.reserved_bytes = self.reserved_bytes.saturating_add(entry.size);
                self.note_reserved();
                Ok(())
            }
            Action::SegmentFree | Action::SegmentUnmap => {
                self.reserved_bytes = self.reserved_bytes.saturating_sub(entry.size);
                self.note_reserved();
                self.give_back(entry, pool, history.get(at + 1))
            }
            Action::Other => Ok(()),
        }
    }

    pub fn finish(mut self) -> Result<Builder> {
        self.builder.end_capture()?;
        if !self.segments.is_complete {
            self.builder.caveat(
                "The history lacks some \"segment_\" entries, so what PyTorch reserved is unknown, \
                 and calls of empty_cache may be missing.",
            );
        }
        if let Some(&pool) = self.doubtful_pools.first() {
            self.builder.caveat(format!(
                "A snapshot does not tell a pool that graphs share from a MemPool on a side \
                 stream. Each, such as {}, is replayed as graphs', which keeps its idle memory.",
                heap::pool_name(pool)
            ));
        }
        // Less than this is within the error of a prediction.
        if self.most_unattributed > self.builder.trace.peak().0 / 50 {
            self.builder.caveat(format!(
                "This PyTorch does not name the pool of memory that it has given back. Up to {} of \
                 that, on side streams, may have belonged to graphs that were destroyed. The job's \
                 need may be off by that much.",
                show(self.most_unattributed)
            ));
        }
        let maybe_ended = self.bytes_of_deserted_pools();
        if maybe_ended > self.builder.trace.peak().0 / 50 {
            self.builder.caveat(format!(
                "A snapshot does not show when a graph or a MemPool is destroyed, so pools with no \
                 tensor left keep their memory here. If they were gone by the job's peak, it may \
                 need about {} less.",
                show(maybe_ended)
            ));
        }
        Ok(self.builder)
    }

    /// The summed peaks of the pools that are not known to have ended, but that lost their last
    /// tensor before the ordinary tensors peaked.
    fn bytes_of_deserted_pools(&self) -> u64 {
        #[derive(Default)]
        struct Usage {
            live: u64,
            peak: u64,
            peak_at: usize,
            last_at: usize,
        }
        if self.heaps.is_empty() {
            return 0;
        }
        let trace = &self.builder.trace;
        let mut heaps = HashMap::<HeapId, Usage>::new();
        for (at, &event) in trace.events.iter().enumerate() {
            let (Event::Allocate(id) | Event::Free(id, _)) = event else { continue };
            let &Block { heap, bytes, .. } = trace.block(id);
            let usage = heaps.entry(heap).or_default();
            usage.last_at = at;
            usage.live = match event {
                Event::Allocate(_) => usage.live.saturating_add(bytes),
                _ => usage.live.saturating_sub(bytes),
            };
            if usage.live > usage.peak {
                (usage.peak, usage.peak_at) = (usage.live, at);
            }
        }
        let peak_at = heaps.get(&DEFAULT_HEAP).map_or(0, |usage| usage.peak_at);
        let pools = self.heaps.values().filter_map(|heap| heaps.get(heap));
        let deserted = pools.filter(|usage| usage.live == 0 && usage.last_at < peak_at);
        deserted.fold(0, |sum, usage| sum.saturating_add(usage.peak))
    }

    /// PyTorch gives memory back in `empty_cache`, and a pool's only once that pool has ended.
    fn give_back(
        &mut self,
        entry: &Entry,
        pool: Option<PoolId>,
        next: Option<&Entry>,
    ) -> Result<()> {
        // Under vmmpool these entries tell of the pool's own moves, not of the job.
        if self.builder.trace.recorded.allocator.is_none() {
            return Ok(());
        }
        self.builder.end_capture()?;
        if pool.is_none_or(|pool| pool.0 == GUESSED) && entry.stream != 0 {
            self.unattributed = self.unattributed.saturating_add(entry.size);
            self.most_unattributed = self.most_unattributed.max(self.unattributed);
        }
        if let Some(heap) = pool.and_then(|pool| self.heaps.remove(&pool)) {
            self.builder.push(Event::ReleaseHeap(heap))?;
        }
        // Before a failure it was the allocator that emptied its cache.
        match next {
            Some(next) if segments::unreserves(next) || next.action == Action::OutOfMemory => {
                Ok(())
            }
            _ => self.empty_cache(),
        }
    }

    fn empty_cache(&mut self) -> Result<()> {
        if self.builder.trace.events.last().is_none_or(|&last| last == Event::Trim(0)) {
            return Ok(());
        }
        self.builder.push(Event::Trim(0))
    }

    fn refuse(&mut self, entry: &Entry) -> Result<()> {
        // The entry has no address to find a pool by, but a capture's requests are its pool's.
        let stream = self.builder.stream(entry.stream)?;
        let capturing = self.builder.open_graph().filter(|_| self.builder.is_capturing(stream));
        let of_capture = self.heaps.iter().find(|&(_, &heap)| Some(heap.into()) == capturing);
        let pool = of_capture.map(|(&pool, _)| pool).or(entry.pool_id).unwrap_or(NO_POOL);
        let request = self.request(entry.size, entry.stream, pool, &entry.frames)?;
        let free = entry.device_free.filter(|_| self.segments.is_complete);
        self.builder.trace.recorded.available_bytes =
            free.map(|free| free.saturating_add(self.reserved_bytes));
        self.builder.refuse(request)
    }

    /// Describes a request, and begins or ends a capture for it.
    fn request(&mut self, bytes: u64, stream: u64, pool: PoolId, frames: &Frames) -> Result<Block> {
        let (stream, heap) = (self.builder.stream(stream)?, self.heap(pool)?);
        // The default stream cannot be captured, so a pool that it uses is a `MemPool`.
        if heap == DEFAULT_HEAP || stream == 0 {
            self.builder.end_capture()?;
        } else {
            if self.builder.open_graph() != Some(heap.into()) {
                // `torch.cuda.graph` does so, which leaves no entry if nothing was idle.
                self.empty_cache()?;
            }
            self.builder.capture(stream, heap.into())?;
            // A graph's own pool has its number first.
            self.doubtful_pools.extend(Some(pool).filter(|pool| pool.0 == 0));
        }
        let (stream, frames) = (Some(stream), frames.0.clone());
        Ok(Block { bytes, stream, heap, rule: Rule::Tensor, frames, ..Block::default() })
    }

    fn heap(&mut self, pool: PoolId) -> Result<HeapId> {
        if pool == NO_POOL {
            return Ok(DEFAULT_HEAP);
        }
        if !self.heaps.contains_key(&pool) {
            let name = match pool {
                (GUESSED, number) => format!("unnamed graph pool {number}"),
                _ => heap::pool_name(pool),
            };
            let heap = self.builder.declare_graph_heap(&name, GraphHeap::PyTorch)?;
            self.heaps.insert(pool, heap);
        }
        Ok(self.heaps[&pool])
    }

    fn allocate(&mut self, address: u64, block: Block) -> Result<()> {
        // Where the history has a gap, a reused address implies a free.
        self.free(address)?;
        self.live.insert(address, (self.builder.allocate(block)?, false));
        Ok(())
    }

    fn release(&mut self, address: u64) -> Result<()> {
        let Some((block, released @ false)) = self.live.get_mut(&address) else { return Ok(()) };
        *released = true;
        self.builder.push(Event::Release(*block))
    }

    fn free(&mut self, address: u64) -> Result<()> {
        let Some((block, _)) = self.live.remove(&address) else { return Ok(()) };
        let &Block { stream, heap, .. } = self.builder.trace.block(block);
        // A capture seldom drops an ordinary tensor, and the code between two captures often does.
        if heap == DEFAULT_HEAP {
            self.builder.end_capture()?;
        }
        self.builder.push(Event::Free(block, stream))
    }

    fn note_reserved(&mut self) {
        let trace = &mut self.builder.trace;
        if self.segments.is_complete {
            trace.recorded.reserved.push((trace.events.len(), self.reserved_bytes.min(1 << 60)));
        }
    }
}
