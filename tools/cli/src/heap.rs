//! Heaps, as snapshots and replays describe them, and the rules for their names.

use anyhow::{Result, ensure};
use serde::{Deserialize, Serialize};

use crate::stats::Stats;

/// The name of the heap that `pool_malloc` uses.
pub const DEFAULT: &str = "default";
const MAX_NAME_BYTES: usize = 63;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Heap {
    pub name: String,
    /// A released heap's name may belong to a later heap too.
    pub released: bool,
    /// `limit_bytes` is the heap's own limit, not the device's.
    pub stats: Stats,
}

impl Heap {
    pub fn limit_bytes(&self) -> Option<u64> {
        Some(self.stats.limit_bytes).filter(|&limit| limit != u64::MAX)
    }

    /// Whether `pool_heap_get` would find this heap under `name`.
    pub fn answers_to(&self, name: &str) -> bool {
        !self.released && self.name == name
    }

    /// The name, marked if the heap is released.
    pub fn label(&self) -> String {
        printable(&self.name) + if self.released { " (released)" } else { "" }
    }
}

/// Accepts the names that `pool_heap_get` accepts.
pub fn check_name(name: &str) -> Result<()> {
    ensure!(
        (1..=MAX_NAME_BYTES).contains(&name.len()),
        "a heap's name must have 1 to {MAX_NAME_BYTES} bytes, not {}",
        name.len()
    );
    ensure!(
        !name.contains(char::is_control),
        "the heap's name {} has a control character",
        quoted(name)
    );
    Ok(())
}

/// The name that the library gives the heap of one of PyTorch's pools.
pub fn pool_name((first, second): (u64, u64)) -> String {
    format!("graph pool ({first}, {second})")
}

/// The id in such a name.
pub fn pool_id(name: &str) -> Option<(u64, u64)> {
    let (first, second) = name.strip_prefix("graph pool (")?.strip_suffix(')')?.split_once(", ")?;
    Some((first.parse().ok()?, second.parse().ok()?)).filter(|&id| pool_name(id) == name)
}

/// A name for use in a sentence.
pub fn quoted(name: &str) -> String {
    format!("\"{}\"", printable(name))
}

/// Escapes the characters that are invisible, or that would reorder the text around the name.
pub fn printable(name: &str) -> String {
    name.escape_debug().to_string().replace("\\'", "'").replace("\\\"", "\"")
}
