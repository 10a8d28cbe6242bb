//! A heap: one set of blocks on a device, with its bins, its fences and its statistics.
//!
//! It owns one lock, which is the one that a warm call takes. It may record and poll events, with
//! that lock released, but it never maps memory: its device does that for it. What a heap must know
//! of its device is in `DeviceShared`, which it reads without a lock.
//!
//! Invariant: every page under a heap's live and free blocks belongs to that heap alone.

mod asleep;
mod bound;
mod captured;
mod counts;
mod export;
mod graph_heap;
mod id;
mod pending;
mod placing;
pub mod planner;
mod polling;
mod recent_frees;
mod request;
mod shared;
mod state;
mod uses;
mod warm;

use std::ops::{Deref, DerefMut};
use std::sync::atomic::{AtomicU64, Ordering};

pub use counts::{Counts, Usage};
pub use export::{Lease, Token};
pub use graph_heap::{Ended, GraphHeap, PoolId, ReusedBy};
pub use id::HeapId;
pub use polling::Polling;
pub use request::{Kind, Options, Placement, Request, Space, shared_slab};
pub use shared::{DeviceShared, FinishedTensor};
pub use state::{HeapState, now_ns};
pub use uses::{FreeFences, RecordedStream};
pub use warm::{AfterFree, Block, FreedOn, WarmFree};

use crate::blocks::{Node, State};
use crate::pages::PageCounts;
use crate::sync::{Guard, Lock};

/// The name of the heap that serves a request which names none.
pub const DEFAULT_NAME: &str = "default";

/// It is never freed, since a warm call finds it with no lock. Once it is released and empty, it
/// starts a new life under another name and id. No two share a cache line.
#[repr(align(128))]
pub struct Heap {
    pub device: i32,
    pub pages: PageCounts,
    /// 0 once it is released.
    valid_id: AtomicU64,
    state: Lock<HeapState>,
}

impl Heap {
    pub fn new(id: HeapId, name: &str, shared: &'static DeviceShared) -> &'static Self {
        Box::leak(Box::new(Self {
            device: id.device(),
            pages: PageCounts::default(),
            valid_id: id.number().into(),
            state: Lock::new(HeapState::new(id, name, shared)),
        }))
    }

    #[inline(always)]
    pub fn lock(&self) -> LockedHeap<'_> {
        LockedHeap(self.state.lock())
    }

    pub fn is(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }

    /// Whether `id` is this heap's, and has not been released.
    #[inline(always)]
    pub fn answers_to(&self, id: HeapId) -> bool {
        self.valid_id.load(Ordering::Acquire) == id.number()
    }

    /// Those of its present or last life.
    pub fn id_and_name(&self) -> (HeapId, String) {
        let state = self.lock();
        (state.id, state.name.clone())
    }

    /// PyTorch's id of it, if it is a graph pool or a `MemPool`.
    pub fn pool(&self) -> Option<PoolId> {
        self.lock().graphs.as_ref()?.pool
    }

    /// The live tensors.
    pub fn tensors(&self) -> Vec<Node> {
        let is_tensor = |node: &&Node| node.state == State::Live && node.label().is_tensor;
        self.lock().blocks.walk().filter(is_tensor).copied().collect()
    }

    pub fn is_released(&self) -> bool {
        self.valid_id.load(Ordering::Acquire) == 0
    }

    /// Ends its id. From now on it is to give back whatever is freed.
    pub fn release(&self) {
        self.valid_id.store(0, Ordering::Release);
        self.lock().is_over_limit = true;
    }

    /// Makes a heap that is released and empty a new one.
    pub fn reuse(&self, id: HeapId, name: &str) {
        let mut state = self.lock();
        *state = HeapState::new(id, name, state.shared);
        self.pages.clear();
        self.valid_id.store(id.number(), Ordering::Release);
    }
}

/// Unlocking brings the device's totals up to date, so no change to a heap can miss them.
pub struct LockedHeap<'a>(Guard<'a, HeapState>);

impl Deref for LockedHeap<'_> {
    type Target = HeapState;

    #[inline(always)]
    fn deref(&self) -> &HeapState {
        &self.0
    }
}

impl DerefMut for LockedHeap<'_> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut HeapState {
        &mut self.0
    }
}

impl Drop for LockedHeap<'_> {
    #[inline(always)]
    fn drop(&mut self) {
        self.0.update_totals();
    }
}
