//! The addresses that the pool reserves.

use crate::support::*;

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
