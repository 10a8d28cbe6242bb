//! The steps of a wake on one device.
//!
//! Invariant: until the commit, the contents stay on the host and the heap still takes its pages to be asleep.

use super::{Locked, Sleepers};
use crate::abi::POOL_ERROR_OUT_OF_MEMORY;
use crate::config::units::Shown;
use crate::device::supply::{DriverScope, PageSupply};
use crate::device::{Device, Extent};
use crate::driver::{code, memory};
use crate::error::{Error, Result};
use crate::heap::{Heap, Polling};

impl Device {
    /// Releases as much idle memory as the sleeping pages need, or all of it. Says whether there are any.
    pub(super) fn make_room_to_wake(&self, which: Sleepers, releases_all: bool) -> Result<bool> {
        if self.lock_for(which)?.is_none_or(|locked| locked.chosen().is_empty()) {
            return Ok(false);
        }
        self.refuse_beside_captures("wake")?;
        let Some(mut locked) = self.lock_for(which)? else { return Ok(false) };
        let scope = DriverScope::enter(locked.context)?;
        self.poll(&mut locked.supply, Extent::Device, Polling::All)?;
        self.tidy_sleepers(&mut locked.supply, &scope, |heap| which.include(heap))?;
        let most = self.limit(self.config()?).min(self.held_bytes() + memory::free_bytes()?);
        let on_device =
            if releases_all { 0 } else { most.saturating_sub(locked.bytes_to_wake(|_| true)) };
        let in_heap = |heap: &'static Heap| {
            let limit = heap.lock().limit;
            (Extent::Heap(heap), limit.saturating_sub(locked.bytes_to_wake(|each| each.is(heap))))
        };
        let mut allowed: Vec<_> = self.heaps_among(which).into_iter().map(in_heap).collect();
        allowed.push((Extent::Device, on_device));
        drop(locked);
        for (extent, keep) in allowed {
            if self.held_in(extent) > keep {
                self.trim_extent(extent, keep)?;
            }
        }
        Ok(true)
    }
}

impl Locked<'_> {
    pub(super) fn bytes_to_wake(&self, wanted: impl Fn(&Heap) -> bool) -> u64 {
        let chosen = self.chosen().into_iter().map(|at| &self.supply.sleeping.heaps[at]);
        let homes = chosen.filter(|each| wanted(each.heap)).flat_map(|each| &each.asleep);
        homes.map(|&home| self.supply.pages.bytes_to_wake(home)).sum()
    }

    fn out_of_memory(&self, bytes: u64, why: String) -> Error {
        let (device, bytes) = (self.device.number, Shown(bytes));
        let message = format!(
            "out of memory on device {device}: waking needs {bytes}, and {why}. Nothing is lost: free some, and wake again"
        );
        Error::new(POOL_ERROR_OUT_OF_MEMORY, message)
    }

    fn check_limits(&self) -> Result<()> {
        let check = |bytes: u64, held: u64, limit: u64, whose: String| {
            let room = limit.saturating_sub(held);
            let refusal = || self.out_of_memory(bytes, format!("{whose} leaves {}", Shown(room)));
            (bytes <= room).then_some(()).ok_or_else(refusal)
        };
        for heap in self.device.heaps_among(self.which) {
            let bytes = self.bytes_to_wake(|each| each.is(heap));
            let limit = heap.lock().limit;
            check(
                bytes,
                heap.pages.held(),
                limit,
                format!("the limit of heap \"{}\"", heap.id_and_name().1),
            )?;
        }
        let limit = self.device.limit(self.device.config()?);
        check(self.bytes_to_wake(|_| true), self.device.held_bytes(), limit, "the limit".into())
    }

    pub(super) fn map_and_restore(&mut self, scope: &DriverScope) -> Result<()> {
        self.undo_sleep()?;
        self.check_limits()?;
        let (bytes, held) = (self.bytes_to_wake(|_| true), self.device.held_bytes());
        let restored = self.chosen().into_iter().try_for_each(|at| self.restore(at, scope));
        match restored {
            Err(error) if error.is(code::OUT_OF_MEMORY) => {
                let given = Shown(self.device.held_bytes() - held);
                Err(self.out_of_memory(bytes, format!("the driver gave only {given}")))
            }
            _ => restored.and_then(|()| self.supply.sleeping.finish_copies(scope.guards().1)),
        }
    }

    /// Each buffer's copies run while the next one's pages are mapped.
    fn restore(&mut self, at: usize, scope: &DriverScope) -> Result<()> {
        let PageSupply { pages, sleeping, .. } = &mut *self.supply;
        if !sleeping.heaps[at].saved.is_empty() {
            let stream = sleeping.stream(scope.guards())?;
            for chunk in &sleeping.heaps[at].saved {
                let homes = chunk.pieces.iter().flat_map(|(piece, _)| pages.under(piece.clone()));
                pages.map_again(homes.collect())?;
                for (piece, offset) in &chunk.pieces {
                    chunk.buffer.restore(*offset, piece, stream)?;
                }
            }
        }
        let addresses = pages.addresses_of(sleeping.heaps[at].asleep.iter().copied());
        pages.map_again(addresses.into_values().flatten().collect())
    }

    pub(super) fn commit_wake(&mut self) {
        for at in self.chosen() {
            let sleeper = &mut self.supply.sleeping.heaps[at];
            sleeper.asleep.clear();
            sleeper.keep_only(&[]);
            sleeper.heap.lock().set_asleep(Vec::new());
        }
    }

    /// What the driver will not take back stays held until a later sleep, wake or trim.
    pub(super) fn undo_wake(&mut self, scope: &DriverScope) -> Result<()> {
        let chosen = self.chosen().into_iter();
        chosen.map(|at| self.supply.give_back_asleep(at, scope)).fold(Ok(()), Result::and)
    }
}
