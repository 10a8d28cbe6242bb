//! Helgrind's check that no two locks are ever taken in both orders. It finds a deadlock that a
//! run could have had, not only one that it had. It needs the library built with `check`.

use crate::random;
use crate::support::*;

#[allow(dead_code)]
#[path = "../../../src/sync.rs"]
mod sync;

const HELGRIND: &[&str] = &[
    "valgrind",
    "--tool=helgrind",
    "--history-level=none",
    "--fair-sched=yes",
    "--stats=yes",
    "--error-exitcode=1",
    concat!("--suppressions=", env!("CARGO_MANIFEST_DIR"), "/helgrind.supp"),
];

#[test]
#[ignore = "make test-checked"]
fn no_two_locks_are_taken_in_both_orders() {
    let base = Setup::pages().registered().env("VMMPOOL_MAX_IDLE", "10%").under(HELGRIND);
    let outputs = random::setup(random::with_heaps(base), 1).run(|rig| {
        random::exercise(rig, 1, 3, 3000);
        rig.churn(PAGE, Stream::NULL);
        rig.cuda.primary_reset(1).unwrap();
        rig.with_device(1, || rig.churn(PAGE, Stream::NULL));
    });
    for output in outputs {
        let (_, count) = output.split_once("   locks: ").expect(&output);
        let count: u64 = count.split_whitespace().next().unwrap().replace(',', "").parse().unwrap();
        assert!(count > 50_000, "helgrind saw {count} locks: is this the `check` build?");
    }
}

#[test]
#[ignore = "make test-checked"]
fn an_inversion_that_did_not_deadlock_is_reported() {
    let invert = |_| {
        static LOCKS: [sync::Lock<()>; 2] = [sync::Lock::new(()), sync::Lock::new(())];
        for [first, second] in [[0, 1], [1, 0]] {
            on_new_thread(|| drop((LOCKS[first].lock(), LOCKS[second].lock())));
        }
    };
    Setup::pages().cold().under(HELGRIND).judge(invert, |_, ended| {
        assert!(!ended.passed() && ended.output.contains("lock order"), "{}", ended.output);
    });
}
