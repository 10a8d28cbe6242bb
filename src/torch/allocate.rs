//! Sends each request to the pool or to the native allocator, and has each give way to the other.
//!
//! It owns the order of attempts, and no state. A request fails for want of memory only after both
//! allocators have given up what they can, unless it is its heap's own limit that refuses it.

use super::accounts::Accounts;
use super::graph_pools::{self, GraphPool};
use super::types::{Observer, PoolId, Route};
use super::{budget, free, host, pool, streams, whole_device};
use crate::abi::{
    POOL_ERROR_INVALID_CONTEXT, POOL_ERROR_OUT_OF_MEMORY, pool_stats_t, pool_stream_t,
};
use crate::api;
use crate::driver::Stream;
use crate::error::{Error, Result};
use crate::heap::HeapId;

struct Request<'a> {
    size: usize,
    device: i32,
    handle: pool_stream_t,
    /// The graph pool or `MemPool` that it is for.
    graph_pool: Option<GraphPool>,
    accounts: Accounts<'a>,
    observer: Option<&'a Observer>,
}

/// `size` is not 0. The warm path takes the heap's lock, and then that of the accounts.
#[inline(always)]
pub fn allocate(
    size: usize,
    device: i32,
    handle: pool_stream_t,
    route: Route,
    observer: Option<&Observer>,
) -> Result<u64> {
    let accounts = Accounts::of(device, observer)?;
    if route == Route::OwnStream
        && observer.is_none()
        && !pool::is_in_fixed()
        && !free::any_held_back()
        && budget::is_up_to_date(accounts.device)
        && let Some(address) = pool::allocate_warm(size, device, Stream::new(handle))?
    {
        accounts.allocated_warm(size as u64);
        return Ok(address);
    }
    Request { size, device, handle, graph_pool: None, accounts, observer }.serve(route)
}

/// The same where a graph pool or a `MemPool` takes the stream's allocations.
pub fn allocate_in_pool(
    (size, device, handle): (usize, i32, pool_stream_t),
    (route, id): (Route, PoolId),
    observer: Option<&Observer>,
) -> Result<u64> {
    let accounts = Accounts::of(device, observer)?;
    let graph_pool = Some(graph_pools::find(accounts.device, id));
    Request { size, device, handle, graph_pool, accounts, observer }.serve(route)
}

/// Whether more memory on the device would let the request through.
fn is_device_short(result: &Result<u64>) -> bool {
    let is_short =
        |error: &Error| error.status() == POOL_ERROR_OUT_OF_MEMORY && !error.is_over_heap_limit();
    result.as_ref().is_err_and(is_short)
}

impl Request<'_> {
    #[cold]
    #[inline(never)]
    fn serve(&self, route: Route) -> Result<u64> {
        free::free_held_back(self.observer);
        let is_own_stream = streams::admit(self.accounts.device, Stream::new(self.handle), route);
        // An `ExternalStream` may be gone before its memory is, so only a heap that has an end serves one.
        let is_pools = !pool::is_in_fixed()
            && self.graph_pool.map_or(is_own_stream, |pool| pool.heap.is_some());
        let result = if is_pools { self.serve_from_pool() } else { self.serve_from_native() };
        if result.as_ref().is_err_and(|error| error.status() == POOL_ERROR_OUT_OF_MEMORY) {
            self.accounts.count_out_of_memory();
        }
        result
    }

    fn serve_from_pool(&self) -> Result<u64> {
        // Tensors that were sent and then dropped on both sides come back only here, as at PyTorch's misses.
        if api::has_exported() {
            host::free_leftovers()?;
        }
        let mut result = self.try_pool();
        if is_device_short(&result) && host::free_leftovers()? {
            result = self.try_pool();
        }
        // Emptying the native cache calls cudaFree, which would break a capture.
        if is_device_short(&result) && !host::may_be_capturing_anywhere() {
            self.accounts.count_retry();
            if budget::reserved_bytes(&host::native_usage(self.device)?) > 0 {
                host::native_empty_cache()?;
                budget::native_changed();
                result = self.try_pool();
            }
        }
        // A tensor from elsewhere would escape its heap's limit and statistics.
        if is_device_short(&result)
            && self.graph_pool.is_none()
            && api::thread_heap(self.device).is_none()
        {
            return self.borrow()?.map_or(result, Ok);
        }
        match result {
            // The pool serves no green context.
            Err(error) if error.status() == POOL_ERROR_INVALID_CONTEXT => self.serve_from_native(),
            result => result,
        }
    }

    /// The last resort of a request that is the pool's.
    fn borrow(&self) -> Result<Option<u64>> {
        let lenders = graph_pools::lenders(self.accounts.device);
        for &lender in lenders.iter().filter(|pool| pool.heap.is_some()) {
            let lent = Request { graph_pool: Some(lender), ..*self }.try_pool();
            if !is_device_short(&lent) {
                return lent.map(Some);
            }
        }
        // Beside another device's capture, native can empty only this device's cache, and only for
        // a request of its own.
        let has_kept_cache =
            host::may_be_capturing_anywhere() && !host::may_be_capturing(self.device);
        if has_kept_cache {
            whole_device::trim(self.device, self.observer)?;
        }
        let native_lends = lenders.iter().any(|pool| pool.heap.is_none());
        if has_kept_cache || native_lends { self.try_native() } else { Ok(None) }
    }

    fn serve_from_native(&self) -> Result<u64> {
        if let Some(address) = self.try_native()? {
            return Ok(address);
        }
        self.accounts.count_retry();
        whole_device::trim(self.device, self.observer)?;
        self.try_native()?.ok_or_else(|| {
            Error::new(
                POOL_ERROR_OUT_OF_MEMORY,
                "the request was for fixed(), an ExternalStream or a MemPool with its own \
                 allocator, which PyTorch's own allocator serves. The pool has given up its idle \
                 pages.",
            )
        })
    }

    fn try_pool(&self) -> Result<u64> {
        if !budget::is_up_to_date(self.accounts.device) {
            budget::read_native(self.accounts)?;
        }
        let (size, device, stream) = (self.size, self.device, Stream::new(self.handle));
        let address = match self.graph_pool {
            Some(graph_pool) => {
                let address = pool::allocate_in(graph_pool, size, device, stream)?;
                // An open capture may use it, even if its own stream is not in that.
                if host::may_be_capturing(device) {
                    graph_pools::capture_live_tensors(self.accounts.device, graph_pool.heap)?;
                }
                address
            }
            None => pool::allocate(size, device, stream)?,
        };
        self.accounts.allocated_at(address).map(|()| address)
    }

    /// `None` if it is out of memory.
    fn try_native(&self) -> Result<Option<u64>> {
        budget::read_native(self.accounts)?;
        budget::bound_native(self.accounts.device)?;
        let address = host::native_allocate(self.size, self.handle, pool::is_in_fixed())?;
        budget::read_native(self.accounts)?;
        Ok(address)
    }
}

/// About the largest request of this thread's that would be served, if the driver has `device_free`
/// bytes left. cuDNN's search sizes its workspace by this, and does not always survive a refusal.
pub fn largest_request(device: i32, device_free: u64) -> Result<u64> {
    let under_limit = |stats: &pool_stats_t| stats.limit_bytes.saturating_sub(stats.held_bytes);
    let all = api::stats(device)?;
    let on_device = under_limit(&all).min(device_free).max(all.largest_free_bytes);
    let heap = api::thread_heap(device).map(HeapId::number);
    let own = api::heap_stats(heap.map_or_else(|| api::heap_get(device, "default"), Ok)?)?;
    Ok(on_device.min(under_limit(&own).max(own.largest_free_bytes)))
}
