//! Fences that a capture kept from being recorded reach the right stream and the right device.

use crate::support::*;

const ALL: u64 = 4 * PAGE;

fn setup() -> Setup {
    Setup::caching().ordinary().limit(ALL + SMALL_PAGE)
}

/// Frees a block of `maker` in a capture of `stream`. A later call on each must bring it back.
fn comes_back(rig: &Rig, maker: Stream, stream: Stream) {
    let block = rig.malloc(ALL, maker);
    rig.order(stream, maker);
    rig.discard(rig.capture(stream, || rig.free(block, stream)).0);
    rig.sim.wait_callbacks();
    rig.churn(KIB, stream);
    rig.churn(KIB, maker);
    rig.malloc(ALL, rig.stream());
}

#[test]
fn a_block_of_the_per_thread_stream_needs_no_call_on_the_legacy_one() {
    setup().run(|rig| comes_back(rig, Stream::PER_THREAD, rig.stream()));
}

#[test]
fn a_capturing_stream_is_not_taken_for_the_last_one_at_its_handle() {
    setup().run(|rig| {
        let [maker, gone] = rig.streams();
        rig.churn(KIB, gone);
        rig.destroy(gone);
        assert_eq!(rig.stream(), gone);
        comes_back(rig, maker, gone);
    });
}

#[test]
fn a_capturing_recorded_stream_of_another_device_pays_its_own_fence() {
    setup().devices(2).run(|rig| {
        rig.pool.enable_peer(0, 1).unwrap();
        let (owner, user) = (rig.stream(), rig.with_device(1, || rig.stream()));
        let block = rig.malloc(ALL, owner);
        rig.share(block, owner, user);
        rig.with_device(1, || {
            let free = || rig.with_device(0, || rig.free(block, owner));
            rig.discard(rig.capture(user, free).0);
            rig.sim.wait_callbacks();
            rig.churn(KIB, user);
        });
        rig.malloc(ALL, owner);
    });
}
