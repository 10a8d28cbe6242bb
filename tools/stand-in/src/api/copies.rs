//! Copies and fills. Every direction is found from the addresses, as with unified addressing.

use super::arguments::valid;
use crate::error::Result;
use crate::model::{Work, lock, wait};

driver_calls! {
    fn cuMemsetD8Async / cuMemsetD8Async_ptsz(to: u64, value: u8, size: u64, stream: u64) {
        fill(to, u32::from_le_bytes([value; 4]), size, stream)
    }

    fn cuMemsetD32Async / cuMemsetD32Async_ptsz(to: u64, value: u32, words: u64, stream: u64) {
        fill_words(to, value, words, stream)
    }

    /// Despite its name, a fill of device memory does not wait.
    fn cuMemsetD8_v2 / cuMemsetD8_v2_ptds(to: u64, value: u8, size: u64) {
        fill(to, u32::from_le_bytes([value; 4]), size, 0)
    }

    fn cuMemsetD32_v2 / cuMemsetD32_v2_ptds(to: u64, value: u32, words: u64) {
        fill_words(to, value, words, 0)
    }

    fn cuStreamWriteValue32_v2 / cuStreamWriteValue32_v2_ptsz(stream: u64, to: u64, value: u32, _flags: u32) {
        fill_words(to, value, 1, stream)
    }

    fn cuMemcpyAsync / cuMemcpyAsync_ptsz(to: u64, from: u64, size: u64, stream: u64) {
        lock().submit(stream, copy(to, from, size, false)?)
    }

    fn cuMemcpyHtoDAsync_v2 / cuMemcpyHtoDAsync_v2_ptsz(to: u64, from: u64, size: u64, stream: u64) {
        lock().submit(stream, copy(to, from, size, false)?)
    }

    fn cuMemcpyDtoHAsync_v2 / cuMemcpyDtoHAsync_v2_ptsz(to: u64, from: u64, size: u64, stream: u64) {
        lock().submit(stream, copy(to, from, size, false)?)
    }

    fn cuMemcpyDtoDAsync_v2 / cuMemcpyDtoDAsync_v2_ptsz(to: u64, from: u64, size: u64, stream: u64) {
        lock().submit(stream, copy(to, from, size, false)?)
    }

    fn cuMemcpyPeerAsync / cuMemcpyPeerAsync_ptsz(to: u64, _to_context: u64, from: u64, _from_context: u64, size: u64, stream: u64) {
        lock().submit(stream, copy(to, from, size, true)?)
    }

    fn cuMemcpy / cuMemcpy_ptds(to: u64, from: u64, size: u64) {
        blocking_copy(to, from, size)
    }

    fn cuMemcpyHtoD_v2 / cuMemcpyHtoD_v2_ptds(to: u64, from: u64, size: u64) {
        blocking_copy(to, from, size)
    }

    fn cuMemcpyDtoH_v2 / cuMemcpyDtoH_v2_ptds(to: u64, from: u64, size: u64) {
        blocking_copy(to, from, size)
    }

    fn cuMemcpyDtoD_v2 / cuMemcpyDtoD_v2_ptds(to: u64, from: u64, size: u64) {
        blocking_copy(to, from, size)
    }

    fn cuMemcpyPeer / cuMemcpyPeer_ptds(to: u64, _to_context: u64, from: u64, _from_context: u64, size: u64) {
        lock().submit(0, copy(to, from, size, true)?)
    }
}

fn fill(address: u64, first: u32, size: u64, stream: u64) -> Result {
    lock().submit(stream, Work::Fill { address, size, first, step: 0 })
}

fn fill_words(address: u64, value: u32, words: u64, stream: u64) -> Result {
    valid(address.is_multiple_of(4))?;
    fill(address, value, words.saturating_mul(4), stream)
}

fn copy(to: u64, from: u64, size: u64, is_peer: bool) -> Result<Work> {
    valid(size == 0 || (to != 0 && from != 0))?;
    Ok(Work::Copy { to, from, size, is_peer })
}

/// Waits no more than CUDA promises: not at all between devices, and from pageable memory only for
/// the work before the copy.
fn blocking_copy(to: u64, from: u64, size: u64) -> Result {
    let mut driver = lock();
    let line = driver.uncaptured_line(0)?;
    let before = driver.stream_clock(line);
    driver.submit(0, copy(to, from, size, false)?)?;
    let clock = if !driver.memory.is_on_host(to) && driver.memory.is_pageable(from) {
        before
    } else if driver.memory.is_on_host(to) || driver.memory.is_on_host(from) {
        driver.stream_clock(line)
    } else {
        return Ok(());
    };
    drop(wait(driver, &clock));
    Ok(())
}
