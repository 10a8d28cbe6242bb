//! Where each of a plan's pages comes from: the driver, the heap's own idle runs, or another heap.
//!
//! It only reads the blocks. Invariant: it picks no page twice, and stays within the rules' room.

use std::ops::Range;

use super::rules::{Moves, Offered, Rules};
use crate::blocks::{Blocks, NodeId, State};

/// Gives the pages that lie wholly inside a range, lowest first.
pub type PagesInside<'a> = &'a dyn Fn(Range<u64>) -> Vec<Range<u64>>;

/// An idle page, and the free block that it lies in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct IdlePage {
    pub run: NodeId,
    pub range: Range<u64>,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Source {
    New,
    Moved(IdlePage),
    /// Any of the offered pages that has the right size.
    OtherHeap,
}

/// The idle pages of one size, found only when first asked for.
#[derive(Default)]
struct Idle {
    /// Best last.
    runs: Option<Vec<NodeId>>,
    /// Of the run in hand, best last.
    pages: Vec<IdlePage>,
}

pub struct PagePicker<'a> {
    blocks: &'a Blocks,
    pages: PagesInside<'a>,
    rules: &'a Rules,
    window: Range<u64>,
    large: Idle,
    small: Idle,
    created: u64,
    moved: u64,
    /// What is left of the offers, and of the heap's room.
    offered: Offered,
    heap_room: u64,
}

impl<'a> PagePicker<'a> {
    pub fn new(
        blocks: &'a Blocks,
        pages: PagesInside<'a>,
        rules: &'a Rules,
        window: Range<u64>,
    ) -> Self {
        Self {
            blocks,
            pages,
            rules,
            window,
            large: Idle::default(),
            small: Idle::default(),
            created: 0,
            moved: 0,
            offered: rules.offered,
            heap_room: rules.heap_room,
        }
    }

    /// The size and source of the next page for a hole of `width`.
    pub fn next(&mut self, width: u64) -> Option<(u64, Source)> {
        let Rules { large_page, small_page, room, large_room, moves, .. } = *self.rules;
        if large_page <= width {
            let page = self.pick(large_page, room.min(large_room));
            // Small pages cost a dozen times as much, so they come after moves without a budget.
            if page.is_some() || (matches!(moves, Moves::Budgeted(_)) && large_page > small_page) {
                return page.map(|source| (large_page, source));
            }
        }
        self.pick(small_page, room).map(|source| (small_page, source))
    }

    /// Creates while that is preferred, then moves, then takes another heap's, then creates again.
    fn pick(&mut self, size: u64, room: u64) -> Option<Source> {
        let is_offered = *self.offers_of(size) > 0;
        let preferred = match self.rules.moves {
            _ if is_offered => 0,
            Moves::First => 0,
            Moves::Budgeted(_) => self.rules.slack,
            Moves::None | Moves::Freely => u64::MAX,
        };
        (self.create(size, room.min(preferred)))
            .or_else(|| self.move_idle(size))
            .or_else(|| self.take_offered(size))
            .or_else(|| self.create(size, room))
    }

    fn create(&mut self, size: u64, room: u64) -> Option<Source> {
        (self.created + size <= room && size <= self.heap_room).then(|| {
            (self.created, self.heap_room) = (self.created + size, self.heap_room - size);
            Source::New
        })
    }

    fn offers_of(&mut self, size: u64) -> &mut usize {
        if size == self.rules.large_page {
            &mut self.offered.large
        } else {
            &mut self.offered.small
        }
    }

    fn take_offered(&mut self, size: u64) -> Option<Source> {
        (*self.offers_of(size) > 0 && size <= self.heap_room).then(|| {
            *self.offers_of(size) -= 1;
            self.heap_room -= size;
            Source::OtherHeap
        })
    }

    fn move_idle(&mut self, size: u64) -> Option<Source> {
        match self.rules.moves {
            Moves::None => return None,
            Moves::Budgeted(budget) if self.moved >= budget => return None,
            _ => {}
        }
        let Self { blocks, pages, rules, window, .. } = self;
        let idle = if size == rules.large_page { &mut self.large } else { &mut self.small };
        let runs = idle.runs.get_or_insert_with(|| runs(blocks, rules, size));
        while idle.pages.is_empty() {
            let run = runs.pop()?;
            let outside = |page: &Range<u64>| page.end <= window.start || window.end <= page.start;
            let inside =
                pages(blocks[run].range()).into_iter().filter(|page| page.end - page.start == size);
            idle.pages.extend(inside.filter(outside).map(|range| IdlePage { run, range }));
            // From the end that is beside a hole, so that the hole grows and no other opens.
            if is_gap(blocks, blocks[run].before()) && !is_gap(blocks, blocks[run].after()) {
                idle.pages.reverse();
            }
        }
        self.moved += 1;
        idle.pages.pop().map(Source::Moved)
    }
}

fn is_gap(blocks: &Blocks, id: Option<NodeId>) -> bool {
    id.is_some_and(|id| matches!(blocks[id].state, State::Hole | State::Retiring))
}

/// The runs that may give up pages, best last: those that need no wait, then those that open no
/// hole, then the shortest, since a long run serves more sizes where it lies.
fn runs(blocks: &Blocks, rules: &Rules, page: u64) -> Vec<NodeId> {
    let opens_hole = |id: NodeId| {
        matches!(rules.moves, Moves::Budgeted(_))
            && !is_gap(blocks, blocks[id].before())
            && !is_gap(blocks, blocks[id].after())
    };
    let mut runs: Vec<_> = rules
        .movable(&rules.usable_owners)
        .flat_map(|owner| blocks.smallest_first(owner, rules.space.0, page))
        .filter(|&id| blocks[id].size >= rules.long_run || !opens_hole(id))
        .collect();
    runs.sort_unstable_by_key(|&id| {
        std::cmp::Reverse((
            rules.needs_wait(blocks[id].fence().timeline),
            opens_hole(id),
            blocks[id].size,
            blocks[id].address,
        ))
    });
    runs
}
