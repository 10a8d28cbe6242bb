//! The life of the process: before `cuInit`, after a fork, a sticky error, and exit.

use std::sync::Once;
use std::sync::atomic::{AtomicI32, AtomicU8, Ordering::SeqCst};

use crate::error::{Code, Result};
use crate::settings;

const INITIALIZED: u8 = 1;
const FORKED: u8 = 2;
const DEINITIALIZED: u8 = 4;

static STATE: AtomicU8 = AtomicU8::new(0);
static STICKY: AtomicI32 = AtomicI32::new(0);

pub fn initialize() -> Result {
    static HOOKED: Once = Once::new();
    extern "C" fn forked() {
        STATE.fetch_or(FORKED, SeqCst);
    }
    if settings::DEVICES.get() == 0 {
        return Err(Code::NO_DEVICE);
    }
    // SAFETY: both handlers only set a flag, and the library is never unloaded.
    HOOKED.call_once(|| unsafe {
        libc::pthread_atfork(None, None, Some(forked));
        if settings::EXIT_TEARDOWN.is_on() {
            libc::atexit(deinitialize);
        }
    });
    STATE.fetch_or(INITIALIZED, SeqCst);
    Ok(())
}

pub extern "C" fn deinitialize() {
    STATE.fetch_or(DEINITIALIZED, SeqCst);
}

pub fn set_sticky_error(code: i32) {
    STICKY.store(code, SeqCst);
}

#[inline]
pub fn is_running() -> bool {
    STATE.load(SeqCst) == INITIALIZED && STICKY.load(SeqCst) == 0
}

pub fn is_initialized() -> bool {
    STATE.load(SeqCst) & INITIALIZED != 0
}

pub fn is_forked() -> bool {
    STATE.load(SeqCst) & FORKED != 0
}

/// For the calls that may come before `cuInit`.
pub fn check_health() -> Result {
    match (STATE.load(SeqCst), STICKY.load(SeqCst)) {
        (state, _) if state & FORKED != 0 => Err(Code::NOT_INITIALIZED),
        (state, _) if state & DEINITIALIZED != 0 => Err(Code::DEINITIALIZED),
        (_, 0) => Ok(()),
        (_, code) => Err(Code(code)),
    }
}

pub fn check() -> Result {
    check_health()?;
    if is_initialized() { Ok(()) } else { Err(Code::NOT_INITIALIZED) }
}
