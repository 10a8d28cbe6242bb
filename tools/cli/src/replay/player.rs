//! Plays a trace's events on the current device, doing the job's part: its work and its waits.

use std::collections::{HashMap, HashSet};
use std::time::Instant;

use anyhow::{Context, Result};
use cudasim_api::{Cuda, Event as CudaEvent, Stream};
use serde::{Deserialize, Serialize};

use super::Allocator;
use super::captures::Captures;
use crate::trace::{BlockId, Event, Live, Order, Rule, StreamId, Trace};

/// How a replay went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Run {
    /// The index of the event whose request did not fit. The replay ends there.
    pub failed_at: Option<usize>,
    /// Requests that were refused when recorded, and are served now.
    pub served_refusals: u64,
    /// The median time of an allocation or a free, less that of reading the clock.
    pub operation_ns: u64,
    /// Only the stand-in counts these.
    pub driver: Option<DriverCounts>,
}

/// What the allocator asked of the stand-in.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct DriverCounts {
    pub peak_held_bytes: u64,
    /// The cost model's time for the memory calls.
    pub modelled_ms: f64,
    /// Synchronizing calls.
    pub host_stalls: u64,
    pub memory_calls: u64,
    /// `None` unless the replay got through at least two steps.
    pub last_step_memory_calls: Option<u64>,
}

/// The state right after an event.
pub struct Moment<'a> {
    pub at: usize,
    /// The event's request did not fit, and the replay ends.
    pub failed: bool,
    pub live: &'a Live<'a>,
    /// Each block's address, or 0 while it has none.
    pub addresses: &'a [u64],
}

/// Replays `trace`, and calls `watch` after each event.
pub fn play(
    cuda: &Cuda,
    allocator: &mut impl Allocator,
    trace: &Trace,
    register_streams: bool,
    mut watch: impl FnMut(Moment) -> Result<()>,
) -> Result<Run> {
    let mut player = Player::new(cuda, allocator, trace)?;
    if register_streams {
        player.register_streams()?;
    }
    let fatal_from = trace.fatal_from();
    let mut live = Live::new(trace);
    let mut run = Run::default();
    for (at, &event) in trace.events.iter().enumerate() {
        let served = match event {
            // The job went on with the heap asleep.
            Event::RefusedWake(..) if at < fatal_from => false,
            _ => player.event(event, &live).with_context(|| format!("event {}", at + 1))?,
        };
        let was_served = matches!(event, Event::Allocate(_) | Event::Wake(..) | Event::Scratch(_));
        let failed = !served && (at >= fatal_from || was_served);
        if served {
            live.apply(event);
        }
        watch(Moment { at, failed, live: &live, addresses: &player.addresses })?;
        if failed {
            run.failed_at = Some(at);
            break;
        }
        if let (Event::Refused(block), true) = (event, served) {
            // The job never had this block, so nothing later frees it.
            player.free(block, trace.block(block).stream)?;
            run.served_refusals += 1;
        }
    }
    player.end_capture()?;
    run.operation_ns = median(player.times).saturating_sub(clock_cost());
    run.driver = cuda.sim().map(|sim| sim.counts()).map(|counts| DriverCounts {
        peak_held_bytes: counts.peak_held_bytes,
        modelled_ms: counts.modelled_memory_us / 1000.0,
        host_stalls: counts.synchronizations.saturating_sub(player.waits),
        memory_calls: counts.memory_calls,
        last_step_memory_calls: (player.steps >= 2 && run.failed_at.is_none())
            .then(|| counts.memory_calls - player.calls_before_step),
    });
    Ok(run)
}

struct Player<'a, A> {
    cuda: &'a Cuda,
    allocator: &'a mut A,
    trace: &'a Trace,
    streams: Vec<Stream>,
    addresses: Vec<u64>,
    /// Whether another stream than its own will use or free the block.
    travels: Vec<bool>,
    /// Marks the first write of each live block that travels. A trace omits the job's own
    /// events, so the player supplies the least order that makes the job correct.
    written: HashMap<BlockId, CudaEvent>,
    /// A file does not say which streams went on using a released block, so this one stands for them.
    late_stream: StreamId,
    /// Marks the end of that stream's work on each block between its `Release` and its `Free`.
    late_work: HashMap<BlockId, CudaEvent>,
    captures: Captures<'a>,
    times: Vec<u32>,
    /// The job's own synchronizing calls.
    waits: u64,
    steps: u64,
    calls_before_step: u64,
}

impl<'a, A: Allocator> Player<'a, A> {
    fn new(cuda: &'a Cuda, allocator: &'a mut A, trace: &'a Trace) -> Result<Self> {
        let mut streams = vec![Stream::NULL];
        for _ in 1..trace.streams.len() {
            streams.push(cuda.stream_create()?);
        }
        let late_stream = streams.len() as StreamId;
        if trace.events.iter().any(|event| matches!(event, Event::Release(_))) {
            streams.push(cuda.stream_create()?);
        }
        let mut travels = vec![false; trace.blocks.len()];
        for event in &trace.events {
            if let &(Event::Use(block, stream) | Event::Free(block, Some(stream))) = event {
                travels[block as usize] |= stream != home(trace, block);
            } else if let &Event::Release(block) = event {
                travels[block as usize] = true;
            }
        }
        Ok(Self {
            cuda,
            allocator,
            trace,
            streams,
            addresses: vec![0; trace.blocks.len()],
            travels,
            written: HashMap::new(),
            late_stream,
            late_work: HashMap::new(),
            captures: Captures::new(cuda),
            times: Vec::with_capacity(trace.events.len()),
            waits: 0,
            steps: 0,
            calls_before_step: 0,
        })
    }

    /// A stream that captures may not be registered, and the pool registers those of tensors itself.
    fn register_streams(&mut self) -> Result<()> {
        if self.trace.blocks.iter().all(|block| block.rule == Rule::Tensor) {
            return Ok(());
        }
        let capturing = self.trace.events.iter().filter_map(|event| match *event {
            Event::Capture(stream, _) => Some(stream),
            _ => None,
        });
        let capturing: HashSet<_> = capturing.collect();
        let mut others = (0..).zip(&self.streams).filter(|(id, _)| !capturing.contains(id));
        others.try_for_each(|(_, &stream)| self.allocator.register_stream(stream))
    }

    /// False if the event is a request that did not fit.
    fn event(&mut self, event: Event, live: &Live) -> Result<bool> {
        match event {
            Event::Allocate(block) | Event::Refused(block) => return self.allocate(block),
            Event::Use(block, stream) if live.is_asleep(block) => {
                let (address, stream) = (self.addresses[block as usize], stream as usize);
                self.allocator.record_stream(address, self.streams[stream])?;
            }
            Event::Use(block, stream) => self.use_on(block, stream)?,
            Event::Release(block) => self.release(block)?,
            Event::Free(block, _) if live.is_released(block) => self.finish_late_work(block)?,
            Event::Free(block, order) => self.free(block, order)?,
            Event::Synchronize(order) => {
                self.waits += 1;
                match self.handle(order) {
                    Some(stream) => self.cuda.stream_synchronize(stream)?,
                    None => self.cuda.synchronize()?,
                }
            }
            Event::Trim(keep_bytes) => self.allocator.trim(keep_bytes)?,
            Event::Limit(bytes) => self.allocator.set_limit(bytes)?,
            Event::DeclareHeap(heap) => {
                let graphs = self.trace.graph_heaps.get(&heap).copied();
                self.allocator.declare_heap(self.trace.heap_name(heap), graphs)?;
            }
            Event::Capture(stream, graph) => {
                if !self.captures.is_open() {
                    // In a capture the player can supply no order with earlier work.
                    self.waits += 1;
                    self.cuda.synchronize()?;
                    self.allocator.set_capturing(true)?;
                }
                self.captures.add(self.streams[stream as usize], graph)?;
            }
            Event::EndCapture => self.end_capture()?,
            Event::DestroyGraph(graph) => self.captures.destroy(graph)?,
            Event::Scratch(block) => {
                if !self.allocate(block)? {
                    return Ok(false);
                }
                self.free(block, self.trace.block(block).stream)?;
            }
            Event::LimitHeap(heap, bytes) => self.allocator.set_heap_limit(heap, bytes)?,
            Event::ReleaseHeap(heap) => self.allocator.release_heap(heap)?,
            Event::Sleep { heap, discards } => self.allocator.sleep(heap, discards)?,
            Event::Wake(heap, _) | Event::RefusedWake(heap, _) => return self.allocator.wake(heap),
            Event::Step => {
                self.steps += 1;
                self.calls_before_step = self.cuda.sim().map_or(0, |sim| sim.counts().memory_calls);
            }
        }
        Ok(true)
    }

    fn allocate(&mut self, id: BlockId) -> Result<bool> {
        let block = self.trace.block(id);
        let order = self.handle(block.stream);
        let Some(address) = self.timed(|allocator| allocator.allocate(block, order))? else {
            return Ok(false);
        };
        self.addresses[id as usize] = address;
        if self.captures.is_open() {
            // The graph is never launched, so it needs no work.
            return Ok(true);
        }
        let (stream, bytes) = (order.unwrap_or(Stream::NULL), block.bytes as usize);
        match self.cuda.sim() {
            Some(sim) => sim.write(stream, address, bytes)?,
            None => self.cuda.memset_async(address, 0, bytes, stream)?,
        }
        if self.travels[id as usize] {
            let event = self.cuda.event_create()?;
            self.cuda.event_record(event, stream)?;
            self.written.insert(id, event);
        }
        if let Some(sim) = self.cuda.sim() {
            sim.advance(1);
        }
        Ok(true)
    }

    fn use_on(&mut self, block: BlockId, stream: StreamId) -> Result<()> {
        self.follow_first_write(block, stream)?;
        let (address, stream) = (self.addresses[block as usize], self.streams[stream as usize]);
        if self.captures.is_open() {
            return self.allocator.record_stream(address, stream);
        }
        let bytes = self.trace.block(block).bytes as usize;
        // Reads, so that two users need no order between them. Either would race with the write
        // of the memory's next owner.
        match self.cuda.sim() {
            Some(sim) => sim.read(stream, address, bytes)?,
            None => self.cuda.memset_async(address, 0, bytes, stream)?,
        }
        self.allocator.record_stream(address, stream)
    }

    /// Frees a block that another stream still uses. As in a real run, the allocator may wait for it.
    fn release(&mut self, block: BlockId) -> Result<()> {
        self.use_on(block, self.late_stream)?;
        self.free(block, self.trace.block(block).stream)?;
        let event = self.cuda.event_create()?;
        self.cuda.event_record(event, self.streams[self.late_stream as usize])?;
        self.late_work.insert(block, event);
        Ok(())
    }

    fn finish_late_work(&mut self, block: BlockId) -> Result<()> {
        let Some(event) = self.late_work.remove(&block) else { return Ok(()) };
        self.waits += 1;
        self.cuda.event_synchronize(event)?;
        Ok(self.cuda.event_destroy(event)?)
    }

    fn end_capture(&mut self) -> Result<()> {
        if self.captures.is_open() {
            self.captures.end()?;
            self.allocator.set_capturing(false)?;
        }
        Ok(())
    }

    fn free(&mut self, block: BlockId, order: Order) -> Result<()> {
        if let Some(stream) = order {
            self.follow_first_write(block, stream)?;
        }
        if self.travels[block as usize]
            && let Some(event) = self.written.remove(&block)
        {
            self.cuda.event_destroy(event)?;
        }
        let (address, order) =
            (std::mem::take(&mut self.addresses[block as usize]), self.handle(order));
        self.timed(|allocator| allocator.free(address, order))
    }

    fn follow_first_write(&self, block: BlockId, stream: StreamId) -> Result<()> {
        if stream != home(self.trace, block)
            && !self.captures.is_open()
            && let Some(&written) = self.written.get(&block)
        {
            self.cuda.stream_wait_event(self.streams[stream as usize], written)?;
        }
        Ok(())
    }

    fn handle(&self, order: Order) -> Option<Stream> {
        order.map(|stream| self.streams[stream as usize])
    }

    fn timed<T>(&mut self, call: impl FnOnce(&mut A) -> T) -> T {
        let start = Instant::now();
        let result = call(self.allocator);
        self.times.push(nanoseconds_since(start));
        result
    }
}

/// The stream that first writes a block.
fn home(trace: &Trace, block: BlockId) -> StreamId {
    trace.block(block).stream.unwrap_or(0)
}

fn nanoseconds_since(start: Instant) -> u32 {
    start.elapsed().as_nanos().try_into().unwrap_or(u32::MAX)
}

fn clock_cost() -> u64 {
    median((0..1001).map(|_| nanoseconds_since(Instant::now())).collect())
}

fn median(mut times: Vec<u32>) -> u64 {
    let middle = times.len() / 2;
    if times.is_empty() { 0 } else { (*times.select_nth_unstable(middle).1).into() }
}
