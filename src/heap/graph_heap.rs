//! What makes a heap a graph heap: the timelines that own its captured memory.
//!
//! Memory is *captured* once a graph may use its address. Free, it belongs to a *keeper*: a timeline
//! of the heap's own that reads as a living graph's, so nothing moves or unmaps it. Live, it is bound
//! to one. Each keeper stands for those who may reuse its memory with no wait.

use super::id::HeapId;
use crate::blocks::Label;
use crate::driver::{Context, Stream};
use crate::fence::{Fence, TimelineId};
use crate::order::{self, Keeper, TimelineRef};

/// PyTorch's id of a graph pool or a `MemPool`.
pub type PoolId = [u64; 2];

/// Who may reuse a keeper's free memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ReusedBy {
    /// Tensors on this stream, in a capture or not. That is PyTorch's rule.
    Stream(Stream),
    /// One branch of a capture that may still be open.
    Branch {
        capture: u64,
        branch: TimelineId,
    },
    /// Nobody, until those of the heap's captures with an id up to this have ended.
    AfterCaptures(u64),
    Anyone,
}

impl ReusedBy {
    /// For a block that was live when a capture touched its heap.
    pub(super) fn of_live(label: &Label) -> Self {
        if label.is_tensor { Self::Stream(Stream::from_number(label.stream)) } else { Self::Anyone }
    }

    /// Whether it stands for captures, none of which is among the heap's `open` ones.
    pub fn is_over(self, open: &[u64]) -> bool {
        match self {
            Self::Branch { capture, .. } => !open.contains(&capture),
            Self::AfterCaptures(last) => open.iter().all(|&capture| capture > last),
            Self::Stream(_) | Self::Anyone => false,
        }
    }
}

/// A graph whose capture has touched the heap.
struct Graph {
    capture: u64,
    /// It is complete once the graph is gone.
    fence: Fence,
    /// The id of the heap's context at the time.
    context: u64,
}

/// What is left to do, with the heap unlocked, when its captured memory has become like any other.
pub enum Ended {
    /// No work is left on the memory of these keepers.
    Finished(Vec<Keeper>),
    /// It waits for `GraphHeap::earlier_work`.
    Unfenced,
}

#[derive(Default)]
pub struct GraphHeap {
    pub pool: Option<PoolId>,
    /// The heap in whose `with` one of its graphs was captured.
    pub sleeps_with: Option<HeapId>,
    /// What that was when it last fell asleep. A capture may have changed it since.
    pub slept_with: Option<HeapId>,
    /// One with no `ReusedBy` is spare.
    pub(super) keepers: Vec<(Option<ReusedBy>, Keeper)>,
    /// PyTorch counts its own.
    graphs: Vec<Graph>,
    /// A device fence that covers the earlier work on blocks which a capture has freed, and could
    /// record no event for. Until it is complete, captured memory serves only captures.
    pub earlier_work: Option<Fence>,
    /// Whether a capture has ever touched it. From then on no allocation is warm.
    pub is_touched: bool,
    /// Whether a branch's keeper has served a tensor, whose free records no event.
    pub has_shared_tensors: bool,
    /// Whether every live block is captured.
    pub is_all_captured: bool,
}

impl GraphHeap {
    pub fn new(pool: Option<PoolId>) -> Self {
        Self { pool, ..Self::default() }
    }

    /// Those from before a reset are of no more use.
    pub fn keeper(&self, reused_by: ReusedBy, context: &Context) -> Option<TimelineRef> {
        let is_it =
            |(key, keeper): &&(_, Keeper)| *key == Some(reused_by) && keeper.context.is(context);
        self.keepers.iter().find(is_it).map(|(_, keeper)| TimelineRef::clone(keeper))
    }

    /// The same, from a spare one or else from `new`, if there is none yet.
    pub fn find_or_add_keeper(
        &mut self,
        reused_by: ReusedBy,
        context: &Context,
        new: Option<Keeper>,
    ) -> Option<TimelineRef> {
        if self.keeper(reused_by, context).is_none() {
            match self
                .keepers
                .iter_mut()
                .find(|(key, keeper)| key.is_none() && keeper.context.is(context))
            {
                Some((spare, _)) => *spare = Some(reused_by),
                None => self.keepers.push((Some(reused_by), new?)),
            }
        }
        self.keeper(reused_by, context)
    }

    pub fn add_graph(&mut self, (capture, fence): (u64, Fence), context: &Context) {
        if !self.has_met(capture) {
            self.graphs.retain(|graph| !order::is_complete(graph.fence));
            self.graphs.push(Graph { capture, fence, context: context.id });
        }
    }

    /// A graph from before a reset can never run, but need not have been destroyed.
    pub(super) fn are_graphs_gone(&self, context: Option<&Context>) -> bool {
        let is_current = |graph: &&Graph| context.is_some_and(|it| it.id == graph.context);
        self.graphs.iter().filter(is_current).all(|graph| order::is_complete(graph.fence))
    }

    /// Gives up the keepers, once the graphs are gone. Those of tensors wait for a device fence.
    pub(super) fn end(&mut self) -> Ended {
        let keepers = std::mem::take(&mut self.keepers).into_iter();
        if !self.earlier_work.is_none_or(order::is_complete) {
            return Ended::Unfenced;
        }
        let has_tensors = |key| self.has_shared_tensors || matches!(key, Some(ReusedBy::Stream(_)));
        let finished = keepers.filter(|&(key, _)| !has_tensors(key));
        Ended::Finished(finished.map(|(_, keeper)| keeper).collect())
    }

    /// It may have forgotten a capture whose graph is gone.
    pub fn has_met(&self, capture: u64) -> bool {
        self.graphs.iter().rev().any(|graph| graph.capture == capture)
    }

    /// What the keepers stand for that would be over if no capture but the `open` ones were left.
    pub fn over_but_for(&self, open: &[u64]) -> Vec<ReusedBy> {
        self.keepers.iter().filter_map(|&(key, _)| key.filter(|key| key.is_over(open))).collect()
    }
}
