//! What a warm call touches: the heap and its counts.

use super::ages::Lately;
use super::bound::Homes;
use super::limits::Limits;
use super::parked::Parked;
use super::request::{Cut, Request};
use crate::blocks::{Heap, Label, NodeId};
use crate::config::Settings;
use crate::driver::{Context, Stream};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};
use crate::hash::{self, Map};
use crate::order::{Pinned, Route};

/// A stream from `pool_record_stream`.
#[derive(Clone)]
pub struct User {
    pub stream: Stream,
    pub context: &'static Context,
    /// Unknown if the stream was capturing.
    pub timeline: Option<Pinned>,
}

impl User {
    /// `None` if it is a peer's default stream, and went with its context.
    pub fn route(&self) -> Result<Option<Route>> {
        let lives = !self.stream.is_default() || self.context.is_alive()?;
        lives
            .then(|| Route::recorded(self.stream, self.context, self.timeline.as_ref()))
            .transpose()
    }
}

/// What a live block is tied to, beside the stream that will free it. Most have nothing.
#[derive(Clone, Default)]
pub struct Ties {
    pub streams: Vec<User>,
    /// The captures that use it, and the fences of their graphs.
    pub graphs: Vec<(u64, Fence)>,
    pub born_in: Option<u64>,
}

/// The most bytes used, over the spans that two readers care about.
#[derive(Default)]
pub struct Peaks {
    /// Since `pool_reset_peaks`.
    pub shown: u64,
    /// Since the last trim. Growth goes by it, and resetting statistics must not change that.
    pub policy: u64,
}

#[derive(Default)]
pub struct Counts {
    pub requested: u64,
    pub used: u64,
    pub peak_requested: u64,
    /// Not yet in `peaks`, so that a warm call keeps one figure and not two.
    unfolded_peak: u64,
    peaks: Peaks,
    pub allocations: u64,
    pub allocated_bytes: u64,
    pub frees: u64,
    pub largest_request: u64,
    pub misses: u64,
    pub failures: u64,
    pub moves: u64,
    pub retiring: u64,
    pub stream_waits: u64,
    pub host_stalls: u64,
}

impl Counts {
    pub fn peaks(&mut self) -> &mut Peaks {
        let peak = std::mem::replace(&mut self.unfolded_peak, 0).max(self.used);
        let Peaks { shown, policy } = self.peaks;
        self.peaks = Peaks { shown: shown.max(peak), policy: policy.max(peak) };
        &mut self.peaks
    }
}

pub struct State {
    pub heap: Heap,
    /// The context that the blocks belong to, from the first miss until a reset.
    pub context: Option<&'static Context>,
    pub counts: Counts,
    pub parked: Parked,
    pub ties: Map<NodeId, Ties>,
    pub peers: Vec<i32>,
    /// Other devices that were current when a block was freed in a capture, and so may use it.
    pub capturing_devices: Vec<i32>,
    pub homes: Homes,
    /// Addresses inside slabs at which no block may start: see `pages::stale`.
    pub stale: Map<u64, ()>,
    pub limits: Limits,
    /// Freed in captures since the last device fence, which they wait for.
    pub unfenced_bytes: u64,
    pub unfenced_allowed: u64,
    /// What the next allocation outside a capture is to do: see `Pool::do_chores`.
    pub wants_fence: bool,
    pub wants_collection: bool,
    /// A free that leaves more free bytes than this tries to give some back.
    pub idle_allowed: u64,
    /// The last timeline to call. When another comes, the heap starts stamping.
    caller: Option<TimelineId>,
    first_stream: Option<TimelineId>,
    /// Whether a second stream has called, so that registered streams' frees need events.
    pub several_streams: bool,
    /// With an idle timeout: what was freed since the janitor's last round.
    pub freed_lately: Option<Lately>,
    /// The device is in the top bits, so that ids are unique in the process.
    first_id: u64,
}

/// Coarse, because the precise clock would take as long as the rest of a warm call.
#[inline(always)]
pub fn now_ns() -> u64 {
    let mut time = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: `time` is a valid out-parameter.
    unsafe { libc::clock_gettime(libc::CLOCK_MONOTONIC_COARSE, &mut time) };
    time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64
}

impl State {
    pub fn new(device: i32, settings: &Settings) -> Self {
        Self {
            heap: Heap::new(),
            context: None,
            counts: Counts::default(),
            parked: Parked::default(),
            ties: hash::new(),
            peers: Vec::new(),
            capturing_devices: Vec::new(),
            homes: Homes::default(),
            stale: hash::new(),
            limits: Limits::new(),
            unfenced_bytes: 0,
            unfenced_allowed: u64::MAX,
            wants_fence: false,
            wants_collection: false,
            idle_allowed: u64::MAX,
            caller: None,
            first_stream: None,
            several_streams: false,
            freed_lately: settings.idle_timeout.map(|_| Lately::new()),
            first_id: ((device as u64) << 54) + 1,
        }
    }

    /// After a reset. The blocks count as freed.
    pub fn forget(&mut self, settings: &Settings) {
        let mut counts = std::mem::take(&mut self.counts);
        counts.peaks().policy = 0;
        (counts.requested, counts.used, counts.retiring, counts.frees) =
            (0, 0, 0, counts.allocations);
        let limits = std::mem::replace(&mut self.limits, Limits::new());
        *self = Self { counts, limits, first_id: self.first_id, ..Self::new(0, settings) };
    }

    /// The other devices whose work a device fence must cover.
    pub fn fenced_devices(&self) -> Vec<i32> {
        let others = self.capturing_devices.iter().filter(|device| !self.peers.contains(device));
        self.peers.iter().chain(others).copied().collect()
    }

    /// Whether an allocation of `size` has more to do than to find its block.
    #[inline(always)]
    pub fn has_chores(&mut self, size: u64) -> bool {
        let (idle, used) = (self.heap.free_bytes(), self.counts.used);
        if used + idle > self.limits.collect_above && !self.wants_collection {
            self.wants_collection =
                self.limits.is_time_to_collect(used + idle, idle.saturating_sub(size));
        }
        self.wants_fence | self.wants_collection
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
            self.heap.start_stamping();
        }
        self.several_streams =
            timeline != NOBODY && *self.first_stream.get_or_insert(timeline) != timeline;
    }

    /// Claims a free block that needs no wait.
    #[inline(always)]
    pub fn take(&mut self, request: &Request) -> Option<NodeId> {
        let Request { space, owner, size, align, .. } = *request;
        // A limit that was set below what is held leaves cached blocks that are larger than it.
        if size > self.limits.lowest {
            return None;
        }
        match request.cut {
            Cut::Shared if self.stale.is_empty() => self.heap.take(space.0, owner, size, align),
            Cut::Shared => self.take_off_stale_addresses(request),
            Cut::Whole => {
                let sizes = (size, request.largest_whole());
                let slab = self.heap.best_uncut(space.0, &[owner, NOBODY], sizes, align)?;
                Some(self.heap.carve(slab, self.heap[slab].range()))
            }
            Cut::Exact => None,
        }
    }

    /// Makes a claimed node the caller's block, for a stream that may be capturing.
    pub fn occupy_on(&mut self, node: NodeId, request: &Request, route: &Route) -> u64 {
        if route.bound {
            // In a capture its home is the graph's own timeline, so it needs no other tie.
            let home = route.home();
            let request = Request { bound_to: home.id, ..*request };
            self.homes.add(home);
            return self.occupy(node, &request);
        }
        let address = self.occupy(node, request);
        if let Some((capture, fence)) = route.graph() {
            let ties = self.ties_of(node);
            (ties.born_in, ties.graphs) = (Some(capture), vec![(capture, fence)]);
        }
        address
    }

    /// The same outside a capture. A stream-bound block's home must have been added.
    #[inline(always)]
    pub fn occupy(&mut self, node: NodeId, request: &Request) -> u64 {
        let Request { requested, tag, stream, bound_to, .. } = *request;
        let (id, stream) = (self.first_id + self.counts.allocations, stream.number());
        self.heap.occupy(node, Label { id, requested, stream, tag, born_ns: now_ns(), bound_to });
        if bound_to != NOBODY {
            *self.homes.live_blocks(bound_to) += 1;
        }
        let counts = &mut self.counts;
        counts.requested += requested;
        counts.used += self.heap[node].size;
        counts.peak_requested = counts.peak_requested.max(counts.requested);
        counts.unfolded_peak = counts.unfolded_peak.max(counts.used);
        counts.allocations += 1;
        counts.allocated_bytes = counts.allocated_bytes.wrapping_add(requested);
        counts.largest_request = counts.largest_request.max(requested);
        self.check();
        self.heap[node].address
    }

    pub fn ties_of(&mut self, node: NodeId) -> &mut Ties {
        self.heap.flag(node);
        self.ties.entry(node).or_default()
    }

    /// Takes a block from its caller, and leaves its node claimed.
    #[inline(always)]
    pub fn vacate(&mut self, node: NodeId) {
        let Label { requested, bound_to, .. } = self.heap[node].label();
        if bound_to != NOBODY {
            *self.homes.live_blocks(bound_to) -= 1;
        }
        self.counts.requested -= requested;
        self.counts.used -= self.heap[node].size;
        self.counts.frees += 1;
        if let Some(freed) = &mut self.freed_lately {
            freed.note(self.heap[node].range());
        }
        self.heap.vacate(node);
    }

    #[cfg(not(feature = "check"))]
    #[inline(always)]
    pub fn check(&self) {}

    #[cfg(feature = "check")]
    pub fn check(&self) {
        use crate::blocks::State::{Live, Parked, Retiring};
        self.heap.check();
        let of = |state| self.heap.walk().filter(move |node| node.state == state);
        let bytes = |state| of(state).map(|node| node.size).sum::<u64>();
        assert_eq!(bytes(Live), self.counts.used);
        assert_eq!(bytes(Parked), self.parked.bytes);
        assert_eq!(bytes(Retiring), self.counts.retiring);
        assert_eq!(of(Live).map(|node| node.label().requested).sum::<u64>(), self.counts.requested);
        assert_eq!(of(Live).count() as u64, self.counts.allocations - self.counts.frees);
        assert_eq!(of(Live).filter(|node| node.flagged).count(), self.ties.len());
    }
}
