//! PyTorch's allocator on one device at one moment: all that a snapshot with no history tells.

use std::collections::BTreeMap;

use anyhow::{Result, ensure};

use crate::input::records::{Segment, SegmentBlock};
use crate::snapshot::State as BlockState;

pub const HOW_TO_RECORD: &str = "To record a history, call \
    torch.cuda.memory._record_memory_history() before the job allocates, without \
    enabled=\"state\", and torch.cuda.memory._dump_snapshot(FILE) after it.";

/// Keeps every sum of sizes or of gaps inside 64 bits.
const MAX_ADDRESS: u128 = 1 << 60;

pub struct State {
    pub device: u32,
    /// In address order.
    pub segments: Vec<Segment>,
}

impl State {
    pub fn of_each_device(mut segments: Vec<Segment>) -> Result<Vec<Self>> {
        segments.sort_by_key(|segment| segment.address);
        let mut devices = BTreeMap::<u32, Vec<Segment>>::new();
        let mut reserved = 0;
        for segment in segments {
            let Segment { address, total_size, .. } = segment;
            let blocks: u128 = segment.blocks.iter().map(|block| u128::from(block.size)).sum();
            ensure!(
                blocks == u128::from(total_size),
                "the segment at {address:#x} has {total_size} bytes, but its blocks have {blocks}"
            );
            reserved += blocks;
            ensure!(reserved.max(address.into()) <= MAX_ADDRESS, "segments must lie below 2^60");
            devices.entry(segment.device.try_into()?).or_default().push(segment);
        }
        Ok(devices.into_iter().map(|(device, segments)| Self { device, segments }).collect())
    }

    pub fn reserved_bytes(&self) -> u64 {
        self.segments.iter().map(|segment| segment.total_size).sum()
    }

    pub fn blocks(&self, state: BlockState) -> impl Iterator<Item = &SegmentBlock> {
        let blocks = self.segments.iter().flat_map(|segment| &segment.blocks);
        blocks.filter(move |block| block_state(block) == state)
    }

    pub fn bytes(&self, state: BlockState) -> u64 {
        self.blocks(state).map(|block| block.size).sum()
    }

    /// Free bytes in the segments that `keep` accepts.
    pub fn free_bytes_in(&self, keep: impl Fn(&Segment) -> bool) -> u64 {
        let blocks = self.segments.iter().filter(|it| keep(it)).flat_map(|it| &it.blocks);
        blocks.filter(|block| block_state(block) == BlockState::Free).map(|block| block.size).sum()
    }
}

pub fn block_state(block: &SegmentBlock) -> BlockState {
    match block.state.as_str() {
        "active_allocated" => BlockState::Live,
        state if state.starts_with("active") => BlockState::Pending,
        _ => BlockState::Free,
    }
}

pub fn requested_bytes(block: &SegmentBlock) -> u64 {
    block.requested_size.unwrap_or(block.size).min(block.size)
}
