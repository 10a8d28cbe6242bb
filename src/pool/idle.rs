//! Giving idle memory back: on request, under a limit, and unasked.

use std::time::Instant;

use super::ages::Lately;
use super::device::Shape;
use super::reclaim::{Look, Scope, Unit};
use super::request::Space;
use super::{Backing, Pool};
use crate::driver::memory;
use crate::error::Result;
use crate::log::log;

/// Who gives memory back unasked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tidier {
    /// It leaves slabs alone: `cuMemFree` may wait for the whole device, and a free must not.
    Free,
    Janitor,
}

impl Pool {
    pub(super) fn limit(&self, shape: &Shape) -> u64 {
        self.state.lock().limit.unwrap_or(shape.limit)
    }

    pub fn trim(&self, keep: u64) -> Result<()> {
        let Some(context) = self.living_context()? else { return Ok(()) };
        let scope = Scope::enter(context)?;
        let release = || -> Result<bool> {
            let mut backing = self.backing.lock();
            self.collect(&mut backing, Look::Thorough)?;
            self.release_down_to(&mut backing, &scope, keep, |_| true)?;
            backing.refused_reservation = u64::MAX;
            // What was given back is not to be grown into again as if it were needed.
            let counts = &mut self.state.lock().counts;
            let peaks = counts.peaks();
            peaks.policy = peaks.policy.min(backing.pages.held());
            Ok(backing.pages.held() <= keep)
        };
        let mut foreign = Ok(());
        if release()? {
            return Ok(());
        }
        self.stall(&self.awaited(), &mut foreign)?;
        if release()? { Ok(()) } else { foreign }
    }

    pub fn set_limit(&self, bytes: u64) -> Result<()> {
        // With the pages locked, so that a miss under way cannot grow past it afterwards.
        let held = {
            let backing = self.backing.lock();
            self.state.lock().limit = Some(bytes);
            backing.pages.held()
        };
        let trimmed = if held > bytes { self.trim(bytes) } else { Ok(()) };
        self.allow_idle(&self.backing.lock(), self.shape()?, None);
        trimmed
    }

    /// Sets how much may lie idle before a free gives some back. `device_free` is fresh, if known.
    pub(super) fn allow_idle(&self, backing: &Backing, shape: &Shape, device_free: Option<u64>) {
        let squeezed = backing.pages.held() > self.limit(shape)
            || device_free.is_some_and(|free| free < shape.headroom);
        self.state.lock().idle_allowed = if squeezed { 0 } else { shape.max_idle };
    }

    /// Gives back what the settings and the limit want gone, as far as it is finished. It waits
    /// for no fence, and not for the pages' lock.
    #[cold]
    pub fn tidy(&self, tidier: Tidier) {
        if let Err(error) = self.try_tidy(tidier) {
            log!(debug, device = self.device, "idle memory was not given back: {error}");
        }
    }

    fn try_tidy(&self, tidier: Tidier) -> Result<()> {
        let Some(context) = self.living_context()? else { return Ok(()) };
        let Some(mut backing) = self.backing.try_lock() else { return Ok(()) };
        let (shape, scope) = (self.shape()?, Scope::enter(context)?);
        if tidier == Tidier::Janitor {
            self.release_old(&mut backing, &scope)?;
        }
        let (held, used) = (backing.pages.held(), self.state.lock().counts.used);
        let device_free = || (shape.headroom > 0).then(memory::free_bytes).transpose();
        let for_others = device_free()?.map(|free| (held + free).saturating_sub(shape.headroom));
        let keep = self
            .limit(shape)
            .min(used.saturating_add(shape.max_idle))
            .min(for_others.unwrap_or(u64::MAX));
        if held > keep.max(used) {
            self.collect(&mut backing, Look::Thorough)?;
            let may_go = |unit: Unit| !unit.is_slab || tidier == Tidier::Janitor;
            self.release_down_to(&mut backing, &scope, keep, may_go)?;
        }
        self.allow_idle(&backing, shape, device_free()?);
        Ok(())
    }

    fn release_old(&self, backing: &mut Backing, scope: &Scope) -> Result<()> {
        let Some(timeout) = self.settings.idle_timeout else { return Ok(()) };
        let fresh = Lately::new();
        let Some(freed) = self.state.lock().freed_lately.replace(fresh) else { return Ok(()) };
        let now = Instant::now();
        let due = backing.ages.is_due(now, timeout);
        if due || !freed.is_empty() {
            backing.ages.update(backing.pages.units(), freed, now);
        }
        if due {
            let old = backing.ages.older_than(now, timeout);
            self.collect(backing, Look::Thorough)?;
            self.release_if(backing, scope, &Space::ALL, u64::MAX, |unit| {
                old.contains_key(&unit.start)
            })?;
        }
        Ok(())
    }
}
