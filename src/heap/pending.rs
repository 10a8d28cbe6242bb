//! Freed blocks that wait, unmerged and outside the bins, for more than their own stream.
//!
//! It owns the queues of such blocks, and reads their fences without calling the driver. Invariant:
//! each is filed under one fence that it still waits for, and its node's state is `Pending`.

use std::collections::{BTreeMap, VecDeque};

use super::request::Space;
use super::shared::{FinishedTensor, FinishedTensors};
use super::uses::FreeFences;
use crate::blocks::{Blocks, Label, Merge, NodeId, State};
use crate::fence::{Fence, TimelineId};
use crate::hash::Map;
use crate::order;

/// Queues that stay when they are empty, so that a few streams' blocks come and go at no cost.
const KEPT_QUEUES: usize = 8;

/// It is small and owns nothing, since most blocks wait for one fence alone.
#[derive(Clone, Copy)]
struct Waiting {
    /// Of the fence that it is filed under.
    sequence: u64,
    node: NodeId,
    own: Fence,
    captured: bool,
    is_tensor: bool,
}

impl Waiting {
    fn fences(self, others: Vec<Fence>) -> FreeFences {
        let Self { own, captured, is_tensor, .. } = self;
        FreeFences { own, others, captured, is_tensor, ..FreeFences::default() }
    }
}

/// The blocks that are filed under one stream's fences, oldest first.
struct Queue {
    timeline: TimelineId,
    blocks: VecDeque<Waiting>,
}

impl Queue {
    fn fence_of(&self, waiting: &Waiting) -> Fence {
        Fence { timeline: self.timeline, sequence: waiting.sequence }
    }
}

pub struct PendingFrees {
    /// Those that wait only for streams, which is seldom long. By timeline.
    for_streams: Vec<Queue>,
    /// The blocks in those queues.
    queued: usize,
    /// What such a block waits for after the fence that it is filed under, if anything.
    later: Map<NodeId, Vec<Fence>>,
    /// Those that wait for a living graph. They are looked at again only when it has ended.
    for_graphs: BTreeMap<(Fence, NodeId), FreeFences>,
    pub bytes: u64,
    /// Where the last bounded walk over `for_streams` stopped.
    turn: TimelineId,
    finished_tensors: &'static FinishedTensors,
}

impl PendingFrees {
    pub fn new(finished_tensors: &'static FinishedTensors) -> Self {
        let (for_streams, later, for_graphs) = Default::default();
        Self { for_streams, queued: 0, later, for_graphs, bytes: 0, turn: 0, finished_tensors }
    }

    #[inline(always)]
    pub fn waits_for_streams(&self) -> bool {
        self.queued > 0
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
        if fences.others.is_empty() {
            return Some(self.finish(blocks, node, &fences, (fences.own, fences.merge())));
        }
        self.set_aside(blocks, node);
        let lives = |fence: &&Fence| fences.captured && order::timeline(fence.timeline).is_graph();
        match fences.others.iter().find(lives) {
            Some(&graph) => _ = self.for_graphs.insert((graph, node), fences),
            None => {
                let FreeFences { own, mut others, captured, is_tensor, .. } = fences;
                let Fence { timeline, sequence } = others.remove(0);
                self.file(timeline, Waiting { sequence, node, own, captured, is_tensor });
                if !others.is_empty() {
                    self.later.insert(node, others);
                }
            }
        }
        None
    }

    /// The same for a tensor outside captures, which waits for `first` and for `others`.
    #[inline(always)]
    pub fn free_or_queue_tensor(
        &mut self,
        blocks: &mut Blocks,
        node: NodeId,
        own: Fence,
        first: Fence,
        mut others: Vec<Fence>,
    ) -> Option<NodeId> {
        let Fence { timeline, sequence } = first;
        let waiting = Waiting { sequence, node, own, captured: false, is_tensor: true };
        if !others.is_empty() || order::is_complete(first) {
            others.insert(0, first);
            return self.free_or_queue(blocks, node, waiting.fences(others));
        }
        self.set_aside(blocks, node);
        self.file(timeline, waiting);
        None
    }

    #[inline(always)]
    fn set_aside(&mut self, blocks: &mut Blocks, node: NodeId) {
        blocks.set_aside(node, State::Pending);
        self.bytes += blocks[node].size;
    }

    #[inline(always)]
    fn take_back(&mut self, blocks: &mut Blocks, node: NodeId) {
        self.bytes -= blocks[node].size;
        blocks.set_aside(node, State::Claimed);
    }

    #[inline(always)]
    fn position(&self, timeline: TimelineId) -> Result<usize, usize> {
        self.for_streams.binary_search_by_key(&timeline, |queue| queue.timeline)
    }

    #[inline(always)]
    fn file(&mut self, timeline: TimelineId, waiting: Waiting) {
        let at = self.position(timeline).unwrap_or_else(|at| {
            self.for_streams.insert(at, Queue { timeline, blocks: VecDeque::new() });
            at
        });
        let queue = &mut self.for_streams[at].blocks;
        if queue.back().is_none_or(|newest| newest.sequence <= waiting.sequence) {
            queue.push_back(waiting);
        } else {
            queue.insert(queue.partition_point(|each| each.sequence <= waiting.sequence), waiting);
        }
        self.queued += 1;
    }

    /// Claims a block that has left its queue, and gives what it still waits for.
    #[inline(always)]
    fn unfile(&mut self, blocks: &mut Blocks, waiting: Waiting) -> FreeFences {
        self.queued -= 1;
        self.take_back(blocks, waiting.node);
        let later = if self.later.is_empty() { None } else { self.later.remove(&waiting.node) };
        waiting.fences(later.unwrap_or_default())
    }

    /// Ends a claimed node's wait, and frees it under a fence that covers what it waited for.
    pub fn finish(
        &self,
        blocks: &mut Blocks,
        node: NodeId,
        waited_for: &FreeFences,
        (fence, merge): (Fence, Merge),
    ) -> NodeId {
        if waited_for.is_tensor {
            let (address, label) = (blocks[node].address, blocks[node].label());
            self.finished_tensors.add(FinishedTensor { address, label, was_lost: false });
        }
        blocks.free(node, fence, merge)
    }

    /// The latest fences of as many of the streams that blocks wait for as `out` takes, each in its turn.
    #[inline(always)]
    pub fn next_streams<'a>(&mut self, out: &'a mut [Fence]) -> &'a mut [Fence] {
        let (earlier, next) = (self.for_streams)
            .split_at(self.for_streams.partition_point(|queue| queue.timeline <= self.turn));
        let latest = |queue: &Queue| Some(queue.fence_of(queue.blocks.back()?));
        let mut count = 0;
        self.turn = 0;
        for fence in next.iter().chain(earlier).filter_map(latest).take(out.len()) {
            (out[count], self.turn) = (fence, fence.timeline);
            count += 1;
        }
        &mut out[..count]
    }

    fn waiting(&self) -> impl Iterator<Item = (Fence, &Waiting)> {
        let queues = self.for_streams.iter();
        queues.flat_map(|queue| queue.blocks.iter().map(|each| (queue.fence_of(each), each)))
    }

    /// Every fence that stands between a block and its being ownerless, where no living graph does.
    pub fn all_fences(&self) -> impl Iterator<Item = Fence> {
        let filed = self.waiting().flat_map(|(first, waiting)| [first, waiting.own]);
        filed.chain(self.later.values().flatten().copied())
    }

    pub fn bytes_for_graphs(&self, blocks: &Blocks) -> u64 {
        self.for_graphs.keys().map(|&(_, node)| blocks[node].size).sum()
    }

    /// The address and label of each tensor that waits.
    pub fn tensors(&self, blocks: &Blocks) -> impl Iterator<Item = (u64, Label)> {
        let for_streams = self.waiting().map(|(_, waiting)| (waiting.node, waiting.is_tensor));
        let for_graphs =
            self.for_graphs.iter().map(|(&(_, node), fences)| (node, fences.is_tensor));
        let tensors = for_streams.chain(for_graphs).filter(|&(_, is_tensor)| is_tensor);
        tensors.map(|(node, _)| (blocks[node].address, blocks[node].label()))
    }

    /// Moves on the blocks that waited for a graph which has ended.
    pub fn graph_ended(&mut self, blocks: &mut Blocks, timeline: TimelineId) {
        let at = |sequence, node| (Fence { timeline, sequence }, node);
        let range = at(0, 0)..=at(u64::MAX, NodeId::MAX);
        for key in self.for_graphs.range(range).map(|(&key, _)| key).collect::<Vec<_>>() {
            let fences = self.for_graphs.remove(&key).expect("it was just found");
            self.take_back(blocks, key.1);
            self.free_or_queue(blocks, key.1, fences);
        }
    }

    /// Moves on the blocks that waited for a timeline that has now `passed`. Says whether any of
    /// them now waits for another.
    pub fn advance(&mut self, blocks: &mut Blocks, passed: Fence) -> bool {
        let mut refiled = false;
        // Filing a block again may add a queue, so this one is found anew each time.
        while let Ok(at) = self.position(passed.timeline)
            && let queue = &mut self.for_streams[at].blocks
            && let Some(&waiting) =
                queue.front().filter(|oldest| oldest.sequence <= passed.sequence)
        {
            queue.pop_front();
            if queue.is_empty() && self.for_streams.len() > KEPT_QUEUES {
                self.for_streams.remove(at);
            }
            let fences = self.unfile(blocks, waiting);
            refiled |= self.free_or_queue(blocks, waiting.node, fences).is_none();
        }
        refiled
    }

    /// Claims blocks of a space that wait only for streams, oldest first, up to about `bytes`.
    pub fn claim(
        &mut self,
        blocks: &mut Blocks,
        space: Space,
        bytes: u64,
    ) -> Vec<(NodeId, FreeFences)> {
        let (mut total, mut claimed) = (0, Vec::new());
        for Queue { timeline, blocks: queue } in &mut self.for_streams {
            queue.retain(|&waiting| {
                let node = &blocks[waiting.node];
                let is_wanted = total < bytes && Space::of(node) == space;
                if is_wanted {
                    total += node.size;
                    claimed.push((*timeline, waiting));
                }
                !is_wanted
            });
        }
        self.for_streams.retain(|queue| !queue.blocks.is_empty());
        let unfile = |(timeline, waiting): (TimelineId, Waiting)| {
            let mut fences = self.unfile(blocks, waiting);
            fences.others.insert(0, Fence { timeline, sequence: waiting.sequence });
            (waiting.node, fences)
        };
        claimed.into_iter().map(unfile).collect()
    }
}
