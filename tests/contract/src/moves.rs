//! Moving pages, retiring their old addresses, and reservations.

use crate::support::api::refused;
use crate::support::*;

fn full() -> Setup {
    Setup::pages().capacity(16 * PAGE).bytes()
}

#[test]
fn an_old_address_stays_mapped_until_its_work_is_seen_to_end() {
    full().run(|rig| {
        let stream = rig.stream();
        let live = rig.fragment(8, 2 * PAGE, stream);
        let pages = rig.sim.calls("cuMemCreate");
        let large = rig.without_stall(|| rig.malloc(8 * PAGE, stream));
        rig.mark(large, 2, stream);
        let stats = rig.stats();
        assert!(stats.moves >= 6 && stats.retiring_bytes == stats.moves * PAGE, "{stats:?}");
        assert_eq!((rig.sim.calls("cuMemUnmap"), rig.sim.calls("cuMemCreate")), (0, pages));

        rig.trim();
        assert_eq!((rig.stats().retiring_bytes, rig.sim.counts().mappings), (0, pages));
        rig.expect(large, 2, stream);
        for block in live {
            rig.expect(block, 1, stream);
        }
    });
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
fn what_is_left_of_a_moved_page_keeps_its_fence() {
    full().run(|rig| {
        let [a, b, c] = rig.streams();
        rig.fragment(16, PAGE, a);
        rig.try_malloc(7 * PAGE + 2 * MIB, b).unwrap();
        rig.malloc(PAGE - 2 * MIB, c);
    });
}

#[test]
fn a_page_that_a_live_block_touches_never_moves() {
    full().run(|rig| {
        let stream = rig.stream();
        // Each hole has one whole page, and almost all of two more.
        let mut holes = vec![rig.malloc(PAGE - MIB, stream)];
        let mut live = Vec::new();
        for _ in 0..5 {
            live.push(rig.malloc(2 * MIB, stream));
            holes.push(rig.malloc(3 * PAGE - 2 * MIB, stream));
        }
        for &block in &live {
            rig.mark(block, 1, stream);
        }
        rig.free_all(holes, stream);
        rig.mark(rig.malloc(6 * PAGE, stream), 2, stream);
        for block in live {
            rig.expect(block, 1, stream);
        }
        refused(rig.try_malloc(2 * PAGE, stream), Status::OUT_OF_MEMORY);
    });
}

#[test]
fn a_page_moved_twice_is_released_only_after_both_old_addresses() {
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
fn retiring_addresses_are_capped_while_a_stream_never_finishes() {
    Setup::pages().capacity(GIB).env("VMMPOOL_PAGE_SIZE", "2M").run(|rig| {
        let stream = rig.stream();
        for _ in 0..50 {
            let live = rig.fragment(256, 4 * MIB, stream);
            rig.churn(512 * MIB, stream);
            rig.free_all(live, stream);
            assert!(rig.stats().retiring_bytes <= (4096 + 376) * SMALL_PAGE, "{:?}", rig.stats());
        }
        assert!(
            rig.stats().moves > 10_000 && rig.stats().reserved_bytes <= 24 * GIB,
            "{:?}",
            rig.stats()
        );
        rig.assert_nothing_leaks();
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

#[test]
fn blocks_never_span_two_reservations() {
    Setup::pages().env("VMMPOOL_RESERVATION_SIZE", 4 * PAGE).run(|rig| {
        let stream = rig.stream();
        rig.free_all(rig.malloc_many(12, 2 * PAGE, stream), stream);
        assert!(rig.sim.counts().reservations >= 6);
        assert!(rig.stats().largest_free_bytes <= 4 * PAGE);
        // Larger than a reservation, so it gets one of its own.
        rig.churn(9 * PAGE + 1, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn ever_larger_reservations_of_their_own_are_given_back() {
    Setup::pages().env("VMMPOOL_RESERVATION_SIZE", 4 * PAGE).run(|rig| {
        let stream = rig.stream();
        for pages in 5..60 {
            rig.churn(pages * PAGE, stream);
            rig.trim();
        }
        assert!(rig.sim.counts().reserved_bytes <= 200 * PAGE, "{:?}", rig.sim.counts());
    });
}

#[test]
fn the_default_reservation_is_a_small_multiple_of_the_device() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        rig.malloc(KIB, stream);
        rig.malloc(GIB, stream);
        assert!((4..=12).contains(&(rig.sim.counts().reserved_bytes / (80 * GIB))));
    });
}

#[test]
fn any_granularity_is_obeyed() {
    for granularity in [64 * KIB, 4 * MIB, 16 * MIB, 32 * MIB] {
        Setup::pages().capacity(GIB).env("CUDASIM_GRANULARITY", granularity).run(|rig| {
            let stream = rig.stream();
            let mut live = rig.fragment(8, 120 * MIB, stream);
            live.extend([rig.malloc(256 * MIB, stream), rig.malloc(KIB, stream)]);
            rig.free_all(live, stream);
            rig.churn(GIB, stream);
            rig.assert_nothing_leaks();
        });
    }
}
