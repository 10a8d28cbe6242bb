//! What a caller asks for, and the space that serves it. These are values: they touch nothing.

use super::id::HeapId;
use crate::blocks::{ALIGNMENT, IN_VIEW, Node};
use crate::config::Settings;
use crate::config::units::{GIB, MIB};
use crate::driver::Stream;
use crate::fence::{NOBODY, TimelineId};

/// Requests up to this have pages of their own, so that a scalar cannot pin a large page.
const SMALL: u64 = MIB;
/// No device has this much, and sums of such sizes cannot overflow.
const ABSURD: u64 = 1 << 50;

/// The size of a slab for blocks that are smaller than that, but not small.
pub fn shared_slab(settings: &Settings) -> u64 {
    settings.page_size.unwrap_or(24 * MIB)
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Device,
    Managed,
    Fixed,
    Network,
}

impl Kind {
    /// As traces and snapshots spell it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Device => "device",
            Self::Managed => "managed",
            Self::Fixed => "fixed",
            Self::Network => "network",
        }
    }
}

#[derive(Clone, Copy, Debug)]
pub struct Options {
    /// A power of two, and at least 512.
    pub alignment: u64,
    pub tag: u64,
    pub kind: Kind,
    /// `POOL_FLAG_SYNC`.
    pub sync: bool,
    /// `POOL_FLAG_STREAM_BOUND`.
    pub bound: bool,
    /// Whether a capture on a full device may take what was freed before it under the same stream
    /// handle. That is PyTorch's rule: a capturing stream cannot be asked who it is.
    pub reuses_in_capture: bool,
    /// Whether a tensor is for a graph heap, and its stream captures. A registered stream is not asked.
    pub captures: bool,
    /// Whether PyTorch's statistics count the block.
    pub is_tensor: bool,
    pub device: Option<i32>,
    /// `None` is the default heap.
    pub heap: Option<HeapId>,
}

impl Options {
    pub const DEFAULT: Self = Self {
        alignment: ALIGNMENT,
        tag: 0,
        kind: Kind::Device,
        sync: false,
        bound: false,
        reuses_in_capture: false,
        captures: false,
        is_tensor: false,
        device: None,
        heap: None,
    };
    pub const SYNC: Self = Self { sync: true, ..Self::DEFAULT };
}

/// One of a heap's sets of regions, each for one kind and one class of sizes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Space(pub u8);

impl Space {
    pub const LARGE: Self = Self(0);
    pub const SMALL: Self = Self(1);
    pub const MANAGED_LARGE: Self = Self(2);
    pub const MANAGED_SMALL: Self = Self(3);
    pub const FIXED: Self = Self(4);
    pub const NETWORK: Self = Self(5);
    /// In the order that they give memory back: the small ones need theirs again soonest.
    pub const ALL: [Self; crate::blocks::SPACES] = [
        Self::FIXED,
        Self::NETWORK,
        Self::MANAGED_LARGE,
        Self::LARGE,
        Self::MANAGED_SMALL,
        Self::SMALL,
    ];

    /// The space that a node's bytes lie in.
    pub fn of(node: &Node) -> Self {
        if node.space == IN_VIEW { Self::LARGE } else { Self(node.space) }
    }

    pub fn kind(self) -> Kind {
        match self {
            Self::LARGE | Self::SMALL => Kind::Device,
            Self::FIXED => Kind::Fixed,
            Self::NETWORK => Kind::Network,
            _ => Kind::Managed,
        }
    }

    pub fn is_small(self) -> bool {
        matches!(self, Self::SMALL | Self::MANAGED_SMALL)
    }

    /// The space of the same kind for the other sizes.
    pub fn sibling(self) -> Option<Self> {
        matches!(self.kind(), Kind::Device | Kind::Managed).then_some(Self(self.0 ^ 1))
    }
}

/// How a block relates to the driver's allocations.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// Cut from pages or slabs that it shares with others.
    Shared,
    /// A whole slab, kept for reuse. An IPC handle names the start of an allocation, so a block
    /// from the middle of one would open, in another process, as somebody else's bytes.
    Whole,
    /// A slab of the very size requested, never reused, so that a sanitizer sees overruns.
    Exact,
}

#[derive(Clone, Copy, Debug)]
pub struct Request {
    pub requested: u64,
    pub size: u64,
    pub align: u64,
    pub space: Space,
    pub placement: Placement,
    /// Whose free blocks it may take without a wait, beside the ownerless ones.
    pub owner: TimelineId,
    /// The timeline that a stream-bound block returns to, or `NOBODY`.
    pub bound_to: TimelineId,
    pub stream: Stream,
    pub tag: u64,
    pub is_tensor: bool,
    pub heap: Option<HeapId>,
}

impl Request {
    #[inline(always)]
    pub fn new(
        requested: u64,
        stream: Stream,
        owner: TimelineId,
        options: &Options,
        settings: &Settings,
    ) -> Self {
        let size = requested.min(ABSURD).next_multiple_of(ALIGNMENT);
        let align = options.alignment.min(ABSURD);
        let small = u8::from(size + (align - ALIGNMENT) <= SMALL);
        let (space, placement) = match options.kind {
            Kind::Device if !settings.fixed => (Space(Space::LARGE.0 + small), Placement::Shared),
            Kind::Managed => (Space(Space::MANAGED_LARGE.0 + small), Placement::Shared),
            Kind::Network => (Space::NETWORK, Placement::Whole),
            _ => (Space::FIXED, Placement::Whole),
        };
        let placement = if settings.sanitize { Placement::Exact } else { placement };
        let bound_to = if options.bound { owner } else { NOBODY };
        let Options { tag, is_tensor, heap, .. } = *options;
        Self {
            requested,
            size,
            align,
            space,
            placement,
            owner,
            bound_to,
            stream,
            tag,
            is_tensor,
            heap,
        }
    }

    /// Enough for the block wherever it starts.
    #[inline(always)]
    pub fn padded(&self) -> u64 {
        self.size + (self.align - ALIGNMENT)
    }

    /// The size of a new slab for a `Whole` block: the driver rounds large ones up anyway.
    pub fn whole(&self) -> u64 {
        let is_rounded = self.size > SMALL || self.space == Space::NETWORK;
        if is_rounded { self.size.next_multiple_of(2 * MIB) } else { self.size }
    }

    /// The largest cached slab that a `Whole` block may take.
    pub fn largest_whole(&self) -> u64 {
        self.whole() + (self.size / 4).min(GIB)
    }
}
