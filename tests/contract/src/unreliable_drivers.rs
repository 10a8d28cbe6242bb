//! Drivers whose estimate of free memory is low, or whose mapping calls fail: WSL2, integrated GPUs.

use crate::support::api::refused;
use crate::support::*;

const MAPPING_CALLS: [&str; 3] = ["cuMemCreate", "cuMemMap", "cuMemSetAccess"];

#[test]
fn the_whole_device_is_served_whatever_the_driver_calls_free() {
    for unreported in [6 * PAGE, FOREVER] {
        for pages in [1, 10] {
            let setup = Setup::all().capacity(10 * PAGE).env("CUDASIM_UNREPORTED", unreported);
            setup.label(pages).run(|rig| {
                let stream = rig.stream();
                let blocks = rig.malloc_many(10 / pages, pages as u64 * PAGE, stream);
                refused(rig.try_malloc(PAGE, stream), Status::OUT_OF_MEMORY);
                rig.free_all(blocks, stream);
                rig.churn(10 * PAGE, rig.stream());
                rig.assert_nothing_leaks();
            });
        }
    }
}

#[test]
fn a_low_estimate_is_found_out_once_and_the_limit_still_holds() {
    Setup::pages().limit(20 * PAGE).env("CUDASIM_UNREPORTED", FOREVER).run(|rig| {
        let stream = rig.stream();
        rig.malloc_many(20, PAGE, stream);
        refused(rig.try_malloc(KIB, stream), Status::OUT_OF_MEMORY);
        assert_eq!((rig.sim.calls("cuMemAlloc"), rig.sim.counts().peak_held_bytes), (1, 20 * PAGE));
    });
}

#[test]
fn a_request_that_cannot_fit_costs_one_question_and_keeps_the_cache() {
    Setup::pages().capacity(10 * PAGE).run(|rig| {
        let stream = rig.stream();
        rig.malloc(4 * PAGE, stream);
        rig.churn(2 * PAGE, stream);
        rig.sim.reset_counts();
        rig.without_stall(|| refused(rig.try_malloc(7 * PAGE, stream), Status::OUT_OF_MEMORY));
        assert_eq!((rig.sim.counts().memory_calls, rig.held()), (1, 6 * PAGE));
    });
}

#[test]
fn managed_memory_may_be_more_than_the_device_has_once_nothing_is_idle() {
    Setup::on(&[Backend::Managed]).capacity(10 * PAGE).env("CUDASIM_OVERSUBSCRIBE", 1).run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(8 * PAGE, one);
        let mut blocks = vec![rig.malloc(30 * PAGE, other)];
        assert_eq!(rig.held(), 30 * PAGE);
        blocks.extend(rig.malloc_many(5, 2 * PAGE, one));
        blocks.push(rig.malloc(KIB, one));

        refused(rig.try_malloc(u64::MAX, one), Status::OUT_OF_MEMORY);
        rig.pool.set_limit(0, 45 * PAGE).unwrap();
        refused(rig.try_malloc(6 * PAGE, one), Status::OUT_OF_MEMORY);
        rig.free_all(blocks.drain(1..), one);
        rig.free_all(blocks, other);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn idle_managed_memory_beyond_the_device_gives_way_to_device_memory() {
    Setup::on(&[Backend::Managed]).capacity(10 * PAGE).env("CUDASIM_OVERSUBSCRIBE", 1).run(|rig| {
        let (stream, device) = (rig.stream(), Options::default());
        let [_live, idle] = [8 * PAGE, 8 * PAGE].map(|size| rig.malloc(size, stream));
        rig.free(idle, stream);
        refused(rig.try_malloc_ex(4 * PAGE, stream, device), Status::OUT_OF_MEMORY);
        rig.try_malloc_ex(2 * PAGE, stream, device).unwrap();
    });
}

#[test]
fn a_mapping_call_that_fails_once_is_tried_again() {
    for function in MAPPING_CALLS {
        Setup::pages().label(function).run(|rig| {
            for code in [600, 801, 999] {
                rig.sim.fail(function, 1, 1, Error(code));
                rig.malloc(4 * PAGE, rig.stream());
            }
            let counts = rig.sim.counts();
            assert_eq!((counts.injected_failures, counts.allocations), (3, 0));
        });
    }
}

#[test]
fn one_that_keeps_failing_leaves_the_request_to_slabs_until_a_trim() {
    for function in MAPPING_CALLS {
        for code in [600, 801, 999] {
            Setup::pages().capacity(12 * PAGE).bytes().label((function, code)).run(|rig| {
                let stream = rig.stream();
                let live = rig.fragment(8, PAGE, stream);
                rig.sim.fail(function, 1, FOREVER, Error(code));
                rig.churn(8 * PAGE, stream);
                rig.churn(KIB, stream);
                live.iter().for_each(|&block| rig.expect(block, 1, stream));
                rig.free_all(live, stream);
                rig.assert_nothing_leaks();

                rig.sim.clear_failures();
                rig.malloc(PAGE, stream);
                assert_eq!(rig.sim.counts().allocations, 0);
            });
        }
    }
}

#[test]
fn a_sticky_error_in_a_mapping_call_is_reported() {
    for function in MAPPING_CALLS {
        Setup::pages().label(function).run(|rig| {
            let stream = rig.stream();
            rig.sim.fail(function, 1, 1, Error::ILLEGAL_ADDRESS);
            refused(rig.try_malloc(PAGE, stream), Status::DRIVER).says(&[function, "700"]);

            // A code that is not known to be sticky, after which every call fails all the same.
            rig.sim.hold(function, 1);
            std::thread::scope(|scope| {
                let malloc = scope.spawn(|| rig.try_malloc(PAGE, stream));
                assert!(rig.sim.wait_held(function, PATIENCE));
                rig.sim.sticky_error(Some(Error::UNKNOWN));
                rig.sim.release(function);
                refused(malloc.join().unwrap(), Status::DRIVER).says(&["999"]);
            });
        });
    }
}
