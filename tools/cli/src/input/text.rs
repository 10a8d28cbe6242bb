//! Reads a trace: text, one event a line.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::{BufRead, Read};
use std::str::SplitWhitespace;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::builder::{Builder, MAX_DEVICES, MAX_EVENTS};
use super::heaps::{Heaps, decode_name};
use crate::trace::{Block, BlockId, DEFAULT_HEAP, Event, HeapId, Kind, Order, Trace};

const VERSION: u64 = 1;
const MAX_LINE_BYTES: u64 = 1 << 16;

pub fn parse(mut reader: impl BufRead) -> Result<Vec<Trace>> {
    let mut state = State::default();
    let mut bytes = Vec::new();
    for number in 1.. {
        bytes.clear();
        let mut next = || -> Result<bool> {
            let length = (&mut reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes)?;
            ensure!(length as u64 <= MAX_LINE_BYTES, "a line may have at most 64 KiB");
            ensure!(number <= MAX_EVENTS + 1, "a trace may have at most {MAX_EVENTS} lines");
            match state.line(&String::from_utf8_lossy(&bytes)) {
                // A process that is killed may leave its last line unfinished.
                Err(error)
                    if error.is::<Unfinished>() && state.versioned && !bytes.ends_with(b"\n") => {}
                other => other?,
            }
            Ok(length > 0)
        };
        if !next().with_context(|| format!("line {number}"))? {
            break;
        }
    }
    Ok(state.devices.into_values().filter_map(Builder::finish).collect())
}

#[derive(Default)]
struct State {
    /// The library wrote this trace.
    versioned: bool,
    devices: BTreeMap<u32, Builder>,
    /// Each live block's device and index, by its number in the file.
    live: HashMap<u64, (u32, BlockId)>,
    heaps: Heaps,
}

impl State {
    fn line(&mut self, line: &str) -> Result<()> {
        let text = line.split_once('#').map_or(line, |(before, _)| before);
        ensure!(!line.trim_end().contains('\r'), "lines must end in LF or CRLF, not in CR alone");
        let mut words = Words(text.split_whitespace());
        match words.0.next() {
            None => Ok(()),
            Some("a") => self.allocate(words),
            Some("x") => self.refuse(words),
            Some("f") => {
                let (id, stream) = (words.number("ID")?, words.stream()?);
                let (device, block) = self.live.remove(&id).ok_or_else(|| not_live(id))?;
                let builder = self.device(device);
                let order = order(builder, stream)?;
                builder.push(Event::Free(block, order))?;
                words.options(&[]).map(drop)
            }
            Some("u") => {
                let (id, stream) = (words.number("ID")?, words.number("STREAM")?);
                let &(device, block) = self.live.get(&id).ok_or_else(|| not_live(id))?;
                let builder = self.device(device);
                let stream = builder.stream(stream)?;
                builder.push(Event::Use(block, stream))?;
                words.options(&[]).map(drop)
            }
            Some("s") => {
                let stream = words.stream()?;
                let builder = self.device(words.options(&["device"])?.device);
                let order = order(builder, stream)?;
                builder.push(Event::Synchronize(order))
            }
            Some("t") => {
                let bytes = words.number("BYTES")?;
                self.device(words.options(&["device"])?.device).push(Event::Trim(bytes))
            }
            Some("l") => self.limit(words),
            Some("h") => self.declare_heap(words).map_err(unfinished),
            Some("r") => self.release_heap(words).map_err(unfinished),
            Some("z") => self.sleep(words),
            Some("w") => self.wake(words),
            Some("m") if words.0.next() == Some("step") => {
                self.device(0);
                let mut busy = self
                    .devices
                    .values_mut()
                    .filter(|builder| builder.trace.events.last() != Some(&Event::Step));
                busy.try_for_each(|builder| builder.push(Event::Step))
            }
            Some("m") => Ok(()),
            Some("d") => {
                let (device, total) = (device(words.number("DEVICE")?)?, words.number("BYTES")?);
                self.device(device).trace.recorded.total_bytes = Some(total);
                words.options(&[]).map(drop)
            }
            Some("v") => {
                let version = words.number("VERSION")?;
                self.versioned = true;
                ensure!(version == VERSION, "this vmmpool reads version {VERSION}, not {version}");
                words.options(&[]).map(drop)
            }
            Some(other) => bail!(
                "{} is no event: a line starts with one of a f u s m x t l h r z w d v, or with #",
                quoted(other)
            ),
        }
    }

    fn allocate(&mut self, mut words: Words) -> Result<()> {
        let id = words.number("ID")?;
        let (block, options) = self.request(words, &["device", "kind", "align", "tag", "heap"])?;
        ensure!(!self.live.contains_key(&id), "block {id} is already live");
        let block = self.device(options.device).allocate(block)?;
        self.live.insert(id, (options.device, block));
        Ok(())
    }

    fn refuse(&mut self, words: Words) -> Result<()> {
        let known = ["device", "kind", "align", "tag", "heap", "available"];
        let (block, options) = self.request(words, &known)?;
        let builder = self.device(options.device);
        builder.trace.recorded.available_bytes = options.available;
        builder.refuse(block)
    }

    fn request(&mut self, mut words: Words, known: &[&str]) -> Result<(Block, Options)> {
        let (bytes, stream) = (words.number("BYTES")?, words.stream()?);
        let options = words.options(known)?;
        let heap = self.heap(options)?.unwrap_or(DEFAULT_HEAP);
        let stream = order(self.device(options.device), stream)?;
        let Options { kind, alignment, tag, .. } = options;
        Ok((Block { bytes, stream, kind, alignment, tag, heap, frames: None }, options))
    }

    fn limit(&mut self, mut words: Words) -> Result<()> {
        let (bytes, options) = (words.number("BYTES")?, words.options(&["device", "heap"])?);
        let event = match self.heap(options)? {
            Some(heap) => Event::LimitHeap(heap, bytes),
            None => Event::Limit(bytes),
        };
        self.device(options.device).push(event)
    }

    fn sleep(&mut self, words: Words) -> Result<()> {
        let options = words.options(&["device", "heap", "contents"])?;
        let heap = self.heap(options)?;
        self.device(options.device).push(Event::Sleep { heap, discards: options.discards })
    }

    fn wake(&mut self, words: Words) -> Result<()> {
        let options = words.options(&["device", "heap", "available"])?;
        let (heap, builder) = (self.heap(options)?, self.device(options.device));
        let recorded = &mut builder.trace.recorded;
        recorded.available_bytes = options.available.or(recorded.available_bytes);
        builder.wake(heap, options.available.is_some())
    }

    fn declare_heap(&mut self, mut words: Words) -> Result<()> {
        let (number, name) = (words.number("NUMBER")?, decode_name(words.word("NAME")?)?);
        let device = words.options(&["device"])?.device;
        let builder = self.devices.entry(device).or_insert_with(|| Builder::new(device));
        self.heaps.declare(number, name, builder)
    }

    fn release_heap(&mut self, mut words: Words) -> Result<()> {
        let number = words.number("NUMBER")?;
        words.options(&[])?;
        let (device, heap) = self.heaps.release(number)?;
        self.device(device).push(Event::ReleaseHeap(heap))
    }

    /// The heap that the line names, if it names one.
    fn heap(&mut self, options: Options) -> Result<Option<HeapId>> {
        let heap = options.heap.map(|number| self.heaps.find(number, options.device));
        heap.transpose().map_err(unfinished)
    }

    fn device(&mut self, device: u32) -> &mut Builder {
        self.devices.entry(device).or_insert_with(|| Builder::new(device))
    }
}

/// The `NAME=VALUE` words that may end a line.
#[derive(Clone, Copy, Default)]
struct Options {
    device: u32,
    kind: Kind,
    alignment: u64,
    tag: u64,
    heap: Option<u64>,
    available: Option<u64>,
    discards: bool,
}

impl Options {
    fn set(&mut self, word: &str, known: &[&str]) -> Result<()> {
        match word.split_once('=').filter(|(name, _)| known.contains(name)) {
            Some(("device", value)) => self.device = device(number(value, "device")?)?,
            Some(("kind", "device")) => self.kind = Kind::Device,
            Some(("kind", "managed")) => self.kind = Kind::Managed,
            Some(("kind", "fixed")) => self.kind = Kind::Fixed,
            Some(("kind", "network")) => self.kind = Kind::Network,
            Some(("contents", "discard")) => self.discards = true,
            Some(("tag", value)) => self.tag = number(value, "tag")?,
            Some(("heap", value)) => self.heap = Some(number(value, "heap")?),
            Some(("available", value)) => self.available = Some(number(value, "available")?),
            Some(("align", value)) => {
                self.alignment = number(value, "align")?;
                ensure!(self.alignment.is_power_of_two(), "align must be a power of two");
            }
            _ => bail!("{} does not belong on this line", quoted(word)),
        }
        Ok(())
    }
}

/// A fault that cutting a good line short can cause.
#[derive(Debug)]
struct Unfinished(String);

impl fmt::Display for Unfinished {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}

/// Marks a fault in a line's last words. A cut there can leave half a word, or another heap's
/// number or name.
fn unfinished(error: anyhow::Error) -> anyhow::Error {
    anyhow!(Unfinished(error.to_string()))
}

struct Words<'a>(SplitWhitespace<'a>);

impl Words<'_> {
    fn word(&mut self, what: &'static str) -> Result<&str> {
        let missing = || Unfinished(format!("{what} is missing"));
        self.0.next().with_context(missing)
    }

    fn number(&mut self, what: &'static str) -> Result<u64> {
        number(self.word(what)?, what)
    }

    fn stream(&mut self) -> Result<Option<u64>> {
        match self.word("STREAM")? {
            "*" => Ok(None),
            word => number(word, "STREAM").map(Some),
        }
    }

    fn options(self, known: &[&str]) -> Result<Options> {
        let mut options = Options::default();
        for word in self.0 {
            options.set(word, known).map_err(unfinished)?;
        }
        Ok(options)
    }
}

fn order(builder: &mut Builder, stream: Option<u64>) -> Result<Order> {
    stream.map(|name| builder.stream(name)).transpose()
}

fn number(word: &str, what: &str) -> Result<u64> {
    word.parse().map_err(|_| {
        anyhow!("{what} must be a whole number in plain digits, below 2^64, not {}", quoted(word))
    })
}

fn device(number: u64) -> Result<u32> {
    ensure!(number < MAX_DEVICES, "a device's number must be below {MAX_DEVICES}");
    Ok(number as u32)
}

fn not_live(id: u64) -> anyhow::Error {
    anyhow!("block {id} is not live: it was never allocated, or is already freed")
}

/// The start of a word, safe to show in a terminal.
fn quoted(word: &str) -> String {
    format!("{:?}", word.chars().take(40).collect::<String>())
}
