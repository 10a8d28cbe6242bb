//! Freed blocks that wait, unmerged and outside the bins, for more than their own stream.

use std::collections::BTreeMap;

use super::request::Space;
use super::warm::Release;
use crate::blocks::{Heap, NodeId, State};
use crate::fence::{Fence, TimelineId};
use crate::order;

/// Each block is filed under one fence that it still waits for.
type Queue = BTreeMap<(Fence, NodeId), Release>;

#[derive(Default)]
pub struct Parked {
    /// Those that wait only for streams, which is seldom long.
    brief: Queue,
    /// Those that wait for a living graph. They are looked at again only when it has ended.
    for_graphs: Queue,
    pub bytes: u64,
    /// Where the last bounded look at `brief` stopped.
    turn: TimelineId,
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

impl Parked {
    #[inline(always)]
    pub fn is_worth_polling(&self) -> bool {
        !self.brief.is_empty()
    }

    /// Frees a claimed node if it waits for nothing, and then gives the run that it has joined.
    pub fn park_or_free(
        &mut self,
        heap: &mut Heap,
        node: NodeId,
        mut release: Release,
    ) -> Option<NodeId> {
        release.waits.retain(|&fence| !order::is_complete(fence));
        let Some(&first) = release.waits.first() else {
            return Some(heap.free(node, release.home, release.merge()));
        };
        heap.set_aside(node, State::Parked);
        self.bytes += heap[node].size;
        let lives = |fence: &&Fence| release.captured && order::timeline(fence.timeline).is_graph();
        match release.waits.iter().find(lives) {
            Some(&graph) => self.for_graphs.insert((graph, node), release),
            None => self.brief.insert((first, node), release),
        };
        None
    }

    /// Up to `most` timelines that blocks wait for on recorded streams, each in its turn.
    pub fn next_brief(&mut self, most: usize) -> Vec<Fence> {
        let fences: Vec<_> = awaited(&self.brief, self.turn).take(most).collect();
        self.turn = fences.last().map_or(0, |fence| fence.timeline);
        fences
    }

    /// Every fence that stands between a block and its being ownerless, where no living graph does.
    pub fn all_fences(&self) -> impl Iterator<Item = Fence> {
        self.brief.values().flat_map(Release::fences)
    }

    pub fn waits_for_graphs(&self) -> bool {
        !self.for_graphs.is_empty()
    }

    pub fn bytes_for_graphs(&self, heap: &Heap) -> u64 {
        self.for_graphs.keys().map(|&(_, node)| heap[node].size).sum()
    }

    /// Moves on the blocks that waited for a graph which has ended.
    pub fn graph_ended(&mut self, heap: &mut Heap, timeline: TimelineId) {
        let range = (Fence { timeline, sequence: 0 }, 0)..=last_of(timeline);
        for key in self.for_graphs.range(range).map(|(&key, _)| key).collect::<Vec<_>>() {
            let release = self.remove(heap, key);
            self.park_or_free(heap, key.1, release);
        }
    }

    /// Moves on the blocks that waited for a timeline that has now `passed`. Says whether any of
    /// them now waits for another.
    pub fn advance(&mut self, heap: &mut Heap, passed: Fence) -> bool {
        let mut refiled = false;
        let range = (Fence { sequence: 0, ..passed }, 0)..=(passed, NodeId::MAX);
        while let Some((&key, _)) = self.brief.range(range.clone()).next() {
            let release = self.remove(heap, key);
            refiled |= self.park_or_free(heap, key.1, release).is_none();
        }
        refiled
    }

    fn remove(&mut self, heap: &mut Heap, key: (Fence, NodeId)) -> Release {
        self.bytes -= heap[key.1].size;
        heap.set_aside(key.1, State::Claimed);
        self.brief.remove(&key).or_else(|| self.for_graphs.remove(&key)).expect("it is parked")
    }

    /// Claims blocks of a space that wait only for streams, oldest first, up to about `bytes`.
    pub fn claim(&mut self, heap: &mut Heap, space: Space, bytes: u64) -> Vec<(NodeId, Release)> {
        let mut total = 0;
        let keys = self.brief.keys().copied().filter(|&(_, node)| heap[node].space == space.0);
        let wanted = |&(_, node): &(Fence, NodeId)| {
            let wanted = total < bytes;
            total += heap[node].size;
            wanted
        };
        let keys: Vec<_> = keys.take_while(wanted).collect();
        keys.into_iter().map(|key| (key.1, self.remove(heap, key))).collect()
    }
}
