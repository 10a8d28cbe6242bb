//! One thread's random, and always legal, use of the pool.

mod captures;
mod faults;
mod heaps;

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::{Mutex, MutexGuard, RwLock};

use cudasim_api::Event;

use super::shadow::{DEVICES, Shadow};
use crate::support::*;

pub const CAPACITY: u64 = 40 * PAGE;

/// What the threads share.
pub struct World {
    pub rig: &'static Rig,
    pub threads: usize,
    pub shadow: Mutex<Shadow>,
    /// Blocks on their way to another thread, each with the event that follows its last use.
    pub mail: Mutex<Vec<(Owned, Event)>>,
    /// Read by each capture and written by `pool_free_sync`, which may not meet one.
    pub captures: RwLock<()>,
    /// Written from a capture's start until the pool has heard of it, and read by each call that
    /// may make a device fence.
    pub openings: RwLock<()>,
    /// False where the pool's own thread could make such a fence, past that lock.
    pub may_need_fences: bool,
    /// Whether driver calls fail at random. That needs there to be one thread.
    pub has_faults: bool,
    pub graphs: AtomicU64,
    /// Where the case has named heaps: read by a call that names one, and written to release one.
    pub heaps: Option<RwLock<()>>,
    /// Mallocs and frees so far.
    pub operations: AtomicU64,
}

#[derive(Clone, Copy)]
struct Lane {
    stream: Stream,
    device: usize,
    registered: bool,
}

// Lanes before `TRANSIENT` last as long as the worker, so they may be recorded.
const CAPTURED: usize = 0;
const BRANCH: usize = 1;
const PER_THREAD: usize = 2;
const LEGACY: usize = 3;
const BLOCKING: usize = 4;
const FOREIGN: usize = 5;
const TRANSIENT: usize = 7;
const LANES: usize = 9;

#[derive(Clone, Copy)]
pub struct Owned {
    block: Block,
    device: usize,
    /// The lane that all its uses are ordered before, but for those of recorded streams.
    lane: usize,
    mark: u8,
    /// Another stream may be reading it, a graph owns it, or it is stream-bound: it stays on its lane, unwritten.
    shared: bool,
    bound: bool,
}

pub struct Worker<'a> {
    world: &'a World,
    rig: &'static Rig,
    random: fastrand::Rng,
    lanes: Vec<Lane>,
    blocks: Vec<Owned>,
    graphs: Vec<(u64, Replay)>,
    bytes: bool,
    capturing: bool,
    /// Streaks on one lane build the long runs of free memory that views are made from.
    favourite: usize,
    /// It keeps about half this many blocks: sometimes more than fit, and sometimes almost none.
    appetite: usize,
}

impl<'a> Worker<'a> {
    pub fn new(world: &'a World, seed: u64) -> Self {
        let rig = world.rig;
        rig.cuda.use_device(0).unwrap();
        let lane = |index| Lane {
            stream: match index {
                PER_THREAD => Stream::PER_THREAD,
                LEGACY => Stream::NULL,
                BLOCKING => rig.cuda.stream_create_blocking().unwrap(),
                FOREIGN => rig.with_device(1, || rig.plain_stream()),
                _ => rig.plain_stream(),
            },
            device: usize::from(index == FOREIGN),
            registered: false,
        };
        let mut worker = Self {
            world,
            rig,
            random: fastrand::Rng::with_seed(seed),
            lanes: (0..LANES).map(lane).collect(),
            blocks: Vec::new(),
            graphs: Vec::new(),
            bytes: rig.sim.get("bytes") != 0,
            capturing: false,
            favourite: BLOCKING,
            appetite: 10,
        };
        for lane in LEGACY..LANES {
            worker.set_registered(lane, rig.registered);
        }
        worker
    }

    pub fn step(&mut self) {
        match self.random.u32(..1000) {
            0..780 if self.random.usize(..self.appetite) >= self.blocks.len() => {
                let lane = self.any_lane();
                self.malloc(lane, None);
            }
            0..780 => self.with_any_block(Self::free),
            780..800 => self.with_any_block(Self::hand_over),
            800..825 => self.with_any_block(Self::share),
            825..835 => self.with_any_block(Self::send),
            835..845 => self.receive(),
            845..847 => self.with_any_block(Self::free_sync),
            847..857 if self.world.threads > 1 => self.warm_loop(),
            857..865 if self.world.heaps.is_some() => self.change_heap(),
            847..930 => self.rig.sim.advance(1),
            930..950 => {
                let lane = self.random.usize(..LANES);
                self.rig.sim.finish(self.stream(lane)).unwrap();
            }
            950..955 => self.appetite = 2 + self.random.usize(..70 / self.world.threads),
            955..965 => self.favourite = self.random.usize(..LANES),
            965..972 => self.replace_stream(),
            972..977 => {
                let (lane, chosen) = (self.random.usize(LEGACY..LANES), self.random.u8(..4) != 0);
                self.set_registered(lane, chosen == self.rig.registered);
            }
            977..980 => {
                let _no_opening = self.world.openings.read().unwrap();
                let (rig, device, keep) =
                    (self.rig, self.random.i32(-1..2), self.random.u64(..CAPACITY));
                self.retrying(|| rig.pool.trim(device, keep));
            }
            980..983 => {
                let _no_opening = self.world.openings.read().unwrap();
                let limit = if self.random.u8(..3) != 0 {
                    u64::MAX
                } else {
                    self.random.u64(CAPACITY / 8..CAPACITY)
                };
                self.rig.pool.set_limit(self.random.i32(0..2), limit).unwrap();
            }
            983..988 if self.graphs.len() < 2 => self.capture(),
            983..992 => self.discard_graph(),
            _ => {
                if let Some(&(_, replay)) = self.random.choice(&self.graphs) {
                    self.rig.launch(replay, self.stream(CAPTURED));
                }
            }
        }
        if self.world.threads == 1 {
            // So that a seed gives the same run each time.
            self.rig.sim.wait_callbacks();
        }
        self.check();
    }

    /// Gives everything back.
    pub fn finish(mut self) {
        while !self.world.mail.lock().unwrap().is_empty() {
            self.receive();
        }
        while !self.blocks.is_empty() {
            self.with_any_block(Self::free);
        }
        while !self.graphs.is_empty() {
            self.discard_graph();
        }
        for lane in LEGACY..LANES {
            self.set_registered(lane, false);
        }
    }

    fn shadow(&self) -> MutexGuard<'a, Shadow> {
        self.world.shadow.lock().unwrap()
    }

    fn check(&self) {
        if self.world.threads == 1 {
            self.shadow().check(self.rig, true);
            self.check_heaps();
        }
    }

    fn stream(&self, lane: usize) -> Stream {
        self.lanes[lane].stream
    }

    fn any_lane(&mut self) -> usize {
        if self.random.bool() { self.favourite } else { self.random.usize(..LANES) }
    }

    fn with_any_block(&mut self, action: impl FnOnce(&mut Self, Owned)) {
        if !self.blocks.is_empty() {
            let owned = self.blocks.swap_remove(self.random.usize(..self.blocks.len()));
            action(self, owned);
        }
    }

    /// An event after the lane's work so far.
    fn event(&self, lane: usize) -> Event {
        let (cuda, Lane { stream, device, .. }) = (&self.rig.cuda, self.lanes[lane]);
        self.rig.with_device(device as i32, || {
            let event = cuda.event_create().unwrap();
            cuda.event_record(event, stream).unwrap();
            event
        })
    }

    fn wait(&self, lane: usize, event: Event) {
        self.rig.cuda.stream_wait_event(self.stream(lane), event).unwrap();
        self.rig.cuda.event_destroy(event).unwrap();
    }

    fn order(&self, later: usize, earlier: usize) {
        self.wait(later, self.event(earlier));
    }

    fn size(&mut self) -> u64 {
        let random = &mut self.random;
        match random.u8(..20) {
            0..6 => 1 + (random.u64(..MIB) >> random.u32(..16)),
            6..8 => [MIB, SMALL_PAGE, PAGE][random.usize(..3)] + random.u64(..3) - 1,
            8..14 => random.u64(MIB..PAGE),
            14..16 => random.u64(1..4) * PAGE,
            16..19 => random.u64(PAGE..4 * PAGE),
            _ => random.u64(1..12 * PAGE),
        }
    }

    fn options(&mut self, capturing: bool) -> Options {
        let options = self.rig.options();
        match self.random.u8(..60) {
            0 => Options::of(Kind::Managed),
            1 => Options::of(Kind::Fixed),
            2 | 3 => options.aligned(1 << self.random.u32(..30)),
            4 if !capturing => options.sync(),
            5..20 if self.world.may_need_fences => options.bound(),
            _ => options,
        }
    }

    /// Pushes the block, if there was memory for it.
    fn malloc(&mut self, lane: usize, graph: Option<u64>) -> bool {
        let request = (self.size(), self.options(graph.is_some()));
        self.malloc_as(request, lane, graph)
    }

    fn malloc_as(
        &mut self,
        (size, options): (u64, Options),
        mut lane: usize,
        graph: Option<u64>,
    ) -> bool {
        let Lane { stream, device, .. } = self.lanes[lane];
        self.world.operations.fetch_add(1, Relaxed);
        let judged = self.world.threads == 1 && graph.is_none();
        let graphs = judged.then(|| self.rig.sim.counts().user_objects);
        let no_opening = self.world.openings.read().unwrap();
        let no_release = self.world.heaps.as_ref().map(|heaps| heaps.read().unwrap());
        let options =
            if no_release.is_some() { options.in_heap(self.any_heap(device)) } else { options };
        let rig = self.rig;
        let (outcome, had_fault) = self.with_faults(|| rig.try_malloc_ex(size, stream, options));
        drop((no_release, no_opening));
        let block = match outcome {
            Ok(block) => block,
            Err(failure) => {
                assert!(had_fault || failure.status == Status::OUT_OF_MEMORY, "{failure:?}");
                if had_fault {
                    self.shadow().failed_somewhere(rig);
                } else {
                    self.shadow().failed(device);
                }
                if let Some(graphs) = graphs.filter(|_| !had_fault) {
                    self.assert_no_room((size, options), device, graphs, &failure.message);
                }
                return false;
            }
        };
        self.shadow().allocated(block, device, graph);
        // A graph that wrote to a block from outside it would outlive the block.
        if options.flags == Options::SYNC && !self.capturing {
            lane = self.any_lane();
        }
        let bound = options.flags == Options::STREAM_BOUND;
        let shared = graph.is_some() || bound;
        let mut owned = Owned { block, device, lane, mark: 0, shared, bound };
        self.write(&mut owned);
        self.blocks.push(owned);
        true
    }

    /// Out of memory is the right answer only if there is no room even after a trim.
    /// `graphs` is the number of user objects before the call.
    fn assert_no_room(&self, request: (u64, Options), device: usize, graphs: u64, message: &str) {
        self.rig.pool.trim(device as i32, 0).unwrap();
        let stats = self.rig.pool.stats(device as i32).unwrap();
        let needed =
            [request.0, request.1.alignment].map(|bytes| bytes.next_multiple_of(SMALL_PAGE));
        let fits = stats.held_bytes + needed[0] + needed[1] <= stats.limit_bytes.min(CAPACITY);
        let heap = (request.1.heap != 0).then(|| self.rig.heap_stats(request.1.heap));
        let fits = fits
            && heap.is_none_or(|heap| heap.held_bytes + needed[0] + needed[1] <= heap.limit_bytes);
        // A graph whose last launch was still running may have ended meanwhile.
        self.rig.sim.wait_callbacks();
        let excused = self.rig.sim.counts().user_objects != graphs;
        assert!(
            !fits || excused,
            "{request:?} fits: {message}
{stats:#?}"
        );
    }

    fn write(&mut self, owned: &mut Owned) {
        let stream = self.stream(owned.lane);
        owned.mark = self.random.u8(1..);
        self.rig.write(owned.block, stream);
        if self.bytes {
            self.rig.mark(Self::tail(owned), owned.mark, stream);
        }
    }

    fn read(&self, owned: &Owned, lane: usize) {
        self.rig.read(owned.block, self.stream(lane));
        if self.bytes && owned.mark != 0 {
            self.rig.expect(Self::tail(owned), owned.mark, self.stream(lane));
        }
    }

    fn tail(owned: &Owned) -> Block {
        let size = owned.block.size.min(SMALL_PAGE);
        Block { address: owned.block.end() - size, size }
    }

    fn free(&mut self, owned: Owned) {
        self.read(&owned, owned.lane);
        self.shadow().freeing(owned.block, owned.device);
        self.world.operations.fetch_add(1, Relaxed);
        // As under PyTorch, the block's own stream waits for a reader only after the free. Another
        // thread could allocate on the legacy stream before that.
        let late = owned.bound && owned.mark != 0 && !self.capturing && owned.lane != LEGACY;
        let reader = Some(self.any_lane()).filter(|_| late && owned.device == 0);
        if let Some(reader) = reader {
            self.order(reader, owned.lane);
            self.read(&owned, reader);
        }
        let (rig, stream) = (self.rig, self.stream(owned.lane));
        self.retrying(|| rig.pool.free(owned.block.address, stream));
        reader.inspect(|&reader| self.order(owned.lane, reader));
    }

    /// One size over and over on one stream, as in a program's inner loop: the warm path, while
    /// other threads miss, trim and register.
    fn warm_loop(&mut self) {
        let options = match self.world.may_need_fences && self.random.bool() {
            true => self.rig.options().bound(),
            false => self.rig.options(),
        };
        let (lane, request) = (self.any_lane(), (self.size(), options));
        for _ in 0..self.random.u8(..200) {
            if !self.malloc_as(request, lane, None) {
                break;
            }
            let owned = self.blocks.pop().unwrap();
            self.free(owned);
        }
    }

    fn free_sync(&mut self, owned: Owned) {
        let _no_capture = self.world.captures.write().unwrap();
        self.shadow().freeing(owned.block, owned.device);
        self.world.operations.fetch_add(1, Relaxed);
        self.rig.pool.free_sync(owned.block.address).unwrap();
    }

    fn hand_over(&mut self, mut owned: Owned) {
        if !owned.shared {
            let lane = self.any_lane();
            self.order(lane, owned.lane);
            owned.lane = lane;
            self.read(&owned, lane);
            self.write(&mut owned);
        }
        let info =
            self.rig.pool.query(owned.block.address + self.random.u64(..owned.block.size)).unwrap();
        assert_eq!((info.address, info.requested_bytes), (owned.block.address, owned.block.size));
        self.blocks.push(owned);
    }

    fn share(&mut self, mut owned: Owned) {
        // A graph's output is written again by each launch.
        if owned.mark != 0 {
            let first = if self.world.may_need_fences { CAPTURED } else { PER_THREAD };
            let user = self.random.usize(first..TRANSIENT);
            self.order(user, owned.lane);
            self.read(&owned, user);
            self.rig.pool.record_stream(owned.block.address, self.stream(user)).unwrap();
            owned.shared = true;
        }
        self.blocks.push(owned);
    }

    fn send(&mut self, owned: Owned) {
        let mut mail = self.world.mail.lock().unwrap();
        if owned.shared || mail.len() >= 8 {
            return self.blocks.push(owned);
        }
        mail.push((owned, self.event(owned.lane)));
    }

    fn receive(&mut self) {
        let Some((owned, event)) = self.world.mail.lock().unwrap().pop() else {
            return;
        };
        let lane = self.any_lane();
        self.wait(lane, event);
        self.blocks.push(Owned { lane, ..owned });
    }

    fn set_registered(&mut self, lane: usize, registered: bool) {
        let lane = &mut self.lanes[lane];
        match (std::mem::replace(&mut lane.registered, registered), registered) {
            (false, true) => self.rig.pool.register(lane.stream).unwrap(),
            (true, false) => self.rig.pool.unregister(lane.stream).unwrap(),
            _ => {}
        }
    }

    /// Destroys a stream with its frees pending, and takes a new one, often with the same handle.
    fn replace_stream(&mut self) {
        let lane = self.random.usize(TRANSIENT..LANES);
        for owned in self.blocks.extract_if(.., |owned| owned.lane == lane).collect::<Vec<_>>() {
            self.free(owned);
        }
        self.set_registered(lane, false);
        self.rig.cuda.stream_destroy(self.stream(lane)).unwrap();
        let device = usize::from(self.random.u8(..8) == 0) % DEVICES;
        let stream = self.rig.with_device(device as i32, || self.rig.plain_stream());
        self.rig.sim.stream_latency(stream, [0, 3, FOREVER][self.random.usize(..3)]).unwrap();
        self.lanes[lane] = Lane { stream, device, registered: false };
        self.set_registered(lane, self.rig.registered);
    }
}
