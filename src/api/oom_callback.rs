//! The caller's out-of-memory callback.
//!
//! Invariant: it runs with no lock held, in the caller's own context.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use crate::abi::{POOL_ERROR_OUT_OF_MEMORY, pool_oom_callback_t};
use crate::device::Device;
use crate::error::{Error, Result};
use crate::process;

const MOST_CALLBACKS: usize = 16;

/// What one call has asked of the callback so far.
#[derive(Default)]
pub(super) struct Callbacks {
    made: usize,
    frees_seen: Option<u64>,
}

impl Callbacks {
    /// Whether to try again after `error`. The callback is asked for as long as blocks get freed.
    pub fn ask_for_retry(&mut self, error: &Error, device: &Device, size: u64) -> bool {
        let frees = Some(device.counts().frees);
        self.made += 1;
        error.status() == POOL_ERROR_OUT_OF_MEMORY
            && self.made <= MOST_CALLBACKS
            && std::mem::replace(&mut self.frees_seen, frees) != frees
            && call_back(device.number, size)
    }
}

struct Callback {
    function: unsafe extern "C" fn(c_int, usize, *mut c_void) -> c_int,
    user: *mut c_void,
}

/// Leaked when replaced. Setting one is not a first use, so it may take no lock that a fork
/// could inherit.
static CALLBACK: AtomicPtr<Callback> = AtomicPtr::new(std::ptr::null_mut());

thread_local! {
    static IN_CALLBACK: Cell<bool> = const { Cell::new(false) };
}

pub fn set_oom_callback(function: pool_oom_callback_t, user: *mut c_void) -> Result<()> {
    process::started()?;
    let callback = function.map(|function| Box::into_raw(Box::new(Callback { function, user })));
    CALLBACK.store(callback.unwrap_or(std::ptr::null_mut()), Ordering::Release);
    Ok(())
}

/// Whether the caller's callback asks for another try.
fn call_back(device: i32, size: u64) -> bool {
    // SAFETY: it is NULL or leaked.
    let Some(callback) = (unsafe { CALLBACK.load(Ordering::Acquire).as_ref() }) else {
        return false;
    };
    if IN_CALLBACK.replace(true) {
        return false;
    }
    // SAFETY: whoever set the callback keeps it valid.
    let retry = unsafe { (callback.function)(device, size as usize, callback.user) };
    IN_CALLBACK.set(false);
    retry != 0
}
