//! Passing idle memory from one heap to another, so that the device need not grow.
//!
//! A page is mapped at its new home with its fence, and its old home retires. A slab passes whole, where
//! it lies. Pages that are too large to pass are released instead.
//!
//! It locks one heap at a time, with the supply locked. Invariant: a page that is offered is claimed
//! in its heap, and then either passes or goes back with the fence that it had.

use std::ops::{Range, RangeInclusive};

use super::{Attempt, Growth, Miss, Views};
use crate::blocks::{Merge, NodeId};
use crate::config::When;
use crate::device::release::{PageOrSlab, Releasable};
use crate::device::supply::PageSupply;
use crate::device::{Extent, index};
use crate::error::Result;
use crate::fence::{Fence, NOBODY, TimelineId};
use crate::heap::planner::{Obstacle, PageSizes, Rules};
use crate::heap::{Heap, Placement, Polling, Request, Space, shared_slab};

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
    pub fn sizes(&self) -> Vec<u64> {
        self.pages.iter().map(OfferedPage::size).collect()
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
        (rules, views): (&Rules, Views),
        attempt: Attempt,
    ) -> Result<Offers> {
        let may_grow =
            attempt.growth != Growth::None && self.maps(supply) && !supply.keeps_idle_addresses();
        let asked = if may_grow { self.heaps_with_idle(rules.sizes.granule) } else { Vec::new() };
        let wanted =
            if asked.is_empty() { None } else { self.bytes_wanted(supply, (rules, views)) };
        let Some(mut wanted) = wanted else { return Ok(Offers::default()) };
        let may_pass =
            self.device.settings.remap != When::Never && supply.retiring.len() < MOST_RETIRING;
        let sizes = self.sizes_that_pass(wanted, rules);
        let mut offers = Offers { pages: Vec::new(), asked };
        // Polling costs driver calls, so what is known to be usable comes first.
        for (polls, heap) in [false, true]
            .into_iter()
            .flat_map(|polls| offers.asked.iter().map(move |&heap| (polls, heap)))
        {
            if wanted == 0 {
                break;
            }
            let polled = if polls { self.poll_other(heap) } else { Ok(()) };
            let attempt = Attempt { waits: attempt.waits && polls, ..attempt };
            match polled.and_then(|()| self.usable_owners(heap, attempt)) {
                Ok(mut owners) if may_pass => {
                    // A graph's replays need its pages to stay where they are.
                    owners.retain(|&owner| {
                        owner == NOBODY || self.stream.graph().is_none() || owner != rules.owner
                    });
                    offers.pages.extend(claim_pages(
                        supply,
                        (heap, &owners),
                        rules,
                        &sizes,
                        &mut wanted,
                    ))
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

    /// The bytes that an attempt needs from elsewhere, if any.
    fn bytes_wanted(
        &self,
        supply: &mut PageSupply,
        (rules, views): (&Rules, Views),
    ) -> Option<u64> {
        let state = self.heap.lock();
        let exact = Rules { sizes: rules.sizes.within(0), ..rules.clone() };
        let (planned, has_lost_pages) =
            (self.plan(&state, supply, (&exact, views)), state.has_lost_pages);
        drop(state);
        let bytes = match planned {
            Ok((plan, _)) => plan.new_bytes(),
            Err(Obstacle::Memory { needed, .. }) => {
                return Some(needed).filter(|_| needed <= rules.most_needed);
            }
            Err(_) => return None,
        };
        let created = bytes.max(rules.sizes.least);
        (bytes > 0 && !(has_lost_pages && self.may_create_to_settle(supply, created, rules)))
            .then_some(bytes)
    }

    /// A page far larger than the heap would be pinned by one block, and small ones cost a call each.
    fn sizes_that_pass(&self, wanted: u64, rules: &Rules) -> RangeInclusive<u64> {
        let PageSizes { least, granule, .. } = rules.sizes;
        match rules.space {
            Space::SMALL => granule..=granule,
            _ if rules.thorough => granule..=u64::MAX,
            _ => least.min(2 * granule)..=(2 * wanted.max(least)).max(self.heap.pages.held()),
        }
    }

    /// Heaps that each need a page in turn would pass it round at every call. So one that has lost
    /// pages before may create a few instead, and such a loop settles.
    fn may_create_to_settle(&self, supply: &mut PageSupply, bytes: u64, rules: &Rules) -> bool {
        let slack = self.slack();
        let one_of_each =
            rules.sizes.least.max(shared_slab(self.device.settings)) + self.config.small_page;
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
        if excess == 0 || heaps.is_empty() || supply.keeps_idle_addresses() {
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
            Placement::Shared => self.request.largest_whole().max(self.shared_slab()),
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
    (heap, owners): (&'static Heap, &[TimelineId]),
    rules: &Rules,
    sizes: &RangeInclusive<u64>,
    wanted: &mut u64,
) -> Vec<OfferedPage> {
    let blocks = &mut heap.lock().blocks;
    let mut runs = Vec::new();
    for &owner in owners {
        for space in [Space::LARGE, Space::SMALL] {
            runs.extend(blocks.smallest_first(owner, space.0, *sizes.start()));
        }
    }
    runs.sort_by_key(|&run| rules.needs_wait(blocks[run].fence().timeline));
    let mut pages = Vec::new();
    for run in runs {
        let fence = blocks[run].fence();
        // From the top, since what is left below a cut keeps its id.
        for range in supply.pages.inside(blocks[run].range()).rev() {
            if *wanted == 0 {
                return pages;
            }
            if sizes.contains(&(range.end - range.start)) {
                *wanted = wanted.saturating_sub(range.end - range.start);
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
