//! A named heap for Rust programs. It owns only a handle, and reaches the pool through the C
//! functions of `process_pool`, so dropping it changes nothing.

use std::ffi::CString;

use super::ordinal;
use super::process_pool::{check, heap_functions};
use crate::abi::{pool_heap_t, pool_stats_t};
use crate::error::{Error, Result};

/// A named set of blocks on one device, with its own statistics and limit.
///
/// The heap lasts until [`release`](Self::release), whatever becomes of this value.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Heap {
    handle: pool_heap_t,
    device: usize,
    name: String,
}

impl Heap {
    /// Finds or makes the device's heap of that name, as `pool_heap_get` does.
    ///
    /// A name is 1 to 63 bytes with no control character. `"default"` is the heap of every buffer
    /// that names none.
    pub fn get(device: usize, name: &str) -> Result<Self> {
        let c_name = CString::new(name).map_err(|_| {
            Error::invalid_argument(format!("a heap's name must not contain a NUL: {name:?}"))
        })?;
        let get = heap_functions()?.pool_heap_get;
        let mut handle = 0;
        // SAFETY: the name is a C string, and `handle` is a local.
        check(unsafe { get(ordinal(device), c_name.as_ptr(), &mut handle) })?;
        Ok(Self { handle, device, name: name.to_owned() })
    }

    /// The name that it was found by.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Its device's number.
    pub fn device(&self) -> usize {
        self.device
    }

    /// Its handle, for C code in the same process.
    pub fn handle(&self) -> pool_heap_t {
        self.handle
    }

    /// The statistics of this heap alone.
    pub fn stats(&self) -> Result<pool_stats_t> {
        let read = heap_functions()?.pool_heap_stats;
        let mut stats = pool_stats_t::default();
        // SAFETY: `stats` has that many writable bytes.
        check(unsafe { read(self.handle, &mut stats, size_of::<pool_stats_t>()) })?;
        Ok(stats)
    }

    /// Sets or lifts the most bytes that this heap may hold.
    pub fn set_limit(&self, bytes: Option<usize>) -> Result<()> {
        check((heap_functions()?.pool_heap_set_limit)(self.handle, bytes.unwrap_or(usize::MAX)))
    }

    /// Ends the heap and frees its name, without waiting. Live buffers stay valid until dropped.
    pub fn release(self) -> Result<()> {
        check((heap_functions()?.pool_heap_release)(self.handle))
    }
}
