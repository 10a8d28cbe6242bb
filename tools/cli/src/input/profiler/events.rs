//! Decodes `traceEvents`, keeping only what tells of memory.

use std::fmt;

use foldhash::HashMap;
use serde::de::{Error, SeqAccess, Visitor};
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::spans::Span;
use crate::input::lossy::Lossy;
use crate::input::records::Frames;
use crate::input::stacks::Stacks;
use crate::progress::Counter;

/// PyTorch's number for the device type.
const CUDA: i64 = 1;

#[derive(Default)]
pub struct Events {
    pub memory: Vec<Memory>,
    pub spans: Vec<Span>,
    /// When each step began.
    pub steps: Vec<f64>,
    pub stacks: Stacks,
}

pub struct Memory {
    pub time: f64,
    pub thread: usize,
    pub device: u32,
    pub change: Change,
    pub bytes: u64,
    /// The allocator's totals after the event.
    pub total_allocated: Option<u64>,
    pub total_reserved: Option<u64>,
    pub frames: Frames,
}

/// What happened, and at which address.
#[derive(Clone, Copy)]
pub enum Change {
    Allocate(u64),
    Free(u64),
    Refuse,
}

impl Memory {
    pub fn allocated_before(&self) -> Option<u64> {
        self.total_allocated.map(|after| match self.change {
            Change::Allocate(_) => after.saturating_sub(self.bytes),
            Change::Free(_) => after.saturating_add(self.bytes),
            Change::Refuse => after,
        })
    }
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Event<'a> {
    #[serde(borrow)]
    name: Lossy<'a>,
    #[serde(borrow)]
    cat: Lossy<'a>,
    /// A number, or a string in older versions.
    tid: Value,
    ts: Option<f64>,
    dur: Option<f64>,
    args: Option<Arguments>,
}

#[derive(Default, Deserialize)]
struct Arguments {
    #[serde(rename = "Device Type")]
    device_type: Option<i64>,
    #[serde(rename = "Device Id")]
    device: Option<i64>,
    #[serde(rename = "Addr")]
    address: Option<i128>,
    /// Negative for a free.
    #[serde(rename = "Bytes")]
    bytes: Option<i64>,
    #[serde(rename = "Total Allocated")]
    total_allocated: Option<u64>,
    #[serde(rename = "Total Reserved")]
    total_reserved: Option<u64>,
}

impl Event<'_> {
    /// The error is the name of a field that is missing.
    fn memory(self, thread: usize) -> Result<Option<Memory>, &'static str> {
        let args = self.args.unwrap_or_default();
        let bytes = args.bytes.ok_or("Bytes")?;
        if args.device_type.ok_or("Device Type")? != CUDA || bytes == 0 {
            return Ok(None);
        }
        let address = args.address.map(|address| address as u64).ok_or("Addr");
        Ok(Some(Memory {
            time: self.ts.ok_or("ts")?,
            thread,
            device: args.device.and_then(|device| device.try_into().ok()).ok_or("Device Id")?,
            change: match &*self.name.0 {
                "[OutOfMemory]" => Change::Refuse,
                _ if bytes < 0 => Change::Free(address?),
                _ => Change::Allocate(address?),
            },
            bytes: bytes.unsigned_abs(),
            total_allocated: args.total_allocated,
            total_reserved: args.total_reserved,
            frames: Frames::default(),
        }))
    }
}

impl<'de> Deserialize<'de> for Events {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_seq(Self::default())
    }
}

impl<'de> Visitor<'de> for Events {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of events")
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut list: A) -> Result<Self, A::Error> {
        let (mut threads, mut counter) = (HashMap::default(), Counter::new("events"));
        while let Some(mut event) = list.next_element::<Event>()? {
            counter.tick();
            let next_thread = threads.len();
            let thread = *threads.entry(event.tid.take()).or_insert(next_thread);
            let (name, category) = (&*event.name.0, &*event.cat.0);
            if matches!(name, "[memory]" | "[OutOfMemory]") {
                self.memory.extend(event.memory(thread).map_err(A::Error::missing_field)?);
            } else if let (Some(start), Some(duration)) = (event.ts, event.dur)
                && matches!(category, "python_function" | "cpu_op" | "user_annotation")
            {
                if name.starts_with("ProfilerStep#") {
                    self.steps.push(start);
                } else if !name.starts_with("<built-in ") {
                    let line = self.stacks.line(&as_frame(name));
                    self.spans.push(Span { thread, start, end: start + duration, line });
                }
            }
        }
        Ok(self)
    }
}

/// Writes `train.py(42): step` as a snapshot would, `train.py:42 step`.
fn as_frame(name: &str) -> String {
    let parts = name.split_once("): ");
    match parts.and_then(|(place, function)| Some((place.rsplit_once('(')?, function))) {
        Some(((file, line), function)) => format!("{file}:{line} {function}"),
        None => name.into(),
    }
}
