//! File descriptors that neither a forked child nor a new program inherits.
//!
//! A child that kept a socket would keep a lease alive, or hide an exporter's death, and one that kept
//! a page would keep its memory. Invariant: a descriptor is opened and closed with forks locked out.

use std::cell::Cell;
use std::collections::BTreeSet;
use std::mem::ManuallyDrop;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::sync::{Mutex, MutexGuard, Once, PoisonError};

use rustix::io::{FdFlags, fcntl_setfd};

type Open = MutexGuard<'static, BTreeSet<RawFd>>;

static OPEN: Mutex<BTreeSet<RawFd>> = Mutex::new(BTreeSet::new());

thread_local! {
    /// The lock, while this thread forks. It has no destructor, so a fork works in one.
    static FORKING: Cell<Option<ManuallyDrop<Open>>> = const { Cell::new(None) };
}

fn lock() -> Open {
    OPEN.lock().unwrap_or_else(PoisonError::into_inner)
}

extern "C" fn before_fork() {
    FORKING.set(Some(ManuallyDrop::new(lock())));
}

extern "C" fn in_parent() {
    drop(FORKING.take().map(ManuallyDrop::into_inner));
}

/// The child is refused every call, so it never uses their `Descriptor`s.
extern "C" fn in_child() {
    let Some(mut open) = FORKING.take().map(ManuallyDrop::into_inner) else { return };
    // Freeing the set is not safe in every child.
    for &descriptor in ManuallyDrop::new(std::mem::take(&mut *open)).iter() {
        // SAFETY: it is open, and nothing else in the child will close it.
        unsafe { libc::close(descriptor) };
    }
}

pub struct Descriptor(ManuallyDrop<OwnedFd>);

impl Descriptor {
    /// `open` must not wait for another process.
    pub fn open<E>(open: impl FnOnce() -> Result<OwnedFd, E>) -> Result<Self, E> {
        let mut opened = Self::open_several(|| Ok(vec![open()?]))?;
        Ok(opened.remove(0))
    }

    pub fn open_several<E>(open: impl FnOnce() -> Result<Vec<OwnedFd>, E>) -> Result<Vec<Self>, E> {
        static WATCHING: Once = Once::new();
        // SAFETY: the library is never unloaded.
        WATCHING.call_once(|| unsafe {
            libc::pthread_atfork(Some(before_fork), Some(in_parent), Some(in_child));
        });
        let mut known = lock();
        let keep = |descriptor: OwnedFd| {
            // It fails only for a descriptor that is not open.
            let _ = fcntl_setfd(&descriptor, FdFlags::CLOEXEC);
            known.insert(descriptor.as_raw_fd());
            Self(ManuallyDrop::new(descriptor))
        };
        Ok(open()?.into_iter().map(keep).collect())
    }
}

impl AsFd for Descriptor {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

impl Drop for Descriptor {
    fn drop(&mut self) {
        let mut known = lock();
        known.remove(&self.0.as_raw_fd());
        // SAFETY: it is not used again.
        unsafe { ManuallyDrop::drop(&mut self.0) };
    }
}
