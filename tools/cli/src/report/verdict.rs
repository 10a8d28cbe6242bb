//! Says in plain words why a request failed, and what to try.

use vmmpool_cli::heap::{Heap, quoted};
use vmmpool_cli::size::{MIB, show};
use vmmpool_cli::snapshot::{State, awake_bytes};

use super::finding::{Failure, Finding, History};
use crate::remedies::Remedies;

pub struct Verdict {
    pub headline: String,
    pub explanation: String,
    pub advice: Vec<String>,
}

pub fn judge(finding: &Finding) -> Verdict {
    let (mut verdict, asleep) = (judge_awake(finding), finding.pool.stats.sleeping_bytes);
    if asleep > 0 {
        let asleep = show(asleep);
        verdict.explanation += &format!(" The live bytes leave out {asleep} that was asleep.");
    }
    let remedies = finding.history.iter().flat_map(|history| &history.remedies);
    verdict.advice.splice(..0, remedies.flat_map(Remedies::sentences));
    verdict
}

/// What the verdict rests on, and what the file lacks.
pub fn caveats(finding: &Finding) -> Vec<String> {
    let Some(history) = &finding.history else { return Vec::new() };
    let thin =
        history.room.thin_warning(needed_bytes(history)).filter(|_| finding.failure.is_none());
    thin.into_iter().chain(history.room.allowance()).chain(history.caveats.clone()).collect()
}

fn needed_bytes(history: &History) -> u64 {
    history.search.smallest_device_bytes.unwrap_or(history.peak_live_bytes)
}

fn judge_awake(finding: &Finding) -> Verdict {
    match (&finding.failure, &finding.history) {
        (Some(Failure { limiting_heap: Some(heap), bytes, .. }), _) => heap_limit(heap, *bytes),
        (Some(failure), history) => {
            let mut verdict = failed(finding, failure.bytes);
            verdict.advice.extend(history.as_ref().and_then(larger_device));
            verdict
        }
        (None, Some(history)) => fitted(finding, history),
        (None, None) => Verdict {
            headline: "No request had failed".into(),
            explanation: format!(
                "The pool held {} for {} of live blocks when this snapshot was taken.",
                show(finding.pool.stats.held_bytes),
                show(finding.live_bytes())
            ),
            advice: vec![
                "To catch a failure, set VMMPOOL_OOM_SNAPSHOT=FILE. For memory over time, and the \
                 smallest device that fits, set VMMPOOL_TRACE=FILE."
                    .into(),
            ],
        },
    }
}

/// What a larger device would do for a job that failed.
fn larger_device(history: &History) -> Option<String> {
    match (history.search.smallest_device_bytes, &history.search.limiting_heap) {
        (Some(bytes), _) => {
            Some(format!("With {} for the pool, everything that was recorded fits.", show(bytes)))
        }
        (None, Some(heap)) => Some(format!(
            "Raise the limit of heap {} too: on a larger device, that limit stops the job.",
            quoted(&heap.name)
        )),
        (None, None) => None,
    }
}

fn heap_limit(heap: &Heap, request: u64) -> Verdict {
    let (used, limit) = (awake_bytes(&heap.stats), heap.stats.limit_bytes);
    let needed = used.saturating_add(request);
    let mut explanation = format!(
        "A request for {} failed with {} live in this heap: together {}. The heap is limited to {}",
        show(request),
        show(used),
        show(needed),
        show(limit)
    );
    if needed <= limit {
        explanation += &format!(
            ", and the limit counts whole pages, with their holes and pending blocks. It held {}",
            show(heap.stats.held_bytes)
        );
    }
    Verdict {
        headline: format!("The limit of heap {} is too low", quoted(&heap.name)),
        explanation: explanation + ". A larger device would not help.",
        advice: vec![
            "Raise or remove it: pool_heap_set_limit, or the heap's set_limit.".into(),
            "Keep less in this heap at once, or take some of its blocks from another.".into(),
        ],
    }
}

fn fitted(finding: &Finding, history: &History) -> Verdict {
    let device = show(finding.available_bytes);
    let mut explanation = format!(
        "On {device}{} the pool holds at most {}, for a peak of {} live.",
        if history.room.is_assumed() { " (assumed: set it with --capacity)" } else { "" },
        show(history.peak_held_bytes),
        show(history.peak_live_bytes),
    );
    if let Some(reserved) = history.pytorch_peak_bytes {
        explanation += &format!(" PyTorch's own allocator reserved {}.", show(reserved));
    }
    let Some(death) = &history.death else {
        let is_thin = history.room.is_thin(needed_bytes(history));
        let headline = if is_thin { "It fits, but the margin is thin" } else { "It fits" };
        return Verdict { headline: headline.into(), explanation, advice: Vec::new() };
    };
    let mut cause = format!(
        "The recorded job ran out of memory asking for {} with {} live.",
        show(death.request_bytes),
        show(death.live_bytes)
    );
    if let Some(reserved) = death.pytorch_bytes {
        let unused = show(reserved.saturating_sub(death.live_bytes));
        cause += &format!(" PyTorch had another {unused} reserved that it could not use for it.");
    }
    let explanation =
        format!("{cause} {explanation} What the job would have asked for next is unknown.");
    let advice = "Compare the settings below with the job's. Then set VMMPOOL_OOM_SNAPSHOT=FILE, to \
                  see what a trace leaves out: how late the streams really ran.";
    Verdict {
        headline: "The pool gets past this request".into(),
        explanation,
        advice: history.remedies.is_none().then(|| advice.into()).into_iter().collect(),
    }
}

fn failed(finding: &Finding, request: u64) -> Verdict {
    let mut needed = finding.live_bytes().saturating_add(request);
    let mut asked = format!(
        "A request for {} failed with {} live: together {}.",
        show(request),
        show(finding.live_bytes()),
        show(needed)
    );
    let (total, available) = (finding.total_bytes, finding.available_bytes);
    let limit = finding.limit_bytes().filter(|&limit| limit < available);
    let ceiling = limit.unwrap_or(available);
    // Closing this request's holes would not help a job whose peak is out of reach.
    let peak = finding.history.as_ref().map_or(0, |history| history.peak_live_bytes);
    if peak > needed.max(ceiling) {
        asked += &format!(" At its peak the job needs {}.", show(peak));
        needed = peak;
    }
    let verdict = |headline: &str, why: String, advice: &[&str]| Verdict {
        headline: headline.into(),
        explanation: format!("{asked} {why}"),
        advice: advice.iter().map(|&line| line.into()).collect(),
    };
    let waiting = finding.pending_bytes().saturating_add(busy_bytes(finding));

    // A card's overhead is no other program's memory, and cannot be had back.
    let is_card = finding.history.as_ref().is_some_and(|it| it.room.card_bytes().is_some());
    let usable = if is_card { available } else { total };

    if needed > usable {
        let why = format!("No allocator can fit that in {}.", show(usable));
        verdict(
            "Too much live data",
            why,
            &[
                "Look below for large blocks that should be dead by now, such as outputs kept from earlier steps.",
                "Use a smaller batch, shorter sequences, lower precision or activation checkpointing, or shard over more devices.",
            ],
        )
    } else if needed > ceiling && limit.is_some() {
        let why = format!(
            "The pool is limited to {}, though it could have had {}.",
            show(ceiling),
            show(available)
        );
        verdict(
            "The limit is too low",
            why,
            &["Raise or remove it: VMMPOOL_LIMIT, pool_set_limit, or PyTorch's memory fraction."],
        )
    } else if needed > ceiling {
        let why = format!(
            "The device has {}, but {} of it is held outside the pool.",
            show(total),
            show(finding.outside_bytes())
        );
        verdict(
            "Memory is held outside the pool",
            why,
            &[
                "Look for other processes on the device with nvidia-smi.",
                "In this process the CUDA context, kernels, NCCL and other allocators take memory too. Have them use the pool, or release their caches.",
            ],
        )
    } else if needed.saturating_add(waiting) > ceiling {
        let why = format!(
            "That would fit in {}, but {} more was freed and still waited for another stream or a graph.",
            show(ceiling),
            show(waiting)
        );
        verdict(
            "Work is pending on another stream",
            why,
            &[
                "Keep the host from running so far ahead: wait for the other stream before the large request, or prefetch less.",
                "Destroy graphs that are no longer launched, and synchronize before a capture begins.",
            ],
        )
    } else {
        holes(finding, ceiling, verdict)
    }
}

fn holes(
    finding: &Finding,
    ceiling: u64,
    verdict: impl Fn(&str, String, &[&str]) -> Verdict,
) -> Verdict {
    let stats = &finding.pool.stats;
    let scattered = format!(
        "That would fit in {}, but {} lies in {} holes of at most {}.",
        show(ceiling),
        show(stats.free_bytes),
        stats.free_blocks,
        show(stats.largest_free_bytes)
    );
    let lifetimes = "Allocate long-lived blocks together, before the short-lived ones.";
    let slabs = finding.pool.regions.iter().filter(|region| region.page_bytes.is_none());
    let slab_ranges = slabs.flat_map(|region| &region.ranges);
    let in_slabs: u64 = slab_ranges.filter(|r| r.state == State::Free).map(|r| r.bytes).sum();
    if in_slabs > stats.free_bytes / 2 {
        let why = format!(
            "{scattered} They are in slabs (managed memory, or a device without virtual memory \
             calls), which have no pages to move."
        );
        verdict("Holes in memory that cannot move", why, &[lifetimes])
    } else {
        let why = format!(
            "{scattered} Pages, of up to {}, are mapped only whole, so free bytes in one that a live \
             block touches can serve only at either end of a block.",
            show(finding.pool.page_bytes)
        );
        let mut advice = Vec::new();
        if finding.pool.page_bytes > 2 * MIB {
            advice.push("Try smaller pages: VMMPOOL_PAGE_SIZE=2M.");
        }
        if finding.pool.has_named_heaps() {
            advice.push("Use fewer heaps: one heap cannot fill the holes in another's pages.");
        }
        advice.push(lifetimes);
        verdict("Holes smaller than a page", why, &advice)
    }
}

/// Free bytes with work pending that the pool could not wait for: a graph's, or any in a capture.
fn busy_bytes(finding: &Finding) -> u64 {
    finding.pool.ranges().filter(|(range, _)| range.busy).map(|(range, _)| range.bytes).sum()
}
