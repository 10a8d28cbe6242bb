//! Fails each driver call of a sleep and of a wake in turn: once, and from then on.

use super::*;
use crate::support::api::Outcome;

/// Two devices, with a view, a graph, a small block, idle memory and pending work.
struct Scene {
    heap: u64,
    streams: [Stream; 2],
    blocks: Vec<(Filled, Stream)>,
    replay: Replay,
}

impl Scene {
    fn new(rig: &Rig, streams @ [near, far]: [Stream; 2]) -> Self {
        let [heap] = rig.heaps(["weights"]);
        let [in_view, second, fourth] = with_a_view(rig, heap, near);
        let (replay, _) = rig.capture(near, || rig.churn_in(heap, 2 * MIB, near));
        let blocks = vec![
            (in_view, near),
            (Filled::new(rig, 0, KIB, near), near),
            (Filled::of(rig, rig.malloc(KIB, far), far), far),
        ];
        rig.free_all([second.block, fourth.block], near);
        Self { heap, streams, blocks, replay }
    }

    fn used_bytes(&self) -> u64 {
        self.blocks.iter().map(|(filled, _)| filled.block.size).sum()
    }

    fn is_whole(&self, rig: &Rig) {
        self.blocks.iter().for_each(|&(filled, stream)| filled.is_kept(rig, stream));
        rig.launch(self.replay, self.streams[0]);
    }

    fn end(self, rig: &Rig) {
        self.is_whole(rig);
        self.blocks.iter().for_each(|&(filled, stream)| rig.free(filled.block, stream));
        rig.discard(self.replay);
        rig.pool.heap_release(self.heap).unwrap();
        finish(rig, []);
    }
}

fn asleep(rig: &Rig) -> u64 {
    (0..2).map(|device| rig.pool.stats(device).unwrap().sleeping_bytes).sum()
}

/// `None` if the call ended before the fault could strike.
fn with_fault(
    rig: &Rig,
    fault: (&str, u64, u64, Error),
    call: impl Fn() -> Outcome,
) -> Option<Outcome> {
    let ((function, nth, times, error), context) = (fault, rig.cuda.current().unwrap());
    rig.sim.reset_counts();
    rig.sim.fail(function, nth, times, error);
    let outcome = call();
    rig.sim.clear_failures();
    let mode = rig.cuda.exchange_capture_mode(CaptureMode::Global).unwrap();
    assert!(mode == CaptureMode::Global || function == "cuThreadExchangeStreamCaptureMode");
    assert!(rig.cuda.current().unwrap() == context || function == "cuCtxPopCurrent");
    rig.cuda.set_current(context).unwrap();
    match &outcome {
        Err(failure) if error != Error::OUT_OF_MEMORY => {
            assert_eq!(failure.status, Status::DRIVER, "{failure:?}");
            failure.says(&[function]);
        }
        Err(failure) => assert_eq!(failure.status, Status::OUT_OF_MEMORY, "{failure:?}"),
        Ok(()) => {}
    }
    (rig.sim.counts().injected_failures > 0).then_some(outcome)
}

/// Gives `case` each fault, until it says that the function has no more calls.
fn sweep(expected: &[&str], case: impl Fn(&Rig, &Scene, (&str, u64, u64, Error)) -> bool) {
    for times in [1, FOREVER] {
        setup().ordinary().devices(2).label(times).run(|rig| {
            let streams = [0, 1].map(|device| rig.with_device(device, || rig.stream()));
            let run = |fault| {
                println!("{fault:?}");
                let scene = Scene::new(rig, streams);
                let has_struck = case(rig, &scene, fault);
                scene.end(rig);
                has_struck
            };
            // The stream for the copies is made only once, so it is first.
            run(("cuStreamCreate", 1, times, Error::UNKNOWN));
            run(("cuInit", 1, times, Error::UNKNOWN));
            let scene = Scene::new(rig, streams);
            rig.sim.reset_counts();
            rig.pool.sleep(-1, KEEP).and_then(|()| rig.pool.wake(-1)).unwrap();
            let called: Vec<_> =
                driver_functions().filter(|name| rig.sim.calls(name) > 0).collect();
            scene.end(rig);

            let allocating = ["cuMemCreate", "cuMemHostAlloc"].map(|it| (it, Error::OUT_OF_MEMORY));
            let mut struck = Vec::new();
            for (name, error) in called.into_iter().map(|it| (it, Error::UNKNOWN)).chain(allocating)
            {
                struck
                    .extend((1..).take_while(|&nth| run((name, nth, times, error))).map(|_| name));
            }
            assert!(expected.iter().all(|name| struck.contains(name)), "{struck:?}");
        });
    }
}

#[test]
fn a_failed_sleep_loses_nothing_and_can_be_repeated() {
    let expected = ["cuMemHostAlloc", "cuMemcpyDtoHAsync", "cuMemUnmap", "cuMemRelease"];
    sweep(&expected, |rig, scene, fault @ (_, _, times, _)| {
        let outcome = with_fault(rig, fault, || rig.pool.sleep(-1, KEEP));
        match &outcome {
            Some(Err(failure)) if failure.message.contains("left asleep") => {
                assert_eq!(times, FOREVER);
                rig.pool.wake(-1).unwrap();
            }
            Some(Err(_)) => {}
            _ => assert_eq!(asleep(rig), scene.used_bytes()),
        }
        if let Some(Err(_)) = outcome {
            assert_eq!(asleep(rig), 0);
            // An idle page that could not be given back is in no range of the snapshot.
            ["cuMemUnmap", "cuMemRelease"].contains(&fault.0).then(|| rig.trim());
            audit(rig);
            scene.is_whole(rig);
        }
        rig.pool.sleep(-1, KEEP).unwrap();
        assert_eq!(rig.sim.counts().held_bytes, 0);
        rig.pool.wake(-1).unwrap();
        outcome.is_some()
    });
}

#[test]
fn a_failed_wake_loses_nothing_and_can_be_repeated() {
    let expected =
        ["cuMemCreate", "cuMemMap", "cuMemSetAccess", "cuMemcpyHtoDAsync", "cuMemFreeHost"];
    sweep(&expected, |rig, scene, fault @ (_, _, times, _)| {
        rig.pool.sleep(-1, KEEP).unwrap();
        let outcome = with_fault(rig, fault, || rig.pool.wake(-1));
        if let Some(Err(_)) = outcome {
            assert_eq!(asleep(rig), scene.used_bytes());
            // What a driver that keeps failing would not take back goes in a trim.
            (times == FOREVER).then(|| rig.trim());
            assert_eq!(rig.sim.counts().held_bytes, 0);
            rig.pool.wake(-1).unwrap();
        }
        assert_eq!(asleep(rig), 0);
        audit(rig);
        outcome.is_some()
    });
}

#[test]
fn a_sleep_that_cannot_be_undone_says_so_and_a_wake_restores_every_byte() {
    setup().ordinary().devices(2).run(|rig| {
        let scene = Scene::new(rig, [0, 1].map(|device| rig.with_device(device, || rig.stream())));
        rig.sim.fail("cuMemHostAlloc", 3, 1, Error::OUT_OF_MEMORY);
        rig.sim.fail("cuMemMap", 1, FOREVER, Error::UNKNOWN);
        api::refused(rig.pool.sleep(-1, KEEP), Status::OUT_OF_MEMORY).says(&["left asleep"]);
        assert!(asleep(rig) > 0);
        rig.churn_in(scene.heap, 2 * MIB, scene.streams[0]);
        rig.pool.wake(-1).unwrap_err();
        rig.sim.clear_failures();
        rig.pool.wake(-1).unwrap();
        scene.end(rig);
    });
}
