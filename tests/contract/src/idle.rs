//! Giving memory back unasked. No test here calls the pool to make it happen.

use std::time::Duration;

use crate::support::*;

pub const POLICIES: [(&str, &str); 3] =
    [("VMMPOOL_MAX_IDLE", "0"), ("VMMPOOL_IDLE_TIMEOUT", "20ms"), ("VMMPOOL_HEADROOM", "100%")];

/// Long enough for a background thread to do what it should not.
fn pause() {
    std::thread::sleep(Duration::from_millis(120));
}

fn held(rig: &Rig) -> u64 {
    rig.sim.counts().held_bytes
}

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

#[test]
fn by_default_nothing_is_given_back_and_no_thread_starts() {
    Setup::pages().capacity(8 * PAGE).run(|rig| {
        let (stream, before) = (rig.stream(), threads());
        rig.churn(8 * PAGE, stream);
        rig.settle();
        pause();
        assert_eq!((held(rig), threads()), (8 * PAGE, before));
    });
}

#[test]
fn idle_memory_goes_once_its_work_ends_and_nobody_waits_for_it() {
    for (name, value) in POLICIES {
        Setup::on(&[Backend::Pages, Backend::Managed, Backend::Fixed]).env(name, value).run(
            |rig| {
                let [owner, user] = rig.streams();
                let [_live, freed, shared] = [(); 3].map(|()| rig.malloc(PAGE, owner));
                rig.share(shared, owner, user);
                rig.free_all([freed, shared], owner);
                pause();
                assert_eq!(held(rig), 3 * PAGE);
                rig.settle();
                eventually("idle memory is released", || held(rig) == PAGE);
                assert_eq!(rig.sim.counts().stalls, 0);

                // And again, after the background thread has had nothing to do.
                rig.churn(PAGE, owner);
                rig.settle();
                eventually("it is released again", || held(rig) == PAGE);
            },
        );
    }
}

#[test]
fn the_cap_keeps_what_it_allows() {
    Setup::caching().env("VMMPOOL_MAX_IDLE", 3 * PAGE).run(|rig| {
        let stream = rig.stream();
        rig.malloc(PAGE, stream);
        rig.free_all(rig.malloc_many(8, PAGE, stream), stream);
        rig.settle();
        eventually("the excess is released", || held(rig) <= 4 * PAGE);
        pause();
        assert_eq!(held(rig), 4 * PAGE);
    });
}

#[test]
fn holes_between_live_blocks_do_not_count_against_the_cap() {
    Setup::pages().even_pages().env("VMMPOOL_MAX_IDLE", 3 * PAGE).run(|rig| {
        let stream = rig.stream();
        let scratch = rig.malloc(3 * PAGE, stream);
        rig.malloc(PAGE, stream);
        rig.fragment(20, PAGE / 2, stream);
        rig.free(scratch, stream);
        rig.sim.reset_counts();
        for _ in 0..3 {
            rig.settle();
            pause();
            rig.churn(3 * PAGE, stream);
        }
        assert_eq!((rig.stats().free_bytes, rig.sim.counts().memory_calls), (8 * PAGE, 0));
    });
}

#[test]
fn a_free_gives_back_at_once_the_pages_that_have_no_work_on_them() {
    for (name, value) in [POLICIES[0], POLICIES[2]] {
        Setup::pages().env(name, value).run(|rig| {
            let stream = rig.stream();
            rig.free(rig.try_malloc(4 * PAGE, stream).unwrap(), stream);
            assert_eq!(held(rig), 0);
            rig.pool.free_sync(rig.malloc(4 * PAGE, stream).address).unwrap();
            assert_eq!(held(rig), 0);
        });
    }
}

#[test]
fn memory_younger_than_the_timeout_stays() {
    Setup::pages().env("VMMPOOL_IDLE_TIMEOUT", "5min").run(|rig| {
        rig.churn(4 * PAGE, rig.stream());
        rig.settle();
        pause();
        assert_eq!(held(rig), 4 * PAGE);
    });
}

#[test]
fn old_pages_time_out_while_their_neighbour_is_in_use() {
    Setup::pages().even_pages().env("VMMPOOL_IDLE_TIMEOUT", "100ms").run(|rig| {
        let stream = rig.stream();
        rig.churn(20 * PAGE, stream);
        eventually("the unused pages are released", || {
            rig.churn(PAGE, stream);
            rig.settle();
            held(rig) <= 2 * PAGE
        });
    });
}

#[test]
fn headroom_is_no_limit_on_live_blocks_and_follows_other_libraries() {
    Setup::pages().capacity(20 * PAGE).env("VMMPOOL_HEADROOM", 4 * PAGE).run(|rig| {
        rig.churn(20 * PAGE, rig.stream());
        rig.settle();
        eventually("the headroom is free", || rig.held() <= 16 * PAGE);
        assert!(rig.held() >= 15 * PAGE);
        rig.cuda.mem_alloc(3 * PAGE as usize).unwrap();
        eventually("it is free again", || rig.held() <= 13 * PAGE);
    });
}

#[test]
fn the_background_thread_harms_no_capture() {
    for (name, value) in POLICIES {
        Setup::on(&[Backend::Pages, Backend::Fixed]).env(name, value).run(|rig| {
            let stream = rig.cuda.stream_create_blocking().unwrap();
            for earlier in [stream, rig.stream(), rig.adopt(Stream::NULL)] {
                rig.churn(PAGE, earlier);
            }
            pause();
            let (replay, _) = rig.capture(stream, || {
                let block = rig.churn(PAGE, stream);
                rig.settle();
                pause();
                block
            });
            eventually("all but the graph's is released", || held(rig) == PAGE);
            rig.launch(replay, stream);
            rig.discard(replay);
            rig.settle();
            eventually("the graph's is released", || held(rig) == 0);
        });
    }
}

#[test]
fn the_background_thread_survives_a_reset() {
    Setup::on(&[Backend::Pages, Backend::Fixed]).ordinary().env("VMMPOOL_MAX_IDLE", 0).run(|rig| {
        rig.churn(PAGE, rig.stream());
        // Not in the middle of one of its rounds: CUDA leaves a reset that races a call undefined.
        pause();
        rig.cuda.primary_reset(0).unwrap();
        pause();
        rig.cuda.use_device(0).unwrap();
        rig.churn(PAGE, rig.stream());
        rig.settle();
        eventually("the new context's memory is released", || held(rig) == 0);
    });
}

/// `cuMemFree` may wait for the whole device. Here it is held, so a free that called it would hang.
#[test]
fn a_free_leaves_slabs_to_the_background_thread() {
    Setup::on(&[Backend::Slabs, Backend::Fixed]).env("VMMPOOL_MAX_IDLE", 0).run(|rig| {
        let stream = rig.stream();
        let block = rig.try_malloc(4 * PAGE, stream).unwrap();
        rig.sim.hold("cuMemFree", 1);
        rig.free(block, stream);
        assert!(rig.sim.wait_held("cuMemFree", PATIENCE));
        rig.sim.release("cuMemFree");
        eventually("the slab is released", || held(rig) == 0);
    });
}

/// Its small and its large blocks are never in use together, so it holds more than it ever uses.
#[test]
fn a_loop_keeps_all_the_pages_that_it_uses_within_the_timeout() {
    Setup::on(&[Backend::Pages, Backend::Slabs])
        .registered()
        .env("VMMPOOL_IDLE_TIMEOUT", "200ms")
        .run(|rig| {
            let stream = rig.stream();
            // A stretch in which this thread was kept waiting does not count.
            eventually("two timeouts pass with no memory call", || {
                rig.sim.reset_counts();
                for _ in 0..40 {
                    rig.free_all(rig.malloc_many(48, MIB, stream), stream);
                    rig.churn(2 * PAGE, stream);
                    rig.settle();
                    std::thread::sleep(Duration::from_millis(10));
                }
                rig.sim.counts().memory_calls == 0
            });
        });
}
