//! What the page policy is for: few driver calls, and little memory pinned or stranded.

use crate::support::*;

#[test]
fn a_roomy_device_is_filled_with_few_pages_and_little_to_spare() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        for _ in 0..850 {
            rig.malloc(30 * MIB, stream);
            let stats = rig.stats();
            assert!(stats.held_bytes <= stats.used_bytes + stats.used_bytes / 40 + 32 * MIB);
        }
        assert!(rig.sim.calls("cuMemCreate") <= 260, "{:?}", rig.stats());
    });
}

#[test]
fn a_device_or_a_limit_can_be_filled_to_within_12_mib() {
    for setup in [Setup::pages().capacity(8 * GIB), Setup::pages().limit(8 * GIB)] {
        setup.run(|rig| {
            let stream = rig.stream();
            for size in [3 * MIB, 37 * MIB].into_iter().cycle().take(2 * 204) {
                rig.malloc(size, stream);
            }
            rig.malloc(8 * GIB - 204 * 40 * MIB - 12 * MIB, stream);
        });
    }
}

#[test]
fn blocks_that_outlive_far_larger_neighbours_pin_little() {
    let shapes = [(1, 23), (5, 70), (12, 200), (20, 100), (33, 129)];
    for (capacity, (kept, large)) in
        [8 * GIB, 80 * GIB].into_iter().flat_map(|size| shapes.map(|shape| (size, shape)))
    {
        let (kept, large) = (kept * MIB + 300 * KIB, large * MIB + 700 * KIB);
        Setup::pages().registered().capacity(capacity).label(kept).run(|rig| {
            let (stream, count) = (rig.stream(), capacity / 8 * 7 / (kept + large));
            let brief: Vec<_> =
                (0..count).map(|_| [large, kept].map(|size| rig.malloc(size, stream))[0]).collect();
            rig.free_all(brief, stream);
            rig.churn(capacity - count * kept - capacity / 64, stream);
            rig.trim();
            assert!(rig.held() <= count * kept + capacity / 64, "{:?}", rig.stats());
        });
    }
}

#[test]
fn blocks_of_one_size_that_die_in_turn_strand_at_most_a_fifth_of_the_device() {
    for size in [70 * MIB + 100 * KIB, 100 * MIB, 100 * MIB + 300 * KIB, 333 * MIB] {
        Setup::pages().registered().label(size).run(|rig| {
            let (stream, count) = (rig.stream(), 76 * GIB / (2 * size));
            let brief: Vec<_> =
                (0..count).map(|_| [size; 2].map(|size| rig.malloc(size, stream))[0]).collect();
            rig.free_all(brief, stream);
            rig.churn(80 * GIB - count * size - 80 * GIB / 5, stream);
        });
    }
}

#[test]
fn a_small_block_does_not_pin_a_large_slab() {
    Setup::on(&[Backend::Managed, Backend::Slabs]).run(|rig| {
        let stream = rig.stream();
        for round in 1..=8 {
            rig.churn(round * 300 * MIB, stream);
            rig.malloc(5 * MIB, stream);
        }
        rig.trim();
        assert!(rig.held() <= 2 * PAGE, "{:?}", rig.stats());
    });
}

#[test]
fn blocks_that_are_the_main_load_do_share_a_large_slab() {
    Setup::on(&[Backend::Managed, Backend::Slabs]).run(|rig| {
        let stream = rig.stream();
        rig.churn(4 * GIB, stream);
        rig.malloc_many(400, 10 * MIB, stream);
        assert!(rig.held() <= 5 * GIB + PAGE, "{:?}", rig.stats());
    });
}

#[test]
fn a_stream_that_takes_finished_memory_keeps_its_blocks_together() {
    Setup::pages().run(|rig| {
        let [main, side] = rig.streams();
        let room = rig.malloc(40 * PAGE, main);
        rig.malloc(PAGE, main);
        rig.fragment(20, PAGE, main);
        rig.free(room, main);
        rig.malloc(KIB, side);
        rig.pool.trim(0, rig.held()).unwrap();
        rig.settle();
        rig.pool.trim(0, rig.held()).unwrap();
        let blocks = rig.malloc_many(10, PAGE, side);
        assert!(blocks.windows(2).all(|pair| pair[0].end() == pair[1].address), "{blocks:x?}");
    });
}

/// Comes near the end of an 8 GiB device in large pages, with many gaps that are smaller than those.
fn crowd(rig: &Rig, stream: Stream) {
    rig.churn(4 * GIB, stream);
    let mut live = rig.fragment(200, 20 * MIB, stream);
    live.push(rig.malloc(4 * GIB, stream));
    rig.free_all(live, stream);
}

#[test]
fn large_pages_are_traded_for_small_ones_once_they_strand_what_a_job_needs() {
    Setup::pages().capacity(8 * GIB + GIB / 2).run(|rig| {
        let stream = rig.stream();
        rig.without_stall(|| crowd(rig, stream));
        for _ in 0..2 {
            rig.settle();
            rig.churn(8 * GIB, stream);
        }
        rig.settle();
        let live = rig.fragment(400, 20 * MIB, stream);
        rig.churn(3 * GIB, stream);
        rig.free_all(live, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn pages_that_wait_to_be_traded_still_serve_with_no_stall() {
    Setup::pages().capacity(8 * GIB + GIB / 2).run(|rig| {
        let stream = rig.stream();
        crowd(rig, stream);
        let stats = rig.stats();
        assert!(stats.pending_bytes > 0, "{stats:?}");
        assert_eq!(stats.pending_bytes + stats.free_bytes, stats.held_bytes);
        rig.without_stall(|| rig.churn(8 * GIB, stream));
    });
}

#[test]
fn large_blocks_are_not_given_tiny_pages_by_a_trade() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        rig.churn(44 * GIB, stream);
        for _ in 0..4 {
            let mut live = rig.fragment(32, GIB + 300 * MIB, stream);
            live.push(rig.malloc(50 * GIB, stream));
            rig.free_all(live, stream);
            rig.settle();
        }
        assert!(rig.sim.calls("cuMemRelease") > 0);
        assert!(rig.stats().peak_pages < 80 * GIB / (16 * MIB), "{:?}", rig.stats());
    });
}

#[test]
fn a_roomy_device_trades_nothing() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        for _ in 0..3 {
            crowd(rig, stream);
            rig.settle();
        }
        assert_eq!((rig.stats().pending_bytes, rig.sim.calls("cuMemRelease")), (0, 0));
    });
}

#[test]
fn a_request_that_could_never_fit_does_not_make_pages_small() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        rig.churn(GIB, stream);
        rig.fragment(10, 60 * MIB, stream);
        rig.try_malloc(100 * GIB, stream).unwrap_err();
        rig.malloc(20 * GIB, stream);
        assert!(rig.stats().pages < 200, "{:?}", rig.stats());
    });
}

#[test]
fn preallocated_memory_is_no_waste_to_be_traded() {
    Setup::pages().env("VMMPOOL_PREALLOCATE", "90%").run(|rig| {
        let [one, other] = rig.streams();
        for _ in 0..5 {
            rig.churn(KIB, other);
            rig.churn(GIB, other);
            rig.churn(GIB, one);
            rig.settle();
        }
        assert_eq!((rig.stats().pending_bytes, rig.sim.calls("cuMemRelease")), (0, 0));
    });
}

#[test]
fn stream_bound_pages_are_not_traded_before_the_device_has_been_full() {
    Setup::pages().registered().capacity(4 * GIB).run(|rig| {
        for stream in rig.streams::<12>() {
            rig.free(rig.malloc_bound(300 * MIB, stream), stream);
        }
        assert_eq!((rig.device_fences(), rig.stats().pending_bytes), (0, 0));
    });
}

#[test]
fn a_device_that_was_once_full_keeps_the_pages_of_later_stream_bound_frees() {
    Setup::pages().registered().capacity(8 * GIB + GIB / 2).run(|rig| {
        let stream = rig.stream();
        let (bound, ordinary) = (rig.malloc_bound(GIB / 2, stream), rig.malloc(GIB / 2, stream));
        rig.free(rig.malloc_bound(5 * GIB, stream), stream);
        let brief: Vec<_> =
            (0..100).map(|_| [20 * MIB; 2].map(|size| rig.malloc_bound(size, stream))[0]).collect();
        rig.free_all(brief, stream);
        // This miss finds the device full, and crowded by those gaps.
        assert!(rig.held() + 3 * GIB > 8 * GIB + GIB / 2);
        rig.malloc_bound(3 * GIB, stream);

        let before = rig.stats().pending_bytes;
        rig.free(bound, stream);
        assert_eq!(rig.stats().pending_bytes, before);
        // The same free of an ordinary block does trade.
        rig.free(ordinary, stream);
        assert!(rig.stats().pending_bytes > before, "{:?}", rig.stats());
    });
}
