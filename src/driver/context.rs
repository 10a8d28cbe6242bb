//! Primary contexts: finding one, making it current for a while, and noticing a device reset.
//!
//! It owns one leaked `Context` for each life of a primary context. Invariant: a context that is
//! not primary is never taken for one.

use std::marker::PhantomData;
use std::ptr::null_mut;
use std::sync::atomic::{AtomicBool, AtomicPtr, Ordering};

use cudarc::driver::sys::CUcontext;
use once_cell::sync::OnceCell;

use super::code;
use super::table::{call, table};
use crate::abi::POOL_ERROR_INVALID_CONTEXT;
use crate::error::{Error, Result};

/// One life of a device's primary context: a reset ends it, and the next is another `Context`.
#[derive(Debug)]
pub struct Context {
    pub device: i32,
    /// Unique in the process.
    pub id: u64,
    handle: usize,
    ended: AtomicBool,
}

/// Each device's latest context. They are leaked, one for each reset, so that references last.
static LATEST: OnceCell<Vec<AtomicPtr<Context>>> = OnceCell::new();

fn slots() -> &'static [AtomicPtr<Context>] {
    LATEST.get().expect("contexts are prepared at start-up")
}

fn load(slot: &AtomicPtr<Context>) -> Option<&'static Context> {
    // SAFETY: a slot holds NULL or a leaked context.
    unsafe { slot.load(Ordering::Acquire).as_ref() }
}

fn retain(device: i32) -> Result<usize> {
    let mut handle = null_mut();
    // SAFETY: `handle` is a valid out-parameter.
    unsafe { call!(cuDevicePrimaryCtxRetain(&mut handle, device)) }?;
    Ok(handle as usize)
}

fn is_active(device: i32) -> Result<bool> {
    let (mut flags, mut active) = (0, 0);
    // SAFETY: both are valid out-parameters.
    unsafe { call!(cuDevicePrimaryCtxGetState(device, &mut flags, &mut active)) }?;
    Ok(active != 0)
}

fn id_of(handle: usize) -> Result<u64> {
    let mut id = 0;
    // SAFETY: the driver checks the handle, and `id` is a valid out-parameter.
    unsafe { call!(cuCtxGetId(handle as CUcontext, &mut id)) }?;
    Ok(id)
}

fn is_gone(error: &Error) -> bool {
    error.is(code::CONTEXT_IS_DESTROYED) || error.is(code::INVALID_CONTEXT)
}

pub(super) fn not_primary() -> Error {
    Error::new(
        POOL_ERROR_INVALID_CONTEXT,
        "the stream belongs to a context made by cuCtxCreate or cuGreenCtxCreate; vmmpool serves \
         only a device's primary context (cuDevicePrimaryCtxRetain, or the CUDA runtime's)",
    )
}

impl Context {
    pub fn prepare(devices: i32) {
        LATEST.get_or_init(|| (0..devices).map(|_| AtomicPtr::default()).collect());
    }

    pub fn devices() -> i32 {
        slots().len() as i32
    }

    /// The device's living primary context, which is started if need be.
    pub fn primary(device: i32) -> Result<&'static Self> {
        let slot = &slots()[device as usize];
        loop {
            let old = slot.load(Ordering::Acquire);
            if let Some(known) = load(slot)
                && known.is_alive()?
            {
                return Ok(known);
            }
            // The reference is kept for the life of the process.
            let handle = retain(device)?;
            let new = Self { device, id: id_of(handle)?, handle, ended: AtomicBool::new(false) };
            let new = Box::leak(Box::new(new));
            if slot.compare_exchange(old, new, Ordering::AcqRel, Ordering::Acquire).is_ok() {
                return Ok(new);
            }
        }
    }

    /// The device's primary context, unless that would have to be started.
    pub fn if_active(device: i32) -> Result<Option<&'static Self>> {
        is_active(device)?.then(|| Self::primary(device)).transpose()
    }

    /// Whether no other device's primary context has been started.
    pub fn is_the_only_one(&self) -> Result<bool> {
        let mut others = (0..Self::devices()).filter(|&device| device != self.device);
        others.try_fold(true, |alone, device| Ok(alone && !is_active(device)?))
    }

    /// The primary context that has this handle.
    pub(super) fn find(handle: usize) -> Result<&'static Self> {
        let primary = match slots().iter().filter_map(load).find(|known| known.handle == handle) {
            Some(known) => Some(Self::primary(known.device)?),
            None => Self::primary_beside(handle)?,
        };
        primary.filter(|primary| primary.handle == handle).ok_or_else(not_primary)
    }

    /// The primary context of the device that a context is on. Starting one takes long and costs
    /// device memory, so that is not done only to compare handles with a living context.
    fn primary_beside(handle: usize) -> Result<Option<&'static Self>> {
        let mut device = 0;
        let asked = push(handle).and_then(|_entered| {
            // SAFETY: `device` is a valid out-parameter.
            unsafe { call!(cuCtxGetDevice(&mut device)) }
        });
        match asked {
            Ok(()) => return Self::if_active(device),
            Err(error) if !is_gone(&error) => return Err(error),
            Err(_) => {}
        }
        // A primary context stays current through a reset, and then does not say whose it is.
        for device in 0..Self::devices() {
            if retain(device)? == handle {
                return Self::primary(device).map(Some);
            }
            // SAFETY: this gives back the reference taken just above.
            unsafe { call!(cuDevicePrimaryCtxRelease_v2(device)) }?;
        }
        Ok(None)
    }

    /// Asks the driver whether the device has been reset since.
    pub fn is_alive(&self) -> Result<bool> {
        if !self.has_ended() {
            match id_of(self.handle) {
                Ok(id) if id == self.id => return Ok(true),
                Err(error) if !is_gone(&error) => return Err(error),
                _ => self.ended.store(true, Ordering::Release),
            }
        }
        Ok(false)
    }

    /// Whether a reset has been noticed.
    pub fn has_ended(&self) -> bool {
        self.ended.load(Ordering::Acquire)
    }

    pub fn is(&self, other: &Self) -> bool {
        self.id == other.id
    }

    /// Makes this context current until the result is dropped.
    #[inline]
    pub fn enter(&self) -> Result<ContextGuard> {
        self.enter_from(CurrentContext::get()?)
    }

    #[inline]
    pub fn enter_from(&self, current: CurrentContext) -> Result<ContextGuard> {
        if current.0 == self.handle {
            return Ok(ContextGuard { pushed: false, thread: PhantomData });
        }
        push(self.handle)
    }

    /// Blocks until all work submitted to the context has finished.
    pub fn synchronize(&self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: no arguments.
        unsafe { call!(cuCtxSynchronize()) }
    }

    /// Whether `Event::record_context` is available.
    pub fn can_record() -> bool {
        table().cuCtxRecordEvent.is_some()
    }

    pub(super) fn raw(&self) -> CUcontext {
        self.handle as CUcontext
    }

    /// Lets this context use the plain allocations of `owner`.
    pub fn reach(&self, owner: &Self) -> Result<()> {
        let _entered = self.enter()?;
        // SAFETY: the driver checks the handle.
        match unsafe { call!(cuCtxEnablePeerAccess(owner.handle as CUcontext, 0)) } {
            Err(error) if error.is(code::PEER_ACCESS_ALREADY_ENABLED) => Ok(()),
            result => result,
        }
    }
}

/// The calling thread's current context, which may be none, or not a primary one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct CurrentContext(usize);

impl CurrentContext {
    pub const NONE: Self = Self(0);

    #[inline(always)]
    pub fn get() -> Result<Self> {
        let mut handle = null_mut();
        // SAFETY: `handle` is a valid out-parameter.
        unsafe { call!(cuCtxGetCurrent(&mut handle)) }?;
        Ok(Self(handle as usize))
    }

    /// What is current on a thread that has entered `context`.
    pub fn of(context: &Context) -> Self {
        Self(context.handle)
    }

    /// The context that default streams resolve through: device 0's where the thread has none.
    pub fn or_first(self) -> Result<&'static Context> {
        if self == Self::NONE { Context::primary(0) } else { Context::find(self.0) }
    }

    /// The living primary context that this is, if it has been met.
    #[inline]
    pub fn if_known(self) -> Result<Option<&'static Context>> {
        match slots().iter().filter_map(load).find(|known| known.handle == self.0) {
            Some(known) if known.is_alive()? => Ok(Some(known)),
            _ => Ok(None),
        }
    }

    /// Whether default streams resolve through `context`, without asking the driver.
    pub fn selects(self, context: &Context) -> bool {
        self.0 == context.handle || (self == Self::NONE && context.device == 0)
    }

    pub fn number(self) -> usize {
        self.0
    }
}

/// Proof that a context is current. Dropping it gives the thread its own back.
#[must_use]
pub struct ContextGuard {
    pushed: bool,
    thread: PhantomData<*const ()>,
}

fn push(handle: usize) -> Result<ContextGuard> {
    // SAFETY: the driver checks the handle.
    unsafe { call!(cuCtxPushCurrent_v2(handle as CUcontext)) }?;
    Ok(ContextGuard { pushed: true, thread: PhantomData })
}

fn pop() {
    let mut popped = null_mut();
    // SAFETY: this pops what `push` pushed, on the same thread.
    let mut pop = || unsafe { call!(cuCtxPopCurrent_v2(&mut popped)) };
    // There is nobody to report to, and the caller's context matters: try once more.
    let _ = pop().or_else(|_| pop());
}

impl Drop for ContextGuard {
    #[inline]
    fn drop(&mut self) {
        if self.pushed {
            pop();
        }
    }
}
