//! Allocating: the short way for a registered stream, the long way, and the callback.

use std::cell::Cell;
use std::ffi::{c_int, c_void};
use std::sync::atomic::{AtomicPtr, Ordering};

use super::{Options, janitor};
use crate::driver::{Context, Current, Stream};
use crate::error::{Error, Result};
use crate::ffi::types::{POOL_ERROR_OUT_OF_MEMORY, pool_oom_callback_t};
use crate::log::log;
use crate::order::{Lease, Named, Route};
use crate::pool::Pool;
use crate::process::{self, Process};
use crate::snapshot;

const MOST_CALLBACKS: usize = 16;

#[inline(always)]
pub fn allocate(size: usize, stream: Stream, options: &Options) -> Result<u64> {
    if size == 0 {
        return Ok(0);
    }
    let process = process::get()?;
    let named = Named { bound: options.bound, ..Named::new(stream)? };
    // Only the long way records.
    if !options.sync
        && process.recorder.is_none()
        && let Some(lease) = Lease::find(named)
        && options.device.is_none_or(|device| device == lease.context.device)
        && let Some(address) = process.pools[lease.context.device as usize].allocate_leased(
            &lease,
            size as u64,
            stream,
            options,
        )
    {
        return Ok(address);
    }
    allocate_routed(process, size as u64, named, options)
}

#[inline(never)]
fn allocate_routed(
    process: &'static Process,
    size: u64,
    named: Named,
    options: &Options,
) -> Result<u64> {
    janitor::start(process);
    let (mut callbacks, mut frees_seen) = (0, None);
    loop {
        // The callback runs in the caller's own context, so the route ends before it.
        let (pool, context, result) = {
            let route = route(process, named, options)?;
            let pool = &process.pools[route.context.device as usize];
            route.watch_capture()?;
            // New memory must keep off the addresses that any device's reset has made stale.
            let others = process.pools.iter().filter(|other| other.device != pool.device);
            let notice_resets = || others.for_each(|other| drop(other.notice_reset()));
            (pool, route.context, pool.allocate(&route, size, options, notice_resets))
        };
        let request = (size, named.stream, options);
        if let (Some(recorder), &Ok(address)) = (&process.recorder, &result) {
            recorder.allocated(pool, context, address, request);
        }
        let Err(error) = result else { return result };
        let frees = Some(pool.frees());
        let retry = error.status() == POOL_ERROR_OUT_OF_MEMORY
            && callbacks < MOST_CALLBACKS
            && std::mem::replace(&mut frees_seen, frees) != frees
            && call_back(pool, size);
        if !retry {
            pool.count_failure(size);
            log!(warn, "{error}");
            if error.status() == POOL_ERROR_OUT_OF_MEMORY {
                if let Some(recorder) = &process.recorder {
                    recorder.refused(pool, context, request);
                }
                snapshot::out_of_memory(process, pool, size, &error);
            }
            return Err(error);
        }
        callbacks += 1;
    }
}

fn route(process: &Process, named: Named, options: &Options) -> Result<Route> {
    let Some(device) = options.device else { return Route::new(named, None) };
    process.pool(device)?;
    let context = named.stream.is_default().then(|| Context::primary(device)).transpose()?;
    if context.is_some_and(|context| !named.current.selects(context))
        && named.current != Current::NONE
    {
        // Work on the default stream of a context that is not primary could never be fenced.
        named.current.or_first()?;
    }
    let route = Route::new(named, context)?;
    match route.context.device {
        actual if actual == device => Ok(route),
        actual => Err(Error::invalid_argument(format!(
            "pool_options_t names device {device}, but the stream belongs to device {actual}"
        ))),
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
fn call_back(pool: &Pool, size: u64) -> bool {
    // SAFETY: it is NULL or leaked.
    let Some(callback) = (unsafe { CALLBACK.load(Ordering::Acquire).as_ref() }) else {
        return false;
    };
    if IN_CALLBACK.replace(true) {
        return false;
    }
    // SAFETY: whoever set the callback keeps it valid.
    let retry = unsafe { (callback.function)(pool.device, size as usize, callback.user) };
    IN_CALLBACK.set(false);
    retry != 0
}
