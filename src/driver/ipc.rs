//! Naming physical memory and plain allocations to another process, and opening them there.

use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};

use super::memory::Handle;
use super::table::call;
use super::{ContextGuard, LegacyHandle, Relaxed};
use crate::error::Result;

const FILE_DESCRIPTOR: u32 = 1;
const LAZY_ENABLE_PEER_ACCESS: u32 = 1;

/// The descriptor keeps the memory alive, and may survive `exec`.
pub fn export(handle: Handle) -> Result<OwnedFd> {
    let mut descriptor = -1;
    // SAFETY: `descriptor` is a valid out-parameter.
    unsafe { call!(cuMemExportToShareableHandle(&mut descriptor, handle.0, FILE_DESCRIPTOR, 0)) }?;
    // SAFETY: the driver has just opened it for its caller.
    Ok(unsafe { OwnedFd::from_raw_fd(descriptor) })
}

pub fn import(descriptor: BorrowedFd) -> Result<Handle> {
    let (mut handle, number) = (0, descriptor.as_raw_fd() as usize);
    // SAFETY: `handle` is a valid out-parameter, and the driver takes the descriptor's number as a pointer.
    unsafe { call!(cuMemImportFromShareableHandle(&mut handle, number as _, FILE_DESCRIPTOR)) }?;
    Ok(Handle(handle))
}

pub fn export_plain(base: u64, _: (&ContextGuard, &Relaxed)) -> Result<LegacyHandle> {
    let mut handle = LegacyHandle::default();
    // SAFETY: `handle` is a valid out-parameter.
    unsafe { call!(cuIpcGetMemHandle(&mut handle, base)) }?;
    Ok(handle)
}

pub fn open_plain(handle: LegacyHandle, _: (&ContextGuard, &Relaxed)) -> Result<u64> {
    let mut base = 0;
    // SAFETY: `base` is a valid out-parameter.
    unsafe { call!(cuIpcOpenMemHandle_v2(&mut base, handle, LAZY_ENABLE_PEER_ACCESS)) }?;
    Ok(base)
}

pub fn close_plain(base: u64, _: (&ContextGuard, &Relaxed)) -> Result<()> {
    // SAFETY: no host memory is involved.
    unsafe { call!(cuIpcCloseMemHandle(base)) }
}
