//! Pinned host memory, and copies to and from it. These need a current context.

use std::ffi::c_void;
use std::ops::Range;

use super::table::call;
use super::{Relaxed, Stream};
use crate::error::Result;

/// Dropping one does not free it: a copy may be pending, or a reset may have freed it already.
pub struct HostBuffer {
    address: usize,
    pub size: u64,
}

impl HostBuffer {
    pub fn new(size: u64, _: &Relaxed) -> Result<Self> {
        let mut address = std::ptr::null_mut();
        // SAFETY: `address` is a valid out-parameter.
        unsafe { call!(cuMemHostAlloc(&mut address, size as usize, 0)) }?;
        Ok(Self { address: address as usize, size })
    }

    /// No copy may be pending. After a success it has no bytes.
    pub fn free(&mut self, _: &Relaxed) -> Result<()> {
        // SAFETY: it came from `new`, and with no bytes left nothing can use it again.
        unsafe { call!(cuMemFreeHost(self.address as *mut c_void)) }?;
        (self.address, self.size) = (0, 0);
        Ok(())
    }

    fn part(&self, offset: u64, device: &Range<u64>) -> (*mut c_void, usize) {
        let size = device.end - device.start;
        assert!(offset + size <= self.size);
        ((self.address + offset as usize) as *mut c_void, size as usize)
    }

    pub fn save(&self, offset: u64, from: &Range<u64>, stream: Stream) -> Result<()> {
        let (host, size) = self.part(offset, from);
        // SAFETY: the part lies in the buffer, which is not freed under a copy.
        unsafe { call!(cuMemcpyDtoHAsync_v2(host, from.start, size, stream.raw())) }
    }

    /// No copy into it may be pending.
    pub fn read(&self, offset: u64, out: &mut [u8]) {
        let (host, size) = self.part(offset, &(0..out.len() as u64));
        // SAFETY: the part lies in the buffer, which `out` cannot overlap.
        unsafe { std::ptr::copy_nonoverlapping(host.cast(), out.as_mut_ptr(), size) };
    }

    pub fn restore(&self, offset: u64, to: &Range<u64>, stream: Stream) -> Result<()> {
        let (host, size) = self.part(offset, to);
        // SAFETY: as in `save`.
        unsafe { call!(cuMemcpyHtoDAsync_v2(to.start, host, size, stream.raw())) }
    }
}
