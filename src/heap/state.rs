//! What a heap's lock guards: its blocks, and what is counted and remembered about them.
//!
//! It makes no driver call. Invariant: the counts agree with the nodes whenever the lock is free,
//! which `check` tests.

use std::sync::atomic::Ordering::Relaxed;

use super::bound::BoundTimelines;
use super::counts::{Counts, Peaks, Usage};
use super::graph_heap::GraphHeap;
use super::id::HeapId;
use super::pending::PendingFrees;
use super::recent_frees::RecentFrees;
use super::request::Request;
use super::shared::{Bytes, DeviceShared, FinishedTensor, ID_BATCH};
use super::uses::{BlockUses, Marks};
use crate::blocks::{Blocks, Label, NodeId, State};
use crate::driver::Context;
use crate::fence::{NOBODY, TimelineId};
use crate::hash::{self, Map};
use crate::order::ResolvedStream;

pub struct HeapState {
    pub id: HeapId,
    pub name: String,
    pub shared: &'static DeviceShared,
    /// The most bytes that it may hold.
    pub limit: u64,
    /// Whether it holds more than that, or is released, so that frees give memory back.
    pub is_over_limit: bool,
    /// Whether another heap has ever taken idle memory from it.
    pub has_lost_pages: bool,
    /// Whether it has slabs from which far smaller blocks are kept apart.
    pub guards_slabs: bool,
    /// False while its newest pages are preallocated ones, which are there to be used by any block.
    pub grows_by_need: bool,
    /// See `is_middle`.
    pub(super) largest_middle: u64,

    /// If it is a graph heap.
    pub graphs: Option<Box<GraphHeap>>,

    pub blocks: Blocks,
    /// The context that the blocks belong to, from the first miss until a reset.
    pub context: Option<&'static Context>,
    pub pending: PendingFrees,
    pub uses: Map<NodeId, BlockUses>,
    pub marks: Marks,
    pub bound: BoundTimelines,
    /// Addresses inside slabs at which no block may start: see `pages::stale`.
    pub stale: Map<u64, ()>,
    /// Kept only with an idle timeout.
    pub recent_frees: Option<RecentFrees>,

    /// Since it last became empty, and before that. The device keeps the sum of its heaps' earlier
    /// counts, so that its statistics need not visit empty heaps.
    pub counts: Counts,
    earlier_counts: Counts,
    peaks: Peaks,
    /// The most bytes used since `peaks` was last read, so that a warm call keeps one figure, not two.
    latest_peak_used: u64,
    /// How many `pool_reset_peaks` have reached it. An empty heap catches up when it is next needed.
    pub peak_resets: u64,
    /// Its part of the device's totals, while those are kept.
    in_totals: Option<Bytes>,
    next_block_id: u64,

    /// The last timeline to call. When another comes, the blocks start to be stamped.
    caller: Option<TimelineId>,
    first_stream: Option<TimelineId>,
    /// Whether a second stream has called, so that registered streams' frees need events.
    pub several_streams: bool,
}

/// Coarse, because the precise clock would take as long as the rest of a warm call.
#[inline(always)]
pub fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid out-parameter.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl HeapState {
    pub(super) fn new(id: HeapId, name: &str, shared: &'static DeviceShared) -> Self {
        Self {
            id,
            name: name.to_owned(),
            shared,
            limit: u64::MAX,
            is_over_limit: false,
            has_lost_pages: false,
            guards_slabs: false,
            grows_by_need: true,
            largest_middle: 0,
            graphs: None,
            blocks: Blocks::new(&shared.pages.changes),
            context: None,
            pending: PendingFrees::new(&shared.finished_tensors),
            uses: hash::new(),
            marks: Marks::default(),
            bound: BoundTimelines::default(),
            stale: hash::new(),
            recent_frees: shared.settings.idle_timeout.map(|_| RecentFrees::default()),
            counts: Counts::default(),
            earlier_counts: Counts::default(),
            peaks: Peaks::default(),
            latest_peak_used: 0,
            peak_resets: 0,
            in_totals: None,
            next_block_id: 0,
            caller: None,
            first_stream: None,
            several_streams: false,
        }
    }

    /// Drops all blocks and regions, as after a reset. Live blocks count as freed.
    pub fn forget_blocks(&mut self) {
        for (address, label) in self.pending.tensors(&self.blocks) {
            self.shared.finished_tensors.add(FinishedTensor { address, label, was_lost: false });
        }
        for node in
            self.blocks.walk().filter(|node| node.state == State::Live && node.label().is_tensor)
        {
            let (address, label) = (node.address, node.label());
            self.shared.finished_tensors.add(FinishedTensor { address, label, was_lost: true });
        }
        self.set_asleep_bytes(0);
        let frees = self.counts.allocations;
        *self = Self {
            counts: Counts {
                requested: 0,
                used: 0,
                asleep: 0,
                retiring: 0,
                traded: 0,
                frees,
                ..self.counts
            },
            peaks: Peaks { used_since_trim: 0, ..*self.peaks() },
            limit: self.limit,
            graphs: self.graphs.take(),
            has_lost_pages: self.has_lost_pages,
            earlier_counts: self.earlier_counts,
            peak_resets: self.peak_resets,
            in_totals: self.in_totals,
            next_block_id: self.next_block_id,
            ..Self::new(self.id, &self.name, self.shared)
        };
    }

    /// Of an empty heap: makes its counts earlier ones, and gives them.
    pub fn close_counts(&mut self) -> Counts {
        self.earlier_counts = self.earlier_counts.plus(self.counts);
        std::mem::take(&mut self.counts)
    }

    pub fn peaks(&mut self) -> &mut Peaks {
        let used = std::mem::take(&mut self.latest_peak_used).max(self.counts.used);
        self.peaks = self.peaks.max(Peaks { requested: 0, used, used_since_trim: used });
        &mut self.peaks
    }

    pub fn reset_peaks(&mut self) {
        let Counts { requested, used, .. } = self.counts;
        let peaks = self.peaks();
        (peaks.requested, peaks.used) = (requested, used);
    }

    /// Without its earlier counts.
    pub fn usage(&mut self) -> Usage {
        Usage {
            counts: self.counts,
            peaks: *self.peaks(),
            free_bytes: self.blocks.free_bytes(),
            free_blocks: self.blocks.free_blocks(),
            largest_free: self.blocks.largest_free(),
            pending_bytes: self.pending.bytes + self.counts.traded,
        }
    }

    pub fn lifetime_usage(&mut self) -> Usage {
        self.usage().plus(Usage { counts: self.earlier_counts, ..Usage::default() })
    }

    fn bytes(&self) -> Bytes {
        let Counts { requested, used, .. } = self.counts;
        Bytes { requested, used, free: self.blocks.free_bytes() }
    }

    /// The whole device's. It is right for the default heap, and for any other that has memory.
    pub fn device_bytes(&self) -> Bytes {
        self.in_totals.map_or(self.bytes(), |part| self.shared.totals.after(part, self.bytes()))
    }

    /// Starts or stops adding to the device's totals.
    pub fn keep_totals(&mut self, keep: bool) {
        match (self.in_totals, keep) {
            (None, true) => self.in_totals = Some(Bytes::default()),
            (Some(part), false) => {
                self.shared.totals.change(part, Bytes::default());
                self.in_totals = None;
            }
            _ => {}
        }
    }

    #[inline(always)]
    pub(super) fn update_totals(&mut self) {
        if self.in_totals.is_some() {
            self.add_to_totals();
        }
    }

    #[inline(never)]
    fn add_to_totals(&mut self) {
        let now = self.bytes();
        self.shared.totals.change(self.in_totals.replace(now).unwrap_or_default(), now);
    }

    /// Whether the device wants a fence or a trim from an allocation of `size`.
    #[inline(always)]
    pub(super) fn device_wants_upkeep(&self, size: u64) -> bool {
        let DeviceShared { collection, wants_fence, .. } = self.shared;
        wants_fence.load(Relaxed)
            || (collection.threshold.load(Relaxed) != u64::MAX && self.wants_collection(size))
    }

    #[inline(never)]
    fn wants_collection(&self, size: u64) -> bool {
        let (collection, Bytes { used, free, .. }) = (&self.shared.collection, self.device_bytes());
        let is_wanted = collection.is_wanted.load(Relaxed);
        if !is_wanted && collection.is_due(used + free, free.saturating_sub(size)) {
            collection.is_wanted.store(true, Relaxed);
            return true;
        }
        is_wanted
    }

    #[inline(always)]
    pub fn belongs_to(&self, context: &'static Context) -> bool {
        self.context.is_some_and(|own| std::ptr::eq(own, context))
    }

    #[inline(always)]
    pub fn note_caller(&mut self, timeline: TimelineId) {
        if self.caller != Some(timeline) && !self.several_streams {
            self.change_caller(timeline);
        }
    }

    #[cold]
    fn change_caller(&mut self, timeline: TimelineId) {
        if self.caller.replace(timeline).is_some() {
            self.blocks.start_stamping();
        }
        self.several_streams =
            timeline != NOBODY && *self.first_stream.get_or_insert(timeline) != timeline;
    }

    /// Whether `size` more bytes would be the most that it has used since the last trim.
    #[inline(always)]
    pub(super) fn passes_peak(&self, size: u64) -> bool {
        self.counts.used + size > self.latest_peak_used.max(self.peaks.used_since_trim)
    }

    /// Makes a claimed node the caller's block, for a stream that may be capturing.
    pub fn occupy_on(&mut self, node: NodeId, request: &Request, stream: &ResolvedStream) -> u64 {
        if stream.bound {
            // In a capture it is bound to the graph's own timeline, so the graph need not be listed.
            let timeline = stream.bound_timeline();
            let request = Request { bound_to: timeline.id, ..*request };
            self.bound.add(timeline);
            return self.occupy(node, &request);
        }
        let address = self.occupy(node, request);
        if let Some((capture, fence)) = stream.graph() {
            let uses = self.uses_of(node);
            (uses.allocated_in, uses.graphs) = (Some(capture), vec![(capture, fence)]);
        }
        address
    }

    /// The same outside a capture. A stream-bound block's timeline must be in `bound`.
    #[inline(always)]
    pub fn occupy(&mut self, node: NodeId, request: &Request) -> u64 {
        let Request { requested, tag, stream, bound_to, is_tensor, .. } = *request;
        if self.next_block_id.is_multiple_of(ID_BATCH) {
            self.next_block_id = self.shared.take_ids();
        }
        let (id, stream, born_ns) = (self.next_block_id, stream.number(), now_ns());
        self.next_block_id += 1;
        self.blocks
            .occupy(node, Label { id, requested, stream, tag, born_ns, bound_to, is_tensor });
        if bound_to != NOBODY {
            *self.bound.live_blocks(bound_to) += 1;
        }
        let counts = &mut self.counts;
        counts.requested += requested;
        counts.used += self.blocks[node].size;
        counts.allocations += 1;
        counts.allocated_bytes = counts.allocated_bytes.wrapping_add(requested);
        counts.largest_request = counts.largest_request.max(requested);
        self.peaks.requested = self.peaks.requested.max(counts.requested);
        self.latest_peak_used = self.latest_peak_used.max(counts.used);
        self.check();
        self.blocks[node].address
    }

    pub(super) fn uses_of(&mut self, node: NodeId) -> &mut BlockUses {
        self.blocks.mark_has_uses(node);
        self.uses.entry(node).or_default()
    }

    /// Takes a block from its caller, and leaves its node claimed.
    #[inline(always)]
    pub(super) fn vacate(&mut self, node: NodeId) {
        let Label { requested, bound_to, .. } = self.blocks[node].label();
        if bound_to != NOBODY {
            *self.bound.live_blocks(bound_to) -= 1;
        }
        self.counts.requested -= requested;
        self.counts.used -= self.blocks[node].size;
        self.counts.frees += 1;
        if self.blocks.has_asleep() {
            self.vacate_asleep(node);
        }
        if let Some(recent) = &mut self.recent_frees {
            self.blocks.homes_of(node).for_each(|range| recent.note(range));
        }
        self.blocks.vacate(node);
    }

    #[cfg(not(feature = "check"))]
    #[inline(always)]
    pub fn check(&self) {}

    #[cfg(feature = "check")]
    pub fn check(&self) {
        use State::{Live, Pending, Retiring};
        self.blocks.check();
        let of = |state| self.blocks.walk().filter(move |node| node.state == state);
        let bytes = |state| of(state).map(|node| node.size).sum::<u64>();
        assert_eq!(bytes(Live), self.counts.used);
        assert_eq!(bytes(Pending), self.pending.bytes + self.counts.traded);
        assert_eq!(self.asleep_bytes(), self.counts.asleep);
        assert_eq!(bytes(Retiring), self.counts.retiring);
        assert_eq!(of(Live).map(|node| node.label().requested).sum::<u64>(), self.counts.requested);
        assert_eq!(of(Live).count() as u64, self.counts.allocations - self.counts.frees);
        assert!(self.uses.keys().all(|&id| self.blocks[id].state == Live));
        for node in of(Live) {
            let id = self.blocks.find(node.address).expect("it is live");
            assert_eq!(node.has_uses, self.uses.contains_key(&id) || self.marks.of(id) != 0);
        }
    }
}
