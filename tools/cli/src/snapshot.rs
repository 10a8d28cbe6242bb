//! The JSON that `pool_snapshot` writes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

use crate::heap::{self, Heap};
use crate::stats::Stats;

const FORMAT: &str = "vmmpool-snapshot";
const VERSION: u64 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Snapshot {
    /// By variable name.
    pub settings: BTreeMap<String, String>,
    pub failure: Option<Failure>,
    pub devices: Vec<Device>,
}

/// The request that could not be served.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Failure {
    pub device: u32,
    pub requested_bytes: u64,
    pub message: String,
    /// The name of the heap that was asked.
    #[serde(default = "default_heap_name")]
    pub heap: String,
}

fn default_heap_name() -> String {
    heap::DEFAULT.into()
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Device {
    pub device: u32,
    pub backend: String,
    pub page_bytes: u64,
    pub total_bytes: u64,
    /// What the driver had left. Unknown where asking would have created a context.
    pub device_free_bytes: Option<u64>,
    pub stats: Stats,
    /// The default heap is first. [`Snapshot::parse`] supplies it for a file that lists no heap.
    #[serde(default)]
    pub heaps: Vec<Heap>,
    pub regions: Vec<Region>,
}

/// A reservation or a slab, filled exactly by its ranges.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Region {
    pub address: u64,
    pub bytes: u64,
    pub kind: String,
    /// `None` for a slab.
    pub page_bytes: Option<u64>,
    /// An index into [`Device::heaps`].
    #[serde(default)]
    pub heap: usize,
    pub ranges: Vec<Range>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Range {
    pub state: State,
    pub address: u64,
    pub bytes: u64,
    pub requested_bytes: Option<u64>,
    pub stream: Option<u64>,
    pub tag: Option<u64>,
    pub age_ns: Option<u64>,
    /// A free range whose work the host has not yet seen finish.
    #[serde(default)]
    pub busy: bool,
    /// The part of it that has no memory until a wake.
    #[serde(default)]
    pub sleeping_bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Live,
    Free,
    Pending,
    Retiring,
    Unmapped,
    /// No file has this. It is for drawing the sleeping part of a block.
    #[serde(skip)]
    Asleep,
}

/// The rounded bytes of the live blocks that need memory now.
pub fn awake_bytes(stats: &Stats) -> u64 {
    stats.used_bytes.saturating_sub(stats.sleeping_bytes)
}

impl Snapshot {
    pub fn parse(json: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        struct Header {
            format: Option<String>,
            version: Option<serde_json::Value>,
        }
        let header: Header = serde_json::from_slice(json).context("this is not valid JSON")?;
        ensure!(header.format.as_deref() == Some(FORMAT), "this JSON is not a pool snapshot");
        ensure!(
            header.version == Some(VERSION.into()),
            "this vmmpool reads only version {VERSION} of the snapshot format"
        );
        let mut snapshot: Self = serde_json::from_slice(json).context("the snapshot is damaged")?;
        for device in &mut snapshot.devices {
            if device.heaps.is_empty() {
                let stats = Stats { limit_bytes: u64::MAX, ..device.stats };
                device.heaps.push(Heap { name: default_heap_name(), released: false, stats });
            }
            device.check().with_context(|| format!("device {}", device.device))?;
        }
        Ok(snapshot)
    }
}

impl Device {
    fn check(&self) -> Result<()> {
        let bytes: u128 = self.ranges().map(|(range, _)| u128::from(range.bytes)).sum();
        ensure!(bytes <= 1 << 60, "a device's ranges may add up to at most 2^60 bytes");
        for Region { address, heap, .. } in &self.regions {
            ensure!(
                *heap < self.heaps.len(),
                "the region at {address} belongs to heap {heap}, which \"heaps\" does not list"
            );
        }
        self.heaps.iter().try_for_each(|heap| heap::check_name(&heap.name))
    }

    pub fn has_named_heaps(&self) -> bool {
        self.heaps.len() > 1
    }

    /// Each range, with the index of its heap.
    pub fn ranges(&self) -> impl Iterator<Item = (&Range, usize)> {
        self.regions
            .iter()
            .flat_map(|region| region.ranges.iter().map(|range| (range, region.heap)))
    }

    /// What the pool holds, plus what the device has free.
    pub fn available_bytes(&self) -> u64 {
        let free = self.device_free_bytes.unwrap_or(u64::MAX);
        free.saturating_add(self.stats.held_bytes).min(self.total_bytes)
    }

    /// The heap of that name, if its own limit explains why it has just refused a request.
    pub fn limiting_heap(&self, name: &str, request_bytes: u64) -> Option<&Heap> {
        let heap = self.heaps.iter().find(|heap| heap.answers_to(name))?;
        let limit = heap.limit_bytes()?;
        if awake_bytes(&heap.stats).saturating_add(request_bytes) > limit {
            return Some(heap);
        }
        // Holes and whole pages can take a heap to its limit too. The limit is then the cause if
        // the device would have let the heap have more.
        let after_growing =
            heap.stats.held_bytes.saturating_add(request_bytes).saturating_add(self.page_bytes);
        let in_use = |stats: &Stats| awake_bytes(stats).saturating_add(stats.pending_bytes);
        let others = in_use(&self.stats).saturating_sub(in_use(&heap.stats));
        let room = self.available_bytes().min(self.stats.limit_bytes).saturating_sub(others);
        (after_growing > limit && limit < room).then_some(heap)
    }
}
