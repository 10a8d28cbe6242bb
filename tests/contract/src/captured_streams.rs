//! Streams that the pool cannot identify or fence, because they capture or are about to.

use crate::support::*;

const ALL: u64 = 4 * PAGE;

fn setup() -> Setup {
    Setup::caching().ordinary().limit(ALL + SMALL_PAGE)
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
    Setup::pages().ordinary().old_driver().run(a_handle_comes_back_inside_a_capture);
}

/// A thread of the driver's reports a graph's end, some time after the call that destroyed it.
#[test]
fn a_miss_learns_of_a_graph_that_was_destroyed_just_before_it() {
    Setup::pages().ordinary().limit(ALL).run(|rig| {
        let stream = rig.stream();
        for _ in 0..300 {
            rig.discard(rig.capture(stream, || rig.churn(ALL, stream)).0);
        }
    });
}

/// A record there would race the start of a blocking stream's capture.
#[test]
fn only_a_call_that_names_the_legacy_stream_touches_it() {
    setup().run(|rig| {
        let (blocking, other) = (rig.cuda.stream_create_blocking().unwrap(), rig.stream());
        let block = rig.malloc(ALL, Stream::NULL);
        let (replay, ()) = rig.capture(blocking, || {
            rig.churn(KIB, blocking);
            rig.free(block, Stream::NULL);
        });
        rig.sim.reset_counts();
        rig.trim();
        assert_eq!((rig.held(), rig.sim.calls("cuEventRecord")), (ALL + rig.stats().free_bytes, 0));
        rig.discard(replay);
        rig.malloc(ALL, other);
        assert_eq!(rig.sim.calls("cuEventRecord"), 0);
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
            rig.malloc(ALL, other);
            assert_eq!(rig.device_fences(), 1);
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
