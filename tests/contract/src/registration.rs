//! Registering and unregistering a stream while it is in use.

use crate::support::*;

#[test]
fn a_stream_that_was_used_before_it_is_registered_gets_the_short_way() {
    Setup::pages().ordinary().run(|rig| {
        let stream = rig.stream();
        rig.churn(KIB, stream);
        rig.pool.register(stream).unwrap();
        rig.sim.reset_counts();
        rig.churn(KIB, stream);
        assert_eq!(rig.sim.calls("*"), 0);
    });
}

#[test]
fn a_miss_or_a_record_asks_nothing_about_a_registered_or_the_legacy_stream() {
    Setup::pages().registered().run(|rig| {
        let [owner, user] = rig.streams();
        rig.sim.reset_counts();
        let block = rig.malloc(KIB, owner);
        rig.share(block, owner, user);
        rig.free(block, owner);
        rig.churn(KIB, Stream::NULL);
        assert_eq!(rig.sim.calls("cuStreamGetId"), 0);
    });
}

/// Only stamped, it would wait for an event that nobody may record any more.
#[test]
fn a_free_during_the_last_unregistration_gets_its_own_event() {
    Setup::pages().registered().limit(PAGE).run(|rig| {
        let [one, other] = rig.streams();
        let block = rig.malloc(PAGE, one);
        rig.sim.hold("cuEventRecord", 1);
        std::thread::scope(|scope| {
            scope.spawn(|| rig.pool.unregister(one).unwrap());
            assert!(rig.sim.wait_held("cuEventRecord", PATIENCE));
            rig.sim.reset_counts();
            let freeing = scope.spawn(|| rig.free(block, one));
            eventually("the free has chosen its way", || {
                freeing.is_finished() || rig.sim.calls("cuStreamGetId") > 0
            });
            rig.sim.release("cuEventRecord");
        });
        rig.cuda.stream_destroy(one).unwrap();
        rig.malloc(PAGE, other);
    });
}

/// The miss waits for the recorded stream, and what it leaves of the block needs a new fence.
#[test]
fn a_miss_that_outlasts_its_streams_registration_strands_nothing() {
    Setup::pages().registered().limit(4 * PAGE).run(|rig| {
        let [one, user, other] = rig.streams();
        let block = rig.malloc(4 * PAGE, one);
        rig.share(block, one, user);
        rig.free(block, one);
        rig.sim.hold("cuStreamWaitEvent", 1);
        std::thread::scope(|scope| {
            scope.spawn(|| rig.malloc(2 * PAGE, one));
            assert!(rig.sim.wait_held("cuStreamWaitEvent", PATIENCE));
            rig.pool.unregister(one).unwrap();
            rig.sim.release("cuStreamWaitEvent");
        });
        rig.cuda.stream_destroy(one).unwrap();
        rig.malloc(2 * PAGE, other);
    });
}

#[test]
fn a_failed_unregistration_leaves_the_stream_registered() {
    Setup::pages().registered().limit(PAGE).run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(2 * MIB, one);
        rig.sim.fail("cuEventRecord", 1, 1, Error::UNKNOWN);
        api::refused(rig.pool.unregister(one), Status::DRIVER);
        rig.sim.reset_counts();
        rig.churn(2 * MIB, one);
        assert_eq!(rig.sim.calls("*"), 0);
        rig.destroy(one);
        rig.malloc(PAGE, other);
    });
}

#[test]
fn a_registration_does_not_outlive_a_reset() {
    Setup::pages().registered().devices(2).limit(PAGE).run(|rig| {
        let survivor = rig.with_device(1, || rig.stream());
        let streams = [rig.stream(), rig.adopt(Stream::NULL)];
        rig.churn(PAGE, streams[0]);
        rig.cuda.primary_reset(0).unwrap();
        rig.cuda.use_device(0).unwrap();
        rig.churn(PAGE, Stream::NULL);
        for stream in streams {
            api::refused(rig.pool.unregister(stream), Status::INVALID_ARGUMENT);
        }
        rig.malloc(PAGE, rig.plain_stream());
        rig.destroy(survivor);
    });
}

#[test]
fn a_default_stream_stays_registered_while_another_device_is_current() {
    Setup::pages().registered().devices(2).run(|rig| {
        let block = rig.malloc(KIB, rig.adopt(Stream::NULL));
        rig.with_device(1, || rig.free(block, Stream::NULL));
        assert_eq!(rig.sim.calls("cuEventRecord"), 0);
    });
}
