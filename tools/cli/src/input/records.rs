//! The parts of PyTorch's memory snapshot that the command uses, whatever encoded them.

use std::rc::Rc;

use serde::Deserialize;

/// PyTorch's id of a graph's pool or of a `MemPool`.
pub type PoolId = (u64, u64);

#[derive(Default, Deserialize)]
#[serde(expecting = "a dict with segments and device_traces")]
pub struct Snapshot {
    pub segments: Vec<Segment>,
    #[serde(default)]
    pub device_traces: Vec<Vec<Entry>>,
    #[serde(default)]
    pub allocator_settings: Settings,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub struct Settings {
    #[serde(rename = "PYTORCH_CUDA_ALLOC_CONF", deserialize_with = "super::lossy::string")]
    pub conf: String,
    /// `None` in a snapshot that is older than its settings.
    pub expandable_segments: Option<bool>,
}

#[derive(Deserialize)]
pub struct Segment {
    #[serde(default)]
    pub device: usize,
    pub address: u64,
    pub total_size: u64,
    #[serde(default)]
    pub stream: u64,
    #[serde(default)]
    pub segment_pool_id: PoolId,
    #[serde(default)]
    pub is_expandable: bool,
    pub blocks: Vec<SegmentBlock>,
}

#[derive(Deserialize)]
pub struct SegmentBlock {
    pub size: u64,
    pub requested_size: Option<u64>,
    pub state: String,
    #[serde(default)]
    pub frames: Frames,
}

/// One entry of a device's history.
#[derive(Deserialize)]
pub struct Entry {
    pub action: Action,
    pub addr: Option<u64>,
    pub size: u64,
    #[serde(default)]
    pub stream: u64,
    /// Only newer versions of PyTorch write it.
    pub pool_id: Option<PoolId>,
    pub device_free: Option<u64>,
    #[serde(default)]
    pub frames: Frames,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum Action {
    Allocate,
    FreeRequested,
    FreeCompleted,
    SegmentAllocate,
    SegmentFree,
    SegmentMap,
    SegmentUnmap,
    OutOfMemory,
    #[default]
    Other,
}

impl From<String> for Action {
    fn from(name: String) -> Self {
        match name.as_str() {
            "alloc" => Self::Allocate,
            "free_requested" => Self::FreeRequested,
            "free_completed" => Self::FreeCompleted,
            "segment_alloc" => Self::SegmentAllocate,
            "segment_free" => Self::SegmentFree,
            "segment_map" => Self::SegmentMap,
            "segment_unmap" => Self::SegmentUnmap,
            "oom" => Self::OutOfMemory,
            _ => Self::Other,
        }
    }
}

impl Action {
    pub fn frees(self) -> bool {
        matches!(self, Self::FreeRequested | Self::FreeCompleted)
    }
}

/// A stack, innermost call first, each as `file:line name`. It is shared by all the entries that
/// have it, because stacks are most of a snapshot.
#[derive(Clone, Default)]
pub struct Frames(pub Option<Rc<[Rc<str>]>>);
