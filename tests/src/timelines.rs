//! The pool's books on streams and graphs: reused once those are gone, and never before.

use crate::support::*;

/// More streams than the pool keeps apart before it takes an idle one's books for another.
const CROWD: usize = 2200;

/// What the process has from `malloc`.
fn host_bytes() -> u64 {
    // SAFETY: it takes no arguments and cannot fail.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as u64
}

#[track_caller]
fn assert_host_memory_is_flat(round: impl Fn()) {
    (0..100).for_each(|_| round());
    let before = host_bytes();
    (0..1000).for_each(|_| round());
    let grown = host_bytes().saturating_sub(before);
    assert!(grown < 32 * KIB, "{grown} bytes");
}

#[test]
fn streams_that_come_and_go_cost_no_host_memory() {
    Setup::pages().run(|rig| {
        assert_host_memory_is_flat(|| {
            let stream = rig.stream();
            rig.churn(KIB, stream);
            rig.cuda.stream_synchronize(stream).unwrap();
            rig.destroy(stream);
        });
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
        for &stream in &streams {
            rig.churn(KIB, stream);
            rig.sim.finish(stream).unwrap();
        }
        for &stream in streams.iter().rev() {
            rig.churn(KIB, stream);
        }
        rig.assert_nothing_leaks();
    });
}

#[test]
fn many_busy_streams_share_a_bounded_number_of_events() {
    Setup::pages().ordinary().run(|rig| {
        for stream in rig.streams::<100>() {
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
        Setup::pages()
            .ordinary()
            .env("VMMPOOL_STREAM_WAITS", "never")
            .label(behind)
            .run(|rig| {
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
fn a_failed_unregistration_leaves_the_stream_registered() {
    Setup::pages().registered().limit(PAGE).run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(2 * MIB, one);
        rig.sim.fail("cuEventRecord", 1, 1, Error::UNKNOWN);
        api::refused(rig.pool.unregister(one), Status::DRIVER);
        rig.sim.reset_counts();
        rig.churn(2 * MIB, one);
        assert_eq!(rig.sim.calls("*"), 0);
        rig.destroy(one);
        rig.malloc(PAGE, other);
    });
}

#[test]
fn a_registration_does_not_outlive_a_reset() {
    Setup::pages()
        .registered()
        .devices(2)
        .limit(PAGE)
        .run(|rig| {
            let survivor = rig.with_device(1, || rig.stream());
            let streams = [rig.stream(), rig.adopt(Stream::NULL)];
            rig.churn(PAGE, streams[0]);
            rig.cuda.primary_reset(0).unwrap();
            rig.cuda.use_device(0).unwrap();
            rig.churn(PAGE, Stream::NULL);
            for stream in streams {
                api::refused(rig.pool.unregister(stream), Status::INVALID_ARGUMENT);
            }
            rig.malloc(PAGE, rig.plain_stream());
            rig.destroy(survivor);
        });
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
