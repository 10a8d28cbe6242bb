//! Driver calls that fail at random, in the cases that ask for it.

use super::Worker;
use crate::support::api::Outcome;
use crate::support::*;

impl Worker<'_> {
    /// Makes a pool call, in which some of the driver's functions may each fail once. Says whether one did.
    pub(super) fn with_faults<T>(&mut self, call: impl Fn() -> Outcome<T>) -> (Outcome<T>, bool) {
        let Rig { sim, cuda, .. } = self.rig;
        if !self.world.has_faults || self.capturing || self.random.u8(..8) != 0 {
            return (call(), false);
        }
        let (context, before) = (cuda.current().unwrap(), sim.counts().injected_failures);
        let share = self.random.u8(3..30);
        for function in driver_functions() {
            if self.random.u8(..share) == 0 {
                let is_full = function == "cuMemCreate" && self.random.bool();
                let error = if is_full { Error::OUT_OF_MEMORY } else { Error::UNKNOWN };
                sim.fail(function, self.random.u64(1..4), 1, error);
            }
        }
        let outcome = call();
        sim.clear_failures();
        // Either of these may be the call that failed to undo itself.
        cuda.exchange_capture_mode(CaptureMode::Global).unwrap();
        cuda.set_current(context).unwrap();
        (outcome, sim.counts().injected_failures > before)
    }

    /// A call that a fault has stopped must work when it is tried again.
    pub(super) fn retrying(&mut self, call: impl Fn() -> Outcome) {
        match self.with_faults(&call) {
            (Err(_), true) => call().expect("the retry works"),
            (outcome, _) => outcome.unwrap(),
        }
    }
}
