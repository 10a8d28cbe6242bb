//! Where a plan's pages come from: created, or moved from idle runs. It changes nothing.

use std::ops::Range;

use crate::blocks::{Heap, NodeId, State};
use crate::fence::{NOBODY, TimelineId};
use crate::pages::Pages;
use crate::pool::request::Space;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Moves {
    None,
    /// At most this many, past `Terms::slack`, and only such as strand little.
    Budgeted(u64),
    /// As many as it takes, once no large page may be created.
    Freely,
    /// As many as it takes, before any page is created.
    First,
}

/// What one attempt at a miss may do.
#[derive(Clone, Debug)]
pub struct Terms {
    pub space: Space,
    pub align: u64,
    pub owner: TimelineId,
    /// A graph's own pages may be used where they lie, but its replays need them to stay there.
    pub owner_is_graph: bool,
    /// Sorted. The timelines whose free blocks may be used: the ownerless, the owner, and any that
    /// the stream may wait for.
    pub lanes: Vec<TimelineId>,
    pub small_page: u64,
    pub large_page: u64,
    pub moves: Moves,
    /// A budgeted move opens a new hole only in a run of at least this many bytes.
    pub long_run: u64,
    /// Bytes that may be created in all; of those, as large pages; and before moves are preferred.
    pub room: u64,
    pub large_room: u64,
    pub slack: u64,
    /// Whether to look at every free block, however many there are.
    pub thorough: bool,
}

impl Terms {
    pub fn may_take(&self, timeline: TimelineId) -> bool {
        self.lanes.binary_search(&timeline).is_ok()
    }

    pub fn needs_wait(&self, timeline: TimelineId) -> bool {
        timeline != NOBODY && timeline != self.owner
    }

    /// The fewest pages that cover `bytes` of a hole of `width`.
    pub fn pages_for(&self, bytes: u64, width: u64) -> u64 {
        let large = bytes.div_ceil(self.large_page).min(width / self.large_page);
        large + bytes.saturating_sub(large * self.large_page).div_ceil(self.small_page)
    }
}

/// An idle page, and the free block that it lies in.
#[derive(Clone, Debug)]
pub struct Source {
    pub run: NodeId,
    pub range: Range<u64>,
}

/// One page for a hole: a new one if it has no source.
#[derive(Clone, Debug)]
pub struct Fill {
    pub hole: NodeId,
    pub range: Range<u64>,
    pub source: Option<Source>,
}

/// The idle pages of one size, found only when first asked for.
#[derive(Default)]
struct Idle {
    /// Best last.
    runs: Option<Vec<NodeId>>,
    /// Of the run in hand, best last.
    pages: Vec<Source>,
}

pub struct Supply<'a> {
    heap: &'a Heap,
    pages: &'a Pages,
    terms: &'a Terms,
    window: Range<u64>,
    large: Idle,
    small: Idle,
    created: u64,
    moved: u64,
}

impl<'a> Supply<'a> {
    pub fn new(heap: &'a Heap, pages: &'a Pages, terms: &'a Terms, window: Range<u64>) -> Self {
        Self {
            heap,
            pages,
            terms,
            window,
            large: Idle::default(),
            small: Idle::default(),
            created: 0,
            moved: 0,
        }
    }

    /// The next page for a hole of `width`: its size, and its source unless it is new.
    pub fn next(&mut self, width: u64) -> Option<(u64, Option<Source>)> {
        let Terms { large_page, small_page, room, large_room, slack, moves, .. } = *self.terms;
        let free_of_budget = match moves {
            Moves::Budgeted(_) => slack,
            Moves::First => 0,
            Moves::None | Moves::Freely => u64::MAX,
        };
        if large_page <= width {
            let large_room = room.min(large_room);
            let page = self.create(large_page, large_room.min(free_of_budget));
            let page = page
                .or_else(|| self.take(large_page))
                .or_else(|| self.create(large_page, large_room));
            // Small pages cost a dozen times as much, so they come after moves without a budget.
            if page.is_some() || (matches!(moves, Moves::Budgeted(_)) && large_page > small_page) {
                return page;
            }
        }
        let page = self.create(small_page, room.min(free_of_budget));
        page.or_else(|| self.take(small_page)).or_else(|| self.create(small_page, room))
    }

    fn create(&mut self, size: u64, room: u64) -> Option<(u64, Option<Source>)> {
        (self.created + size <= room).then(|| {
            self.created += size;
            (size, None)
        })
    }

    fn take(&mut self, size: u64) -> Option<(u64, Option<Source>)> {
        match self.terms.moves {
            Moves::None => return None,
            Moves::Budgeted(budget) if self.moved >= budget => return None,
            _ => {}
        }
        let Self { heap, pages, terms, window, .. } = self;
        let idle = if size == terms.large_page { &mut self.large } else { &mut self.small };
        let runs = idle.runs.get_or_insert_with(|| runs(heap, terms, size));
        while idle.pages.is_empty() {
            let run = runs.pop()?;
            let outside = |page: &Range<u64>| page.end <= window.start || window.end <= page.start;
            let inside =
                pages.inside(heap[run].range()).filter(|page| page.end - page.start == size);
            idle.pages.extend(inside.filter(outside).map(|range| Source { run, range }));
            // From the end that is beside a hole, so that the hole grows and no other opens.
            if is_gap(heap, heap[run].before()) && !is_gap(heap, heap[run].after()) {
                idle.pages.reverse();
            }
        }
        self.moved += 1;
        Some((size, idle.pages.pop()))
    }
}

fn is_gap(heap: &Heap, id: Option<NodeId>) -> bool {
    id.is_some_and(|id| matches!(heap[id].state, State::Hole | State::Retiring))
}

/// The runs that may give up pages, best last: those that need no wait, then those that open no
/// hole, then the shortest, since a long run serves more sizes where it lies.
fn runs(heap: &Heap, terms: &Terms, page: u64) -> Vec<NodeId> {
    let lanes = terms.lanes.iter().filter(|&&lane| !(terms.owner_is_graph && lane == terms.owner));
    let opens_hole = |id: NodeId| {
        matches!(terms.moves, Moves::Budgeted(_))
            && !is_gap(heap, heap[id].before())
            && !is_gap(heap, heap[id].after())
    };
    let mut runs: Vec<_> = lanes
        .flat_map(|&lane| heap.rising(lane, terms.space.0, page))
        .filter(|&id| heap[id].size >= terms.long_run || !opens_hole(id))
        .collect();
    runs.sort_unstable_by_key(|&id| {
        std::cmp::Reverse((
            terms.needs_wait(heap[id].fence().timeline),
            opens_hole(id),
            heap[id].size,
            heap[id].address,
        ))
    });
    runs
}
