//! A `cudaDeviceReset` that the hooks have caught. Blocks of `cudaMallocAsync` outlive it, as CUDA's do.
//!
//! The default heap then passes whole to the device's next context. Invariant: it does so only if the
//! pool holds nothing else, since the C functions promise that a reset takes their blocks.

use std::sync::RwLock;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};

use super::supply::PageSupply;
use super::{ASYNC_TAG, Device};
use crate::blocks::{Node, State};
use crate::driver::Context;
use crate::error::Result;
use crate::fence::NOBODY;
use crate::log::log;
use crate::order;
use crate::sync::this_thread;

/// Keeps other threads from meeting a caught reset halfway.
#[derive(Default)]
pub(super) struct Resetting {
    /// A reset writes, and the work that must not meet one reads.
    lock: RwLock<()>,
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
    /// It is skipped if one is under way.
    pub fn unless_resetting(&self, work: impl FnOnce(&Self) -> Result<()>) -> Result<()> {
        self.resetting.lock.try_read().map_or(Ok(()), |_locked| work(self))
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
        let _locked = own.lock.write();
        let has_pages =
            self.replacement.uses_pool.load(Relaxed) && self.config()?.maps && !self.settings.fixed;
        let peers = if has_pages { self.peers() } else { Vec::new() };
        own.thread.store(this_thread(), SeqCst);
        reset();
        let kept = if has_pages { self.keep_async_blocks() } else { Ok(None) };
        own.thread.store(0, SeqCst);
        // Access to CUDA's pool is not the context's either.
        let opened = peers.into_iter().try_for_each(|peer| self.enable_peer(peer));
        if let Err(error) = self.trim(0).and(opened) {
            log!(warn, device = self.number, "after a reset: {error}");
        }
        kept
    }

    /// Where it does nothing, or fails, the reset is left for `notice_reset`.
    fn keep_async_blocks(&self) -> Result<Option<&'static Context>> {
        let Some(old) = self.state.lock().context else { return Ok(None) };
        // The mappings are about to be made anew. A peer that fails or is reset has no more work.
        let is_idle = |peer| order::wait_beside_captures(&[peer]).unwrap_or(true);
        if old.is_alive()?
            || !self.holds_only_async_blocks(&self.supply.lock())
            || !self.peers().into_iter().all(is_idle)
        {
            return Ok(None);
        }
        let new = Context::primary(self.number)?;
        let (_entered, supply) = (new.enter()?, &mut *self.supply.lock());
        supply.pages.map_anew()?;
        order::forget_context(old);
        supply.sleeping = Default::default();
        let state = &mut *self.state.lock();
        (state.context, state.unfenced_bytes) = (Some(new), 0);
        self.default_heap.lock().context = Some(new);
        Ok(Some(new))
    }

    fn holds_only_async_blocks(&self, supply: &PageSupply) -> bool {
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
