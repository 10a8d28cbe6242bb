//! What sleep costs others, and over time.

use super::*;

/// Steps with weights, and activations of changing sizes, at a peak of 85% of 16 GiB.
fn train(rig: &Rig, heap: u64, stream: Stream) {
    let mut random = fastrand::Rng::with_seed(1);
    let weights: Vec<_> = (0..40).map(|_| rig.malloc_in(heap, 150 * MIB, stream)).collect();
    for _ in 0..4 {
        let layer = |_| {
            let scratch = rig.malloc_in(heap, random.u64(1..200) * MIB, stream);
            let saved = rig.malloc_in(heap, random.u64(100..160) * MIB, stream);
            rig.free(scratch, stream);
            saved
        };
        let saved: Vec<_> = (0..60).map(layer).collect();
        rig.free_all(saved.into_iter().rev(), stream);
    }
    rig.free_all(weights, stream);
}

#[test]
fn a_trainer_beside_a_sleeping_heap_costs_no_more_than_on_an_empty_device() {
    let calls = |sleeper: Option<&str>| {
        let outputs = Setup::pages().capacity(16 * GIB).label(sleeper).run(|rig| {
            let ([trainer], stream) = (rig.heaps(["default"]), rig.stream());
            let sleeper = sleeper.map(|name| rig.heaps([name])[0]);
            // Either way the default heap has its addresses already.
            rig.churn(30 * MIB, stream);
            rig.trim();
            if let Some(heap) = sleeper {
                (0..28).for_each(|_| _ = rig.malloc_in(heap, 512 * MIB, stream));
                sleep(rig, heap, DISCARD);
            }
            rig.sim.reset_counts();
            train(rig, trainer, stream);
            let counts = rig.sim.counts();
            assert!(counts.peak_held_bytes > 13 * GIB);
            println!("\ncalls {}", counts.memory_calls);
            sleeper.inspect(|&heap| wake(rig, heap));
        });
        let text = outputs.concat();
        let calls = text.lines().filter_map(|line| line.strip_prefix("calls ")?.parse().ok());
        calls.collect::<Vec<u64>>()
    };
    let [alone, other, own] = [None, Some("engine"), Some("default")].map(calls);
    assert_eq!(alone.len(), 2);
    for beside in [other, own] {
        assert!(
            beside.iter().zip(&alone).all(|(with, alone)| with <= alone),
            "{beside:?} {alone:?}"
        );
    }
}

#[test]
fn a_thousand_cycles_keep_addresses_handles_and_host_memory_flat() {
    setup().ordinary().run(|rig| {
        let ([heap, cache], stream) = (rig.heaps(["weights", "cache"]), rig.stream());
        let weights = [KIB, 30 * KIB].map(|size| Filled::new(rig, heap, size, stream));
        with_a_view(rig, cache, stream);
        let (replay, _) = rig.capture(stream, || rig.churn_in(cache, 2 * MIB, stream));
        let cycles = |count| {
            for cycle in 0..count {
                let dropped = rig.malloc_in(heap, 4 * KIB, stream);
                rig.pool.heap_sleep(heap, if cycle % 2 == 0 { KEEP } else { KEEP_BUFFER }).unwrap();
                rig.pool.heap_sleep(cache, DISCARD).unwrap();
                rig.free(dropped, stream);
                [heap, cache, 0]
                    .into_iter()
                    .for_each(|heap| _ = rig.churn_in(heap, 3 * MIB, stream));
                rig.pool.wake(0).unwrap();
                rig.launch(replay, stream);
            }
            rig.trim();
            let counts = rig.sim.counts();
            let driver = [counts.reserved_bytes, counts.handles, counts.mappings, counts.streams];
            ((driver, pinned(rig)), counts.events, host_bytes())
        };
        let (early, late) = (cycles(100), cycles(900));
        assert_eq!(early.0, late.0);
        // One node for each cycle would be more.
        assert!(late.1 <= early.1 && late.2 <= early.2 + 16 * KIB, "{early:?} {late:?}");
        weights.iter().for_each(|filled| filled.is_kept(rig, stream));
    });
}
