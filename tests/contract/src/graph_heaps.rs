//! Graph heaps, whose graphs share memory. Every graph writes its blocks, so a replay asserts that
//! they are still mapped, and that no two of its branches race.

use crate::support::api::refused;
use crate::support::*;

const CAPACITY: u64 = 12 * PAGE;

fn setup() -> Setup {
    Setup::all().capacity(CAPACITY)
}

fn caching() -> Setup {
    Setup::caching().capacity(CAPACITY)
}

/// A graph that writes one block and frees it.
#[track_caller]
fn scratch(rig: &Rig, heap: u64, size: u64, stream: Stream) -> (Replay, Block) {
    rig.capture(stream, || rig.churn_in(heap, size, stream))
}

/// Trims, and replays the graphs while the default heap has work on all the memory that it can get.
/// Gives how much that was.
#[track_caller]
fn replay_on_a_full_device(rig: &Rig, replays: &[Replay]) -> u64 {
    rig.settle();
    rig.trim();
    let [stream, other] = rig.streams();
    let taken: Vec<_> = std::iter::from_fn(|| rig.try_malloc(PAGE, other).ok()).collect();
    taken.iter().for_each(|&block| rig.write(block, other));
    replays.iter().for_each(|&replay| rig.launch(replay, stream));
    let bytes = taken.len() as u64 * PAGE;
    rig.free_all(taken, other);
    rig.settle();
    bytes
}

/// Replays the graphs of a heap that has no live block, ends them all, and finds nothing left.
#[track_caller]
fn finish(rig: &Rig, heap: u64, replays: &[Replay]) {
    replay_on_a_full_device(rig, replays);
    rig.pool.heap_release(heap).unwrap();
    replays.iter().for_each(|&replay| rig.discard(replay));
    rig.settle();
    rig.assert_nothing_leaks();
    assert_eq!(rig.sim.counts().user_objects, 0);
}

#[test]
fn each_call_makes_a_heap_that_no_name_finds() {
    Setup::pages().devices(2).cold().run(|rig| {
        let [one, other] = [0, 0].map(|device| rig.pool.graph_heap_create(device).unwrap());
        let [named] = rig.heaps([&format!("graph heap {one:#x}")]);
        assert!(one != other && one != named);
        rig.pool.heap_release(one).unwrap();
        refused(rig.pool.heap_stats(one), Status::INVALID_ARGUMENT);
        assert_eq!(rig.heaps([&format!("graph heap {one:#x}")]), [named]);
        assert_eq!(rig.sim.calls("cuDevicePrimaryCtxRetain"), 0);
        refused(rig.pool.graph_heap_create(2), Status::NO_DEVICE);
        refused(rig.pool.graph_heap_create_without_out(), Status::INVALID_ARGUMENT);
    });
}

#[test]
fn stream_bound_blocks_are_refused() {
    setup().run(|rig| {
        let (heap, stream, captured) = (rig.graph_heap(), rig.stream(), rig.plain_stream());
        let refuse = |stream| {
            let options = rig.options().in_heap(heap).bound();
            refused(rig.try_malloc_ex(KIB, stream, options), Status::INVALID_ARGUMENT)
                .says(&["STREAM_BOUND"]);
        };
        refuse(stream);
        rig.churn_in(heap, KIB, stream);
        refuse(stream);
        let (replay, ()) = rig.capture(captured, || refuse(captured));
        finish(rig, heap, &[replay]);
    });
}

#[test]
fn a_named_heap_in_a_released_ones_place_gives_each_graph_its_own_memory() {
    caching().ordinary().run(|rig| {
        let (heap, stream) = (rig.graph_heap(), rig.stream());
        finish(rig, heap, &[scratch(rig, heap, PAGE, stream).0]);
        let [named] = rig.heaps(["named"]);
        let [(_, first), (_, second)] = [(); 2].map(|()| scratch(rig, named, PAGE, stream));
        assert!(!first.overlaps(second));
    });
}

#[test]
fn graphs_of_growing_sizes_hold_about_the_largest_ones_memory() {
    for one_stream in [true, false] {
        Setup::pages().ordinary().capacity(GIB).label(one_stream).run(|rig| {
            let (heap, first) = (rig.graph_heap(), rig.stream());
            let capture = |size| {
                let stream = if one_stream { first } else { rig.stream() };
                let layers = || {
                    let blocks = [size, 2 * size].map(|size| rig.malloc_in(heap, size, stream));
                    rig.free_all(blocks, stream);
                    rig.churn_in(heap, 3 * size, stream);
                };
                rig.capture(stream, layers).0
            };
            let replays: Vec<_> = (1..=30).map(|batch| capture(batch * 5 * MIB)).collect();
            assert!(rig.held() <= 450 * MIB * 21 / 20, "{}", rig.held() / MIB);
            finish(rig, heap, &replays);
        });
    }
}

#[test]
fn graphs_of_falling_sizes_hold_the_first_ones_memory() {
    Setup::on(Backend::SPLITTING).ordinary().capacity(CAPACITY).run(|rig| {
        let heap = rig.graph_heap();
        let replays = [8, 7, 5, 2].map(|pages| scratch(rig, heap, pages * PAGE, rig.stream()).0);
        assert_eq!(rig.held(), 8 * PAGE);
        finish(rig, heap, &replays);
    });
}

#[test]
fn holes_between_outputs_serve_one_large_block() {
    Setup::pages().ordinary().capacity(CAPACITY).bytes().run(|rig| {
        let (heap, stream) = (rig.graph_heap(), rig.stream());
        let (first, outputs) = rig.capture(stream, || {
            let pairs =
                [(); 3].map(|()| [2 * PAGE, PAGE].map(|size| rig.malloc_in(heap, size, stream)));
            pairs.map(|[hole, output]| {
                rig.free(hole, stream);
                rig.mark(output, 1, stream);
                output
            })
        });
        let (second, ()) = rig.capture(stream, || {
            let large = rig.malloc_in(heap, 6 * PAGE, stream);
            rig.mark(large, 2, stream);
            outputs.iter().for_each(|&output| rig.expect(output, 1, stream));
            rig.free(large, stream);
        });
        assert_eq!(rig.held(), 9 * PAGE);
        rig.free_all(outputs, stream);
        finish(rig, heap, &[first, second]);
    });
}

#[test]
fn branches_never_share_memory_until_their_capture_has_ended() {
    caching().ordinary().run(|rig| {
        let (heap, [stream, branch]) = (rig.graph_heap(), rig.streams());
        let fork = || {
            let passed = rig.malloc_in(heap, PAGE, stream);
            rig.order(branch, stream);
            let [left, right] = [stream, branch].map(|on| rig.churn_in(heap, 2 * PAGE, on));
            assert!(!left.overlaps(right));
            assert_eq!(rig.churn_in(heap, 2 * PAGE, branch), right);
            rig.write(passed, branch);
            rig.free(passed, branch);
            assert!(!rig.churn_in(heap, PAGE, stream).overlaps(passed));
            rig.order(stream, branch);
            rig.churn_in(heap, 2 * PAGE, stream);
        };
        let (first, ()) = rig.capture(stream, fork);
        let held = rig.held();
        let (second, ()) = rig.capture(stream, fork);
        assert_eq!(rig.held(), held);
        finish(rig, heap, &[first, second]);
    });
}

#[test]
fn two_open_captures_keep_what_each_has_freed() {
    setup().ordinary().run(|rig| {
        let (heap, [one, other]) = (rig.graph_heap(), rig.streams());
        let (outer, inner) = rig.capture(one, || {
            let first = rig.churn_in(heap, 2 * PAGE, one);
            let (inner, second) = scratch(rig, heap, 2 * PAGE, other);
            assert!(!first.overlaps(second));
            inner
        });
        finish(rig, heap, &[outer, inner]);
    });
}

#[test]
fn a_block_that_an_open_capture_uses_is_kept_from_it_whoever_frees_it() {
    for freed_by in ["a running stream", "another capture", "both captures"] {
        setup().ordinary().label(freed_by).run(|rig| {
            let (heap, [stream, branch, other]) = (rig.graph_heap(), rig.streams());
            let mut replays = Vec::new();
            let (outer, ()) = rig.capture(stream, || {
                rig.order(branch, stream);
                let block = rig.malloc_in(heap, 2 * PAGE, stream);
                let mut in_another = |body: &dyn Fn()| replays.push(rig.capture(other, body).0);
                match freed_by {
                    "a running stream" => rig.free(block, other),
                    "another capture" => in_another(&|| rig.free(block, other)),
                    _ => in_another(&|| {
                        rig.pool.record_stream(block.address, other).unwrap();
                        rig.free(block, stream);
                    }),
                }
                rig.settle();
                assert!(!rig.churn_in(heap, 2 * PAGE, branch).overlaps(block));
                rig.order(stream, branch);
            });
            replays.push(outer);
            finish(rig, heap, &replays);
        });
    }
}

#[test]
fn a_recorded_block_waits_for_its_captures_end_and_then_serves_later_ones() {
    caching().ordinary().run(|rig| {
        let (heap, [stream, side]) = (rig.graph_heap(), rig.streams());
        let (first, ()) = rig.capture(stream, || {
            let shared = rig.malloc_in(heap, 4 * PAGE, stream);
            rig.share(shared, stream, side);
            rig.free(shared, stream);
            assert!(!rig.churn_in(heap, 4 * PAGE, stream).overlaps(shared));
            rig.order(stream, side);
        });
        let (second, blocks) =
            rig.capture(stream, || [(); 2].map(|()| rig.malloc_in(heap, 4 * PAGE, stream)));
        assert_eq!(rig.held(), 8 * PAGE);
        rig.free_all(blocks, stream);
        finish(rig, heap, &[first, second]);
    });
}

#[test]
fn a_block_that_was_live_in_a_capture_stays_mapped_after_its_free() {
    for sync in [false, true] {
        setup().label(sync).run(|rig| {
            let (heap, eager, stream) = (rig.graph_heap(), rig.stream(), rig.plain_stream());
            let mut replays = Vec::new();
            // The second input is larger, so it is not made of captured memory.
            for pages in [2, 3] {
                let input = rig.malloc_in(heap, pages * PAGE, eager);
                let body = || {
                    rig.read(input, stream);
                    rig.churn_in(heap, PAGE, stream);
                };
                replays.push(rig.capture(stream, body).0);
                match sync {
                    true => rig.pool.free_sync(input.address).unwrap(),
                    false => rig.free(input, eager),
                }
            }
            finish(rig, heap, &replays);
        });
    }
}

#[test]
fn an_output_serves_a_capture_only_once_the_stream_that_freed_it_has_finished() {
    caching().run(|rig| {
        let (heap, user, stream) = (rig.graph_heap(), rig.stream(), rig.plain_stream());
        let (first, output) = rig.capture(stream, || rig.malloc_in(heap, 4 * PAGE, stream));
        rig.read(output, user);
        rig.free(output, user);
        let (second, other) = rig.capture(stream, || rig.malloc_in(heap, 4 * PAGE, stream));
        rig.launch(second, stream);
        rig.settle();
        let (third, _) = scratch(rig, heap, 4 * PAGE, stream);
        assert_eq!(rig.held(), 8 * PAGE);
        rig.free(other, stream);
        finish(rig, heap, &[first, second, third]);
    });
}

#[test]
fn captured_memory_serves_blocks_outside_captures_and_stays_captured() {
    caching().run(|rig| {
        let (heap, [one, other]) = (rig.graph_heap(), rig.streams());
        let (replay, _) = scratch(rig, heap, 8 * PAGE, rig.plain_stream());
        for stream in [one, one, other, one] {
            rig.churn_in(heap, 8 * PAGE, stream);
        }
        finish(rig, heap, &[replay]);
    });
}

#[test]
fn an_input_freed_in_a_capture_serves_other_streams_only_after_its_earlier_work() {
    for pages in [2, 8] {
        caching().label(pages).run(|rig| {
            let (heap, [maker, other], stream) =
                (rig.graph_heap(), rig.streams(), rig.plain_stream());
            let input = rig.malloc_in(heap, pages * PAGE, maker);
            let (replay, ()) = rig.capture(stream, || {
                rig.churn_in(heap, KIB, stream);
                rig.read(input, stream);
                rig.free(input, stream);
            });
            rig.churn_in(heap, pages * PAGE, other);
            finish(rig, heap, &[replay]);
        });
    }
}

#[test]
fn statistics_count_captured_blocks_like_any_other() {
    Setup::pages().ordinary().capacity(CAPACITY).run(|rig| {
        let (heap, stream) = (rig.graph_heap(), rig.stream());
        let figures = |stats: crate::support::api::Stats| {
            let live = [stats.requested_bytes, stats.used_bytes, stats.live_allocations];
            (live, [stats.held_bytes, stats.free_bytes, stats.pending_bytes])
        };
        let (first, _) = scratch(rig, heap, 4 * PAGE, stream);
        let (second, output) = rig.capture(stream, || rig.malloc_in(heap, PAGE - 1, stream));
        rig.trim();
        let expected = ([PAGE - 1, PAGE, 1], [4 * PAGE, 3 * PAGE, 0]);
        assert_eq!([rig.heap_stats(heap), rig.stats()].map(figures), [expected; 2]);
        assert_eq!(rig.heap_stats(heap).peak_used_bytes, 4 * PAGE);
        assert_eq!(rig.heap_stats(rig.heaps(["default"])[0]).held_bytes, 0);
        rig.free(output, stream);
        rig.trim();
        assert_eq!(figures(rig.heap_stats(heap)), ([0; 3], [4 * PAGE, 4 * PAGE, 0]));
        finish(rig, heap, &[first, second]);
    });
}

#[test]
fn a_graph_outlives_an_earlier_or_a_later_one() {
    for gone in [0, 1] {
        setup().label(gone).run(|rig| {
            let (heap, stream) = (rig.graph_heap(), rig.plain_stream());
            let replays = [2, 3].map(|pages| scratch(rig, heap, pages * PAGE, stream).0);
            rig.discard(replays[gone]);
            finish(rig, heap, &[replays[1 - gone]]);
        });
    }
}

#[test]
fn memory_that_was_never_captured_is_trimmed_and_passes_to_other_heaps() {
    caching().run(|rig| {
        let (heap, eager, stream) = (rig.graph_heap(), rig.stream(), rig.plain_stream());
        rig.churn_in(heap, CAPACITY, eager);
        rig.churn(CAPACITY, eager);
        rig.assert_nothing_leaks();

        let (replay, _) = scratch(rig, heap, 2 * PAGE, stream);
        rig.settle();
        rig.churn_in(heap, 9 * PAGE, eager);
        rig.trim();
        assert_eq!(rig.held(), 2 * PAGE);
        rig.churn_in(heap, 9 * PAGE, eager);
        rig.churn(10 * PAGE, eager);
        finish(rig, heap, &[replay]);
    });
}

#[test]
fn a_capture_takes_other_heaps_finished_memory() {
    caching().run(|rig| {
        let heap = rig.graph_heap();
        rig.churn(CAPACITY, rig.stream());
        rig.settle();
        finish(rig, heap, &[scratch(rig, heap, 8 * PAGE, rig.plain_stream()).0]);
    });
}

#[test]
fn a_released_heap_returns_its_memory_once_its_last_graph_is_gone() {
    setup().run(|rig| {
        let (heap, stream, other) = (rig.graph_heap(), rig.plain_stream(), rig.stream());
        let (first, output) = rig.capture(stream, || rig.malloc_in(heap, 2 * PAGE, stream));
        let (second, ()) = rig.capture(stream, || {
            rig.read(output, stream);
            rig.churn_in(heap, 4 * PAGE, stream);
            rig.pool.heap_release(heap).unwrap();
        });
        rig.discard(first);
        rig.free(output, other);
        assert_eq!(replay_on_a_full_device(rig, &[second]), 6 * PAGE);
        rig.launch(second, stream);
        rig.discard(second);
        rig.churn(CAPACITY, other);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_released_heaps_memory_serves_the_next_heaps_capture_with_no_device_fence() {
    caching().ordinary().run(|rig| {
        let stream = rig.stream();
        for _ in 0..3 {
            let heap = rig.graph_heap();
            let (replay, _) = scratch(rig, heap, 8 * PAGE, stream);
            rig.launch(replay, stream);
            rig.pool.heap_release(heap).unwrap();
            rig.discard(replay);
            rig.settle();
        }
        assert_eq!(rig.device_fences(), 0);
    });
}

#[test]
fn a_released_heaps_memory_waits_for_the_earlier_work_on_an_input_that_a_capture_freed() {
    caching().run(|rig| {
        let (heap, [maker, other], stream) = (rig.graph_heap(), rig.streams(), rig.plain_stream());
        let input = rig.malloc_in(heap, 8 * PAGE, maker);
        let (replay, ()) = rig.capture(stream, || {
            rig.churn_in(heap, KIB, stream);
            rig.free(input, stream);
        });
        rig.pool.heap_release(heap).unwrap();
        rig.discard(replay);
        rig.churn(8 * PAGE, other);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn an_output_outlives_its_heap_and_its_graph() {
    setup().run(|rig| {
        let (heap, stream, other) = (rig.graph_heap(), rig.plain_stream(), rig.stream());
        let (first, output) = rig.capture(stream, || {
            rig.churn_in(heap, 4 * PAGE, stream);
            rig.malloc_in(heap, 4 * PAGE, stream)
        });
        rig.pool.heap_release(heap).unwrap();
        rig.discard(first);
        replay_on_a_full_device(rig, &[]);
        let (second, ()) = rig.capture(stream, || {
            rig.write(output, stream);
            rig.free(output, stream);
        });
        replay_on_a_full_device(rig, &[second]);
        rig.discard(second);
        rig.churn(CAPACITY, other);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn failed_captures_leave_their_memory_to_the_next() {
    for invalidated in [false, true] {
        caching().ordinary().label(invalidated).run(|rig| {
            let (heap, stream) = (rig.graph_heap(), rig.stream());
            for _ in 0..5 {
                rig.cuda.begin_capture(stream, CaptureMode::Global).unwrap();
                let block = rig.malloc_in(heap, 4 * PAGE, stream);
                rig.churn_in(heap, 4 * PAGE, stream);
                if invalidated {
                    rig.cuda.stream_synchronize(stream).unwrap_err();
                }
                rig.free(block, stream);
                let graph = rig.cuda.end_capture(stream);
                assert_eq!(graph.is_err(), invalidated);
                graph.into_iter().for_each(|graph| rig.cuda.graph_destroy(graph).unwrap());
                rig.sim.reset_counts();
            }
            assert_eq!(rig.held(), 8 * PAGE);
            finish(rig, heap, &[scratch(rig, heap, 4 * PAGE, stream).0]);
        });
    }
}

#[test]
fn a_block_freed_on_the_legacy_stream_beside_a_capture_returns_to_the_heap() {
    caching().ordinary().run(|rig| {
        let (heap, stream) = (rig.graph_heap(), rig.stream());
        let (first, output) = rig.capture(stream, || rig.malloc_in(heap, 8 * PAGE, stream));
        let (beside, ()) = rig.capture(Stream::PER_THREAD, || rig.free(output, Stream::NULL));
        rig.discard(beside);
        rig.settle();
        rig.trim();
        finish(rig, heap, &[first, scratch(rig, heap, 8 * PAGE, stream).0]);
    });
}

#[test]
fn running_out_of_memory_leaves_the_capture_valid() {
    for limited in [false, true] {
        setup().label(limited).run(|rig| {
            let (heap, stream) = (rig.graph_heap(), rig.plain_stream());
            rig.pool.heap_set_limit(heap, if limited { 6 * PAGE } else { u64::MAX }).unwrap();
            let (replay, ()) = rig.capture(stream, || {
                let block = rig.malloc_in(heap, 4 * PAGE, stream);
                let size = if limited { 3 * PAGE } else { 9 * PAGE };
                refused(rig.try_malloc_in(heap, size, stream), Status::OUT_OF_MEMORY)
                    .says(if limited { &["graph heap", "limit"] } else { &[] });
                rig.churn_in(heap, 2 * PAGE, stream);
                rig.free(block, stream);
            });
            finish(rig, heap, &[replay]);
        });
    }
}

#[test]
fn a_lowered_limit_takes_no_captured_memory() {
    setup().run(|rig| {
        let heap = rig.graph_heap();
        let (replay, _) = scratch(rig, heap, 4 * PAGE, rig.plain_stream());
        rig.pool.heap_set_limit(heap, 0).unwrap();
        rig.pool.set_limit(0, 0).unwrap();
        assert_eq!(rig.heap_stats(heap).held_bytes, 4 * PAGE);
        finish(rig, heap, &[replay]);
    });
}

#[test]
fn a_reset_takes_the_memory_and_leaves_a_graph_heap() {
    caching().ordinary().run(|rig| {
        let heap = rig.graph_heap();
        for on_legacy in [true, false] {
            let on_next = || if on_legacy { Stream::NULL } else { rig.stream() };
            let stream = rig.stream();
            scratch(rig, heap, 8 * PAGE, stream);
            let (replay, output) = rig.capture(stream, || rig.malloc_in(heap, 8 * PAGE, stream));
            rig.launch(replay, stream);
            rig.cuda.primary_reset(0).unwrap();
            rig.cuda.use_device(0).unwrap();
            refused(rig.pool.free(output.address, on_next()), Status::INVALID_POINTER);
        }
        let replays = [(); 2].map(|()| scratch(rig, heap, 8 * PAGE, rig.stream()).0);
        replay_on_a_full_device(rig, &replays);
        rig.pool.heap_release(heap).unwrap();
        replays.into_iter().for_each(|replay| rig.discard(replay));
        rig.settle();
        rig.assert_nothing_leaks();
    });
}

#[test]
fn thousands_of_captures_take_no_more_than_the_first_ones() {
    for (heap_each, remap) in [(false, "auto"), (false, "never"), (true, "auto")] {
        let setup = Setup::pages().ordinary().capacity(4 * GIB).env("VMMPOOL_REMAP", remap);
        setup.label(heap_each).run(|rig| {
            let (mut heap, [stream, branch]) = (rig.graph_heap(), rig.streams());
            let (mut random, mut outputs) = (fastrand::Rng::with_seed(1), Vec::new());
            let mut after = |captures| {
                for _ in 0..captures {
                    let (replay, ()) = rig.capture(stream, || {
                        let mut size = |most| random.u64(1..most) * MIB;
                        rig.order(branch, stream);
                        rig.churn_in(heap, size(20), branch);
                        outputs.push(rig.malloc_in(heap, size(20), stream));
                        rig.churn_in(heap, size(200), stream);
                        rig.order(stream, branch);
                    });
                    rig.launch(replay, stream);
                    rig.discard(replay);
                    if outputs.len() > 12 {
                        rig.free(outputs.swap_remove(random.usize(..12)), stream);
                    }
                    if heap_each {
                        rig.pool.heap_release(heap).unwrap();
                        heap = rig.graph_heap();
                    }
                    rig.settle();
                }
                rig.trim();
                let counts = rig.sim.counts();
                [counts.events + counts.streams, counts.held_bytes, host_bytes(), counts.mappings]
            };
            let (early, late) = (after(1000), after(3000));
            // A captured view is an address like any other, so it stays for as long as its heap.
            let flat = if !heap_each && remap == "auto" { &early[..2] } else { &early[..] };
            let is_flat = flat.iter().zip(late).all(|(early, late)| late <= early * 3 / 2 + 16);
            assert!(is_flat, "{early:?} grew to {late:?}");
        });
    }
}
