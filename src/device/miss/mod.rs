//! A miss: the order of attempts, cheapest first.
//!
//! It owns nothing beyond one call. It holds the supply's lock while it plans and maps, and lets go
//! of it before it blocks the host. Invariant: a miss that fails leaves every block as it was.

mod attempt;
mod claim;
mod estimate;
mod grow;
mod passing;
mod stall;
mod stream_waits;

use std::sync::atomic::Ordering::Relaxed;

use super::config::DeviceConfig;
use super::release::{PageOrSlab, Releasable};
use super::supply::{DriverScope, Mapping, PageSupply};
use super::trade::Traded;
use super::{Device, Extent};
use crate::blocks::NodeId;
use crate::config::When;
use crate::error::{Error, Result};
use crate::fence::Fence;
use crate::heap::planner::{Fullness, ViewPrice};
use crate::heap::{Heap, Placement, Polling, Request, Space};
use crate::order::{ResolvedStream, TimelineRef};
use crate::tuning;

struct Miss<'a> {
    device: &'a Device,
    config: &'a DeviceConfig,
    heap: &'static Heap,
    stream: &'a ResolvedStream,
    request: Request,
    scope: DriverScope,
    /// What the device is thought to have free, plus what the pool holds.
    capacity: u64,
    /// What the driver has shown the capacity to be at least, whatever its estimate says.
    least_capacity: u64,
    /// The bytes that the last attempt lacked.
    short: u64,
    /// Whether the block was too large for the room that was left.
    found_full: bool,
    /// Whether the driver has no addresses for a view.
    lacks_addresses: bool,
    /// The driver's error, if it was the driver that said no.
    refusal: Option<Error>,
    /// Whether other streams' unfinished memory is claimed, for the host to wait for afterwards.
    claims_unfinished: bool,
    /// The fences of what was so claimed.
    unfinished: Vec<Fence>,
    /// Whether it has made a device fence, and so can expect to make another.
    has_fenced: bool,
    gave_up_on_captures: bool,
    reuse: Reuse,
}

/// A second timeline whose free blocks a capturing stream may take with no wait, if there is one.
pub(super) enum Reuse {
    /// See `Options::reuses_in_capture`. It is used only with `claims_unfinished`.
    AtTheLast(Option<TimelineRef>),
    /// The request is a capture's in a graph heap. It is used at once, but in that heap alone.
    InGraphHeap(Option<TimelineRef>),
}

impl Reuse {
    fn timeline(&self) -> Option<&TimelineRef> {
        let (Self::AtTheLast(timeline) | Self::InGraphHeap(timeline)) = self;
        timeline.as_ref()
    }

    /// Whether the block's pages will stay for as long as the heap does.
    fn is_captured(&self) -> bool {
        matches!(self, Self::InGraphHeap(_))
    }
}

/// How far one attempt may go.
#[derive(Clone, Copy, Debug)]
struct Attempt {
    /// Whether it may take other streams' memory behind a wait.
    waits: bool,
    place: Place,
    growth: Growth,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Place {
    Home,
    /// In a view that is mapped already, or in a new one that saves enough growth to pay for its calls.
    ViewIfWorthIt,
    View,
}

/// The views that a plan may use. With any, it places the block nowhere else.
#[derive(Clone, Copy)]
enum Views {
    None,
    Mapped,
    /// A new one too, if it saves that much.
    NewAt(ViewPrice),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Growth {
    None,
    /// While held stays near the peak used.
    Slack,
    /// Short of the growth cap and the headroom.
    Modest,
    /// Up to the device and the limit. Such an attempt is also thorough.
    Full,
}

impl Device {
    #[cold]
    pub(super) fn miss(
        &self,
        heap: &'static Heap,
        stream: &ResolvedStream,
        request: &Request,
        reuse: Reuse,
    ) -> Result<u64> {
        let config = self.config()?;
        self.notice_reset()?;
        self.release_leftovers()?;
        let mut miss = Miss {
            device: self,
            config,
            heap,
            stream,
            request: *request,
            scope: DriverScope::enter(stream.context)?,
            capacity: 0,
            least_capacity: 0,
            short: 0,
            found_full: false,
            lacks_addresses: false,
            refusal: None,
            claims_unfinished: false,
            unfinished: Vec::new(),
            has_fenced: false,
            gave_up_on_captures: false,
            reuse,
        };
        let is_over_heap_limit = loop {
            if let Some(address) = miss.every_attempt()? {
                return Ok(address);
            }
            let is_over_heap_limit = miss.is_held_back_by_heap_limit();
            if is_over_heap_limit || !miss.estimate_proves_low()? {
                break is_over_heap_limit;
            }
        };
        // If another thread has released the heap meanwhile, that is the error.
        self.heap(request.heap)?;
        // If a capture stood in the way, at least the next try after it finds the memory.
        if self.state.lock().unfenced_bytes > 0 {
            self.shared.wants_fence.store(true, Relaxed);
        }
        Err(match is_over_heap_limit {
            true => self.over_heap_limit(config, heap, request),
            false => self.out_of_memory(config, (heap, request), miss.capacity, miss.refusal),
        })
    }
}

impl Miss<'_> {
    fn every_attempt(&mut self) -> Result<Option<u64>> {
        // Other streams' stream-bound memory can be had only behind a device fence, which otherwise
        // comes when the device is full. Streams that are not registered may come and go, each
        // leaving memory behind, so for them it comes at the growth cap.
        if self.stream.bound && self.device.settings.stream_waits == When::Always {
            self.claims_unfinished = true;
            self.fence_device()?;
        } else if self.stream.bound && !self.stream.is_registered() {
            if let Some(address) = self.with_supply(Self::growing_modestly)? {
                return Ok(Some(address));
            }
            if self.could_fit() {
                self.fence_device()?;
            }
        } else if let Some(address) = self.stalling_at_growth_cap()? {
            return Ok(Some(address));
        }
        match self.with_supply(Self::without_stalling)? {
            None => self.stalling(),
            found => Ok(found),
        }
    }

    fn fence_device(&mut self) -> Result<()> {
        self.has_fenced |= self.stream.runs()? && self.device.fence_device()?;
        Ok(())
    }

    /// Runs attempts with the supply locked, and makes the node that they claim the caller's block.
    fn with_supply(
        &mut self,
        attempts: fn(&mut Self, &mut PageSupply) -> Result<Option<NodeId>>,
    ) -> Result<Option<u64>> {
        let (device, mut supply) = (self.device, self.device.supply.lock());
        self.capacity = self.estimate(&supply)?;
        device.activate(&supply, self.request.heap, self.stream.context)?;
        self.heap.lock().note_caller(self.request.owner);

        let found = self.preallocate(&mut supply).and_then(|()| attempts(self, &mut supply));
        supply.gives_way = false;
        self.notice_crowding(&mut supply, matches!(found, Ok(Some(_))));
        let held = supply.pages.held();
        supply.most_held = supply.most_held.max(held);
        device.deactivate_empty(&mut supply, &device.heaps_in(Extent::Device));
        device.allow_idle(&supply, self.config, Some(self.capacity.saturating_sub(held)));
        device.state.lock().unfenced_allowed =
            (self.device_or_limit() as f64 * tuning::unfenced_share()) as u64;
        drop(supply);
        let Some(node) = found? else { return Ok(None) };
        if !self.wait_for_claimed(node)? {
            return Ok(None);
        }
        let mut state = self.heap.lock();
        state.counts.misses += 1;
        Ok(Some(state.occupy_on(node, &self.request, self.stream)))
    }

    /// The most bytes that the pool can hold.
    fn device_or_limit(&self) -> u64 {
        self.capacity.min(self.device.limit(self.config))
    }

    /// A request that cannot fit beside the live blocks is refused without emptying the cache.
    fn could_fit(&self) -> bool {
        let needed = self.device.used_bytes() + self.request.size;
        self.could_fit_in_heap()
            && needed <= self.device.limit(self.config)
            && (needed <= self.capacity.max(self.device.held_bytes()) || self.oversubscribes())
    }

    fn could_fit_in_heap(&self) -> bool {
        let state = self.heap.lock();
        state.counts.awake() + self.request.size <= state.limit
    }

    /// The bytes that the heap's own limit lets it gain.
    fn heap_room(&self) -> u64 {
        self.heap.lock().limit.saturating_sub(self.heap.pages.held())
    }

    /// Whether it is the heap's own limit that stands in the way, and not the device or its limit.
    fn is_held_back_by_heap_limit(&self) -> bool {
        let room = self.heap_room();
        let most_needed = self.request.padded().next_multiple_of(self.config.small_page);
        !self.could_fit_in_heap()
            || (room < most_needed && room <= self.room(Growth::Full) && self.could_fit())
    }

    /// The memory that could help. Other heaps' cannot raise this one's limit.
    fn useful_extent(&self) -> Extent {
        if self.is_held_back_by_heap_limit() { Extent::Heap(self.heap) } else { Extent::Device }
    }

    fn without_stalling(&mut self, supply: &mut PageSupply) -> Result<Option<NodeId>> {
        match self.growing_modestly(supply)? {
            None if self.could_fit() => self.making_room(supply),
            found => Ok(found),
        }
    }

    fn growing_modestly(&mut self, supply: &mut PageSupply) -> Result<Option<NodeId>> {
        let Self { device, heap, request, .. } = *self;
        device.poll(supply, Extent::Heap(heap), Polling::Few { caller: request.owner })?;
        if request.placement == Placement::Exact {
            device.poll(supply, Extent::Device, Polling::All)?;
            let heaps = device.heaps_in(Extent::Device);
            device.release(supply, &self.scope, Releasable::all_of(&heaps), u64::MAX)?;
        }
        if let Some(node) = heap.lock().take(&request) {
            return Ok(Some(node));
        }
        if !self.could_fit() {
            return Ok(None);
        }

        self.found_full |= self.room(Growth::Full) < request.size;
        let waits = device.settings.stream_waits == When::Always;
        if heap.lock().keeps_apart(&request) {
            let apart = self.grow_apart(supply, waits)?;
            if let Some(node) = apart.or_else(|| heap.lock().take_anywhere(&request)) {
                return Ok(Some(node));
            }
        }
        let (freely, view) = match device.settings.remap {
            When::Always => (Growth::None, Place::View),
            _ if self.reuse.is_captured() => (Growth::None, Place::ViewIfWorthIt),
            _ => (Growth::Slack, Place::ViewIfWorthIt),
        };
        let cheap = [(Place::Home, freely), (view, Growth::Modest), (Place::Home, Growth::Modest)];
        if let Some(node) = self.first_of(supply, waits, &cheap)? {
            return Ok(Some(node));
        }

        // Growth is refused. A wait costs less than a view, so memory that fits in place is first.
        let in_place = [(Place::Home, Growth::None)];
        let anywhere = [(Place::Home, Growth::Modest), (Place::View, Growth::Modest)];
        for (attempts, pending_bytes) in [(&in_place[..], request.size), (&anywhere, u64::MAX)] {
            if let Some(node) = self.first_of(supply, true, attempts)? {
                return Ok(Some(node));
            }
            if self.adopt_pending(pending_bytes)?
                && let Some(node) = self.first_of(supply, true, attempts)?
            {
                return Ok(Some(node));
            }
        }
        Ok(None)
    }

    fn first_of(
        &mut self,
        supply: &mut PageSupply,
        waits: bool,
        attempts: &[(Place, Growth)],
    ) -> Result<Option<NodeId>> {
        let mut least_short = u64::MAX;
        for &(place, growth) in attempts {
            if let Some(node) = self.attempt(supply, Attempt { waits, place, growth })? {
                return Ok(Some(node));
            }
            least_short = least_short.min(self.short);
        }
        self.short = least_short;
        Ok(None)
    }

    fn notice_crowding(&self, supply: &mut PageSupply, is_served: bool) {
        if self.request.space != Space::LARGE
            || self.config.page_size.is_some()
            || !self.could_fit()
        {
            return;
        }
        let peak = Fullness { held: self.peak(), most: self.device_or_limit() };
        supply.crowding.note_miss(self.request.size);
        supply.crowding.notice(&self.heap.lock(), &supply.pages, peak, self.config.preallocate);
        if is_served && self.found_full && self.stream.bound {
            self.device.trade(supply, Traded::All);
        }
    }

    /// Tries with everything that has finished, releasing idle pages and slabs to make room.
    fn making_room(&mut self, supply: &mut PageSupply) -> Result<Option<NodeId>> {
        let Self { device, heap, request, .. } = *self;
        device.poll(supply, self.useful_extent(), Polling::All)?;
        if let Some(node) = heap.lock().take_anywhere(&request) {
            return Ok(Some(node));
        }
        let (own_heap, own_space) = ([heap], [request.space]);
        if !self.maps(supply) && self.room(Growth::Modest) < request.size {
            // Slabs cannot be joined, so those that fit nothing would pile up to the device's end.
            let heaps = device.heaps_in(self.useful_extent());
            let slabs = Releasable { spaces: &own_space, ..Releasable::all_of(&heaps) };
            device.release(supply, &self.scope, slabs, request.size)?;
        }
        let attempts = [(Place::Home, Growth::Full), (Place::View, Growth::Full)];
        let other_spaces: Vec<_> =
            Space::ALL.into_iter().filter(|&space| space != request.space).collect();
        loop {
            if let Some(node) = self.first_of(supply, true, &attempts)? {
                return Ok(Some(node));
            }
            if supply.keeps_idle_addresses() {
                supply.gives_way = true;
                device.unmap_retired(supply)?;
                continue;
            }
            if supply.take_back_traded(self.short.max(1)) {
                continue;
            }
            let views_serve = self.may_have_view(supply)?;
            let (held, bytes) = (supply.pages.held(), self.short.max(1));
            let mut other_heaps = device.heaps_in(self.useful_extent());
            other_heaps.retain(|other| !other.is(heap));
            let own = |spaces| Releasable { spaces, ..Releasable::all_of(&own_heap) };
            let mut release = |which| device.release(supply, &self.scope, which, bytes);
            // The request's own space gives only what no view can use.
            let may_go = &|unit: PageOrSlab| unit.is_slab || !views_serve;
            let found = (!other_heaps.is_empty() && release(Releasable::all_of(&other_heaps))?)
                || release(own(&other_spaces))?
                || release(Releasable { may_go, ..own(&own_space) })?;
            if !found {
                // Last of all, what is left of the pages that are kept for the other sizes.
                let sibling = request.space.sibling().map(|space| Request { space, ..request });
                return Ok(sibling.and_then(|request| heap.lock().take_anywhere(&request)));
            }
            if self.refusal.is_some() {
                self.capacity = self.capacity.max(held);
            }
        }
    }

    fn after_stalling(&mut self, supply: &mut PageSupply) -> Result<Option<NodeId>> {
        supply.mapping = Mapping::Works;
        self.making_room(supply)
    }
}
