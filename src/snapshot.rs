//! The devices as JSON, for `pool_snapshot` and `VMMPOOL_OOM_SNAPSHOT`. docs/formats.md has the format.
//!
//! It changes nothing, and reads a copy of each device's address map. Invariant: within a version of the
//! format, fields are only added.

use std::fmt::{self, Display, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use crate::abi::pool_stats_t;
use crate::blocks::{Node, State};
use crate::config::units::{Shown, Size};
use crate::config::{Settings, When};
use crate::device::{AddressMap, Device, HeapSummary, Region};
use crate::driver::Stream;
use crate::error::{Error, Result};
use crate::heap::Heap;
use crate::log::log;
use crate::order;
use crate::output::Output;

/// Writes a JSON object. Each value is already JSON.
macro_rules! object {
    ($($name:ident: $value:expr),+ $(,)?) => {
        format!("{{{}}}", [$(format!("\"{}\":{}", stringify!($name), $value)),+].join(","))
    };
}

pub fn of_devices(settings: &Settings, devices: &[&Device]) -> Result<String> {
    document(settings, devices, None)
}

/// Those that have been asked for memory.
pub fn devices_in_use(devices: &[Device]) -> Vec<&Device> {
    let is_in_use = |device: &&Device| {
        let counts = device.counts();
        counts.allocations + counts.failures > 0
    };
    devices.iter().filter(is_in_use).collect()
}

/// Saves the process's first out-of-memory error, if a setting asks for that.
#[cold]
pub fn out_of_memory(
    settings: &Settings,
    devices: &[Device],
    heap: &Heap,
    size: u64,
    error: &Error,
) {
    static SAVED: AtomicBool = AtomicBool::new(false);
    let Some(path) = &settings.oom_snapshot else { return };
    if SAVED.swap(true, Ordering::Relaxed) {
        return;
    }
    let failure = object! {
        device: heap.device,
        heap: Text(heap.id_and_name().1),
        requested_bytes: size,
        message: Text(error),
    };
    match document(settings, &devices_in_use(devices), Some(failure)) {
        Ok(json) => _ = Output::create("VMMPOOL_OOM_SNAPSHOT", path).map(|mut to| to.append(&json)),
        Err(error) => log!(warn, "no snapshot: {error}"),
    }
}

fn document(in_force: &Settings, devices: &[&Device], failure: Option<String>) -> Result<String> {
    let devices = devices.iter().map(|each| Ok(device(each.number, &each.address_map()?)));
    let json = object! {
        format: Text("vmmpool-snapshot"),
        version: 1,
        library: Text(env!("CARGO_PKG_VERSION")),
        settings: settings(in_force),
        failure: or_null(failure),
        devices: list(devices.collect::<Result<Vec<_>>>()?),
    };
    Ok(json + "\n")
}

fn device(number: i32, map: &AddressMap) -> String {
    object! {
        device: number,
        backend: Text(if map.on_pages { "pages" } else { "slabs" }),
        page_bytes: map.page_bytes,
        total_bytes: map.total_bytes,
        device_free_bytes: or_null(map.device_free_bytes),
        stats: stats(&map.stats),
        heaps: list(map.heaps.iter().map(heap)),
        regions: list(map.regions.iter().map(|each| region(each, map))),
    }
}

fn heap(heap: &HeapSummary) -> String {
    object! { name: Text(&heap.name), released: heap.is_released, stats: stats(&heap.stats) }
}

fn region(region: &Region, map: &AddressMap) -> String {
    let with_sleep = |node: &Node| {
        let mut object = range(node, map.now_ns);
        if let Some(bytes) = map.sleeping.get(&node.address) {
            object.insert_str(object.len() - 1, &format!(",\"sleeping_bytes\":{bytes}"));
        }
        object
    };
    object! {
        address: region.nodes[0].address,
        bytes: region.nodes.iter().map(|node| node.size).sum::<u64>(),
        heap: region.heap,
        kind: Text(region.kind.name()),
        page_bytes: or_null(region.page_bytes),
        ranges: list(region.nodes.iter().map(with_sleep)),
    }
}

fn range(node: &Node, now_ns: u64) -> String {
    let (address, bytes) = (node.address, node.size);
    let state = match node.state {
        State::Live => {
            let label = node.label();
            return object! {
                state: Text("live"),
                address: address,
                bytes: bytes,
                id: label.id,
                requested_bytes: label.requested,
                stream: if label.stream == Stream::LEGACY.number() { 0 } else { label.stream },
                tag: label.tag,
                age_ns: now_ns.saturating_sub(label.born_ns),
            };
        }
        State::Free => {
            let fence = node.fence();
            return object! {
                state: Text("free"),
                address: address,
                bytes: bytes,
                owner: or_null((!fence.is_done()).then_some(fence.timeline)),
                busy: !order::is_complete(fence),
            };
        }
        State::Pending | State::Claimed => "pending",
        State::Retiring => "retiring",
        // Bytes on loan to a view are listed there, so that each is counted once.
        State::Hole | State::Lent | State::Asleep | State::Unused => "unmapped",
    };
    object! { state: Text(state), address: address, bytes: bytes }
}

fn stats(stats: &pool_stats_t) -> String {
    format!("{{{}}}", stats.fields().map(|(name, value)| format!("\"{name}\":{value}")).join(","))
}

fn settings(settings: &Settings) -> String {
    let Settings {
        page_size,
        reservation_size,
        preallocate,
        limit,
        max_idle,
        headroom,
        idle_timeout,
        remap,
        stream_waits,
        fixed,
        pool_malloc,
        sanitize,
        log,
        trace,
        oom_snapshot,
    } = settings;
    let or = |value: Option<String>, unset: &str| Text(value.unwrap_or_else(|| unset.into()));
    let size = |size: &Option<Size>| {
        size.map(|size| match size {
            Size::Bytes(bytes) => Shown(bytes).to_string(),
            Size::Percent(percent) => format!("{percent}%"),
        })
    };
    let when = |when: &When| Text(format!("{when:?}").to_lowercase());
    let switch = |on: &bool| Text(if *on { "on" } else { "off" });
    object! {
        VMMPOOL_PAGE_SIZE: or(size(&page_size.map(Size::Bytes)), "default"),
        VMMPOOL_RESERVATION_SIZE: or(size(reservation_size), "default"),
        VMMPOOL_PREALLOCATE: or(size(preallocate), "none"),
        VMMPOOL_LIMIT: or(size(limit), "none"),
        VMMPOOL_MAX_IDLE: or(size(max_idle), "none"),
        VMMPOOL_HEADROOM: or(size(headroom), "none"),
        VMMPOOL_IDLE_TIMEOUT: or(idle_timeout.map(|time| format!("{time:?}")), "none"),
        VMMPOOL_REMAP: when(remap),
        VMMPOOL_STREAM_WAITS: when(stream_waits),
        VMMPOOL_FIXED: switch(fixed),
        VMMPOOL_POOL_MALLOC: switch(pool_malloc),
        VMMPOOL_SANITIZE: switch(sanitize),
        VMMPOOL_LOG: or(log.as_ref().map(ToString::to_string), "off"),
        VMMPOOL_TRACE: or(trace.as_ref().map(|path| path.display().to_string()), "none"),
        VMMPOOL_OOM_SNAPSHOT: or(oom_snapshot.as_ref().map(|path| path.display().to_string()), "none"),
    }
}

/// One item a line, which suits grep and diff.
fn list(items: impl IntoIterator<Item = String>) -> String {
    format!("[\n{}]", items.into_iter().collect::<Vec<_>>().join(",\n"))
}

fn or_null(value: Option<impl Display>) -> String {
    value.map_or("null".into(), |value| value.to_string())
}

/// A JSON string.
struct Text<T>(T);

impl<T: Display> Display for Text<T> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_char('"')?;
        for c in self.0.to_string().chars() {
            match c {
                '"' | '\\' | '\0'..'\x20' => write!(f, "\\u{:04x}", u32::from(c))?,
                _ => f.write_char(c)?,
            }
        }
        f.write_char('"')
    }
}
