//! Too little memory, on the host or on the device.

use std::sync::Mutex;

use super::*;
use crate::support::api::refused;

#[test]
fn a_sleep_without_host_memory_leaves_every_heap_awake_and_pins_nothing() {
    setup().env("CUDASIM_PINNED_CAPACITY", 4 * MIB).run(|rig| {
        let stream = rig.stream();
        let blocks =
            rig.heaps(["one", "other"]).map(|heap| Filled::new(rig, heap, 3 * MIB, stream));
        refused(rig.pool.sleep(0, KEEP_BUFFER), Status::OUT_OF_MEMORY).says(&["host memory"]);
        audit(rig);
        assert_eq!((rig.held(), rig.stats().sleeping_bytes, pinned(rig)), (8 * MIB, 0, 0));
        blocks.iter().for_each(|filled| filled.is_kept(rig, stream));
        rig.sim.set("pinned_capacity", 6 * MIB);
        rig.pool.sleep(0, KEEP).unwrap();
        rig.pool.wake(0).unwrap();
        finish(rig, blocks);
    });
}

#[test]
fn several_devices_sleep_and_wake_all_or_none() {
    setup().ordinary().devices(2).capacity(8 * MIB).run(|rig| {
        let streams = [0, 1].map(|device| rig.with_device(device, || rig.stream()));
        let blocks = streams.map(|stream| Filled::of(rig, rig.malloc(4 * MIB, stream), stream));
        let asleep = || [0, 1].map(|device| rig.pool.stats(device).unwrap().sleeping_bytes);
        let are_kept = || [0, 1].map(|at| blocks[at].is_kept(rig, streams[at]));
        rig.sim.set("pinned_capacity", 6 * MIB);
        refused(rig.pool.sleep(-1, KEEP), Status::OUT_OF_MEMORY);
        assert_eq!(asleep(), [0; 2]);
        are_kept();
        rig.sim.set("pinned_capacity", FOREVER);
        rig.pool.sleep(-1, KEEP).unwrap();

        let other = rig.with_device(1, || rig.cuda.mem_alloc(6 * MIB as usize)).unwrap();
        refused(rig.pool.wake(-1), Status::OUT_OF_MEMORY).says(&["device 1"]);
        rig.with_device(1, || rig.cuda.mem_free(other)).unwrap();
        assert_eq!((asleep(), rig.sim.counts().held_bytes), ([4 * MIB; 2], 0));
        rig.pool.wake(-1).unwrap();
        audit(rig);
        are_kept();
    });
}

#[test]
fn a_wake_keeps_within_both_limits() {
    for is_heaps in [false, true] {
        setup().ordinary().label(is_heaps).run(|rig| {
            let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
            let limit = |bytes| match is_heaps {
                true => rig.pool.heap_set_limit(heap, bytes).unwrap(),
                false => rig.pool.set_limit(0, bytes).unwrap(),
            };
            limit(8 * MIB);
            let weights = Filled::new(rig, heap, 6 * MIB, stream);
            sleep(rig, heap, KEEP);
            let newer = rig.malloc_in(heap, 8 * MIB, stream);
            let whose = if is_heaps { "limit of heap \"weights\"" } else { "the limit" };
            refused(rig.pool.heap_wake(heap), Status::OUT_OF_MEMORY).says(&[whose]);
            rig.free(newer, stream);
            wake(rig, heap);
            assert_eq!(rig.sim.counts().peak_held_bytes, 8 * MIB);
            finish(rig, [weights]);
        });
    }
}

#[test]
fn a_wake_takes_idle_pages_first_and_then_calls_back() {
    static TRAINER: Mutex<Vec<Block>> = Mutex::new(Vec::new());
    static ASKED: Mutex<Vec<(i32, u64)>> = Mutex::new(Vec::new());
    setup().capacity(16 * MIB).run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let weights = Filled::new(rig, heap, 8 * MIB, stream);
        rig.pool.on_out_of_memory(move |device, size| {
            ASKED.lock().unwrap().push((device, size));
            TRAINER.lock().unwrap().pop().map(|block| rig.free(block, stream)).is_some()
        });
        sleep(rig, heap, KEEP);
        rig.churn(16 * MIB, stream);
        wake(rig, heap);
        assert_eq!((rig.held(), ASKED.lock().unwrap().len()), (16 * MIB, 0));

        sleep(rig, heap, KEEP);
        let trainer = rig.malloc_many(4, 4 * MIB, stream);
        refused(rig.pool.heap_wake(heap), Status::OUT_OF_MEMORY).says(&["waking needs 8"]);
        audit(rig);
        *TRAINER.lock().unwrap() = trainer;
        wake(rig, heap);
        assert_eq!(*ASKED.lock().unwrap(), [(0, 8 * MIB); 3]);
        rig.free_all(TRAINER.lock().unwrap().drain(..), stream);
        finish(rig, [weights]);
    });
}

#[test]
fn a_low_estimate_of_free_memory_does_not_stop_a_wake() {
    setup().ordinary().capacity(16 * MIB).run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let weights = Filled::new(rig, heap, 8 * MIB, stream);
        sleep(rig, heap, KEEP);
        rig.sim.set("unreported", 12 * MIB);
        wake(rig, heap);
        finish(rig, [weights]);
    });
}
