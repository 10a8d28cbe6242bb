//! Decodes PyTorch's pickled memory snapshot into records.

use std::cell::{Cell, RefCell};
use std::collections::HashSet;
use std::fmt;
use std::rc::Rc;

use anyhow::anyhow;
use indicatif::ProgressBar;
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::Stacks;
use super::records::{Entry, Frames, Snapshot};
use crate::progress;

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
                "pool_id" => self.pool_id = map.next_value()?,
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

#[derive(Deserialize)]
struct Frame {
    #[serde(default)]
    name: String,
    #[serde(default)]
    filename: String,
    #[serde(default)]
    line: i64,
}

impl<'de> Deserialize<'de> for Frames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Vec::<Frame>::deserialize(deserializer).map(Self::from)
    }
}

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
