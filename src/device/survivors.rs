//! Blocks of the replaced `cudaMallocAsync` outlive a device reset, as CUDA's own do.
//!
//! The default heap then passes whole to the device's next context. Invariant: it does so only if the
//! pool holds nothing else, since the C functions promise that a reset takes their blocks.

use std::sync::atomic::Ordering::Relaxed;

use super::Device;
use super::supply::PageSupply;
use crate::blocks::{Node, State};
use crate::driver::Context;
use crate::error::Result;
use crate::fence::NOBODY;
use crate::log::log;
use crate::order;

/// The tag of `cudaMallocAsync`'s blocks. It spells "asyn".
pub const ASYNC_TAG: u64 = 0x6173_796e;

impl Device {
    /// Straight after a reset: keeps what CUDA's own pool would keep, and gives the rest back.
    /// It fails only if blocks that should have been kept are lost.
    pub fn recover_from_reset(&self) -> Result<()> {
        let stands_in = self.replacement.uses_pool.load(Relaxed);
        let peers = if stands_in { self.peers() } else { Vec::new() };
        let kept = if stands_in { self.keep_survivors() } else { Ok(()) };
        let opened = peers.into_iter().try_for_each(|peer| self.enable_peer(peer));
        if let Err(error) = self.trim(0).and(opened) {
            log!(warn, device = self.number, "after a reset: {error}");
        }
        kept
    }

    /// Where it does nothing, or fails, the reset is left for `notice_reset`.
    fn keep_survivors(&self) -> Result<()> {
        let Some(old) = self.state.lock().context else { return Ok(()) };
        // Any device may be copying from a block, and its mappings are about to be made anew.
        let devices: Vec<_> = (0..Context::devices()).collect();
        if old.is_alive()?
            || !self.holds_only_survivors(&self.supply.lock())
            || !order::wait_for_devices(&devices)?
        {
            return Ok(());
        }
        let new = Context::primary(self.number)?;
        let supply = &mut *self.supply.lock();
        if self.state.lock().context.is_some_and(|still| still.is(old)) {
            supply.pages.map_anew()?;
            order::forget_context(old);
            supply.sleeping = Default::default();
            let state = &mut *self.state.lock();
            (state.context, state.unfenced_bytes) = (Some(new), 0);
            self.default_heap.lock().context = Some(new);
        }
        Ok(())
    }

    fn holds_only_survivors(&self, supply: &PageSupply) -> bool {
        let is_alone = self.state.lock().heaps.active().len() == 1;
        let heap = self.default_heap.lock();
        let survives = |node: &Node| {
            node.label().tag == ASYNC_TAG && node.label().bound_to == NOBODY && !node.has_uses
        };
        is_alone
            && supply.pages.can_outlive_reset()
            && heap.counts.used > 0
            && !heap.waits_for_graphs()
            && heap.blocks.walk().filter(|node| node.state == State::Live).all(survives)
    }
}
