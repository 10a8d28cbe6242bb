//! What outlives a device reset: a peer's work, and the addresses that a program still holds.

use crate::support::api::refused;
use crate::support::*;

fn reset(rig: &Rig) {
    rig.cuda.primary_reset(0).unwrap();
    rig.cuda.use_device(0).unwrap();
}

#[test]
fn pages_are_not_unmapped_under_a_peers_read() {
    for first_call in ["malloc", "trim", "stats"] {
        Setup::pages().ordinary().devices(2).capacity(4 * PAGE).label(first_call).run(|rig| {
            let peer = rig.with_device(1, || rig.stream());
            rig.pool.enable_peer(0, 1).unwrap();
            rig.read(rig.malloc_sync(4 * PAGE), peer);
            reset(rig);
            match first_call {
                "malloc" => drop(rig.churn(4 * PAGE, rig.stream())),
                "stats" => assert_eq!(rig.without_stall(|| rig.stats()).live_allocations, 0),
                _ => {}
            }
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn waiting_for_that_peer_harms_no_capture_of_its_own() {
    Setup::pages().ordinary().devices(2).run(|rig| {
        let [peer, captured] = rig.with_device(1, || rig.streams());
        rig.pool.enable_peer(0, 1).unwrap();
        rig.read(rig.malloc_sync(4 * PAGE), peer);
        reset(rig);
        let stream = rig.stream();
        let (replay, ()) = rig.capture(captured, || {
            rig.with_device(1, || rig.churn(KIB, captured));
            rig.churn(PAGE, stream);
        });
        rig.discard(replay);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn a_late_free_never_frees_a_new_block() {
    for device in [0, 1] {
        Setup::all().ordinary().devices(2).label(device).run(|rig| {
            let sizes = [KIB, MIB, 3 * MIB, PAGE, 3 * PAGE].repeat(20);
            let allocate = || {
                let stream = rig.stream();
                sizes.iter().map(|&size| rig.malloc(size, stream)).collect::<Vec<_>>()
            };
            let mut stale = allocate();
            reset(rig);
            stale.extend(allocate());
            reset(rig);
            let fresh = rig.with_device(device, allocate);
            for (index, block) in stale.into_iter().enumerate() {
                let freed = match index % 2 {
                    0 => rig.pool.free(block.address, Stream::NULL),
                    _ => rig.pool.free_sync(block.address),
                };
                refused(freed, Status::INVALID_POINTER);
            }
            fresh.into_iter().for_each(|block| rig.pool.free_sync(block.address).unwrap());
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn that_holds_for_blocks_cut_from_a_slab_that_lies_over_the_old_ones() {
    Setup::on(Backend::SPLITTING).ordinary().capacity(10 * PAGE).run(|rig| {
        let stream = Stream::NULL;
        let allocate = || {
            rig.churn(8 * PAGE, stream);
            rig.malloc_many(40, 4 * MIB, stream)
        };
        let stale = allocate();
        reset(rig);
        let fresh = allocate();
        for block in stale {
            refused(rig.pool.free(block.address, stream), Status::INVALID_POINTER);
        }
        rig.free_all(fresh, stream);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn that_holds_for_a_block_of_most_of_the_device() {
    Setup::all().ordinary().capacity(10 * PAGE).run(|rig| {
        let stale = rig.malloc(8 * PAGE, Stream::NULL);
        reset(rig);
        let fresh = rig.malloc(8 * PAGE, Stream::NULL);
        refused(rig.pool.free(stale.address, Stream::NULL), Status::INVALID_POINTER);
        rig.free(fresh, Stream::NULL);
    });
}
