//! Views: idle pages mapped side by side, kept for reuse, and unmapped again.

use crate::support::api::refused;
use crate::support::*;

fn full() -> Setup {
    Setup::pages().capacity(16 * PAGE).bytes()
}

/// Fills the device, and gives the live blocks and one that has to lie in a view of what is between them.
fn with_view(rig: &Rig, stream: Stream) -> (Vec<Block>, Block) {
    let live = rig.fragment(8, 2 * PAGE, stream);
    let pages = rig.sim.calls("cuMemCreate");
    let large = rig.without_stall(|| rig.malloc(8 * PAGE, stream));
    assert_eq!((rig.sim.calls("cuMemUnmap"), rig.sim.calls("cuMemCreate")), (0, pages));
    assert!(rig.stats().moves > 0);
    (live, large)
}

#[test]
fn a_view_lasts_through_a_trim_while_it_has_a_block_and_no_longer() {
    full().run(|rig| {
        let stream = rig.stream();
        let (live, large) = with_view(rig, stream);
        rig.mark(large, 2, stream);
        rig.trim();
        rig.expect(large, 2, stream);
        rig.free(large, stream);
        rig.trim();
        let counts = rig.sim.counts();
        assert_eq!((counts.held_bytes, counts.mappings), (8 * PAGE, counts.handles));
        assert_eq!(counts.reservations, 1);
        for block in live {
            rig.expect(block, 1, stream);
        }
    });
}

#[test]
fn a_freed_block_returns_its_bytes_home_and_the_view_serves_the_next_step() {
    Setup::pages().even_pages().capacity(16 * PAGE).run(|rig| {
        let stream = rig.stream();
        let (live, large) = with_view(rig, stream);
        rig.free_all(live.into_iter().chain([large]), stream);
        assert_eq!(rig.stats().largest_free_bytes, 16 * PAGE);
        rig.sim.reset_counts();
        for _ in 0..10 {
            let blocks = rig.malloc_many(8, 2 * PAGE, stream);
            rig.free_all(blocks.iter().copied().step_by(2), stream);
            assert_eq!(rig.churn(8 * PAGE, stream), large);
            rig.free_all(blocks.into_iter().skip(1).step_by(2), stream);
        }
        assert_eq!((rig.sim.counts().memory_calls, rig.sim.counts().stalls), (0, 0));
    });
}

#[test]
fn bytes_that_a_view_has_on_loan_belong_to_its_block_alone() {
    full().run(|rig| {
        let stream = rig.stream();
        let (live, large) = with_view(rig, stream);
        let info = rig.pool.query(large.end() - 1).unwrap();
        assert_eq!((info.address, info.requested_bytes), (large.address, large.size));
        let at_home = live[0].address - PAGE;
        assert!(rig.pool.query(at_home).is_err() && rig.pool.free(at_home, stream).is_err());
        refused(rig.try_malloc(2 * MIB, stream), Status::OUT_OF_MEMORY);
        let stats = rig.stats();
        assert_eq!(
            (stats.used_bytes, stats.held_bytes, stats.free_bytes),
            (16 * PAGE, 16 * PAGE, 0)
        );
    });
}

#[test]
fn work_through_a_view_is_ordered_before_work_at_home() {
    full().run(|rig| {
        let [one, other] = rig.streams();
        let (_, large) = with_view(rig, one);
        rig.free(large, one);
        rig.without_stall(|| rig.malloc_many(4, 2 * PAGE, other));
        assert!(rig.stats().stream_waits > 0);
    });
}

#[test]
fn a_view_that_a_graph_has_captured_stays_for_as_long_as_the_graph() {
    for is_made_in_the_capture in [false, true] {
        full().ordinary().label(is_made_in_the_capture).run(|rig| {
            let stream = rig.stream();
            let live = rig.fragment(8, 2 * PAGE, stream);
            let earlier = (!is_made_in_the_capture).then(|| rig.malloc(8 * PAGE, stream));
            rig.settle();
            let (replay, ()) = rig.capture(stream, || {
                let large = earlier.unwrap_or_else(|| rig.malloc(8 * PAGE, stream));
                rig.write(large, stream);
                rig.free(large, stream);
            });
            assert!(rig.stats().moves > 0);
            rig.free_all(live, stream);
            rig.trim();
            for seed in 0..3 {
                shuffle_views(rig, seed, (40, 4 * MIB), stream);
                rig.launch(replay, stream);
                rig.trim();
            }
            rig.discard(replay);
            rig.settle();
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_peer_reaches_views_made_before_and_after_it_was_enabled() {
    for is_enabled_first in [false, true] {
        full().devices(2).label(is_enabled_first).run(|rig| {
            let (stream, peer) = (rig.stream(), rig.with_device(1, || rig.plain_stream()));
            if is_enabled_first {
                rig.pool.enable_peer(0, 1).unwrap();
            }
            let (_, large) = with_view(rig, stream);
            rig.pool.enable_peer(0, 1).unwrap();
            rig.order(peer, stream);
            rig.read(large, peer);
        });
    }
}

/// Frees a random half of `count` blocks, and then asks for those bytes as one block.
fn shuffle_views(rig: &Rig, seed: u64, (count, size): (usize, u64), stream: Stream) {
    let mut blocks = rig.malloc_many(count, size, stream);
    fastrand::Rng::with_seed(seed).shuffle(&mut blocks);
    rig.free_all(blocks.split_off(count / 2), stream);
    if let Ok(large) = rig.try_malloc(count as u64 / 2 * size, stream) {
        rig.write(large, stream);
        blocks.push(large);
    }
    rig.free_all(blocks, stream);
}

#[test]
fn pages_gathered_from_many_streams_wait_for_each() {
    for last in 0..4 {
        full().label(last).run(|rig| {
            let streams: [Stream; 4] = rig.streams();
            let blocks =
                streams.map(|stream| [rig.malloc(3 * PAGE, stream), rig.malloc(PAGE, stream)]);
            for (stream, [block, _]) in streams.into_iter().zip(blocks) {
                rig.free(block, stream);
            }
            for stream in streams.into_iter().filter(|&stream| stream != streams[last]) {
                rig.sim.finish(stream).unwrap();
            }
            rig.without_stall(|| rig.malloc(12 * PAGE, streams[1]));
        });
    }
}

#[test]
fn what_is_left_of_a_page_in_a_view_keeps_its_fence() {
    full().run(|rig| {
        let [a, b, c] = rig.streams();
        rig.fragment(16, PAGE, a);
        rig.try_malloc(7 * PAGE + 2 * MIB, b).unwrap();
        rig.malloc(PAGE - 2 * MIB, c);
    });
}

#[test]
fn a_view_may_start_and_end_in_pages_that_live_blocks_share() {
    Setup::pages().even_pages().bytes().run(|rig| {
        let stream = rig.stream();
        // Each gap has one whole page, and a half of the page on either side.
        let mut gaps = vec![rig.malloc(3 * PAGE / 2, stream)];
        let mut live = Vec::new();
        for _ in 0..5 {
            live.push(rig.malloc(PAGE, stream));
            gaps.push(rig.malloc(2 * PAGE, stream));
        }
        live.push(rig.malloc(3 * PAGE / 2, stream));
        for &block in &live {
            rig.mark(block, 1, stream);
        }
        rig.free_all(gaps, stream);
        rig.pool.set_limit(0, rig.held()).unwrap();
        refused(rig.try_malloc(7 * PAGE + 512, stream), Status::OUT_OF_MEMORY);
        rig.mark(rig.malloc(7 * PAGE, stream), 2, stream);
        for block in live {
            rig.expect(block, 1, stream);
        }
    });
}

#[test]
fn a_page_in_several_views_is_released_only_after_all_of_them() {
    full().run(|rig| {
        let [one, other] = rig.streams();
        let live = rig.fragment(8, 2 * PAGE, one);
        rig.churn(8 * PAGE, other);
        let mut again = rig.fragment(8, PAGE, one);
        again.push(rig.malloc(4 * PAGE, one));
        assert!(rig.sim.counts().mappings > 24);
        rig.free_all(live.into_iter().chain(again), one);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn mappings_and_addresses_are_bounded_while_a_stream_never_finishes() {
    Setup::pages().capacity(4 * GIB).env("VMMPOOL_PAGE_SIZE", "2M").run(|rig| {
        let stream = rig.stream();
        for seed in 0..50 {
            shuffle_views(rig, seed, (128, 32 * MIB), stream);
            let counts = rig.sim.counts();
            assert!(counts.mappings <= 37_000 && counts.reserved_bytes <= 100 * GIB, "{counts:?}");
        }
        assert_eq!((rig.stats().failures, rig.stats().moves > 40_000), (0, true));
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_small_block_does_not_keep_a_large_view_mapped() {
    Setup::pages().capacity(4 * GIB).env("VMMPOOL_PAGE_SIZE", "2M").run(|rig| {
        let stream = rig.stream();
        rig.fragment(204, 20 * MIB, stream);
        for _ in 0..30 {
            rig.churn(GIB, stream);
            rig.malloc(24 * MIB, stream);
        }
        rig.trim();
        let counts = rig.sim.counts();
        assert!(counts.mappings <= counts.handles + 30 * 13, "{counts:?}");
    });
}

#[test]
fn a_loop_that_needs_a_hundred_views_finds_them_all_again() {
    let setup = Setup::pages().capacity(GIB).env("VMMPOOL_RESERVATION_SIZE", 64 * GIB);
    setup.env("VMMPOOL_PAGE_SIZE", "2M").run(|rig| {
        let stream = rig.stream();
        let step = || (0..100).for_each(|seed| shuffle_views(rig, seed, (32, 32 * MIB), stream));
        step();
        assert!(rig.sim.counts().reservations > 100);
        rig.sim.reset_counts();
        step();
        assert_eq!(rig.sim.counts().memory_calls, 0);
    });
}

#[test]
fn a_loop_settles_with_no_memory_call() {
    for seed in 0..4 {
        Setup::pages().label(seed).run(|rig| {
            let stream = rig.stream();
            for step in 0..40 {
                if step == 30 {
                    rig.sim.reset_counts();
                }
                let mut random = fastrand::Rng::with_seed(seed);
                let mut live = Vec::new();
                for _ in 0..200 {
                    live.push(rig.malloc(random.u64(1..20 * PAGE) >> random.u32(..12), stream));
                    if random.bool() {
                        rig.free(live.swap_remove(random.usize(..live.len())), stream);
                    }
                }
                rig.free_all(live, stream);
            }
            assert_eq!(rig.sim.counts().memory_calls, 0);
        });
    }
}
