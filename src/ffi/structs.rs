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

/// # Safety
/// `given` is NULL or has `size` readable bytes.
pub unsafe fn read_options(given: *const pool_options_t, size: usize) -> Result<Options> {
    if given.is_null() {
        return Ok(Options::DEFAULT);
    }
    // SAFETY: by this function's contract.
    let bytes = unsafe { std::slice::from_raw_parts(given.cast::<u8>(), size) };
    let (known, unknown) = bytes.split_at(size.min(size_of::<pool_options_t>()));
    let mut raw = pool_options_t::default();
    // SAFETY: `known` is no longer than the struct, in which every bit pattern is valid.
    unsafe { (&raw mut raw).cast::<u8>().copy_from_nonoverlapping(known.as_ptr(), known.len()) };

    let refuse = |what: String| Err(Error::invalid_argument(format!("pool_options_t: {what}")));
    if raw.reserved != 0 || unknown.iter().any(|&byte| byte != 0) {
        return refuse("a field that this version does not know is not zero".into());
    }
    if raw.flags & !(POOL_FLAG_SYNC | POOL_FLAG_DEVICE | POOL_FLAG_STREAM_BOUND) != 0 {
        return refuse(format!("flags {:#x} has a bit that this version does not know", raw.flags));
    }
    let [sync, bound] = [POOL_FLAG_SYNC, POOL_FLAG_STREAM_BOUND]
        .map(|mark_has_uses| raw.flags & mark_has_uses != 0);
    if sync && bound {
        return refuse("POOL_FLAG_SYNC and POOL_FLAG_STREAM_BOUND exclude each other".into());
    }
    if raw.alignment != 0 && !raw.alignment.is_power_of_two() {
        return refuse(format!("alignment {} is not a power of two", raw.alignment));
    }
    let kind = match raw.kind {
        POOL_KIND_DEVICE => Kind::Device,
        POOL_KIND_MANAGED => Kind::Managed,
        POOL_KIND_FIXED => Kind::Fixed,
        other => return refuse(format!("kind {other} is not known to this version")),
    };
    Ok(Options {
        alignment: raw.alignment.max(Options::DEFAULT.alignment),
        tag: raw.tag,
        kind,
        sync,
        bound,
        heap: HeapId::from_number(raw.heap),
        device: (raw.flags & POOL_FLAG_DEVICE != 0 || raw.device != 0).then_some(raw.device),
        ..Options::DEFAULT
    })
}
