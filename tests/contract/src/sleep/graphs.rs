//! Captures and graphs. A replay asserts that every address which its graph uses is mapped.

use super::*;
use crate::support::api::refused;

#[test]
fn a_graph_replays_after_a_wake_and_its_scratch_is_not_saved() {
    for is_graph_heap in [false, true] {
        setup().label(is_graph_heap).run(|rig| {
            let heap = if is_graph_heap { rig.graph_heap() } else { rig.heaps(["default"])[0] };
            let (stream, captured) = (rig.stream(), rig.plain_stream());
            let (replay, output) = rig.capture(captured, || {
                let output = rig.malloc_in(heap, 2 * MIB, captured);
                rig.churn_in(heap, 6 * MIB, captured);
                output
            });
            rig.launch(replay, stream);
            let output = Filled::of(rig, output, stream);
            sleep(rig, heap, KEEP);
            assert_eq!((rig.held(), pinned(rig)), (0, 2 * MIB));
            assert_eq!(in_snapshot(0, ["unmapped"])[0].1, 6 * MIB);
            rig.trim();
            wake(rig, heap);
            rig.trim();
            assert_eq!(rig.held(), 8 * MIB);
            rig.launch(replay, stream);
            rig.discard(replay);
            is_graph_heap.then(|| rig.pool.heap_release(heap).unwrap());
            finish(rig, [output]);
        });
    }
}

#[test]
fn a_graph_heap_with_no_live_block_sleeps_and_still_shares_its_memory() {
    setup().ordinary().run(|rig| {
        let (heap, stream) = (rig.graph_heap(), rig.stream());
        let capture = |size| rig.capture(stream, || rig.churn_in(heap, size, stream)).0;
        let before = capture(8 * MIB);
        rig.pool.sleep(0, KEEP).unwrap();
        rig.trim();
        assert_eq!((rig.held(), pinned(rig)), (0, 0));
        let meanwhile = capture(2 * MIB);
        rig.launch(meanwhile, stream);
        rig.pool.wake(0).unwrap();
        let after = capture(8 * MIB);
        assert_eq!(rig.held(), 10 * MIB);
        for replay in [before, meanwhile, after] {
            rig.launch(replay, stream);
            rig.discard(replay);
        }
        rig.pool.heap_release(heap).unwrap();
        finish(rig, []);
    });
}

#[test]
fn a_view_that_only_a_graph_uses_is_mapped_again() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let blocks = [(); 4].map(|()| Filled::new(rig, heap, 2 * MIB, stream));
        rig.free_all([blocks[0].block, blocks[2].block], stream);
        rig.cuda.synchronize().unwrap();
        rig.pool.heap_set_limit(heap, 8 * MIB).unwrap();
        let (replay, _) = rig.capture(stream, || rig.churn_in(heap, 4 * MIB, stream));
        assert_eq!(rig.stats().moves, 2);
        sleep(rig, heap, KEEP);
        assert_eq!(rig.sim.counts().mappings, 0);
        wake(rig, heap);
        rig.launch(replay, stream);
        rig.discard(replay);
        finish(rig, [blocks[1], blocks[3]]);
    });
}

#[test]
fn a_freed_block_that_waits_for_a_graph_keeps_its_contents() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let input = Filled::new(rig, heap, 3 * MIB, stream);
        rig.cuda.synchronize().unwrap();
        let (replay, ()) = rig.capture(stream, || {
            input.is_kept(rig, stream);
            rig.free(input.block, stream);
        });
        sleep(rig, heap, KEEP);
        assert_eq!((rig.held(), in_snapshot(0, ["pending"])), (0, [(3 * MIB, 3 * MIB)]));
        wake(rig, heap);
        rig.launch(replay, stream);
        rig.discard(replay);
        finish(rig, []);
    });
}

#[test]
fn the_memory_of_a_graph_that_ends_meanwhile_does_not_come_back() {
    for is_graph_heap in [false, true] {
        setup().ordinary().label(is_graph_heap).run(|rig| {
            let heap = if is_graph_heap { rig.graph_heap() } else { rig.heaps(["named"])[0] };
            let stream = rig.stream();
            let (replay, _) = rig.capture(stream, || rig.churn_in(heap, 6 * MIB, stream));
            sleep(rig, heap, KEEP);
            rig.discard(replay);
            rig.settle();
            rig.pool.heap_release(heap).unwrap();
            rig.pool.wake(0).unwrap();
            assert_eq!(rig.held(), 0);
            finish(rig, []);
            assert_eq!(rig.heap_stats(rig.graph_heap()).reserved_bytes, 0);
        });
    }
}

#[test]
fn an_open_capture_refuses_both_and_goes_on() {
    for is_peers in [false, true] {
        setup().devices(2).label(is_peers).run(|rig| {
            let ([awake, asleep], stream) = (rig.heaps(["awake", "asleep"]), rig.stream());
            let blocks = [awake, asleep].map(|heap| Filled::new(rig, heap, MIB, stream));
            rig.pool.enable_peer(0, 1).unwrap();
            sleep(rig, asleep, KEEP);
            let replay = rig.with_device(is_peers.into(), || {
                let captured = rig.plain_stream();
                let refuse = || {
                    refused(rig.pool.heap_sleep(awake, KEEP), NOT_NOW).says(&["capture"]);
                    refused(rig.pool.sleep(-1, DISCARD), NOT_NOW);
                    refused(rig.pool.heap_wake(asleep), NOT_NOW).says(&["capture"]);
                    rig.pool.heap_wake(awake).unwrap();
                };
                let body = || {
                    rig.churn(MIB, captured);
                    refuse();
                    on_new_thread(refuse);
                    rig.churn(MIB, captured);
                };
                rig.capture(captured, body).0
            });
            assert_eq!(rig.stats().sleeping_bytes, MIB);
            wake(rig, asleep);
            rig.discard(replay);
            finish(rig, blocks);
        });
    }
}
