//! The process's pools: started at first use, never torn down, and refused in a forked child.

use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::OnceCell;

use crate::config::Settings;
use crate::driver::{self, Context};
use crate::error::{Error, Result};
use crate::ffi::types::{POOL_ERROR_FORKED, POOL_ERROR_NO_DEVICE};
use crate::log::{self, log};
use crate::pool::Pool;
use crate::record::Recorder;

pub struct Process {
    pub settings: &'static Settings,
    /// By device. A pool costs nothing on its device until it is used.
    pub pools: Vec<Pool>,
    pub recorder: Option<Recorder>,
}

static PROCESS: OnceCell<Process> = OnceCell::new();
static FORKED: AtomicBool = AtomicBool::new(false);

pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// The process, if it has been started. Checked before any lock, as a child inherits held ones.
#[inline]
pub fn started() -> Result<Option<&'static Process>> {
    if is_forked() {
        return Err(Error::new(
            POOL_ERROR_FORKED,
            "this process was forked after vmmpool's first use, and CUDA does not work in such a \
             child: start children with exec or spawn, or fork before the first use",
        ));
    }
    Ok(PROCESS.get())
}

#[inline]
pub fn get() -> Result<&'static Process> {
    started()?.map_or_else(start, Ok)
}

/// For a call that has already found the process started and not forked.
pub fn recorder() -> Option<&'static Recorder> {
    PROCESS.get()?.recorder.as_ref()
}

#[cold]
fn start() -> Result<&'static Process> {
    watch_for_forks();
    PROCESS.get_or_try_init(|| {
        let settings = Settings::from_environment()?;
        settings.log.as_ref().inspect(|filter| log::start(filter));
        let devices = driver::start()?;
        Context::prepare(devices);
        log!(info, devices, version = env!("CARGO_PKG_VERSION"), "started");
        let settings = &*Box::leak(Box::new(settings));
        let pools = (0..devices).map(|device| Pool::new(device, settings)).collect();
        Ok(Process { settings, pools, recorder: settings.trace.as_deref().map(Recorder::new) })
    })
}

/// Racing threads may each add the handler. That is harmless, where a lock could be inherited.
fn watch_for_forks() {
    static WATCHING: AtomicBool = AtomicBool::new(false);
    extern "C" fn in_child() {
        FORKED.store(true, Ordering::Relaxed);
    }
    if !WATCHING.load(Ordering::Acquire) {
        // SAFETY: the handler only stores to an atomic, and the library is never unloaded.
        unsafe { libc::pthread_atfork(None, None, Some(in_child)) };
        WATCHING.store(true, Ordering::Release);
    }
}

impl Process {
    pub fn pool(&self, device: i32) -> Result<&Pool> {
        usize::try_from(device).ok().and_then(|index| self.pools.get(index)).ok_or_else(|| {
            let last = self.pools.len() - 1;
            Error::new(POOL_ERROR_NO_DEVICE, format!("no device {device}: there are 0 to {last}"))
        })
    }
}
