//! Random use of sleeping and waking heaps on a small device, against a model. A seed gives the same run.

use super::*;

const CAPACITY: u64 = 48 * MIB;
/// The default heap, two named ones, and last a graph heap, which has only graphs' scratch.
const HEAPS: usize = 4;
const FALLIBLE: [&str; 7] = [
    "cuMemCreate",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemUnmap",
    "cuMemHostAlloc",
    "cuMemcpyDtoHAsync",
    "cuMemcpyHtoDAsync",
];

struct Live {
    filled: Filled,
    heap: usize,
    stream: Stream,
    /// The flags of its sleep.
    asleep: Option<u32>,
}

impl Live {
    fn bytes(&self) -> u64 {
        self.filled.block.size.next_multiple_of(512)
    }
}

struct Graph {
    replay: Replay,
    heap: usize,
    is_asleep: bool,
}

struct Model {
    rig: &'static Rig,
    random: fastrand::Rng,
    heaps: [u64; HEAPS],
    streams: [Stream; 2],
    captured: Stream,
    blocks: Vec<Live>,
    graphs: Vec<Graph>,
    wakes: u64,
    /// A limit stands for the small device. Each sleep lifts it, so that pages come back larger.
    is_limited: bool,
}

impl Model {
    fn size(&mut self) -> u64 {
        let most = [4 * KIB, MIB, 3 * MIB, 7 * MIB][self.random.usize(..4)];
        self.random.u64(1..=most)
    }

    fn malloc(&mut self) {
        let (rig, size, heap) = (self.rig, self.size(), self.random.usize(..HEAPS - 1));
        let (stream, options) =
            (self.streams[self.random.usize(..2)], rig.options().in_heap(self.heaps[heap]));
        let options = if self.random.u8(..4) == 0 { options.bound() } else { options };
        match rig.try_malloc_ex(size, stream, options) {
            Ok(block) => {
                assert!(self.blocks.iter().all(|live| !live.filled.block.overlaps(block)));
                rig.write(block, stream);
                let filled = Filled::of(rig, block, stream);
                self.blocks.push(Live { filled, heap, stream, asleep: None });
            }
            Err(failure) => {
                assert_eq!(failure.status, Status::OUT_OF_MEMORY, "{failure:?}");
                assert!(rig.held() + size + 2 * SMALL_PAGE > CAPACITY, "{failure:?}");
            }
        }
    }

    fn free(&mut self) {
        let live = self.blocks.swap_remove(self.random.usize(..self.blocks.len()));
        if live.asleep.is_none() {
            live.filled.is_kept(self.rig, live.stream);
        }
        self.rig.free(live.filled.block, live.stream);
    }

    fn capture(&mut self) {
        let (rig, stream, size) = (self.rig, self.captured, self.size());
        let heap = self.random.usize(..2 * HEAPS).min(HEAPS - 1);
        let (replay, _) = rig.capture(stream, || {
            let scratch = rig.try_malloc_in(self.heaps[heap], size, stream);
            scratch.inspect(|&block| rig.write(block, stream)).map(|block| rig.free(block, stream))
        });
        self.graphs.push(Graph { replay, heap, is_asleep: false });
        if self.graphs.len() > 3 {
            rig.discard(self.graphs.remove(0).replay);
            rig.settle();
        }
    }

    /// Calls for one heap or for all, at times with a fault. Gives the heaps, if the call succeeds.
    fn call(&mut self, flags: Option<u32>) -> Option<std::ops::Range<usize>> {
        let (Rig { pool, sim, .. }, heap) = (self.rig, self.random.usize(..=HEAPS));
        sim.reset_counts();
        if self.random.u8(..4) == 0 {
            let function = FALLIBLE[self.random.usize(..FALLIBLE.len())];
            sim.fail(function, self.random.u64(1..4), 1, Error::OUT_OF_MEMORY);
        }
        let lifts_limit = self.is_limited && flags.is_some();
        lifts_limit.then(|| pool.set_limit(0, u64::MAX).unwrap());
        let outcome = match (flags, self.heaps.get(heap)) {
            (Some(flags), Some(&heap)) => pool.heap_sleep(heap, flags),
            (Some(flags), None) => pool.sleep(0, flags),
            (None, Some(&heap)) => pool.heap_wake(heap),
            (None, None) => pool.wake(0),
        };
        sim.clear_failures();
        lifts_limit.then(|| pool.set_limit(0, CAPACITY).unwrap());
        if let (Err(failure), 0) = (&outcome, sim.counts().injected_failures) {
            assert_eq!((flags, failure.status), (None, Status::OUT_OF_MEMORY), "{failure:?}");
            match self.is_limited {
                true => failure.says(&["the limit leaves"]),
                false => assert_eq!(sim.counts().peak_held_bytes, CAPACITY),
            }
        }
        if sim.counts().injected_failures > 0 && outcome.is_err() {
            // An idle page that could not be unmapped is in no range of the snapshot.
            self.rig.trim();
        }
        outcome.ok().map(|()| if heap == HEAPS { 0..HEAPS } else { heap..heap + 1 })
    }

    fn sleep(&mut self) {
        let flags = self.random.u32(..4);
        let Some(heaps) = self.call(Some(flags)) else { return };
        let mut saved = 0;
        for live in &mut self.blocks {
            if heaps.contains(&live.heap) && live.asleep.is_none() {
                live.asleep = Some(flags);
                saved += if flags & DISCARD == 0 { live.bytes() } else { 0 };
            }
        }
        self.graphs.iter_mut().for_each(|graph| graph.is_asleep |= heaps.contains(&graph.heap));
        assert_eq!(self.rig.sim.transfers().bytes_to_host, saved);
        assert!(self.heaps[heaps].iter().all(|&heap| self.rig.heap_stats(heap).held_bytes == 0));
    }

    fn wake(&mut self) {
        let Some(heaps) = self.call(None) else { return };
        let (rig, mut restored) = (self.rig, 0);
        for live in self.blocks.iter_mut().filter(|live| heaps.contains(&live.heap)) {
            match live.asleep.take().map(|flags| flags & DISCARD) {
                Some(DISCARD) => {
                    live.filled.is_discarded(rig, live.stream);
                    Filled::of(rig, live.filled.block, live.stream);
                }
                Some(_) => restored += live.bytes(),
                None => {}
            }
            live.filled.is_kept(rig, live.stream);
        }
        self.graphs.iter_mut().for_each(|graph| graph.is_asleep &= !heaps.contains(&graph.heap));
        // A wake that met a shortage has tried twice.
        let copied = rig.sim.transfers().bytes_to_device;
        assert!((restored..=2 * restored).contains(&copied), "{copied} for {restored}");
        self.wakes += u64::from(restored > 0);
    }

    fn step(&mut self) {
        match self.random.u8(..40) {
            0..16 if self.blocks.len() < 24 => self.malloc(),
            0..27 if !self.blocks.is_empty() => self.free(),
            27..29 => self.sleep(),
            29..34 => self.wake(),
            34 => self.capture(),
            35 => self.rig.pool.trim(0, self.random.u64(..CAPACITY)).unwrap(),
            36 => self.rig.settle(),
            _ => (self.graphs.iter().filter(|graph| !graph.is_asleep))
                .for_each(|graph| self.rig.launch(graph.replay, self.captured)),
        }
        audit(self.rig);
        for (at, &heap) in self.heaps.iter().enumerate() {
            let blocks = || self.blocks.iter().filter(move |live| live.heap == at);
            let asleep = blocks().filter(|live| live.asleep.is_some()).map(Live::bytes).sum();
            let stats = self.rig.heap_stats(heap);
            let used = blocks().map(Live::bytes).sum();
            assert_eq!((stats.used_bytes, stats.sleeping_bytes), (used, asleep));
        }
    }
}

#[test]
fn random_use_agrees_with_the_model() {
    let first = process::number("TEST_SEED", 1);
    for seed in first..first + process::number("TEST_SEEDS", 2) {
        let is_limited = seed % 2 == 0;
        let setup = match is_limited {
            true => Setup::pages().bytes().capacity(4 * GIB).limit(CAPACITY),
            false => setup().capacity(CAPACITY),
        };
        setup.env("VMMPOOL_REMAP", "always").label(seed).run(|rig| {
            let [default, one, other] = rig.heaps(["default", "one", "other"]);
            let mut model = Model {
                rig,
                random: fastrand::Rng::with_seed(2 * seed + u64::from(rig.registered)),
                heaps: [default, one, other, rig.graph_heap()],
                streams: rig.streams(),
                captured: rig.plain_stream(),
                blocks: Vec::new(),
                graphs: Vec::new(),
                wakes: 0,
                is_limited,
            };
            (0..1000).for_each(|_| model.step());
            // The default seeds must reach these. Another may happen not to.
            assert!(seed > 2 || (model.wakes > 5 && rig.stats().moves > 0));
            while !model.blocks.is_empty() {
                model.free();
            }
            model.graphs.iter().for_each(|graph| rig.discard(graph.replay));
            rig.pool.heap_release(model.heaps[HEAPS - 1]).unwrap();
            rig.pool.sleep(0, KEEP).unwrap();
            finish(rig, []);
        });
    }
}
