//! Default streams, destroyed streams and registration.

use crate::support::api::refused;
use crate::support::*;

#[test]
fn null_and_the_legacy_handle_are_one_stream() {
    Setup::caching().run(|rig| {
        rig.adopt(Stream::LEGACY);
        let block = rig.churn(PAGE, Stream::NULL);
        assert_eq!(rig.churn(PAGE, Stream::LEGACY), block);
        assert!(!rig.malloc(PAGE, rig.stream()).overlaps(block));
    });
}

#[test]
fn a_free_on_the_legacy_stream_is_ordered_after_blocking_streams() {
    Setup::all().ordinary().limit(2 * PAGE).run(|rig| {
        let blocking = rig.cuda.stream_create_blocking().unwrap();
        let block = rig.malloc(2 * PAGE, blocking);
        rig.free(block, Stream::NULL);
        rig.malloc(2 * PAGE, rig.stream());
    });
}

#[test]
fn each_threads_default_stream_is_its_own() {
    for limit in [2 * PAGE, GIB] {
        Setup::all().ordinary().limit(limit).run(|rig| {
            for _ in 0..4 {
                on_new_thread(|| rig.with_device(0, || rig.churn(2 * PAGE, Stream::PER_THREAD)));
                rig.churn(2 * PAGE, Stream::PER_THREAD);
            }
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn a_recorded_per_thread_stream_is_the_recording_threads() {
    Setup::all().run(|rig| {
        let owner = rig.stream();
        let block = rig.malloc(2 * PAGE, owner);
        rig.share(block, owner, Stream::PER_THREAD);
        rig.settle();
        rig.read(block, Stream::PER_THREAD);
        on_new_thread(|| rig.with_device(0, || rig.free(block, owner)));
        rig.churn(2 * PAGE, owner);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn short_lived_threads_leave_nothing_behind() {
    Setup::pages().ordinary().run(|rig| {
        for _ in 0..300 {
            on_new_thread(|| rig.with_device(0, || rig.churn(PAGE, Stream::PER_THREAD)));
            rig.settle();
        }
        assert!(rig.held() <= 2 * PAGE && rig.sim.counts().events < 100);
    });
}

#[test]
fn the_allocating_stream_may_be_gone_before_the_free() {
    Setup::all().run(|rig| {
        let [maker, user] = rig.streams();
        let block = rig.malloc(PAGE, maker);
        rig.order(user, maker);
        rig.destroy(maker);
        rig.write(block, user);
        rig.free(block, user);
        rig.destroy(user);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn registrations_are_counted() {
    Setup::pages().ordinary().run(|rig| {
        for stream in [rig.plain_stream(), Stream::NULL] {
            refused(rig.pool.unregister(stream), Status::INVALID_ARGUMENT);
            rig.pool.register(stream).unwrap();
            rig.pool.register(stream).unwrap();
            let records = || {
                rig.churn(KIB, stream);
                rig.sim.reset_counts();
                rig.churn(KIB, stream);
                rig.sim.calls("cuEventRecord")
            };
            rig.pool.unregister(stream).unwrap();
            assert_eq!(records(), 0);
            rig.pool.unregister(stream).unwrap();
            assert_eq!(records(), 1);
            refused(rig.pool.unregister(stream), Status::INVALID_ARGUMENT);
        }
    });
}

#[test]
fn per_thread_and_capturing_streams_cannot_be_registered() {
    Setup::pages().ordinary().run(|rig| {
        refused(rig.pool.register(Stream::PER_THREAD), Status::INVALID_ARGUMENT);
        refused(rig.pool.unregister(Stream::PER_THREAD), Status::INVALID_ARGUMENT);
        let stream = rig.plain_stream();
        rig.capture(stream, || refused(rig.pool.register(stream), Status::INVALID_ARGUMENT));
    });
}

#[test]
fn registering_and_unregistering_keep_pending_frees_fenced() {
    for (before, limit) in [(true, GIB), (false, GIB), (true, 2 * MIB), (false, 2 * MIB)] {
        Setup::all().ordinary().limit(limit).label(before).run(|rig| {
            let [one, other] = rig.streams();
            if before {
                rig.churn(2 * MIB, one);
            }
            rig.pool.register(one).unwrap();
            if !before {
                rig.churn(2 * MIB, one);
            }
            rig.without_stall(|| rig.pool.unregister(one).unwrap());
            rig.cuda.stream_destroy(one).unwrap();
            rig.churn(2 * MIB, other);
            rig.assert_nothing_leaks();
        });
    }
}

#[test]
fn an_event_from_before_a_registered_free_does_not_cover_it() {
    Setup::all().ordinary().limit(2 * MIB).run(|rig| {
        let [one, other] = rig.streams();
        rig.churn(2 * MIB, one);
        rig.settle();
        rig.pool.register(one).unwrap();
        rig.churn(2 * MIB, one);
        rig.malloc(2 * MIB, other);
    });
}

#[test]
fn a_recorded_stream_may_change_its_registration_before_the_free() {
    Setup::all().run(|rig| {
        let [owner, user] = rig.streams();
        let block = rig.malloc(2 * PAGE, owner);
        rig.share(block, owner, user);
        if rig.registered { rig.pool.unregister(user) } else { rig.pool.register(user) }.unwrap();
        rig.settle();
        rig.read(block, user);
        rig.free(block, owner);
        rig.churn(2 * PAGE, owner);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn an_idle_registered_stream_does_not_keep_its_memory() {
    Setup::caching().registered().run(|rig| {
        let idle = rig.stream();
        // Too little for the stream to have recorded an event by itself.
        let block = rig.churn(PAGE, idle);
        rig.settle();
        assert!(rig.malloc(PAGE, rig.stream()).overlaps(block));
    });
}

#[test]
fn many_streams_can_be_registered_and_unregistered_in_any_order() {
    Setup::pages().registered().limit(4 * PAGE).run(|rig| {
        let mut random = fastrand::Rng::with_seed(1);
        let mut streams = Vec::new();
        for _ in 0..2000 {
            streams.push(rig.stream());
            rig.churn(PAGE, streams[random.usize(..streams.len())]);
            if streams.len() > 300 {
                rig.destroy(streams.swap_remove(random.usize(..streams.len())));
            }
        }
        rig.assert_nothing_leaks();
    });
}
