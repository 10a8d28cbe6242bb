//! The text of an out-of-memory error: a line for each figure, and one thing to try.
//!
//! It only reads. Invariant: the figures are those of what refused the request, be that the device or
//! the heap's own limit.

use super::config::DeviceConfig;
use super::{Device, Extent};
use crate::abi::POOL_ERROR_OUT_OF_MEMORY;
use crate::config::When;
use crate::config::units::Shown;
use crate::driver::memory;
use crate::error::Error;
use crate::heap::{Heap, Kind, Request};
use crate::order;

/// Why the idle memory could not serve, and what to do about it.
type Verdict = (String, String);

fn too_little(advice: String) -> Verdict {
    ("too little".to_owned(), advice)
}

impl Device {
    /// `capacity` is what the device had free plus what the pool held.
    pub(super) fn out_of_memory(
        &self,
        config: &DeviceConfig,
        (heap, request): (&Heap, &Request),
        capacity: u64,
        refusal: Option<Error>,
    ) -> Error {
        let stats = self.read_stats(config);
        let (live, held, limit) =
            (stats.used_bytes - stats.sleeping_bytes, stats.held_bytes, stats.limit_bytes);
        let free = memory::free_bytes().unwrap_or(capacity.saturating_sub(held));
        let (needed, others) = (live + request.size, config.total.saturating_sub(held + free));
        let (why, advice) = if needed > limit && limit < held + free {
            let by_budget = self.state.lock().limits.is_budget(config);
            let name = if by_budget { "memory fraction" } else { "limit" };
            too_little(format!("raise the {name} by {}", Shown(needed - limit)))
        } else if needed > config.total {
            too_little(format!(
                "use {} less at once",
                Shown(needed - (held + free).min(config.total))
            ))
        } else if needed > held + free {
            too_little(format!("free {} of what others hold", Shown(needed - held - free)))
        } else {
            self.why_idle_cannot_serve(config, Extent::Device, request, held.saturating_sub(live))
        };
        let limit =
            if limit == u64::MAX { String::new() } else { format!("; limit {}", Shown(limit)) };
        let refusal = refusal.map(|error| format!("\n  driver     {error}")).unwrap_or_default();
        let named =
            (!heap.is(self.default_heap)).then(|| format!(" in heap \"{}\"", heap.lock().name));
        let text = format!(
            "out of memory on device {}\n  \
             asked for  {}{}\n  \
             live       {}\n  \
             idle       {}: {why}\n  \
             others     {} held outside this pool\n  \
             free       {} of {}{limit}{refusal}\n  \
             try        {advice}",
            self.number,
            Shown(request.requested),
            named.unwrap_or_default(),
            Shown(live),
            Shown(held.saturating_sub(live)),
            Shown(others),
            Shown(free),
            Shown(config.total),
        );
        Error::new(POOL_ERROR_OUT_OF_MEMORY, text)
    }

    pub(super) fn over_heap_limit(
        &self,
        config: &DeviceConfig,
        heap: &'static Heap,
        request: &Request,
    ) -> Error {
        let (name, live, limit) = {
            let state = heap.lock();
            (state.name.clone(), state.counts.awake(), state.limit)
        };
        let idle = heap.pages.held().saturating_sub(live);
        let needed = (live + request.size).next_multiple_of(config.small_page);
        let (why, advice) = if needed > limit {
            too_little(format!("raise the heap's limit by {}", Shown(needed - limit)))
        } else {
            self.why_idle_cannot_serve(config, Extent::Heap(heap), request, idle)
        };
        Error::over_heap_limit(format!(
            "out of memory in heap \"{name}\" on device {}\n  \
             asked for  {}\n  \
             live       {} in this heap\n  \
             idle       {}: {why}\n  \
             limit      {} for this heap\n  \
             try        {advice}",
            self.number,
            Shown(request.requested),
            Shown(live),
            Shown(idle),
            Shown(limit),
        ))
    }

    /// The largest share of the idle bytes decides.
    fn why_idle_cannot_serve(
        &self,
        config: &DeviceConfig,
        extent: Extent,
        request: &Request,
        idle: u64,
    ) -> Verdict {
        let for_graphs = self.bytes_for_graphs(extent);
        let unfenced = |heap: &Heap| heap.lock().blocks.free_bytes_of(order::lacks_device_fence);
        let unfenced: u64 = self.heaps_in(extent).into_iter().map(unfenced).sum();
        let scattered = idle.saturating_sub(for_graphs + unfenced);
        let most = scattered.max(for_graphs).max(unfenced);
        let (why, advice) = if most == 0 {
            return ("none".into(), "use less at once".into());
        } else if most == for_graphs {
            (
                "is kept for CUDA graphs that still exist, or for other processes that have imported it",
                "destroy graphs, and close imports, that are no longer needed",
            )
        } else if most == unfenced {
            (
                "cannot be reclaimed while a capture is open",
                "trim before the capture, or allocate after it",
            )
        } else if request.space.kind() != Kind::Device || !config.maps || self.settings.fixed {
            ("is in slabs that live blocks share", "allocate long-lived blocks first")
        } else if self.settings.remap == When::Never {
            ("is in pages that may not move", "unset VMMPOOL_REMAP")
        } else if config.page_size.is_none() {
            ("is scattered, and too little is in whole pages", "set VMMPOOL_PAGE_SIZE=24M, or 2M")
        } else if config.page_size != Some(config.small_page) {
            ("is scattered, and too little is in whole pages", "set VMMPOOL_PAGE_SIZE=2M")
        } else {
            ("is scattered, and too little is in whole pages", "allocate long-lived blocks first")
        };
        (format!("{} {why}", Shown(most)), advice.into())
    }
}
