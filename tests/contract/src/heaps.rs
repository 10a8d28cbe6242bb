//! Named heaps: their names, handles, statistics and ends.

use std::collections::BTreeSet;

use crate::support::api::{Stats, refused};
use crate::support::*;

#[test]
fn a_name_finds_one_heap_on_each_device_and_starts_nothing() {
    Setup::pages().devices(2).cold().run(|rig| {
        let [weights, cache, again] = rig.heaps(["weights", "cache", "weights"]);
        let elsewhere = rig.pool.heap_get(1, "weights").unwrap();
        assert_eq!(weights, again);
        assert_eq!(BTreeSet::from([0, weights, cache, elsewhere]).len(), 4);
        assert_eq!(rig.heap_stats(weights), Stats { limit_bytes: u64::MAX, ..Stats::default() });
        rig.pool.heap_set_limit(weights, GIB).unwrap();
        rig.pool.heap_release(weights).unwrap();
        assert_eq!(rig.sim.calls("cuDevicePrimaryCtxRetain") + rig.sim.counts().memory_calls, 0);
        refused(rig.pool.heap_get(2, "weights"), Status::NO_DEVICE);
    });
}

#[test]
fn a_bad_name_is_refused_with_its_fault() {
    Setup::pages().ordinary().run(|rig| {
        let long = "é".repeat(32);
        let names: [(Option<&[u8]>, &str); 7] = [
            (None, "NULL"),
            (Some(b""), "empty"),
            (Some(long.as_bytes()), "64 bytes"),
            (Some(b"two\nlines"), "two\\nlines"),
            (Some(b"\x7f"), "control"),
            (Some("\u{85}".as_bytes()), "control"),
            (Some(b"caf\xe9"), "UTF-8"),
        ];
        for (name, fault) in names {
            refused(rig.pool.heap_get_bytes(0, name), Status::INVALID_ARGUMENT).says(&[fault]);
        }
        let good = rig.heaps([&"x".repeat(63), "键值 \"cache\" #1", " ", "Default", "default"]);
        assert_eq!(BTreeSet::from(good).len(), 5);
    });
}

#[test]
fn a_handle_that_was_never_given_or_is_released_is_refused() {
    Setup::pages().run(|rig| {
        let (stream, [released, default]) = (rig.stream(), rig.heaps(["released", "default"]));
        rig.churn_in(released, KIB, stream);
        let live = rig.malloc_in(released, KIB, stream);
        rig.pool.heap_release(released).unwrap();
        let [again] = rig.heaps(["released"]);
        for heap in [released, 1, 12345, again + 1, again + (1 << 32), again | 1 << 30, u64::MAX] {
            let failures = [
                rig.try_malloc_in(heap, KIB, stream).map(drop),
                rig.pool.heap_stats(heap).map(drop),
                rig.pool.heap_set_limit(heap, GIB),
                rig.pool.heap_release(heap),
            ];
            for failure in failures {
                refused(failure, Status::INVALID_ARGUMENT).says(&["not a heap"]);
            }
        }
        refused(rig.pool.heap_stats(0), Status::INVALID_ARGUMENT);
        refused(rig.pool.heap_release(default), Status::INVALID_ARGUMENT).says(&["default"]);
        assert_eq!(rig.pool.query(live.address).unwrap().heap, released);
        assert_eq!(rig.heap_stats(again).total_allocations, 0);
    });
}

#[test]
fn a_heap_implies_its_device() {
    Setup::pages().devices(2).run(|rig| {
        let (here, far) = (rig.stream(), rig.pool.heap_get(1, "far").unwrap());
        rig.churn(KIB, here);
        let block = rig.try_malloc_in(far, KIB, Stream::NULL).unwrap();
        let info = rig.pool.query(block.address).unwrap();
        assert_eq!((info.device, info.heap), (1, far));
        refused(rig.try_malloc_in(far, KIB, here), Status::INVALID_ARGUMENT)
            .says(&["\"far\" is on device 1", "stream belongs to device 0"]);
        let contradicting = rig.options().in_heap(far).on_device(0);
        refused(rig.try_malloc_ex(KIB, Stream::NULL, contradicting), Status::INVALID_ARGUMENT);
        rig.free(block, here);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn each_heap_counts_its_own_blocks_and_the_device_counts_all() {
    Setup::all().run(|rig| {
        let (stream, [default, one, other]) =
            (rig.stream(), rig.heaps(["default", "one", "other"]));
        let blocks = [(0, 1000), (default, 3 * MIB), (one, 2000), (one, PAGE), (other, 5000)]
            .map(|(heap, size)| rig.malloc_in(heap, size, stream));
        let each = [default, one, other].map(|heap| rig.heap_stats(heap));
        assert_eq!(each.map(|heap| heap.requested_bytes), [3 * MIB + 1000, PAGE + 2000, 5000]);
        assert_eq!(each.map(|heap| heap.live_allocations), [2, 2, 1]);
        let all = rig.stats();
        assert_eq!(all.requested_bytes, each.iter().map(|heap| heap.requested_bytes).sum());
        assert_eq!(all.held_bytes, each.iter().map(|heap| heap.held_bytes).sum());
        assert_eq!(all.reserved_bytes, each.iter().map(|heap| heap.reserved_bytes).sum());
        assert_eq!(all.held_bytes, rig.sim.counts().held_bytes);
        let infos = blocks.map(|block| rig.pool.query(block.end() - 1).unwrap());
        assert_eq!(infos.map(|info| info.heap), [default, default, one, one, other]);
        assert_eq!(BTreeSet::from(infos.map(|info| info.id)).len(), 5);

        rig.pool.free_sync(blocks[4].address).unwrap();
        rig.free_all(blocks[..4].to_vec(), stream);
        rig.assert_nothing_leaks();
        assert_eq!((rig.stats().total_frees, rig.heap_stats(one).total_frees), (5, 2));
        rig.churn_in(one, KIB, stream);
        assert_eq!((rig.stats().total_allocations, rig.heap_stats(one).total_allocations), (6, 3));
    });
}

#[test]
fn the_devices_peak_is_the_most_that_was_live_at_once() {
    Setup::pages().run(|rig| {
        let (stream, [one, other]) = (rig.stream(), rig.heaps(["one", "other"]));
        let first = rig.malloc(10 * MIB, stream);
        rig.churn_in(one, 100 * MIB, stream);
        rig.churn_in(other, 60 * MIB, stream);
        assert_eq!(rig.stats().peak_requested_bytes, 110 * MIB);
        let both = [one, other].map(|heap| rig.malloc_in(heap, 55 * MIB, stream));
        rig.free_all(both, stream);
        rig.trim();
        let peaks = || [rig.stats(), rig.heap_stats(one)].map(|stats| stats.peak_used_bytes);
        assert_eq!(peaks(), [120 * MIB, 100 * MIB]);

        rig.pool.reset_peaks(0).unwrap();
        assert_eq!(peaks(), [10 * MIB, 0]);
        assert_eq!(rig.heap_stats(one).peak_held_bytes, 0);
        rig.free(first, stream);
        rig.churn_in(one, 20 * MIB, stream);
        assert_eq!(peaks(), [20 * MIB, 20 * MIB]);
    });
}

#[test]
fn blocks_of_two_heaps_never_share_a_page() {
    Setup::pages().even_pages().run(|rig| {
        let (stream, heaps) = (rig.stream(), rig.heaps(["one", "other"]));
        for size in [512, 3 * MIB, 512, 3 * MIB] {
            heaps.iter().for_each(|&heap| _ = rig.malloc_in(heap, size, stream));
        }
        assert_eq!(heaps.map(|heap| rig.heap_stats(heap).held_bytes), [PAGE + SMALL_PAGE; 2]);
        assert_eq!(rig.sim.counts().handles, 4);
    });
}

#[test]
fn a_released_heaps_blocks_stay_valid_and_its_memory_returns_as_they_are_freed() {
    Setup::pages().even_pages().bytes().run(|rig| {
        let (stream, [heap]) = (rig.stream(), rig.heaps(["weights"]));
        let [idle, busy, first, last] = [(); 4].map(|()| rig.malloc_in(heap, PAGE, stream));
        rig.free(idle, stream);
        rig.settle();
        rig.pool.trim(0, u64::MAX).unwrap();
        rig.mark(last, 7, stream);
        rig.write(busy, stream);
        rig.free(busy, stream);
        rig.without_stall(|| rig.pool.heap_release(heap).unwrap());
        assert!((3 * PAGE..=4 * PAGE).contains(&rig.held()), "running work keeps its page");

        rig.expect(last, 7, stream);
        rig.settle();
        rig.free(first, stream);
        assert_eq!(rig.held(), PAGE);
        rig.free(last, stream);
        assert_eq!((rig.held(), rig.sim.counts().reserved_bytes), (0, 0));
        assert_eq!(rig.stats().total_frees, 4);
    });
}

#[test]
fn heaps_that_come_and_go_get_new_handles_and_leave_nothing() {
    Setup::pages().env("CUDASIM_LATENCY", 0).run(|rig| {
        let (stream, mut last) = (rig.stream(), 0);
        let mut lives = |count| {
            for _ in 0..count {
                let [heap] = rig.heaps(["scratch"]);
                assert!(heap > std::mem::replace(&mut last, heap));
                assert_eq!(
                    rig.heap_stats(heap),
                    Stats { limit_bytes: u64::MAX, ..Stats::default() }
                );
                rig.churn_in(heap, 3 * MIB, stream);
                rig.settle();
                rig.pool.heap_release(heap).unwrap();
            }
        };
        lives(200);
        let before = host_bytes();
        lives(2000);
        assert!(host_bytes() < before + 64 * KIB, "{} more", host_bytes() - before);
        assert_eq!((rig.stats().total_allocations, rig.sim.counts().reserved_bytes), (2200, 0));
    });
}

#[test]
fn ten_thousand_heaps_fit_in_the_address_space_and_empty_ones_hold_nothing() {
    Setup::pages().registered().capacity(80 * GIB).run(|rig| {
        let (stream, before) = (rig.stream(), host_bytes());
        let heaps: Vec<_> = (0..10_000).map(|n| rig.heaps([&n.to_string()])[0]).collect();
        assert_eq!((rig.held(), rig.sim.counts().memory_calls), (0, 0));
        assert!(host_bytes() - before < 10_000 * 2 * KIB);

        for &heap in &heaps {
            rig.churn_in(heap, 3 * MIB, stream);
            rig.settle();
        }
        assert!(rig.stats().peak_held_bytes <= 2 * PAGE && rig.stats().reserved_bytes < 4 * GIB);
        let blocks: Vec<_> =
            heaps[..1000].iter().map(|&heap| rig.malloc_in(heap, 3 * MIB, stream)).collect();
        assert!(rig.stats().reserved_bytes < 1000 * GIB);
        rig.free_all(blocks, stream);
        rig.assert_nothing_leaks();
        assert_eq!(rig.stats().reserved_bytes, 0);
    });
}

#[test]
fn a_heap_keeps_its_handle_and_limit_through_a_reset() {
    Setup::all().ordinary().run(|rig| {
        let [kept, released] = rig.heaps(["kept", "released"]);
        rig.pool.heap_set_limit(kept, 2 * PAGE).unwrap();
        let lost = [kept, released].map(|heap| rig.malloc_in(heap, PAGE, Stream::NULL));
        rig.pool.heap_release(released).unwrap();
        rig.cuda.primary_reset(0).unwrap();
        rig.cuda.use_device(0).unwrap();

        let stats = rig.heap_stats(kept);
        assert_eq!((stats.held_bytes, stats.used_bytes, stats.limit_bytes), (0, 0, 2 * PAGE));
        let block = rig.malloc_in(kept, PAGE, Stream::NULL);
        for lost in lost {
            refused(rig.pool.free(lost.address, Stream::NULL), Status::INVALID_POINTER);
        }
        rig.free(block, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_release_may_race_with_allocations() {
    Setup::pages().env("CUDASIM_LATENCY", 0).run(|rig| {
        let allocate = |stream| {
            for size in [KIB, 3 * MIB].into_iter().cycle().take(3000) {
                let [heap] = rig.heaps(["contested"]);
                match rig.try_malloc_in(heap, size, stream) {
                    Ok(block) => {
                        rig.write(block, stream);
                        assert_eq!(rig.pool.query(block.address).unwrap().heap, heap);
                        rig.free(block, stream);
                    }
                    failed => _ = refused(failed, Status::INVALID_ARGUMENT),
                }
            }
        };
        std::thread::scope(|scope| {
            let workers = rig.streams::<2>().map(|stream| scope.spawn(move || allocate(stream)));
            while !workers.iter().all(|worker| worker.is_finished()) {
                rig.pool.heap_release(rig.heaps(["contested"])[0]).unwrap();
                rig.heap_stats(rig.heaps(["bystander"])[0]);
            }
        });
        rig.assert_nothing_leaks();
    });
}

#[test]
fn the_devices_statistics_are_of_one_instant() {
    Setup::pages().registered().run(|rig| {
        let (stream, heaps) = (rig.stream(), rig.heaps(["default", "one", "other"]));
        let live = heaps.map(|heap| rig.malloc_in(heap, 512, stream));
        std::thread::scope(|scope| {
            let turns = heaps.iter().cycle().take(300_000);
            let worker = scope.spawn(move || {
                turns.for_each(|&heap| {
                    rig.free(rig.try_malloc_in(heap, MIB, stream).unwrap(), stream)
                })
            });
            while !worker.is_finished() {
                assert!(rig.stats().peak_requested_bytes <= MIB + 512 * live.len() as u64);
            }
        });
    });
}

#[test]
fn a_failure_is_not_counted_for_the_next_heap_in_a_released_ones_place() {
    Setup::pages().ordinary().run(|rig| {
        let [released] = rig.heaps(["released"]);
        rig.pool.on_out_of_memory(move |_, _| {
            rig.pool.heap_release(released).unwrap();
            rig.heaps(["next"]);
            false
        });
        refused(rig.try_malloc_in(released, 1000 * GIB, Stream::NULL), Status::OUT_OF_MEMORY);
        assert_eq!((rig.heap_stats(rig.heaps(["next"])[0]).failures, rig.stats().failures), (0, 1));
    });
}
