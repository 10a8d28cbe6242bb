//! What a host may ask about sleeping memory. Nothing here changes it.

use std::ops::Range;

use super::Sleepers;
use crate::blocks::{Node, State, overlaps};
use crate::device::{Device, Extent};
use crate::error::{Error, Result};
use crate::heap::{Heap, Kind, Space};

impl Device {
    /// The bytes that a sleep would leave awake because slabs stand in for their pages. It leaves out
    /// the kinds that a program asks for in the knowledge that they stay awake.
    pub fn bytes_unable_to_sleep(&self, which: Sleepers) -> Result<u64> {
        self.notice_reset()?;
        let supply = self.supply.lock();
        let is_meant_to_sleep = |node: &Node| match Space::of(node).kind() {
            Kind::Device | Kind::Network => true,
            Kind::Fixed => self.settings.fixed,
            Kind::Managed => false,
        };
        let is_plain_slab =
            |start| supply.pages.slab_at(start).is_some() && supply.pages.page_at(start).is_none();
        let of_heap = |heap: &Heap| {
            let state = heap.lock();
            let firsts = state.blocks.regions().map(|first| &state.blocks[first]);
            let mut slabs: Vec<_> = firsts
                .filter(|first| is_meant_to_sleep(first) && is_plain_slab(first.address))
                .map(|first| first.address..state.blocks.region_end(first.address))
                .collect();
            slabs.sort_unstable_by_key(|slab| slab.start);
            // A graph keeps its free memory too.
            let is_kept = |node: &&Node| node.state == State::Live || state.graphs.is_some();
            let kept = state.blocks.walk().filter(is_kept);
            let parts = kept.flat_map(|node| overlaps(&slabs, node.range()));
            parts.map(|part| part.end - part.start).sum::<u64>()
        };
        Ok(self.heaps_among(which).into_iter().map(of_heap).sum())
    }

    /// The addresses that are asleep, in order.
    pub fn sleeping_runs(&self) -> Vec<Range<u64>> {
        let heaps = self.heaps_in(Extent::Device).into_iter();
        let mut runs: Vec<_> = heaps.flat_map(|heap| heap.lock().blocks.asleep_runs()).collect();
        runs.sort_unstable_by_key(|run| run.start);
        runs
    }

    /// Fills `out` with what was saved of a live block, from `address` on. False if that block is awake.
    pub fn read_saved(&self, heap: &Heap, address: u64, out: &mut [u8]) -> Result<bool> {
        // A reset has freed the buffers.
        self.notice_reset()?;
        let (supply, range) = (self.supply.lock(), address..address + out.len() as u64);
        let state = heap.lock();
        let block = state.blocks.containing(address).filter(|block| range.end <= block.end());
        if !state.blocks.is_asleep(block.ok_or_else(|| Error::invalid_pointer(address))?.address) {
            return Ok(false);
        }
        let homes = state.blocks.homes_in_view(range.clone()).unwrap_or_else(|| vec![range]);
        let sleepers = supply.sleeping.heaps.iter().filter(|each| each.id == state.id);
        let chunks: Vec<_> = sleepers.flat_map(|each| &each.saved).collect();
        drop(state);
        let (mut before, mut found) = (0, 0);
        for home in homes {
            for chunk in &chunks {
                for (piece, offset) in &chunk.pieces {
                    let (start, end) = (piece.start.max(home.start), piece.end.min(home.end));
                    if start < end {
                        let part = &mut out[(before + start - home.start) as usize..];
                        let part = &mut part[..(end - start) as usize];
                        chunk.buffer.read(offset + (start - piece.start), part);
                        found += part.len();
                    }
                }
            }
            before += home.end - home.start;
        }
        let refusal = || format!("the bytes at {address:#x} are asleep, and were not all saved");
        (found == out.len()).then_some(true).ok_or_else(|| Error::invalid_argument(refusal()))
    }
}
