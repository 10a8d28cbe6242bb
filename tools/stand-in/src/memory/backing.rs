//! The host memory that keeps a physical object's bytes. Only pages that are written cost any.

use std::fs::File;
use std::os::fd::AsRawFd;

use crate::error::{Code, Result};

pub struct Backing {
    pub address: u64,
    size: usize,
    /// Set where other processes may map the same bytes.
    pub file: Option<File>,
}

impl Backing {
    pub fn new(size: u64, file: Option<File>) -> Result<Self> {
        let (flags, descriptor) = match &file {
            Some(file) => (libc::MAP_SHARED, file.as_raw_fd()),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1),
        };
        let (size, rights) = (size as usize, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        match unsafe { libc::mmap(std::ptr::null_mut(), size, rights, flags, descriptor, 0) } {
            libc::MAP_FAILED => Err(Code::OUT_OF_MEMORY),
            address => Ok(Self { address: address as u64, size, file }),
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.address as *mut _, self.size) };
    }
}
