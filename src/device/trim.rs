//! Giving idle memory back: on request, under a limit, and unasked.

use std::time::Instant;

use super::ages::Lately;
use super::device::Shape;
use super::reclaim::{Look, Scope, Unit};
use super::request::Space;
use super::state::State;
use super::{Backing, Pool};
use crate::config::units::MIB;
use crate::driver::memory;
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};
use crate::log::log;
use crate::order;

const TRIM_ROUNDS: usize = 3;
/// No page, and no slab that blocks share, is smaller.
const SMALLEST_UNIT: u64 = 2 * MIB;

/// Who gives memory back unasked.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Tidier {
    /// It leaves slabs alone: `cuMemFree` may wait for the whole device, and a free must not.
    Free,
    Janitor,
}

impl Pool {
    pub fn trim(&self, keep: u64) -> Result<()> {
        let context = self.living_context()?;
        self.release_leftovers()?;
        let Some(context) = context else { return Ok(()) };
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
        self.notice_ended_graphs();
        // A run takes the fence of its latest free, so another thread's can spoil a round.
        for _ in 0..TRIM_ROUNDS {
            let lacks_fence = |fence: &Fence| order::lacks_device_fence(fence.timeline);
            let fenced = self.awaited().iter().any(lacks_fence) && self.fence_device()?;
            self.stall(&self.awaited(), &mut foreign)?;
            if release()? {
                return Ok(());
            }
            if !fenced {
                break;
            }
        }
        foreign
    }

    /// Sets how much may lie idle before a free gives some back. `device_free` is fresh, if known.
    pub(super) fn allow_idle(&self, backing: &Backing, shape: &Shape, device_free: Option<u64>) {
        let squeezed = backing.pages.held() > self.limit(shape)
            || device_free.is_some_and(|free| free < shape.headroom);
        self.state.lock().idle_allowed =
            if squeezed { 0 } else { shape.max_idle.saturating_add(backing.holes) };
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
        let mut unfenced = tidier == Tidier::Janitor && self.release_old(&mut backing, &scope)?;
        let (held, used) = (backing.pages.held(), self.state.lock().counts.used);
        let device_free = || (shape.headroom > 0).then(memory::free_bytes).transpose();
        let for_others = device_free()?.map(|free| (held + free).saturating_sub(shape.headroom));
        let most = self.limit(shape).min(for_others.unwrap_or(u64::MAX));
        if held > most.min(used.saturating_add(shape.max_idle)).max(used) {
            self.collect(&mut backing, Look::Thorough)?;
            let (mut releasable, state) = (0, self.state.lock());
            idle_units(&state, &backing, |_, bytes, _| releasable += bytes);
            backing.holes = state.heap.free_bytes().saturating_sub(releasable);
            drop(state);
            let keep = most.min(
                backing.pages.held().saturating_sub(releasable.saturating_sub(shape.max_idle)),
            );
            let may_go = |unit: Unit| !unit.is_slab || tidier == Tidier::Janitor;
            self.release_down_to(&mut backing, &scope, keep, may_go)?;
            unfenced |= backing.pages.held() > keep && self.lacks_fence(&backing, |_| true);
        }
        self.allow_idle(&backing, shape, device_free()?);
        drop(backing);
        // A later round releases what the fence covers. From this thread it could meet the start of
        // any capture, so it is left to the next allocation, unless a whole round brings none.
        if tidier == Tidier::Janitor && unfenced {
            let was_wanted = std::mem::replace(&mut self.state.lock().wants_fence, true);
            if was_wanted {
                self.fence_device()?;
            }
        }
        Ok(())
    }

    /// Whether one of the `chosen` idle pages and slabs, or a moved page, waits for a device fence.
    fn lacks_fence(&self, backing: &Backing, chosen: impl Fn(u64) -> bool) -> bool {
        let mut owners: Vec<_> = backing.retiring.iter().map(|(_, fence)| fence.timeline).collect();
        idle_units(&self.state.lock(), backing, |start, _, owner| {
            if owners.last() != Some(&owner) && chosen(start) {
                owners.push(owner);
            }
        });
        owners.into_iter().any(|id| id != NOBODY && order::lacks_device_fence(id))
    }

    /// Says whether old memory is left that waits for a device fence.
    fn release_old(&self, backing: &mut Backing, scope: &Scope) -> Result<bool> {
        let Some(timeout) = self.settings.idle_timeout else { return Ok(false) };
        let fresh = Lately::new();
        let Some(freed) = self.state.lock().freed_lately.replace(fresh) else { return Ok(false) };
        let now = Instant::now();
        let due = backing.ages.is_due(now, timeout);
        if due || !freed.is_empty() {
            backing.ages.update(backing.pages.units(), freed, now);
        }
        if !due {
            return Ok(false);
        }
        let old = backing.ages.older_than(now, timeout);
        self.collect(backing, Look::Thorough)?;
        self.release_if(backing, scope, &Space::ALL, u64::MAX, |unit| {
            old.contains_key(&unit.start)
        })?;
        Ok(self.lacks_fence(backing, |start| old.contains_key(&start)))
    }
}

/// Visits the start, bytes and owner of each page and slab that lies wholly in one free block, and
/// that no living graph keeps.
fn idle_units(state: &State, backing: &Backing, mut visit: impl FnMut(u64, u64, TimelineId)) {
    for owner in state.heap.owners().chain([NOBODY]) {
        for space in Space::ALL {
            let least = if space == Space::FIXED { 1 } else { SMALLEST_UNIT };
            for run in state.heap.rising(owner, space.0, least).map(|run| &state.heap[run]) {
                match backing.pages.slab_at(run.address).filter(|_| run.is_whole_region()) {
                    Some(bytes) => visit(run.address, bytes, owner),
                    None => (backing.pages.inside(run.range()))
                        .for_each(|page| visit(page.start, page.end - page.start, owner)),
                }
            }
        }
    }
}
