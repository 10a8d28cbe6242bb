//! Who else uses a block, and so what its free must wait for. These are values: they hold no lock.

use std::sync::Arc;

use super::export::Export;
use crate::blocks::{Merge, NodeId};
use crate::driver::{Context, Stream};
use crate::error::Result;
use crate::fence::Fence;
use crate::order::{ResolvedStream, TimelineRef};

/// A stream from `pool_record_stream`.
#[derive(Clone)]
pub struct RecordedStream {
    pub stream: Stream,
    pub context: &'static Context,
    /// Unknown if the stream was capturing.
    pub timeline: Option<TimelineRef>,
}

impl RecordedStream {
    /// `None` if it is a peer's default stream, and went with its context.
    pub fn resolve(&self) -> Result<Option<ResolvedStream>> {
        let lives = !self.stream.is_default() || self.context.is_alive()?;
        let resolve =
            || ResolvedStream::recorded(self.stream, self.context, self.timeline.as_ref());
        lives.then(resolve).transpose()
    }
}

/// What uses a live block, beside the stream that will free it. Most blocks have nothing here.
#[derive(Clone, Default)]
pub struct BlockUses {
    pub streams: Vec<RecordedStream>,
    /// The captures that use it, and the fences of their graphs.
    pub graphs: Vec<(u64, Fence)>,
    /// The capture that it was allocated in.
    pub allocated_in: Option<u64>,
    pub export: Option<Arc<Export>>,
}

/// Bits that stand for tensors' recorded streams, which PyTorch's layer names at the free. By node.
#[derive(Default)]
pub struct Marks(Vec<u64>);

impl Marks {
    #[inline(always)]
    pub fn of(&self, node: NodeId) -> u64 {
        self.0.get(node as usize).copied().unwrap_or(0)
    }

    #[inline(always)]
    pub fn add(&mut self, node: NodeId, marks: u64) {
        if self.0.len() <= node as usize {
            self.0.resize(node as usize + 1, 0);
        }
        self.0[node as usize] |= marks;
    }

    #[inline(always)]
    pub fn clear(&mut self, node: NodeId) {
        if let Some(marks) = self.0.get_mut(node as usize) {
            *marks = 0;
        }
    }
}

/// When a freed block may be used again.
#[derive(Clone)]
pub struct FreeFences {
    /// The fence of the stream that freed it, and that it returns to.
    pub own: Fence,
    /// Until these are complete nobody gets the block.
    pub others: Vec<Fence>,
    /// Whether a capture or another process is involved, so that these fences may take for ever.
    pub captured: bool,
    /// The devices of the streams that a capture has kept from taking an event.
    pub devices_to_fence: Vec<i32>,
    /// Whether it is a tensor, so that the end of its wait is reported. Its node still has its label.
    pub is_tensor: bool,
}

impl Default for FreeFences {
    fn default() -> Self {
        let (others, devices_to_fence) = (Vec::new(), Vec::new());
        Self { own: Fence::DONE, others, captured: false, devices_to_fence, is_tensor: false }
    }
}

impl FreeFences {
    pub fn all(&self) -> impl Iterator<Item = Fence> {
        self.others.iter().copied().chain([self.own])
    }

    /// A graph must not keep its free neighbours for as long as it lives.
    pub fn merge(&self) -> Merge {
        if self.captured { Merge::Equals } else { Merge::Freely }
    }
}
