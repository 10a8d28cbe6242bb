//! Imports on several devices, and a reset on either side.

use super::*;

#[test]
fn a_peer_device_can_use_an_import_and_its_work_is_waited_for() {
    for is_enabled_first in [true, false] {
        routes().devices(2).label(is_enabled_first).run(|rig| {
            let (peer, stream) = (Peer::start(), rig.with_device(1, || rig.plain_stream()));
            if is_enabled_first {
                rig.pool.enable_peer(0, 1).unwrap();
            }
            let imported = rig.import(peer.offer(30 * MIB, 1).1).unwrap();
            if !is_enabled_first {
                rig.pool.enable_peer(0, 1).unwrap();
            }
            rig.expect(imported, 1, stream);
            rig.close(imported);
            assert!(!rig.is_busy(stream));
        });
    }
}

#[test]
fn an_import_fails_rather_than_leave_a_peer_without_access() {
    pages().devices(2).run(|rig| {
        let peer = Peer::start();
        let (_, handle) = peer.offer(KIB, 1);
        rig.pool.enable_peer(0, 1).unwrap();
        rig.sim.fail("cuMemSetAccess", 2, FOREVER, Error::UNKNOWN);
        refused(rig.import(handle), Status::DRIVER).says(&["cuMemSetAccess"]);
        rig.assert_no_import_is_left();
    });
}

#[test]
fn one_block_is_imported_for_two_devices_by_a_thread_with_no_context() {
    routes().devices(2).run(|rig| {
        let peer = Peer::start();
        let (block, handle) = peer.offer(3 * MIB, 1);
        let import = |device| {
            let (address, size) = rig.pool.import(Some(&handle), device).unwrap();
            assert_eq!(rig.cuda.current(), Ok(cudasim_api::Context::NULL));
            (device, Block { address, size })
        };
        for (device, imported) in on_new_thread(|| [0, 1].map(import)) {
            rig.with_device(device, || rig.expect(imported, 1, Stream::NULL));
            on_new_thread(|| rig.close(imported));
        }
        rig.assert_no_import_is_left();
        assert_eq!(peer.free_and_trim(block), 0);
    });
}

fn reset(rig: &Rig) {
    rig.cuda.primary_reset(0).unwrap();
    rig.cuda.use_device(0).unwrap();
}

#[test]
fn an_exporters_reset_makes_handles_stale_and_leaves_imported_pages_valid() {
    routes().run(|rig| {
        let peer = Peer::start();
        let [(_, live), (freed, other)] = [1, 2].map(|value| rig.offer(PAGE, value));
        let imports = [live, other].map(|handle| peer.import(handle).unwrap());
        rig.free(freed, Stream::NULL);
        reset(rig);
        assert_stale(&peer, live);

        let (new, handle) = rig.offer(PAGE, 3);
        let theirs = peer.import(handle).unwrap();
        rig.free(new, Stream::NULL);
        for (old, value) in imports.into_iter().zip(1..) {
            // A plain allocation goes with its context, whoever has it open.
            if matches!(rig.backend, Backend::Pages | Backend::Network) {
                peer.expect(old, value);
            }
            peer.close(old);
        }
        assert!(rig.held_after_trim() >= PAGE);
        peer.expect(theirs, 3);
        peer.close(theirs);
        peer.run(Rig::assert_no_import_is_left);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn closing_an_import_from_before_a_reset_spares_a_new_one_at_its_address() {
    routes().run(|rig| {
        let peer = Peer::start();
        let [(first, old), (second, new)] = [1, 2].map(|value| peer.offer(PAGE, value));
        let old = rig.import(old).unwrap();
        reset(rig);
        let new = rig.import(new).unwrap();
        assert!(rig.backend != Backend::Fixed || new == old, "the address did not come back");
        rig.close(old);
        rig.expect(new, 2, Stream::NULL);
        peer.run(move |rig| rig.free(first, Stream::NULL));
        assert_eq!(peer.run(|rig| rig.stats().pending_bytes), 0);
        rig.close(new);
        rig.assert_no_import_is_left();
        assert_eq!(peer.free_and_trim(second), 0);
    });
}
