//! Freed blocks that wait, unmerged and outside the bins, for more than their own stream.
//!
//! It owns the queues of such blocks, and reads their fences without calling the driver. Invariant:
//! each is filed under one fence that it still waits for, and its node's state is `Pending`.

use std::collections::BTreeMap;

use super::request::Space;
use super::shared::{FinishedTensor, FinishedTensors};
use super::uses::FreeFences;
use crate::blocks::{Blocks, Label, Merge, NodeId, State};
use crate::fence::{Fence, TimelineId};
use crate::order;

type Queue = BTreeMap<(Fence, NodeId), FreeFences>;

pub struct PendingFrees {
    /// Those that wait only for streams, which is seldom long.
    for_streams: Queue,
    /// Those that wait for a living graph. They are looked at again only when it has ended.
    for_graphs: Queue,
    pub bytes: u64,
    /// Where the last bounded walk over `for_streams` stopped.
    turn: TimelineId,
    finished_tensors: &'static FinishedTensors,
}

fn last_of(timeline: TimelineId) -> (Fence, NodeId) {
    (Fence { timeline, sequence: u64::MAX }, NodeId::MAX)
}

/// The latest fence of each timeline in a queue, starting after `turn`.
fn awaited(queue: &Queue, turn: TimelineId) -> impl Iterator<Item = Fence> {
    let next = |after: TimelineId| {
        let (&(first, _), _) = queue.range(last_of(after)..).next().or(queue.first_key_value())?;
        queue.range(..=last_of(first.timeline)).next_back().map(|(&(latest, _), _)| latest)
    };
    let start = next(turn);
    std::iter::successors(start, move |last| {
        next(last.timeline).filter(|&fence| Some(fence) != start)
    })
}

impl PendingFrees {
    pub fn new(finished_tensors: &'static FinishedTensors) -> Self {
        let (for_streams, for_graphs) = (Queue::new(), Queue::new());
        Self { for_streams, for_graphs, bytes: 0, turn: 0, finished_tensors }
    }

    #[inline(always)]
    pub fn waits_for_streams(&self) -> bool {
        !self.for_streams.is_empty()
    }

    pub fn waits_for_graphs(&self) -> bool {
        !self.for_graphs.is_empty()
    }

    /// Frees a claimed node if it waits for nothing, and then gives the run that it has joined.
    pub fn free_or_queue(
        &mut self,
        blocks: &mut Blocks,
        node: NodeId,
        mut fences: FreeFences,
    ) -> Option<NodeId> {
        fences.others.retain(|&fence| !order::is_complete(fence));
        let Some(&first) = fences.others.first() else {
            return Some(self.finish(blocks, node, &fences, (fences.own, fences.merge())));
        };
        blocks.set_aside(node, State::Pending);
        self.bytes += blocks[node].size;
        let lives = |fence: &&Fence| fences.captured && order::timeline(fence.timeline).is_graph();
        match fences.others.iter().find(lives) {
            Some(&graph) => self.for_graphs.insert((graph, node), fences),
            None => self.for_streams.insert((first, node), fences),
        };
        None
    }

    /// Ends a claimed node's wait, and frees it under a fence that covers what it waited for.
    pub fn finish(
        &self,
        blocks: &mut Blocks,
        node: NodeId,
        waited_for: &FreeFences,
        (fence, merge): (Fence, Merge),
    ) -> NodeId {
        if let Some(label) = waited_for.waiting_tensor {
            self.finished_tensors.add(FinishedTensor {
                address: blocks[node].address,
                label,
                was_lost: false,
            });
        }
        blocks.free(node, fence, merge)
    }

    /// The latest fences of up to `most` of the streams that blocks wait for, each in its turn.
    pub fn next_streams(&mut self, most: usize) -> Vec<Fence> {
        let fences: Vec<_> = awaited(&self.for_streams, self.turn).take(most).collect();
        self.turn = fences.last().map_or(0, |fence| fence.timeline);
        fences
    }

    /// Every fence that stands between a block and its being ownerless, where no living graph does.
    pub fn all_fences(&self) -> impl Iterator<Item = Fence> {
        self.for_streams.values().flat_map(FreeFences::all)
    }

    pub fn bytes_for_graphs(&self, blocks: &Blocks) -> u64 {
        self.for_graphs.keys().map(|&(_, node)| blocks[node].size).sum()
    }

    /// The address and label of each tensor that waits.
    pub fn tensors(&self, blocks: &Blocks) -> impl Iterator<Item = (u64, Label)> {
        let all = self.for_streams.iter().chain(&self.for_graphs);
        all.filter_map(|(&(_, node), fences)| Some((blocks[node].address, fences.waiting_tensor?)))
    }

    /// Moves on the blocks that waited for a graph which has ended.
    pub fn graph_ended(&mut self, blocks: &mut Blocks, timeline: TimelineId) {
        let range = (Fence { timeline, sequence: 0 }, 0)..=last_of(timeline);
        for key in self.for_graphs.range(range).map(|(&key, _)| key).collect::<Vec<_>>() {
            let fences = self.remove(blocks, key);
            self.free_or_queue(blocks, key.1, fences);
        }
    }

    /// Moves on the blocks that waited for a timeline that has now `passed`. Says whether any of
    /// them now waits for another.
    pub fn advance(&mut self, blocks: &mut Blocks, passed: Fence) -> bool {
        let mut refiled = false;
        let range = (Fence { sequence: 0, ..passed }, 0)..=(passed, NodeId::MAX);
        while let Some((&key, _)) = self.for_streams.range(range.clone()).next() {
            let fences = self.remove(blocks, key);
            refiled |= self.free_or_queue(blocks, key.1, fences).is_none();
        }
        refiled
    }

    fn remove(&mut self, blocks: &mut Blocks, key: (Fence, NodeId)) -> FreeFences {
        self.bytes -= blocks[key.1].size;
        blocks.set_aside(key.1, State::Claimed);
        let fences = self.for_streams.remove(&key).or_else(|| self.for_graphs.remove(&key));
        fences.expect("it is pending")
    }

    /// Claims blocks of a space that wait only for streams, oldest first, up to about `bytes`.
    pub fn claim(
        &mut self,
        blocks: &mut Blocks,
        space: Space,
        bytes: u64,
    ) -> Vec<(NodeId, FreeFences)> {
        let mut total = 0;
        let keys = self.for_streams.keys().copied();
        let keys = keys.filter(|&(_, node)| blocks[node].space == space.0);
        let wanted = |&(_, node): &(Fence, NodeId)| {
            let wanted = total < bytes;
            total += blocks[node].size;
            wanted
        };
        let keys: Vec<_> = keys.take_while(wanted).collect();
        keys.into_iter().map(|key| (key.1, self.remove(blocks, key))).collect()
    }
}
