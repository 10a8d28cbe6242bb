//! Workloads for either side of a shared block, and for the network kind.

use std::cell::Cell;

use super::Caller;
use crate::support::*;

/// The peer's import fails where this process's driver does, and says so.
pub fn exporting(caller: &Caller) {
    let (rig, peer) = (caller.rig, Peer::start());
    let block = rig.malloc(2 * PAGE, Stream::NULL);
    rig.mark(block, 1, Stream::NULL);
    let handle = caller.call(|| rig.pool.export(block.address));
    let theirs = caller.call(|| peer.import(handle));
    caller.free(block, Stream::NULL);
    assert!(rig.held_after_trim() >= block.size);
    peer.expect(theirs, 1);
    caller.call(|| peer.try_run(move |rig| rig.pool.close_import(theirs.address)));
    peer.run(Rig::assert_no_import_is_left);
}

pub fn importing(caller: &Caller) {
    let (rig, peer) = (caller.rig, Peer::start());
    let on_peer_device = rig.with_device(1, || rig.plain_stream());
    let (block, handle) = peer.offer(2 * PAGE, 1);
    rig.pool.enable_peer(0, 1).unwrap();
    let imported = caller.call(|| rig.import(handle));
    rig.expect(imported, 1, Stream::NULL);
    rig.expect(imported, 1, on_peer_device);
    // A close that fails has closed the import all the same, and a trim finishes it.
    let is_closed = Cell::new(false);
    caller.call(|| match is_closed.replace(true) {
        false => rig.pool.close_import(imported.address),
        true => rig.pool.trim(0, 0),
    });
    rig.trim();
    rig.assert_no_import_is_left();
    assert_eq!(peer.free_and_trim(block), 0);
}

/// Probes the driver, and releases one handle to make room for another.
pub fn network(caller: &Caller) {
    let (rig, stream) = (caller.rig, Stream::NULL);
    let live = caller.malloc(PAGE, stream);
    rig.mark(live, 1, stream);
    caller.free(caller.malloc(3 * PAGE, stream), stream);
    caller.free(caller.malloc(5 * PAGE, stream), stream);
    rig.expect(live, 1, stream);
    caller.free(live, stream);
    caller.call(|| rig.pool.trim(0, 0));
}
