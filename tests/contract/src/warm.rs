//! The warm path's driver calls, and what it never waits for. Host allocations and instruction
//! counts are in `programs.rs`.

use std::sync::mpsc;

use crate::support::*;

/// The same requests each time, so after the first every one finds a free block.
fn step(rig: &Rig, stream: Stream) {
    let blocks = [KIB, 3 * MIB, 100 * KIB, 2 * PAGE].map(|size| rig.malloc(size, stream));
    rig.free_all(blocks, stream);
}

fn calls_of_warm_steps(rig: &Rig, stream: Stream, steps: u64) -> u64 {
    step(rig, stream);
    step(rig, stream);
    rig.sim.reset_counts();
    for _ in 0..steps {
        step(rig, stream);
    }
    rig.sim.calls("*")
}

#[test]
fn one_registered_stream_calls_no_driver_function() {
    Setup::caching().registered().run(|rig| {
        assert_eq!(calls_of_warm_steps(rig, rig.stream(), 1000), 0);
    });
}

#[test]
fn a_registered_default_stream_only_asks_for_the_context() {
    Setup::caching().registered().run(|rig| {
        let calls = calls_of_warm_steps(rig, rig.adopt(Stream::NULL), 1000);
        assert!(calls <= 8000 && calls == rig.sim.calls("cuCtxGetCurrent"), "{calls}");
    });
}

#[test]
fn with_a_second_stream_a_free_records_at_most_an_event_for_each_32_mib() {
    Setup::pages().registered().run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(KIB, other);
        rig.churn(2 * MIB, one);
        rig.sim.reset_counts();
        for _ in 0..1600 {
            rig.churn(2 * MIB, one);
        }
        assert!((1..=100).contains(&rig.sim.calls("cuEventRecord")));
        assert_eq!(rig.sim.counts().memory_calls, 0);
    });
}

#[test]
fn an_ordinary_stream_records_one_pooled_event_a_free() {
    Setup::caching().ordinary().run(|rig| {
        let stream = rig.stream();
        calls_of_warm_steps(rig, stream, 1000);
        calls_of_warm_steps(rig, stream, 1000);
        assert_eq!(rig.sim.calls("cuEventRecord"), 4000);
        let counts = rig.sim.counts();
        assert_eq!(
            (counts.memory_calls, counts.synchronizations, rig.sim.calls("cuEventCreate")),
            (0, 0, 0)
        );
    });
}

#[test]
fn a_pair_on_a_stream_that_is_not_registered_makes_six_or_seven_driver_calls() {
    for (handle, calls) in [(None, 6), (Some(Stream::NULL), 6), (Some(Stream::PER_THREAD), 7)] {
        Setup::pages().ordinary().label(handle).run(|rig| {
            let stream = handle.unwrap_or_else(|| rig.stream());
            calls_of_warm_steps(rig, stream, 1000);
            assert_eq!(calls_of_warm_steps(rig, stream, 1000), calls * 4000);
        });
    }
}

/// `slow` stays inside `function` for as long as `quick` takes, which would be for ever if
/// `quick` needed a lock that `slow` holds.
fn while_inside(
    rig: &Rig,
    function: &str,
    slow: impl FnOnce() + Send,
    quick: impl FnOnce() + Send,
) {
    rig.sim.hold(function, 1);
    std::thread::scope(|scope| {
        scope.spawn(|| rig.with_device(0, slow));
        assert!(rig.sim.wait_held(function, PATIENCE), "{function} was not called");
        let (done, wait) = mpsc::channel();
        scope.spawn(move || {
            rig.with_device(0, quick);
            done.send(())
        });
        wait.recv_timeout(PATIENCE).expect("a call waited for the slow one");
        rig.sim.release(function);
    });
}

#[test]
fn warm_calls_do_not_wait_for_another_threads_driver_call() {
    let pages = [
        "cuMemCreate",
        "cuMemMap",
        "cuMemSetAccess",
        "cuMemUnmap",
        "cuMemRelease",
        "cuEventQuery",
        "cuEventSynchronize",
        "cuCtxSynchronize",
    ];
    let others = [
        (Backend::Slabs, "cuMemAlloc"),
        (Backend::Fixed, "cuMemFree"),
        (Backend::Managed, "cuMemAllocManaged"),
    ];
    for (backend, function) in
        pages.map(|function| (Backend::Pages, function)).into_iter().chain(others)
    {
        Setup::on(&[backend]).label(function).run(|rig| {
            let [warm, cold] = rig.streams();
            let blocks = [KIB, PAGE].map(|size| rig.malloc(size, warm));
            let slow = || {
                rig.churn(4 * PAGE, cold);
                rig.trim();
                rig.pool.free_sync(rig.malloc(PAGE, cold).address).unwrap();
            };
            while_inside(rig, function, slow, || {
                for block in blocks.repeat(10) {
                    rig.free(block, warm);
                    assert_eq!(rig.malloc(block.size, warm), block);
                    rig.pool.query(block.address).unwrap();
                    rig.stats();
                }
            });
        });
    }
}

#[test]
fn a_thread_that_waits_for_the_device_holds_no_lock() {
    for cause in ["trim", "miss", "sync"] {
        Setup::all().limit(6 * PAGE).env("VMMPOOL_STREAM_WAITS", "never").label(cause).run(|rig| {
            let [one, other, third] = rig.streams();
            let block = rig.malloc(4 * PAGE, one);
            rig.share(block, one, other);
            rig.free(block, one);
            let slow = || match cause {
                "trim" => rig.trim(),
                "miss" => drop(rig.malloc(4 * PAGE, one)),
                _ => drop(rig.malloc_sync(4 * PAGE)),
            };
            while_inside(rig, "cuEventSynchronize", slow, || {
                rig.churn(PAGE, third);
                rig.destroy(other);
                rig.trim();
            });
        });
    }
}

#[test]
fn one_devices_miss_does_not_wait_for_anothers() {
    Setup::pages().devices(2).run(|rig| {
        let [zero, one] = [0, 1].map(|device| rig.with_device(device, || rig.stream()));
        while_inside(rig, "cuMemMap", || step(rig, zero), || step(rig, one));
    });
}

#[test]
fn a_free_beside_a_page_being_moved_loses_nothing() {
    for function in ["cuMemMap", "cuMemSetAccess", "cuStreamWaitEvent"] {
        for fails in [false, true] {
            Setup::pages().capacity(16 * PAGE).label((function, fails)).run(|rig| {
                let [one, other] = rig.streams();
                let live = rig.fragment(8, 2 * PAGE, one);
                let slow = || match rig.try_malloc(8 * PAGE, other) {
                    Ok(block) => {
                        rig.write(block, other);
                        rig.free(block, other);
                    }
                    Err(failure) => assert!(fails, "{failure:?}"),
                };
                while_inside(rig, function, slow, || {
                    for &block in &live {
                        rig.write(block, one);
                        rig.free(block, one);
                    }
                    if fails {
                        rig.sim.fail("cuStreamWaitEvent", 1, 1, Error::UNKNOWN);
                    }
                });
                rig.sim.clear_failures();
                rig.churn(16 * PAGE, other);
                rig.assert_nothing_leaks();
            });
        }
    }
}

#[test]
fn preallocation_and_sync_blocks_do_not_count_as_a_second_stream() {
    for preallocate in ["off", "1G"] {
        Setup::pages().registered().env("VMMPOOL_PREALLOCATE", preallocate).run(|rig| {
            let stream = rig.stream();
            rig.malloc_sync(KIB);
            rig.churn(4 * PAGE, stream);
            rig.sim.reset_counts();
            for _ in 0..100 {
                rig.churn(4 * PAGE, stream);
            }
            assert_eq!(rig.sim.calls("*"), 0);
        });
    }
}
