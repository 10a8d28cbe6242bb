//! Blocks from before a capture that are freed in it. Each test leaves work pending on one, and
//! then takes all the memory there is: so it asserts both that the block waits, and that it returns.

use crate::support::api::refused;
use crate::support::*;

const ALL: u64 = 4 * PAGE;

fn setup() -> Setup {
    Setup::caching().ordinary().limit(ALL + SMALL_PAGE)
}

/// Calls on these streams, and the end of their work, must not be taken for the block's.
fn finish(rig: &Rig, streams: &[Stream]) {
    for &stream in streams {
        rig.churn(KIB, stream);
        rig.cuda.stream_synchronize(stream).unwrap();
    }
}

/// Frees the block on a fork of `origin`'s capture, and drops the graph unlaunched.
fn free_on_fork(rig: &Rig, block: Block, origin: Stream, fork: Stream) {
    let (replay, ()) = rig.capture(origin, || {
        rig.order(fork, origin);
        rig.free(block, fork);
        rig.order(origin, fork);
    });
    rig.discard(replay);
}

#[test]
fn on_a_fork_of_a_stream_that_did_not_allocate_it() {
    for setup in [setup(), setup().old_driver()] {
        setup.run(|rig| {
            let [maker, origin, fork, other] = rig.streams();
            let block = rig.malloc(ALL, maker);
            rig.cuda.synchronize().unwrap();
            rig.read(block, origin);
            free_on_fork(rig, block, origin, fork);
            finish(rig, &[maker, fork]);
            rig.malloc(ALL, other);
        });
    }
}

#[test]
fn in_a_capture_that_has_failed() {
    setup().run(|rig| {
        let [origin, fork, other] = rig.streams();
        let block = rig.malloc(ALL, origin);
        rig.cuda.begin_capture(origin, CaptureMode::Global).unwrap();
        rig.order(fork, origin);
        rig.cuda.stream_query(origin).unwrap_err();
        rig.sim.reset_counts();
        rig.free(block, fork);
        refused(rig.try_malloc(ALL, other), Status::OUT_OF_MEMORY);
        rig.cuda.end_capture(origin).unwrap_err();
        finish(rig, &[fork]);
        rig.malloc(ALL, other);
    });
}

#[test]
fn when_it_is_an_earlier_graphs_output() {
    setup().run(|rig| {
        let [stream, fork, other] = rig.streams();
        let (first, output) = rig.capture(stream, || rig.malloc(ALL, stream));
        rig.launch(first, stream);
        rig.cuda.stream_synchronize(stream).unwrap();
        rig.read(output, stream);
        free_on_fork(rig, output, stream, fork);
        rig.discard(first);
        finish(rig, &[fork]);
        rig.malloc(ALL, other);
    });
}

#[test]
fn whichever_device_the_stream_is_on_and_whichever_is_current() {
    for (device, current) in [(0, 1), (1, 0), (1, 1)] {
        setup().devices(2).label((device, current)).run(|rig| {
            rig.pool.enable_peer(0, 1).unwrap();
            let (maker, stream) = (rig.stream(), rig.with_device(device, || rig.stream()));
            let block = rig.malloc(ALL, maker);
            rig.order(stream, maker);
            rig.read(block, stream);
            let free = || rig.with_device(current, || rig.free(block, stream));
            rig.discard(rig.capture(stream, free).0);
            finish(rig, &[maker]);
            rig.malloc(ALL, maker);
        });
    }
}

#[test]
fn when_its_recorded_stream_on_another_device_captures() {
    setup().devices(2).run(|rig| {
        rig.pool.enable_peer(0, 1).unwrap();
        let (owner, user) = (rig.stream(), rig.with_device(1, || rig.stream()));
        let block = rig.malloc(ALL, owner);
        rig.share(block, owner, user);
        let (replay, ()) = rig.capture(user, || {
            rig.free(block, owner);
            refused(rig.try_malloc(ALL, owner), Status::OUT_OF_MEMORY);
        });
        rig.discard(replay);
        rig.malloc(ALL, owner);
    });
}

#[test]
fn on_the_legacy_stream_while_a_blocking_stream_captures() {
    setup().run(|rig| {
        let (blocking, other) = (rig.cuda.stream_create_blocking().unwrap(), rig.stream());
        let block = rig.malloc(ALL, blocking);
        let (replay, ()) = rig.capture(blocking, || {
            rig.churn(KIB, blocking);
            rig.read(block, blocking);
            rig.free(block, Stream::NULL);
        });
        finish(rig, &[Stream::NULL]);
        rig.launch(replay, blocking);
        refused(rig.try_malloc(ALL, other), Status::OUT_OF_MEMORY).says(&["graphs"]);
        rig.launch(replay, blocking);
        rig.discard(replay);
        rig.malloc(ALL, other);
    });
}

#[test]
fn on_a_stream_that_is_destroyed_and_whose_handle_comes_back() {
    setup().run(|rig| {
        let (block, stream) = (rig.malloc_sync(ALL), rig.stream());
        rig.write(block, stream);
        rig.discard(rig.capture(stream, || rig.free(block, stream)).0);
        rig.destroy(stream);
        assert_eq!(rig.stream(), stream);
        finish(rig, &[stream]);
        rig.malloc(ALL, stream);
    });
}

/// With `scratch`, the pool runs short inside captures, where it can make no device fence.
#[test]
fn a_server_with_a_stream_and_a_graph_for_each_request_runs_for_ever() {
    for (waits, scratch) in [(true, false), (false, false), (true, true), (false, true)] {
        Setup::caching().ordinary().capacity(40 * PAGE).label((waits, scratch)).run(|rig| {
            for _ in 0..400 {
                let stream = rig.stream();
                let input = rig.malloc(PAGE, stream);
                let (replay, ()) = rig.capture(stream, || {
                    rig.read(input, stream);
                    rig.free(input, stream);
                    if scratch {
                        rig.churn(2 * PAGE, stream);
                    }
                });
                rig.launch(replay, stream);
                if waits {
                    rig.cuda.stream_synchronize(stream).unwrap();
                }
                rig.discard(replay);
                rig.destroy(stream);
            }
            assert!(rig.device_fences() <= 400 / 2, "{}", rig.device_fences());
            assert!(rig.sim.counts().streams <= 1);
            rig.settle();
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn no_device_fence_is_made_while_there_is_room() {
    Setup::caching().ordinary().run(|rig| {
        let [stream, unmet] = rig.streams();
        let block = rig.malloc(PAGE, stream);
        rig.discard(rig.capture(stream, || rig.free(block, stream)).0);
        rig.capture(unmet, || rig.malloc_many(20, 10 * PAGE, stream));
        assert_eq!(rig.device_fences(), 0);
    });
}

#[test]
fn no_device_fence_is_made_while_a_capture_is_known_to_be_open() {
    for known_by in ["a malloc", "a free", "a record", "the legacy stream"] {
        setup().label(known_by).run(|rig| {
            let [stream, other] = rig.streams();
            let open = match known_by {
                "the legacy stream" => rig.cuda.stream_create_blocking().unwrap(),
                _ => rig.stream(),
            };
            let (block, small) = (rig.malloc(ALL - PAGE, stream), rig.malloc(KIB, open));
            rig.discard(rig.capture(stream, || rig.free(block, stream)).0);
            // The graph lives on, so its end cannot be what tells the pool that the capture is over.
            rig.capture(open, || {
                match known_by {
                    "a malloc" => drop(rig.malloc(KIB, open)),
                    "a free" => rig.free(small, open),
                    "a record" => rig.pool.record_stream(small.address, open).unwrap(),
                    _ => {}
                }
                on_new_thread(|| {
                    refused(rig.try_malloc(ALL - PAGE, other), Status::OUT_OF_MEMORY);
                    rig.trim();
                });
            });
            rig.destroy(open);
            rig.malloc(ALL - PAGE, other);
        });
    }
}

#[test]
fn a_capture_that_was_met_only_in_a_free_is_spared_whatever_the_devices() {
    for (device, current, peer) in [(0, 0, true), (0, 1, true), (1, 0, false), (1, 1, true)] {
        setup().devices(2).label((device, current, peer)).run(|rig| {
            if peer {
                rig.pool.enable_peer(0, 1).unwrap();
            }
            let (maker, stream) = (rig.stream(), rig.with_device(device, || rig.stream()));
            let [earlier, block] = [2 * PAGE, PAGE].map(|size| rig.malloc(size, maker));
            rig.discard(rig.capture(maker, || rig.free(earlier, maker)).0);
            rig.order(stream, maker);
            rig.capture(stream, || {
                rig.with_device(current, || rig.free(block, stream));
                rig.trim();
            });
            // The graph lives on, so it is the stream's next call that shows the capture to be over.
            rig.churn(KIB, stream);
            rig.malloc(3 * PAGE, maker);
        });
    }
}

#[test]
fn a_large_request_in_a_capture_finds_the_memory_of_earlier_ones() {
    Setup::caching().ordinary().capacity(40 * PAGE).run(|rig| {
        let stream = rig.stream();
        for (input, scratch) in [(4 * PAGE, KIB); 4].into_iter().chain([(KIB, 30 * PAGE)]) {
            let input = rig.malloc(input, stream);
            let (replay, ()) = rig.capture(stream, || {
                rig.churn(scratch, stream);
                rig.free(input, stream);
            });
            rig.launch(replay, stream);
            rig.cuda.stream_synchronize(stream).unwrap();
            rig.discard(replay);
        }
    });
}

#[test]
fn a_destroyed_graphs_last_launch_is_waited_for() {
    setup().run(|rig| {
        let [stream, other] = rig.streams();
        let (replay, _) = rig.capture(stream, || rig.churn(ALL, stream));
        rig.launch(replay, stream);
        rig.discard(replay);
        rig.malloc(ALL, other);
    });
}

/// The wait for the capture has an end, so on a loaded machine this may take several tries.
#[test]
fn a_miss_waits_for_another_threads_capture_to_end() {
    Setup::pages().ordinary().limit(ALL + SMALL_PAGE).run(|rig| {
        let [stream, other] = rig.streams();
        eventually("the miss is served", || {
            let block = rig.malloc(ALL, stream);
            rig.discard(rig.capture(stream, || rig.free(block, stream)).0);
            std::thread::scope(|scope| {
                let (replay, miss) = rig.capture(stream, || {
                    rig.churn(KIB, stream);
                    let asked = rig.sim.calls("cuStreamIsCapturing");
                    let miss = scope.spawn(|| rig.try_malloc(ALL, other));
                    let has_waited = || rig.sim.calls("cuStreamIsCapturing") > asked + 20;
                    eventually("it waits", || has_waited() || miss.is_finished());
                    miss
                });
                rig.discard(replay);
                miss.join().unwrap().map(|block| rig.free(block, other)).is_ok()
            })
        });
    });
}
