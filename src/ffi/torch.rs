//! Entry points for PyTorch, kept out of the public header.
//!
//! `pool_torch_*` is what `CUDAPluggableAllocator` loads by name, and is part of the ABI.
//! `pool_private_torch_*` serves the Python package alone, and is not. One of those that changes
//! gets a new name, since the package may meet another version's library in the process.

use std::cell::Cell;
use std::ffi::{CStr, c_char, c_int, c_void};
use std::io::Write;
use std::ptr::null_mut;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};

use super::boundary::{guard, last_message, status};
use super::exports::pool_trim;
use super::structs;
use crate::abi::*;
use crate::driver::{Context, CurrentContext, Stream};
use crate::error::{Error, Result};
use crate::heap::{Kind, Options};
use crate::log::log;
use crate::order::{self, StreamArg};
use crate::{api, process};

const TENSOR: Options = Options { bound: true, reuses_in_capture: true, ..Options::DEFAULT };

/// The bits of `garbage_collection_threshold`, which is the whole process's.
static THRESHOLD: AtomicU64 = AtomicU64::new(0);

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
    let mut block = null_mut();
    // SAFETY: PyTorch's stream is alive.
    raise_on(unsafe { pool_private_torch_allocate(&mut block, size, device, stream) });
    block
}

/// Like `cudaMalloc`, this gives a context to a thread that has none: programs make a tensor to
/// start CUDA, and then call the driver.
#[unsafe(no_mangle)]
#[inline(never)]
pub unsafe extern "C" fn pool_private_torch_allocate(
    block: &mut *mut c_void,
    size: usize,
    device: c_int,
    stream: pool_stream_t,
) -> pool_status {
    status(|| {
        process::get()?.device(device)?;
        meet_peers(device)?;
        if size > 0 && CurrentContext::get()? == CurrentContext::NONE {
            std::mem::forget(Context::primary(device)?.enter()?);
        }
        let kind = if FIXED.get() > 0 { Kind::Fixed } else { Kind::Device };
        let options = Options { kind, device: Some(device), ..TENSOR };
        *block = api::allocate(size, Stream::new(stream), &options)? as *mut c_void;
        Ok(())
    })
}

/// A free block of a registered stream, or NULL if the request takes more than that. So after a
/// success the adapter knows that no page has changed. `size` is not 0.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_reuse(
    size: usize,
    device: c_int,
    stream: pool_stream_t,
) -> *mut c_void {
    let hit = || {
        let process = process::get()?;
        let arg = StreamArg { bound: true, ..StreamArg::new(Stream::new(stream))? };
        let needs_context = arg.stream.is_default() && arg.current == CurrentContext::NONE;
        if FIXED.get() > 0 || needs_context {
            return Ok(None);
        }
        Ok(api::allocate_warm(
            process,
            size as u64,
            arg,
            &Options { device: Some(device), ..TENSOR },
        ))
    };
    guard(hit).flatten().unwrap_or(0) as *mut c_void
}

/// Enabling peer access in CUDA does not open the pool's pages, and PyTorch tells an allocator of it
/// only in some cases. So at a device's first allocation, it and the devices already in use are
/// opened to each other, where they can be.
fn meet_peers(device: c_int) -> Result<()> {
    // A bit for each device. PyTorch has at most 64.
    static IN_USE: AtomicU64 = AtomicU64::new(0);
    static OPENED: AtomicU64 = AtomicU64::new(0);
    let bit = 1u64.checked_shl(device as u32).unwrap_or(0);
    if OPENED.load(Acquire) & bit == bit {
        return Ok(());
    }
    let others = IN_USE.fetch_or(bit, AcqRel) & !bit;
    for other in (0..64).filter(|other| others >> other & 1 == 1) {
        for (owner, peer) in [(device, other), (other, device)] {
            match api::enable_peer(owner, peer) {
                Err(error) if error.status() != POOL_ERROR_NOT_SUPPORTED => return Err(error),
                _ => {}
            }
        }
    }
    OPENED.fetch_or(bit, AcqRel);
    Ok(())
}

/// Some versions of PyTorch pass a stale size and stream, so only the pointer is trusted.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_torch_free(ptr: *mut c_void, _: usize, _: c_int, _: pool_stream_t) {
    // This runs in destructors, so it cannot raise. A forked child has nothing to free.
    if !matches!(pool_private_torch_free(ptr), POOL_SUCCESS | POOL_ERROR_FORKED) {
        log!(error, "cannot free a tensor's memory: {}", last_error().to_string_lossy());
    }
}

#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_free(ptr: *mut c_void) -> pool_status {
    status(|| api::free_bound(ptr as u64))
}

/// PyTorch also passes pointers that it did not get from the pool.
#[unsafe(no_mangle)]
pub unsafe extern "C-unwind" fn pool_torch_record_stream(ptr: *mut c_void, stream: pool_stream_t) {
    let status = record_stream(ptr as u64, Stream::new(stream));
    if status != POOL_ERROR_INVALID_POINTER {
        raise_on(status);
    }
}

/// The hook is told no device, so a default stream may be any device's.
#[inline(never)]
fn record_stream(address: u64, stream: Stream) -> pool_status {
    status(|| match stream.is_default() {
        true => api::record_every_default_stream(address),
        false => api::record_stream(address, stream),
    })
}

/// Promises that a stream lives for ever. It may still be captured.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_register(stream: pool_stream_t) -> pool_status {
    status(|| process::get().and_then(|_| order::register_for_bound_blocks(Stream::new(stream))))
}

#[unsafe(no_mangle)]
pub extern "C-unwind" fn pool_torch_empty_cache() {
    raise_on(pool_trim(-1, 0));
}

fn total_bytes(device: c_int) -> Result<u64> {
    process::get()?.device(device)?.total_bytes()
}

/// It starts no CUDA, and holds from a device's next change of fraction or share.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_set_threshold(threshold: f64) {
    THRESHOLD.store(threshold.to_bits(), Release);
}

fn threshold() -> f64 {
    f64::from_bits(THRESHOLD.load(Acquire))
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
        let bytes = (fraction < 1.0).then_some(share);
        api::set_budget(device, |budget| (budget.bytes, budget.threshold) = (bytes, threshold()))
    })
}

/// Takes what the native allocator holds out of the pool's limit, and returns the fraction of the
/// device that the native allocator may hold in all.
#[unsafe(no_mangle)]
pub extern "C" fn pool_private_torch_share(device: c_int, native_bytes: usize) -> f64 {
    let share = guard(|| {
        let taken = native_bytes as u64;
        api::set_budget(device, |budget| (budget.taken, budget.threshold) = (taken, threshold()))?;
        let pool = process::get()?.device(device)?;
        let Some(budget) = pool.budget().bytes else { return Ok(1.0) };
        let left = budget.saturating_sub(pool.held_bytes());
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
    status(|| unsafe { structs::write(out, out_size, || process::get()?.device(device)?.stats()) })
}

/// Calls `visit` for each run of mapped addresses, in address order, with no lock held.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn pool_private_torch_runs(
    device: c_int,
    visit: unsafe extern "C" fn(address: u64, bytes: u64, small: bool, user: *mut c_void),
    user: *mut c_void,
) -> pool_status {
    status(|| {
        for (run, small) in process::get()?.device(device)?.mapped_runs() {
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
