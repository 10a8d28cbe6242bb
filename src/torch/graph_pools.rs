//! PyTorch's graph pools and `MemPool`s, each of which is a graph heap.
//!
//! It owns the table from their ids to their heaps. The native allocator has each pool too: it counts
//! the uses, and serves what the pool does not.

use std::collections::BTreeMap;

use super::accounts::Accounts;
use super::free;
use super::per_device::PerDevice;
use super::types::{Block, Observer, PoolEvent, PoolId};
use crate::blocks::ALIGNMENT;
use crate::device::{Device, heap_of};
use crate::driver::{Context, Stream};
use crate::error::{Error, Result};
use crate::heap::{Heap, HeapId, Kind, Options};
use crate::sync::Lock;
use crate::{api, process};

#[derive(Clone, Copy, Default)]
pub struct GraphPool {
    /// `None` if it has the user's own allocator.
    pub heap: Option<HeapId>,
    /// Whether each block is an allocation of the driver's.
    no_split: bool,
    /// Whether it serves, at the last, a request from outside that would fail.
    lends: bool,
    has_graph: bool,
}

impl GraphPool {
    /// For one of its tensors.
    pub fn options(self, device: i32) -> Options {
        let kind = if self.no_split { Kind::Fixed } else { Kind::Device };
        let (device, heap) = (Some(device), self.heap);
        Options { kind, bound: true, device, heap, is_tensor: true, ..Options::DEFAULT }
    }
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

pub fn heap_handle(device: i32, id: PoolId) -> Result<u64> {
    Ok(find(process::get()?.device(device)?, id).heap.map_or(0, HeapId::number))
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
        if heap.is_some() {
            let default = HeapId::from_number(api::heap_get(device.number, "default")?);
            device.heap(heap)?.lock().graphs().sleeps_with = default;
        }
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
            capture_in_every_pool(device, &pools)?;
        }
        PoolEvent::CaptureEnded => {
            device.change_pools_with_graphs(isize::from(!pool.has_graph));
            pool.has_graph = true;
            capture_in_every_pool(device, &pools)?;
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

/// A graph may use a live tensor of any pool. PyTorch keeps that memory for as long as its pool
/// lives, through `empty_cache` too, so the graph can still be replayed after the tensor is freed.
fn capture_in_every_pool(device: &Device, pools: &BTreeMap<PoolId, GraphPool>) -> Result<()> {
    pools.values().try_for_each(|pool| capture_live_tensors(device, pool.heap))
}

pub fn capture_live_tensors(device: &Device, heap: Option<HeapId>) -> Result<()> {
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
    tensors.iter().try_for_each(|tensor| take_again(accounts, (id, heap), tensor))
}

fn take_again(
    accounts: Accounts,
    (id, heap): (PoolId, &'static Heap),
    tensor: &Block,
) -> Result<()> {
    let &Block { address, requested, stream, device, .. } = tensor;
    let options = find(accounts.device, id).options(device);
    api::allocate_at(heap, (address, requested, Stream::new(stream as _)), &options)?;
    accounts.allocated_at(address)
}

/// Makes a tensor at the address that the program names. `id` is the pool that takes the stream's
/// allocations now. False if the address is not in a heap.
pub fn allocate_at(tensor: &Block, id: PoolId, observer: Option<&Observer>) -> Result<bool> {
    let address = tensor.address;
    let Some(heap) = heap_of(address) else { return Ok(false) };
    let accounts = Accounts::of(tensor.device, observer)?;
    free::free_held_back(observer);
    let fault = if !address.is_multiple_of(ALIGNMENT) {
        format!("it is no multiple of {ALIGNMENT}")
    } else if heap_of_pool(accounts.device, id)?.is_some_and(|current| current.is(heap)) {
        return take_again(accounts, (id, heap), tensor).map(|()| true);
    } else if heap.pool().is_some() {
        "its pool is not the one in use".to_owned()
    } else {
        "only memory that a graph pool has captured stays in place while it is free".to_owned()
    };
    Err(Error::invalid_argument(format!("cannot allocate at {address:#x}: {fault}")))
}

/// `empty_cache` for one pool.
pub fn trim_pool(device: i32, id: PoolId, observer: Option<&Observer>) -> Result<()> {
    let accounts = Accounts::of(device, observer)?;
    free::free_held_back(observer);
    accounts.device.trim_pool(id)?;
    accounts.follow();
    Ok(())
}
