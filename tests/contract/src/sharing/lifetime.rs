//! An imported block's memory serves nobody else until the last close, and then comes back.

use super::*;

#[test]
fn a_freed_block_is_neither_reused_nor_released_before_its_close() {
    for setup in [routes(), routes().registered()] {
        setup.limit(2 * PAGE).run(|rig| {
            let (peer, stream) = (Peer::start(), rig.stream());
            for (is_bound, is_sync) in [(false, false), (false, true), (true, false)] {
                let options = if is_bound { rig.options().bound() } else { rig.options() };
                let block = rig.try_malloc_ex(2 * PAGE, stream, options).unwrap();
                rig.mark(block, 1, stream);
                let handle = rig.pool.export(block.address).unwrap();
                let theirs = peer.import(handle).unwrap();
                match is_sync {
                    true => rig.pool.free_sync(block.address).unwrap(),
                    false => rig.without_stall(|| rig.free(block, stream)),
                }
                assert_stale(&peer, handle);
                refused(rig.try_malloc_ex(KIB, stream, options), Status::OUT_OF_MEMORY)
                    .says(&["other processes"]);
                assert_eq!(rig.held_after_trim(), 2 * PAGE);
                assert_eq!((rig.stats().used_bytes, rig.stats().pending_bytes), (0, 2 * PAGE));
                peer.expect(theirs, 1);
                peer.close(theirs);
                assert_eq!(rig.stats().pending_bytes, 0);
                rig.churn(2 * PAGE, stream);
            }
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn the_exporters_own_work_is_still_waited_for_after_the_close() {
    for bound in [false, true] {
        routes().limit(2 * PAGE).label(bound).run(|rig| {
            let (peer, [own, side, next]) = (Peer::start(), rig.streams());
            let block = if bound { Rig::malloc_bound } else { Rig::malloc }(rig, 2 * PAGE, own);
            let theirs = peer.import(rig.pool.export(block.address).unwrap()).unwrap();
            rig.order(side, own);
            rig.read(block, side);
            if !bound {
                rig.pool.record_stream(block.address, side).unwrap();
            }
            rig.free(block, own);
            peer.close(theirs);
            rig.malloc(2 * PAGE, next);
        });
    }
}

#[test]
fn each_import_of_each_process_has_its_own_close() {
    routes().run(|rig| {
        let peers = [Peer::start(), Peer::start()];
        let (block, handle) = rig.offer(PAGE, 1);
        assert_eq!(rig.pool.export(block.address), Ok(handle));
        let imports = [0, 0, 1].map(|at| (&peers[at], peers[at].import(handle).unwrap()));
        rig.free(block, Stream::NULL);
        for (peer, theirs) in imports {
            assert!(rig.held_after_trim() >= PAGE);
            peer.expect(theirs, 1);
            peer.close(theirs);
        }
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_handle_that_nobody_has_open_keeps_nothing_and_never_names_the_next_block() {
    routes().run(|rig| {
        let peer = Peer::start();
        let (first, old) = rig.offer(PAGE, 1);
        peer.close(peer.import(old).unwrap());
        rig.free(first, Stream::NULL);
        assert_stale(&peer, old);
        assert_eq!(rig.malloc(PAGE, Stream::NULL), first);
        assert_stale(&peer, old);
        let new = rig.pool.export(first.address).unwrap();
        assert_stale(&peer, old);
        peer.close(peer.import(new).unwrap());
    });
}

#[test]
fn an_imported_page_does_not_pass_to_another_heap_even_from_a_released_one() {
    routes().even_pages().capacity(4 * PAGE).run(|rig| {
        let (peer, [giver, taker]) = (Peer::start(), rig.heaps(["giver", "taker"]));
        let [shared, other] = [(); 2].map(|()| rig.malloc_in(giver, 2 * PAGE, Stream::NULL));
        rig.mark(shared, 1, Stream::NULL);
        let theirs = peer.import(rig.pool.export(shared.address).unwrap()).unwrap();
        rig.free_all([shared, other], Stream::NULL);
        rig.mark(rig.malloc_in(taker, 2 * PAGE, Stream::NULL), 2, Stream::NULL);
        refused(rig.try_malloc_in(taker, PAGE, Stream::NULL), Status::OUT_OF_MEMORY);
        rig.pool.heap_release(giver).unwrap();
        refused(rig.try_malloc_in(taker, PAGE, Stream::NULL), Status::OUT_OF_MEMORY);
        peer.expect(theirs, 1);
        peer.close(theirs);
        rig.malloc_in(taker, 2 * PAGE, Stream::NULL);
    });
}

#[test]
fn an_imported_page_is_not_traded() {
    Setup::pages().ordinary().capacity(9 * GIB).run(|rig| {
        let (peer, stream) = (Peer::start(), Stream::NULL);
        let (shared, handle) = rig.offer(GIB / 2, 1);
        let theirs = peer.import(handle).unwrap();
        rig.churn(4 * GIB, stream);
        let mut live = rig.fragment(200, 20 * MIB, stream);
        live.push(rig.malloc(4 * GIB, stream));
        rig.free(shared, stream);
        rig.free_all(live, stream);
        assert!(rig.stats().pending_bytes > shared.size, "nothing is being traded");
        rig.settle();
        assert!(!rig.churn(8 * GIB, stream).overlaps(shared));
        assert!(rig.sim.calls("cuMemRelease") > 0);
        // The stand-in stops the process if one of its pages is gone.
        rig.read(shared, stream);
        rig.cuda.synchronize().unwrap();
        peer.close(theirs);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_graphs_output_is_shared_and_kept_from_the_next_capture() {
    for in_graph_heap in [false, true] {
        pages().label(in_graph_heap).run(|rig| {
            let (peer, stream) = (Peer::start(), rig.plain_stream());
            let heap = if in_graph_heap { rig.graph_heap() } else { 0 };
            let capture = |value| {
                rig.capture(stream, || {
                    let output = rig.malloc_in(heap, PAGE, stream);
                    rig.mark(output, value, stream);
                    (output, peer.import(rig.pool.export(output.address).unwrap()).unwrap())
                })
            };
            let (first, (output, theirs)) = capture(1);
            rig.launch(first, stream);
            peer.expect(theirs, 1);
            rig.free(output, stream);
            rig.discard(first);
            rig.cuda.synchronize().unwrap();
            rig.settle();

            let (second, (next, also_theirs)) = capture(2);
            rig.launch(second, stream);
            peer.close(also_theirs);
            rig.free(next, stream);
            rig.discard(second);
            if in_graph_heap {
                rig.pool.heap_release(heap).unwrap();
            }
            rig.settle();
            assert!(rig.held_after_trim() >= PAGE);
            peer.expect(theirs, 1);
            peer.close(theirs);
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_close_waits_for_the_importers_work_even_where_it_unmaps_nothing() {
    routes().run(|rig| {
        let (peer, stream) = (Peer::start(), rig.stream());
        let (_, handle) = peer.offer(MIB, 1);
        for imported in [(); 2].map(|()| rig.import(handle).unwrap()) {
            rig.write(imported, stream);
            assert!(rig.is_busy(stream));
            rig.close(imported);
            assert!(!rig.is_busy(stream));
        }
    });
}

#[test]
fn a_close_beside_a_capture_spares_it_and_ends_with_a_later_call() {
    routes().run(|rig| {
        let (peer, [captured, other]) = (Peer::start(), rig.streams());
        let later_calls: [&dyn Fn(); 2] =
            [&|| rig.trim(), &|| rig.close(rig.import(peer.offer(KIB, 0).1).unwrap())];
        for later_call in later_calls {
            let (block, handle) = peer.offer(PAGE, 1);
            rig.capture(captured, || {
                rig.churn(KIB, captured);
                let imported = rig.import(handle).unwrap();
                rig.read(imported, other);
                rig.without_stall(|| rig.close(imported));
                rig.trim();
            });
            peer.run(move |rig| rig.free(block, Stream::NULL));
            assert_eq!(peer.run(|rig| rig.stats().pending_bytes), PAGE);
            later_call();
            assert_eq!(peer.run(|rig| rig.stats().pending_bytes), 0);
        }
    });
}

#[test]
fn threads_import_and_close_while_the_exporter_frees() {
    on(&[Backend::Pages, Backend::Slabs]).run(|rig| {
        let peer = Peer::start();
        let offers: Vec<_> = (0..24)
            .map(|value| peer.offer([KIB, 700 * KIB, 3 * MIB][value % 3], value as u8))
            .collect();
        let import_some = |seed| {
            rig.cuda.use_device(0).unwrap();
            let (mut random, stream) = (fastrand::Rng::with_seed(seed), rig.plain_stream());
            for _ in 0..100 {
                let at = random.usize(..offers.len());
                match rig.import(offers[at].1) {
                    Ok(imported) => {
                        rig.expect(imported, at as u8, stream);
                        rig.close(imported);
                    }
                    Err(failure) if at % 2 == 0 => failure.says(&["stale"]),
                    Err(failure) => panic!("{failure:?}"),
                }
            }
        };
        std::thread::scope(|scope| {
            (0..4).for_each(|seed| drop(scope.spawn(move || import_some(seed))));
            for &(block, _) in offers.iter().step_by(2) {
                std::thread::sleep(std::time::Duration::from_millis(2));
                peer.run(move |rig| {
                    rig.free(block, Stream::NULL);
                    rig.free(rig.offer(block.size, 255).0, Stream::NULL);
                });
            }
        });
        rig.assert_no_import_is_left();
        offers.iter().skip(1).step_by(2).for_each(|&(block, _)| _ = peer.free_and_trim(block));
        peer.run(Rig::assert_nothing_leaks);
    });
}
