//! What a device is and can do. None of this needs a context.

use super::memory::properties;
use super::table::call;
use crate::error::Result;

const VIRTUAL_MEMORY_SUPPORTED: u32 = 102;
const GRANULARITY_MINIMUM: u32 = 0;

pub fn total_bytes(device: i32) -> Result<u64> {
    let mut bytes = 0;
    // SAFETY: `bytes` is a valid out-parameter.
    unsafe { call!(cuDeviceTotalMem_v2(&mut bytes, device)) }?;
    Ok(bytes as u64)
}

/// The smallest page, or `None` where the device has no virtual memory calls.
pub fn granularity(device: i32) -> Result<Option<u64>> {
    let (mut supported, mut bytes) = (0, 0);
    // SAFETY: `supported` is a valid out-parameter.
    unsafe { call!(cuDeviceGetAttribute(&mut supported, VIRTUAL_MEMORY_SUPPORTED, device)) }?;
    if supported == 0 {
        return Ok(None);
    }
    let properties = properties(device);
    // SAFETY: both pointers are valid for the call.
    unsafe { call!(cuMemGetAllocationGranularity(&mut bytes, &properties, GRANULARITY_MINIMUM)) }?;
    Ok(Some(bytes as u64))
}

pub fn can_reach(peer: i32, device: i32) -> Result<bool> {
    let mut can = 0;
    // SAFETY: `can` is a valid out-parameter.
    unsafe { call!(cuDeviceCanAccessPeer(&mut can, peer, device)) }?;
    Ok(can != 0)
}
