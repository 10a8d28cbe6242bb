//! The library's own threads. Each starts only when something needs it.
//!
//! Invariant: they take no signal, and none calls the driver once the process is exiting.

use std::io;
use std::panic::catch_unwind;
use std::sync::Once;

use crate::process;
use crate::sync::Lock;

/// Held while such a thread works. False once the process is exiting.
static RUNNING: Lock<bool> = Lock::new(true);

/// Driver calls made while the driver shuts down can crash. A handler that is added after the driver's
/// own runs before them, and the sooner it is added, the more of the program's run before it.
pub fn watch_for_exit() {
    static WATCHING: Once = Once::new();
    // SAFETY: the library is never unloaded.
    WATCHING.call_once(|| _ = unsafe { libc::atexit(stop) });
}

extern "C" fn stop() {
    if !process::is_forked() {
        let _ = catch_unwind(|| *RUNNING.lock() = false);
    }
}

/// Says whether it ran `work`.
pub fn unless_exiting(work: impl FnOnce()) -> bool {
    let running = RUNNING.lock();
    running.then(work).is_some()
}

/// Starts a thread that calls `round` for as long as that says true. What `round` owns is never dropped.
pub fn repeat(name: &str, mut round: impl FnMut() -> bool + Send + 'static) -> io::Result<()> {
    let rounds = move || {
        while round() {}
        std::mem::forget(round);
    };
    watch_for_exit();
    // SAFETY: both sets are written before they are read.
    unsafe {
        let (mut all, mut before) = (std::mem::zeroed(), std::mem::zeroed());
        libc::sigfillset(&mut all);
        libc::pthread_sigmask(libc::SIG_SETMASK, &all, &mut before);
        let spawned = std::thread::Builder::new().name(name.into()).spawn(rounds);
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, std::ptr::null_mut());
        spawned.map(drop)
    }
}
