//! The pool's mapped runs as PyTorch's segments: pure functions on lists in address order.
//!
//! A segment is one run, and its parts fill it exactly.

use std::ops::Range;

use super::types::{Block, SegmentPart, State};

/// Mapped addresses, and whether they are for small blocks.
pub type Run = (Range<u64>, bool);

impl Block {
    pub fn of_range(device: i32, range: Range<u64>) -> Self {
        let bytes = range.end - range.start;
        Self { address: range.start, requested: bytes, used: bytes, device, ..Self::default() }
    }
}

/// The parts of `runs` that `others` does not cover.
pub fn uncovered(runs: &[Run], others: &[Run]) -> Vec<Range<u64>> {
    let mut rest = Vec::new();
    for (run, _) in runs {
        let first = others.partition_point(|(other, _)| other.end <= run.start);
        let mut start = run.start;
        for (other, _) in others[first..].iter().take_while(|(other, _)| other.start < run.end) {
            rest.extend((other.start > start).then_some(start..other.start));
            start = other.end;
        }
        rest.extend((start < run.end).then_some(start..run.end));
    }
    rest
}

/// The tensors that lie in a run, with idle parts between them. Other threads go on while the lists
/// are read, so a tensor that overlaps another, or the run's end, is left out.
pub fn fill(device: i32, run: &Range<u64>, tensors: &[SegmentPart]) -> Vec<SegmentPart> {
    let idle = |range: Range<u64>| {
        (!range.is_empty())
            .then(|| SegmentPart { block: Block::of_range(device, range), state: State::Idle })
    };
    let first = tensors.partition_point(|tensor| tensor.block.address < run.start);
    let (mut parts, mut filled) = (Vec::new(), run.start);
    for tensor in tensors[first..].iter().take_while(|tensor| tensor.block.address < run.end) {
        let Block { address, used, .. } = tensor.block;
        if filled <= address && address + used <= run.end {
            parts.extend(idle(filled..address));
            parts.push(*tensor);
            filled = address + used;
        }
    }
    parts.extend(idle(filled..run.end));
    parts
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_was_mapped_and_unmapped_is_the_difference_of_two_lists() {
        let before = [(0..10, false), (20..30, false), (40..50, false)];
        let after = [(2..4, false), (6..25, false)];
        assert_eq!(uncovered(&before, &after), [0..2, 4..6, 25..30, 40..50]);
        assert_eq!(uncovered(&after, &before), [Range { start: 10, end: 20 }]);
    }

    #[test]
    fn parts_fill_a_run_exactly_even_if_the_lists_disagree() {
        let tensors = [0..10, 12..14, 13..15, 14..16, 18..22]
            .map(|range| SegmentPart { block: Block::of_range(0, range), state: State::Allocated });
        let parts = fill(0, &(10..20), &tensors);
        let shown: Vec<_> = parts.iter().map(|part| (part.block.used, part.state)).collect();
        let (idle, allocated) = (State::Idle, State::Allocated);
        assert_eq!(shown, [(2, idle), (2, allocated), (2, allocated), (4, idle)]);
    }
}
