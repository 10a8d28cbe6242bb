//! Streams, events and captures.
//!
//! It owns the pool's events, and only borrows callers' streams. Invariant: a call that could harm
//! another thread's capture takes a `Relaxed` guard.

use std::marker::PhantomData;
use std::ptr::null_mut;

use cudarc::driver::sys::{CUevent, CUstream};

use super::context::not_primary;
use super::table::{call, checked, failure, table};
use super::{Context, ContextGuard, code};
use crate::abi::pool_stream_t;
use crate::error::Result;

const EVENT_DISABLE_TIMING: u32 = 2;
const MODE_RELAXED: u32 = 2;
const STATUS_NONE: u32 = 0;
pub(super) const STATUS_ACTIVE: u32 = 1;
const STREAM_NON_BLOCKING: u32 = 1;

/// A caller's stream handle. It may be used only during the call that gave it, or while a promise
/// (a registration, a recorded stream) keeps it alive. Default streams need a current context.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Stream(usize);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Capture {
    None,
    Active,
    /// The stream cannot take an event, and has no graph either: its capture is invalidated, or
    /// it is the legacy stream while a blocking stream captures.
    Blocked,
}

impl Stream {
    pub const LEGACY: Self = Self(1);
    pub const PER_THREAD: Self = Self(2);

    #[inline]
    pub fn new(handle: pool_stream_t) -> Self {
        Self((handle as usize).max(Self::LEGACY.0))
    }

    pub fn from_number(number: u64) -> Self {
        Self(number as usize)
    }

    #[inline]
    pub fn number(self) -> u64 {
        self.0 as u64
    }

    #[inline]
    pub fn is_default(self) -> bool {
        self.0 <= Self::PER_THREAD.0
    }

    pub(super) fn raw(self) -> CUstream {
        self.0 as CUstream
    }

    /// The one question that is safe on any stream, so it is always asked first.
    pub fn capture(self) -> Result<Capture> {
        let mut status = STATUS_NONE;
        // SAFETY: the stream is alive, and `status` is a valid out-parameter.
        match unsafe { (table().cuStreamIsCapturing)(self.raw(), &mut status) } {
            0 if status == STATUS_NONE => Ok(Capture::None),
            0 if status == STATUS_ACTIVE => Ok(Capture::Active),
            0 | code::STREAM_CAPTURE_IMPLICIT => Ok(Capture::Blocked),
            other => Err(failure("cuStreamIsCapturing", other)),
        }
    }

    /// Unique for the life of the process. Not for a capturing stream.
    pub fn id(self) -> Result<u64> {
        let mut id = 0;
        // SAFETY: the stream is alive, and `id` is a valid out-parameter.
        unsafe { call!(cuStreamGetId(self.raw(), &mut id)) }?;
        Ok(id)
    }

    /// Not for a capturing stream.
    pub fn context(self) -> Result<&'static Context> {
        let mut handle = null_mut();
        // SAFETY: the stream is alive, and `handle` is a valid out-parameter.
        match unsafe { call!(cuStreamGetCtx(self.raw(), &mut handle)) } {
            // Some drivers answer so for a green context's stream.
            Err(error) if error.is(code::NOT_SUPPORTED) => Err(not_primary()),
            result => result.and_then(|()| Context::find(handle as usize)),
        }
    }

    /// A non-blocking stream of the pool's own, which lasts as long as the current context.
    pub fn create(_: &ContextGuard, _: &Relaxed) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid out-parameter.
        unsafe { call!(cuStreamCreate(&mut handle, STREAM_NON_BLOCKING)) }?;
        Ok(Self(handle as usize))
    }

    pub fn synchronize(self, _: &Relaxed) -> Result<()> {
        // SAFETY: the stream is alive.
        unsafe { call!(cuStreamSynchronize(self.raw())) }
    }

    pub fn wait(self, event: &Event) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuStreamWaitEvent(self.raw(), event.raw(), 0)) }
    }
}

/// An event without timing. Its context must be current for every call on it.
#[derive(Debug)]
pub struct Event {
    handle: usize,
    context: &'static Context,
}

impl Event {
    pub fn new(context: &'static Context) -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid out-parameter.
        unsafe { call!(cuEventCreate(&mut handle, EVENT_DISABLE_TIMING)) }?;
        Ok(Self { handle: handle as usize, context })
    }

    fn raw(&self) -> CUevent {
        self.handle as CUevent
    }

    pub fn record(&self, stream: Stream) -> Result<()> {
        // SAFETY: both are alive.
        unsafe { call!(cuEventRecord(self.raw(), stream.raw())) }
    }

    /// Makes the event cover all work submitted to its context so far. Like
    /// `Context::synchronize`, it fails and invalidates every capture that is open in the context.
    pub fn record_context(&self) -> Result<()> {
        let record = table().cuCtxRecordEvent.expect("the caller has asked `can_record`");
        // SAFETY: the driver checks the context's handle, and the event is alive.
        checked("cuCtxRecordEvent", unsafe { record(self.context.raw(), self.raw()) })
    }

    pub fn is_complete(&self, _: &Relaxed) -> Result<bool> {
        // SAFETY: the event is alive.
        match unsafe { (table().cuEventQuery)(self.raw()) } {
            0 => Ok(true),
            code::NOT_READY => Ok(false),
            other => Err(failure("cuEventQuery", other)),
        }
    }

    pub fn synchronize(&self, _: &Relaxed) -> Result<()> {
        // SAFETY: the event is alive.
        unsafe { call!(cuEventSynchronize(self.raw())) }
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // A reset has destroyed it already.
        if let Ok(true) = self.context.is_alive()
            && let Ok(_entered) = self.context.enter()
        {
            // SAFETY: the event is alive, and nobody else has it.
            let _ = unsafe { call!(cuEventDestroy_v2(self.raw())) };
        }
    }
}

/// While this lives, the thread's queries, waits and plain allocations harm no open capture.
pub struct Relaxed {
    before: u32,
    thread: PhantomData<*const ()>,
}

impl Relaxed {
    pub fn enter() -> Result<Self> {
        let mut mode = MODE_RELAXED;
        // SAFETY: `mode` is a valid in- and out-parameter.
        unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }?;
        Ok(Self { before: mode, thread: PhantomData })
    }
}

impl Drop for Relaxed {
    fn drop(&mut self) {
        let restore = || {
            let mut mode = self.before;
            // SAFETY: as in `enter`.
            unsafe { call!(cuThreadExchangeStreamCaptureMode(&mut mode)) }
        };
        if self.before != MODE_RELAXED {
            // There is nobody to report to, and the caller's mode matters: try once more.
            let _ = restore().or_else(|_| restore());
        }
    }
}
