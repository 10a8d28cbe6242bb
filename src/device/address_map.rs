//! Copies of a device's address map, for snapshots and for PyTorch. Nothing here changes a block.

use std::collections::BTreeMap;
use std::ops::Range;

use super::supply::{DriverScope, Mapping};
use super::{Device, Extent};
use crate::abi::pool_stats_t;
use crate::blocks::{IN_VIEW, Label, Node};
use crate::driver::{Context, memory};
use crate::error::Result;
use crate::heap::{Heap, Kind, Space, now_ns};

/// A device at one instant.
pub struct AddressMap {
    /// False if `POOL_KIND_DEVICE` is served from slabs.
    pub on_pages: bool,
    pub page_bytes: u64,
    pub total_bytes: u64,
    pub device_free_bytes: Option<u64>,
    pub stats: pool_stats_t,
    pub heaps: Vec<HeapSummary>,
    /// In address order.
    pub regions: Vec<Region>,
    /// By address, the bytes that are asleep of each node that has any.
    pub sleeping: BTreeMap<u64, u64>,
    pub now_ns: u64,
}

pub struct HeapSummary {
    pub name: String,
    pub is_released: bool,
    pub stats: pool_stats_t,
}

pub struct Region {
    /// An index into `AddressMap::heaps`.
    pub heap: usize,
    pub kind: Kind,
    /// Its largest page, or `None` for a slab.
    pub page_bytes: Option<u64>,
    /// In address order, and never empty.
    pub nodes: Vec<Node>,
}

impl Device {
    /// Copies the heaps, so that warm calls wait only for that.
    pub fn address_map(&self) -> Result<AddressMap> {
        // As for statistics, a broken device is no reason to say nothing.
        let context = self.living_context().ok().flatten();
        let config = self.config()?;
        let supply = self.supply.lock();
        let device_free_bytes = context.and_then(|context| free_bytes(context).ok());
        let state = self.state.lock();
        let (mut regions, mut heaps, mut active) = (Vec::<Region>::new(), Vec::new(), Vec::new());
        let mut sleeping = BTreeMap::new();
        let all: Vec<_> = state.heaps.all().collect();
        let mut all_locked = state.heaps.lock_together(&all);
        for (heap, locked) in all.into_iter().zip(&mut all_locked) {
            for &node in locked.blocks.walk() {
                match regions.last_mut() {
                    Some(region) if node.before().is_some() => region.nodes.push(node),
                    _ => {
                        let (space, slab) = (Space::of(&node), supply.pages.slab_at(node.address));
                        let end = if node.space == IN_VIEW {
                            node.end()
                        } else {
                            locked.blocks.region_end(node.address)
                        };
                        let sizes = supply
                            .pages
                            .inside(node.address..end)
                            .map(|page| page.end - page.start);
                        let largest = sizes.max().unwrap_or(config.first_page(space));
                        let (kind, page_bytes) = (space.kind(), slab.is_none().then_some(largest));
                        regions.push(Region {
                            heap: heaps.len(),
                            kind,
                            page_bytes,
                            nodes: vec![node],
                        });
                    }
                }
            }
            sleeping.extend(locked.blocks.asleep_by_address());
            active.push(locked.usage());
            let stats = locked.lifetime_usage().stats(&heap.pages, locked.limit);
            heaps.push(HeapSummary {
                name: locked.name.clone(),
                is_released: heap.is_released(),
                stats,
            });
        }
        let stats = self.stats_of(&state, active.into_iter(), config);
        drop(all_locked);
        regions.sort_unstable_by_key(|region| region.nodes[0].address);
        let on_slabs = match supply.mapping {
            Mapping::Works => false,
            Mapping::RefusedFrom(_) => stats.reserved_bytes == 0,
            Mapping::Fails => true,
        };
        Ok(AddressMap {
            on_pages: config.maps && !(self.settings.fixed || self.settings.sanitize || on_slabs),
            page_bytes: regions
                .iter()
                .filter_map(|region| region.page_bytes)
                .fold(config.first_page(Space::LARGE), u64::max),
            total_bytes: config.total,
            device_free_bytes,
            stats,
            heaps,
            regions,
            sleeping,
            now_ns: now_ns(),
        })
    }

    /// The runs of addresses that blocks are cut from, in order, each with whether it is for small
    /// blocks. Bytes that a view has on loan count there, and not at home. It does not walk the blocks.
    pub fn mapped_runs(&self) -> Vec<(Range<u64>, bool)> {
        let (supply, mut runs) = (self.supply.lock(), Vec::new());
        for heap in self.heaps_in(Extent::Device) {
            let blocks = &heap.lock().blocks;
            let retiring =
                supply.retiring.iter().filter(|page| page.heap.is(heap) && !page.is_traded);
            let holes = Space::ALL.into_iter().flat_map(|space| blocks.holes(space.0));
            let mut gaps: Vec<_> = (holes.chain(retiring.map(|page| page.node)))
                .map(|id| blocks[id].range())
                .chain(blocks.blocks_in_views().flat_map(|id| blocks.homes_of(id)))
                .collect();
            gaps.sort_unstable_by_key(|gap| gap.start);
            let mut gaps = gaps.into_iter().peekable();
            for first in blocks.regions().map(|first| &blocks[first]) {
                let (mut start, end) = (first.address, blocks.region_end(first.address));
                while start < end {
                    let gap = gaps.next_if(|gap| gap.start < end).unwrap_or(end..end);
                    runs.extend(
                        (start < gap.start)
                            .then_some((start..gap.start, Space::of(first).is_small())),
                    );
                    start = gap.end;
                }
            }
            runs.extend(blocks.blocks_in_views().map(|id| (blocks[id].range(), false)));
        }
        runs.sort_unstable_by_key(|(run, _)| run.start);
        runs
    }

    /// The live tensors, in address order.
    pub fn tensors(&self) -> Vec<Node> {
        let heaps = self.heaps_in(Extent::Device).into_iter();
        let mut tensors: Vec<_> = heaps.flat_map(Heap::tensors).collect();
        tensors.sort_unstable_by_key(|node: &Node| node.address);
        tensors
    }

    /// The address and label of each freed tensor that still waits for a recorded stream or a graph.
    pub fn pending_tensors(&self) -> Vec<(u64, Label)> {
        let mut tensors = Vec::new();
        for heap in self.heaps_in(Extent::Device) {
            let state = heap.lock();
            tensors.extend(state.pending.tensors(&state.blocks));
        }
        tensors
    }

    /// What the pool holds plus what the device has free.
    pub fn available_bytes(&self, context: &Context) -> Result<u64> {
        Ok(free_bytes(context)? + self.held_bytes())
    }
}

fn free_bytes(context: &Context) -> Result<u64> {
    let _scope = DriverScope::enter(context)?;
    memory::free_bytes()
}
