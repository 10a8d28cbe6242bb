//! A stream-aware CUDA memory pool that closes holes by moving pages.
//!
//! Each layer uses only those after it: `ffi`; `api`; `record` and `snapshot`; `pool`; then `order`, `blocks` and `pages`,
//! which do not know each other; `driver`.

mod api;
mod blocks;
mod buffer;
mod config;
mod driver;
mod error;
mod fence;
mod ffi;
mod hash;
mod log;
mod order;
mod output;
mod pages;
mod pool;
mod process;
mod record;
mod snapshot;
mod sync;

pub use buffer::{Buffer, Kind, enable_peer, set_limit, stats, trim};
pub use error::Error;
pub use ffi::types::{
    POOL_ERROR_DRIVER, POOL_ERROR_FORKED, POOL_ERROR_INTERNAL, POOL_ERROR_INVALID_ARGUMENT,
    POOL_ERROR_INVALID_CONTEXT, POOL_ERROR_INVALID_POINTER, POOL_ERROR_INVALID_SETTING,
    POOL_ERROR_NO_DEVICE, POOL_ERROR_NO_DRIVER, POOL_ERROR_NOT_SUPPORTED, POOL_ERROR_OUT_OF_MEMORY,
    pool_stats_t, pool_status,
};
