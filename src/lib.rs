//! A stream-aware CUDA memory pool that closes holes by moving pages.
//!
//! Each layer uses only those after it: `ffi`; `api`; `record` and `snapshot`; `pool`; then `order`, `blocks` and `pages`,
//! which do not know each other; `driver`.

mod api;
mod blocks;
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
