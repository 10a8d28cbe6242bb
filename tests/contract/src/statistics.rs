//! `pool_stats`, `pool_reset_peaks` and `pool_query`. The random tests check the running totals.

use std::time::{Duration, Instant};

use crate::support::api::{BlockInfo, Stats, refused};
use crate::support::*;

#[test]
fn a_caller_gets_as_many_fields_as_it_knows() {
    Setup::pages().run(|rig| {
        let block = rig.malloc(1000, rig.stream());
        let mut words = [u64::MAX; 100];
        rig.pool.stats_into(0, Some(&mut words[..6])).unwrap();
        assert_eq!(words[..7], [1000, 1024, SMALL_PAGE, 1000, 1024, SMALL_PAGE, u64::MAX]);
        rig.pool.stats_into(0, Some(&mut words)).unwrap();
        assert!(words[size_of::<Stats>() / 8..].iter().all(|&word| word == 0));
        refused(rig.pool.stats_into::<Stats>(0, None), Status::INVALID_ARGUMENT);

        let mut words = [u64::MAX; 100];
        rig.pool.query_into(block.address, Some(&mut words[..3])).unwrap();
        assert_eq!(words[1..4], [block.address, 1000, u64::MAX]);
        rig.pool.query_into(block.address, Some(&mut words)).unwrap();
        assert!(words[size_of::<BlockInfo>() / 8..].iter().all(|&word| word == 0));
    });
}

#[test]
fn hits_misses_and_failures_are_told_apart() {
    Setup::caching().capacity(GIB).run(|rig| {
        let stream = rig.stream();
        for _ in 0..3 {
            rig.churn(10 * MIB, stream);
        }
        refused(rig.try_malloc(2 * GIB, stream), Status::OUT_OF_MEMORY);
        let stats = rig.stats();
        assert_eq!((stats.hits, stats.misses, stats.failures), (2, 1, 1));
        assert_eq!((stats.total_allocations, stats.largest_request_bytes), (3, 2 * GIB));
    });
}

#[test]
fn free_blocks_show_fragmentation() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        let blocks = rig.malloc_many(6, PAGE, stream);
        let shape = || {
            let stats = rig.stats();
            (stats.free_blocks, stats.free_bytes / PAGE, stats.largest_free_bytes / PAGE)
        };
        assert_eq!(shape(), (0, 0, 0));
        rig.free_all([blocks[0], blocks[2], blocks[4]], stream);
        assert_eq!(shape(), (3, 3, 1));
        rig.free(blocks[1], stream);
        assert_eq!(shape(), (2, 4, 3));
    });
}

#[test]
fn pages_addresses_and_calls_agree_with_the_driver() {
    Setup::pages().capacity(20 * PAGE).run(|rig| {
        let [one, other] = rig.streams();
        rig.fragment(8, 2 * PAGE, one);
        rig.malloc(10 * PAGE, other);
        let (stats, counts) = (rig.stats(), rig.sim.counts());
        assert!(stats.moves > 0 && stats.stream_waits > 0, "{stats:?}");
        assert_eq!((stats.pages, stats.held_bytes), (counts.handles, counts.held_bytes));
        assert_eq!(stats.reserved_bytes, counts.reserved_bytes);
        assert_eq!(stats.stream_waits, rig.sim.calls("cuStreamWaitEvent"));
        assert_eq!(stats.moves, counts.mappings - counts.handles);

        let stalls = stats.host_stalls;
        rig.pool.free_sync(rig.malloc(2 * MIB, one).address).unwrap();
        assert!(rig.stats().host_stalls > stalls);
        assert!(rig.stats().mapping_calls >= stats.mapping_calls && stats.mapping_calls > 0);
    });
}

#[test]
fn resetting_peaks_lowers_them_to_the_present() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        rig.malloc(1000, stream);
        rig.churn(GIB, stream);
        rig.trim();
        let before = rig.stats();
        assert_eq!(before.peak_requested_bytes, GIB + 1000);
        assert!(before.peak_held_bytes > GIB && before.peak_pages > before.pages);

        rig.pool.reset_peaks(0).unwrap();
        let expected = Stats {
            peak_requested_bytes: 1000,
            peak_used_bytes: before.used_bytes,
            peak_held_bytes: before.held_bytes,
            peak_pages: before.pages,
            ..before
        };
        assert_eq!(rig.stats(), expected);
    });
}

#[test]
fn a_query_describes_the_block_around_any_address() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        let mut ids = std::collections::HashSet::new();
        for size in [1, 1000, 1000, 3 * PAGE + 1, 3 * PAGE + 1] {
            let options = Options { tag: !size, ..rig.options() };
            let block = rig.try_malloc_ex(size, stream, options).unwrap();
            let info = rig.pool.query(block.address).unwrap();
            assert!(info.id != 0 && ids.insert(info.id));
            assert_eq!((info.address, info.requested_bytes), (block.address, size));
            assert_eq!((info.stream, info.tag, info.device), (stream.0 as u64, !size, 0));
            assert_eq!(info.used_bytes, rig.stats().used_bytes);
            assert_eq!(rig.pool.query(block.end() - 1).unwrap().id, info.id);
            rig.pool.query_into::<BlockInfo>(block.address + size / 2, None).unwrap();
            refused(rig.pool.query(block.address - 1), Status::INVALID_POINTER);
            refused(rig.pool.query(block.address + info.used_bytes), Status::INVALID_POINTER);

            rig.free(block, stream);
            refused(rig.pool.query(block.address), Status::INVALID_POINTER);
            refused(rig.pool.query(block.end() - 1), Status::INVALID_POINTER);
        }
    });
}

#[test]
fn a_blocks_age_runs_from_its_own_allocation() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        let (pause, error) = (Duration::from_millis(60), Duration::from_millis(20));
        rig.churn(MIB, stream);
        std::thread::sleep(pause);
        let start = Instant::now();
        let block = rig.malloc(MIB, stream);
        std::thread::sleep(pause);
        let age = Duration::from_nanos(rig.pool.query(block.address).unwrap().age_ns);
        assert!(age > pause - error && age < start.elapsed() + error, "{age:?}");
    });
}
