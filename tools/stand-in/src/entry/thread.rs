//! Each thread's own state. It has no destructor, so calls work from other destructors.

use std::cell::Cell;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::error::{Code, Result};

const MAX_DEPTH: usize = 64;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum CaptureMode {
    Global,
    ThreadLocal,
    Relaxed,
}

impl CaptureMode {
    pub fn from_c(mode: i32) -> Result<Self> {
        match mode {
            0 => Ok(Self::Global),
            1 => Ok(Self::ThreadLocal),
            2 => Ok(Self::Relaxed),
            _ => Err(Code::INVALID_VALUE),
        }
    }
}

struct Thread {
    id: Cell<u64>,
    function: Cell<&'static str>,
    /// Context handles; the last of `depth` is current.
    contexts: [Cell<u64>; MAX_DEPTH],
    depth: Cell<usize>,
    capture_mode: Cell<CaptureMode>,
    null_is_per_thread: Cell<bool>,
    runs_callbacks: Cell<bool>,
}

thread_local! {
    static THREAD: Thread = const {
        Thread {
            id: Cell::new(0),
            function: Cell::new(""),
            contexts: [const { Cell::new(0) }; MAX_DEPTH],
            depth: Cell::new(0),
            capture_mode: Cell::new(CaptureMode::Global),
            null_is_per_thread: Cell::new(false),
            runs_callbacks: Cell::new(false),
        }
    };
}

#[inline]
pub fn enter(function: &'static str) {
    THREAD.with(|thread| {
        thread.function.set(function);
        if thread.runs_callbacks.get() {
            stop!("{function}: a host function or a user object's destructor may not call CUDA");
        }
    });
}

/// The function that this thread is in, for messages.
pub fn function() -> &'static str {
    THREAD.with(|thread| thread.function.get())
}

pub fn become_callback_thread() {
    THREAD.with(|thread| thread.runs_callbacks.set(true));
}

/// Unique for the life of the process.
pub fn id() -> u64 {
    static NEXT: AtomicU64 = AtomicU64::new(1);
    THREAD.with(|thread| {
        if thread.id.get() == 0 {
            thread.id.set(NEXT.fetch_add(1, Relaxed));
        }
        thread.id.get()
    })
}

/// The current context's handle, or 0.
#[inline]
pub fn context() -> u64 {
    THREAD.with(|thread| {
        thread.depth.get().checked_sub(1).map_or(0, |top| thread.contexts[top].get())
    })
}

pub fn push_context(handle: u64) {
    THREAD.with(|thread| {
        let Some(slot) = thread.contexts.get(thread.depth.get()) else {
            stop!("{}: {MAX_DEPTH} contexts were pushed and never popped", function());
        };
        slot.set(handle);
        thread.depth.set(thread.depth.get() + 1);
    });
}

pub fn pop_context() -> Option<u64> {
    THREAD.with(|thread| {
        thread.depth.set(thread.depth.get().checked_sub(1)?);
        Some(thread.contexts[thread.depth.get()].get())
    })
}

pub fn capture_mode() -> CaptureMode {
    THREAD.with(|thread| thread.capture_mode.get())
}

pub fn exchange_capture_mode(mode: CaptureMode) -> CaptureMode {
    THREAD.with(|thread| thread.capture_mode.replace(mode))
}

pub fn null_is_per_thread() -> bool {
    THREAD.with(|thread| thread.null_is_per_thread.get())
}

/// Runs a call for which the null stream is the thread's own, or the legacy one.
pub fn with_null_stream(per_thread: bool, call: impl FnOnce() -> i32) -> i32 {
    THREAD.with(|thread| {
        let before = thread.null_is_per_thread.replace(per_thread);
        let code = call();
        thread.null_is_per_thread.set(before);
        code
    })
}
