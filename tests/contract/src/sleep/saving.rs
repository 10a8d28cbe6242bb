//! What a sleep saves and gives back, and what a wake restores.

use super::*;
use crate::support::api::refused;

#[test]
fn contents_and_addresses_are_kept_and_the_driver_holds_nothing_meanwhile() {
    Setup::pages().bytes().run(|rig| {
        let ([heap], [stream, fresh]) = (rig.heaps(["weights"]), rig.streams());
        let sizes = [1, 513, MIB, MIB + 1, 7 * MIB + 5, 25 * MIB];
        let blocks = sizes.map(|size| Filled::new(rig, heap, size, stream));
        let before = rig.heap_stats(heap);
        assert!(rig.is_busy(stream));
        sleep(rig, heap, KEEP);
        let (counts, asleep) = (rig.sim.counts(), rig.heap_stats(heap));
        assert_eq!([counts.held_bytes, counts.handles, counts.mappings], [0; 3]);
        assert_eq!([asleep.held_bytes, asleep.pages, asleep.free_bytes], [0; 3]);
        assert_eq!(asleep.requested_bytes, before.requested_bytes);
        assert_eq!([asleep.used_bytes, asleep.sleeping_bytes], [before.used_bytes; 2]);
        assert_eq!(rig.pool.query(blocks[4].block.address).unwrap().requested_bytes, sizes[4]);
        wake(rig, heap);
        assert_eq!(pinned(rig), 0);
        blocks.iter().for_each(|filled| filled.is_kept(rig, fresh));
        finish(rig, blocks);
    });
}

#[test]
fn touching_a_sleeping_block_faults() {
    setup().ordinary().is_stopped(|rig| {
        let stream = rig.stream();
        let block = rig.malloc(MIB, stream);
        rig.pool.sleep(0, KEEP).unwrap();
        println!("armed");
        rig.read(block, stream);
    });
}

#[test]
fn a_discard_copies_and_pins_nothing() {
    setup().env("CUDASIM_PINNED_CAPACITY", 0).run(|rig| {
        let ([heap], [stream, fresh]) = (rig.heaps(["cache"]), rig.streams());
        let cache = Filled::new(rig, heap, 5 * MIB, stream);
        sleep(rig, heap, DISCARD);
        assert_eq!(rig.held(), 0);
        wake(rig, heap);
        cache.is_discarded(rig, fresh);
        assert_eq!(rig.sim.transfers(), Default::default());
        finish(rig, [Filled::of(rig, cache.block, fresh)]);
    });
}

#[test]
fn only_live_bytes_are_copied_and_only_their_pages_come_back() {
    setup().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let [first, gap, last] = [3, 9, 3].map(|size| Filled::new(rig, heap, size * MIB, stream));
        let small = Filled::new(rig, heap, 1024, stream);
        rig.free(gap.block, stream);
        assert_eq!(rig.held(), 18 * MIB);
        sleep(rig, heap, KEEP);
        assert_eq!(pinned(rig), 6 * MIB + 1024);
        wake(rig, heap);
        let copied = rig.sim.transfers();
        assert_eq!([copied.bytes_to_host, copied.bytes_to_device], [6 * MIB + 1024; 2]);
        assert_eq!(rig.held(), 10 * MIB);
        finish(rig, [first, last, small]);
    });
}

#[test]
fn a_block_in_a_view_comes_back_there_and_its_pages_at_home() {
    setup().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let [in_view, second, fourth] = with_a_view(rig, heap, stream);
        sleep(rig, heap, KEEP);
        assert_eq!((rig.sim.counts().mappings, pinned(rig)), (0, 8 * MIB));
        wake(rig, heap);
        assert_eq!((rig.sim.counts().mappings, rig.held()), (6, 8 * MIB));
        in_view.is_kept(rig, stream);
        rig.free(in_view.block, stream);
        let at_home = [(); 2].map(|()| Filled::new(rig, heap, 2 * MIB, stream));
        // The view has no block now, so it is not mapped again.
        sleep(rig, heap, KEEP);
        wake(rig, heap);
        assert_eq!((rig.sim.counts().mappings, rig.held()), (4, 8 * MIB));
        finish(rig, [second, fourth].into_iter().chain(at_home));
    });
}

#[test]
fn pages_inside_a_block_come_back_larger_and_serve_others_after_its_free() {
    Setup::pages().bytes().ordinary().capacity(4 * GIB).run(|rig| {
        let ([heap], stream) = (rig.heaps(["cache"]), rig.stream());
        rig.pool.set_limit(0, 64 * MIB).unwrap();
        let [low, large, high] = [17, 26, 17].map(|mib| Filled::new(rig, heap, mib * MIB, stream));
        rig.pool.set_limit(0, u64::MAX).unwrap();
        let before = rig.stats();
        sleep(rig, heap, KEEP);
        wake(rig, heap);
        assert!(rig.stats().pages <= before.pages / 3, "{before:?}");
        assert_eq!(rig.held(), before.held_bytes);
        large.is_kept(rig, stream);
        rig.free(large.block, stream);
        rig.trim();
        assert_eq!(rig.held(), before.held_bytes - 24 * MIB);
        finish(rig, [low, high]);
    });
}

#[test]
fn contents_that_span_two_buffers_are_copied_while_pages_are_mapped_and_unmapped() {
    Setup::pages().bytes().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let blocks = [MIB + 512, 530 * MIB].map(|size| Filled::new(rig, heap, size, stream));
        // Gives how often `counted` was called before the first call of `held`, and in all.
        let calls = |counted, held, call: &(dyn Fn() + Sync)| {
            rig.sim.reset_counts();
            rig.sim.hold(held, 1);
            let before = std::thread::scope(|scope| {
                scope.spawn(call);
                assert!(rig.sim.wait_held(held, PATIENCE));
                let before = rig.sim.calls(counted);
                rig.sim.release(held);
                before
            });
            (before, rig.sim.calls(counted))
        };
        let (before, all) = calls("cuStreamSynchronize", "cuMemUnmap", &|| sleep(rig, heap, KEEP));
        assert!(0 < before && before < all, "{before} of {all}");
        let (before, all) = calls("cuMemCreate", "cuMemcpyHtoDAsync", &|| wake(rig, heap));
        assert!(before < all && rig.sim.counts().stalls == 1, "{before} of {all}");
        assert_eq!(rig.sim.calls("cuMemFreeHost"), 2);
        finish(rig, blocks);
    });
}

#[test]
fn waking_what_is_awake_does_nothing() {
    setup().run(|rig| {
        let ([heap, unused], stream) = (rig.heaps(["weights", "unused"]), rig.stream());
        let kept = Filled::new(rig, heap, MIB, stream);
        rig.churn_in(heap, 4 * MIB, stream);
        let before = rig.stats();
        rig.sim.reset_counts();
        [heap, unused].into_iter().for_each(|heap| wake(rig, heap));
        rig.pool.wake(-1).unwrap();
        let counts = rig.sim.counts();
        assert_eq!((rig.stats(), counts.memory_calls, counts.synchronizations), (before, 0, 0));
        sleep(rig, unused, KEEP);
        assert_eq!(rig.held(), before.held_bytes);
        finish(rig, [kept]);
    });
}

#[test]
fn bad_arguments_are_refused_and_an_unused_device_gets_no_context() {
    setup().devices(2).cold().run(|rig| {
        let [heap, stale] = rig.heaps(["weights", "stale"]);
        rig.pool.heap_release(stale).unwrap();
        refused(rig.pool.heap_sleep(heap, 4), Status::INVALID_ARGUMENT).says(&["flags"]);
        refused(rig.pool.sleep(0, 1 << 31), Status::INVALID_ARGUMENT);
        for bad in [0, stale, u64::MAX] {
            refused(rig.pool.heap_sleep(bad, KEEP), Status::INVALID_ARGUMENT);
            refused(rig.pool.heap_wake(bad), Status::INVALID_ARGUMENT);
        }
        for bad in [2, -2] {
            refused(rig.pool.sleep(bad, KEEP), Status::NO_DEVICE);
            refused(rig.pool.wake(bad), Status::NO_DEVICE);
        }
        rig.pool.sleep(-1, KEEP).unwrap();
        rig.pool.wake(-1).unwrap();
        assert_eq!(rig.sim.calls("cuDevicePrimaryCtxRetain"), 0);
    });
}

#[test]
fn a_device_sleeps_whole_and_its_heaps_may_wake_one_by_one() {
    setup().devices(2).run(|rig| {
        let ([default, named], stream) = (rig.heaps(["default", "named"]), rig.stream());
        let blocks = [default, named].map(|heap| Filled::new(rig, heap, 2 * MIB, stream));
        let far = rig.with_device(1, || rig.malloc_sync(MIB));
        on_new_thread(|| rig.pool.sleep(0, KEEP)).unwrap();
        assert_eq!((rig.held(), rig.pool.stats(1).unwrap().sleeping_bytes), (0, 0));
        wake(rig, named);
        assert_eq!(rig.heap_stats(default).sleeping_bytes, 2 * MIB);
        blocks[1].is_kept(rig, stream);
        on_new_thread(|| rig.pool.wake(0)).unwrap();
        rig.pool.free_sync(far.address).unwrap();
        finish(rig, blocks);
    });
}

#[test]
fn a_kept_buffer_serves_the_next_sleep_and_goes_after_one_without_the_flag() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let weights = Filled::new(rig, heap, 3 * MIB, stream);
        for flags in [KEEP_BUFFER, KEEP_BUFFER, KEEP] {
            sleep(rig, heap, flags);
            wake(rig, heap);
            assert_eq!(pinned(rig), if flags == KEEP { 0 } else { 3 * MIB });
        }
        assert_eq!(rig.sim.calls("cuMemHostAlloc"), 1);
        finish(rig, [weights]);
    });
}

#[test]
fn a_growing_heap_does_not_pile_up_kept_buffers() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let grow = |count| {
            let filled = Filled::new(rig, heap, MIB, stream);
            sleep(rig, heap, KEEP_BUFFER);
            wake(rig, heap);
            assert_eq!(rig.sim.transfers().peak_pinned_bytes, count * MIB);
            filled
        };
        let blocks = [1, 2, 3].map(grow);
        rig.pool.heap_release(heap).unwrap();
        assert_eq!(pinned(rig), 0);
        finish(rig, blocks);
    });
}

#[test]
fn an_empty_heap_gives_up_its_kept_buffer_too() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let block = rig.malloc_in(heap, MIB, stream);
        sleep(rig, heap, KEEP_BUFFER);
        wake(rig, heap);
        rig.free(block, stream);
        sleep(rig, heap, KEEP);
        finish(rig, []);
    });
}

#[test]
fn a_sleep_waits_for_a_peer_and_every_peer_has_access_after_the_wake() {
    setup().devices(3).run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let [early, late] = [1, 2].map(|peer| rig.with_device(peer, || rig.plain_stream()));
        rig.pool.enable_peer(0, 1).unwrap();
        let blocks = with_a_view(rig, heap, stream);
        rig.order(early, stream);
        rig.write(blocks[0].block, early);
        sleep(rig, heap, KEEP);
        rig.pool.enable_peer(0, 2).unwrap();
        wake(rig, heap);
        for peer in [early, late] {
            blocks.iter().for_each(|filled| filled.is_kept(rig, peer));
            rig.cuda.stream_synchronize(peer).unwrap();
        }
        finish(rig, blocks);
    });
}
