//! Passing idle memory from one heap to another, so that the device need not grow.
//!
//! A page passes as it moves within a heap: it is mapped at its new address with its fence, and the
//! old address retires. A slab passes whole, where it lies. Pages that cannot pass, being of the other
//! size, are released instead.
//!
//! It locks one heap at a time, with the supply locked. Invariant: a page that is offered is claimed
//! in its heap, and then either passes or goes back with the fence that it had.

use std::ops::Range;

use super::{Attempt, Growth, Miss};
use crate::blocks::{Merge, NodeId};
use crate::device::release::{PageOrSlab, Releasable};
use crate::device::supply::PageSupply;
use crate::device::{Extent, index};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};
use crate::heap::planner::{Moves, Obstacle, Offered, Rules, Source};
use crate::heap::{Heap, Placement, Polling, Request, Space};
use crate::tuning;

/// Free blocks of one owner among which a slab is looked for, so that the search has a bound.
const SLAB_CANDIDATES: usize = 64;

/// Old addresses past which no page passes. They pile up so far only while no device fence can be
/// made, or none completes. A device has some 500,000 mappings.
const MOST_RETIRING: usize = 1 << 16;

/// An idle page of another heap, claimed there.
pub struct OfferedPage {
    pub heap: &'static Heap,
    pub node: NodeId,
    pub range: Range<u64>,
    pub fence: Fence,
}

impl OfferedPage {
    fn size(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// No heap may be locked.
    pub fn give_back(self) {
        self.heap.lock().blocks.free(self.node, self.fence, Merge::Equals);
    }
}

#[derive(Default)]
pub struct Offers {
    /// The best is first.
    pages: Vec<OfferedPage>,
    /// The heaps that were asked.
    asked: Vec<&'static Heap>,
}

impl Offers {
    pub fn count(&self, rules: &Rules) -> Offered {
        let large = self.pages.iter().filter(|page| page.size() == rules.large_page).count();
        Offered { large, small: self.pages.len() - large }
    }

    pub fn take(&mut self, size: u64) -> OfferedPage {
        let at = self.pages.iter().position(|page| page.size() == size);
        self.pages.remove(at.expect("a plan takes no more than was offered"))
    }

    /// No heap may be locked. Gives the heaps that were asked.
    pub fn give_back_unused(self) -> Vec<&'static Heap> {
        self.pages.into_iter().for_each(OfferedPage::give_back);
        self.asked
    }
}

impl Miss<'_> {
    /// The other heaps that have at least `bytes` idle.
    pub(super) fn heaps_with_idle(&self, bytes: u64) -> Vec<&'static Heap> {
        let mut heaps = self.device.heaps_in(Extent::Device);
        heaps.retain(|heap| {
            let state = heap.lock();
            !heap.is(self.heap) && state.blocks.free_bytes() + state.pending.bytes >= bytes
        });
        // Named heaps first, as the default one is the likeliest to need its memory again.
        heaps.reverse();
        heaps
    }

    fn poll_other(&self, heap: &Heap) -> Result<()> {
        // From now on that heap's registered streams record events, as another stream is looking.
        heap.lock().note_caller(self.request.owner);
        heap.poll(Polling::All, std::iter::empty())
    }

    /// Claims, in other heaps, idle pages for those that an attempt would otherwise create.
    pub(super) fn gather_offers(
        &self,
        supply: &mut PageSupply,
        rules: &Rules,
        attempt: Attempt,
    ) -> Result<Offers> {
        let may_grow = attempt.growth != Growth::None && self.maps(supply);
        let asked = if may_grow { self.heaps_with_idle(rules.small_page) } else { Vec::new() };
        let wanted = if asked.is_empty() { None } else { self.pages_wanted(supply, rules) };
        let Some(mut wanted) = wanted else { return Ok(Offers::default()) };
        let may_pass = attempt.moves != Moves::None && supply.retiring.len() < MOST_RETIRING;
        let mut offers = Offers { pages: Vec::new(), asked };
        // Polling costs driver calls, so what is known to be usable comes first.
        for (polls, heap) in [false, true]
            .into_iter()
            .flat_map(|polls| offers.asked.iter().map(move |&heap| (polls, heap)))
        {
            if wanted.large + wanted.small == 0 {
                break;
            }
            let polled = if polls { self.poll_other(heap) } else { Ok(()) };
            let attempt = Attempt { waits: attempt.waits && polls, ..attempt };
            match polled.and_then(|()| self.usable_owners(heap, attempt)) {
                Ok(owners) if may_pass => {
                    offers.pages.extend(claim_pages(supply, heap, &owners, rules, &mut wanted))
                }
                Ok(_) => {}
                Err(error) => {
                    offers.pages.into_iter().for_each(OfferedPage::give_back);
                    return Err(error);
                }
            }
        }
        offers.pages.sort_by_key(|page| rules.needs_wait(page.fence.timeline));
        Ok(offers)
    }

    /// The pages that an attempt needs from elsewhere, if any.
    fn pages_wanted(&self, supply: &mut PageSupply, rules: &Rules) -> Option<Offered> {
        let Rules { large_page, small_page, .. } = *rules;
        let state = self.heap.lock();
        let (planned, has_lost_pages) = (self.plan(&state, supply, rules), state.has_lost_pages);
        drop(state);
        let plan = match planned {
            Ok(plan) => plan,
            Err(Obstacle::Addresses) => return None,
            Err(Obstacle::Memory(_)) => {
                let large = self.request.padded().div_ceil(large_page) + 1;
                let small = if large_page > small_page { large_page / small_page } else { 0 };
                return Some(Offered { large: large as usize, small: small as usize });
            }
        };
        if has_lost_pages && self.may_create_to_settle(supply, plan.new_bytes()) {
            return None;
        }
        let new = || plan.fills.iter().filter(|fill| fill.source == Source::New);
        let large = new().filter(|fill| fill.range.end - fill.range.start == large_page).count();
        (plan.new_bytes() > 0).then(|| Offered { large, small: new().count() - large })
    }

    /// Heaps that each need a page in turn would pass it round at every call. So one that has lost
    /// pages before may create a few instead, and such a loop settles.
    fn may_create_to_settle(&self, supply: &mut PageSupply, bytes: u64) -> bool {
        let slack = (self.peak() as f64 * (tuning::slack() - 1.0)) as u64;
        let one_of_each = self.config.large_page + self.config.small_page;
        let heaps = self.device.heaps_in(Extent::Device).len() as u64;
        let created = supply.created_to_settle + bytes;
        let may = created <= slack || (bytes <= one_of_each && created <= heaps * one_of_each);
        if may {
            supply.created_to_settle = created;
        }
        may
    }

    /// Releases the finished pages of `heaps`, as far as creating `bytes` would pass the device's peak.
    pub(super) fn release_before_growing(
        &self,
        supply: &mut PageSupply,
        heaps: &[&'static Heap],
        bytes: u64,
    ) {
        let excess = (supply.pages.held() + bytes).saturating_sub(supply.most_held).min(bytes);
        if excess == 0 || heaps.is_empty() {
            return;
        }
        let held: Vec<_> = heaps.iter().map(|heap| heap.pages.held()).collect();
        // `cuMemFree` may wait for the whole device, so a slab goes only if its heap has ended.
        let has_ended = |start| index::heap_of(start).is_some_and(Heap::is_released);
        let may_go = &|unit: PageOrSlab| !unit.is_slab || has_ended(unit.start);
        // What cannot be released now stays retiring, and the request does not depend on it.
        let _ = self.device.release(
            supply,
            &self.scope,
            Releasable { may_go, ..Releasable::all_of(heaps) },
            excess,
        );
        for (heap, before) in heaps.iter().zip(held) {
            heap.lock().has_lost_pages |= heap.pages.held() < before;
        }
    }

    /// Takes from another heap an idle slab of about the request's size, and claims the block in it.
    pub(super) fn take_idle_slab(&self, supply: &mut PageSupply) -> Result<Option<NodeId>> {
        let Request { space, owner, size, align, placement, .. } = self.request;
        let most = match placement {
            Placement::Shared => self.request.largest_whole().max(self.config.page(space)),
            Placement::Whole => self.request.largest_whole(),
            Placement::Exact => return Ok(None),
        };
        // What a graph has freed stays in its heap, as its pages do.
        let owner = if self.stream.graph().is_some() { NOBODY } else { owner };
        let room = self.heap_room();
        for heap in self.heaps_with_idle(1) {
            self.poll_other(heap)?;
            let mut state = heap.lock();
            let blocks = &mut state.blocks;
            let suits = |&id: &NodeId| {
                let run = &blocks[id];
                let fits = run.size <= most && run.address.is_multiple_of(align);
                fits && run.is_whole_region()
                    && supply.pages.slab_at(run.address).is_some_and(|held| held <= room)
            };
            let of = |owner| blocks.smallest_first(owner, space.0, size).take(SLAB_CANDIDATES);
            let Some(id) = of(owner).chain(of(NOBODY)).find(suits) else { continue };
            let (range, fence) = (blocks[id].range(), blocks[id].fence());
            let region = blocks.carve(id, range.clone());
            blocks.remove_region(region);
            drop(state);
            index::remove(heap, range.start);
            supply.pages.hand_slab_over(range.start, &self.heap.pages);
            return Ok(Some(self.add_slab_region(range, fence)));
        }
        Ok(None)
    }
}

/// Claims whole idle pages of `owners` in one heap, shortest runs first, and takes them off `wanted`.
fn claim_pages(
    supply: &PageSupply,
    heap: &'static Heap,
    owners: &[TimelineId],
    rules: &Rules,
    wanted: &mut Offered,
) -> Vec<OfferedPage> {
    let blocks = &mut heap.lock().blocks;
    let mut runs = Vec::new();
    for owner in rules.movable(owners) {
        for space in [Space::LARGE, Space::SMALL] {
            runs.extend(blocks.smallest_first(owner, space.0, rules.small_page));
        }
    }
    runs.sort_by_key(|&run| rules.needs_wait(blocks[run].fence().timeline));
    let mut pages = Vec::new();
    for run in runs {
        let fence = blocks[run].fence();
        // From the top, since what is left below a cut keeps its id.
        for range in supply.pages.inside(blocks[run].range()).rev() {
            let left = match range.end - range.start {
                size if size == rules.large_page => &mut wanted.large,
                size if size == rules.small_page => &mut wanted.small,
                _ => continue,
            };
            if *left > 0 {
                *left -= 1;
                pages.push(OfferedPage {
                    heap,
                    node: blocks.carve(run, range.clone()),
                    range,
                    fence,
                });
            }
        }
    }
    pages
}
