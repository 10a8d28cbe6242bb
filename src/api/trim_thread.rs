//! The thread that gives memory back unasked. It exists only if a setting asks for that.
//!
//! A free can release only what is finished already, and an idle program makes no calls at all.
//! Invariant: no round runs once the process is exiting.

use std::panic::catch_unwind;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::device::TrimCause;
use crate::log::log;
use crate::process::{self, Process};
use crate::sync::Lock;

const PERIOD: Duration = Duration::from_millis(20);

/// Held during a round. False once the process is exiting.
static RUNNING: Lock<bool> = Lock::new(true);

/// Driver calls made while the driver shuts down can crash. This handler is added after the
/// driver's own, and so runs before them.
extern "C" fn stop() {
    if !process::is_forked() {
        let _ = catch_unwind(|| *RUNNING.lock() = false);
    }
}

pub fn start(process: &'static Process) {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !process.settings.gives_back()
        || STARTED.load(Ordering::Relaxed)
        || STARTED.swap(true, Ordering::Relaxed)
    {
        return;
    }
    // SAFETY: the library is never unloaded.
    unsafe { libc::atexit(stop) };
    let rounds = || {
        loop {
            std::thread::sleep(PERIOD);
            let running = RUNNING.lock();
            if !*running {
                return;
            }
            process.devices.iter().for_each(|device| device.trim_unasked(TrimCause::Timer));
        }
    };
    if let Err(error) = std::thread::Builder::new().name("vmmpool".into()).spawn(rounds) {
        log!(warn, "idle memory will be given back only in frees: {error}");
    }
}
