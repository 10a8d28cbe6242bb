//! Idle memory passes between heaps, with the work that is pending on it.

use crate::support::*;

#[test]
fn pages_pass_on_a_busy_stream_with_no_growth_or_wait() {
    for bound in [false, true] {
        Setup::pages().even_pages().label(bound).run(|rig| {
            let (stream, heaps) = (rig.stream(), rig.heaps(["one", "default", "other"]));
            let options = if bound { rig.options().bound() } else { rig.options() };
            for heap in heaps.into_iter().cycle().take(7) {
                let block = rig
                    .without_stall(|| rig.try_malloc_ex(40 * PAGE, stream, options.in_heap(heap)));
                rig.write(block.clone().unwrap(), stream);
                assert_eq!(rig.heap_stats(heap).held_bytes, 40 * PAGE);
                rig.free(block.unwrap(), stream);
            }
            let stats = rig.stats();
            assert_eq!(
                (stats.peak_held_bytes, stats.moves, stats.stream_waits),
                (40 * PAGE, 240, 0)
            );
            assert_eq!((rig.sim.calls("cuMemCreate"), rig.device_fences()), (40, u64::from(bound)));
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn another_streams_pages_pass_once_finished_and_are_not_waited_for_on_a_roomy_device() {
    Setup::pages().run(|rig| {
        let ([first, second], [one, other]) = (rig.streams(), rig.heaps(["one", "other"]));
        rig.churn_in(one, 10 * PAGE, first);
        rig.malloc_in(other, 10 * PAGE, second);
        assert_eq!((rig.held(), rig.stats().stream_waits), (20 * PAGE, 0));
        rig.settle();
        rig.malloc_in(other, 10 * PAGE, second);
        assert_eq!((rig.held(), rig.heap_stats(one).held_bytes), (20 * PAGE, 0));
    });
}

#[test]
fn only_whole_idle_pages_pass_and_live_blocks_keep_their_bytes() {
    Setup::pages().even_pages().bytes().run(|rig| {
        let (stream, [other]) = (rig.stream(), rig.heaps(["other"]));
        let live = rig.fragment(8, 2 * PAGE + MIB, stream);
        let held = rig.held();
        rig.mark(rig.malloc_in(other, 5 * PAGE, stream), 2, stream);
        assert_eq!(rig.held(), held);
        live.into_iter().for_each(|block| rig.expect(block, 1, stream));
    });
}

#[test]
fn finished_pages_that_cannot_pass_are_released_before_the_device_grows() {
    let cases = [(MIB, 240, 240 * MIB, 1), (240 * MIB, 1, MIB, 240)];
    for (case, remap) in cases.into_iter().flat_map(|case| [(case, "auto"), (case, "never")]) {
        Setup::pages().ordinary().env("VMMPOOL_REMAP", remap).label(case).run(|rig| {
            let (stream, [heap]) = (rig.stream(), rig.heaps(["other"]));
            let (size, count, next_size, next_count) = case;
            rig.free_all(rig.malloc_many(count, size, stream), stream);
            rig.settle();
            (0..next_count).for_each(|_| _ = rig.malloc_in(heap, next_size, stream));
            assert_eq!(rig.stats().peak_held_bytes, 240 * MIB);
        });
    }
}

#[test]
fn an_idle_slab_passes_whole_with_no_driver_call() {
    let backends = [Backend::Slabs, Backend::Managed, Backend::Fixed];
    Setup::on(&backends).run(|rig| {
        let (stream, [one, other]) = (rig.stream(), rig.heaps(["one", "other"]));
        let first = rig.churn_in(one, 10 * PAGE, stream);
        let calls = rig.sim.counts().memory_calls;
        let second = rig.malloc_in(other, 9 * PAGE, stream);
        assert_eq!((second.address, rig.sim.counts().memory_calls), (first.address, calls));
        assert_eq!([one, other].map(|heap| rig.heap_stats(heap).held_bytes), [0, 10 * PAGE]);
        assert_eq!(rig.pool.query(second.address).unwrap().heap, other);
        rig.free(second, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn no_request_fails_while_another_heap_has_idle_memory() {
    Setup::all().capacity(8 * PAGE).run(|rig| {
        let ([first, second], heaps) = (rig.streams(), rig.heaps(["one", "other", "default"]));
        let kinds = [
            rig.options(),
            rig.options().bound(),
            Options::of(Kind::Managed),
            rig.options().sync(),
        ];
        let mut turns = heaps.into_iter().cycle().zip([first, second].into_iter().cycle());
        for (from, to) in kinds.into_iter().flat_map(|from| kinds.map(|to| (from, to))) {
            for (options, recorded) in [(from, true), (to, false)] {
                let (heap, stream) = turns.next().unwrap();
                let block = rig.try_malloc_ex(8 * PAGE, stream, options.in_heap(heap)).unwrap();
                rig.write(block, stream);
                if recorded {
                    rig.share(block, stream, if stream == first { second } else { first });
                }
                rig.free(block, stream);
            }
        }
        rig.assert_nothing_leaks();
    });
}

#[test]
fn heaps_that_take_turns_with_a_page_settle() {
    for sizes in [&[KIB][..], &[10 * MIB], &[KIB, 10 * MIB]] {
        Setup::pages().label(sizes).run(|rig| {
            let (stream, heaps) = (rig.stream(), rig.heaps(["default", "b", "c", "d", "e"]));
            let rounds = |count: usize| {
                for &heap in heaps.iter().cycle().take(count * heaps.len()) {
                    sizes.iter().for_each(|&size| _ = rig.churn_in(heap, size, stream));
                }
            };
            rounds(10);
            let calls = rig.sim.counts().memory_calls;
            rounds(100);
            assert_eq!(
                (rig.sim.counts().memory_calls, rig.stats().pages),
                (calls, 5 * sizes.len() as u64)
            );
        });
    }
}

#[test]
fn a_graphs_memory_passes_only_once_the_graph_is_gone() {
    Setup::caching().capacity(8 * PAGE).run(|rig| {
        let (captured, [one, other]) = (rig.plain_stream(), rig.heaps(["one", "other"]));
        // The second block of the capture must not move the first one's pages from under the graph.
        let (replay, ()) = rig.capture(captured, || {
            rig.churn_in(one, 3 * PAGE, captured);
            rig.churn_in(other, 3 * PAGE, captured);
        });
        rig.pool.heap_release(one).unwrap();
        let stream = rig.stream();
        api::refused(rig.try_malloc(3 * PAGE, stream), Status::OUT_OF_MEMORY).says(&["graphs"]);
        rig.launch(replay, captured);
        rig.discard(replay);
        rig.churn(8 * PAGE, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn preallocated_memory_serves_named_heaps() {
    Setup::pages().even_pages().env("VMMPOOL_PREALLOCATE", 10 * PAGE).run(|rig| {
        let (stream, [heap]) = (rig.stream(), rig.heaps(["weights"]));
        rig.malloc_in(heap, 4 * PAGE, stream);
        assert_eq!((rig.held(), rig.heap_stats(heap).held_bytes), (10 * PAGE, 4 * PAGE));
    });
}

#[test]
fn a_page_that_has_passed_is_open_to_peers() {
    Setup::pages().even_pages().devices(2).run(|rig| {
        let (stream, [one, other]) = (rig.stream(), rig.heaps(["one", "other"]));
        let peer = rig.with_device(1, || rig.plain_stream());
        let before = rig.malloc_in(one, PAGE, stream);
        rig.pool.enable_peer(0, 1).unwrap();
        rig.churn_in(one, 2 * PAGE, stream);
        for block in [before, rig.malloc_in(other, 2 * PAGE, stream)] {
            rig.share(block, stream, peer);
        }
        assert_eq!(rig.stats().moves, 2);
    });
}

#[test]
fn heaps_that_come_and_go_with_stream_bound_blocks_never_fill_the_device() {
    for pages in [1, 40] {
        Setup::pages().even_pages().label(pages).run(|rig| {
            let stream = rig.stream();
            for _ in 0..5000 / pages {
                let [heap] = rig.heaps(["job"]);
                let options = rig.options().bound().in_heap(heap);
                let block =
                    rig.without_stall(|| rig.try_malloc_ex(pages * PAGE, stream, options)).unwrap();
                rig.write(block, stream);
                rig.free(block, stream);
                rig.pool.heap_release(heap).unwrap();
                rig.settle();
                assert!(
                    rig.stats().retiring_bytes <= 200 * PAGE
                        && rig.stats().reserved_bytes < 200 * GIB
                );
            }
            assert_eq!(rig.stats().peak_held_bytes, pages * PAGE);
        });
    }
}

#[test]
fn the_pages_of_any_number_of_finished_streams_pass() {
    Setup::pages().even_pages().run(|rig| {
        let (streams, [heap]) = (rig.streams::<32>(), rig.heaps(["other"]));
        let blocks = streams.map(|stream| rig.malloc(2 * PAGE, stream));
        blocks.into_iter().zip(streams).for_each(|(block, stream)| rig.free(block, stream));
        rig.settle();
        rig.malloc_in(heap, 64 * PAGE, rig.stream());
        assert_eq!(rig.stats().peak_held_bytes, 64 * PAGE);
    });
}

#[test]
fn a_new_slab_takes_the_place_of_finished_pages_and_of_a_released_heaps_slabs() {
    Setup::on(&[Backend::Managed, Backend::Fixed]).run(|rig| {
        let (stream, [one, other]) = (rig.stream(), rig.heaps(["one", "other"]));
        rig.free(rig.try_malloc_ex(10 * PAGE, stream, Options::default()).unwrap(), stream);
        rig.settle();
        rig.churn_in(one, 10 * PAGE, stream);
        rig.settle();
        rig.pool.heap_release(one).unwrap();
        assert_eq!(rig.sim.calls("cuMemFree"), 0, "that may wait for the device");
        rig.malloc_in(other, 2 * PAGE, stream);
        assert_eq!((rig.stats().peak_held_bytes, rig.held()), (10 * PAGE, 2 * PAGE));
    });
}
