//! Blocks of the replaced `cudaMallocAsync` outlive a device reset, as CUDA's own do.
//!
//! The default heap then passes whole to the device's next context. Invariant: it does so only if the
//! pool holds nothing else, since the C functions promise that a reset takes their blocks.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::Device;
use super::supply::PageSupply;
use crate::blocks::{Node, State};
use crate::driver::Context;
use crate::error::Result;
use crate::fence::NOBODY;
use crate::log::log;
use crate::order;
use crate::sync::{Lock, this_thread};

/// The tag of `cudaMallocAsync`'s blocks. It spells "asyn".
pub const ASYNC_TAG: u64 = 0x6173_796e;

/// Keeps other threads from meeting a caught reset halfway.
#[derive(Default)]
pub(super) struct Resetting {
    lock: Lock<()>,
    /// The thread that makes it, or 0.
    thread: AtomicUsize,
}

impl Resetting {
    pub fn is_on_another_thread(&self) -> bool {
        ![0, this_thread()].contains(&self.thread.load(SeqCst))
    }
}

impl Device {
    /// For work on this device that its user has not asked for, and so cannot keep apart from a reset.
    /// It is skipped if one is under way, or other such work.
    pub fn unless_resetting(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        self.resetting.lock.try_lock().map_or(Ok(()), |_locked| work(self))
    }

    /// Calls `reset`. Then it keeps what CUDA's own pool would keep, and gives the rest back. It gives the
    /// new context if blocks have survived, and fails only if they should have.
    pub fn reset_with(&self, reset: impl FnOnce()) -> Result<Option<&'static Context>> {
        let own = &self.resetting;
        // The call has come through one copy of the hooks into another.
        if own.thread.load(SeqCst) == this_thread() {
            reset();
            return Ok(None);
        }
        let _locked = own.lock.lock();
        let has_pages =
            self.replacement.uses_pool.load(Relaxed) && self.config()?.maps && !self.settings.fixed;
        let peers = if has_pages { self.peers() } else { Vec::new() };
        own.thread.store(this_thread(), SeqCst);
        reset();
        let kept = if has_pages { self.keep_survivors() } else { Ok(None) };
        own.thread.store(0, SeqCst);
        // Access to CUDA's pool is not the context's either.
        let opened = peers.into_iter().try_for_each(|peer| self.enable_peer(peer));
        if let Err(error) = self.trim(0).and(opened) {
            log!(warn, device = self.number, "after a reset: {error}");
        }
        kept
    }

    /// Where it does nothing, or fails, the reset is left for `notice_reset`.
    fn keep_survivors(&self) -> Result<Option<&'static Context>> {
        let Some(old) = self.state.lock().context else { return Ok(None) };
        // The mappings are about to be made anew. A peer that fails or is reset has no more work.
        let is_idle = |peer| order::wait_beside_captures(&[peer]).unwrap_or(true);
        if old.is_alive()?
            || !self.holds_only_survivors(&self.supply.lock())
            || !self.peers().into_iter().all(is_idle)
        {
            return Ok(None);
        }
        let new = Context::primary(self.number)?;
        let supply = &mut *self.supply.lock();
        supply.pages.map_anew()?;
        order::forget_context(old);
        supply.sleeping = Default::default();
        let state = &mut *self.state.lock();
        (state.context, state.unfenced_bytes) = (Some(new), 0);
        self.default_heap.lock().context = Some(new);
        Ok(Some(new))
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
            && heap.bytes_for_graphs() == 0
            && heap.blocks.walk().filter(|node| node.state == State::Live).all(survives)
    }
}
