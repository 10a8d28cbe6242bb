//! The pool's books on streams and graphs: reused once those are gone, and never before.

use crate::support::*;

/// More streams than the pool keeps apart before it takes an idle one's books for another.
const CROWD: usize = 2200;

#[track_caller]
fn assert_host_memory_is_flat(mut round: impl FnMut()) {
    (0..100).for_each(|_| round());
    let before = host_bytes();
    (0..1000).for_each(|_| round());
    let grown = host_bytes().saturating_sub(before);
    assert!(grown < 32 * KIB, "{grown} bytes");
}

fn use_a_new_stream(rig: &Rig) {
    let stream = rig.stream();
    rig.churn(KIB, stream);
    rig.cuda.stream_synchronize(stream).unwrap();
    rig.destroy(stream);
}

#[test]
fn living_graphs_do_not_hide_the_books_of_streams_that_are_gone() {
    Setup::pages().run(|rig| {
        let stream = rig.plain_stream();
        for _ in 0..64 {
            rig.capture(stream, || rig.churn(KIB, stream));
        }
        assert_host_memory_is_flat(|| (0..10).for_each(|_| use_a_new_stream(rig)));
    });
}

#[test]
fn streams_that_come_and_go_cost_no_host_memory() {
    Setup::pages().run(|rig| {
        assert_host_memory_is_flat(|| use_a_new_stream(rig));
    });
}

#[test]
fn streams_that_come_and_go_beside_a_sync_free_cost_no_host_memory() {
    Setup::pages().ordinary().run(|rig| {
        assert_host_memory_is_flat(|| {
            let block = rig.malloc_sync(KIB);
            rig.sim.hold("cuCtxSynchronize", 1);
            std::thread::scope(|scope| {
                scope.spawn(|| rig.pool.free_sync(block.address).unwrap());
                assert!(rig.sim.wait_held("cuCtxSynchronize", PATIENCE));
                let stream = rig.stream();
                rig.churn(KIB, stream);
                rig.destroy(stream);
                rig.sim.release("cuCtxSynchronize");
            });
        });
    });
}

/// Nothing tells the pool that a stream is gone, if its handle never comes back.
#[test]
fn past_a_crowd_more_idle_streams_cost_no_host_memory() {
    Setup::pages().ordinary().run(|rig| {
        // The first books can never be taken, so the search must move on.
        rig.pool.register(rig.stream()).unwrap();
        let mut streams: Vec<_> = (0..3 * CROWD).map(|_| rig.stream()).collect();
        let mut round = || {
            let stream = streams.pop().unwrap();
            rig.churn(KIB, stream);
            rig.cuda.stream_synchronize(stream).unwrap();
        };
        (0..2 * CROWD).for_each(|_| round());
        assert_host_memory_is_flat(round);
    });
}

#[test]
fn graphs_that_come_and_go_cost_no_host_memory() {
    Setup::pages().ordinary().run(|rig| {
        let stream = rig.stream();
        assert_host_memory_is_flat(|| {
            rig.discard(rig.capture(stream, || rig.churn(PAGE, stream)).0);
            rig.settle();
        });
    });
}

#[test]
fn a_crowd_of_new_streams_never_inherits_pending_memory() {
    Setup::pages().run(|rig| {
        let (busy, captured) = (rig.stream(), rig.plain_stream());
        let (replay, scratch) = rig.capture(captured, || rig.churn(2 * MIB, captured));
        let pending = rig.churn(2 * MIB, busy);
        // Twice over, so that each has its turn to be taken.
        for _ in 0..2 * CROWD {
            let stream = rig.plain_stream();
            let block = rig.churn(2 * MIB, stream);
            assert!(!block.overlaps(pending) && !block.overlaps(scratch));
            rig.sim.finish(stream).unwrap();
        }
        rig.launch(replay, captured);
        assert_eq!(rig.churn(2 * MIB, busy), pending);
    });
}

#[test]
fn a_stream_whose_books_were_taken_is_a_stranger_to_their_new_owner() {
    Setup::pages().ordinary().run(|rig| {
        let streams: Vec<_> = (0..CROWD).map(|_| rig.stream()).collect();
        // A registered stream looks idle whatever it has freed, and must keep its books.
        for &stream in &streams[..10] {
            rig.pool.register(stream).unwrap();
        }
        for &stream in &streams[10..] {
            rig.churn(KIB, stream);
            rig.sim.finish(stream).unwrap();
        }
        for &stream in streams.iter().rev() {
            rig.churn(KIB, stream);
        }
        rig.assert_nothing_leaks();
    });
}

/// The free has found the stream's books, and has yet to record its event, when they are taken.
#[test]
fn a_free_does_not_go_on_books_that_were_taken_meanwhile() {
    Setup::pages().ordinary().run(|rig| {
        let freeing = rig.stream();
        let block = rig.malloc(KIB, freeing);
        let crowd: Vec<_> = (0..2 * CROWD).map(|_| rig.stream()).collect();
        rig.write(block, freeing);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                rig.with_device(0, || {
                    rig.sim.hold("cuCtxGetCurrent", 1);
                    rig.pool.free(block.address, freeing).unwrap();
                })
            });
            assert!(rig.sim.wait_held("cuCtxGetCurrent", PATIENCE));
            crowd.iter().for_each(|&stream| _ = rig.malloc(KIB, stream));
            rig.sim.release("cuCtxGetCurrent");
        });
        assert!(crowd.iter().rev().all(|&stream| !rig.malloc(KIB, stream).overlaps(block)));
    });
}

#[test]
fn many_busy_streams_share_a_bounded_number_of_events() {
    Setup::pages().ordinary().run(|rig| {
        let streams: [Stream; 100] = rig.streams();
        // The first has many events from before the crowd, and goes on.
        for stream in streams.into_iter().chain([streams[0]; 20]) {
            for _ in 0..100 {
                rig.churn(KIB, stream);
            }
        }
        assert!(rig.sim.counts().events < 5000, "{:?}", rig.sim.counts());
        rig.assert_nothing_leaks();
    });
}

/// The pool keeps far fewer events than these frees, so it must choose which.
#[test]
fn a_stream_that_runs_far_behind_gives_up_most_of_what_it_has_finished() {
    for behind in [20, 400] {
        Setup::pages().ordinary().env("VMMPOOL_STREAM_WAITS", "never").label(behind).run(|rig| {
            let [late, other] = rig.streams();
            // Every event that the pool has had before must count as given back.
            for _ in 0..5000 {
                rig.churn(KIB, other);
            }
            rig.sim.stream_latency(late, behind).unwrap();
            let blocks = rig.malloc_many(2000, 2 * MIB, other);
            rig.settle();
            rig.order(late, other);
            for &block in blocks.iter().step_by(2) {
                rig.write(block, late);
                rig.free(block, late);
                rig.sim.advance(1);
            }
            rig.pool.set_limit(0, rig.held()).unwrap();
            let mut reused = 0;
            while rig.stats().host_stalls == 0 {
                rig.malloc(2 * MIB, other);
                reused += 1;
            }
            assert!(reused >= 1000 - behind * 3 / 2, "{reused}");
        });
    }
}

#[test]
fn a_sync_free_or_a_reset_completes_only_that_devices_work() {
    for reset in [false, true] {
        Setup::pages().devices(2).label(reset).run(|rig| {
            let [one, other] = rig.with_device(1, || rig.streams());
            let (pending, block) = (rig.churn(PAGE, one), rig.malloc_sync(KIB));
            if reset {
                rig.cuda.primary_reset(0).unwrap();
                rig.cuda.use_device(0).unwrap();
                rig.malloc_sync(KIB);
            } else {
                rig.pool.free_sync(block.address).unwrap();
            }
            assert!(!rig.malloc(PAGE, other).overlaps(pending));
        });
    }
}

#[test]
fn a_reset_leaves_another_devices_spare_events() {
    Setup::pages().ordinary().devices(2).run(|rig| {
        rig.with_device(1, || rig.churn(KIB, Stream::NULL));
        rig.churn(KIB, Stream::NULL);
        rig.trim();
        rig.cuda.primary_reset(0).unwrap();
        rig.sim.reset_counts();
        rig.trim();
        rig.with_device(1, || rig.churn(KIB, Stream::NULL));
        assert_eq!(rig.sim.calls("cuEventCreate"), 0);
    });
}

#[test]
fn two_threads_own_streams_are_two_branches_of_a_capture() {
    Setup::pages().ordinary().run(|rig| {
        let (cuda, stream) = (&rig.cuda, Stream::PER_THREAD);
        let [fork, join] = [(); 2].map(|()| cuda.event_create().unwrap());
        let (replay, ()) = rig.capture(stream, || {
            cuda.event_record(fork, stream).unwrap();
            let mine = rig.churn(PAGE, stream);
            on_new_thread(|| {
                cuda.use_device(0).unwrap();
                cuda.stream_wait_event(stream, fork).unwrap();
                assert!(!rig.churn(PAGE, stream).overlaps(mine));
                cuda.event_record(join, stream).unwrap();
            });
            cuda.stream_wait_event(stream, join).unwrap();
        });
        rig.launch(replay, stream);
    });
}

#[test]
fn one_miss_learns_how_far_a_busy_stream_has_come() {
    Setup::pages().ordinary().run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(KIB, other);
        for (index, block) in rig.malloc_many(40, PAGE, one).into_iter().enumerate() {
            rig.write(block, one);
            rig.free(block, one);
            if index == 29 {
                rig.settle();
            }
        }
        let held = rig.held();
        rig.malloc(30 * PAGE, other);
        assert_eq!((rig.held(), rig.stats().stream_waits), (held, 0));
    });
}

#[test]
fn a_failed_query_loses_no_fence() {
    Setup::pages().ordinary().run(|rig| {
        rig.churn(PAGE, rig.stream());
        rig.sim.fail("cuEventQuery", 1, 1, Error::UNKNOWN);
        api::refused(rig.pool.trim(0, 0), Status::DRIVER);
        rig.assert_nothing_leaks();
    });
}
