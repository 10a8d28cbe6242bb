//! The parts of PyTorch's memory snapshot that a replay needs, as they are pickled.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use anyhow::anyhow;
use indicatif::ProgressBar;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Stacks;
use crate::progress;

#[derive(Deserialize)]
#[serde(expecting = "a dict with segments and device_traces")]
pub struct Snapshot {
    pub segments: Vec<Segment>,
    #[serde(default)]
    pub device_traces: Vec<Vec<Entry>>,
}

#[derive(Deserialize)]
pub struct Segment {
    #[serde(default)]
    pub device: usize,
    pub address: u64,
    pub total_size: u64,
    #[serde(default)]
    pub stream: u64,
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

#[derive(Default)]
pub struct Entry {
    pub action: Action,
    pub addr: Option<u64>,
    pub size: u64,
    pub stream: u64,
    pub device_free: Option<u64>,
    pub frames: Frames,
}

#[derive(Clone, Copy, Default, PartialEq, Deserialize)]
#[serde(from = "String")]
pub enum Action {
    Allocate,
    FreeRequested,
    FreeCompleted,
    Reserve,
    Unreserve,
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
            "segment_alloc" | "segment_map" => Self::Reserve,
            "segment_free" | "segment_unmap" => Self::Unreserve,
            "oom" => Self::OutOfMemory,
            _ => Self::Other,
        }
    }
}

impl<'de> Deserialize<'de> for Entry {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_map(Self::default())
    }
}

// By hand, because a derived reader would expand the frames of frees, which are most of the file.
// `pickled` lets a value be passed over unread.
impl<'de> Visitor<'de> for Entry {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a history entry")
    }

    fn visit_map<A: MapAccess<'de>>(mut self, mut map: A) -> Result<Self, A::Error> {
        while let Some(key) = map.next_key::<String>()? {
            match key.as_str() {
                "action" => self.action = map.next_value()?,
                "addr" => self.addr = map.next_value()?,
                "size" => self.size = map.next_value()?,
                "stream" => self.stream = map.next_value()?,
                "device_free" => self.device_free = map.next_value()?,
                "frames" if WANTED.get() == Stacks::Read && !self.action.frees() => {
                    self.frames = map.next_value()?;
                }
                _ => {}
            }
        }
        PROGRESS.with_borrow(|bar| bar.inc(1));
        Ok(self)
    }
}

impl Action {
    pub fn frees(self) -> bool {
        matches!(self, Self::FreeRequested | Self::FreeCompleted)
    }
}

#[derive(Deserialize)]
struct Frame {
    #[serde(default)]
    name: String,
    #[serde(default)]
    filename: String,
    #[serde(default)]
    line: i64,
}

/// A stack, shared by all the events that have it: stacks are most of a snapshot.
#[derive(Clone, Default, Deserialize)]
#[serde(from = "Vec<Frame>")]
pub struct Frames(pub Option<Rc<[Rc<str>]>>);

// Deserializing passes no state of ours along.
thread_local! {
    static WANTED: Cell<Stacks> = const { Cell::new(Stacks::Read) };
    static PROGRESS: RefCell<ProgressBar> = RefCell::new(ProgressBar::hidden());
    static LINES: RefCell<HashSet<Rc<str>>> = RefCell::default();
    static STACKS: RefCell<HashSet<Rc<[Rc<str>]>>> = RefCell::default();
}

fn shared<T: ?Sized + Eq + std::hash::Hash>(known: &mut HashSet<Rc<T>>, value: Rc<T>) -> Rc<T> {
    known.get(&value).cloned().unwrap_or_else(|| {
        known.insert(value.clone());
        value
    })
}

impl From<Vec<Frame>> for Frames {
    fn from(mut frames: Vec<Frame>) -> Self {
        // Where there are Python frames, the C++ ones around them only hide the user's code.
        let is_python = |frame: &Frame| frame.filename.ends_with(".py");
        if frames.iter().any(is_python) {
            frames.retain(|frame| is_python(frame) || frame.filename.starts_with('<'));
        }
        let line = |Frame { name, filename, line }| {
            let text = format!("{filename}:{line} {name}");
            LINES.with_borrow_mut(|lines| shared(lines, text.into()))
        };
        let stack: Rc<[_]> = frames.into_iter().map(line).collect();
        Self((!stack.is_empty()).then(|| STACKS.with_borrow_mut(|stacks| shared(stacks, stack))))
    }
}

/// Reads a pickle that `opcodes::check` has passed.
pub fn read(bytes: &[u8], stacks: Stacks) -> anyhow::Result<Snapshot> {
    WANTED.set(stacks);
    PROGRESS.set(progress::counter("events"));
    let snapshot = pickled::from_slice(bytes, pickled::DeOptions::new());
    PROGRESS.set(ProgressBar::hidden());
    LINES.take();
    STACKS.take();
    snapshot.map_err(|error| {
        // The message may quote any amount of the file.
        let cause: String = error.to_string().chars().take(200).collect();
        anyhow!("this pickle is not a PyTorch memory snapshot: {}", cause.escape_debug())
    })
}
