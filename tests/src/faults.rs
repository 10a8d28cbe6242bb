//! Fails the Nth call of each driver function that the pool calls, for every N, while it grows,
//! moves, waits, captures and trims. The functions and their counts come from a run with no fault.

use std::cell::{Cell, RefCell};
use std::collections::BTreeMap;

use crate::support::api::Outcome;
use crate::support::*;

/// "function nth times code", or "count".
const FAULT: &str = "TEST_FAULT";

/// Those that can run out of memory by themselves.
const ALLOCATING: [&str; 6] = [
    "cuMemAddressReserve",
    "cuMemCreate",
    "cuMemMap",
    "cuMemSetAccess",
    "cuMemAlloc",
    "cuMemAllocManaged",
];

/// When one of these fails, what it should have given back may stay taken.
const RELEASING: [&str; 3] = ["cuMemUnmap", "cuMemRelease", "cuMemFree"];

struct Fault {
    function: String,
    /// Calls to go, the failing one included; 0 once it has struck.
    nth: Cell<u64>,
    times: u64,
    error: Error,
}

/// Makes pool calls with the fault armed, so the test's own driver calls neither fail nor count.
struct Caller {
    rig: &'static Rig,
    fault: Option<Fault>,
    counts: RefCell<BTreeMap<String, u64>>,
}

impl Caller {
    /// The call may fail only if the fault strikes, must then change no block, and must work when
    /// tried again.
    #[track_caller]
    fn call<T>(&self, call: impl Fn() -> Outcome<T>) -> T {
        let Rig { sim, cuda, .. } = self.rig;
        sim.reset_counts();
        let Some(fault) = &self.fault else {
            let value = call().unwrap();
            for function in sim.functions() {
                *self
                    .counts
                    .borrow_mut()
                    .entry(function.clone())
                    .or_default() += sim.calls(&function);
            }
            return value;
        };
        if fault.nth.get() == 0 {
            return call().unwrap();
        }

        let context = cuda.current().unwrap();
        sim.reset_counts();
        sim.fail(&fault.function, fault.nth.get(), fault.times, fault.error);
        let outcome = call();
        sim.clear_failures();
        fault
            .nth
            .set(fault.nth.get().saturating_sub(sim.calls(&fault.function)));
        assert_eq!(sim.counts().invalidated_captures, 0);

        let (now, mode) = (
            cuda.current().unwrap(),
            cuda.exchange_capture_mode(CaptureMode::Global).unwrap(),
        );
        assert!(now == context || fault.function == "cuCtxPopCurrent");
        assert!(
            mode == CaptureMode::Global || fault.function == "cuThreadExchangeStreamCaptureMode"
        );
        cuda.set_current(context).unwrap();

        outcome.unwrap_or_else(|failure| {
            assert_eq!(fault.nth.get(), 0, "{failure:?}");
            if failure.status != Status::OUT_OF_MEMORY || fault.error != Error::OUT_OF_MEMORY {
                assert_eq!(failure.status, Status::DRIVER, "{failure:?}");
                failure.says(&[&fault.function]);
            }
            call().expect("the retry works")
        })
    }

    #[track_caller]
    fn malloc(&self, size: u64, stream: Stream) -> Block {
        let block = self.call(|| self.rig.try_malloc(size, stream));
        self.rig.write(block, stream);
        block
    }

    #[track_caller]
    fn free(&self, block: Block, stream: Stream) {
        self.call(|| self.rig.pool.free(block.address, stream));
    }
}

fn workload(caller: &Caller) {
    let (rig, pool) = (caller.rig, &caller.rig.pool);
    let [one, other, captured] = [(); 3].map(|()| rig.plain_stream());
    let peer = rig.with_device(1, || rig.plain_stream());
    let registered = if rig.registered {
        vec![one, other, Stream::NULL]
    } else {
        vec![]
    };
    for &stream in &registered {
        caller.call(|| pool.register(stream));
    }

    // Grow, with a live block that must come through it all.
    let small = caller.malloc(KIB, Stream::NULL);
    let [left, live, right] = [2 * PAGE, PAGE, 2 * PAGE].map(|size| caller.malloc(size, one));
    rig.mark(live, 1, one);
    caller.call(|| pool.enable_peer(0, 1));

    // Move pages of two busy streams to a third.
    caller.free(left, one);
    rig.order(other, one);
    rig.write(right, other);
    caller.free(right, other);
    let gathered = caller.malloc(5 * PAGE, Stream::NULL);

    // Block the host on a recorded stream.
    rig.order(peer, Stream::NULL);
    rig.read(gathered, peer);
    caller.call(|| pool.record_stream(gathered.address, peer));
    caller.free(gathered, Stream::NULL);
    let sync = caller.call(|| rig.try_malloc_ex(3 * PAGE, one, rig.options().sync()));
    rig.write(sync, captured);

    let (replay, ()) = rig.capture(captured, || {
        rig.read(sync, captured);
        caller.free(sync, captured);
        caller.free(caller.malloc(PAGE, captured), captured);
    });
    caller.free(caller.malloc(PAGE, other), other);
    caller.call(|| pool.trim(0, 0));
    rig.launch(replay, captured);
    rig.discard(replay);

    rig.expect(live, 1, one);
    rig.order(peer, one);
    rig.read(live, peer);
    caller.free(live, peer);
    for &stream in &registered {
        caller.call(|| pool.unregister(stream));
    }
    caller.call(|| pool.free_sync(small.address));
    rig.sim.wait_callbacks();
    caller.call(|| pool.set_limit(0, PAGE));
}

fn run_case(rig: &'static Rig, text: &str) {
    let fault = match text.split(' ').collect::<Vec<_>>()[..] {
        [function, nth, times, code] => Some(Fault {
            function: function.into(),
            nth: Cell::new(nth.parse().unwrap()),
            times: times.parse().unwrap(),
            error: Error(code.parse().unwrap()),
        }),
        _ => None,
    };
    let caller = Caller {
        rig,
        fault,
        counts: RefCell::default(),
    };
    workload(&caller);
    for (function, count) in caller.counts.take() {
        println!("\ncalls {function} {count}");
    }

    let Some(fault) = caller.fault else {
        return rig.assert_nothing_leaks();
    };
    assert_eq!(fault.nth.get(), 0, "the fault never struck");
    if !RELEASING.contains(&&*fault.function) {
        rig.assert_nothing_leaks();
        assert_eq!(rig.sim.counts().user_objects, 0);
    }
}

fn sweep(setup: Setup) {
    let setup = setup.devices(2).capacity(7 * PAGE).bytes();
    let with = |fault: &str| setup.clone().env(FAULT, fault);
    if let Ok(fault) = std::env::var(FAULT) {
        with(&fault).run(|rig| run_case(rig, &fault));
    }

    let counts = with("count").run(|_| {}).concat();
    let (mut cases, mut failures) = (0, BTreeMap::new());
    for line in counts
        .lines()
        .filter_map(|line| line.strip_prefix("calls "))
    {
        let (function, count) = line.split_once(' ').unwrap();
        // A call that keeps failing also fails the pool's attempt to undo or to try again.
        let mut faults = vec![(1, Error::UNKNOWN)];
        if function.starts_with("cuMem") || function.starts_with("cuEvent") {
            faults.push((FOREVER, Error::UNKNOWN));
        }
        if ALLOCATING.contains(&function) {
            faults.extend([(1, Error::OUT_OF_MEMORY), (FOREVER, Error::OUT_OF_MEMORY)]);
        }
        for nth in 1..=count.parse().unwrap() {
            for &(times, Error(code)) in &faults {
                cases += 1;
                with(&format!("{function} {nth} {times} {code}")).judge(
                    |_| {},
                    |name, ended| {
                        if !ended.passed() {
                            failures
                                .entry(function)
                                .or_insert(format!("{name}\n{}", ended.output));
                        }
                    },
                );
            }
        }
    }
    println!("{cases} cases");
    assert!(cases > 100);
    assert!(
        failures.is_empty(),
        "{}",
        failures.into_values().collect::<String>()
    );
}

macro_rules! sweeps {
    ($($name:ident: $backend:ident $streams:ident,)*) => {$(
        #[test]
        fn $name() {
            sweep(Setup::on(&[Backend::$backend]).$streams());
        }
    )*};
}

sweeps! {
    on_pages_and_ordinary_streams: Pages ordinary,
    on_pages_and_registered_streams: Pages registered,
    on_slabs_and_ordinary_streams: Slabs ordinary,
    on_managed_slabs_and_registered_streams: Managed registered,
    on_fixed_blocks_and_registered_streams: Fixed registered,
}

#[test]
fn an_error_code_from_a_newer_driver_is_reported_by_its_number() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        rig.churn(PAGE, stream);
        for code in [226, 12345, -1] {
            rig.sim.fail("cuMemCreate", 1, FOREVER, Error(code));
            api::refused(rig.try_malloc(2 * PAGE, stream), Status::DRIVER)
                .says(&["cuMemCreate", &code.to_string()]);
            rig.sim.clear_failures();
        }
        assert_eq!(rig.stats().failures, 3);
    });
}
