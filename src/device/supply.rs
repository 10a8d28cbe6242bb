//! A device's pages and addresses, and what the page policy remembers between misses.
//!
//! Only misses and trims touch it. Invariant: each entry of `retiring` is a node of its heap that
//! is set aside, and that address is still mapped.

use std::sync::atomic::Ordering;

use super::crowding::Crowding;
use super::idle_times::IdleTimes;
use super::index;
use super::sleeping::Sleeping;
use crate::blocks::{NodeId, State};
use crate::driver::{Context, ContextGuard, Relaxed};
use crate::error::Result;
use crate::fence::Fence;
use crate::heap::{DeviceShared, Heap, HeapState};
use crate::pages::Pages;
use crate::{order, tuning};

pub struct PageSupply {
    pub pages: Pages,
    pub retiring: Vec<RetiringPage>,
    /// Pages ever mapped in views. Each makes the next view dearer.
    pub mapped_in_views: u64,
    pub crowding: Crowding,
    /// Bytes of slabs made since the last trim only to keep blocks out of far larger ones.
    pub slabs_apart: u64,
    /// The most bytes held since the last trim.
    pub most_held: u64,
    /// Bytes created since the last trim although another heap had idle pages: see `miss::passing`.
    pub created_to_settle: u64,
    /// Stream-bound pages that have passed between heaps since a device fence was last asked for.
    unfenced_passes: u64,
    pub mapping: Mapping,
    /// The driver has given more than `cuMemGetInfo` called free, and has refused nothing since.
    pub estimate_is_low: bool,
    /// Idle bytes that shared their pages and slabs with live blocks, when last counted.
    pub unreleasable: u64,
    pub preallocated: bool,
    pub idle_times: IdleTimes,
    /// Whether a trim that was asked for is under way, or a miss that has found no room.
    pub gives_way: bool,
    pub sleeping: Sleeping,
    shared: &'static DeviceShared,
}

/// An address that is unmapped once its fence is complete.
#[derive(Clone, Copy)]
pub struct RetiringPage {
    pub heap: &'static Heap,
    pub node: NodeId,
    pub address: u64,
    pub fence: Fence,
    /// Whether the page has no other home, and may yet be taken back: see `trade`.
    pub is_traded: bool,
}

impl RetiringPage {
    /// The figure of its heap that it counts in.
    pub fn count(self, state: &mut HeapState) -> &mut u64 {
        if self.is_traded { &mut state.counts.traded } else { &mut state.counts.retiring }
    }
}

/// Whether new memory can be mapped pages. Where it cannot, slabs serve until a trim or a shortage.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mapping {
    Works,
    /// The driver has refused to reserve this many bytes of addresses.
    RefusedFrom(u64),
    /// The mapping calls fail, though the device works.
    Fails,
}

impl Mapping {
    pub fn may_reserve(self, bytes: u64) -> bool {
        match self {
            Self::Works => true,
            Self::RefusedFrom(refused) => bytes < refused,
            Self::Fails => false,
        }
    }
}

impl PageSupply {
    pub fn new(pages: Pages, shared: &'static DeviceShared) -> Self {
        Self {
            pages,
            retiring: Vec::new(),
            mapped_in_views: 0,
            crowding: Crowding::default(),
            slabs_apart: 0,
            most_held: 0,
            created_to_settle: 0,
            unfenced_passes: 0,
            mapping: Mapping::Works,
            estimate_is_low: false,
            unreleasable: 0,
            preallocated: false,
            idle_times: IdleTimes::default(),
            gives_way: false,
            sleeping: Sleeping::default(),
            shared,
        }
    }

    /// Whether the policy must leave every idle address mapped. One of PyTorch's graphs may read a
    /// tensor that was freed after its capture, and PyTorch keeps that mapped until it gives way.
    pub fn keeps_idle_addresses(&self) -> bool {
        !self.gives_way && self.shared.pools_with_graphs.load(Ordering::Relaxed) > 0
    }

    /// Queues a claimed page of `heap`, whose locked state is `state`, for its unmap.
    pub fn retire(
        &mut self,
        heap: &'static Heap,
        state: &mut HeapState,
        node: NodeId,
        fence: Fence,
    ) {
        let address = state.blocks[node].address;
        self.queue(state, RetiringPage { heap, node, address, fence, is_traded: false });
    }

    pub fn queue(&mut self, state: &mut HeapState, page: RetiringPage) {
        state
            .blocks
            .set_aside(page.node, if page.is_traded { State::Pending } else { State::Retiring });
        *page.count(state) += state.blocks[page.node].size;
        self.retiring.push(page);
    }

    /// Notes that a page has left a heap, and asks for a device fence once enough of them need one.
    pub fn note_pass(&mut self, from: &mut HeapState, fence: Fence) {
        from.has_lost_pages = true;
        self.unfenced_passes +=
            u64::from(!fence.is_done() && order::lacks_device_fence(fence.timeline));
        if self.unfenced_passes >= tuning::passes_per_fence() as u64 {
            self.unfenced_passes = 0;
            from.shared.wants_fence.store(true, Ordering::Relaxed);
        }
    }

    /// Gives back a region that is one hole. It stays one meanwhile: only the supply's holder fills holes.
    pub fn unreserve(&mut self, heap: &Heap, hole: NodeId) -> Result<()> {
        let range = heap.lock().blocks[hole].range();
        self.pages.unreserve(range.start)?;
        index::remove(heap, range.start);
        let blocks = &mut heap.lock().blocks;
        let region = blocks.carve(hole, range);
        blocks.remove_region(region);
        Ok(())
    }

    pub fn retiring_fences(&self) -> impl Iterator<Item = Fence> {
        self.retiring.iter().map(|page| page.fence)
    }
}

/// The device's context made current, in a mode that harms no capture.
pub struct DriverScope(Relaxed, ContextGuard);

impl DriverScope {
    pub fn enter(context: &Context) -> Result<Self> {
        let entered = context.enter()?;
        Ok(Self(Relaxed::enter()?, entered))
    }

    pub fn guards(&self) -> (&ContextGuard, &Relaxed) {
        (&self.1, &self.0)
    }
}
