//! The library's one kind of lock.
//!
//! Locks are taken in this order, and never the other way. Those of `torch`, `sharing` and `api` come before them all.
//!
//! 1. a device's page supply;
//! 2. a block's export; the registrations, or the device fences and then the captures' watchers;
//! 3. a device's state, or its cache for `cudaMalloc`;
//! 4. one heap; or several, by address, for the holder of the device's state;
//! 5. the table of timelines, the index of pointers, the stale addresses or the finished tensors;
//! 6. one timeline, or the writers of a `SortedMap`;
//! 7. a device's spare events.
//!
//! Only the first two, and a timeline's for its own event record, are held over driver calls. None
//! is held while the host waits for an event or a context, or while a caller's callback runs, but
//! for the lock on device fences: before CUDA 12.5 such a fence is a wait. And a sleep or a
//! wake holds page supplies, by device, while it waits for its own copies, which depend on nothing else.

#[cfg(not(feature = "check"))]
use std::sync::Mutex;
#[cfg(not(feature = "check"))]
pub use std::sync::MutexGuard as Guard;
use std::sync::TryLockError;

#[cfg(feature = "check")]
pub use visible_to_helgrind::Guard;
#[cfg(feature = "check")]
use visible_to_helgrind::Mutex;

#[derive(Default)]
pub struct Lock<T>(Mutex<T>);

/// What unwinds out of a lock that a panic has left in an unknown state.
pub struct Poisoned;

impl<T> Lock<T> {
    pub const fn new(value: T) -> Self {
        Self(Mutex::new(value))
    }

    #[inline(always)]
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

/// Helgrind knows only pthread's locks, so here each lock also takes one of those. That lets it
/// check the order above.
#[cfg(feature = "check")]
mod visible_to_helgrind {
    use std::cell::UnsafeCell;
    use std::ops::{Deref, DerefMut};
    use std::sync::{MutexGuard, PoisonError, TryLockError};

    struct PthreadMutex(UnsafeCell<libc::pthread_mutex_t>);

    // SAFETY: it is a mutex.
    unsafe impl Sync for PthreadMutex {}

    pub struct Mutex<T>(std::sync::Mutex<T>, PthreadMutex);

    pub struct Guard<'a, T>(MutexGuard<'a, T>, &'a PthreadMutex);

    impl<T> Mutex<T> {
        pub const fn new(value: T) -> Self {
            let lock_shadow = PthreadMutex(UnsafeCell::new(libc::PTHREAD_MUTEX_INITIALIZER));
            Self(std::sync::Mutex::new(value), lock_shadow)
        }

        pub fn lock(&self) -> Result<Guard<'_, T>, PoisonError<MutexGuard<'_, T>>> {
            self.0.lock().map(|guard| self.lock_shadow(guard))
        }

        pub fn try_lock(&self) -> Result<Guard<'_, T>, TryLockError<MutexGuard<'_, T>>> {
            self.0.try_lock().map(|guard| self.lock_shadow(guard))
        }

        fn lock_shadow<'a>(&'a self, guard: MutexGuard<'a, T>) -> Guard<'a, T> {
            // SAFETY: it is initialized, and cannot move while the guard borrows it.
            unsafe { libc::pthread_mutex_lock(self.1.0.get()) };
            Guard(guard, &self.1)
        }
    }

    impl<T: Default> Default for Mutex<T> {
        fn default() -> Self {
            Self::new(T::default())
        }
    }

    impl<T> Drop for Guard<'_, T> {
        fn drop(&mut self) {
            // SAFETY: this thread locked it, as a guard cannot be sent.
            unsafe { libc::pthread_mutex_unlock(self.1.0.get()) };
        }
    }

    impl<T> Deref for Guard<'_, T> {
        type Target = T;

        fn deref(&self) -> &T {
            &self.0
        }
    }

    impl<T> DerefMut for Guard<'_, T> {
        fn deref_mut(&mut self) -> &mut T {
            &mut self.0
        }
    }
}

/// Tells living threads apart.
pub fn this_thread() -> usize {
    // SAFETY: no arguments, and no failure.
    unsafe { libc::pthread_self() as usize }
}
