//! Seeded random use of graph heaps on a tight device.
//!
//! Each heap has one stream for its launches and its work outside captures, which keeps the caller's
//! promise. Nothing orders one heap with another, so any memory that they share is a race.
//! A model of the live blocks finds those that overlap on one stream, and checks the statistics.

use crate::support::api::Outcome;
use crate::support::process::number;
use crate::support::*;

const CAPACITY: u64 = 16 * PAGE;

struct Tenant {
    /// 0 is the default heap, in which nothing is captured.
    heap: u64,
    stream: Stream,
    blocks: Vec<Block>,
    replays: Vec<Replay>,
}

struct Program {
    rig: &'static Rig,
    random: fastrand::Rng,
    /// A capture begins on the first, and forks to the others.
    branches: [Stream; 3],
    /// What is left of released heaps.
    released: Vec<Tenant>,
    live: Vec<Block>,
    refusals: u64,
}

fn unless_full(outcome: Outcome<Block>) -> Option<Block> {
    outcome.inspect_err(|failure| assert_eq!(failure.status, Status::OUT_OF_MEMORY)).ok()
}

impl Program {
    fn malloc(&mut self, heap: u64, stream: Stream) -> Option<Block> {
        let most = [64 * KIB, 2 * MIB, PAGE, 3 * PAGE][self.random.usize(..4)];
        let size = self.random.u64(1..=most);
        let block = unless_full(self.rig.try_malloc_in(heap, size, stream));
        self.refusals += u64::from(block.is_none());
        let block = block?;
        assert!(!self.live.iter().any(|live| live.overlaps(block)), "{block:?} is in use");
        self.live.push(block);
        self.rig.write(block, stream);
        Some(block)
    }

    /// No stream means `pool_free_sync`.
    fn give(&mut self, block: Block, stream: Option<Stream>) {
        self.live.retain(|&live| live != block);
        match stream {
            Some(stream) => self.rig.free(block, stream),
            None => self.rig.pool.free_sync(block.address).unwrap(),
        }
    }

    fn check_statistics(&self) {
        let stats = self.rig.stats();
        assert_eq!(stats.requested_bytes, self.live.iter().map(|block| block.size).sum::<u64>());
        assert_eq!(
            (stats.live_allocations, stats.failures),
            (self.live.len() as u64, self.refusals)
        );
        assert!(stats.used_bytes <= stats.held_bytes, "{stats:?}");
    }

    fn take<T>(&mut self, from: &mut Vec<T>) -> Option<T> {
        (!from.is_empty()).then(|| from.swap_remove(self.random.usize(..from.len())))
    }

    fn capture(&mut self, tenant: &mut Tenant) {
        let (rig, branches) = (self.rig, self.branches);
        let [origin, forks @ ..] = branches;
        let (replay, ()) = rig.capture(origin, || {
            // Only an allocation makes the live blocks captured, whether or not it is served.
            let first = self.malloc(tenant.heap, origin);
            forks.iter().for_each(|&fork| rig.order(fork, origin));
            // Each block, and the branch that may write it.
            let mut live: Vec<_> =
                tenant.blocks.drain(..).chain(first).map(|b| (b, origin)).collect();
            for _ in 0..self.random.usize(..20) {
                let other = branches[self.random.usize(..3)];
                if self.random.usize(..8) >= live.len() {
                    live.extend(self.malloc(tenant.heap, other).map(|block| (block, other)));
                } else if let Some((block, owner)) = self.take(&mut live) {
                    rig.write(block, owner);
                    match self.random.u8(..4) {
                        0 if other != owner => {
                            rig.order(other, owner);
                            live.push((block, other));
                        }
                        1 if other != owner => {
                            rig.share(block, owner, other);
                            self.give(block, Some(owner));
                        }
                        _ => self.give(block, Some(owner)),
                    }
                }
            }
            live.iter().for_each(|&(block, owner)| rig.write(block, owner));
            tenant.blocks.extend(live.into_iter().map(|(block, _)| block));
            forks.iter().for_each(|&fork| rig.order(origin, fork));
        });
        rig.launch(replay, tenant.stream);
        tenant.replays.push(replay);
    }

    fn free(&mut self, tenant: &mut Tenant) {
        if let Some(block) = self.take(&mut tenant.blocks) {
            self.rig.write(block, tenant.stream);
            let stream = (self.random.u8(..10) > 0).then_some(tenant.stream);
            self.give(block, stream);
        }
    }

    /// Replays every graph, and then destroys one or frees a block.
    fn wind_down(&mut self, tenant: &mut Tenant) {
        tenant.replays.iter().for_each(|&replay| self.rig.launch(replay, tenant.stream));
        match self.random.bool() {
            true => self.take(&mut tenant.replays).into_iter().for_each(|r| self.rig.discard(r)),
            false => self.free(tenant),
        }
    }

    fn wind_down_released(&mut self) {
        if let Some(mut tenant) = self.released.pop() {
            self.wind_down(&mut tenant);
            if tenant.blocks.len() + tenant.replays.len() > 0 {
                self.released.push(tenant);
            }
        }
    }

    fn step(&mut self, tenant: &mut Tenant) {
        let rig = self.rig;
        match self.random.u8(..100) {
            0..15 if tenant.heap != 0 => self.capture(tenant),
            15..17 if tenant.heap != 0 => {
                rig.pool.heap_release(tenant.heap).unwrap();
                self.released.push(std::mem::replace(tenant, Tenant::new(rig, rig.graph_heap())));
            }
            0..35 => tenant.blocks.extend(self.malloc(tenant.heap, tenant.stream)),
            35..50 => self.free(tenant),
            50..70 => self.wind_down(tenant),
            70..90 => self.wind_down_released(),
            90..94 => rig.trim(),
            94..98 => rig.sim.finish(tenant.stream).unwrap(),
            _ => rig.settle(),
        }
        while tenant.blocks.len() > 8 {
            self.free(tenant);
        }
    }
}

impl Tenant {
    fn new(rig: &Rig, heap: u64) -> Self {
        Self { heap, stream: rig.stream(), blocks: Vec::new(), replays: Vec::new() }
    }
}

fn exercise(rig: &'static Rig, seed: u64) {
    let (random, branches) = (fastrand::Rng::with_seed(seed), [(); 3].map(|()| rig.plain_stream()));
    let mut program =
        Program { rig, random, branches, released: Vec::new(), live: Vec::new(), refusals: 0 };
    let mut tenants = [0, rig.graph_heap(), rig.graph_heap()].map(|heap| Tenant::new(rig, heap));
    for _ in 0..1500 {
        let chosen = program.random.usize(..tenants.len());
        program.step(&mut tenants[chosen]);
        program.check_statistics();
    }
    assert!(
        program.refusals > 0 || rig.backend.kind() == Kind::Managed,
        "the device was never full"
    );
    tenants[1..].iter().for_each(|tenant| rig.pool.heap_release(tenant.heap).unwrap());
    program.released.extend(tenants);
    while !program.released.is_empty() {
        program.wind_down_released();
    }
    rig.settle();
    rig.assert_nothing_leaks();
}

#[test]
fn every_graph_replays_and_nothing_leaks() {
    let first = number("TEST_SEED", 1);
    Setup::all().capacity(CAPACITY).run(|rig| exercise(rig, first));
    let seeds = first + 1..=first + number("TEST_SEEDS", 4);
    for (seed, remap) in seeds.zip(["auto", "always", "auto", "never"].into_iter().cycle()) {
        let setup = Setup::pages().capacity(CAPACITY).env("VMMPOOL_REMAP", remap);
        setup.label(seed).run(|rig| exercise(rig, seed));
    }
}
