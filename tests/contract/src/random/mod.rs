//! Seeded random use, under the race detector and against a shadow model.

mod graph_heaps;
mod shadow;
mod worker;

use std::sync::Barrier;
use std::sync::atomic::Ordering::Relaxed;

use crate::support::process::number;
use crate::support::*;
use worker::{CAPACITY, Worker, World};

/// Set in the cases that spread their blocks over named heaps.
const WITH_HEAPS: &str = "TEST_HEAPS";
/// Set in the cases in which driver calls fail.
const WITH_FAULTS: &str = "TEST_FAULTS";
const ROUNDS: usize = 20;
/// What must not grow with time, sampled after each round, and by how many percent the mean of the
/// second half may pass that of the first. A steady leak from nothing makes it 200.
const FLAT: [(&str, u64); 5] = [
    ("host bytes in use", 10),
    ("host bytes resident", 20),
    ("events", 20),
    ("reserved bytes", 20),
    ("mappings", 50),
];

fn resident_bytes() -> u64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim_end_matches("kB").trim().parse::<u64>().unwrap() * KIB
}

/// Runs about `operations` mallocs and frees, and gives the samples of `FLAT`.
pub fn exercise(rig: &'static Rig, seed: u64, threads: u64, operations: u64) -> Vec<[u64; 5]> {
    let world = World {
        rig,
        threads: threads as usize,
        shadow: Default::default(),
        mail: Default::default(),
        captures: Default::default(),
        openings: Default::default(),
        may_need_fences: std::env::var_os("VMMPOOL_MAX_IDLE").is_none(),
        has_faults: std::env::var_os(WITH_FAULTS).is_some(),
        graphs: Default::default(),
        heaps: std::env::var_os(WITH_HEAPS).map(|_| Default::default()),
        operations: Default::default(),
    };
    rig.pool.enable_peer(0, 1).unwrap();
    rig.pool.enable_peer(1, 0).unwrap();

    let (barrier, mut samples) = (Barrier::new(threads as usize), Vec::new());
    let work = |thread: u64, after_round: &mut dyn FnMut()| {
        let mut worker = Worker::new(&world, seed * 1000 + thread);
        for round in 1..=ROUNDS as u64 {
            while world.operations.load(Relaxed) < operations * round / ROUNDS as u64 {
                worker.step();
            }
            barrier.wait();
            after_round();
            barrier.wait();
        }
        worker.finish();
    };
    std::thread::scope(|scope| {
        for thread in 1..threads {
            scope.spawn(move || work(thread, &mut || {}));
        }
        work(0, &mut || {
            // A background thread could be halfway through a release.
            if std::env::var_os("VMMPOOL_MAX_IDLE").is_none() {
                world.shadow.lock().unwrap().check(rig, false);
            }
            let counts = rig.sim.counts();
            samples.push([
                host_bytes(),
                resident_bytes(),
                counts.events,
                counts.reserved_bytes,
                counts.mappings,
            ]);
        });
    });
    for device in [0, 1] {
        println!("device {device}: {:?}", rig.pool.stats(device).unwrap());
    }

    rig.settle();
    rig.pool.set_limit(0, u64::MAX).unwrap();
    rig.pool.set_limit(1, u64::MAX).unwrap();
    rig.assert_nothing_leaks();
    samples
}

pub fn setup(base: Setup, seed: u64) -> Setup {
    let latency = ["forever", "30", "3"][seed as usize % 3];
    base.devices(2).capacity(CAPACITY).env("CUDASIM_LATENCY", latency).label(format!("seed {seed}"))
}

/// Runs `body` on each of `bases`, for each seed: `TEST_SEED` and `TEST_SEEDS` choose the first
/// and how many. They run side by side.
fn for_each_seed(bases: &[Setup], body: impl Fn(&'static Rig, u64) + Sync) {
    let first = number("TEST_SEED", 0);
    let seeds: Vec<_> = (first..first + number("TEST_SEEDS", 3)).collect();
    let (test, body) = (std::thread::current(), &body);
    for seeds in seeds.chunks(3) {
        std::thread::scope(|scope| {
            for (base, &seed) in
                bases.iter().flat_map(|base| seeds.iter().map(move |seed| (base, seed)))
            {
                let run = move || drop(setup(base.clone(), seed).run(|rig| body(rig, seed)));
                if process::current_case().is_some() {
                    run();
                } else {
                    // A case finds its test by the thread's name.
                    let thread = std::thread::Builder::new().name(test.name().unwrap().into());
                    thread.spawn_scoped(scope, run).unwrap();
                }
            }
        });
    }
}

fn each_of(backends: &[Backend]) -> Vec<Setup> {
    backends.iter().map(|&backend| Setup::on(&[backend])).collect()
}

#[test]
fn one_thread_agrees_with_the_model_after_every_call() {
    let bases: Vec<_> = each_of(Backend::ALL).into_iter().map(Setup::bytes).collect();
    for_each_seed(&bases, |rig, seed| drop(exercise(rig, seed, 1, 2000)));
}

#[test]
fn one_thread_agrees_with_the_model_under_every_policy() {
    let bases = [
        ("VMMPOOL_REMAP", "auto"),
        ("VMMPOOL_REMAP", "always"),
        ("VMMPOOL_REMAP", "never"),
        ("VMMPOOL_STREAM_WAITS", "always"),
        ("VMMPOOL_STREAM_WAITS", "never"),
        ("VMMPOOL_PAGE_SIZE", "2M"),
        ("VMMPOOL_RESERVATION_SIZE", "192M"),
        ("VMMPOOL_PREALLOCATE", "50%"),
        ("CUDASIM_MAX_RESERVATION", "128M"),
    ]
    .map(|(name, value)| Setup::pages().env(name, value));
    for_each_seed(&bases, |rig, seed| drop(exercise(rig, seed + 500, 1, 3000)));
}

#[test]
fn views_and_trades_agree_with_the_model_while_driver_calls_fail() {
    let first = number("TEST_SEED", 0);
    for seed in first..first + number("TEST_SEEDS", 3) {
        for base in [Setup::pages(), with_heaps(Setup::pages())] {
            let base = base.bytes().env(WITH_FAULTS, 1).env("VMMPOOL_LOG", "debug");
            for output in setup(base, seed).run(|rig| {
                exercise(rig, seed, 1, 4000);
                assert!(rig.sim.counts().injected_failures > 50, "{:?}", rig.sim.counts());
            }) {
                assert!(output.contains("new view") && output.contains("trading"));
            }
        }
    }
}

#[test]
fn threads_never_race() {
    let mut bases = each_of(&[Backend::Pages, Backend::Slabs, Backend::Fixed]);
    bases.push(Setup::pages().env("VMMPOOL_MAX_IDLE", "10%"));
    let operations = number("TEST_OPERATIONS", 25_000);
    for_each_seed(&bases, |rig, seed| drop(exercise(rig, seed, 4, operations)));
}

pub fn with_heaps(base: Setup) -> Setup {
    base.env(WITH_HEAPS, 1)
}

#[test]
fn one_thread_agrees_with_the_model_over_heaps() {
    let mut bases: Vec<_> = each_of(Backend::ALL).into_iter().map(Setup::bytes).collect();
    let policies = [
        ("VMMPOOL_REMAP", "never"),
        ("VMMPOOL_STREAM_WAITS", "always"),
        ("VMMPOOL_PREALLOCATE", "50%"),
    ];
    bases.extend(policies.map(|(name, value)| Setup::pages().env(name, value)));
    let bases: Vec<_> = bases.into_iter().map(with_heaps).collect();
    for_each_seed(&bases, |rig, seed| drop(exercise(rig, seed, 1, 2000)));
}

#[test]
fn threads_never_race_over_heaps() {
    let mut bases = each_of(&[Backend::Pages, Backend::Fixed]);
    bases.push(Setup::pages().env("VMMPOOL_MAX_IDLE", "10%"));
    let bases: Vec<_> = bases.into_iter().map(with_heaps).collect();
    let operations = number("TEST_OPERATIONS", 25_000);
    for_each_seed(&bases, |rig, seed| drop(exercise(rig, seed, 4, operations)));
}

#[test]
#[ignore = "make soak"]
fn soak() {
    let seed = number("TEST_SEED", 1);
    let outputs = setup(Setup::pages(), seed).registered().run(|rig| {
        let operations = number("TEST_OPERATIONS", 100_000_000);
        let samples = exercise(rig, seed, 3, operations);
        println!("{operations} operations, seed {seed}");
        let mut grown = Vec::new();
        for (index, (name, percent)) in FLAT.into_iter().enumerate() {
            let series: Vec<_> = samples.iter().map(|sample| sample[index]).collect();
            println!("{name}: {series:?}");
            let (early, late) = series.split_at(ROUNDS / 2);
            let [early, late] = [early, late].map(|half| half.iter().sum::<u64>());
            if late * 100 > early * (100 + percent) {
                grown.push(name);
            }
        }
        assert!(grown.is_empty(), "these grew: {grown:?}");
    });
    print!("{}", outputs.concat());
}
