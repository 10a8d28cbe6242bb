//! Trims, limits, and running out of memory.

use std::sync::Mutex;
use std::sync::atomic::{AtomicU32, Ordering::SeqCst};

use crate::support::api::refused;
use crate::support::*;

#[test]
fn a_trim_goes_down_to_what_it_should_keep_and_no_further() {
    Setup::caching().run(|rig| {
        let stream = rig.stream();
        rig.free_all(rig.malloc_many(10, PAGE, stream), stream);
        let held = rig.held();
        for keep in [u64::MAX, held] {
            rig.without_stall(|| rig.pool.trim(0, keep).unwrap());
            assert_eq!(rig.held(), held);
        }
        for keep in [held - 1, 6 * PAGE, 3 * PAGE + 1] {
            rig.pool.trim(0, keep).unwrap();
            assert!(rig.held() <= keep && rig.held() + PAGE > keep, "{} for {keep}", rig.held());
            assert_eq!(rig.held(), rig.sim.counts().held_bytes);
        }
    });
}

#[test]
fn a_trim_takes_finished_memory_before_it_waits() {
    Setup::caching().run(|rig| {
        let [busy, done] = rig.streams();
        for stream in [busy, done, busy] {
            rig.free_all(rig.malloc_many(3, PAGE, stream), stream);
        }
        rig.sim.finish(done).unwrap();
        rig.without_stall(|| rig.pool.trim(0, rig.held() - 2 * PAGE).unwrap());
    });
}

#[test]
fn a_trim_keeps_just_the_pages_that_live_blocks_touch() {
    Setup::pages().even_pages().bytes().run(|rig| {
        let stream = rig.stream();
        // The live block has only one unit in the first of its two pages.
        let [before, live, after] =
            [3 * PAGE - 512, PAGE, 4 * PAGE + 512].map(|size| rig.malloc(size, stream));
        rig.mark(live, 5, stream);
        rig.free_all([before, after], stream);
        rig.trim();
        assert_eq!(rig.held(), 2 * PAGE);
        rig.expect(live, 5, stream);
    });
}

#[test]
fn a_lower_limit_trims_what_it_can_and_harms_no_block() {
    Setup::all().bytes().run(|rig| {
        let stream = rig.stream();
        let live = rig.fragment(8, PAGE, stream);
        assert_eq!(rig.stats().limit_bytes, u64::MAX);
        rig.pool.set_limit(0, 0).unwrap();
        assert_eq!((rig.held(), rig.stats().limit_bytes), (4 * PAGE, 0));
        refused(rig.try_malloc(1, stream), Status::OUT_OF_MEMORY);
        for &block in &live {
            rig.expect(block, 1, stream);
        }
        rig.pool.set_limit(0, u64::MAX).unwrap();
        rig.malloc(GIB, stream);
    });
}

#[test]
fn the_last_few_megabytes_can_be_used() {
    let room = 4 * PAGE + 10 * MIB;
    for setup in [Setup::all().limit(room + MIB), Setup::all().capacity(room)] {
        setup.run(|rig| {
            let stream = rig.stream();
            let blocks = rig.malloc_many((room / (2 * MIB)) as usize, 2 * MIB, stream);
            refused(rig.try_malloc(2 * MIB, stream), Status::OUT_OF_MEMORY);
            rig.free_all(blocks, stream);
            rig.churn(room, stream);
            rig.free_all(rig.malloc_many((room / MIB) as usize, MIB, stream), stream);
            assert!(rig.sim.counts().peak_held_bytes <= room + MIB);
        });
    }
}

#[test]
fn memory_that_another_library_holds_is_allowed_for() {
    Setup::all().capacity(GIB).run(|rig| {
        let stream = rig.stream();
        let foreign = rig.cuda.mem_alloc((GIB - 30 * MIB) as usize).unwrap();
        refused(rig.try_malloc(32 * MIB, stream), Status::OUT_OF_MEMORY);
        rig.churn(30 * MIB, stream);
        rig.cuda.mem_free(foreign).unwrap();
        rig.churn(GIB, stream);
    });
}

#[test]
fn threads_growing_at_once_stay_under_the_limit() {
    Setup::all().limit(8 * PAGE).run(|rig| {
        std::thread::scope(|scope| {
            for stream in rig.streams::<4>() {
                // Together they never need more than the limit, so none may fail.
                scope.spawn(move || {
                    for _ in 0..200 {
                        rig.churn(2 * PAGE, stream);
                    }
                });
            }
        });
        assert!(rig.sim.counts().peak_held_bytes <= 8 * PAGE);
    });
}

#[test]
fn the_out_of_memory_message_has_the_sizes() {
    Setup::all().capacity(1000 * MIB).limit(600 * MIB).run(|rig| {
        let stream = rig.stream();
        rig.malloc(480 * MIB, stream);
        let failure = refused(rig.try_malloc(130 * MIB, stream), Status::OUT_OF_MEMORY);
        failure.says(&[
            "device 0\n",
            "asked for  130.00 MiB\n",
            "live       480.00 MiB\n",
            "idle       0 bytes",
            "others     0 bytes",
            "free       520.00 MiB of 1000.00 MiB; limit 600.00 MiB\n",
            "try        raise the limit by 10.00 MiB",
        ]);
    });
}

#[test]
fn the_out_of_memory_message_says_why_cached_memory_did_not_serve() {
    Setup::pages().even_pages().run(|rig| {
        let stream = rig.stream();
        rig.fragment(20, PAGE / 2, stream);
        rig.pool.set_limit(0, 10 * PAGE).unwrap();
        refused(rig.try_malloc(2 * PAGE, stream), Status::OUT_OF_MEMORY)
            .says(&["MiB is scattered", "VMMPOOL_PAGE_SIZE"]);
    });
    Setup::pages().ordinary().capacity(8 * PAGE).run(|rig| {
        let stream = rig.stream();
        rig.capture(stream, || rig.churn(5 * PAGE, stream));
        refused(rig.try_malloc(6 * PAGE, stream), Status::OUT_OF_MEMORY)
            .says(&["120.00 MiB is kept for CUDA graphs", "destroy graphs"]);
    });
    Setup::pages().ordinary().capacity(8 * PAGE).run(|rig| {
        let [stream, captured] = rig.streams();
        rig.free(rig.malloc_bound(5 * PAGE, stream), stream);
        let (_, failure) = rig.capture(captured, || rig.try_malloc(6 * PAGE, captured));
        refused(failure, Status::OUT_OF_MEMORY).says(&["120.00 MiB cannot", "capture is open"]);

        rig.cuda.mem_alloc(2 * PAGE as usize).unwrap();
        refused(rig.try_malloc(7 * PAGE, stream), Status::OUT_OF_MEMORY)
            .says(&["others     48.00 MiB", "free 24.00 MiB of what others hold"]);
        refused(rig.try_malloc(9 * PAGE, stream), Status::OUT_OF_MEMORY).says(&["72.00 MiB less"]);
    });
}

#[test]
fn the_callback_may_collect_garbage_through_any_call() {
    Setup::all().devices(2).capacity(4 * PAGE).run(|rig| {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        let [one, other] = rig.with_device(1, || rig.streams());
        let garbage = Mutex::new(rig.malloc_many(4, PAGE, one));
        let thread = std::thread::current().id();
        rig.pool.on_out_of_memory(move |device, size| {
            assert_eq!((device, size, std::thread::current().id()), (1, 3 * PAGE - 1, thread));
            CALLS.fetch_add(1, SeqCst);
            refused(rig.try_malloc(4 * PAGE, one), Status::OUT_OF_MEMORY);
            // Another thread would hang on any lock that this one still held.
            on_new_thread(|| rig.trim());
            rig.free(garbage.lock().unwrap().pop().unwrap(), one);
            true
        });
        rig.malloc(3 * PAGE - 1, other);
        assert_eq!(CALLS.load(SeqCst), 3);
    });
}

#[test]
fn the_callback_sees_the_callers_context_and_capture_mode() {
    Setup::all().devices(2).capacity(PAGE).run(|rig| {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        let stream = rig.with_device(1, || rig.stream());
        let context = rig.cuda.current().unwrap();
        rig.malloc(PAGE, stream);
        rig.pool.on_out_of_memory(move |_, _| {
            assert_eq!(rig.cuda.current(), Ok(context));
            assert_eq!(
                rig.cuda.exchange_capture_mode(CaptureMode::Global),
                Ok(CaptureMode::Global)
            );
            CALLS.fetch_add(1, SeqCst);
            false
        });
        refused(rig.try_malloc(PAGE, stream), Status::OUT_OF_MEMORY);
        assert_eq!(CALLS.load(SeqCst), 1);
    });
}

#[test]
fn the_callback_is_a_last_resort_and_is_not_called_for_ever() {
    Setup::all().capacity(100 * MIB).run(|rig| {
        static CALLS: AtomicU32 = AtomicU32::new(0);
        let [one, other] = rig.streams();
        let calls_for = |size| {
            refused(rig.try_malloc(size, one), Status::OUT_OF_MEMORY);
            CALLS.swap(0, SeqCst)
        };
        rig.pool.on_out_of_memory(|_, _| CALLS.fetch_add(1, SeqCst) < 1000);
        rig.churn(100 * MIB, other);
        let garbage = Mutex::new(rig.malloc_many(50, 2 * MIB, one));
        assert_eq!(CALLS.load(SeqCst), 0);
        assert_eq!(calls_for(90 * MIB), 1, "it freed nothing");

        rig.pool.on_out_of_memory(move |_, _| {
            rig.free(garbage.lock().unwrap().pop().unwrap(), one);
            CALLS.fetch_add(1, SeqCst) < 1000
        });
        assert_eq!(calls_for(90 * MIB), 16);
        rig.pool.remove_callback();
        assert_eq!(calls_for(90 * MIB), 0);
    });
}

/// Each time the host's wait is about to end, the other stream has the memory again.
#[test]
fn a_sync_malloc_is_not_starved_by_a_stream_that_keeps_reusing_the_memory() {
    Setup::caching().limit(4 * PAGE).run(|rig| {
        let stream = rig.stream();
        rig.churn(4 * PAGE, stream);
        rig.sim.hold("cuEventSynchronize", 1);
        std::thread::scope(|scope| {
            let sync = scope.spawn(|| rig.with_device(0, || rig.malloc_sync(4 * PAGE)));
            let mut rounds = 0;
            while !sync.is_finished() {
                if !rig.sim.wait_held("cuEventSynchronize", std::time::Duration::from_millis(5)) {
                    continue;
                }
                // Free bytes are none once the other thread has claimed them.
                let claimed = rig.stats().free_bytes == 0;
                if !claimed {
                    rig.churn(4 * PAGE, stream);
                    rounds += 1;
                }
                rig.sim.release("cuEventSynchronize");
                rig.sim.hold("cuEventSynchronize", u64::from(!claimed));
            }
            assert!(rounds >= 1);
            rig.write(sync.join().unwrap(), rig.stream());
        });
    });
}
