//! The host memory that keeps a physical object's bytes. Only pages that are used cost any.

use std::fs::File;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicU8, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use crate::error::{Code, Result};

/// Device bytes get their garbage in chunks of this size, when first used.
const CHUNK: usize = 4096;
const UNUSED: u8 = 0;
const FILLING: u8 = 1;
const USED: u8 = 2;

/// What the processes that share an object tell each other.
#[repr(C)]
pub struct Notices {
    /// The exporter has freed the allocation or destroyed the event.
    pub is_withdrawn: AtomicU8,
    /// How often an event was recorded, and the last record that is complete.
    pub recorded: AtomicU64,
    pub completed: AtomicU64,
}

/// The bytes, then the notices, then the state of each chunk.
pub struct Backing {
    pub address: u64,
    size: usize,
}

fn notices_offset(size: usize) -> usize {
    size.next_multiple_of(align_of::<Notices>())
}

fn states_offset(size: usize) -> usize {
    notices_offset(size) + size_of::<Notices>()
}

fn length(size: usize) -> usize {
    states_offset(size) + size.div_ceil(CHUNK)
}

impl Backing {
    /// With a place in a file, other processes may map the same bytes.
    pub fn new(size: u64, place: Option<(&File, u64)>) -> Result<Self> {
        let (flags, descriptor, offset) = match place {
            Some((file, offset)) => (libc::MAP_SHARED, file.as_raw_fd(), offset as i64),
            None => (libc::MAP_PRIVATE | libc::MAP_ANONYMOUS | libc::MAP_NORESERVE, -1, 0),
        };
        let size = isize::try_from(size).map_err(|_| Code::OUT_OF_MEMORY)? as usize;
        let rights = libc::PROT_READ | libc::PROT_WRITE;
        // SAFETY: a new mapping at an address of the kernel's choosing disturbs nothing.
        match unsafe {
            libc::mmap(std::ptr::null_mut(), length(size), rights, flags, descriptor, offset)
        } {
            libc::MAP_FAILED => Err(Code::OUT_OF_MEMORY),
            address => Ok(Self { address: address as u64, size }),
        }
    }

    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: the mapping is this long, and lives as long as `self`.
        unsafe { std::slice::from_raw_parts_mut(self.address as *mut u8, self.size) }
    }

    pub fn notices(&self) -> &Notices {
        // SAFETY: the mapping has aligned room for them, and any bits are valid.
        unsafe { &*((self.address as usize + notices_offset(self.size)) as *const Notices) }
    }

    fn state(&self, chunk: usize) -> &AtomicU8 {
        assert!(chunk * CHUNK < self.size);
        // SAFETY: the mapping has a byte for each chunk.
        unsafe { &*((self.address as usize + states_offset(self.size) + chunk) as *const AtomicU8) }
    }

    fn chunk(&mut self, chunk: usize) -> &mut [u8] {
        self.bytes().chunks_mut(CHUNK).nth(chunk).expect("a chunk inside the bytes")
    }

    /// Fills with garbage the chunks of a range that no process has used yet.
    pub fn prepare(&mut self, range: Range<usize>, garbage: u8) {
        for chunk in range.start / CHUNK..range.end.div_ceil(CHUNK) {
            match self.state(chunk).compare_exchange(UNUSED, FILLING, SeqCst, SeqCst) {
                Err(USED) => continue,
                Ok(_) if garbage == 0 => {}
                Ok(_) => self.chunk(chunk).fill(garbage),
                Err(_) => {
                    // The process that is filling it may have been killed.
                    let deadline = Instant::now() + Duration::from_secs(2);
                    while self.state(chunk).load(SeqCst) != USED && Instant::now() < deadline {
                        std::thread::yield_now();
                    }
                }
            }
            self.state(chunk).store(USED, SeqCst);
        }
    }

    /// Takes the used chunks of device bytes of the same size.
    pub fn copy_from(&mut self, old: &mut Self) {
        for chunk in 0..self.size.div_ceil(CHUNK) {
            if old.state(chunk).load(SeqCst) == USED {
                self.chunk(chunk).copy_from_slice(old.chunk(chunk));
                self.state(chunk).store(USED, SeqCst);
            }
        }
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        // SAFETY: the mapping is this value's own.
        unsafe { libc::munmap(self.address as *mut _, length(self.size)) };
    }
}
