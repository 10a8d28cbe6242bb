//! Streams that the pool cannot identify or fence, because they capture or are about to.

use crate::support::api::refused;
use crate::support::*;

const ALL: u64 = 4 * PAGE;

fn setup() -> Setup {
    Setup::caching().ordinary().limit(ALL + SMALL_PAGE)
}

/// A malloc and a free, which let the pool record what it owes on the stream.
fn call_on(rig: &Rig, stream: Stream) {
    rig.churn(KIB, stream);
}

/// Frees the block in a capture of `stream`, and lets the graph go unlaunched.
fn free_in_a_capture(rig: &Rig, block: Block, stream: Stream) {
    rig.discard(rig.capture(stream, || rig.free(block, stream)).0);
    rig.sim.wait_callbacks();
}

fn a_handle_comes_back_inside_a_capture(rig: &Rig) {
    let (cuda, origin) = (&rig.cuda, rig.stream());
    let (replay, ()) = rig.capture(origin, || {
        rig.churn(KIB, origin);
        let branches = [(); 2].map(|()| {
            let (stream, join) = (rig.stream(), cuda.event_create().unwrap());
            rig.order(stream, origin);
            let block = rig.churn(PAGE, stream);
            cuda.event_record(join, stream).unwrap();
            rig.destroy(stream);
            (stream, block, join)
        });
        assert_eq!(branches[0].0, branches[1].0);
        assert!(!branches[0].1.overlaps(branches[1].1));
        for (.., join) in branches {
            cuda.stream_wait_event(origin, join).unwrap();
        }
        // The same stream still reuses its memory, across a fork and a join.
        let (first, side) = (rig.churn(PAGE, origin), rig.stream());
        rig.order(side, origin);
        rig.sim.write(side, 0, 0).unwrap();
        rig.order(origin, side);
        assert_eq!(rig.churn(PAGE, origin), first);
    });
    rig.launch(replay, origin);
}

#[test]
fn a_handle_that_comes_back_inside_a_capture_is_another_branch() {
    setup().run(a_handle_comes_back_inside_a_capture);
}

#[test]
fn branches_are_told_apart_on_a_driver_from_before_edge_data() {
    let path = process::release_folder().join("sim/libcuda-12.0.so");
    if process::current_case().is_none() {
        // A copy of the stand-in in which the later forms have other names.
        let mut bytes = std::fs::read(process::driver()).unwrap();
        for name in ["cuStreamGetCaptureInfo_v3\0", "cuGraphNodeGetDependencies_v2\0"] {
            let at = bytes.windows(name.len()).position(|found| found == name.as_bytes());
            bytes[at.unwrap()] = b'x';
        }
        std::fs::write(&path, bytes).unwrap();
    }
    let setup = Setup::pages().ordinary().env("TEST_DRIVER", path.display());
    setup.run(a_handle_comes_back_inside_a_capture);
}

#[test]
fn a_stream_first_met_in_a_capture_pays_its_fence_at_its_next_call() {
    setup().run(|rig| {
        let (block, stream) = (rig.malloc_sync(ALL), rig.stream());
        rig.write(block, stream);
        free_in_a_capture(rig, block, stream);
        call_on(rig, Stream::NULL);
        call_on(rig, stream);
        rig.malloc(ALL, rig.stream());
    });
}

#[test]
fn a_new_stream_at_a_strangers_handle_does_not_pay_its_fence() {
    setup().run(|rig| {
        let (block, stream) = (rig.malloc_sync(ALL), rig.stream());
        rig.write(block, stream);
        free_in_a_capture(rig, block, stream);
        rig.destroy(stream);
        assert_eq!(rig.stream(), stream);
        call_on(rig, Stream::NULL);
        call_on(rig, stream);
        refused(rig.try_malloc(ALL, stream), Status::OUT_OF_MEMORY).says(&["pool_free_sync"]);
        rig.pool.free_sync(rig.malloc_sync(KIB).address).unwrap();
        rig.malloc(ALL, stream);
    });
}

#[test]
fn a_block_of_a_failed_capture_returns_at_its_streams_next_call() {
    setup().run(|rig| {
        let stream = rig.stream();
        rig.cuda.begin_capture(stream, CaptureMode::Global).unwrap();
        let block = rig.malloc(ALL, stream);
        rig.cuda.stream_query(stream).unwrap_err();
        rig.sim.reset_counts();
        rig.free(block, stream);
        rig.cuda.end_capture(stream).unwrap_err();
        rig.sim.wait_callbacks();
        call_on(rig, stream);
        rig.malloc(ALL, rig.stream());
    });
}

#[test]
fn a_block_whose_allocating_stream_is_gone_waits_for_a_sync_free() {
    setup().run(|rig| {
        let [maker, stream] = rig.streams();
        call_on(rig, stream);
        free_in_a_capture(rig, rig.malloc(ALL, maker), stream);
        rig.destroy(maker);
        call_on(rig, stream);
        refused(rig.try_malloc(ALL, stream), Status::OUT_OF_MEMORY).says(&["pool_free_sync"]);
        rig.pool.free_sync(rig.malloc_sync(KIB).address).unwrap();
        rig.malloc(ALL, stream);
    });
}

#[test]
fn a_living_graph_is_not_blamed_on_a_missing_call() {
    setup().run(|rig| {
        let stream = rig.stream();
        let (_, output) = rig.capture(stream, || rig.malloc(ALL, stream));
        rig.free(output, stream);
        let failure = refused(rig.try_malloc(ALL, stream), Status::OUT_OF_MEMORY);
        assert!(!failure.message.contains("pool_free_sync"), "{failure:?}");
    });
}

/// A driver thread reports the end. On a loaded machine that may take several tries to be in time.
#[test]
fn a_miss_waits_a_moment_for_a_graph_to_end() {
    Setup::pages().ordinary().limit(ALL).run(|rig| {
        let stream = rig.stream();
        eventually("a miss is served by a graph that ends during it", || {
            let (replay, _) = rig.capture(stream, || rig.churn(ALL, stream));
            let outcome = std::thread::scope(|scope| {
                scope.spawn(|| {
                    std::thread::sleep(std::time::Duration::from_millis(10));
                    rig.with_device(0, || rig.discard(replay));
                });
                rig.try_malloc(ALL, stream)
            });
            rig.settle();
            outcome.is_ok()
        });
    });
}

/// A record there would race the start of a blocking stream's capture.
#[test]
fn only_a_call_that_names_the_legacy_stream_touches_it() {
    setup().run(|rig| {
        let (blocking, other) = (rig.cuda.stream_create_blocking().unwrap(), rig.stream());
        let block = rig.malloc(ALL, Stream::NULL);
        rig.capture(blocking, || rig.free(block, Stream::NULL));
        rig.sim.reset_counts();
        refused(rig.try_malloc(ALL, other), Status::OUT_OF_MEMORY);
        rig.trim();
        assert_eq!(rig.sim.calls("cuEventRecord"), 0);
        call_on(rig, Stream::NULL);
        rig.malloc(ALL, other);
    });
}

#[test]
fn a_recorded_stream_may_begin_to_capture_during_the_free() {
    for known in [true, false] {
        setup().label(known).run(|rig| {
            let [owner, user] = rig.streams();
            rig.pool.register(owner).unwrap();
            // Too small for its free to earn the registered stream an event.
            let block = rig.malloc(PAGE, owner);
            rig.order(user, owner);
            rig.read(block, user);
            let record = || rig.pool.record_stream(block.address, user).unwrap();
            if known {
                record();
            } else {
                rig.discard(rig.capture(user, record).0);
                rig.sim.wait_callbacks();
            }
            rig.sim.reset_counts();
            rig.sim.hold("cuEventRecord", 1);
            std::thread::scope(|scope| {
                let freeing = scope.spawn(|| rig.free(block, owner));
                assert!(rig.sim.wait_held("cuEventRecord", PATIENCE));
                let (replay, ()) = rig.capture(user, || {
                    rig.sim.release("cuEventRecord");
                    freeing.join().unwrap();
                    assert!(!known || rig.sim.calls("cuStreamGetId") == 0);
                    rig.trim();
                });
                rig.discard(replay);
            });
            assert!(!rig.churn(PAGE, owner).overlaps(block));
            call_on(rig, user);
            rig.malloc(ALL, owner);
        });
    }
}

#[test]
fn an_event_that_a_capture_swallowed_is_replaced() {
    for stalls in [false, true] {
        setup().env("VMMPOOL_STREAM_WAITS", "never").label(stalls).run(|rig| {
            let [one, other] = rig.streams();
            rig.churn(ALL, one);
            // A trim polls first, and asks again before it blocks.
            let nth = if stalls { 2 } else { 1 };
            rig.sim.fail("cuEventQuery", nth, 1, Error(907));
            rig.trim();
            assert_eq!(rig.held(), ALL);
            call_on(rig, one);
            rig.malloc(ALL, other);
        });
    }
}

#[test]
fn a_stream_that_cannot_be_waited_for_is_passed_over_for_one_that_can() {
    Setup::pages().ordinary().limit(2 * PAGE).run(|rig| {
        let ([lender, taker], blocking) =
            (rig.streams(), rig.cuda.stream_create_blocking().unwrap());
        rig.pool.register(Stream::NULL).unwrap();
        let [barred, lent] = [Stream::NULL, lender].map(|stream| rig.malloc(PAGE, stream));
        rig.free(barred, Stream::NULL);
        rig.free(lent, lender);
        rig.capture(blocking, || assert_eq!(rig.without_stall(|| rig.malloc(PAGE, taker)), lent));
    });
}
