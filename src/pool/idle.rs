//! Giving idle memory back: on request, under a limit, and unasked.

use std::collections::VecDeque;
use std::time::{Duration, Instant};

use super::device::Shape;
use super::reclaim::{Look, Scope};
use super::{Backing, Pool};
use crate::driver::memory;
use crate::error::Result;
use crate::log::log;

/// A timeout is measured in this many steps, so memory goes at most one step late.
const STEPS: u32 = 8;

/// The most bytes used in each recent step of time. What is held beyond the largest of them has
/// been idle all along.
#[derive(Default)]
pub struct Recent(VecDeque<(Instant, u64)>);

impl Recent {
    /// Notes the peak since the last call, and gives the peak over `timeout` if that is known.
    fn peak(&mut self, now: Instant, lately: u64, timeout: Duration) -> Option<u64> {
        match self.0.back_mut() {
            Some((_, peak)) => *peak = lately.max(*peak),
            None => self.0.push_back((now, lately)),
        }
        if self.0.back().is_some_and(|&(began, _)| now - began >= timeout / STEPS) {
            self.0.push_back((now, 0));
        }
        while self.0.get(1).is_some_and(|&(began, _)| now - began >= timeout) {
            self.0.pop_front();
        }
        self.0.iter().map(|&(_, peak)| peak).max().filter(|_| now - self.0[0].0 >= timeout)
    }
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
            self.release_down_to(&mut backing, &scope, keep)?;
            // What was given back is not to be grown into again as if it were needed.
            let counts = &mut self.state.lock().counts;
            let peaks = counts.peaks();
            peaks.policy = peaks.policy.min(backing.pages.held());
            Ok(backing.pages.held() <= keep)
        };
        let mut foreign = Ok(());
        if release()? || (self.stall(None, &mut foreign)? && release()?) {
            return Ok(());
        }
        foreign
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
    /// for nothing, not even for the pages' lock.
    #[cold]
    pub fn tidy(&self) {
        if let Err(error) = self.try_tidy() {
            log!(debug, device = self.device, "idle memory was not given back: {error}");
        }
    }

    fn try_tidy(&self) -> Result<()> {
        let Some(context) = self.living_context()? else { return Ok(()) };
        let Some(mut backing) = self.backing.try_lock() else { return Ok(()) };
        let (shape, held) = (self.shape()?, backing.pages.held());
        let (used, lately) = {
            let counts = &mut self.state.lock().counts;
            (counts.used, std::mem::take(&mut counts.peaks().lately))
        };
        let scope = Scope::enter(context)?;
        let device_free = || (shape.headroom > 0).then(memory::free_bytes).transpose();
        let recent = self
            .settings
            .idle_timeout
            .and_then(|timeout| backing.recent.peak(Instant::now(), lately, timeout));
        let for_others = device_free()?.map(|free| (held + free).saturating_sub(shape.headroom));
        let caps = [self.limit(shape), used.saturating_add(shape.max_idle)];
        let keep = caps.into_iter().chain(recent).chain(for_others).min().unwrap_or(held);
        if held > keep.max(used) {
            self.collect(&mut backing, Look::Thorough)?;
            self.release_down_to(&mut backing, &scope, keep)?;
        }
        self.allow_idle(&backing, shape, device_free()?);
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peak_counts_for_the_whole_timeout_and_little_longer() {
        let (mut recent, start, timeout) =
            (Recent::default(), Instant::now(), Duration::from_secs(80));
        for second in 0..200 {
            let lately = if second == 25 { 900 } else { 100 };
            let peak = recent.peak(start + Duration::from_secs(second), lately, timeout);
            match second {
                0..80 => assert_eq!(peak, None),
                80..=105 => assert_eq!(peak, Some(900)),
                106..115 => {}
                _ => assert_eq!(peak, Some(100)),
            }
        }
    }
}
