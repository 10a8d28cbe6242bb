//! The driver's objects, behind one lock.

mod callbacks;
mod capture;
mod contexts;
mod events;
mod graphs;
mod interprocess;
mod streams;
mod work;

use std::sync::{Condvar, LazyLock, Mutex, MutexGuard, PoisonError};

pub use callbacks::{Callback, wait_for_callbacks};
pub use contexts::{ContextKind, context_handle, device_index};
pub use work::Work;

use crate::entry::process;
use crate::memory::Memory;
use crate::slots::Slots;
use crate::time::{Clock, Timelines};

#[derive(Default)]
pub struct Tally {
    pub synchronizations: u64,
    pub stalls: u64,
    pub invalidated_captures: u64,
    pub event_us: f64,
}

#[derive(Default)]
pub struct Driver {
    pub time: Timelines,
    pub memory: Memory,
    pub tally: Tally,
    pub contexts: Vec<contexts::Context>,
    pub streams: streams::Streams,
    pub events: Slots<events::Event>,
    pub objects: Slots<graphs::UserObject>,
    pub callbacks: callbacks::Callbacks,
    captures: Vec<capture::Capture>,
    graphs: Slots<graphs::Graph>,
    executables: Slots<graphs::Executable>,
    ties: Vec<interprocess::Tie>,
    /// The last id given to a context, a stream or a capture.
    last_id: u64,
}

pub type Locked = MutexGuard<'static, Driver>;

static DRIVER: LazyLock<Mutex<Driver>> = LazyLock::new(Mutex::default);
/// Signalled when a callback becomes due, and when one returns.
static CALLBACK_NEWS: Condvar = Condvar::new();

pub fn lock() -> Locked {
    if process::is_forked() {
        return DRIVER.try_lock().unwrap_or_else(|_| {
            stop!("a control was used in a child forked in the middle of a call")
        });
    }
    DRIVER.lock().unwrap_or_else(PoisonError::into_inner)
}

fn wait_for_news(driver: Locked) -> Locked {
    CALLBACK_NEWS.wait(driver).unwrap_or_else(PoisonError::into_inner)
}

/// The host waits for work. Only a host function can make that take time, and then the lock is
/// let go meanwhile.
pub fn wait(mut driver: Locked, clock: &Clock) -> Locked {
    clock.finish(&mut driver.time);
    driver.wake_callbacks();
    while !clock.query(&mut driver.time) {
        driver = wait_for_news(driver);
    }
    driver.exchange_progress();
    driver
}

/// A wait that is counted.
pub fn synchronize(mut driver: Locked, clock: &Clock) -> Locked {
    driver.tally.synchronizations += 1;
    driver.tally.stalls += u64::from(!clock.is_complete(&driver.time));
    wait(driver, clock)
}

impl Driver {
    fn new_id(&mut self) -> u64 {
        self.last_id += 1;
        self.last_id
    }
}
