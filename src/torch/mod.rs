//! PyTorch's allocator, less PyTorch's own vocabulary, which the C++ adapter translates.
//!
//! It owns the choice between the pool and PyTorch's native allocator, their shared budget, and the
//! counts that PyTorch shows. It reaches the pool through `api`, and PyTorch through `host`.
//!
//! A call into PyTorch may free tensors or wait for Python's lock, so none is made with a lock of
//! this layer held, but for `Observer::record`. These locks come before all others in `sync`.

mod accounts;
mod allocate;
mod budget;
mod counts;
mod free;
mod graph_pools;
mod host;
mod per_device;
mod pool;
mod segments;
mod sleep;
mod streams;
pub mod types;
mod whole_device;

pub use allocate::{allocate, allocate_in_pool, largest_request};
pub use budget::{native_changed, set_fraction, set_threshold};
pub use free::{find, free};
pub use graph_pools::{
    allocate_at, heap_handle, note_pool_event, pool_at, restore_pool, tensors_of_pool, trim_pool,
};
pub use host::{attach, warn_not_freed};
pub use pool::{
    allocate_pluggable, change_fixed_depth, import, record_stream_pluggable, set_beginning_capture,
};
pub use sleep::{Sleepers, sleep, wake};
pub use streams::record_stream;
pub use whole_device::{refresh, reserved_by_pools, segments, trim};
