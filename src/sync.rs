//! The library's one kind of lock.
//!
//! Locks are taken in this order, and never the other way:
//!
//! 1. a pool's pages, or the lock on registering: held over driver calls, so no warm call takes it;
//! 2. a pool's state: never held over a driver call;
//! 3. the table of timelines: never held over a driver call;
//! 4. one timeline: held over its own event record;
//! 5. a context's spare events.
//!
//! None is held while the host waits for an event or a context, or while a callback runs.

use std::sync::{Mutex, TryLockError};

pub use std::sync::MutexGuard as Guard;

#[derive(Default)]
pub struct Lock<T>(Mutex<T>);

/// What unwinds out of a lock that a panic has left in an unknown state.
pub struct Poisoned;

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline]
    pub fn lock(&self) -> Guard<'_, T> {
        self.0.lock().unwrap_or_else(|_| refuse())
    }

    pub fn try_lock(&self) -> Option<Guard<'_, T>> {
        match self.0.try_lock() {
            Ok(guard) => Some(guard),
            Err(TryLockError::WouldBlock) => None,
            Err(TryLockError::Poisoned(_)) => refuse(),
        }
    }
}

#[cold]
fn refuse() -> ! {
    std::panic::resume_unwind(Box::new(Poisoned))
}
