//! The free memory of some owners as runs in address order, whatever its fences. It only reads.

use std::ops::Range;

use super::rules::Part;
use crate::blocks::{Blocks, NodeId};
use crate::config::units::MIB;
use crate::fence::TimelineId;
use crate::heap::request::Space;

/// Gives the home page that has an address in it, or `None` in a slab.
pub type PageAt<'a> = &'a dyn Fn(u64) -> Option<Range<u64>>;

/// The free blocks of each owner that are looked at, unless a request needs more of them. This keeps
/// a miss from growing with the number of blocks.
const LARGEST: usize = 128;
/// Less than this is not worth a mapping.
const SMALLEST: u64 = MIB / 2;

pub struct IdleRuns {
    nodes: Vec<Part>,
    pub(super) runs: Vec<Range<u64>>,
}

impl IdleRuns {
    /// Takes the largest free blocks of each owner, and more until they add up to `wanted` bytes.
    pub fn of(blocks: &Blocks, owners: &[TimelineId], wanted: u64) -> Self {
        Self::without(blocks, owners, wanted, |_| false)
    }

    /// The same, but for the free blocks that are `spared`.
    pub fn without(
        blocks: &Blocks,
        owners: &[TimelineId],
        wanted: u64,
        spared: impl Fn(NodeId) -> bool,
    ) -> Self {
        let mut nodes: Vec<(NodeId, Range<u64>)> = Vec::new();
        for &owner in owners {
            let mut bytes = 0;
            for (index, id) in
                blocks.largest_first(owner, Space::LARGE.0).filter(|&id| !spared(id)).enumerate()
            {
                if blocks[id].size < SMALLEST || (index >= LARGEST && bytes >= wanted) {
                    break;
                }
                bytes += blocks[id].size;
                nodes.push((id, blocks[id].range()));
            }
        }
        nodes.sort_unstable_by_key(|(_, range)| range.start);
        let runs = nodes.chunk_by(|(low, _), (high, _)| blocks[*low].after() == Some(*high));
        let runs = runs.map(|run| run[0].1.start..run[run.len() - 1].1.end).collect();
        Self { nodes, runs }
    }

    pub fn count(&self) -> u64 {
        self.runs.len() as u64
    }

    pub(super) fn run_at(&self, address: u64) -> Option<&Range<u64>> {
        let run = self.runs.get(self.runs.partition_point(|run| run.end <= address));
        run.filter(|run| run.start <= address)
    }

    /// The parts of free blocks that make up an idle range.
    pub(super) fn parts(&self, range: Range<u64>) -> impl Iterator<Item = Part> {
        let first = self.nodes.partition_point(|(_, node)| node.end <= range.start);
        let nodes = self.nodes[first..].iter().take_while(move |(_, node)| node.start < range.end);
        nodes.map(move |(id, node)| (*id, node.start.max(range.start)..node.end.min(range.end)))
    }

    /// The bytes in partly used pages that pages of `size` would not strand: those strand about one
    /// page in each run.
    pub fn stranded_beyond(&self, size: u64, page_at: PageAt) -> u64 {
        let stranded = |run: &Range<u64>| {
            let (low, high) = (page_at(run.start)?, page_at(run.end - 1)?);
            let start = if low.start < run.start { low.end } else { run.start };
            let end = if run.end < high.end { high.start } else { run.end };
            Some(run.end - run.start - end.saturating_sub(start))
        };
        self.runs.iter().filter_map(stranded).map(|bytes| bytes.saturating_sub(size)).sum()
    }
}
