//! The text of an out-of-memory error.

use std::fmt::Write;

use super::Pool;
use super::device::Shape;
use super::request::{Kind, Request};
use crate::config::When;
use crate::config::units::Shown;
use crate::error::Error;
use crate::ffi::types::POOL_ERROR_OUT_OF_MEMORY;

impl Pool {
    /// `capacity` is what the device had free plus what the pool held.
    pub(super) fn out_of_memory(
        &self,
        shape: &Shape,
        request: &Request,
        capacity: u64,
        refusal: Option<Error>,
    ) -> Error {
        let stats = self.read_stats(shape);
        let (used, held, limit) = (stats.used_bytes, stats.held_bytes, stats.limit_bytes);
        let free = crate::driver::memory::free_bytes().unwrap_or(capacity.saturating_sub(held));
        let mut text = format!(
            "out of memory on device {}: {} requested ({}); {} used, {} held, {} free of the device's {}; limit {}. ",
            self.device,
            Shown(request.requested),
            request.requested,
            Shown(used),
            Shown(held),
            Shown(free),
            Shown(shape.total),
            if limit == u64::MAX { "none".into() } else { Shown(limit).to_string() },
        );
        let (needed, cached) = (used + request.size, Shown(held.saturating_sub(used)));
        let outside = Shown(shape.total.saturating_sub(held + free));
        let _ = if request.size > shape.total {
            write!(text, "The request is larger than the device.")
        } else if needed > limit {
            write!(
                text,
                "The {cached} cached cannot help: with the live blocks the request is over the limit."
            )
        } else if needed > held + free {
            write!(
                text,
                "The {cached} cached is too little: with the live blocks the request is more than the device \
                 has, of which {outside} is held outside this pool."
            )
        } else {
            let why = match request.space.kind() {
                Kind::Device if self.settings.remap == When::Never => {
                    "on pages that live blocks share (and VMMPOOL_REMAP=never)"
                }
                Kind::Device if shape.maps => "in holes smaller than a page, or kept for graphs",
                _ => "on slabs or pages that live blocks share, or kept for graphs",
            };
            write!(
                text,
                "Of the {cached} cached, {} waits for graphs or recorded streams, and {} lies {why}; the largest \
                 free block is {}.",
                Shown(stats.pending_bytes),
                Shown(stats.free_bytes),
                Shown(stats.largest_free_bytes),
            )
        };
        if self.state.lock().parked.awaits_a_call() {
            text += " Some was freed in a capture, and returns after a call on that stream and on the one that allocated it, or after a pool_free_sync.";
        }
        if let Some(refusal) = refusal {
            let _ = write!(text, " The driver refused: {refusal}.");
        }
        Error::new(POOL_ERROR_OUT_OF_MEMORY, text)
    }
}
