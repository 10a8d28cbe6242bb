//! The process's devices: started at first use, never torn down, and refused in a forked child.
//!
//! It owns the settings, the devices and the trace's recorder. Invariant: the check for a fork comes
//! before any lock, since a child inherits held ones.

use std::sync::atomic::{AtomicBool, Ordering};

use once_cell::sync::OnceCell;

use crate::abi::{POOL_ERROR_FORKED, POOL_ERROR_NO_DEVICE};
use crate::config::Settings;
use crate::device::Device;
use crate::driver::{self, Context};
use crate::error::{Error, Result};
use crate::heap::{Heap, HeapId};
use crate::log::{self, log};
use crate::record::Recorder;

pub struct Process {
    pub settings: &'static Settings,
    /// By number.
    pub devices: Vec<Device>,
    pub recorder: Option<Recorder>,
}

static PROCESS: OnceCell<Process> = OnceCell::new();
static FORKED: AtomicBool = AtomicBool::new(false);

pub fn is_forked() -> bool {
    FORKED.load(Ordering::Relaxed)
}

/// The process, if it has been started.
#[inline(always)]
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

#[inline(always)]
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
        let devices = (0..devices).map(|number| Device::new(number, settings)).collect();
        Ok(Process { settings, devices, recorder: settings.trace.as_deref().map(Recorder::new) })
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
    pub fn device(&self, number: i32) -> Result<&Device> {
        usize::try_from(number).ok().and_then(|index| self.devices.get(index)).ok_or_else(|| {
            let last = self.devices.len() - 1;
            Error::new(POOL_ERROR_NO_DEVICE, format!("no device {number}: there are 0 to {last}"))
        })
    }

    #[inline]
    pub fn device_of(&self, heap: &Heap) -> &Device {
        &self.devices[heap.device as usize]
    }

    /// The heap that a caller's handle names.
    pub fn heap(&self, id: HeapId) -> Result<&'static Heap> {
        let device = self.device(id.device()).map_err(|_| Error::invalid_heap(id.number()))?;
        device.heap(Some(id))
    }
}
