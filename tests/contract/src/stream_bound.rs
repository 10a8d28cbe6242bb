//! `POOL_FLAG_STREAM_BOUND`: a block may be freed while a stream that the pool never met uses it.

use crate::support::api::refused;
use crate::support::*;

const ALL: u64 = 4 * PAGE;

/// A block of `home` that is freed while a new stream still reads it, and that stream.
fn freed_under_a_read(rig: &Rig, size: u64, home: Stream) -> (Block, Stream) {
    let (block, side) = (rig.malloc_bound(size, home), rig.plain_stream());
    rig.order(side, home);
    rig.read(block, side);
    rig.free(block, home);
    (block, side)
}

fn both_drivers(setup: Setup) -> [Setup; 2] {
    [setup.clone(), setup.old_driver()]
}

#[test]
fn nobody_else_gets_it_under_the_read() {
    for setup in both_drivers(Setup::all().limit(ALL)) {
        for taker in ["bound", "ordinary", "ordinary on the same stream", "sync"] {
            setup.clone().label(taker).run(|rig| {
                let [home, other] = rig.streams();
                freed_under_a_read(rig, ALL, home);
                rig.cuda.stream_synchronize(home).unwrap();
                match taker {
                    "bound" => drop(rig.malloc_bound(ALL, other)),
                    "ordinary" => drop(rig.malloc(ALL, other)),
                    "sync" => rig.write(rig.malloc_sync(ALL), other),
                    _ => drop(rig.malloc(ALL, home)),
                }
            });
        }
    }
}

#[test]
fn a_trim_waits_for_the_read_and_gives_everything_back() {
    for setup in both_drivers(Setup::all()) {
        setup.run(|rig| {
            let (_, side) = freed_under_a_read(rig, ALL, rig.stream());
            rig.cuda.stream_destroy(side).unwrap();
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_peers_read_is_covered_too() {
    for setup in both_drivers(Setup::caching().devices(2).limit(ALL)) {
        setup.run(|rig| {
            let ([home, other], peer) = (rig.streams(), rig.with_device(1, || rig.plain_stream()));
            rig.pool.enable_peer(0, 1).unwrap();
            let block = rig.malloc_bound(ALL, home);
            rig.order(peer, home);
            rig.read(block, peer);
            rig.free(block, home);
            rig.malloc_bound(ALL, other);
        });
    }
}

#[test]
fn its_own_stream_has_it_again_at_once() {
    Setup::caching().run(|rig| {
        let home = rig.stream();
        let (block, side) = freed_under_a_read(rig, ALL, home);
        rig.order(home, side);
        rig.sim.reset_counts();
        let again = rig.try_malloc_ex(ALL, home, rig.options().bound()).unwrap();
        rig.free(again, home);
        assert_eq!(again, block);
        // A stream that is not registered must be asked who it is.
        let questions = ["cuStreamIsCapturing", "cuStreamGetId"].map(|name| rig.sim.calls(name));
        assert_eq!(questions, [u64::from(!rig.registered); 2]);
        assert_eq!(rig.sim.counts().calls, questions.iter().sum());
    });
}

#[test]
fn its_own_stream_gets_a_view_of_its_pages_with_no_wait_and_no_unmap() {
    Setup::pages().limit(10 * PAGE).run(|rig| {
        let (home, side) = (rig.stream(), rig.plain_stream());
        let blocks = [3, 2, 3, 2].map(|pages| rig.malloc_bound(pages * PAGE, home));
        rig.order(side, home);
        for block in [blocks[0], blocks[2]] {
            rig.read(block, side);
            rig.free(block, home);
        }
        rig.order(home, side);
        rig.cuda.stream_synchronize(home).unwrap();
        let larger = rig.without_stall(|| rig.malloc_bound(6 * PAGE, home));
        let stats = rig.stats();
        assert!(stats.moves > 0 && stats.stream_waits == 0, "{stats:?}");
        assert_eq!((rig.device_fences(), rig.sim.calls("cuMemUnmap")), (0, 0));
        rig.free_all([larger, blocks[1], blocks[3]], home);
        rig.assert_nothing_leaks();
    });
}

/// Under the hosts' own pools a new block has no work on it but its stream's from before.
#[test]
fn a_side_stream_that_waited_before_the_allocation_may_use_the_new_block() {
    for setup in [Setup::caching().limit(GIB), Setup::caching()] {
        setup.run(|rig| {
            for home in rig.streams::<6>() {
                let side = rig.plain_stream();
                rig.order(side, home);
                let block = rig.try_malloc_ex(GIB, home, rig.options().bound()).unwrap();
                rig.write(block, side);
                rig.free(block, home);
            }
            assert_eq!(rig.stats().stream_waits, 0);
        });
    }
}

/// The small block joins the large one's run, and gives it a fence that the first has not covered.
#[test]
fn a_free_just_after_the_fence_spoils_neither_an_allocation_nor_a_trim() {
    for trims in [false, true] {
        Setup::pages().limit(ALL).label(trims).run(|rig| {
            let [home, other] = rig.streams();
            let large = rig.malloc_bound(ALL - 2 * MIB, home);
            let small = rig.malloc_bound(2 * MIB, home);
            rig.free(large, home);
            rig.sim.hold("cuCtxRecordEvent", 1);
            std::thread::scope(|scope| {
                scope.spawn(|| match trims {
                    true => rig.assert_nothing_leaks(),
                    false => drop(rig.malloc_bound(ALL - 2 * MIB, other)),
                });
                assert!(rig.sim.wait_held("cuCtxRecordEvent", PATIENCE));
                rig.free(small, home);
                rig.sim.release("cuCtxRecordEvent");
            });
        });
    }
}

/// A device fence would break this capture, which the pool cannot know of.
#[test]
fn with_room_to_grow_nothing_touches_the_whole_device() {
    Setup::caching().run(|rig| {
        let (streams, unmet) = (rig.streams::<3>(), rig.plain_stream());
        rig.capture(unmet, || {
            for (pages, stream) in (1..12).zip(streams.into_iter().cycle()) {
                rig.free(rig.malloc_bound(pages * MIB * 3, stream), stream);
            }
        });
        assert_eq!((rig.device_fences(), rig.stats().stream_waits), (0, 0));
    });
}

#[test]
fn registered_streams_are_not_fenced_until_the_device_is_full() {
    Setup::pages().even_pages().registered().capacity(10 * GIB + GIB / 2).run(|rig| {
        for turn in 0..11 {
            assert_eq!(rig.device_fences(), 0, "{turn}");
            freed_under_a_read(rig, GIB, rig.stream());
        }
        assert_eq!(rig.device_fences(), 1);
    });
}

#[test]
fn streams_that_come_and_go_hold_a_bounded_multiple_of_their_peak() {
    for (waits, most) in [("auto", 4 * GIB), ("always", GIB + PAGE)] {
        Setup::pages().ordinary().env("VMMPOOL_STREAM_WAITS", waits).run(|rig| {
            for _ in 0..32 {
                freed_under_a_read(rig, GIB, rig.stream());
                rig.settle();
            }
            assert!(rig.stats().peak_held_bytes <= most, "{:?}", rig.stats());
        });
    }
}

#[test]
fn the_free_needs_no_stream_and_a_new_stream_at_the_same_handle_does_not_get_it() {
    Setup::all().run(|rig| {
        let stream = rig.stream();
        let block = rig.malloc_bound(PAGE, stream);
        rig.destroy(stream);
        rig.free(block, stream);
        assert_eq!(rig.stream(), stream);
        assert!(!rig.malloc_bound(PAGE, stream).overlaps(block));
    });
}

#[test]
fn it_returns_to_the_per_thread_stream_that_allocated_it() {
    Setup::caching().run(|rig| {
        let stream = Stream::PER_THREAD;
        let theirs = on_new_thread(|| rig.with_device(0, || rig.malloc_bound(PAGE, stream)));
        let ours = rig.malloc_bound(PAGE, stream);
        rig.free(theirs, stream);
        on_new_thread(|| rig.free(ours, stream));
        assert_eq!(rig.malloc_bound(PAGE, stream), ours);
        assert!(!rig.malloc_bound(PAGE, stream).overlaps(theirs));
    });
}

/// Past 2048 timelines, the pool takes idle ones from streams that may still live.
#[test]
fn its_timeline_passes_to_no_other_stream_while_it_is_live() {
    Setup::pages().ordinary().run(|rig| {
        let block = rig.malloc_bound(PAGE, rig.stream());
        let streams: Vec<_> = (0..5000).map(|_| rig.stream()).collect();
        let small = streams.iter().map(|&stream| rig.malloc_bound(KIB, stream));
        assert_eq!(small.count(), 5000);
        rig.free(block, Stream::NULL);
        for stream in streams {
            let other = rig.try_malloc_ex(2 * MIB, stream, rig.options().bound()).unwrap();
            assert!(!other.overlaps(block));
        }
    });
}

#[test]
fn its_own_stream_waits_for_a_recorded_stream() {
    Setup::all().limit(ALL).run(|rig| {
        let [home, user] = rig.streams();
        let block = rig.malloc_bound(ALL, home);
        rig.share(block, home, user);
        rig.free(block, home);
        rig.malloc_bound(ALL, home);
    });
}

#[test]
fn many_short_lived_streams_leave_nothing_behind() {
    Setup::pages().ordinary().capacity(GIB).run(|rig| {
        let round = || {
            for _ in 0..3000 {
                let stream = rig.stream();
                rig.free(rig.malloc_bound(KIB, stream), stream);
                rig.destroy(stream);
            }
            rig.trim();
            host_bytes()
        };
        let settled = [round(), round(), round()][2];
        assert!(round() < settled + settled / 10);
    });
}

#[test]
fn a_graph_reuses_its_own_and_keeps_them_until_it_is_gone_and_the_device_is_fenced() {
    Setup::caching().ordinary().limit(ALL).run(|rig| {
        let [stream, other, side] = rig.streams();
        let (replay, output) = rig.capture(stream, || {
            rig.free(rig.malloc_bound(ALL, stream), stream);
            rig.malloc_bound(ALL, stream)
        });
        rig.launch(replay, stream);
        rig.order(side, stream);
        rig.read(output, side);
        rig.free(output, stream);
        for stream in [stream, other] {
            let taken = rig.try_malloc_ex(ALL, stream, rig.options().bound());
            refused(taken, Status::OUT_OF_MEMORY).says(&["graphs"]);
        }
        rig.launch(replay, stream);
        rig.order(side, stream);
        rig.read(output, side);
        rig.discard(replay);
        rig.malloc_bound(ALL, other);
    });
}

#[test]
fn a_sync_free_leaves_a_graphs_block_to_the_graph() {
    Setup::caching().ordinary().limit(ALL).run(|rig| {
        let stream = rig.stream();
        let (replay, output) = rig.capture(stream, || rig.malloc_bound(ALL, stream));
        rig.pool.free_sync(output.address).unwrap();
        refused(rig.try_malloc(ALL, stream), Status::OUT_OF_MEMORY);
        rig.discard(replay);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_capture_does_not_take_what_an_earlier_stream_at_its_handle_has_freed() {
    Setup::caching().ordinary().limit(ALL).run(|rig| {
        let stream = rig.stream();
        rig.free(rig.malloc_bound(ALL, stream), stream);
        rig.destroy(stream);
        assert_eq!(rig.stream(), stream);
        let (_, taken) =
            rig.capture(stream, || rig.try_malloc_ex(ALL, stream, rig.options().bound()));
        refused(taken, Status::OUT_OF_MEMORY).says(&["capture is open"]);
    });
}

#[test]
fn the_settings_that_give_memory_back_wait_for_the_read() {
    for (name, value) in crate::idle::POLICIES {
        Setup::on(&[Backend::Pages, Backend::Managed]).env(name, value).run(|rig| {
            let home = rig.stream();
            freed_under_a_read(rig, ALL, home);
            rig.cuda.stream_synchronize(home).unwrap();
            eventually("the device is fenced", || rig.device_fences() > 0);
            assert_eq!(rig.held(), ALL);
            rig.settle();
            eventually("idle memory is released", || rig.held() == 0);
            assert_eq!(rig.device_fences(), 1);
        });
    }
}
