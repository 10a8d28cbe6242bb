//! The last free in each cell of a region.
//!
//! A merged run takes its newest fence, so on a busy stream it never looks finished. Its cells'
//! stamps tell which parts of it are.

use std::ops::Range;

use crate::fence::Fence;

struct Grid {
    range: Range<u64>,
    cell: u64,
    /// A stamp covers every free of its own timeline in the cell, and says nothing of others.
    /// `DONE`, as for cells past the end, means that no free block there has work pending.
    stamps: Vec<Fence>,
}

impl Grid {
    fn cells(&self, range: &Range<u64>) -> Range<usize> {
        let (start, end) = (range.start - self.range.start, range.end - self.range.start);
        (start / self.cell) as usize..end.div_ceil(self.cell) as usize
    }

    fn span(&self, cell: usize) -> Range<u64> {
        let start = self.range.start + cell as u64 * self.cell;
        start..start + self.cell
    }

    fn is_inside(&self, cell: usize, range: &Range<u64>) -> bool {
        let span = self.span(cell);
        range.start <= span.start && span.end <= range.end
    }
}

/// Grids in address order. A region without one has no stamps.
#[derive(Default)]
pub struct Stamps(Vec<Grid>);

impl Stamps {
    pub fn add(&mut self, range: Range<u64>, cell: u64) {
        let at = self.0.partition_point(|grid| grid.range.start < range.start);
        self.0.insert(at, Grid { range, cell, stamps: Vec::new() });
    }

    pub fn remove(&mut self, start: u64) {
        self.0.retain(|grid| grid.range.start != start);
    }

    fn position(&self, address: u64) -> Option<usize> {
        let at = self.0.partition_point(|grid| grid.range.end <= address);
        self.0.get(at).filter(|grid| grid.range.start <= address).map(|_| at)
    }

    /// Notes a free. `newest` is the latest sequence among the free blocks of its timeline.
    pub fn stamp(&mut self, range: Range<u64>, fence: Fence, newest: u64) {
        let Some(grid) = self.position(range.start).map(|at| &mut self.0[at]) else { return };
        let cells = grid.cells(&range);
        if grid.stamps.len() < cells.end {
            grid.stamps.resize(cells.end, Fence::DONE);
        }
        let edges = [cells.start, cells.end - 1].map(|cell| (cell, grid.stamps[cell]));
        grid.stamps[cells].fill(fence);
        for (cell, old) in edges {
            if !old.is_done() && !grid.is_inside(cell, &range) {
                // Another timeline's stamp may have replaced a later one of this timeline.
                let earlier = if old.timeline == fence.timeline { old.sequence } else { newest };
                grid.stamps[cell].sequence = fence.sequence.max(earlier);
            }
        }
    }

    /// Notes that `part` has joined `run`, in which no work is pending.
    pub fn clear(&mut self, part: Range<u64>, run: Range<u64>) {
        let Some(grid) = self.position(part.start).map(|at| &mut self.0[at]) else { return };
        let cells = grid.cells(&part);
        for cell in cells.start..cells.end.min(grid.stamps.len()) {
            if grid.is_inside(cell, &run) {
                grid.stamps[cell] = Fence::DONE;
            }
        }
    }

    /// The parts of a free run that are finished once its timeline has passed `passed`.
    pub fn finished(&self, run: Range<u64>, passed: Fence) -> Vec<Range<u64>> {
        let mut parts: Vec<Range<u64>> = Vec::new();
        let Some(grid) = self.position(run.start).map(|at| &self.0[at]) else { return parts };
        for cell in grid.cells(&run) {
            let stamp = grid.stamps.get(cell).copied().unwrap_or(Fence::DONE);
            if stamp.is_done() || (stamp.timeline == passed.timeline && stamp <= passed) {
                let span = grid.span(cell);
                let part = span.start.max(run.start)..span.end.min(run.end);
                match parts.last_mut() {
                    Some(last) if last.end == part.start => last.end = part.end,
                    _ => parts.push(part),
                }
            }
        }
        parts
    }
}
