//! Keeps one copy of each call stack, and of each of its lines: stacks are most of a snapshot.

use std::cell::RefCell;
use std::fmt;
use std::rc::Rc;

use foldhash::{HashMap, HashSet};
use serde::de::{MapAccess, Visitor};
use serde::{Deserialize, Deserializer};

use super::lossy::Lossy;
use super::pickle::SHARED;
use super::records::Frames;
use crate::escape;
use crate::progress::Counter;

#[derive(Default)]
pub struct Stacks {
    /// Each line as the file has it, and as it is shown.
    lines: HashMap<String, Rc<str>>,
    stacks: HashSet<Rc<[Rc<str>]>>,
    /// By the key that a pickle gives a list of frames.
    pickled: HashMap<Box<[u8]>, Frames>,
}

impl Stacks {
    pub fn line(&mut self, text: &str) -> Rc<str> {
        if let Some(line) = self.lines.get(text) {
            return line.clone();
        }
        self.lines.entry(text.into()).or_insert(escape::text(text).into()).clone()
    }

    /// The lines are innermost first.
    pub fn stack(&mut self, lines: Vec<Rc<str>>) -> Frames {
        if !lines.is_empty() && !self.stacks.contains(&lines[..]) {
            self.stacks.insert(lines[..].into());
        }
        Frames(self.stacks.get(&lines[..]).cloned())
    }

    fn of_frames(&mut self, mut frames: Vec<Frame>) -> Frames {
        // Where there are Python frames, the C++ ones around them only hide the user's code.
        let is_python = |frame: &Frame| frame.filename.0.ends_with(".py");
        if frames.iter().any(is_python) {
            frames.retain(|frame| is_python(frame) || frame.filename.0.starts_with('<'));
        }
        let text = |frame: &Frame| format!("{}:{} {}", frame.filename.0, frame.line, frame.name.0);
        let lines = frames.iter().map(|frame| self.line(&text(frame))).collect();
        self.stack(lines)
    }
}

// serde passes no state of ours along.
thread_local! {
    static STACKS: RefCell<Stacks> = RefCell::default();
    static PROGRESS: RefCell<Option<Counter>> = const { RefCell::new(None) };
}

/// Whatever deserializes `Frames` must run inside this.
pub fn sharing<T>(decode: impl FnOnce() -> T) -> T {
    PROGRESS.set(Some(Counter::new("call stacks")));
    let decoded = decode();
    STACKS.take();
    PROGRESS.take();
    decoded
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Frame<'a> {
    #[serde(borrow)]
    name: Lossy<'a>,
    #[serde(borrow)]
    filename: Lossy<'a>,
    line: i64,
}

impl<'de> Deserialize<'de> for Frames {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        PROGRESS.with_borrow_mut(|counter| counter.iter_mut().for_each(Counter::tick));
        deserializer.deserialize_newtype_struct(SHARED, Self::default())
    }
}

impl<'de> Visitor<'de> for Frames {
    type Value = Self;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a list of frames")
    }

    fn visit_newtype_struct<D: Deserializer<'de>>(self, list: D) -> Result<Self, D::Error> {
        let frames = Option::deserialize(list)?.unwrap_or_default();
        Ok(STACKS.with_borrow_mut(|stacks| stacks.of_frames(frames)))
    }

    fn visit_map<A: MapAccess<'de>>(self, mut shared: A) -> Result<Self, A::Error> {
        let key: &[u8] = shared.next_key()?.unwrap_or_default();
        STACKS.with_borrow_mut(|stacks| {
            if let Some(known) = stacks.pickled.get(key) {
                return Ok(known.clone());
            }
            let frames = stacks.of_frames(shared.next_value()?);
            stacks.pickled.insert(key.into(), frames.clone());
            Ok(frames)
        })
    }
}
