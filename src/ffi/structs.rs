//! Reading and writing a caller's memory. A struct grows at its end, so the caller's may be shorter or
//! longer than ours.

use crate::abi::*;
use crate::error::{Error, Result};
use crate::heap::{HeapId, Kind, Options};

/// Fills the caller's struct with what `make` gives. Whatever else it has is zeroed, and all of
/// it is if `make` fails.
///
/// # Safety
/// `out` is NULL or has `size` writable bytes, and `T` has no padding.
pub unsafe fn write<T>(out: *mut T, size: usize, make: impl FnOnce() -> Result<T>) -> Result<()> {
    if out.is_null() {
        return Err(Error::invalid_argument("the out pointer is NULL"));
    }
    let out = out.cast::<u8>();
    // SAFETY: by this function's contract.
    unsafe { out.write_bytes(0, size) };
    let value = make()?;
    // SAFETY: no more is copied than either side has.
    unsafe { out.copy_from_nonoverlapping((&raw const value).cast(), size.min(size_of::<T>())) };
    Ok(())
}

/// Copies all of `text` or none of it, then a NUL. Returns the size that all of it needs.
///
/// # Safety
/// `out` is NULL or has `capacity` writable bytes.
pub unsafe fn write_text(out: *mut std::ffi::c_char, capacity: usize, text: &str) -> usize {
    if !out.is_null() && capacity > 0 {
        let copied = if text.len() < capacity { text.len() } else { 0 };
        // SAFETY: `copied` is less than `capacity`.
        unsafe {
            out.copy_from_nonoverlapping(text.as_ptr().cast(), copied);
            out.add(copied).write(0);
        }
    }
    text.len() + 1
}

/// # Safety
/// `name` is NULL or a C string that outlives the result.
pub unsafe fn read_heap_name<'a>(name: *const std::ffi::c_char) -> Result<&'a str> {
    if name.is_null() {
        return Err(Error::invalid_argument("the heap's name is NULL"));
    }
    // SAFETY: by this function's contract.
    let name = unsafe { std::ffi::CStr::from_ptr(name) };
    name.to_str()
        .map_err(|error| Error::invalid_argument(format!("the heap's name is not UTF-8: {error}")))
}

/// The caller's options, checked. NULL is all zeros.
///
/// # Safety
/// `given` is NULL or has `size` readable bytes.
#[inline(always)]
pub unsafe fn read_options(given: *const pool_options_t, size: usize) -> Result<Options> {
    let bytes = if given.is_null() {
        &[]
    } else {
        // SAFETY: by this function's contract.
        unsafe { std::slice::from_raw_parts(given.cast::<u8>(), size) }
    };
    let (raw, unknown) = match bytes.split_at_checked(size_of::<pool_options_t>()) {
        // SAFETY: it is all there, and every bit pattern is valid.
        Some((_, unknown)) => (unsafe { given.read_unaligned() }, unknown),
        None => (from_shorter(bytes), &[][..]),
    };
    let pool_options_t { alignment, tag, kind, flags, device, reserved, heap } = raw;
    if reserved != 0 || unknown.iter().any(|&byte| byte != 0) {
        return Err(refusal("a field that this version does not know is not zero"));
    }
    if flags & !(POOL_FLAG_SYNC | POOL_FLAG_DEVICE | POOL_FLAG_STREAM_BOUND) != 0 {
        return Err(refusal(&format!(
            "flags {flags:#x} has a bit that this version does not know"
        )));
    }
    let (sync, bound) = (flags & POOL_FLAG_SYNC != 0, flags & POOL_FLAG_STREAM_BOUND != 0);
    if sync && bound {
        return Err(refusal("POOL_FLAG_SYNC and POOL_FLAG_STREAM_BOUND exclude each other"));
    }
    if alignment != 0 && !alignment.is_power_of_two() {
        return Err(refusal(&format!("alignment {alignment} is not a power of two")));
    }
    let kind = match kind {
        POOL_KIND_DEVICE => Kind::Device,
        POOL_KIND_MANAGED => Kind::Managed,
        POOL_KIND_FIXED => Kind::Fixed,
        POOL_KIND_NETWORK => Kind::Network,
        other => return Err(refusal(&format!("kind {other} is not known to this version"))),
    };
    Ok(Options {
        alignment: alignment.max(Options::DEFAULT.alignment),
        tag,
        kind,
        sync,
        bound,
        heap: HeapId::from_number(heap),
        device: (flags & POOL_FLAG_DEVICE != 0 || device != 0).then_some(device),
        ..Options::DEFAULT
    })
}

#[cold]
fn refusal(what: &str) -> Error {
    Error::invalid_argument(format!("pool_options_t: {what}"))
}

/// The options of a caller that knows fewer fields. It goes word by word, since a copy of varying
/// length stalls the reads that follow it.
#[inline(always)]
fn from_shorter(bytes: &[u8]) -> pool_options_t {
    let (whole, rest) = bytes.as_chunks::<8>();
    let word = |index: usize| match whole.get(index) {
        Some(word) => *word,
        None if index == whole.len() && !rest.is_empty() => {
            std::array::from_fn(|at| rest.get(at).copied().unwrap_or(0))
        }
        None => [0; 8],
    };
    let words: [[u8; 8]; size_of::<pool_options_t>() / 8] = std::array::from_fn(word);
    // SAFETY: every bit pattern is valid.
    unsafe { std::mem::transmute(words) }
}
