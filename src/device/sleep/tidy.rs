//! Forgetting the sleeping pages and the saved bytes of blocks that have been freed since.
//!
//! Invariant: what was saved of an address is forgotten before that address can serve again.

use crate::device::Device;
use crate::device::release::{Claimed, PageOrSlab, Releasable, claim};
use crate::device::supply::{DriverScope, PageSupply};
use crate::error::Result;
use crate::heap::{Heap, HeapId};
use crate::pages::with_retries;

impl Device {
    pub(in crate::device) fn tidy_sleepers(
        &self,
        supply: &mut PageSupply,
        scope: &DriverScope,
        wanted: impl Fn(&Heap) -> bool,
    ) -> Result<()> {
        let mut result = Ok(());
        for at in 0..supply.sleeping.heaps.len() {
            let sleeper = &supply.sleeping.heaps[at];
            if !sleeper.asleep.is_empty() && wanted(sleeper.heap) {
                result = result.and(
                    supply.give_back_asleep(at, scope).and_then(|()| self.tidy(supply, scope, at)),
                );
            }
        }
        supply.sleeping.free_spare_buffers(scope.guards().1);
        result
    }

    /// For a moment the sleeping memory is in the bins, so that its idle pages go as any others do.
    fn tidy(&self, supply: &mut PageSupply, scope: &DriverScope, at: usize) -> Result<()> {
        let (sleeper, mut claimed) = (&mut supply.sleeping.heaps[at], Claimed::default());
        let heaps = [sleeper.heap];
        let mut state = sleeper.heap.lock();
        sleeper.keep_only(&state.contents());
        state.clear_asleep();
        let asleep = std::cell::RefCell::new(std::mem::take(&mut sleeper.asleep));
        let may_go = &|unit: PageOrSlab| asleep.borrow_mut().remove(&unit.start);
        let which = Releasable { may_go, ..Releasable::all_of(&heaps) };
        claim(supply, (heaps[0], &mut state), which, u64::MAX, &mut claimed);
        let sleeper = &mut supply.sleeping.heaps[at];
        sleeper.asleep = asleep.into_inner();
        state.set_asleep(sleeper.ranges(&supply.pages));
        drop(state);
        self.release_claimed(supply, scope, claimed).map(drop)
    }

    /// Of a heap that has just been released. What fails is tried again in the next trim.
    pub(in crate::device) fn drop_kept_buffers(&self, id: HeapId) {
        let Ok(Some(context)) = self.living_context() else { return };
        let sleeping = &mut self.supply.lock().sleeping;
        if sleeping.heaps.iter().any(|each| each.id == id)
            && let Ok(scope) = DriverScope::enter(context)
        {
            sleeping.free_spare_buffers(scope.guards().1);
        }
    }
}

impl PageSupply {
    /// Unmaps and releases whatever a heap's sleeping pages still have after a failure.
    pub(super) fn give_back_asleep(&mut self, at: usize, scope: &DriverScope) -> Result<()> {
        let Self { pages, sleeping, .. } = self;
        let held = sleeping.heaps[at]
            .asleep
            .iter()
            .copied()
            .filter(|&home| pages.bytes_to_wake(home) == 0);
        let held: Vec<_> = held.collect();
        if held.is_empty() {
            return Ok(());
        }
        sleeping.finish_copies(scope.guards().1)?;
        for (home, addresses) in pages.addresses_of(held.into_iter()) {
            addresses
                .into_iter()
                .try_for_each(|address| with_retries(|| pages.unmap_for_sleep(address)))?;
            pages.release_for_sleep(home)?;
        }
        Ok(())
    }
}
