//! The text of an out-of-memory error: a line for each figure, and one thing to try.

use super::Pool;
use super::device::Shape;
use super::request::{Kind, Request};
use crate::config::When;
use crate::config::units::Shown;
use crate::driver::memory;
use crate::error::Error;
use crate::ffi::types::POOL_ERROR_OUT_OF_MEMORY;
use crate::order;

/// Why the idle memory could not serve, and what to do about it.
type Verdict = (String, String);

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
        let (live, held, limit) = (stats.used_bytes, stats.held_bytes, stats.limit_bytes);
        let free = memory::free_bytes().unwrap_or(capacity.saturating_sub(held));
        let (needed, others) = (live + request.size, shape.total.saturating_sub(held + free));
        let too_little = |advice: String| ("too little".to_owned(), advice);
        let (why, advice) = if needed > limit && limit < held + free {
            let by_budget = self.state.lock().limits.is_budget(shape);
            let name = if by_budget { "memory fraction" } else { "limit" };
            too_little(format!("raise the {name} by {}", Shown(needed - limit)))
        } else if needed > shape.total {
            too_little(format!(
                "use {} less at once",
                Shown(needed - (held + free).min(shape.total))
            ))
        } else if needed > held + free {
            too_little(format!("free {} of what others hold", Shown(needed - held - free)))
        } else {
            self.why_idle_cannot_serve(shape, request, held.saturating_sub(live))
        };
        let limit =
            if limit == u64::MAX { String::new() } else { format!("; limit {}", Shown(limit)) };
        let refusal = refusal.map(|error| format!("\n  driver     {error}")).unwrap_or_default();
        let text = format!(
            "out of memory on device {}\n  \
             asked for  {}\n  \
             live       {}\n  \
             idle       {}: {why}\n  \
             others     {} held outside this pool\n  \
             free       {} of {}{limit}{refusal}\n  \
             try        {advice}",
            self.device,
            Shown(request.requested),
            Shown(live),
            Shown(held.saturating_sub(live)),
            Shown(others),
            Shown(free),
            Shown(shape.total),
        );
        Error::new(POOL_ERROR_OUT_OF_MEMORY, text)
    }

    /// The largest share of the idle bytes decides.
    fn why_idle_cannot_serve(&self, shape: &Shape, request: &Request, idle: u64) -> Verdict {
        let for_graphs = self.bytes_for_graphs();
        let unfenced = self.state.lock().heap.free_bytes_of(order::lacks_device_fence);
        let scattered = idle.saturating_sub(for_graphs + unfenced);
        let most = scattered.max(for_graphs).max(unfenced);
        let (why, advice) = if most == 0 {
            return ("none".into(), "use less at once".into());
        } else if most == for_graphs {
            ("is kept for CUDA graphs that still exist", "destroy graphs that are no longer needed")
        } else if most == unfenced {
            (
                "cannot be reclaimed while a capture is open",
                "trim before the capture, or allocate after it",
            )
        } else if request.space.kind() != Kind::Device || !shape.maps || self.settings.fixed {
            ("is in slabs that live blocks share", "allocate long-lived blocks first")
        } else if self.settings.remap == When::Never {
            ("is in pages that may not move", "unset VMMPOOL_REMAP")
        } else if shape.large_page > shape.small_page {
            ("is in holes smaller than a page", "set VMMPOOL_PAGE_SIZE=2M")
        } else {
            ("is in holes smaller than a page", "allocate long-lived blocks first")
        };
        (format!("{} {why}", Shown(most)), advice.into())
    }
}
