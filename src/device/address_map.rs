//! What snapshots and traces need to know of a pool. Nothing here changes a block.

use std::sync::atomic::Ordering::Relaxed as Loose;

use super::Pool;
use super::request::{Kind, Space};
use super::state::now_ns;
use crate::blocks::Node;
use crate::driver::{Context, Relaxed, memory};
use crate::error::Result;
use crate::ffi::types::pool_stats_t;

/// A pool at one instant.
pub struct Survey {
    /// False if `POOL_KIND_DEVICE` is served from slabs.
    pub on_pages: bool,
    pub page_bytes: u64,
    pub total_bytes: u64,
    pub device_free_bytes: Option<u64>,
    pub stats: pool_stats_t,
    pub regions: Vec<Region>,
    pub now_ns: u64,
}

pub struct Region {
    pub kind: Kind,
    /// `None` for a slab.
    pub page_bytes: Option<u64>,
    /// In address order, and never empty.
    pub nodes: Vec<Node>,
}

impl Pool {
    /// Copies the heap, so that warm calls wait only for that.
    pub fn survey(&self) -> Result<Survey> {
        // As for statistics, a broken device is no reason to say nothing.
        let context = self.living_context().ok().flatten();
        let shape = self.shape()?;
        let backing = self.backing.lock();
        let device_free_bytes = context.and_then(|context| free_bytes(context).ok());
        let mut state = self.state.lock();
        let mut regions: Vec<Region> = Vec::new();
        for &node in state.heap.walk() {
            match regions.last_mut() {
                Some(region) if node.before().is_some() => region.nodes.push(node),
                _ => {
                    let (space, slab) = (Space(node.space), backing.pages.slab_at(node.address));
                    let page_bytes = slab.is_none().then(|| shape.page(space));
                    regions.push(Region { kind: space.kind(), page_bytes, nodes: vec![node] });
                }
            }
        }
        let stats = self.stats_of(&mut state, shape);
        let refused = backing.refused_reservation;
        let on_slabs = refused == 0 || (refused != u64::MAX && stats.reserved_bytes == 0);
        Ok(Survey {
            on_pages: shape.maps && !(self.settings.fixed || self.settings.sanitize || on_slabs),
            page_bytes: shape.large_page,
            total_bytes: shape.total,
            device_free_bytes,
            stats,
            regions,
            now_ns: now_ns(),
        })
    }

    pub fn has_been_asked(&self) -> bool {
        let counts = &self.state.lock().counts;
        counts.allocations + counts.failures > 0
    }

    /// The device's memory, and the limit that the settings give.
    pub fn initial_bounds(&self) -> Result<(u64, u64)> {
        self.shape().map(|shape| (shape.total, shape.limit))
    }

    /// What the pool holds plus what the device has free.
    pub fn available_bytes(&self, context: &Context) -> Result<u64> {
        Ok(free_bytes(context)? + self.tally.held.load(Loose))
    }
}

fn free_bytes(context: &Context) -> Result<u64> {
    let _scope = (context.enter()?, Relaxed::enter()?);
    memory::free_bytes()
}
