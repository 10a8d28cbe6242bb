//! Stream order: who may have freed memory, and when.

use crate::support::api::refused;
use crate::support::*;

const SIZES: [u64; 3] = [4 * KIB, 5 * MIB, 2 * PAGE];

/// Without this, every test that relies on the race detector could be passing for nothing.
#[test]
fn a_missing_record_is_caught_as_a_race() {
    Setup::caching().is_stopped(|rig| {
        let [owner, user] = rig.streams();
        let block = rig.malloc(PAGE, owner);
        rig.order(user, owner);
        rig.read(block, user);
        rig.free(block, owner);
        eprintln!("armed");
        rig.malloc(PAGE, owner);
    });
}

#[test]
fn a_stream_reuses_its_own_pending_memory_without_a_wait() {
    Setup::caching().run(|rig| {
        let stream = rig.stream();
        for size in SIZES {
            rig.churn(size, stream);
            let held = rig.held();
            rig.without_stall(|| rig.churn(size, stream));
            assert_eq!(rig.held(), held);
        }
        assert_eq!(rig.sim.calls("cuStreamWaitEvent"), 0);
    });
}

#[test]
fn with_room_to_grow_no_stream_waits_for_another() {
    Setup::all().run(|rig| {
        let [one, other] = rig.streams();
        for size in SIZES {
            let pending = rig.without_stall(|| rig.churn(size, one));
            assert!(!rig.without_stall(|| rig.malloc(size, other)).overlaps(pending));
        }
        assert_eq!(rig.sim.calls("cuStreamWaitEvent"), 0);
    });
}

#[test]
fn finished_memory_serves_another_stream_where_it_lies() {
    Setup::caching().run(|rig| {
        let [one, other] = rig.streams();
        let first = rig.churn(4 * PAGE, one);
        rig.settle();
        let calls = rig.sim.counts().memory_calls;
        assert_eq!(rig.malloc(4 * PAGE, other), first);
        assert_eq!(rig.sim.counts().memory_calls, calls);
    });
}

#[test]
fn a_block_belongs_to_the_stream_that_freed_it() {
    Setup::all().limit(2 * PAGE).run(|rig| {
        let [maker, user] = rig.streams();
        let block = rig.malloc(2 * PAGE, maker);
        rig.order(user, maker);
        rig.write(block, user);
        rig.free(block, user);
        rig.malloc(2 * PAGE, maker);
    });
}

#[test]
fn merged_blocks_wait_for_the_later_free() {
    for reversed in [false, true] {
        Setup::on(Backend::SPLITTING).limit(PAGE).label(reversed).run(|rig| {
            let [one, other] = rig.streams();
            rig.churn(PAGE, one);
            let mut halves = rig.malloc_many(2, PAGE / 2, one);
            if reversed {
                halves.reverse();
            }
            rig.free(halves[0], one);
            rig.settle();
            rig.write(halves[1], one);
            rig.free(halves[1], one);
            rig.malloc(PAGE, other);
        });
    }
}

#[test]
fn neighbours_freed_on_two_streams_wait_for_both() {
    for finished in 0..3 {
        Setup::on(Backend::SPLITTING).limit(PAGE).label(finished).run(|rig| {
            let streams @ [left, right, third] = rig.streams();
            rig.churn(PAGE, left);
            rig.settle();
            let halves = [rig.malloc(PAGE / 2, left), rig.malloc(PAGE / 2, right)];
            rig.write(halves[0], left);
            rig.free(halves[0], left);
            rig.free(halves[1], right);
            rig.sim.finish(streams[finished]).unwrap();
            rig.malloc(PAGE, third);
        });
    }
}

#[test]
fn the_rest_of_a_split_block_is_still_pending() {
    Setup::on(Backend::SPLITTING).run(|rig| {
        let [one, other] = rig.streams();
        let whole = rig.churn(4 * PAGE, one);
        assert!(rig.malloc(PAGE, one).overlaps(whole));
        assert!(!rig.malloc(2 * PAGE, other).overlaps(whole));
    });
}

#[test]
fn finished_pages_of_an_unfinished_run_are_reused() {
    Setup::pages().run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(KIB, other);
        let [old, new] = [rig.malloc(8 * PAGE, one), rig.malloc(2 * PAGE, one)];
        rig.free(old, one);
        rig.settle();
        rig.write(new, one);
        rig.free(new, one);
        let held = rig.held();
        rig.without_stall(|| rig.malloc(8 * PAGE, other));
        assert_eq!((rig.held(), rig.stats().stream_waits), (held, 0));
    });
}

#[test]
fn a_recorded_stream_delays_reuse_until_its_work_up_to_the_free_is_done() {
    Setup::all().run(|rig| {
        let [owner, user, other] = rig.streams();
        for size in SIZES {
            let block = rig.malloc(size, owner);
            rig.share(block, owner, user);
            // What counts is its work at the free, not at the record.
            rig.settle();
            rig.read(block, user);
            rig.without_stall(|| rig.free(block, owner));
            assert!(rig.stats().pending_bytes >= size);
            rig.free(rig.malloc(size, owner), owner);
            rig.free(rig.malloc(size, other), other);
        }
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_block_waits_for_each_of_its_recorded_streams_and_its_own() {
    for last in 0..9 {
        Setup::caching().label(last).run(|rig| {
            let streams: [Stream; 9] = rig.streams();
            let block = rig.malloc(2 * PAGE, streams[0]);
            for user in streams.into_iter().chain(streams) {
                rig.share(block, streams[0], user);
            }
            rig.settle();
            rig.read(block, streams[last]);
            rig.free(block, streams[0]);
            let other = rig.stream();
            assert!(!rig.malloc(2 * PAGE, other).overlaps(block));

            rig.settle();
            assert!(rig.malloc(2 * PAGE, other).overlaps(block));
            assert_eq!(rig.stats().pending_bytes, 0);
        });
    }
}

#[test]
fn a_record_does_not_outlive_its_block() {
    Setup::caching().run(|rig| {
        let [owner, user] = rig.streams();
        let block = rig.malloc(2 * PAGE, owner);
        rig.share(block, owner, user);
        rig.free(block, owner);
        rig.destroy(user);
        rig.settle();
        assert_eq!(rig.churn(2 * PAGE, owner), block);
        assert_eq!(rig.stats().pending_bytes, 0);
    });
}

#[test]
fn recorded_blocks_do_not_pile_up_once_finished() {
    Setup::all().run(|rig| {
        let [owner, user] = rig.streams();
        for _ in 0..500 {
            let block = rig.malloc(MIB, owner);
            rig.share(block, owner, user);
            rig.free(block, owner);
            rig.settle();
        }
        assert!(rig.stats().peak_held_bytes <= 2 * PAGE, "{:?}", rig.stats());
        assert!(rig.sim.counts().events < 300);
    });
}

#[test]
fn a_sync_block_is_usable_at_once_on_any_stream() {
    for limit in [2 * PAGE, GIB] {
        Setup::all().limit(limit).run(|rig| {
            let [one, other] = rig.streams();
            for earlier in [one, rig.adopt(Stream::NULL)] {
                rig.churn(2 * PAGE, earlier);
                let block = rig.malloc_sync(2 * PAGE);
                rig.write(block, other);
                rig.free(block, other);

                rig.churn(2 * PAGE, earlier);
                let block = rig.try_malloc_ex(2 * PAGE, earlier, rig.options().sync()).unwrap();
                rig.write(block, other);
                rig.free(block, other);
            }
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_sync_free_waits_for_streams_that_the_pool_never_met() {
    Setup::all().run(|rig| {
        let (known, unknown) = (rig.stream(), rig.plain_stream());
        for block in [rig.malloc_sync(PAGE), rig.malloc(PAGE, known)] {
            rig.order(unknown, known);
            rig.write(block, unknown);
            rig.pool.free_sync(block.address).unwrap();
            assert!(!rig.is_busy(unknown) && !rig.is_busy(known));
            refused(rig.pool.free_sync(block.address), Status::INVALID_POINTER);
        }
        rig.churn(2 * PAGE, known);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_sync_free_does_not_cover_frees_made_while_it_waits() {
    Setup::caching().run(|rig| {
        let [one, other] = rig.streams();
        let (waited, late) = (rig.malloc_sync(KIB), rig.malloc(2 * PAGE, one));
        rig.sim.hold("cuCtxSynchronize", 1);
        std::thread::scope(|scope| {
            let waiter = scope.spawn(|| rig.pool.free_sync(waited.address).unwrap());
            assert!(rig.sim.wait_held("cuCtxSynchronize", PATIENCE));
            // Stop it again after the wait, before it looks at the pool.
            rig.sim.hold("cuCtxPopCurrent", 1);
            rig.sim.release("cuCtxSynchronize");
            eventually("the wait ends", || {
                waiter.is_finished()
                    || rig.sim.wait_held("cuCtxPopCurrent", std::time::Duration::ZERO)
            });
            if waiter.is_finished() {
                rig.sim.release("cuCtxPopCurrent");
            }
            rig.write(late, one);
            rig.free(late, one);
            rig.sim.release("cuCtxPopCurrent");
        });
        assert!(!rig.malloc(2 * PAGE, other).overlaps(late));
    });
}

#[test]
fn a_thousand_busy_streams_do_not_cost_a_thousand_queries_a_miss() {
    Setup::pages().run(|rig| {
        for _ in 0..1000 {
            rig.churn(4 * KIB, rig.stream());
        }
        let stream = rig.stream();
        rig.malloc_many(50, PAGE, stream);
        rig.sim.reset_counts();
        rig.malloc_many(10, PAGE, stream);
        assert!(rig.sim.calls("*") < 10 * 250, "{} calls", rig.sim.calls("*"));
    });
}

#[test]
fn a_busy_stream_does_not_cost_an_event_for_each_free() {
    Setup::pages().run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(KIB, other);
        for _ in 0..5000 {
            rig.churn(2 * PAGE, one);
        }
        assert!(rig.sim.counts().events < 1000, "{:?}", rig.sim.counts());
        rig.malloc(2 * PAGE, other);
    });
}

#[test]
fn a_stall_ends_as_soon_as_the_request_fits() {
    Setup::caching().limit(8 * PAGE).env("VMMPOOL_STREAM_WAITS", "never").run(|rig| {
        let streams: [Stream; 8] = rig.streams();
        let blocks = streams.map(|stream| rig.malloc(PAGE, stream));
        for (block, stream) in blocks.into_iter().zip(streams) {
            rig.free(block, stream);
        }
        rig.malloc(PAGE, rig.stream());
        assert_eq!(streams.into_iter().filter(|&stream| rig.is_busy(stream)).count(), 7);
    });
}
