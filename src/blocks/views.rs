//! Views: a heap's pages at a second address, side by side, and the blocks that lie in them.
//!
//! A page keeps its *home* address. A block in a view is one node outside every region. The same
//! bytes are `Lent` at home, where the block's free returns them. The device does the mapping.
//!
//! Invariant: an open view is mapped whole. A view's fences cover all the work that has used it
//! through blocks that are now free.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use super::node::{Node, NodeId, State};
use super::{Blocks, IN_VIEW, Merge};
use crate::fence::{Fence, keep_latest};
use crate::tuning;

pub struct View {
    pub address: u64,
    pub size: u64,
    /// The home of each page, in the view's order.
    pages: Vec<Range<u64>>,
    /// The same, with neighbours joined.
    pub homes: Vec<Range<u64>>,
    /// A closed view gets no more blocks, and waits to be unmapped.
    pub is_open: bool,
    last_use: u64,
    pub blocks: u32,
    pub fences: Vec<Fence>,
}

impl View {
    /// A block keeps every mapping of its view, so it does not go in a far larger one.
    pub fn suits(&self, size: u64) -> bool {
        self.is_open && size <= self.size && self.size / tuning::pinning_ratio() as u64 <= size
    }

    pub fn page_count(&self) -> usize {
        self.pages.len()
    }

    /// The home address and the address here of each page.
    fn aliases(&self) -> impl Iterator<Item = (u64, u64)> {
        self.pages.iter().scan(self.address, |next, page| {
            Some((page.start, std::mem::replace(next, *next + (page.end - page.start))))
        })
    }
}

pub(super) struct Views {
    by_address: BTreeMap<u64, View>,
    /// The pairs of `View::aliases` that are mapped.
    mapped: BTreeSet<(u64, u64)>,
    /// By address, each block in a view and what it has on loan.
    blocks: BTreeMap<u64, (NodeId, Vec<NodeId>)>,
    uses: u64,
    /// Raised with each such block that comes or goes, as it changes where bytes are counted.
    layout_changes: &'static AtomicU64,
}

impl Views {
    pub fn new(layout_changes: &'static AtomicU64) -> Self {
        let (by_address, mapped, blocks) = Default::default();
        Self { by_address, mapped, blocks, uses: 0, layout_changes }
    }

    fn at(&mut self, address: u64) -> &mut View {
        self.by_address.range_mut(..=address).next_back().expect("it is in a view").1
    }
}

/// Joins the ranges that follow on from each other.
pub fn join_neighbours(mut ranges: Vec<Range<u64>>) -> Vec<Range<u64>> {
    ranges.dedup_by(|next, last| {
        let follows = last.end == next.start;
        last.end = if follows { next.end } else { last.end };
        follows
    });
    ranges
}

/// The home ranges of a stretch of a view whose pages lie at `homes`.
pub fn at_home(homes: &[Range<u64>], stretch: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let len = |home: &Range<u64>| home.end - home.start;
    let offsets =
        homes.iter().scan(0, move |next, home| Some(std::mem::replace(next, *next + len(home))));
    homes.iter().zip(offsets).filter_map(move |(home, offset)| {
        let (start, end) = (stretch.start.max(offset), stretch.end.min(offset + len(home)));
        (start < end).then(|| home.start + (start - offset)..home.start + (end - offset))
    })
}

impl Blocks {
    /// Adds a view of `pages`, the first `mapped` of which are mapped. It starts closed.
    pub fn add_view(&mut self, address: u64, pages: Vec<Range<u64>>, mapped: usize) {
        let view = View {
            address,
            size: pages.iter().map(|page| page.end - page.start).sum(),
            homes: join_neighbours(pages.clone()),
            pages,
            is_open: false,
            last_use: 0,
            blocks: 0,
            fences: Vec::new(),
        };
        self.views.mapped.extend(view.aliases().take(mapped));
        self.views.by_address.insert(address, view);
    }

    pub fn open_view(&mut self, address: u64) {
        self.views.at(address).is_open = true;
    }

    /// Closes the open views but for the `kept` that were used last.
    pub fn close_old_views(&mut self, kept: usize) {
        let mut open: Vec<_> =
            self.views.by_address.values_mut().filter(|view| view.is_open).collect();
        open.sort_unstable_by_key(|view| std::cmp::Reverse(view.last_use));
        open.into_iter().skip(kept).for_each(|view| view.is_open = false);
    }

    /// In address order.
    pub fn views(&self) -> impl Iterator<Item = &View> {
        self.views.by_address.values()
    }

    /// The closed views that have no block, and so wait only for their fences.
    pub fn unused_views(&self) -> impl Iterator<Item = &View> {
        self.views().filter(|view| !view.is_open && view.blocks == 0)
    }

    /// The addresses in views at which the page with this home is mapped.
    pub fn aliases_of(&self, home: u64) -> Vec<u64> {
        self.views.mapped.range((home, 0)..=(home, u64::MAX)).map(|&(_, alias)| alias).collect()
    }

    /// The home and the address of each page that is still mapped in a view.
    pub fn mapped_in(&self, view: &View) -> Vec<(u64, u64)> {
        view.aliases().filter(|pair| self.views.mapped.contains(pair)).collect()
    }

    /// Notes that a page has been unmapped from a view, which closes it.
    pub fn remove_alias(&mut self, home: u64, alias: u64) {
        self.views.mapped.remove(&(home, alias));
        self.views.at(alias).is_open = false;
    }

    /// Forgets a view in which nothing is mapped.
    pub fn remove_view(&mut self, address: u64) {
        self.views.by_address.remove(&address);
    }

    /// Makes a claimed node for `range` of a view, out of the claimed nodes for the same bytes at home.
    pub fn lend(&mut self, range: Range<u64>, lent: Vec<NodeId>) -> NodeId {
        lent.iter().for_each(|&id| self.nodes[id].state = State::Lent);
        let (id, address, size) = (self.nodes.add(), range.start, range.end - range.start);
        self.nodes[id] =
            Node { address, size, space: IN_VIEW, state: State::Claimed, ..Node::default() };
        self.views.uses += 1;
        let (now, view) = (self.views.uses, self.views.at(address));
        (view.blocks, view.last_use) = (view.blocks + 1, now);
        self.views.blocks.insert(address, (id, lent));
        self.views.layout_changes.fetch_add(1, Relaxed);
        id
    }

    /// The same out of parts of free blocks.
    pub fn lend_parts(
        &mut self,
        range: Range<u64>,
        mut parts: Vec<(NodeId, Range<u64>)>,
    ) -> NodeId {
        // From the top, since what is left below a cut keeps its id.
        parts.sort_unstable_by_key(|(_, part)| std::cmp::Reverse(part.start));
        let lent = parts.into_iter().map(|(run, part)| self.carve(run, part)).collect();
        self.lend(range, lent)
    }

    /// Where the bytes of a range lie at home, if it is in a view.
    pub fn homes_in_view(&self, range: Range<u64>) -> Option<Vec<Range<u64>>> {
        let (_, view) = self.views.by_address.range(..=range.start).next_back()?;
        let stretch = range.start - view.address..range.end - view.address;
        (stretch.end <= view.size).then(|| at_home(&view.homes, stretch).collect())
    }

    /// Frees a block in a view. Gives the longest run that its bytes have joined at home.
    #[cold]
    #[inline(never)]
    pub(super) fn free_in_view(&mut self, id: NodeId, fence: Fence, merge: Merge) -> NodeId {
        let address = self[id].address;
        let (_, lent) = self.views.blocks.remove(&address).expect("it is in a view");
        self.nodes.remove(id);
        let view = self.views.at(address);
        view.blocks -= 1;
        keep_latest(&mut view.fences, fence);
        self.views.layout_changes.fetch_add(1, Relaxed);
        // A run that a later piece swallows is shorter than the one that results.
        let runs = lent.into_iter().map(|piece| {
            let run = self.free(piece, fence, merge);
            (self[run].size, run)
        });
        runs.max().expect("a block has bytes").1
    }

    /// Where a block's bytes lie at home.
    pub fn homes_of(&self, id: NodeId) -> impl Iterator<Item = Range<u64>> {
        let in_view = self.views.blocks.get(&self[id].address).map(|(_, lent)| lent);
        let at_home = in_view.is_none().then_some(id);
        in_view.into_iter().flatten().copied().chain(at_home).map(|id| self[id].range())
    }

    /// The blocks in views, live or not, in address order.
    pub fn blocks_in_views(&self) -> impl Iterator<Item = NodeId> {
        self.views.blocks.values().map(|&(id, _)| id)
    }

    pub(super) fn block_in_view_at(&self, address: u64) -> Option<&Node> {
        let (_, &(id, _)) = self.views.blocks.range(..=address).next_back()?;
        Some(&self[id]).filter(|block| address < block.end())
    }

    /// Gives the number of nodes in views.
    #[cfg(any(test, feature = "check"))]
    pub(super) fn check_views(&self) -> usize {
        let mut lent = 0;
        for view in self.views() {
            assert!(!view.is_open || self.mapped_in(view).len() == view.pages.len());
            let blocks = self.views.blocks.range(view.address..view.address + view.size);
            assert_eq!(blocks.clone().count(), view.blocks as usize);
            for (&address, (id, pieces)) in blocks {
                let block = &self[*id];
                assert_eq!((block.address, block.space), (address, IN_VIEW));
                assert_eq!(self.find(address) == Some(*id), block.state == State::Live);
                assert!(pieces.iter().all(|&piece| self[piece].state == State::Lent));
                // The bytes on loan are the very ones that the view shows at the block's address.
                let mut shown = Vec::new();
                for (page, (home, alias)) in view.pages.iter().zip(view.aliases()) {
                    let end = block.end().min(alias + (page.end - page.start));
                    if address.max(alias) < end {
                        assert!(self.views.mapped.contains(&(home, alias)));
                        shown.push(home + (address.max(alias) - alias)..home + (end - alias));
                    }
                }
                let sorted = |mut ranges: Vec<Range<u64>>| {
                    ranges.sort_unstable_by_key(|range| range.start);
                    join_neighbours(ranges)
                };
                assert_eq!(sorted(shown), sorted(self.homes_of(*id).collect()));
                lent += pieces.len();
            }
        }
        assert_eq!(lent, self.walk().filter(|node| node.state == State::Lent).count());
        self.views.blocks.len()
    }
}
