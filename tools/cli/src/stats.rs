//! Generated from `pool_stats_t` by `make header`: do not edit.

use serde::{Deserialize, Serialize};

/// `pool_stats_t`, under its own names in JSON. The header describes each field.
#[repr(C)]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stats {
    pub requested_bytes: u64,
    pub used_bytes: u64,
    pub held_bytes: u64,
    pub peak_requested_bytes: u64,
    pub peak_used_bytes: u64,
    pub peak_held_bytes: u64,
    pub live_allocations: u64,
    pub total_allocations: u64,
    pub total_frees: u64,
    pub total_allocated_bytes: u64,
    pub total_freed_bytes: u64,
    pub hits: u64,
    pub misses: u64,
    pub failures: u64,
    pub largest_request_bytes: u64,
    pub free_bytes: u64,
    pub free_blocks: u64,
    pub largest_free_bytes: u64,
    pub pending_bytes: u64,
    pub pages: u64,
    pub peak_pages: u64,
    pub moves: u64,
    pub retiring_bytes: u64,
    pub reserved_bytes: u64,
    pub stream_waits: u64,
    pub host_stalls: u64,
    pub mapping_calls: u64,
    pub limit_bytes: u64,
    pub sleeping_bytes: u64,
}
