//! Entry points for PyTorch, kept out of the public header.
//!
//! `pool_torch_*` is what `CUDAPluggableAllocator` loads by name, and is part of the ABI.
//! `pool_private_torch_*` serves the Python package alone, and is not. One of those that changes
//! gets a new name, since the package may meet another version's library in the process.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire};

use super::boundary::{guard, last_message, last_status, status};
use super::exports::{pool_enable_peer, pool_free, pool_query, pool_record_stream, pool_trim};
use super::structs;
use super::types::*;
use crate::api::{Kind, Options};
use crate::driver::{Context, Current, Stream};
use crate::error::{Error, Result};
use crate::log::log;
use crate::order::{Lease, Named};
use crate::sync::Lock;
use crate::{api, process};

thread_local! {
    /// How many `vmmpool.torch.fixed()` blocks this thread is in.
    static FIXED: Cell<c_int> = const { Cell::new(0) };
}

/// Adds `change` to the depth of `fixed()` on this thread, and returns the depth.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_fixed(change: c_int) -> c_int {
    FIXED.set(FIXED.get().saturating_add(change).max(0));
    FIXED.get()
}

/// PyTorch does not check for NULL, so a failure is a C++ exception.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pool_torch_malloc(
    size: usize,
    device: c_int,
    stream: pool_stream_t,
) -> *mut c_void {
    raise_on(meet_peers(device));
    let mut block = null_mut();
    // SAFETY: PyTorch's stream is alive.
    raise_on(unsafe { pool_private_torch_malloc(&mut block, size, device, stream) });
    block
}

/// Like `cudaMalloc`, this gives a context to a thread that has none: programs make a tensor to
/// start CUDA, and then call the driver.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn pool_private_torch_malloc(
    block: &mut *mut c_void,
    size: usize,
    device: c_int,
    stream: pool_stream_t,
) -> pool_status {
    status(|| {
        process::get()?.pool(device)?;
        if size > 0 && Current::get()? == Current::NONE {
            std::mem::forget(Context::primary(device)?.enter()?);
        }
        let kind = if FIXED.get() > 0 { Kind::Fixed } else { Kind::Device };
        let options = Options { kind, device: Some(device), ..Options::DEFAULT };
        *block = api::allocate(size, Stream::new(stream), &options)? as *mut c_void;
        Ok(())
    })
}

/// A free block of a registered stream, or NULL if the request takes more than that. So after a
/// success the adapter knows that no page has changed. `size` is not 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_hit(
    size: usize,
    device: c_int,
    stream: pool_stream_t,
) -> *mut c_void {
    let hit = || {
        let (process, named) = (process::get()?, Named::new(Stream::new(stream))?);
        let needs_context = named.stream.is_default() && named.current == Current::NONE;
        if FIXED.get() > 0 || needs_context || process.recorder.is_some() {
            return Ok(None);
        }
        let lease = Lease::find(named).filter(|lease| lease.context.device == device);
        Ok(lease.and_then(|lease| {
            let pool = &process.pools[device as usize];
            pool.allocate_leased(&lease, size as u64, named.stream, &Options::DEFAULT)
        }))
    };
    guard(hit).flatten().unwrap_or(0) as *mut c_void
}

/// The pluggable route has no hook for peer access. So at a device's first allocation, it and the
/// devices already in use are opened to each other, where they can be.
#[inline(never)]
fn meet_peers(device: c_int) -> pool_status {
    // A bit for each device. PyTorch has at most 64.
    static IN_USE: AtomicU64 = AtomicU64::new(0);
    static OPENED: AtomicU64 = AtomicU64::new(0);
    let bit = 1u64.checked_shl(device as u32).unwrap_or(0);
    if OPENED.load(Acquire) & bit == bit {
        return POOL_SUCCESS;
    }
    let others = IN_USE.fetch_or(bit, AcqRel) & !bit;
    for other in (0..64).filter(|other| others >> other & 1 == 1) {
        for (owner, peer) in [(device, other), (other, device)] {
            let status = pool_enable_peer(owner, peer);
            if status != POOL_SUCCESS && status != POOL_ERROR_NOT_SUPPORTED {
                return status;
            }
        }
    }
    OPENED.fetch_or(bit, AcqRel);
    POOL_SUCCESS
}

/// Some versions of PyTorch pass a stale size and stream, so only the pointer is trusted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_torch_free(ptr: *mut c_void, _: usize, _: c_int, _: pool_stream_t) {
    let mut block = pool_block_info_t::default();
    // SAFETY: `block` is valid, and a tensor's stream must outlive it on this route.
    let failed = unsafe {
        pool_query(ptr, &mut block, size_of_val(&block)) != POOL_SUCCESS
            || pool_free(ptr, block.stream as pool_stream_t) != POOL_SUCCESS
    };
    // This runs in destructors, so it cannot raise. A forked child has nothing to free.
    if failed && last_status() != POOL_ERROR_FORKED {
        log!(error, "cannot free a tensor's memory: {}", last_error().to_string_lossy());
    }
}

/// PyTorch also passes pointers that it did not get from the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pool_torch_record_stream(ptr: *mut c_void, stream: pool_stream_t) {
    // SAFETY: PyTorch's stream is alive.
    let status = unsafe { pool_record_stream(ptr, stream) };
    if status != POOL_ERROR_INVALID_POINTER {
        raise_on(status);
    }
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn pool_torch_empty_cache() {
    raise_on(pool_trim(-1, 0));
}

/// PyTorch's memory fraction: one budget for the pool and PyTorch's native allocator together.
#[derive(Clone, Copy)]
struct Budget {
    bytes: u64,
    native_bytes: u64,
    /// The limit from `VMMPOOL_LIMIT` or `pool_set_limit`, which a budget only ever lowers.
    own_limit: u64,
    applied_limit: u64,
}

impl Budget {
    const NONE: Self =
        Self { bytes: u64::MAX, native_bytes: 0, own_limit: u64::MAX, applied_limit: u64::MAX };

    /// The limit that the pool should have, given the one it has.
    fn limit(&mut self, present: u64) -> u64 {
        if present != self.applied_limit {
            self.own_limit = present;
        }
        let taken = if self.bytes == u64::MAX { 0 } else { self.native_bytes };
        self.applied_limit = self.own_limit.min(self.bytes.saturating_sub(taken));
        self.applied_limit
    }
}

fn total_bytes(device: c_int) -> Result<u64> {
    process::get()?.pool(device)?.total_bytes()
}

/// Changes a device's budget and sets the pool's limit to match. Returns the budget's bytes.
fn rebudget(device: c_int, change: impl FnOnce(&mut Budget)) -> Result<u64> {
    // Comes before every lock of the pool, and no allocation or free takes it.
    static BUDGETS: Lock<BTreeMap<c_int, Budget>> = Lock::new(BTreeMap::new());
    // A forked child must fail here, before it meets a lock that its parent held.
    process::get()?;
    let mut budgets = BUDGETS.lock();
    let budget = budgets.entry(device).or_insert(Budget::NONE);
    change(budget);
    let present = api::stats(device)?.limit_bytes;
    let limit = budget.limit(present);
    if limit != present {
        api::set_limit(device, limit)?;
    }
    Ok(budget.bytes)
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn pool_torch_set_fraction(fraction: f64, device: c_int) {
    raise_on(set_fraction(fraction, device));
}

#[inline(never)]
fn set_fraction(fraction: f64, device: c_int) -> pool_status {
    status(|| {
        if !(0.0..=1.0).contains(&fraction) {
            return Err(Error::invalid_argument(format!("{fraction} is no fraction from 0 to 1")));
        }
        let share = (fraction * total_bytes(device)? as f64) as u64;
        rebudget(device, |budget| budget.bytes = if fraction < 1.0 { share } else { u64::MAX })?;
        Ok(())
    })
}

/// Takes what the native allocator holds out of the pool's limit, and returns the fraction of the
/// device that the native allocator may hold in all.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_share(device: c_int, native_bytes: usize) -> f64 {
    let share = guard(|| {
        let budget = rebudget(device, |budget| budget.native_bytes = native_bytes as u64)?;
        if budget == u64::MAX {
            return Ok(1.0);
        }
        let left = budget.saturating_sub(api::stats(device)?.held_bytes);
        Ok(left as f64 / total_bytes(device)? as f64)
    });
    // Whatever failed will fail the adapter's next call too, with its message.
    share.unwrap_or(1.0)
}

/// `pool_stats` at the price of a warm call: only `held_bytes`, `pages`, `mapping_calls` and
/// `pending_bytes` are filled in.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_gauges(
    device: c_int,
    out: *mut pool_stats_t,
    out_size: usize,
) -> pool_status {
    // SAFETY: the caller gives `out_size` writable bytes.
    status(|| unsafe {
        structs::write(out, out_size, || Ok(process::get()?.pool(device)?.gauges()))
    })
}

/// Calls `visit` for each run of mapped addresses, in address order, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_runs(
    device: c_int,
    visit: unsafe extern "C" fn(address: u64, bytes: u64, small: bool, user: *mut c_void),
    user: *mut c_void,
) -> pool_status {
    status(|| {
        for (run, small) in process::get()?.pool(device)?.mapped_runs() {
            // SAFETY: the caller gives a function that takes its own `user`.
            unsafe { visit(run.start, run.end - run.start, small, user) };
        }
        Ok(())
    })
}

fn last_error() -> &'static CStr {
    // SAFETY: the text is this thread's, ends in a NUL, and is only read before the next pool call.
    unsafe { CStr::from_ptr(last_message()) }
}

type Throw = unsafe extern "C-unwind" fn(*const c_char) -> !;

/// Throws the thread's last failure as a `std::runtime_error`, unless `status` is a success.
///
/// The exception passes only frames with nothing to drop. So it needs none of Rust's unwinding
/// code, which in the wheel belongs to another unwinder than the one that C++ throws with.
#[inline(always)]
fn raise_on(status: pool_status) {
    if status != POOL_SUCCESS {
        let mut text = [0; 1100];
        let throw = prepare(status, &mut text);
        // SAFETY: `text` ends in a NUL, and the exception copies it.
        unsafe { throw(text.as_ptr().cast()) }
    }
}

#[cold]
#[inline(never)]
fn prepare(status: pool_status, text: &mut [u8]) -> Throw {
    // accelerate and Lightning know an out-of-memory error by these words.
    let prefix = if status == POOL_ERROR_OUT_OF_MEMORY { "CUDA out of memory. " } else { "" };
    let message = format!("{prefix}vmmpool: {}", last_error().to_string_lossy());
    let length = message.len().min(text.len() - 1);
    text[..length].copy_from_slice(&message.as_bytes()[..length]);

    // SAFETY: both names end in a NUL. The library is the one that PyTorch has loaded.
    let throw = unsafe {
        let library = libc::dlopen(c"libstdc++.so.6".as_ptr(), libc::RTLD_LAZY);
        libc::dlsym(library, c"_ZSt21__throw_runtime_errorPKc".as_ptr())
    };
    if throw.is_null() {
        // Returning would have kernels run on a null tensor.
        let _ = writeln!(std::io::stderr(), "{message}\nThere is no libstdc++ to raise that with.");
        std::process::abort();
    }
    // SAFETY: that symbol is `[[noreturn]] void std::__throw_runtime_error(const char*)`.
    unsafe { std::mem::transmute::<*mut c_void, Throw>(throw) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_budget_is_shared_with_native_and_never_raises_the_users_limit() {
        let mut budget = Budget { bytes: 100, native_bytes: 30, ..Budget::NONE };
        assert_eq!(budget.limit(80), 70);
        budget.native_bytes = 0;
        assert_eq!(budget.limit(70), 80);
        budget.native_bytes = 120;
        assert_eq!(budget.limit(80), 0);
        budget.bytes = u64::MAX;
        assert_eq!(budget.limit(0), 80);
        assert_eq!(budget.limit(u64::MAX), u64::MAX);
    }
}
