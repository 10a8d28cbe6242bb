//! A device's part in replacing `cudaMalloc`: cached driver allocations, and the bound on idle memory.
//!
//! The allocations are outside the heaps, because code that the hooks miss may free one at any time.
//! Invariant: none is handed out, kept or released before the driver has confirmed its id.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::time::{Duration, Instant};

use super::cache::{Allocation, Cache};
use super::release::PageOrSlab;
use super::supply::{DriverScope, PageSupply};
use super::{Device, Extent};
use crate::abi::POOL_ERROR_OUT_OF_MEMORY;
use crate::driver::{Context, CurrentContext, code, memory};
use crate::error::{Error, Result};
use crate::heap::Polling;
use crate::log::log;
use crate::order;
use crate::pages::footprint;
use crate::sync::Lock;

/// The tag of `cudaMallocAsync`'s blocks, whose `cudaFree` does not wait. It spells "asyn".
pub const ASYNC_TAG: u64 = 0x6173_796e;

/// Idle memory takes at most one part in this many of what would be free without the replacement.
const IDLE_PARTS: u64 = 4;
/// `cuMemGetInfo` is too slow for every free. Its answer serves for this long,
const READING_LASTS: Duration = Duration::from_millis(10);
/// or until one part in this many of the device has become idle.
const READING_PARTS: u64 = 256;

#[derive(Default)]
pub struct Replacement {
    state: Lock<State>,
    /// The cache's bytes. They count against the device's limit, and grow only with the supply locked.
    held: AtomicU64,
    /// Until the hooks have allocated in the pool, its idle memory is some other host's concern.
    pub uses_pool: AtomicBool,
    /// The release threshold that the program has given CUDA's pool, which this one stands in for.
    pub threshold: AtomicU64,
}

#[derive(Default)]
struct State {
    context: Option<&'static Context>,
    cache: Cache,
    reading: Option<Reading>,
}

#[derive(Clone, Copy)]
struct Reading {
    /// The device's free bytes, with those that the cache and the pool held.
    free_or_held: u64,
    idle: u64,
    at: Instant,
}

/// What a free finds at an address.
pub enum Cached {
    Live(&'static Context, Allocation),
    Idle,
}

impl Replacement {
    pub(super) fn held(&self) -> u64 {
        self.held.load(Relaxed)
    }

    fn edit<T>(&self, edit: impl FnOnce(&mut State) -> T) -> T {
        let mut state = self.state.lock();
        let result = edit(&mut state);
        self.held.store(state.cache.held, Relaxed);
        result
    }

    /// The context of the allocations, if there are any. A reset has freed them all.
    fn context(&self) -> Result<Option<&'static Context>> {
        let Some(context) = (self.held() > 0).then(|| self.state.lock().context).flatten() else {
            return Ok(None);
        };
        if context.is_alive()? {
            return Ok(Some(context));
        }
        self.edit(|state| {
            if state.context.is_some_and(|own| own.is(context)) {
                *state = State::default();
            }
        });
        Ok(None)
    }

    /// Whether the driver still has the allocation. If not, it is forgotten.
    fn confirm(&self, allocation: Allocation) -> Result<bool> {
        let is_there = memory::allocation_id(allocation.address)? == Some(allocation.id);
        if !is_there {
            self.forget(allocation);
        }
        Ok(is_there)
    }

    pub fn forget(&self, allocation: Allocation) {
        self.edit(|state| {
            state.cache.forget(allocation);
            state.reading = None;
        });
    }

    pub fn find(&self, address: u64) -> Result<Option<Cached>> {
        let found = (self.held() > 0).then(|| self.state.lock().cache.find(address)).flatten();
        let Some((allocation, is_live)) = found else { return Ok(None) };
        let Some(context) = self.context()? else { return Ok(None) };
        let _entered = context.enter()?;
        let cached = if is_live { Cached::Live(context, allocation) } else { Cached::Idle };
        Ok(self.confirm(allocation)?.then_some(cached))
    }

    /// Frees an allocation that has left the cache. The supply is locked, so that a miss on another
    /// thread finds the memory either idle or free.
    fn release(&self, allocation: Allocation, _: &PageSupply, _: &DriverScope) -> Result<()> {
        let free = |is_there| if is_there { memory::free(allocation.address) } else { Ok(()) };
        self.confirm(allocation).and_then(free).inspect_err(|_| self.put_back(allocation))
    }

    /// After a failure, so that the allocation is idle again and not lost.
    fn put_back(&self, allocation: Allocation) {
        self.edit(|state| {
            state.cache.add(allocation);
            state.cache.keep(allocation);
        });
    }
}

impl Device {
    /// `context` is this device's.
    pub fn allocate_cached(&self, context: &'static Context, size: u64) -> Result<u64> {
        let own = &self.replacement;
        if size > self.config()?.total {
            return Err(self.no_room_for(size));
        }
        let (size, _entered) = (footprint(size), context.enter()?);
        while let Some(allocation) = own.edit(|state| {
            if !state.context.is_some_and(|own| own.is(context)) {
                *state = State { context: Some(context), ..State::default() };
            }
            state.cache.take(size)
        }) {
            if own.confirm(allocation).inspect_err(|_| own.put_back(allocation))? {
                return Ok(allocation.address);
            }
        }
        let address = match self.grow_cache(context, size)? {
            Some(address) => address,
            None => {
                // Allocations that were freed unseen still count against the limit.
                let all = own.state.lock().cache.all();
                all.into_iter().try_for_each(|allocation| own.confirm(allocation).map(drop))?;
                self.trim(0)?;
                self.grow_cache(context, size)?.ok_or_else(|| self.no_room_for(size))?
            }
        };
        self.bound_idle();
        Ok(address)
    }

    fn no_room_for(&self, size: u64) -> Error {
        let message = format!("device {} has no room for {size} bytes", self.number);
        Error::new(POOL_ERROR_OUT_OF_MEMORY, message)
    }

    /// `None` if it does not fit even with the cache's idle allocations released.
    fn grow_cache(&self, context: &'static Context, size: u64) -> Result<Option<u64>> {
        let (own, scope) = (&self.replacement, DriverScope::enter(context)?);
        let supply = self.supply.lock();
        let address = loop {
            if size <= self.room_under_limit()?.unwrap_or(u64::MAX) {
                match memory::allocate(size, false) {
                    Err(error) if error.is(code::OUT_OF_MEMORY) => {}
                    result => break result?,
                }
            }
            let keep = own.state.lock().cache.idle.saturating_sub(size);
            if !self.evict(keep, &supply, &scope)? {
                return Ok(None);
            }
        };
        // Without its id it cannot be cached, and is the program's as any `cudaMalloc` would be.
        if let Ok(Some(id)) = memory::allocation_id(address) {
            own.edit(|state| state.cache.add(Allocation { address, size, id }));
        }
        log!(debug, device = self.number, size, "cudaMalloc went to the driver");
        Ok(Some(address))
    }

    /// What the pool and the cache may still grow by, if the device has a limit.
    pub fn room_under_limit(&self) -> Result<Option<u64>> {
        let limit = self.limit(self.config()?);
        Ok((limit != u64::MAX).then(|| limit.saturating_sub(self.held_bytes())))
    }

    /// Waits as `cudaFree` does, and keeps the allocation for reuse. False if CUDA had better free it:
    /// it is too large to keep, or only CUDA can wait without harm to a capture or in this context.
    pub fn keep_cached(&self, context: &'static Context, allocation: Allocation) -> Result<bool> {
        if allocation.size > self.idle_allowed(context, allocation.size, 0)? {
            return Ok(false);
        }
        let mut devices = self.peers();
        devices.push(self.number);
        let current = CurrentContext::get()?;
        if !current.selects(context) && current != CurrentContext::NONE {
            devices.push(current.or_first()?.device);
        }
        let kept = order::wait_beside_captures(&devices)?
            && self.replacement.edit(|state| state.cache.keep(allocation));
        self.bound_idle();
        Ok(kept)
    }

    /// The most that may lie idle, once `freed` more bytes of the cache and `in_pool` of the pool do.
    fn idle_allowed(&self, context: &'static Context, freed: u64, in_pool: u64) -> Result<u64> {
        let (own, config) = (&self.replacement, self.config()?);
        let (idle, reading) = own.edit(|state| (state.cache.idle + freed + in_pool, state.reading));
        let serves = |reading: &Reading| {
            reading.at.elapsed() < READING_LASTS
                && idle <= reading.idle + config.total / READING_PARTS
        };
        let held = own.held() + self.held_bytes();
        let reading = match reading.filter(serves) {
            Some(reading) => reading,
            None => {
                let _scope = DriverScope::enter(context)?;
                let free_or_held = memory::free_bytes()? + held;
                *own.state.lock().reading.insert(Reading { free_or_held, idle, at: Instant::now() })
            }
        };
        let unused = (reading.free_or_held + idle).saturating_sub(held);
        let most =
            if self.settings.max_idle.is_some() { config.max_idle } else { unused / IDLE_PARTS };
        let under_limit =
            (self.limit(config).saturating_add(idle)).saturating_sub(self.held_bytes());
        Ok(most.min(unused.saturating_sub(config.headroom)).min(under_limit))
    }

    /// Releases what lies idle beyond the bound. The call that this follows has succeeded, so a
    /// failure here is not reported to it.
    pub fn bound_idle(&self) {
        if let Err(error) = self.bound_cache().and_then(|()| self.bound_pool()) {
            log!(debug, device = self.number, "idle memory was not given back: {error}");
        }
    }

    fn bound_cache(&self) -> Result<()> {
        let Some(context) = self.replacement.context()? else { return Ok(()) };
        self.release_cached(self.idle_allowed(context, 0, 0)?).map(drop)
    }

    /// It waits for nothing, and so leaves slabs: `cuMemFree` may wait for the whole device.
    pub fn bound_pool(&self) -> Result<()> {
        if !self.replacement.uses_pool.load(Relaxed) {
            return Ok(());
        }
        let Some(context) = self.living_context()? else { return Ok(()) };
        let used = self.used_bytes();
        let allowed = self.idle_allowed(context, 0, self.held_bytes().saturating_sub(used))?;
        let left = allowed.saturating_sub(self.replacement.state.lock().cache.idle);
        let keep = used.saturating_add(left).max(self.config()?.preallocate);
        self.release_finished(keep, &|unit| !unit.is_slab)
    }

    /// Makes the device fence that a capture has kept from a `cudaFree`.
    pub fn fence_freed_blocks(&self) -> Result<()> {
        let is_owed =
            self.replacement.uses_pool.load(Relaxed) && self.state.lock().unfenced_bytes > 0;
        if is_owed && Context::can_record() { self.fence_device().map(drop) } else { Ok(()) }
    }

    /// Releases all that would be free without the replacement.
    pub fn release_replaced(&self) -> Result<()> {
        self.release_cached(0)?;
        match self.replacement.uses_pool.load(Relaxed) {
            true => self.release_finished(0, &|_| true),
            false => Ok(()),
        }
    }

    fn release_finished(&self, keep: u64, may_go: &dyn Fn(PageOrSlab) -> bool) -> Result<()> {
        let keep = keep.max(self.replacement.threshold.load(Relaxed));
        if self.held_bytes() <= keep {
            return Ok(());
        }
        let Some(context) = self.living_context()? else { return Ok(()) };
        let (scope, supply) = (DriverScope::enter(context)?, &mut *self.supply.lock());
        self.poll(supply, Extent::Device, Polling::All)?;
        self.release_down_to(supply, &scope, (Extent::Device, keep), may_go)
    }

    /// Releases the cache's idle allocations down to `keep` bytes, and says whether there were any.
    pub fn release_cached(&self, keep: u64) -> Result<bool> {
        if keep > 0 && self.replacement.state.lock().cache.idle <= keep {
            return Ok(false);
        }
        let Some(context) = self.replacement.context()? else { return Ok(false) };
        let scope = DriverScope::enter(context)?;
        self.evict(keep, &self.supply.lock(), &scope)
    }

    fn evict(&self, keep: u64, supply: &PageSupply, scope: &DriverScope) -> Result<bool> {
        let mut any = false;
        while let Some(allocation) = self.replacement.edit(|state| state.cache.evict(keep)) {
            self.replacement.release(allocation, supply, scope)?;
            any = true;
        }
        Ok(any)
    }

    /// A round of the trim thread, for `VMMPOOL_HEADROOM` and `VMMPOOL_IDLE_TIMEOUT`.
    pub fn release_cached_unasked(&self) -> Result<()> {
        let own = &self.replacement;
        self.bound_cache()?;
        let since = self.settings.idle_timeout.and_then(|time| Instant::now().checked_sub(time));
        let (Some(since), Some(context)) = (since, own.context()?) else { return Ok(()) };
        let (scope, supply) = (DriverScope::enter(context)?, self.supply.lock());
        let old = own.edit(|state| state.cache.evict_idle_since(since));
        // One failure must not lose the others.
        let released = old.into_iter().map(|allocation| own.release(allocation, &supply, &scope));
        released.reduce(Result::and).unwrap_or(Ok(()))
    }
}
