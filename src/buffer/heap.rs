//! A named heap for Rust programs. It owns only a handle, and reaches the pool through the C
//! functions of `process_pool`, so dropping it changes nothing.

use std::ffi::CString;

use super::ordinal;
use super::process_pool::{check, graph_heap_functions, heap_functions};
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

    /// Makes a heap whose graphs share its memory, as `pool_graph_heap_create` does. No name finds it.
    ///
    /// # Safety
    /// A launch writes wherever its capture's dropped buffers were, and other buffers of the heap may
    /// lie there by then. So never run two of its graphs at once, order each launch with all other
    /// work on the heap's buffers, and afterwards treat as undefined the contents of those that were
    /// allocated after that graph's capture.
    pub unsafe fn for_graphs(device: usize) -> Result<Self> {
        let create = graph_heap_functions()?.pool_graph_heap_create;
        let mut handle = 0;
        // SAFETY: `handle` is a local.
        check(unsafe { create(ordinal(device), &mut handle) })?;
        Ok(Self { handle, device, name: format!("graph heap {handle:#x}") })
    }

    /// The name that it was found by or, for a graph heap, the one that reports give it.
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
