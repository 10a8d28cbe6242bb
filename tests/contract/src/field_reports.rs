//! What went wrong for users of other pools. Two more are C programs: see `programs.rs`.

use cudasim_api::Context;

use crate::support::api::refused;
use crate::support::*;

/// RMM #1957.
#[test]
fn cached_memory_does_not_block_a_request_for_the_whole_limit() {
    Setup::all().limit(256 * MIB).run(|rig| {
        let stream = rig.stream();
        rig.churn(64 * MIB, stream);
        refused(rig.try_malloc(256 * MIB + 1, stream), Status::OUT_OF_MEMORY);
        rig.malloc(256 * MIB, stream);
        refused(rig.try_malloc(1, stream), Status::OUT_OF_MEMORY);
        assert_eq!(rig.sim.counts().peak_held_bytes, 256 * MIB);
    });
}

/// CuPy #7678.
#[test]
fn cached_small_blocks_do_not_block_a_large_one() {
    Setup::all().limit(GIB).run(|rig| {
        let stream = rig.stream();
        rig.free_all(rig.malloc_many(768, MIB, stream), stream);
        rig.malloc(768 * MIB, stream);
        assert!(rig.sim.counts().peak_held_bytes <= GIB);
    });
}

/// RMM #724, CuPy #7166.
#[test]
fn a_scalar_does_not_pin_gigabytes() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        rig.churn(8 * GIB, stream);
        rig.malloc(32, stream);
        rig.trim();
        assert!(rig.sim.counts().held_bytes <= SMALL_PAGE);
        assert_eq!(rig.stats().pages, 1);
    });
}

/// PyTorch #35901.
#[test]
fn holes_between_live_blocks_serve_one_large_request() {
    Setup::pages().capacity(4 * GIB).bytes().run(|rig| {
        let stream = rig.stream();
        let live = rig.fragment(12, 321 * MIB, stream);
        rig.mark(rig.malloc(1600 * MIB, stream), 2, stream);
        for block in live {
            rig.expect(block, 1, stream);
        }
        assert!(rig.stats().moves > 0);
    });
}

/// RMM #2039.
#[test]
fn a_device_freed_on_two_busy_streams_serves_a_third_whole() {
    Setup::all().capacity(GIB).run(|rig| {
        let [one, other, third] = rig.streams();
        let blocks = [one, other, one, other].map(|stream| (rig.malloc(GIB / 4, stream), stream));
        for (block, stream) in blocks {
            rig.write(block, stream);
            rig.free(block, stream);
        }
        rig.malloc(GIB, third);
    });
}

/// RMM #2490.
#[test]
fn one_streams_wait_does_not_make_the_rest_safe_for_another() {
    Setup::all().capacity(10 * PAGE).run(|rig| {
        let [a, b, c] = rig.streams();
        rig.churn(10 * PAGE, a);
        rig.try_malloc(3 * PAGE + MIB * 2, b).unwrap();
        rig.malloc(7 * PAGE - MIB * 2, c);
    });
}

/// PyTorch #189504.
#[test]
fn a_full_device_waits_for_a_recorded_stream_before_failing() {
    Setup::all().capacity(10 * PAGE).run(|rig| {
        let [owner, user] = rig.streams();
        let [_, block] = [rig.malloc(6 * PAGE, owner), rig.malloc(4 * PAGE, owner)];
        rig.share(block, owner, user);
        rig.free(block, owner);
        rig.malloc(4 * PAGE, owner);
    });
}

/// vLLM #52951.
#[test]
fn idle_streams_do_not_each_keep_a_cache() {
    Setup::all().run(|rig| {
        for stream in rig.streams::<32>() {
            rig.churn(GIB, stream);
            rig.sim.finish(stream).unwrap();
        }
        assert!(rig.stats().peak_held_bytes <= GIB + 2 * PAGE, "{:?}", rig.stats());
    });
}

/// RMM #649, CuPy #8068.
#[test]
fn a_destroyed_streams_handle_is_a_new_stream() {
    Setup::all().run(|rig| {
        rig.sim.set("latency", 4);
        let mut handles = std::collections::HashSet::new();
        for _ in 0..1000 {
            let stream = rig.stream();
            handles.insert(stream);
            rig.churn(PAGE, stream);
            rig.destroy(stream);
            rig.sim.advance(1);
        }
        assert_eq!(handles.len(), 1);
        assert!(rig.stats().peak_held_bytes <= 8 * PAGE, "{:?}", rig.stats());
        assert!(rig.sim.counts().events < 100);
        rig.assert_nothing_leaks();
    });
}

/// RMM #1306, PyTorch #196258.
#[test]
fn free_and_trim_work_with_another_device_current_or_none() {
    Setup::all().devices(2).run(|rig| {
        let other = rig.stream();
        for stream in [rig.stream(), rig.adopt(Stream::NULL), Stream::PER_THREAD] {
            for context in [rig.cuda.primary_retain(1).unwrap(), Context::NULL] {
                let block = rig.malloc(2 * PAGE, stream);
                rig.with_context(context, || rig.free(block, stream));
                rig.churn(2 * PAGE, other);
                rig.with_context(context, || rig.assert_nothing_leaks());
            }
        }
    });
}

/// llama.cpp #24491.
#[test]
fn a_peer_reaches_old_new_and_moved_pages() {
    Setup::all().devices(2).capacity(20 * PAGE).run(|rig| {
        let (stream, peer) = (rig.stream(), rig.with_device(1, || rig.stream()));
        let mut blocks = vec![rig.malloc(KIB, stream), rig.malloc(PAGE, stream)];
        rig.pool.enable_peer(0, 1).unwrap();
        blocks.extend(rig.fragment(8, 2 * PAGE, stream));
        blocks.extend([rig.malloc(8 * PAGE, stream), rig.malloc(KIB, stream)]);
        assert_eq!(rig.stats().moves > 0, rig.backend == Backend::Pages);
        rig.order(peer, stream);
        for block in blocks {
            rig.write(block, peer);
        }
    });
}

/// cuOpt #1748, PyTorch #187795.
#[test]
fn running_out_of_memory_does_not_harm_a_capture() {
    Setup::all().capacity(20 * PAGE).run(|rig| {
        let (busy, stream) = (rig.stream(), rig.plain_stream());
        rig.churn(4 * PAGE, busy);
        let (replay, scratch) = rig.capture(stream, || {
            let scratch = rig.churn(4 * PAGE, stream);
            let live = rig.malloc(10 * PAGE, stream);
            refused(rig.try_malloc(12 * PAGE, stream), Status::OUT_OF_MEMORY);
            refused(rig.try_malloc(12 * PAGE, busy), Status::OUT_OF_MEMORY);
            rig.free(live, stream);
            scratch
        });
        rig.trim();
        let mut others = Vec::new();
        while let Ok(block) = rig.try_malloc(PAGE, busy) {
            assert!(!block.overlaps(scratch));
            rig.write(block, busy);
            others.push(block);
        }
        assert!(!others.is_empty());
        rig.launch(replay, stream);
    });
}

/// PyTorch #188008. `faults` does the same for every other driver function.
#[test]
fn a_failed_create_map_or_grant_leaks_nothing() {
    for function in ["cuMemCreate", "cuMemMap", "cuMemSetAccess"] {
        Setup::pages().label(function).run(|rig| {
            let stream = rig.stream();
            rig.churn(PAGE, stream);
            for nth in 1.. {
                rig.assert_nothing_leaks();
                rig.sim.reset_counts();
                rig.sim.fail(function, nth, FOREVER, Error::OUT_OF_MEMORY);
                let outcome = rig.try_malloc(6 * PAGE, stream);
                rig.sim.clear_failures();
                if rig.sim.counts().injected_failures == 0 {
                    assert!(nth > 1 && outcome.is_ok());
                    break;
                }
                let failure = outcome.unwrap_err();
                assert!([Status::OUT_OF_MEMORY, Status::DRIVER].contains(&failure.status));
                assert_eq!(rig.held(), rig.sim.counts().held_bytes);
                rig.churn(6 * PAGE, stream);
            }
        });
    }
}

/// llama.cpp #29142.
#[test]
fn refused_reservations_give_way_to_smaller_ones_then_slabs() {
    for largest in [8 * GIB, 0] {
        Setup::pages().env("CUDASIM_MAX_RESERVATION", largest).run(|rig| {
            let stream = rig.stream();
            let mut blocks = rig.malloc_many(20, GIB, stream);
            let counts = rig.sim.counts();
            assert_eq!((counts.handles > 0, counts.allocations > 0), (largest > 0, largest == 0));
            blocks.extend([rig.malloc(10 * GIB, stream), rig.malloc(KIB, stream)]);
            rig.free_all(blocks, stream);
            rig.assert_nothing_leaks();
        });
    }
}

/// PyTorch #71616.
#[test]
fn one_stuck_stream_does_not_hold_up_the_others_memory() {
    Setup::all().run(|rig| {
        let [stuck, owner, one, other] = rig.streams();
        let shared = rig.malloc(2 * PAGE, owner);
        rig.share(shared, owner, stuck);
        rig.free(shared, owner);
        rig.churn(2 * PAGE, stuck);
        for user in [one, other].repeat(50) {
            let block = rig.malloc(2 * PAGE, owner);
            rig.share(block, owner, user);
            rig.free(block, owner);
            rig.churn(2 * PAGE, user);
            rig.sim.finish(user).unwrap();
        }
        assert!(rig.is_busy(stuck));
        assert!(rig.stats().peak_held_bytes <= 12 * PAGE, "{:?}", rig.stats());
    });
}

/// torchtitan #660.
#[test]
fn headroom_leaves_another_library_its_memory() {
    for headroom in [0, 64 * MIB] {
        Setup::caching().capacity(GIB).env("VMMPOOL_HEADROOM", headroom).run(|rig| {
            let stream = rig.stream();
            rig.free_all(rig.malloc_many(4, GIB / 4, stream), stream);
            rig.settle();
            if headroom == 0 {
                assert_eq!(rig.cuda.mem_alloc(8 << 20), Err(Error::OUT_OF_MEMORY));
            } else {
                eventually("the other library is served", || rig.cuda.mem_alloc(8 << 20).is_ok());
            }
        });
    }
}

/// RMM #1899. The stand-in plays the sanitizer.
#[test]
fn an_overrun_shows_with_the_debug_setting() {
    let overrun = |rig: &Rig| {
        let stream = rig.stream();
        let blocks = rig.malloc_many(3, 1000, stream);
        eprintln!("armed");
        rig.write(Block { size: 1001, ..blocks[1] }, stream);
    };
    Setup::pages().run(overrun);
    Setup::on(&[Backend::Sanitize]).is_stopped(overrun);
}

/// cumo #170.
#[test]
fn sizes_near_size_max_do_not_wrap() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        rig.churn(KIB, stream);
        for below in [0, 1, 510, 511, 512, SMALL_PAGE, PAGE, 1 << 62, 1 << 63] {
            let size = u64::MAX - below;
            refused(rig.try_malloc(size, stream), Status::OUT_OF_MEMORY);
            refused(rig.pool.malloc_sync(size), Status::OUT_OF_MEMORY);
            refused(
                rig.try_malloc_ex(size, stream, rig.options().aligned(GIB)),
                Status::OUT_OF_MEMORY,
            );
        }
        rig.churn(PAGE, stream);
        rig.assert_nothing_leaks();
    });
}

/// cumo #173.
#[test]
fn foreign_interior_and_freed_pointers_are_refused() {
    Setup::all().run(|rig| {
        let [stream, user] = rig.streams();
        let [live, freed, waiting] = [(); 3].map(|()| rig.malloc(4 * KIB, stream));
        rig.share(waiting, stream, user);
        rig.free_all([freed, waiting], stream);
        let foreign = rig.cuda.mem_alloc(4096).unwrap();
        let host = std::ptr::from_ref(rig) as u64;
        let interior = [live.address + 1, live.address + 512];
        for address in
            [foreign, host, 1, u64::MAX, freed.address, waiting.address].into_iter().chain(interior)
        {
            refused(rig.pool.free(address, stream), Status::INVALID_POINTER);
            refused(rig.pool.free_sync(address), Status::INVALID_POINTER);
            refused(rig.pool.record_stream(address, user), Status::INVALID_POINTER);
        }
        rig.cuda.mem_free(foreign).unwrap();
        assert!(!rig.churn(4 * KIB, stream).overlaps(live));
        rig.free(live, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn ever_larger_requests_extend_one_run() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        rig.churn(PAGE, stream);
        let reserved = rig.stats().reserved_bytes;
        for pages in 2..=200 {
            rig.churn(pages * PAGE, stream);
        }
        assert!(rig.sim.calls("cuMemMap") <= 210);
        let stats = rig.stats();
        assert!(stats.held_bytes <= 205 * PAGE && stats.moves == 0, "{stats:?}");
        assert_eq!(stats.reserved_bytes, reserved);
    });
}

#[test]
fn two_busy_streams_taking_turns_settle_without_moves() {
    for capacity in [80 * GIB, GIB + 4 * PAGE] {
        Setup::pages().capacity(capacity).run(|rig| {
            let streams: [Stream; 2] = rig.streams();
            for turn in 0..100 {
                if turn == 4 {
                    rig.sim.reset_counts();
                }
                rig.churn(GIB, streams[turn % 2]);
            }
            let stats = rig.stats();
            assert_eq!(
                (stats.moves, stats.retiring_bytes, rig.sim.counts().memory_calls),
                (0, 0, 0)
            );
        });
    }
}
