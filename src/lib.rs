//! A stream-aware CUDA memory pool that closes holes by mapping idle pages side by side.
//!
//! Each layer uses only those after it: `ffi`; `torch`; `api`; `sharing`; `background`; `process`; `record` and `snapshot`;
//! `device`; `heap`; then `order`, `blocks` and `pages`, which do not know each other; `driver`; and the
//! leaves, `abi` last. docs/architecture.md follows one allocation through them.

mod abi;
mod api;
mod background;
mod blocks;
mod buffer;
mod config;
mod device;
mod driver;
mod error;
mod fence;
mod ffi;
mod hash;
mod heap;
mod lock_free;
mod log;
mod order;
mod output;
mod pages;
mod process;
mod record;
mod sharing;
mod snapshot;
mod stats_fields;
mod sync;
mod torch;
mod tuning;

pub use abi::{
    POOL_ERROR_DRIVER, POOL_ERROR_FORKED, POOL_ERROR_INTERNAL, POOL_ERROR_INVALID_ARGUMENT,
    POOL_ERROR_INVALID_CONTEXT, POOL_ERROR_INVALID_POINTER, POOL_ERROR_INVALID_SETTING,
    POOL_ERROR_NO_DEVICE, POOL_ERROR_NO_DRIVER, POOL_ERROR_NOT_NOW, POOL_ERROR_NOT_SUPPORTED,
    POOL_ERROR_OUT_OF_MEMORY, POOL_ERROR_SHARING, pool_block_info_t, pool_heap_t, pool_stats_t,
    pool_status,
};
pub use buffer::{
    Buffer, Heap, Import, Kind, OomCallback, SleepOptions, enable_peer, export, owns, query,
    register_stream, reset_peaks, set_limit, set_oom_callback, sleep, snapshot, stats, trim,
    unregister_stream, version, wake,
};
pub use error::Error;
