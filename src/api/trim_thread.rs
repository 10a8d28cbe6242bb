//! The thread that gives memory back unasked. It exists only if a setting asks for that.
//!
//! A free can release only what is finished already, and an idle program makes no calls at all.

use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use crate::background;
use crate::device::TrimCause;
use crate::log::log;
use crate::process::Process;

const PERIOD: Duration = Duration::from_millis(20);

pub fn start(process: &'static Process) {
    static STARTED: AtomicBool = AtomicBool::new(false);
    if !process.settings.gives_back()
        || STARTED.load(Ordering::Relaxed)
        || STARTED.swap(true, Ordering::Relaxed)
    {
        return;
    }
    let round = || {
        for device in &process.devices {
            // A failure is met again, and reported, by the program's next call.
            let _ = device.unless_resetting(|device| {
                let released = device.release_cached_unasked();
                device.trim_unasked(TrimCause::Timer);
                released
            });
        }
    };
    let rounds = move || {
        std::thread::sleep(PERIOD);
        background::unless_exiting(round)
    };
    if let Err(error) = background::repeat("vmmpool", rounds) {
        log!(warn, "idle memory will be given back only in frees: {error}");
    }
}
