//! Fails the Nth call of each driver function that the pool calls, for every N, while it grows,
//! makes views, waits, captures and trims. The functions and their counts come from a run with no fault.

mod sharing;
mod sleep;
mod workloads;

use std::cell::{Cell, RefCell};
use std::collections::{BTreeMap, BTreeSet};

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
const RELEASING: [&str; 4] = ["cuMemUnmap", "cuMemRelease", "cuMemFree", "cuUserObjectRelease"];

struct Fault {
    function: String,
    /// Calls to go, the failing one included; 0 once it has struck.
    nth: Cell<u64>,
    times: u64,
    error: Error,
}

/// Makes pool calls with the fault armed, so the test's own driver calls neither fail nor count.
pub struct Caller {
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
                *self.counts.borrow_mut().entry(function.clone()).or_default() +=
                    sim.calls(&function);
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
        fault.nth.set(fault.nth.get().saturating_sub(sim.calls(&fault.function)));
        assert_eq!(sim.counts().invalidated_captures, 0);

        let (now, mode) =
            (cuda.current().unwrap(), cuda.exchange_capture_mode(CaptureMode::Global).unwrap());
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

/// A workload, and which of its calls are made to fail.
struct Sweep {
    name: &'static str,
    setup: Setup,
    workload: fn(&Caller),
    /// Empty for all of them.
    only: &'static [&'static str],
    /// Whether the pool can try a failed release again, so that even then nothing leaks.
    releases_again: bool,
}

impl Sweep {
    fn everyday(setup: Setup) -> Self {
        Self {
            name: "everyday",
            setup: setup.devices(2).capacity(7 * PAGE).bytes(),
            workload: workloads::everyday,
            only: &[],
            releases_again: true,
        }
    }

    fn rare() -> Self {
        Self {
            name: "rare",
            setup: Setup::pages().ordinary().env("VMMPOOL_RESERVATION_SIZE", 2 * PAGE),
            workload: workloads::rare,
            only: &[],
            releases_again: false,
        }
    }

    fn stream_bound(setup: Setup) -> Self {
        Self { name: "stream-bound", workload: workloads::stream_bound, ..Self::everyday(setup) }
    }

    fn heaps(setup: Setup) -> Self {
        Self { name: "heaps", workload: workloads::heaps, ..Self::everyday(setup) }
    }

    fn graph_heap(setup: Setup) -> Self {
        Self { name: "graph heap", workload: workloads::graph_heap, ..Self::everyday(setup) }
    }

    fn sharing(name: &'static str, backend: Backend, workload: fn(&Caller)) -> Self {
        Self { name, workload, ..Self::everyday(on(backend).ordinary().even_pages()) }
    }

    fn sleeping(setup: Setup) -> Self {
        let (workload, only) = (sleep::workload, sleep::COPYING);
        Self { name: "sleeping", workload, only, ..Self::everyday(setup) }
    }

    fn trading() -> Self {
        let setup = Setup::pages().registered().capacity(16 * GIB).bytes();
        Self {
            name: "trading",
            setup,
            workload: workloads::trading,
            only: &[],
            releases_again: true,
        }
    }

    fn replacing() -> Self {
        Self {
            name: "replacing",
            setup: Setup::pages().ordinary().capacity(16 * PAGE),
            workload: workloads::replacing,
            only: &[
                "cuPointerGetAttribute",
                "cuMemAlloc",
                "cuMemFree",
                "cuCtxRecordEvent",
                "cuEventSynchronize",
            ],
            releases_again: true,
        }
    }

    fn cleaning_up() -> Self {
        Self {
            name: "cleaning up",
            setup: Setup::pages().ordinary(),
            workload: workloads::cleaning_up,
            only: workloads::CLEANING_UP,
            releases_again: false,
        }
    }

    fn with(&self, fault: &str) -> Setup {
        self.setup.clone().label(self.name).env(FAULT, fault)
    }

    fn run_case(&self, rig: &'static Rig, text: &str) {
        let fault = match text.split(' ').collect::<Vec<_>>()[..] {
            [function, nth, times, code] => Some(Fault {
                function: function.into(),
                nth: Cell::new(nth.parse().unwrap()),
                times: times.parse().unwrap(),
                error: Error(code.parse().unwrap()),
            }),
            _ => None,
        };
        let caller = Caller { rig, fault, counts: RefCell::default() };
        (self.workload)(&caller);
        for (function, count) in caller.counts.take() {
            println!("\ncalls {function} {count}");
        }

        let Some(fault) = caller.fault else {
            return rig.assert_nothing_leaks();
        };
        assert_eq!(fault.nth.get(), 0, "the fault never struck");
        if self.releases_again || !RELEASING.contains(&&*fault.function) {
            rig.assert_nothing_leaks();
            rig.sim.wait_callbacks();
            let unreleased = u64::from(fault.function == "cuUserObjectRelease");
            assert!(rig.sim.counts().user_objects <= unreleased);
        }
    }

    /// How often a run with no fault calls each function that is to fail.
    fn counts(&self) -> BTreeMap<String, u64> {
        let output = self.with("count").run(|rig| self.run_case(rig, "count")).concat();
        output
            .lines()
            .filter_map(|line| line.strip_prefix("calls ")?.split_once(' '))
            .filter(|(function, _)| self.only.is_empty() || self.only.contains(function))
            .map(|(function, count)| (function.to_owned(), count.parse().unwrap()))
            .filter(|&(_, count)| count > 0)
            .collect()
    }

    fn run(&self) {
        if let Ok(fault) = std::env::var(FAULT) {
            self.with(&fault).run(|rig| self.run_case(rig, &fault));
        }
        let (mut cases, mut failures) = (0, BTreeMap::new());
        for (function, count) in self.counts() {
            // A call that keeps failing also fails the pool's attempt to undo or to try again.
            let mut faults = vec![(1, Error::UNKNOWN)];
            if function.starts_with("cuMem") || function.starts_with("cuEvent") {
                faults.push((FOREVER, Error::UNKNOWN));
            }
            if ALLOCATING.contains(&&*function) {
                faults.extend([(1, Error::OUT_OF_MEMORY), (FOREVER, Error::OUT_OF_MEMORY)]);
            }
            for nth in 1..=count {
                for &(times, Error(code)) in &faults {
                    cases += 1;
                    let setup = self.with(&format!("{function} {nth} {times} {code}"));
                    setup.judge(
                        |_| {},
                        |name, ended| {
                            if !ended.passed() {
                                let report = format!("{name}\n{}", ended.output);
                                failures.entry(function.clone()).or_insert(report);
                            }
                        },
                    );
                }
            }
        }
        println!("{cases} cases");
        assert!(cases > 0);
        assert!(failures.is_empty(), "{}", failures.into_values().collect::<String>());
    }
}

macro_rules! sweeps {
    ($($name:ident: $sweep:expr,)*) => {
        $(
            #[test]
            fn $name() {
                $sweep.run();
            }
        )*

        fn all_sweeps() -> Vec<Sweep> {
            vec![$($sweep),*]
        }
    };
}

fn on(backend: Backend) -> Setup {
    Setup::on(&[backend])
}

sweeps! {
    on_pages_and_ordinary_streams: Sweep::everyday(on(Backend::Pages).ordinary()),
    on_pages_and_registered_streams: Sweep::everyday(on(Backend::Pages).registered()),
    on_slabs_and_ordinary_streams: Sweep::everyday(on(Backend::Slabs).ordinary()),
    on_managed_slabs_and_registered_streams: Sweep::everyday(on(Backend::Managed).registered()),
    on_fixed_blocks_and_registered_streams: Sweep::everyday(on(Backend::Fixed).registered()),
    on_stream_bound_blocks: Sweep::stream_bound(on(Backend::Pages).registered()),
    on_stream_bound_blocks_and_an_old_driver: Sweep::stream_bound(on(Backend::Managed).ordinary().old_driver()),
    between_heaps: Sweep::heaps(on(Backend::Pages).registered()),
    between_heaps_on_slabs: Sweep::heaps(on(Backend::Managed).ordinary()),
    in_a_graph_heap: Sweep::graph_heap(on(Backend::Pages).registered().even_pages()),
    while_exporting_pages: Sweep::sharing("exporting", Backend::Pages, sharing::exporting),
    while_exporting_a_slab: Sweep::sharing("exporting", Backend::Fixed, sharing::exporting),
    while_importing_pages: Sweep::sharing("importing", Backend::Pages, sharing::importing),
    while_importing_a_slab: Sweep::sharing("importing", Backend::Fixed, sharing::importing),
    on_the_network_kind: Sweep::sharing("network", Backend::Network, sharing::network),
    while_sleeping: Sweep::sleeping(on(Backend::Pages).ordinary()),
    while_trading: Sweep::trading(),
    in_a_replaced_malloc: Sweep::replacing(),
    on_rare_paths: Sweep::rare(),
    while_cleaning_up: Sweep::cleaning_up(),
}

#[test]
fn every_driver_function_that_the_pool_can_call_is_swept() {
    let swept: Vec<_> = all_sweeps().iter().flat_map(|sweep| sweep.counts().into_keys()).collect();
    let table = driver_functions().map(str::to_owned);
    assert_eq!(BTreeSet::from_iter(swept), BTreeSet::from_iter(table));
}

#[test]
fn an_error_code_from_a_newer_driver_is_reported_by_its_number() {
    Setup::pages().run(|rig| {
        let stream = rig.stream();
        rig.churn(PAGE, stream);
        for code in [226, 12345, -1] {
            rig.sim.fail("cuMemGetInfo", 1, FOREVER, Error(code));
            api::refused(rig.try_malloc(2 * PAGE, stream), Status::DRIVER)
                .says(&["cuMemGetInfo", &code.to_string()]);
            rig.sim.clear_failures();
        }
        assert_eq!(rig.stats().failures, 3);
    });
}
