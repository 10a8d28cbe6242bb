//! A heap's own limit, beside the device's.

use crate::support::api::refused;
use crate::support::*;

#[test]
fn a_heap_can_use_all_of_its_limit_and_no_more() {
    Setup::all().run(|rig| {
        let (stream, [heap]) = (rig.stream(), rig.heaps(["kv cache"]));
        rig.pool.heap_set_limit(heap, 100 * MIB).unwrap();
        let block = rig.malloc_in(heap, 100 * MIB, stream);
        let failure = refused(rig.try_malloc_in(heap, 4 * MIB, stream), Status::OUT_OF_MEMORY);
        failure.says(&["heap \"kv cache\"", "100.00 MiB", "raise the heap's limit by 4.00 MiB"]);
        rig.churn(GIB, stream);
        rig.free(block, stream);
        rig.churn_in(heap, KIB, stream);
        rig.churn_in(heap, 100 * MIB, stream);

        let stats = rig.heap_stats(heap);
        assert_eq!((stats.peak_held_bytes, stats.limit_bytes), (100 * MIB, 100 * MIB));
        assert_eq!(
            (stats.failures, rig.stats().failures, rig.stats().limit_bytes),
            (1, 1, u64::MAX)
        );
        rig.pool.heap_set_limit(heap, u64::MAX).unwrap();
        rig.churn_in(heap, GIB, stream);
    });
}

#[test]
fn a_refusal_by_a_heaps_limit_leaves_other_heaps_alone() {
    Setup::caching().run(|rig| {
        let ([busy, stream], [heap]) = (rig.streams(), rig.heaps(["small"]));
        rig.pool.heap_set_limit(heap, 3 * MIB).unwrap();
        rig.churn(GIB, busy);
        let (held, fences) = (rig.held(), rig.device_fences());
        // The second is under the limit, but its two pages are not.
        for size in [4 * MIB, 3 * MIB] {
            let refusal = rig.without_stall(|| rig.try_malloc_in(heap, size, stream));
            refused(refusal, Status::OUT_OF_MEMORY).says(&["heap \"small\"", "limit by 1.00 MiB"]);
        }
        assert_eq!((rig.held(), rig.device_fences()), (held, fences));
        assert_eq!((rig.heap_stats(heap).reserved_bytes, rig.heap_stats(heap).failures), (0, 2));
    });
}

#[test]
fn pages_from_other_heaps_count_against_the_limit() {
    Setup::pages().run(|rig| {
        let (stream, [heap]) = (rig.stream(), rig.heaps(["limited"]));
        rig.churn(10 * PAGE, stream);
        rig.pool.heap_set_limit(heap, 2 * PAGE + 4 * MIB).unwrap();
        rig.malloc_in(heap, 2 * PAGE + 4 * MIB, stream);
        assert_eq!(rig.heap_stats(heap).peak_held_bytes, 2 * PAGE + 4 * MIB);
    });
}

#[test]
fn a_heap_at_its_limit_reuses_its_other_streams_memory() {
    Setup::caching().run(|rig| {
        let (streams, [heap]) = (rig.streams::<3>(), rig.heaps(["scratch"]));
        rig.pool.heap_set_limit(heap, 4 * PAGE).unwrap();
        for options in [rig.options(), rig.options().bound()] {
            for stream in streams {
                let block = rig.try_malloc_ex(4 * PAGE, stream, options.in_heap(heap)).unwrap();
                rig.write(block, stream);
                rig.free(block, stream);
            }
        }
        assert_eq!(rig.heap_stats(heap).peak_held_bytes, 4 * PAGE);
    });
}

#[test]
fn a_limit_below_what_is_held_trims_that_heap_alone_and_then_its_frees_do() {
    Setup::pages().even_pages().run(|rig| {
        let (stream, heaps) = (rig.stream(), rig.heaps(["default", "other"]));
        let blocks = heaps.map(|heap| [(); 4].map(|()| rig.malloc_in(heap, PAGE, stream)));
        blocks.iter().for_each(|blocks| rig.free_all(blocks[..2].to_vec(), stream));
        let held = || heaps.map(|heap| rig.heap_stats(heap).held_bytes / PAGE);
        rig.pool.heap_set_limit(heaps[0], PAGE).unwrap();
        assert_eq!(held(), [2, 4]);
        refused(rig.try_malloc(KIB, stream), Status::OUT_OF_MEMORY).says(&["heap \"default\""]);
        rig.free(blocks[0][2], stream);
        assert_eq!(held(), [1, 4]);
    });
}

#[test]
fn the_devices_limit_and_trim_cover_every_heap() {
    Setup::caching().run(|rig| {
        let (stream, [one, other]) = (rig.stream(), rig.heaps(["one", "other"]));
        rig.pool.heap_set_limit(other, GIB).unwrap();
        rig.pool.set_limit(0, 4 * PAGE).unwrap();
        let block = rig.malloc_in(one, 3 * PAGE, stream);
        refused(rig.try_malloc_in(other, 2 * PAGE, stream), Status::OUT_OF_MEMORY).says(&[
            "on device 0",
            "in heap \"other\"",
            "raise the limit by 24.00 MiB",
        ]);
        rig.free(block, stream);
        rig.churn_in(other, 4 * PAGE, stream);
        assert_eq!(rig.stats().peak_held_bytes, 4 * PAGE);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn the_out_of_memory_callback_may_make_room_in_the_heap() {
    Setup::pages().run(|rig| {
        let (stream, [heap]) = (rig.stream(), rig.heaps(["cache"]));
        rig.pool.heap_set_limit(heap, 2 * PAGE).unwrap();
        let evicted = rig.malloc_in(heap, 2 * PAGE, stream);
        rig.pool.on_out_of_memory(move |_, _| rig.pool.free(evicted.address, stream).is_ok());
        assert_eq!(rig.malloc_in(heap, 2 * PAGE, stream), evicted);
    });
}

#[test]
fn the_settings_that_give_memory_back_reach_named_heaps() {
    for (name, value) in [("VMMPOOL_MAX_IDLE", "0"), ("VMMPOOL_IDLE_TIMEOUT", "50ms")] {
        Setup::on(&[Backend::Pages, Backend::Managed]).env(name, value).run(|rig| {
            let (stream, heaps) = (rig.stream(), rig.heaps(["one", "other"]));
            rig.free_all(heaps.map(|heap| rig.malloc_in(heap, 2 * PAGE, stream)), stream);
            eventually("nothing is held", || {
                rig.settle();
                rig.held() + rig.stats().reserved_bytes == 0
            });
        });
    }
}
