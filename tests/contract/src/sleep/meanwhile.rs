//! What a program may do while a heap is asleep.

use super::*;
use crate::support::api::refused;

#[test]
fn new_blocks_are_served_awake_on_new_pages() {
    setup().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        // Each leaves room on its page that would suit the next block of its size.
        let old = [KIB, 2 * MIB + 512].map(|size| Filled::new(rig, heap, size, stream));
        sleep(rig, heap, KEEP);
        let new = [KIB, MIB + 512].map(|size| Filled::new(rig, heap, size, stream));
        audit(rig);
        assert_eq!((rig.held(), rig.stats().sleeping_bytes), (4 * MIB, 2 * MIB + KIB + 512));
        wake(rig, heap);
        rig.churn_in(heap, MIB, stream);
        assert_eq!(rig.held(), 10 * MIB);
        finish(rig, old.into_iter().chain(new));
    });
}

#[test]
fn a_freed_block_is_not_restored() {
    for how in ["stream", "sync", "bound", "recorded"] {
        setup().label(how).run(|rig| {
            let ([heap], [stream, side]) = (rig.heaps(["weights"]), rig.streams());
            let kept = Filled::new(rig, heap, 3 * MIB, stream);
            let options = rig.options().in_heap(heap);
            let options = if how == "bound" { options.bound() } else { options };
            let dropped = rig.try_malloc_ex(5 * MIB, stream, options).unwrap();
            if how == "recorded" {
                rig.share(dropped, stream, side);
            }
            sleep(rig, heap, KEEP);
            // Work that has nothing to do with the block, and never ends by itself.
            rig.sim.write(stream, 0, 0).unwrap();
            match how {
                "sync" => rig.pool.free_sync(dropped.address).unwrap(),
                _ => rig.free(dropped, stream),
            }
            refused(rig.pool.free(dropped.address, stream), Status::INVALID_POINTER);
            audit(rig);
            assert_eq!((rig.stats().used_bytes, rig.stats().sleeping_bytes), (3 * MIB, 3 * MIB));
            wake(rig, heap);
            assert_eq!((rig.sim.transfers().bytes_to_device, rig.held()), (3 * MIB, 4 * MIB));
            finish(rig, [kept]);
        });
    }
}

#[test]
fn the_last_free_gives_back_the_host_memory() {
    setup().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let blocks = with_a_view(rig, heap, stream);
        sleep(rig, heap, KEEP);
        rig.free_all(blocks.map(|filled| filled.block), stream);
        assert_eq!(pinned(rig), 0);
        wake(rig, heap);
        assert_eq!(rig.held(), 0);
        finish(rig, []);
    });
}

#[test]
fn each_block_keeps_what_its_own_sleep_asked_for() {
    for flags in [[KEEP, DISCARD], [DISCARD, KEEP], [KEEP, KEEP]] {
        setup().ordinary().label(flags).run(|rig| {
            let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
            let blocks = flags.map(|flags| {
                let filled = Filled::new(rig, heap, 3 * MIB, stream);
                sleep(rig, heap, flags);
                assert_eq!(rig.held(), 0);
                filled
            });
            sleep(rig, heap, DISCARD);
            wake(rig, heap);
            for (filled, flags) in blocks.into_iter().zip(flags) {
                let check = if flags == KEEP { Filled::is_kept } else { Filled::is_discarded };
                check(filled, rig, stream);
                rig.free(filled.block, stream);
            }
            finish(rig, []);
        });
    }
}

#[test]
fn an_address_that_is_used_again_does_not_get_the_old_blocks_bytes() {
    for flags in [None, Some(KEEP), Some(DISCARD)] {
        setup().ordinary().label(flags).run(|rig| {
            let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
            let [low, old, high] = [(); 3].map(|()| Filled::new(rig, heap, 2 * MIB, stream));
            sleep(rig, heap, KEEP);
            rig.free(old.block, stream);
            rig.trim();
            let mut new = Filled::new(rig, heap, 2 * MIB, stream);
            assert_eq!(new.block, old.block);
            flags.inspect(|&flags| sleep(rig, heap, flags));
            wake(rig, heap);
            if flags == Some(DISCARD) {
                new.is_discarded(rig, stream);
                new = Filled::of(rig, new.block, stream);
            }
            finish(rig, [low, new, high]);
        });
    }
}

#[test]
fn trims_and_limits_leave_sleeping_blocks_alone() {
    setup().env("VMMPOOL_MAX_IDLE", 0).run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let blocks = with_a_view(rig, heap, stream);
        sleep(rig, heap, KEEP);
        rig.trim();
        rig.pool.heap_set_limit(heap, 0).unwrap();
        rig.pool.set_limit(0, 4 * MIB).unwrap();
        rig.churn(4 * MIB, stream);
        rig.pool.heap_set_limit(heap, u64::MAX).unwrap();
        rig.pool.set_limit(0, u64::MAX).unwrap();
        wake(rig, heap);
        finish(rig, blocks);
    });
}

#[test]
fn a_released_heap_sleeps_and_wakes_with_its_device() {
    for is_released_first in [true, false] {
        setup().ordinary().label(is_released_first).run(|rig| {
            let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
            let [kept, dropped] = [(); 2].map(|()| Filled::new(rig, heap, 2 * MIB, stream));
            is_released_first.then(|| rig.pool.heap_release(heap).unwrap());
            rig.pool.sleep(0, KEEP_BUFFER).unwrap();
            (!is_released_first).then(|| rig.pool.heap_release(heap).unwrap());
            refused(rig.pool.heap_wake(heap), Status::INVALID_ARGUMENT);
            rig.free(dropped.block, stream);
            let [namesake] = rig.heaps(["weights"]);
            wake(rig, namesake);
            assert_eq!((rig.held(), rig.stats().sleeping_bytes), (0, 2 * MIB));
            rig.pool.wake(0).unwrap();
            finish(rig, [kept]);
        });
    }
}

#[test]
fn a_reset_takes_the_sleeping_blocks_and_the_heap_can_sleep_again() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let old = with_a_view(rig, heap, stream);
        sleep(rig, heap, KEEP_BUFFER);
        rig.malloc_in(heap, MIB, stream);
        rig.cuda.primary_reset(0).unwrap();
        rig.cuda.use_device(0).unwrap();
        wake(rig, heap);
        let stream = rig.stream();
        refused(rig.pool.free(old[0].block.address, stream), Status::INVALID_POINTER);
        assert_eq!((rig.held(), rig.stats().used_bytes, pinned(rig)), (0, 0, 0));
        let new = Filled::new(rig, heap, 3 * MIB, stream);
        sleep(rig, heap, KEEP);
        wake(rig, heap);
        finish(rig, [new]);
    });
}

#[test]
fn a_page_that_came_from_another_heap_sleeps_with_its_new_one() {
    for is_bound in [false, true] {
        setup().capacity(8 * MIB).label(is_bound).run(|rig| {
            let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
            let options = if is_bound { rig.options().bound() } else { rig.options() };
            let first = rig.try_malloc_ex(8 * MIB, stream, options).unwrap();
            rig.write(first, stream);
            rig.free(first, stream);
            let taker = rig.try_malloc_ex(8 * MIB, stream, options.in_heap(heap)).unwrap();
            let taker = Filled::of(rig, taker, stream);
            assert!(rig.stats().retiring_bytes > 0);
            sleep(rig, heap, KEEP);
            assert_eq!(rig.held(), 0);
            rig.churn(8 * MIB, stream);
            wake(rig, heap);
            finish(rig, [taker]);
        });
    }
}

#[test]
fn a_slow_copy_holds_up_no_warm_call_in_another_heap() {
    setup().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let weights = Filled::new(rig, heap, MIB, stream);
        rig.churn(MIB, stream);
        rig.sim.hold("cuMemcpyDtoHAsync", 1);
        let sleeper = std::thread::spawn(move || rig.pool.heap_sleep(heap, KEEP));
        assert!(rig.sim.wait_held("cuMemcpyDtoHAsync", PATIENCE));
        rig.churn(MIB, stream);
        assert_eq!(rig.stats().used_bytes, MIB);
        rig.sim.release("cuMemcpyDtoHAsync");
        sleeper.join().unwrap().unwrap();
        wake(rig, heap);
        finish(rig, [weights]);
    });
}

#[test]
fn other_threads_go_on_allocating_in_other_heaps() {
    setup().run(|rig| {
        let ([heap, one, other], stream) = (rig.heaps(["weights", "one", "other"]), rig.stream());
        let blocks = [KIB, MIB + 512].map(|size| Filled::new(rig, heap, size, stream));
        let sleeper = std::thread::spawn(move || {
            rig.cuda.use_device(0).unwrap();
            for _ in 0..60 {
                // Idle pages, for the others to take.
                rig.churn_in(heap, 6 * MIB, stream);
                rig.pool.heap_sleep(heap, KEEP).unwrap();
                assert_eq!(rig.heap_stats(heap).held_bytes, 0);
                rig.pool.heap_wake(heap).unwrap();
            }
        });
        let work = |heap, stream| {
            for size in (1..8).cycle().take_while(|_| !sleeper.is_finished()) {
                let filled = Filled::new(rig, heap, size * MIB, stream);
                filled.is_kept(rig, stream);
                rig.free(filled.block, stream);
                (size == 7).then(|| rig.trim());
            }
        };
        std::thread::scope(|scope| {
            for (heap, stream) in [one, other].map(|heap| (heap, rig.stream())) {
                scope.spawn(move || rig.cuda.use_device(0).map(|_| work(heap, stream)).unwrap());
            }
        });
        sleeper.join().unwrap();
        audit(rig);
        finish(rig, blocks);
    });
}
