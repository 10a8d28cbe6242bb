//! What a device is and can do. None of this needs a context.

use super::memory::{Abilities, properties};
use super::table::call;
use crate::error::Result;

const VIRTUAL_MEMORY_SUPPORTED: u32 = 102;
const FILE_DESCRIPTORS_SUPPORTED: u32 = 103;
const RDMA_WITH_VIRTUAL_MEMORY_SUPPORTED: u32 = 110;
const GRANULARITY_MINIMUM: u32 = 0;
const GRANULARITY_RECOMMENDED: u32 = 1;

pub fn total_bytes(device: i32) -> Result<u64> {
    let mut bytes = 0;
    // SAFETY: `bytes` is a valid out-parameter.
    unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, device)) }?;
    Ok(bytes as u64)
}

fn has(device: i32, attribute: u32) -> Result<bool> {
    let mut value = 0;
    // SAFETY: `value` is a valid out-parameter.
    unsafe { call!(cuDeviceGetAttribute(&mut value, attribute, device)) }?;
    Ok(value != 0)
}

fn granularity_of(device: i32, abilities: Abilities, which: u32) -> Result<u64> {
    let (mut bytes, properties) = (0, properties(device, abilities));
    // SAFETY: both pointers are valid for the call.
    unsafe { call!(cuMemGetAllocationGranularity(&mut bytes, &properties, which)) }?;
    Ok(bytes as u64)
}

/// The smallest page, or `None` where the device has no virtual memory calls.
pub fn granularity(device: i32) -> Result<Option<u64>> {
    let smallest = || granularity_of(device, Abilities::default(), GRANULARITY_MINIMUM);
    has(device, VIRTUAL_MEMORY_SUPPORTED)?.then(smallest).transpose()
}

pub fn recommended_granularity(device: i32, abilities: Abilities) -> Result<u64> {
    granularity_of(device, abilities, GRANULARITY_RECOMMENDED)
}

/// What the device says that it can do. On WSL2 that is more than it can.
pub fn advertised_abilities(device: i32) -> Result<Abilities> {
    Ok(Abilities {
        export: has(device, FILE_DESCRIPTORS_SUPPORTED)?,
        rdma: has(device, RDMA_WITH_VIRTUAL_MEMORY_SUPPORTED)?,
    })
}

pub fn can_reach(peer: i32, device: i32) -> Result<bool> {
    let mut can = 0;
    // SAFETY: `can` is a valid out-parameter.
    unsafe { call!(cuDeviceCanAccessPeer(&mut can, peer, device)) }?;
    Ok(can != 0)
}
