//! Calls that are made to fail, or are held open.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::sync::{Condvar, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use crate::error::{Code, Result};

/// Stands for every function.
pub const ANY: &str = "*";

pub static INJECTED: AtomicU64 = AtomicU64::new(0);

struct Failure {
    function: &'static str,
    /// Calls to let through first.
    skip: u64,
    times: u64,
    code: Code,
}

struct Hold {
    id: u64,
    function: &'static str,
    /// Calls still to be caught.
    calls: u64,
    has_caught: bool,
}

struct Faults {
    failures: Vec<Failure>,
    holds: Vec<Hold>,
    holds_made: u64,
}

static FAULTS: Mutex<Faults> =
    Mutex::new(Faults { failures: Vec::new(), holds: Vec::new(), holds_made: 0 });
static CHANGED: Condvar = Condvar::new();
/// Lets calls skip the lock while there is no fault.
static ARMED: AtomicBool = AtomicBool::new(false);

fn lock() -> MutexGuard<'static, Faults> {
    FAULTS.lock().unwrap_or_else(PoisonError::into_inner)
}

fn change(edit: impl FnOnce(&mut Faults)) {
    let mut faults = lock();
    edit(&mut faults);
    faults.rearm();
    CHANGED.notify_all();
}

impl Faults {
    fn rearm(&self) {
        ARMED.store(!self.failures.is_empty() || !self.holds.is_empty(), SeqCst);
    }
}

#[inline]
pub fn is_armed() -> bool {
    ARMED.load(SeqCst)
}

/// Holds this call if that is asked for, and then says whether it is to fail.
pub fn apply(function: &str) -> Result {
    let is_meant = |pattern: &str| pattern == ANY || pattern == function;
    let mut faults = lock();
    if let Some(hold) =
        faults.holds.iter_mut().find(|hold| hold.calls > 0 && is_meant(hold.function))
    {
        hold.calls -= 1;
        hold.has_caught = true;
        let id = hold.id;
        CHANGED.notify_all();
        faults = CHANGED
            .wait_while(faults, |faults| faults.holds.iter().any(|hold| hold.id == id))
            .unwrap_or_else(PoisonError::into_inner);
    }

    let mut result = Ok(());
    for failure in faults.failures.iter_mut().filter(|failure| is_meant(failure.function)) {
        if failure.skip > 0 {
            failure.skip -= 1;
        } else {
            failure.times -= 1;
            result = result.and(Err(failure.code));
        }
    }
    if result.is_err() {
        INJECTED.fetch_add(1, SeqCst);
        faults.failures.retain(|failure| failure.times > 0);
        faults.rearm();
    }
    result
}

pub fn fail(function: &'static str, nth: u64, times: u64, code: i32) {
    if nth == 0 || times == 0 || code == 0 {
        stop!("a failure of {function} needs a call number, a count and a code that are not 0");
    }
    change(|faults| {
        faults.failures.push(Failure { function, skip: nth - 1, times, code: Code(code) })
    });
}

pub fn clear_failures() {
    change(|faults| faults.failures.clear());
}

pub fn hold(function: &'static str, calls: u64) {
    change(|faults| {
        faults.holds_made += 1;
        faults.holds.push(Hold { id: faults.holds_made, function, calls, has_caught: false });
    });
}

pub fn wait_held(function: &str, timeout: Duration) -> bool {
    let is_empty = |faults: &mut Faults| {
        !faults.holds.iter().any(|hold| hold.function == function && hold.has_caught)
    };
    let waited = CHANGED.wait_timeout_while(lock(), timeout, is_empty);
    !waited.unwrap_or_else(PoisonError::into_inner).1.timed_out()
}

pub fn release(function: &str) {
    change(|faults| faults.holds.retain(|hold| hold.function != function));
}
