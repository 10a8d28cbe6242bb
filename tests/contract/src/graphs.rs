//! Stream capture. `Rig::capture` uses the global mode, and every case fails if a capture is
//! invalidated. A captured stream cannot be registered; the streams around it are.

use crate::support::api::refused;
use crate::support::*;

/// Takes memory until there is none, with work on all of it, and gives it back.
#[track_caller]
fn assert_out_of_reach(rig: &Rig, block: Block, stream: Stream) {
    rig.trim();
    let mut taken = Vec::new();
    while let Ok(other) = rig.try_malloc(PAGE, stream) {
        assert!(!other.overlaps(block));
        rig.write(other, stream);
        taken.push(other);
    }
    assert!(!taken.is_empty() && taken.len() as u64 * PAGE + block.size <= rig.sim.get("capacity"));
    rig.free_all(taken, stream);
}

fn setup() -> Setup {
    Setup::all().capacity(12 * PAGE)
}

#[test]
fn the_pools_first_call_may_be_inside_a_capture() {
    for mode in [CaptureMode::Global, CaptureMode::ThreadLocal, CaptureMode::Relaxed] {
        setup().ordinary().env("VMMPOOL_PREALLOCATE", PAGE).label(mode).run(|rig| {
            let stream = rig.plain_stream();
            rig.cuda.begin_capture(stream, mode).unwrap();
            rig.churn(KIB, stream);
            rig.churn(2 * PAGE, stream);
            let graph = rig.cuda.end_capture(stream).unwrap();
            rig.cuda.graph_destroy(graph).unwrap();
            rig.settle();
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn memory_stays_until_the_graph_its_clones_executables_and_launches_are_gone() {
    setup().run(|rig| {
        let (stream, other) = (rig.plain_stream(), rig.stream());
        let (replay, block) = rig.capture(stream, || rig.churn(2 * PAGE, stream));
        assert_out_of_reach(rig, block, stream);
        rig.launch(replay, stream);

        let clone = rig.cuda.graph_clone(replay.graph).unwrap();
        rig.discard(replay);
        rig.settle();
        assert_out_of_reach(rig, block, other);

        let exec = rig.cuda.graph_instantiate(clone).unwrap();
        rig.cuda.graph_destroy(clone).unwrap();
        rig.settle();
        assert_out_of_reach(rig, block, other);

        rig.cuda.graph_launch(exec, stream).unwrap();
        rig.cuda.graph_exec_destroy(exec).unwrap();
        rig.churn(2 * PAGE, other);

        rig.settle();
        rig.churn(12 * PAGE, other);
        rig.assert_nothing_leaks();
        assert_eq!(rig.sim.counts().user_objects, 0);
    });
}

#[test]
fn a_capture_reuses_its_own_memory_on_the_same_stream() {
    Setup::caching().run(|rig| {
        let stream = rig.plain_stream();
        let (replay, ()) = rig.capture(stream, || {
            for _ in 0..100 {
                rig.churn(4 * PAGE, stream);
            }
        });
        assert_eq!(rig.held(), 4 * PAGE);
        rig.launch(replay, stream);
        rig.launch(replay, stream);
    });
}

#[test]
fn branches_of_a_capture_do_not_share_memory() {
    setup().ordinary().run(|rig| {
        let [stream, branch] = rig.streams();
        let (replay, ()) = rig.capture(stream, || {
            rig.order(branch, stream);
            let [left, right] = [stream, branch].map(|stream| rig.churn(2 * PAGE, stream));
            assert!(!left.overlaps(right));
            rig.churn(2 * PAGE, branch);

            let shared = rig.malloc(2 * PAGE, stream);
            rig.share(shared, stream, branch);
            rig.free(shared, stream);
            assert!(!rig.churn(2 * PAGE, stream).overlaps(shared));
            rig.order(stream, branch);
        });
        rig.launch(replay, stream);
        rig.discard(replay);
        rig.settle();
        rig.assert_nothing_leaks();
    });
}

#[test]
fn two_graphs_of_one_stream_do_not_share_memory() {
    setup().run(|rig| {
        let (stream, other) = (rig.plain_stream(), rig.stream());
        let (first, _) = rig.capture(stream, || rig.churn(2 * PAGE, stream));
        let (second, block) = rig.capture(stream, || rig.churn(2 * PAGE, stream));
        rig.launch(first, stream);
        rig.launch(second, other);
        rig.discard(first);
        rig.settle();
        assert_out_of_reach(rig, block, other);
    });
}

#[test]
fn a_capture_takes_finished_memory_but_none_that_is_pending() {
    Setup::caching().run(|rig| {
        let (stream, busy, done) = (rig.plain_stream(), rig.stream(), rig.stream());
        let blocks = [stream, busy, done].map(|stream| rig.churn(2 * PAGE, stream));
        rig.sim.finish(done).unwrap();
        let (replay, taken) = rig.capture(stream, || rig.malloc_many(3, 2 * PAGE, stream));
        let reused = blocks.map(|block| taken.iter().any(|other| other.overlaps(block)));
        assert_eq!(reused, [false, false, true]);
        assert_eq!(rig.stats().stream_waits, 0);
        rig.launch(replay, rig.stream());
    });
}

#[test]
fn a_capture_does_not_take_its_streams_pending_memory_on_a_full_device() {
    setup().ordinary().run(|rig| {
        let [stream, other] = rig.streams();
        rig.churn(12 * PAGE, stream);
        let (replay, ()) = rig.capture(stream, || match rig.try_malloc(8 * PAGE, stream) {
            Ok(block) => rig.write(block, stream),
            failed => drop(refused(failed, Status::OUT_OF_MEMORY)),
        });
        rig.launch(replay, other);
    });
}

#[test]
fn an_input_freed_in_a_capture_is_intact_for_every_replay() {
    setup().bytes().run(|rig| {
        let (stream, other) = (rig.plain_stream(), rig.stream());
        let input = rig.malloc(2 * PAGE, stream);
        rig.mark(input, 7, stream);
        let (replay, ()) = rig.capture(stream, || {
            rig.expect(input, 7, stream);
            rig.free(input, stream);
            let scratch = rig.malloc(2 * PAGE, stream);
            rig.mark(scratch, 8, stream);
            rig.free(scratch, stream);
        });
        for _ in 0..2 {
            rig.launch(replay, stream);
            assert_out_of_reach(rig, input, other);
        }
        rig.discard(replay);
        rig.settle();
        rig.churn(KIB, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_graph_that_never_ran_does_not_cover_work_from_before_it() {
    for sync in [false, true] {
        setup().label(sync).run(|rig| {
            let (stream, other) = (rig.plain_stream(), rig.stream());
            let older = rig.malloc(2 * PAGE, if sync { other } else { stream });
            rig.settle();
            rig.order(stream, other);
            rig.write(older, stream);
            let (replay, ()) = rig.capture(stream, || rig.free(older, stream));
            rig.discard(replay);
            rig.sim.wait_callbacks();
            rig.churn(2 * PAGE, other);

            if sync {
                rig.cuda.stream_destroy(stream).unwrap();
                rig.pool.free_sync(rig.malloc_sync(KIB).address).unwrap();
            } else {
                rig.churn(KIB, stream);
                rig.churn(4 * PAGE, other);
            }
            rig.churn(12 * PAGE, other);
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn an_output_freed_after_the_capture_stays_the_graphs() {
    for sync in [false, true] {
        setup().label(sync).run(|rig| {
            let (stream, other) = (rig.plain_stream(), rig.stream());
            let (replay, output) = rig.capture(stream, || rig.malloc(2 * PAGE, stream));
            if sync {
                rig.pool.free_sync(output.address).unwrap();
            } else {
                rig.free(output, other);
            }
            rig.settle();
            assert_out_of_reach(rig, output, other);
            rig.launch(replay, stream);
            rig.discard(replay);
            rig.settle();
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn an_output_needs_its_own_fence_as_well_as_the_graphs_end() {
    for free_first in [false, true] {
        setup().label(free_first).run(|rig| {
            let (stream, [user, other]) = (rig.plain_stream(), rig.streams());
            let (replay, output) = rig.capture(stream, || rig.malloc(8 * PAGE, stream));
            rig.launch(replay, stream);
            rig.cuda.stream_synchronize(stream).unwrap();
            rig.write(output, user);
            if free_first {
                rig.free(output, user);
            }
            rig.discard(replay);
            rig.sim.wait_callbacks();
            rig.churn(2 * PAGE, other);
            if !free_first {
                rig.free(output, user);
            }
            rig.churn(12 * PAGE, other);
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn one_graphs_output_freed_in_another_waits_for_both() {
    for survivor in 0..2 {
        setup().label(survivor).run(|rig| {
            let (stream, other) = (rig.plain_stream(), rig.stream());
            let (first, block) = rig.capture(stream, || rig.malloc(2 * PAGE, stream));
            let (second, ()) = rig.capture(stream, || {
                rig.read(block, stream);
                rig.free(block, stream);
                assert!(!rig.churn(2 * PAGE, stream).overlaps(block));
            });
            let replays = [first, second];
            rig.discard(replays[1 - survivor]);
            rig.settle();
            rig.pool.free_sync(rig.malloc_sync(KIB).address).unwrap();
            assert_out_of_reach(rig, block, other);
            rig.launch(replays[survivor], stream);
            rig.discard(replays[survivor]);
            rig.settle();
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_recorded_stream_that_is_capturing_at_the_free_is_fenced_later() {
    setup().run(|rig| {
        let (owner, user) = (rig.stream(), rig.plain_stream());
        let block = rig.malloc(2 * PAGE, owner);
        rig.share(block, owner, user);
        let (replay, ()) = rig.capture(user, || {
            rig.read(block, user);
            rig.free(block, owner);
            rig.churn(2 * PAGE, owner);
        });
        rig.churn(KIB, user);
        rig.settle();
        assert_out_of_reach(rig, block, owner);
        rig.launch(replay, user);
        rig.discard(replay);
        rig.settle();
        rig.churn(KIB, user);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_stream_recorded_while_it_captures_is_fenced_at_the_free() {
    setup().run(|rig| {
        let (owner, user) = (rig.stream(), rig.plain_stream());
        let block = rig.malloc(2 * PAGE, owner);
        rig.order(user, owner);
        let (replay, ()) = rig.capture(user, || {
            rig.read(block, user);
            rig.pool.record_stream(block.address, user).unwrap();
        });
        rig.launch(replay, user);
        rig.free(block, owner);
        rig.churn(2 * PAGE, owner);
        rig.discard(replay);
        rig.settle();
        rig.assert_nothing_leaks();
    });
}

#[test]
fn the_legacy_stream_is_not_touched_while_a_blocking_stream_captures() {
    setup().run(|rig| {
        let (stream, other) = (rig.cuda.stream_create_blocking().unwrap(), rig.stream());
        rig.adopt(Stream::NULL);
        let [freed, shared] = [Stream::NULL, other].map(|stream| rig.malloc(2 * PAGE, stream));
        rig.share(shared, other, Stream::NULL);
        rig.churn(2 * MIB, Stream::NULL);
        let (replay, ()) = rig.capture(stream, || {
            rig.free(freed, Stream::NULL);
            rig.free(shared, other);
            rig.churn(2 * PAGE, stream);
            rig.churn(2 * PAGE, other);
            rig.trim();
            refused(rig.try_malloc(12 * PAGE, other), Status::OUT_OF_MEMORY);
        });
        rig.churn(2 * PAGE, other);
        rig.discard(replay);
        rig.settle();
        rig.churn(KIB, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn the_per_thread_stream_can_be_captured() {
    setup().run(|rig| {
        let stream = Stream::PER_THREAD;
        let older = rig.malloc(PAGE, stream);
        let (replay, block) = rig.capture(stream, || {
            rig.free(older, stream);
            on_new_thread(|| rig.with_device(0, || rig.churn(PAGE, stream)));
            rig.churn(2 * PAGE, stream)
        });
        assert_out_of_reach(rig, block, rig.stream());
        rig.launch(replay, stream);
        rig.discard(replay);
        rig.settle();
        rig.churn(KIB, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn no_call_beside_a_capture_invalidates_it_or_changes_the_threads_mode() {
    for same_thread in [true, false] {
        setup().devices(2).label(same_thread).run(|rig| {
            let captured = rig.plain_stream();
            rig.churn(PAGE, captured);
            let everything = || {
                let [one, other] = rig.streams();
                rig.pool.enable_peer(0, 1).unwrap();
                let live = rig.fragment(4, 2 * PAGE, one);
                rig.share(live[0], one, other);
                rig.churn(6 * PAGE, other);
                rig.free(rig.malloc_sync(8 * PAGE), other);
                refused(rig.try_malloc(10 * PAGE, one), Status::OUT_OF_MEMORY);
                refused(rig.pool.free(512, captured), Status::INVALID_POINTER);
                rig.free_all(live, one);
                rig.pool.set_limit(0, PAGE).unwrap();
                rig.destroy(one);
                rig.assert_nothing_leaks();
                let mode = rig.cuda.exchange_capture_mode(CaptureMode::Global).unwrap();
                assert_eq!(mode, CaptureMode::Global);
            };
            rig.capture(captured, || match same_thread {
                true => everything(),
                false => on_new_thread(|| rig.with_device(0, everything)),
            });
        });
    }
}

#[test]
fn a_failed_capture_loses_no_memory() {
    setup().run(|rig| {
        let (stream, other) = (rig.plain_stream(), rig.stream());
        let older = rig.malloc(2 * PAGE, stream);
        rig.cuda.begin_capture(stream, CaptureMode::Global).unwrap();
        rig.churn(PAGE, stream);
        let [inside, kept] = [(); 2].map(|()| rig.malloc(2 * PAGE, stream));
        rig.cuda.stream_query(stream).unwrap_err();
        rig.sim.reset_counts();

        rig.free_all([older, inside], stream);
        if let Ok(block) = rig.try_malloc(PAGE, stream) {
            rig.free(block, stream);
        }
        rig.cuda.end_capture(stream).unwrap_err();
        rig.sim.wait_callbacks();
        rig.churn(2 * PAGE, other);
        rig.free(kept, stream);
        rig.churn(12 * PAGE, other);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_thousand_captures_leave_nothing_behind() {
    setup().ordinary().run(|rig| {
        let stream = rig.stream();
        for _ in 0..1000 {
            let input = rig.malloc(PAGE, stream);
            let (replay, output) = rig.capture(stream, || {
                rig.free(input, stream);
                rig.churn(PAGE, stream);
                rig.malloc(PAGE, stream)
            });
            rig.launch(replay, stream);
            rig.free(output, stream);
            rig.discard(replay);
            rig.settle();
        }
        // The stream's own timeline is never polled, and so fills up to its 128 events.
        let counts = rig.sim.counts();
        assert!(counts.events < 128 + 8 && counts.user_objects == 0, "{counts:?}");
        assert!(rig.stats().peak_held_bytes <= 8 * PAGE);
        rig.assert_nothing_leaks();
    });
}
