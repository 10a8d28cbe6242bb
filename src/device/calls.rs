//! Allocating and freeing on a device: the heap's warm path first, then what only the device can do.
//!
//! It holds no lock of its own on a hit, unless the free is in a capture.

use std::sync::atomic::Ordering::Relaxed;

use super::Device;
use super::miss::Reuse;
use super::trim::TrimCause;
use crate::error::Result;
use crate::fence::NOBODY;
use crate::heap::{AfterFree, Block, FreeFences, Heap, Options, Request};
use crate::order::ResolvedStream;

impl Device {
    /// `before_miss` runs, with no lock held, unless a free block is at hand.
    pub fn allocate(
        &self,
        heap: &'static Heap,
        stream: &ResolvedStream,
        size: u64,
        options: &Options,
        before_miss: impl FnOnce(),
    ) -> Result<u64> {
        match options.heap.is_some() && heap.lock().graphs.is_some() {
            true => self.allocate_in_graph_heap(heap, stream, size, options, before_miss),
            false => self.allocate_uncaptured(heap, stream, size, options, before_miss),
        }
    }

    /// By the rules of the default heap, in which each graph's memory is its own.
    pub(super) fn allocate_uncaptured(
        &self,
        heap: &'static Heap,
        stream: &ResolvedStream,
        size: u64,
        options: &Options,
        before_miss: impl FnOnce(),
    ) -> Result<u64> {
        let owner = if options.sync { NOBODY } else { stream.owner() };
        let request = Request::new(size, stream.stream, owner, options, self.settings);
        let (hit, wants_upkeep) = heap.allocate(stream, &request);
        let address = match hit {
            Some(address) => address,
            None => {
                before_miss();
                let earlier = options.reuses_in_capture.then(|| stream.before_capture()).flatten();
                self.miss(heap, stream, &request, Reuse::AtTheLast(earlier))?
            }
        };
        // A miss may itself have asked for a fence.
        if wants_upkeep || (hit.is_none() && self.shared.wants_fence.load(Relaxed)) {
            self.fence_or_collect(stream);
        }
        Ok(address)
    }

    pub fn free(&self, block: &Block, fences: FreeFences) -> Result<()> {
        if !fences.devices_to_fence.is_empty() {
            self.note_unfenced(block.size, &fences.devices_to_fence);
        }
        if block.free(fences)? == AfterFree::Trim {
            self.trim_unasked(TrimCause::Free(block.heap));
        }
        Ok(())
    }

    /// Notes memory that only a device fence can bring back, and the devices that must be in it.
    pub(super) fn note_unfenced(&self, bytes: u64, devices: &[i32]) {
        let mut state = self.state.lock();
        state.unfenced_bytes += bytes;
        if state.unfenced_bytes > state.unfenced_allowed {
            self.shared.wants_fence.store(true, Relaxed);
        }
        for &device in devices {
            if device != self.number && !state.capturing_devices.contains(&device) {
                state.capturing_devices.push(device);
            }
        }
    }
}
