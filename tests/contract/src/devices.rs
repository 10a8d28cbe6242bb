//! Several devices, contexts, and a device that is reset or has failed.

use cudasim_api::Context;

use crate::support::api::refused;
use crate::support::*;

fn device_of(rig: &Rig, block: Block) -> i32 {
    rig.pool.query(block.address).unwrap().device
}

#[test]
fn a_block_is_on_its_streams_device_whatever_is_current() {
    Setup::all().devices(3).run(|rig| {
        let stream = rig.with_device(2, || rig.stream());
        for context in [0, 1, 2]
            .map(|device| rig.cuda.primary_retain(device).unwrap())
            .into_iter()
            .chain([Context::NULL])
        {
            let block = rig.with_context(context, || rig.try_malloc(PAGE, stream).unwrap());
            rig.write(block, stream);
            assert_eq!(device_of(rig, block), 2);
            rig.with_context(context, || rig.free(block, stream));
        }
        let held = [0, 1, 2].map(|device| rig.sim.device_counts(device).held_bytes > 0);
        assert_eq!(held, [false, false, true]);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_default_stream_is_the_current_devices_or_device_zeros() {
    Setup::all().devices(2).run(|rig| {
        for device in [0, 1] {
            rig.with_device(device, || rig.adopt(Stream::NULL));
        }
        let devices = || {
            let defaults = [Stream::NULL, Stream::LEGACY, Stream::PER_THREAD];
            let blocks = defaults.map(|stream| rig.try_malloc(KIB, stream).unwrap());
            let blocks = blocks.into_iter().chain([rig.malloc_sync(KIB)]);
            blocks.map(|block| device_of(rig, block)).collect::<Vec<_>>()
        };
        for device in [1, 0, 1] {
            assert_eq!(rig.with_device(device, devices), [device; 4]);
        }
        assert_eq!(rig.with_context(Context::NULL, devices), [0; 4]);
    });
}

#[test]
fn the_first_use_may_come_from_many_threads_with_no_context() {
    Setup::all().cold().run(|rig| {
        let start = std::sync::Barrier::new(8);
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    start.wait();
                    rig.free(rig.try_malloc(3 * MIB, Stream::NULL).unwrap(), Stream::NULL);
                    assert_eq!(rig.cuda.current().unwrap(), Context::NULL);
                });
            }
        });
        assert_eq!(rig.stats().total_frees, 8);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn the_device_option_chooses_a_default_stream_and_checks_any_other() {
    Setup::all().devices(2).run(|rig| {
        let [zero, one] = [0, 1].map(|device| rig.with_device(device, || rig.stream()));
        let (plain, implied) = (rig.options(), Options { device: 1, ..rig.options() });
        let device = |stream, options| {
            rig.try_malloc_ex(PAGE, stream, options).map(|block| device_of(rig, block))
        };
        assert_eq!(device(Stream::NULL, implied), Ok(1));
        assert_eq!(device(Stream::PER_THREAD, implied.sync()), Ok(1));
        assert_eq!(device(one, implied), Ok(1));
        assert_eq!(device(one, plain.sync()), Ok(1));
        refused(device(zero, implied), Status::INVALID_ARGUMENT);
        refused(device(one, plain.on_device(0)), Status::INVALID_ARGUMENT);
        rig.with_device(1, || {
            assert_eq!(device(Stream::NULL, plain.on_device(0)), Ok(0));
            assert_eq!(device(Stream::NULL, plain), Ok(1));
        });
    });
}

#[test]
fn limits_trims_and_statistics_are_each_devices_own() {
    Setup::caching().devices(2).run(|rig| {
        let streams = [0, 1].map(|device| rig.with_device(device, || rig.stream()));
        let held = || [0, 1].map(|device| rig.pool.stats(device).unwrap().held_bytes / PAGE);
        rig.pool.set_limit(1, PAGE).unwrap();
        refused(rig.try_malloc(2 * PAGE, streams[1]), Status::OUT_OF_MEMORY);
        rig.churn(2 * PAGE, streams[0]);
        rig.churn(PAGE, streams[1]);
        assert_eq!(held(), [2, 1]);
        rig.pool.trim(1, 0).unwrap();
        assert_eq!(held(), [2, 0]);
        rig.churn(PAGE, streams[1]);
        rig.pool.trim(-1, 0).unwrap();
        assert_eq!(held(), [0, 0]);
    });
}

#[test]
fn a_block_may_be_freed_or_recorded_on_another_devices_stream() {
    for limit in [2 * PAGE, GIB] {
        Setup::all().devices(2).limit(limit).run(|rig| {
            let (home, peer) = (rig.stream(), rig.with_device(1, || rig.stream()));
            rig.pool.enable_peer(0, 1).unwrap();
            let block = rig.malloc(2 * PAGE, home);
            rig.order(peer, home);
            rig.write(block, peer);
            rig.free(block, peer);
            assert_eq!(device_of(rig, rig.malloc(2 * PAGE, peer)), 1);

            let block = rig.malloc(2 * PAGE, home);
            rig.share(block, home, peer);
            rig.free(block, home);
            rig.malloc(2 * PAGE, home);
        });
    }
}

#[test]
fn a_default_stream_in_a_free_covers_an_enabled_peers_too() {
    for (stream, pending) in
        [(Stream::NULL, 0), (Stream::NULL, 1), (Stream::PER_THREAD, 0), (Stream::PER_THREAD, 1)]
    {
        Setup::all().devices(2).label((stream, pending)).run(|rig| {
            rig.pool.enable_peer(0, 1).unwrap();
            for device in [0, 1] {
                rig.with_device(device, || rig.adopt(Stream::NULL));
            }
            let other = rig.stream();
            let [freed, recorded] = [(); 2].map(|()| rig.malloc_sync(2 * PAGE));
            rig.with_device(pending, || [freed, recorded].map(|block| rig.write(block, stream)));
            rig.with_device(1, || {
                rig.free(freed, stream);
                rig.pool.record_stream(recorded.address, stream).unwrap();
                rig.free(recorded, other);
            });
            for stream in [stream, other] {
                rig.free_all(rig.malloc_many(2, 2 * PAGE, stream), stream);
            }
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_sync_free_waits_for_enabled_peers() {
    Setup::all().devices(3).run(|rig| {
        let [peer, stranger] = [1, 2].map(|device| rig.with_device(device, || rig.plain_stream()));
        rig.pool.enable_peer(0, 1).unwrap();
        rig.pool.enable_peer(0, 1).unwrap();
        let block = rig.malloc_sync(PAGE);
        rig.write(block, peer);
        rig.sim.write(stranger, 0, 0).unwrap();
        rig.with_device(2, || rig.pool.free_sync(block.address).unwrap());
        assert!(!rig.is_busy(peer) && rig.is_busy(stranger));
        rig.assert_nothing_leaks();
    });
}

#[test]
fn enabling_one_peer_grants_no_other() {
    Setup::pages().devices(3).is_stopped(|rig| {
        rig.pool.enable_peer(0, 1).unwrap();
        rig.pool.enable_peer(2, 0).unwrap();
        let (block, stranger) = (rig.malloc_sync(PAGE), rig.with_device(2, || rig.stream()));
        eprintln!("armed");
        rig.write(block, stranger);
    });
}

#[test]
fn a_peer_that_cannot_reach_the_device_is_refused() {
    Setup::all().devices(2).env("CUDASIM_PEER", 0).run(|rig| {
        refused(rig.pool.enable_peer(0, 1), Status::NOT_SUPPORTED);
        rig.churn(PAGE, rig.stream());
    });
}

#[test]
fn a_peer_that_the_host_enabled_first_is_no_error() {
    Setup::all().devices(2).run(|rig| {
        let home = rig.cuda.current().unwrap();
        rig.with_device(1, || rig.cuda.enable_peer_access(home).unwrap());
        rig.pool.enable_peer(0, 1).unwrap();
        rig.write(rig.malloc_sync(PAGE), rig.with_device(1, || rig.stream()));
    });
}

#[test]
fn a_context_that_is_not_primary_is_never_taken_for_it() {
    Setup::all().run(|rig| {
        rig.adopt(Stream::NULL);
        rig.churn(PAGE, Stream::NULL);
        let block = rig.malloc(KIB, Stream::NULL);
        let foreign = rig.cuda.context_create(0).unwrap();
        let stream = rig.plain_stream();
        for stream in [stream, Stream::NULL, Stream::PER_THREAD] {
            refused(rig.try_malloc(PAGE, stream), Status::INVALID_CONTEXT).says(&["primary"]);
            refused(rig.pool.free(block.address, stream), Status::INVALID_CONTEXT);
            refused(rig.pool.record_stream(block.address, stream), Status::INVALID_CONTEXT);
        }
        refused(rig.pool.malloc_sync(PAGE), Status::INVALID_CONTEXT);
        refused(rig.pool.register(stream), Status::INVALID_CONTEXT);
        assert_eq!(rig.cuda.pop_current().unwrap(), foreign);

        refused(rig.try_malloc(PAGE, stream), Status::INVALID_CONTEXT);
        rig.free(block, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn calls_under_another_context_do_not_start_and_end_the_primary_one() {
    for primary_is_active in [false, true] {
        Setup::pages().cold().label(primary_is_active).run(|rig| {
            rig.cuda.init().unwrap();
            if primary_is_active {
                rig.cuda.use_device(0).unwrap();
            }
            rig.cuda.context_create(0).unwrap();
            let stream = rig.plain_stream();
            rig.sim.reset_counts();
            for stream in [stream, Stream::NULL].repeat(50) {
                refused(rig.try_malloc(KIB, stream), Status::INVALID_CONTEXT);
            }
            let calls =
                ["Retain", "Release"].map(|end| rig.sim.calls(&format!("cuDevicePrimaryCtx{end}")));
            assert_eq!(calls, [u64::from(primary_is_active), 0]);
        });
    }
}

#[test]
fn after_a_reset_the_pool_forgets_that_device_and_serves_again() {
    for first_call in ["malloc", "default", "sync", "free", "trim"] {
        Setup::all().ordinary().devices(2).capacity(12 * PAGE).label(first_call).run(|rig| {
            let [stream, user] = rig.streams();
            let elsewhere = rig.with_device(1, || rig.stream());
            let survivor = rig.malloc(PAGE, elsewhere);
            let gone = rig.fragment(4, 2 * PAGE, stream);
            rig.churn(6 * PAGE, user);
            rig.churn(KIB, Stream::NULL);
            rig.share(gone[0], stream, user);
            rig.free(gone[0], stream);
            rig.cuda.primary_reset(0).unwrap();
            rig.cuda.use_device(0).unwrap();

            let stream = rig.stream();
            match first_call {
                "malloc" => drop(rig.churn(KIB, stream)),
                "default" => drop(rig.churn(KIB, Stream::NULL)),
                "sync" => rig.free(rig.malloc_sync(KIB), stream),
                "trim" => rig.trim(),
                _ => {}
            }
            refused(rig.pool.free(gone[1].address, stream), Status::INVALID_POINTER);
            assert_eq!(rig.stats().live_allocations, 0);
            rig.churn(12 * PAGE, stream);
            rig.write(survivor, elsewhere);
            rig.free(survivor, elsewhere);
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_limit_outlives_resets_and_addresses_do_not_pile_up() {
    Setup::all().ordinary().run(|rig| {
        rig.pool.set_limit(0, GIB).unwrap();
        let reserved: Vec<_> = (0..20)
            .map(|_| {
                rig.malloc(GIB, rig.stream());
                refused(rig.try_malloc(1, rig.stream()), Status::OUT_OF_MEMORY);
                let reserved = rig.sim.counts().reserved_bytes;
                rig.cuda.primary_reset(0).unwrap();
                rig.cuda.use_device(0).unwrap();
                reserved
            })
            .collect();
        assert_eq!(reserved[19], reserved[1]);
    });
}

#[test]
fn a_peers_reset_does_not_strand_blocks_freed_on_its_streams() {
    Setup::all().ordinary().devices(2).limit(4 * PAGE).run(|rig| {
        let (home, peer) = (rig.stream(), rig.with_device(1, || rig.stream()));
        rig.pool.enable_peer(0, 1).unwrap();
        let blocks = [(); 2].map(|()| rig.malloc_sync(2 * PAGE));
        rig.write(blocks[0], peer);
        rig.free(blocks[0], peer);
        rig.share(blocks[1], home, peer);
        rig.free(blocks[1], home);
        rig.cuda.primary_reset(1).unwrap();

        rig.pool.free_sync(rig.malloc(4 * PAGE, home).address).unwrap();
        rig.pool.enable_peer(0, 1).unwrap();
        let (block, peer) = (rig.malloc_sync(4 * PAGE), rig.with_device(1, || rig.stream()));
        rig.write(block, peer);
        rig.free(block, peer);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_sticky_error_is_neither_out_of_memory_nor_completion() {
    Setup::all().limit(4 * PAGE).run(|rig| {
        let [one, other] = rig.streams();
        let live = rig.malloc(PAGE, one);
        rig.churn(3 * PAGE, one);
        rig.pool.on_out_of_memory(|_, _| panic!("this is not a lack of memory"));
        rig.sim.sticky_error(Some(Error::ILLEGAL_ADDRESS));
        refused(rig.try_malloc(3 * PAGE, other), Status::DRIVER).says(&["ILLEGAL_ADDRESS"]);
        refused(rig.pool.trim(0, 0), Status::DRIVER);
        refused(rig.pool.free_sync(live.address), Status::DRIVER);
        assert_eq!(rig.stats().live_allocations, 1);

        rig.sim.sticky_error(None);
        rig.churn(3 * PAGE, other);
        rig.free(live, one);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn frees_succeed_and_mallocs_fail_once_the_driver_has_shut_down() {
    Setup::all().run(|rig| {
        let [one, other] = rig.streams();
        let blocks = rig.malloc_many(4, PAGE, one);
        rig.share(blocks[3], one, other);
        rig.sim.deinitialize();
        rig.free(blocks[0], one);
        rig.free(blocks[1], Stream::NULL);
        rig.pool.free_sync(blocks[2].address).unwrap();
        rig.free(blocks[3], one);
        refused(rig.try_malloc(GIB, other), Status::DRIVER);
    });
}
