//! The library and the stand-in, loaded, with the steps that most tests are made of.

use cudasim_api::{CaptureMode, Context, Cuda, Graph, GraphExec, Sim, Stream};

use super::api::{Outcome, Pool, Stats};
use super::{Backend, Kind, MIB, Options, process};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Block {
    pub address: u64,
    pub size: u64,
}

impl Block {
    pub fn end(self) -> u64 {
        self.address + self.size
    }

    pub fn overlaps(self, other: Self) -> bool {
        self.address < other.end() && other.address < self.end()
    }

    /// A few bytes at each end and in every possible page: filling gigabytes would be slow.
    fn samples(self) -> impl Iterator<Item = (u64, usize)> {
        let length = self.size.min(16);
        let last = self.end() - length;
        let starts = (self.address..last).step_by(2 * MIB as usize).chain([last]);
        starts.map(move |start| (start, length as usize))
    }
}

/// A captured graph and its executable.
#[derive(Clone, Copy)]
pub struct Replay {
    pub graph: Graph,
    pub exec: GraphExec,
}

pub struct Rig {
    pub pool: Pool,
    pub cuda: Cuda,
    pub sim: Sim,
    pub backend: Backend,
    /// Whether `stream` gives registered streams.
    pub registered: bool,
}

impl Rig {
    pub fn open(backend: Backend, registered: bool, cold: bool) -> Self {
        let cuda = Cuda::open(process::driver()).expect("run `make sim`");
        if !cold {
            cuda.use_device(0).unwrap();
        }
        let sim = *cuda.sim().unwrap();
        Self { pool: Pool::open(&process::library()), cuda, sim, backend, registered }
    }

    pub fn options(&self) -> Options {
        Options::of(self.backend.kind())
    }

    /// Registers a stream, if this case is on registered ones.
    #[track_caller]
    pub fn adopt(&self, stream: Stream) -> Stream {
        if self.registered {
            self.pool.register(stream).unwrap();
        }
        stream
    }

    /// A stream of the current device that is never registered, so it may be captured.
    pub fn plain_stream(&self) -> Stream {
        self.cuda.stream_create().unwrap()
    }

    #[track_caller]
    pub fn stream(&self) -> Stream {
        self.adopt(self.plain_stream())
    }

    pub fn streams<const N: usize>(&self) -> [Stream; N] {
        std::array::from_fn(|_| self.stream())
    }

    /// Destroys what `stream` gave.
    #[track_caller]
    pub fn destroy(&self, stream: Stream) {
        if self.registered {
            self.pool.unregister(stream).unwrap();
        }
        self.cuda.stream_destroy(stream).unwrap();
    }

    pub fn with_device<T>(&self, device: i32, body: impl FnOnce() -> T) -> T {
        self.with_context(self.cuda.primary_retain(device).unwrap(), body)
    }

    pub fn with_context<T>(&self, context: Context, body: impl FnOnce() -> T) -> T {
        let before = self.cuda.current().unwrap();
        self.cuda.set_current(context).unwrap();
        let result = body();
        assert_eq!(self.cuda.current().unwrap(), context, "the caller's context changed");
        self.cuda.set_current(before).unwrap();
        result
    }

    pub fn try_malloc_ex(&self, size: u64, stream: Stream, options: Options) -> Outcome<Block> {
        let address = self.pool.malloc_ex(size, stream, Some(&options))?;
        assert_eq!(address % options.alignment.max(512), 0);
        Ok(Block { address, size })
    }

    pub fn try_malloc(&self, size: u64, stream: Stream) -> Outcome<Block> {
        if self.backend.kind() != Kind::Device {
            return self.try_malloc_ex(size, stream, self.options());
        }
        let address = self.pool.malloc(size, stream)?;
        assert_eq!(address % 512, 0);
        Ok(Block { address, size })
    }

    /// A new block, which the stream then writes all over.
    #[track_caller]
    pub fn malloc(&self, size: u64, stream: Stream) -> Block {
        let block = self.try_malloc(size, stream).unwrap();
        self.write(block, stream);
        block
    }

    /// The same, stream-bound.
    #[track_caller]
    pub fn malloc_bound(&self, size: u64, stream: Stream) -> Block {
        let block = self.try_malloc_ex(size, stream, self.options().bound()).unwrap();
        self.write(block, stream);
        block
    }

    /// Device 0's heaps of these names.
    #[track_caller]
    pub fn heaps<const N: usize>(&self, names: [&str; N]) -> [u64; N] {
        names.map(|name| self.pool.heap_get(0, name).unwrap())
    }

    /// A new graph heap of device 0.
    #[track_caller]
    pub fn graph_heap(&self) -> u64 {
        self.pool.graph_heap_create(0).unwrap()
    }

    pub fn try_malloc_in(&self, heap: u64, size: u64, stream: Stream) -> Outcome<Block> {
        self.try_malloc_ex(size, stream, self.options().in_heap(heap))
    }

    /// `malloc` in a heap.
    #[track_caller]
    pub fn malloc_in(&self, heap: u64, size: u64, stream: Stream) -> Block {
        let block = self.try_malloc_in(heap, size, stream).unwrap();
        self.write(block, stream);
        block
    }

    /// `churn` in a heap.
    #[track_caller]
    pub fn churn_in(&self, heap: u64, size: u64, stream: Stream) -> Block {
        let block = self.malloc_in(heap, size, stream);
        self.free(block, stream);
        block
    }

    #[track_caller]
    pub fn heap_stats(&self, heap: u64) -> Stats {
        self.pool.heap_stats(heap).unwrap()
    }

    #[track_caller]
    pub fn malloc_sync(&self, size: u64) -> Block {
        if self.backend.kind() != Kind::Device {
            return self.try_malloc_ex(size, Stream::NULL, self.options().sync()).unwrap();
        }
        Block { address: self.pool.malloc_sync(size).unwrap(), size }
    }

    pub fn malloc_many(&self, count: usize, size: u64, stream: Stream) -> Vec<Block> {
        (0..count).map(|_| self.malloc(size, stream)).collect()
    }

    #[track_caller]
    pub fn free(&self, block: Block, stream: Stream) {
        self.pool.free(block.address, stream).unwrap();
    }

    #[track_caller]
    pub fn free_all(&self, blocks: impl IntoIterator<Item = Block>, stream: Stream) {
        for block in blocks {
            self.free(block, stream);
        }
    }

    /// Allocates, writes and frees: the block is free, with work pending on it.
    #[track_caller]
    pub fn churn(&self, size: u64, stream: Stream) -> Block {
        let block = self.malloc(size, stream);
        self.free(block, stream);
        block
    }

    /// Allocates `count` blocks and frees every other one. Gives the rest, each marked with 1.
    pub fn fragment(&self, count: usize, size: u64, stream: Stream) -> Vec<Block> {
        let blocks = self.malloc_many(count, size, stream);
        self.free_all(blocks.iter().copied().step_by(2), stream);
        let live: Vec<_> = blocks.into_iter().skip(1).step_by(2).collect();
        for &block in &live {
            self.mark(block, 1, stream);
        }
        live
    }

    /// `user` reads the block, ordered after its `owner`, and is recorded.
    #[track_caller]
    pub fn share(&self, block: Block, owner: Stream, user: Stream) {
        self.order(user, owner);
        self.read(block, user);
        self.pool.record_stream(block.address, user).unwrap();
    }

    #[track_caller]
    pub fn write(&self, block: Block, stream: Stream) {
        self.sim.write(stream, block.address, block.size as usize).unwrap();
    }

    #[track_caller]
    pub fn read(&self, block: Block, stream: Stream) {
        self.sim.read(stream, block.address, block.size as usize).unwrap();
    }

    pub fn mark(&self, block: Block, value: u8, stream: Stream) {
        for (start, length) in block.samples() {
            self.cuda.memset_async(start, value, length, stream).unwrap();
        }
    }

    /// The stand-in stops the process unless the block still has its mark. Needs `Setup::bytes`.
    pub fn expect(&self, block: Block, value: u8, stream: Stream) {
        for (start, length) in block.samples() {
            self.sim.expect(stream, start, length, value).unwrap();
        }
    }

    /// Orders `later`'s coming work after `earlier`'s work so far. `earlier` is the current device's.
    #[track_caller]
    pub fn order(&self, later: Stream, earlier: Stream) {
        self.cuda.stream_wait_stream(later, earlier).unwrap();
    }

    pub fn is_busy(&self, stream: Stream) -> bool {
        !self.cuda.stream_query(stream).unwrap()
    }

    /// Captures `body` in the strictest mode.
    #[track_caller]
    pub fn capture<T>(&self, stream: Stream, body: impl FnOnce() -> T) -> (Replay, T) {
        self.cuda.begin_capture(stream, CaptureMode::Global).unwrap();
        let result = body();
        let graph = self.cuda.end_capture(stream).expect("the capture is still valid");
        let exec = self.cuda.graph_instantiate(graph).unwrap();
        (Replay { graph, exec }, result)
    }

    pub fn launch(&self, replay: Replay, stream: Stream) {
        self.cuda.graph_launch(replay.exec, stream).unwrap();
    }

    pub fn discard(&self, replay: Replay) {
        self.cuda.graph_destroy(replay.graph).unwrap();
        self.cuda.graph_exec_destroy(replay.exec).unwrap();
    }

    /// The calls so far that cover a whole context, and so would invalidate any capture in it.
    pub fn device_fences(&self) -> u64 {
        self.sim.calls("cuCtxRecordEvent") + self.sim.calls("cuCtxSynchronize")
    }

    /// Completes all work, without telling the pool, and runs the destructors that were waiting.
    pub fn settle(&self) {
        self.sim.finish_all();
        self.sim.wait_callbacks();
    }

    #[track_caller]
    pub fn stats(&self) -> Stats {
        self.pool.stats(0).unwrap()
    }

    #[track_caller]
    pub fn held(&self) -> u64 {
        self.stats().held_bytes
    }

    #[track_caller]
    pub fn trim(&self) {
        self.pool.trim(-1, 0).unwrap();
    }

    /// Runs `body`, which may not block the host on the device.
    #[track_caller]
    pub fn without_stall<T>(&self, body: impl FnOnce() -> T) -> T {
        let before = self.sim.counts().stalls;
        let result = body();
        assert_eq!(self.sim.counts().stalls, before, "the host was blocked");
        result
    }

    /// With every block freed, a trim must leave the driver with nothing of the pool's.
    #[track_caller]
    pub fn assert_nothing_leaks(&self) {
        self.trim();
        for device in 0..self.sim.get("devices") as i32 {
            let stats = self.pool.stats(device).unwrap();
            let left = [
                stats.requested_bytes,
                stats.used_bytes,
                stats.held_bytes,
                stats.live_allocations,
                stats.free_bytes,
                stats.free_blocks,
                stats.pending_bytes,
                stats.pages,
                stats.retiring_bytes,
            ];
            assert_eq!(left, [0; 9], "{stats:?}");
        }
        let counts = self.sim.counts();
        let left = [counts.held_bytes, counts.handles, counts.mappings, counts.allocations];
        assert_eq!(left, [0; 4], "{counts:?}");
    }
}
