//! Calls into PyTorch, through the table that the adapter attaches once.
//!
//! It owns that table and touches nothing else. An exception in PyTorch becomes an `Err`, which
//! every caller passes on.

use std::ffi::CString;

use once_cell::race::OnceBox;

use super::types::{Host, Usage};
use crate::abi::{POOL_ERROR_INTERNAL, pool_stream_t};
use crate::error::{Error, Result};
use crate::order;

static HOST: OnceBox<Host> = OnceBox::new();

/// It starts no CUDA.
pub fn attach(host: &Host) {
    HOST.get_or_init(|| Box::new(*host));
    order::set_capture_probe(host.own_stream_captures);
}

fn host() -> &'static Host {
    HOST.get().expect("the adapter attaches before its first call")
}

fn unless_thrown(returned: bool) -> Result<()> {
    if returned {
        Ok(())
    } else {
        Err(Error::new(POOL_ERROR_INTERNAL, "PyTorch threw an exception"))
    }
}

/// `None` if it is out of memory.
pub fn native_allocate(size: usize, stream: pool_stream_t, is_fixed: bool) -> Result<Option<u64>> {
    let mut address = 0;
    unless_thrown((host().native_allocate)(size, stream, is_fixed, &mut address))?;
    Ok((address != 0).then_some(address as u64))
}

pub fn native_empty_cache() -> Result<()> {
    unless_thrown((host().native_empty_cache)())
}

pub fn native_usage(device: i32) -> Result<Usage> {
    let mut usage = Usage::default();
    unless_thrown((host().native_usage)(device, &mut usage))?;
    Ok(usage)
}

pub fn native_set_fraction(device: i32, fraction: f64) -> Result<()> {
    unless_thrown((host().native_set_fraction)(device, fraction))
}

/// Says whether any was freed.
pub fn free_leftovers() -> Result<bool> {
    let mut any_freed = false;
    unless_thrown((host().free_leftovers)(&mut any_freed))?;
    Ok(any_freed)
}

pub fn may_be_capturing(device: i32) -> bool {
    (host().may_be_capturing)(device)
}

pub fn may_be_capturing_anywhere() -> bool {
    may_be_capturing(-1)
}

/// A free runs in destructors, so its failure can only be a warning.
pub fn warn_not_freed(reason: &str) {
    (host().warn_not_freed)(CString::new(reason).unwrap_or_default().as_ptr());
}
