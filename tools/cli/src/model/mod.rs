//! A model of PyTorch's allocators, since the command ships without PyTorch.
//! `make check-model` compares it with the real ones.

mod memory;

use std::collections::{BTreeMap, HashMap, HashSet, VecDeque};

use anyhow::Result;

use crate::replay;
use crate::size::MAX_DEVICE;
use crate::trace::{BlockId, DEFAULT_HEAP, Event, HeapId, StreamId, TorchAllocator, Trace};
use memory::{Address, Memory};

/// The most that the allocator reserves on a device of `capacity`, or `None` if the job does not
/// fit. Work completes `lag` allocations late, as in a replay.
pub fn peak_reserved(
    trace: &Trace,
    allocator: TorchAllocator,
    capacity: u64,
    lag: u64,
) -> Option<u64> {
    let mut model = Model {
        trace,
        memory: Memory::new(allocator, capacity),
        peak: 0,
        addresses: vec![None; trace.blocks.len()],
        written_at: vec![0; trace.blocks.len()],
        users: HashMap::new(),
        streams: vec![Stream::default(); trace.streams.len()],
        released: HashSet::new(),
        ended_pools: HashSet::new(),
        is_capturing: false,
        now: 0,
        lag,
    };
    let fatal_from = trace.fatal_from();
    for (at, &event) in trace.events.iter().enumerate() {
        let may_fail = matches!(event, Event::Refused(_)) && at < fatal_from;
        if !model.event(event) && !may_fail {
            return None;
        }
    }
    Some(model.peak)
}

/// The smallest device that the job fits under this allocator, found as for the pool. It is more
/// than `device` if that one does not fit.
pub fn smallest_device(
    trace: &Trace,
    allocator: TorchAllocator,
    device: Option<u64>,
    lag: u64,
) -> Result<Option<u64>> {
    let roomy = |trace: &Trace| peak_reserved(trace, allocator, MAX_DEVICE, lag);
    let Some(guess) = roomy(replay::opening(trace).as_ref().unwrap_or(trace)) else {
        return Ok(None);
    };
    let fits =
        |trace: &Trace, capacity| Ok(peak_reserved(trace, allocator, capacity, lag).is_some());
    Ok(replay::smallest_device_for(trace, 0, guess, device, fits)?.or_else(|| roomy(trace)))
}

#[derive(Clone, Default)]
struct Stream {
    /// When the work that it has been given completes.
    idle_at: u64,
    /// The freed blocks that wait for it, each with the time at which it is done with them.
    awaited_by: VecDeque<(u64, BlockId)>,
    /// The streams whose blocks it has used, each with the time at which the last is written.
    follows: BTreeMap<StreamId, u64>,
}

struct Model<'a> {
    trace: &'a Trace,
    memory: Memory,
    peak: u64,
    addresses: Vec<Option<Address>>,
    /// When each block's first write completes.
    written_at: Vec<u64>,
    /// The other streams that a block has yet to wait for.
    users: HashMap<BlockId, Vec<StreamId>>,
    streams: Vec<Stream>,
    /// The blocks between their `Release` and their `Free`.
    released: HashSet<BlockId>,
    ended_pools: HashSet<HeapId>,
    is_capturing: bool,
    /// Counts allocations.
    now: u64,
    lag: u64,
}

impl Model<'_> {
    /// False if the event is a request that does not fit.
    fn event(&mut self, event: Event) -> bool {
        match event {
            Event::Allocate(block) => return self.allocate(block),
            Event::Refused(block) | Event::Scratch(block) => {
                let is_served = self.allocate(block);
                self.reuse(block);
                return is_served;
            }
            Event::Use(block, stream) => self.use_on(block, stream),
            Event::Release(block) => _ = self.released.insert(block),
            Event::Free(block, order) => self.free(block, order),
            Event::Synchronize(Some(stream)) => self.synchronize(stream),
            Event::Synchronize(None) => self.finish_each(u64::MAX),
            Event::Trim(_) => self.empty_cache(),
            Event::ReleaseHeap(heap) => _ = self.ended_pools.insert(heap),
            Event::Capture(..) | Event::EndCapture => {
                self.is_capturing = event != Event::EndCapture
            }
            _ => {}
        }
        true
    }

    fn allocate(&mut self, id: BlockId) -> bool {
        self.finish_each(self.now);
        let block = self.trace.block(id);
        let is_pool = self.trace.graph_heaps.contains_key(&block.heap);
        let (heap, stream) = (if is_pool { block.heap } else { DEFAULT_HEAP }, self.home(id));
        let mut address = self.memory.allocate(block.bytes, heap, stream);
        if address.is_none() && !self.is_capturing {
            self.empty_cache();
            address = self.memory.allocate(block.bytes, heap, stream);
        }
        self.addresses[id as usize] = address;
        self.peak = self.peak.max(self.memory.reserved);
        self.use_on(id, stream);
        self.written_at[id as usize] = self.streams[stream as usize].idle_at;
        self.now += 1;
        address.is_some()
    }

    fn home(&self, block: BlockId) -> StreamId {
        self.trace.block(block).stream.unwrap_or(0)
    }

    fn use_on(&mut self, block: BlockId, stream: StreamId) {
        self.streams[stream as usize].idle_at = self.now.saturating_add(self.lag);
        let home = self.home(block);
        if stream != home {
            let followed = self.streams[stream as usize].follows.entry(home).or_default();
            *followed = self.written_at[block as usize].max(*followed);
            let users = self.users.entry(block).or_default();
            if !users.contains(&stream) {
                users.push(stream);
            }
        }
    }

    fn free(&mut self, block: BlockId, order: Option<StreamId>) {
        match order {
            Some(stream) if stream != self.home(block) => self.use_on(block, stream),
            Some(_) => {}
            None => self.finish_each(u64::MAX),
        }
        self.released.remove(&block);
        let Some(users) = self.users.get(&block) else { return self.reuse(block) };
        for &user in users {
            let stream = &mut self.streams[user as usize];
            stream.awaited_by.push_back((stream.idle_at, block));
        }
    }

    fn reuse(&mut self, block: BlockId) {
        if let Some(address) = self.addresses[block as usize].take() {
            self.memory.free(address);
        }
    }

    /// Completes the stream's work, and the work that this had to wait for.
    fn synchronize(&mut self, id: StreamId) {
        self.finish(id, u64::MAX);
        for (other, time) in std::mem::take(&mut self.streams[id as usize].follows) {
            self.finish(other, time);
        }
    }

    /// Completes the stream's work that is due by `time`.
    fn finish(&mut self, id: StreamId, time: u64) {
        let stream = &mut self.streams[id as usize];
        if stream.idle_at <= time {
            stream.idle_at = 0;
        }
        let due = stream.awaited_by.iter().take_while(|&&(done_at, _)| done_at <= time).count();
        for (_, block) in stream.awaited_by.drain(..due).collect::<Vec<_>>() {
            let users = self.users.entry(block).or_default();
            users.retain(|&user| user != id);
            if users.is_empty() {
                self.users.remove(&block);
                self.reuse(block);
            }
        }
    }

    fn finish_each(&mut self, time: u64) {
        if time == u64::MAX || !self.users.is_empty() {
            (0..self.streams.len()).for_each(|stream| self.finish(stream as StreamId, time));
        }
    }

    /// Waits for every freed block, and gives back what is idle outside the living pools.
    fn empty_cache(&mut self) {
        self.finish_each(u64::MAX);
        std::mem::take(&mut self.released).into_iter().for_each(|block| self.reuse(block));
        self.memory.release(|heap| heap == DEFAULT_HEAP || self.ended_pools.contains(&heap));
    }
}
