//! PyTorch's graph pools and `MemPool`s, each of which is a graph heap.
//!
//! It owns the table from their ids to their heaps. The native allocator has each pool too: it counts
//! the uses, and serves what the pool does not.

use std::collections::BTreeMap;

use super::accounts::Accounts;
use super::per_device::PerDevice;
use super::types::{Block, Observer, PoolEvent, PoolId};
use super::{free, pool};
use crate::device::{Device, heap_of};
use crate::driver::{Context, Stream};
use crate::error::Result;
use crate::heap::{Heap, HeapId};
use crate::sync::Lock;
use crate::{api, process};

#[derive(Clone, Copy, Default)]
pub struct GraphPool {
    /// `None` if it has the user's own allocator.
    pub heap: Option<HeapId>,
    /// Whether each block is an allocation of the driver's.
    pub no_split: bool,
    /// Whether it serves, at the last, a request from outside that would fail.
    lends: bool,
    has_graph: bool,
}

static POOLS: PerDevice<Lock<BTreeMap<PoolId, GraphPool>>> = PerDevice::new();

pub fn find(device: &Device, id: PoolId) -> GraphPool {
    POOLS.of(device).lock().get(&id).copied().unwrap_or_default()
}

pub fn lenders(device: &Device) -> Vec<GraphPool> {
    POOLS.of(device).lock().values().filter(|pool| pool.lends).copied().collect()
}

fn heap_of_pool(device: &Device, id: PoolId) -> Result<Option<&'static Heap>> {
    find(device, id).heap.map(|heap| device.heap(Some(heap))).transpose()
}

/// The pool that an address is in, even if that has been released.
pub fn pool_at(address: u64) -> Option<PoolId> {
    heap_of(address)?.pool()
}

pub fn note_pool_event(device: i32, id: PoolId, event: PoolEvent) -> Result<()> {
    let device = process::get()?.device(device)?;
    let mut pools = POOLS.of(device).lock();
    if matches!(event, PoolEvent::Used | PoolEvent::UsedWithAllocator) && !pools.contains_key(&id) {
        let heap =
            (event == PoolEvent::Used).then(|| device.new_graph_heap(Some(id))).transpose()?;
        pools.insert(id, GraphPool { heap, ..GraphPool::default() });
    }
    let Some(pool) = pools.get_mut(&id) else { return Ok(()) };
    let heap = pool.heap;
    match event {
        PoolEvent::Used | PoolEvent::UsedWithAllocator => {}
        PoolEvent::NoSplit => pool.no_split = true,
        PoolEvent::Lends | PoolEvent::StopsLending => pool.lends = event == PoolEvent::Lends,
        PoolEvent::CaptureBegins => {
            if let (Some(_), with @ Some(_)) = (heap, api::thread_heap(device.number)) {
                device.heap(heap)?.lock().graphs().sleeps_with = with;
            }
            capture_live_tensors(device, heap)?;
        }
        PoolEvent::CaptureEnded => {
            device.change_pools_with_graphs(isize::from(!std::mem::replace(
                &mut pool.has_graph,
                true,
            )));
            capture_live_tensors(device, heap)?;
        }
        PoolEvent::Released => {
            device.change_pools_with_graphs(-isize::from(pool.has_graph));
            pools.remove(&id);
            drop(pools);
            heap.map_or(Ok(()), |heap| api::heap_release(heap.number()))?;
        }
    }
    Ok(())
}

fn capture_live_tensors(device: &Device, heap: Option<HeapId>) -> Result<()> {
    if heap.is_some() {
        device.heap(heap)?.capture_live_blocks(Context::primary(device.number)?);
    }
    Ok(())
}

/// The tensors that the program holds in a pool. Those of a checkpoint can be restored later.
pub fn tensors_of_pool(
    device: i32,
    id: PoolId,
    is_checkpoint: bool,
    observer: Option<&Observer>,
) -> Result<Vec<Block>> {
    let accounts = Accounts::of(device, observer)?;
    free::free_held_back(observer);
    if is_checkpoint {
        capture_live_tensors(accounts.device, find(accounts.device, id).heap)?;
    }
    Ok(heap_of_pool(accounts.device, id)?.map_or_else(Vec::new, |heap| accounts.held_tensors(heap)))
}

/// Frees a pool's tensors, and takes those of a checkpoint again at their addresses.
pub fn restore_pool(
    device: i32,
    id: PoolId,
    tensors: &[Block],
    observer: Option<&Observer>,
) -> Result<()> {
    let accounts = Accounts::of(device, observer)?;
    let Some(heap) = heap_of_pool(accounts.device, id)? else { return Ok(()) };
    for tensor in tensors_of_pool(device, id, false, observer)? {
        free::free(tensor.address, observer)?;
    }
    let options = pool::options_in(find(accounts.device, id), device);
    for &Block { address, requested, stream, .. } in tensors {
        api::allocate_at(heap, (address, requested, Stream::new(stream as _)), &options)?;
        accounts.allocated_at(address)?;
    }
    Ok(())
}

/// `empty_cache` for one pool.
pub fn trim_pool(device: i32, id: PoolId, observer: Option<&Observer>) -> Result<()> {
    let accounts = Accounts::of(device, observer)?;
    free::free_held_back(observer);
    accounts.device.trim_pool(id)?;
    accounts.follow();
    Ok(())
}
