//! Addresses, physical handles, mappings and plain allocations.
//!
//! These take device addresses, which the host never dereferences. When each call is right is
//! `pages`' concern.

use cudarc::driver::sys::{
    CUmemAccess_flags, CUmemAccessDesc, CUmemAllocationHandleType, CUmemAllocationProp,
    CUmemAllocationType, CUmemLocation,
};

use super::code;
use super::table::call;
use crate::abi::POOL_ERROR_NOT_SUPPORTED;
use crate::error::{Error, Result};

const LOCATION_DEVICE: i32 = 1;
const ATTACH_GLOBAL: u32 = 1;
const POINTER_BUFFER_ID: u32 = 7;

/// Physical memory from `cuMemCreate`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Handle(pub(super) u64);

/// What physical memory can do only if that is asked for when it is created.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Abilities {
    /// As a file descriptor.
    pub export: bool,
    pub rdma: bool,
}

fn location(device: i32) -> CUmemLocation {
    // SAFETY: two ints in every CUDA version, though cudarc's field names vary with its features.
    unsafe { std::mem::transmute([LOCATION_DEVICE, device]) }
}

pub(super) fn properties(device: i32, abilities: Abilities) -> CUmemAllocationProp {
    let mut properties = CUmemAllocationProp {
        type_: CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
        location: location(device),
        // SAFETY: zero is valid in every field, and asks for no export, compression or RDMA.
        ..unsafe { std::mem::zeroed() }
    };
    if abilities.export {
        properties.requestedHandleTypes =
            CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR;
    }
    properties.allocFlags.gpuDirectRDMACapable = abilities.rdma.into();
    properties
}

/// The current context's free bytes.
pub fn free_bytes() -> Result<u64> {
    let (mut free, mut total) = (0, 0);
    // SAFETY: both are valid out-parameters.
    unsafe { call!(cuMemGetInfo_v2(&mut free, &mut total)) }?;
    Ok(free as u64)
}

/// An `align` of 0 is the smallest granularity.
pub fn reserve(size: u64, align: u64) -> Result<u64> {
    let mut address = 0;
    // SAFETY: `address` is a valid out-parameter.
    unsafe { call!(cuMemAddressReserve(&mut address, size as usize, align as usize, 0, 0)) }?;
    Ok(address)
}

pub fn unreserve(address: u64, size: u64) -> Result<()> {
    // SAFETY: no host memory is involved.
    unsafe { call!(cuMemAddressFree(address, size as usize)) }
}

pub fn create(device: i32, size: u64, abilities: Abilities) -> Result<Handle> {
    let (mut handle, properties) = (0, properties(device, abilities));
    // SAFETY: both pointers are valid for the call.
    unsafe { call!(cuMemCreate(&mut handle, size as usize, &properties, 0)) }?;
    Ok(Handle(handle))
}

pub fn release(handle: Handle) -> Result<()> {
    // SAFETY: the handle came from the driver.
    unsafe { call!(cuMemRelease(handle.0)) }
}

pub fn map(address: u64, size: u64, handle: Handle) -> Result<()> {
    // SAFETY: the handle came from the driver.
    unsafe { call!(cuMemMap(address, size as usize, 0, handle.0, 0)) }
}

pub fn unmap(address: u64, size: u64) -> Result<()> {
    // SAFETY: no host memory is involved.
    unsafe { call!(cuMemUnmap(address, size as usize)) }
}

pub fn grant(address: u64, size: u64, devices: &[i32]) -> Result<()> {
    let flags = CUmemAccess_flags::CU_MEM_ACCESS_FLAGS_PROT_READWRITE;
    let access: Vec<_> =
        devices.iter().map(|&d| CUmemAccessDesc { location: location(d), flags }).collect();
    // SAFETY: `access` is valid for its length.
    unsafe { call!(cuMemSetAccess(address, size as usize, access.as_ptr(), access.len())) }
}

/// Needs a current context, and relaxed capture mode.
pub fn allocate(size: u64, managed: bool) -> Result<u64> {
    let mut address = 0;
    // SAFETY: `address` is a valid out-parameter.
    unsafe {
        if managed {
            call!(cuMemAllocManaged(&mut address, size as usize, ATTACH_GLOBAL))
        } else {
            call!(cuMemAlloc_v2(&mut address, size as usize))
        }
    }
    .map_err(|error| match managed && error.is(code::NOT_SUPPORTED) {
        true => Error::new(POOL_ERROR_NOT_SUPPORTED, "the device has no managed memory"),
        false => error,
    })?;
    Ok(address)
}

/// Needs a current context, and relaxed capture mode.
pub fn free(address: u64) -> Result<()> {
    // SAFETY: the address came from `allocate`, and the pool never reads it.
    unsafe { call!(cuMemFree_v2(address)) }
}

/// The id of the allocation that contains `address`, if one does. No other of the process ever has it.
pub fn allocation_id(address: u64) -> Result<Option<u64>> {
    let mut id = 0;
    // SAFETY: this attribute is 64 bits wide.
    match unsafe { call!(cuPointerGetAttribute(&mut id, POINTER_BUFFER_ID, address)) } {
        Err(error) if error.is(code::INVALID_VALUE) => Ok(None),
        result => result.map(|()| Some(id)),
    }
}
