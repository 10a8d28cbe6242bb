//! Sizes, options, and how a failure is reported.

use crate::support::api::refused;
use crate::support::*;

#[test]
fn blocks_of_every_size_are_aligned_and_apart() {
    Setup::all().bytes().run(|rig| {
        let stream = rig.stream();
        let edges = [512, 4 * KIB, MIB, SMALL_PAGE, PAGE, 3 * PAGE];
        let sizes = edges.into_iter().flat_map(|edge| [edge - 1, edge, edge + 1]).chain([1]);
        let blocks: Vec<_> = sizes.map(|size| rig.malloc(size, stream)).collect();
        for (index, &block) in blocks.iter().enumerate() {
            assert!(!blocks[..index].iter().any(|other| other.overlaps(block)));
            rig.mark(block, index as u8 + 1, stream);
        }
        for (index, &block) in blocks.iter().enumerate() {
            rig.expect(block, index as u8 + 1, stream);
            rig.free(block, stream);
        }
        rig.assert_nothing_leaks();
    });
}

#[test]
fn any_power_of_two_alignment_is_honoured() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        let mut blocks = vec![rig.malloc(512, stream), rig.malloc(MIB + 512, stream)];
        for size in [1, 700 * KIB, 5 * MIB] {
            for shift in 0..=28 {
                let options = rig.options().aligned(1 << shift);
                let block = rig.try_malloc_ex(size, stream, options).unwrap();
                rig.write(block, stream);
                assert!(!blocks.iter().any(|other| other.overlaps(block)));
                blocks.push(block);
            }
            rig.free_all(blocks.split_off(2), stream);
        }
        rig.free_all(blocks, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn an_alignment_of_many_pages_pins_no_large_page() {
    Setup::pages().run(|rig| {
        let (stream, options) = (rig.stream(), rig.options().aligned(32 * MIB));
        for _ in 0..20 {
            rig.try_malloc_ex(MIB, stream, options).unwrap();
        }
        assert_eq!(rig.held(), 20 * SMALL_PAGE);
    });
}

#[test]
fn an_alignment_beyond_any_address_is_an_error() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        for size in [1, GIB, 1 << 63] {
            let failure =
                rig.try_malloc_ex(size, stream, rig.options().aligned(1 << 63)).unwrap_err();
            assert!(
                [Status::OUT_OF_MEMORY, Status::INVALID_ARGUMENT].contains(&failure.status),
                "{failure:?}"
            );
        }
        rig.churn(MIB, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn size_zero_and_null_are_no_failures() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        rig.sim.write(stream, 0, 0).unwrap();
        assert_eq!(rig.try_malloc(0, stream).unwrap().address, 0);
        assert_eq!(rig.malloc_sync(0).address, 0);
        rig.pool.free(0, stream).unwrap();
        rig.without_stall(|| rig.pool.free_sync(0).unwrap());
        rig.pool.record_stream(0, stream).unwrap();
        let mut info = [u64::MAX; 8];
        rig.pool.query_into(0, Some(&mut info)).unwrap();
        assert_eq!(info, [0; 8]);

        assert_eq!(rig.pool.last_failure().status, Status::SUCCESS);
        assert_eq!(rig.pool.last_failure().message, "");
        let stats = rig.stats();
        assert_eq!((stats.total_allocations, stats.total_frees, stats.failures), (0, 0, 0));
    });
}

#[test]
fn a_size_beyond_the_device_is_out_of_memory() {
    Setup::all().capacity(GIB).run(|rig| {
        let stream = rig.stream();
        refused(rig.try_malloc(GIB + 1, stream), Status::OUT_OF_MEMORY);
        rig.churn(GIB, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn null_or_zero_options_mean_pool_malloc() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        let plain = rig.churn(MIB, stream);
        let zeros = [0u8; 200];
        for options in
            [None, Some(&zeros[..0]), Some(&zeros[..8]), Some(&zeros[..32]), Some(&zeros)]
        {
            assert_eq!(rig.pool.malloc_ex(MIB, stream, options).unwrap(), plain.address);
            rig.free(plain, stream);
        }
    });
}

#[test]
fn options_past_the_size_given_are_not_read() {
    Setup::pages().run(|rig| {
        let words = [4096, 77, u64::MAX, u64::MAX];
        let address = rig.pool.malloc_ex(1, rig.stream(), Some(&words[..2])).unwrap();
        let info = rig.pool.query(address).unwrap();
        assert_eq!((address % 4096, info.tag, info.kind), (0, 77, 0));
    });
}

#[test]
fn options_that_the_library_does_not_know_are_refused() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        let none = Options::default();
        for options in [
            Options { kind: 4, ..none },
            Options { kind: u32::MAX, ..none },
            Options { flags: 8, ..none },
            none.sync().bound(),
            Options { flags: 1 << 31, ..none },
            Options { reserved: 1, ..none },
            none.aligned(3),
            none.aligned(1536),
            none.aligned(u64::MAX),
        ] {
            refused(rig.try_malloc_ex(MIB, stream, options), Status::INVALID_ARGUMENT);
        }
        for offset in [32, 33, 199] {
            let mut newer = [0u8; 200];
            newer[offset] = 1;
            refused(rig.pool.malloc_ex(MIB, stream, Some(&newer)), Status::INVALID_ARGUMENT);
        }
        refused(rig.pool.malloc_ex_without_out(MIB), Status::INVALID_ARGUMENT);
        assert_eq!((rig.held(), rig.stats().failures), (0, 0));
    });
}

#[test]
fn a_device_that_does_not_exist_is_named() {
    Setup::pages().devices(2).ordinary().run(|rig| {
        let pool = &rig.pool;
        for device in [2, 1000, i32::MAX, -2, i32::MIN] {
            let options = Options::default().on_device(device);
            for outcome in [
                pool.stats(device).map(drop),
                pool.trim(device, 0),
                pool.set_limit(device, GIB),
                pool.reset_peaks(device),
                pool.enable_peer(device, 0),
                pool.enable_peer(0, device),
                rig.try_malloc_ex(1, Stream::NULL, options).map(drop),
            ] {
                refused(outcome, Status::NO_DEVICE).says(&[&device.to_string()]);
            }
        }
        refused(pool.stats(-1), Status::NO_DEVICE);
    });
}

#[test]
fn the_last_failure_stays_until_the_same_threads_next() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        let first = refused(rig.pool.free(512, stream), Status::INVALID_POINTER);
        rig.churn(MIB, stream);
        on_new_thread(|| {
            assert_eq!(rig.pool.last_failure().status, Status::SUCCESS);
            assert_eq!(rig.pool.last_failure().message, "");
            refused(rig.pool.stats(9), Status::NO_DEVICE);
        });
        assert_eq!(rig.pool.last_failure(), first);
        let second = refused(rig.try_malloc(u64::MAX, stream), Status::OUT_OF_MEMORY);
        assert_ne!(second.message, first.message);
    });
}

#[test]
fn calls_that_need_no_driver_start_none() {
    Setup::pages().cold().run(|rig| {
        assert_eq!(rig.pool.version(), env!("CARGO_PKG_VERSION"));
        rig.pool.free(0, Stream::NULL).unwrap();
        rig.pool.remove_callback();
        refused(rig.pool.query(1 << 40), Status::INVALID_POINTER);
        assert_eq!(rig.sim.calls("*"), 0);

        assert_eq!(rig.held(), 0);
        assert_eq!(rig.sim.calls("cuDevicePrimaryCtxRetain"), 0, "statistics create no context");
    });
}
