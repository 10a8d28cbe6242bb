//! The fields of `pool_stats_t` by name.
//!
//! Generated from `pool_stats_t` by `make header`: do not edit.

use crate::abi::pool_stats_t;

impl pool_stats_t {
    /// Each field's name and value, in the struct's order.
    pub(crate) fn fields(&self) -> [(&'static str, u64); 29] {
        [
            ("requested_bytes", self.requested_bytes),
            ("used_bytes", self.used_bytes),
            ("held_bytes", self.held_bytes),
            ("peak_requested_bytes", self.peak_requested_bytes),
            ("peak_used_bytes", self.peak_used_bytes),
            ("peak_held_bytes", self.peak_held_bytes),
            ("live_allocations", self.live_allocations),
            ("total_allocations", self.total_allocations),
            ("total_frees", self.total_frees),
            ("total_allocated_bytes", self.total_allocated_bytes),
            ("total_freed_bytes", self.total_freed_bytes),
            ("hits", self.hits),
            ("misses", self.misses),
            ("failures", self.failures),
            ("largest_request_bytes", self.largest_request_bytes),
            ("free_bytes", self.free_bytes),
            ("free_blocks", self.free_blocks),
            ("largest_free_bytes", self.largest_free_bytes),
            ("pending_bytes", self.pending_bytes),
            ("pages", self.pages),
            ("peak_pages", self.peak_pages),
            ("moves", self.moves),
            ("retiring_bytes", self.retiring_bytes),
            ("reserved_bytes", self.reserved_bytes),
            ("stream_waits", self.stream_waits),
            ("host_stalls", self.host_stalls),
            ("mapping_calls", self.mapping_calls),
            ("limit_bytes", self.limit_bytes),
            ("sleeping_bytes", self.sleeping_bytes),
        ]
    }
}
