//! The JSON that `pool_snapshot` writes.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};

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
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Live,
    Free,
    Pending,
    Retiring,
    Unmapped,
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
        let snapshot: Self = serde_json::from_slice(json).context("the snapshot is damaged")?;
        for device in &snapshot.devices {
            let ranges = device.regions.iter().flat_map(|region| &region.ranges);
            let bytes: u128 = ranges.map(|range| u128::from(range.bytes)).sum();
            ensure!(bytes <= 1 << 60, "a device's ranges may add up to at most 2^60 bytes");
        }
        Ok(snapshot)
    }
}
