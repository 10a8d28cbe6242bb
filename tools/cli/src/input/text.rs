//! Reads a trace: text, one event a line.

use std::collections::{BTreeMap, HashMap};
use std::fmt;
use std::io::{BufRead, Read};
use std::str::SplitWhitespace;

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::builder::{Builder, MAX_DEVICES, MAX_EVENTS};
use super::heaps::{Heaps, decode_name};
use crate::trace::{
    Block, BlockId, DEFAULT_HEAP, Event, GraphHeap, GraphId, HeapId, Kind, Order, Rule, Trace,
};

const VERSION: u64 = 1;
/// How the library begins a trace.
const RECORDING: &str = "# Recorded by vmmpool ";
const MAX_LINE_BYTES: u64 = 1 << 16;
/// The words that may end a request. The first is only for one that failed.
const REQUEST_WORDS: [&str; 8] =
    ["available", "device", "kind", "align", "tag", "heap", "rule", "graph"];

pub fn parse(mut reader: impl BufRead) -> Result<Vec<Trace>> {
    let mut state = State::default();
    let (mut bytes, mut caveat) = (Vec::new(), None);
    for number in 1.. {
        bytes.clear();
        let mut next = || -> Result<bool> {
            let length = (&mut reader).take(MAX_LINE_BYTES + 1).read_until(b'\n', &mut bytes)?;
            ensure!(length as u64 <= MAX_LINE_BYTES, "a line may have at most 64 KiB");
            ensure!(number <= MAX_EVENTS + 1, "a trace may have at most {MAX_EVENTS} lines");
            let line = String::from_utf8_lossy(&bytes);
            state.is_recording |= number == 1 && line.starts_with(RECORDING);
            match bytes.ends_with(b"\n") || before_comment(&line).trim().is_empty() {
                true => state.line(&line)?,
                false => caveat = state.line_without_end(number, &line)?,
            }
            Ok(length > 0)
        };
        if !next().with_context(|| format!("line {number}"))? {
            break;
        }
    }
    for builder in state.devices.values_mut() {
        builder.trace.recorded.caveats.extend(caveat.clone());
    }
    Ok(state.devices.into_values().filter_map(Builder::finish).collect())
}

fn before_comment(line: &str) -> &str {
    line.split_once('#').map_or(line, |(before, _)| before)
}

#[derive(Default)]
struct State {
    /// The library wrote this trace, and it ends every line.
    is_recording: bool,
    versioned: bool,
    devices: BTreeMap<u32, Builder>,
    /// Each live block's device and index, by its number in the file.
    live: HashMap<u64, (u32, BlockId)>,
    heaps: Heaps,
}

impl State {
    /// Reads a last line that has no line end, and returns the caveat. A cut can leave a line that
    /// is well formed and wrong, such as a limit without its last digits.
    fn line_without_end(&mut self, number: usize, line: &str) -> Result<Option<String>> {
        let dropped = format!(
            "The trace is cut short in line {number}, which is left out. Whatever the job did \
             from there on is missing."
        );
        if self.is_recording {
            return Ok(Some(dropped));
        }
        match self.line(line) {
            Err(error) if error.is::<Unfinished>() && self.versioned => Ok(Some(dropped)),
            Err(error) => Err(error),
            Ok(()) if line.contains(['#', '\r']) => Ok(None),
            Ok(()) => Ok(Some(format!(
                "Line {number}, the last, has no line end. It is read as it stands, so it is \
                 wrong if the file was cut there."
            ))),
        }
    }

    fn line(&mut self, line: &str) -> Result<()> {
        let text = before_comment(line);
        ensure!(!line.trim_end().contains('\r'), "lines must end in LF or CRLF, not in CR alone");
        let mut words = Words(text.split_whitespace());
        match words.0.next() {
            None => Ok(()),
            Some("a") => self.allocate(words),
            Some("x") => self.refuse(words),
            Some("f") => {
                let (id, stream) = (words.number("ID")?, words.stream()?);
                let graph = words.options(&["graph"])?.graph;
                let (device, block) = self.live.remove(&id).ok_or_else(|| not_live(id))?;
                let builder = self.device(device);
                let order = order(builder, stream)?;
                // The library does not ask whether a stream-bound block's stream captures.
                if builder.trace.block(block).rule == Rule::Ordinary {
                    follow_capture(builder, order, graph)?;
                }
                builder.push(Event::Free(block, order))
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
            Some("g") => {
                let graph = words.number("NUMBER")?;
                self.device(words.options(&["device"])?.device).push(Event::DestroyGraph(graph))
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
                "{} is no event: a line starts with one of a f u s m x t l h r g z w d v, or with #",
                quoted(other)
            ),
        }
    }

    fn allocate(&mut self, mut words: Words) -> Result<()> {
        let id = words.number("ID")?;
        let (block, options) = self.request(words, &REQUEST_WORDS[1..])?;
        ensure!(!self.live.contains_key(&id), "block {id} is already live");
        let block = self.device(options.device).allocate(block)?;
        self.live.insert(id, (options.device, block));
        Ok(())
    }

    fn refuse(&mut self, words: Words) -> Result<()> {
        let (block, options) = self.request(words, &REQUEST_WORDS)?;
        let builder = self.device(options.device);
        builder.trace.recorded.available_bytes = options.available;
        builder.refuse(block)
    }

    fn request(&mut self, mut words: Words, known: &[&str]) -> Result<(Block, Options)> {
        let (bytes, stream) = (words.number("BYTES")?, words.stream()?);
        let options = words.options(known)?;
        let heap = self.heap(options)?.unwrap_or(DEFAULT_HEAP);
        let builder = self.device(options.device);
        let stream = order(builder, stream)?;
        let Options { kind, alignment, tag, rule, graph, .. } = options;
        ensure!(rule == Rule::Ordinary || stream.is_some(), "rule= needs a STREAM, not *");
        follow_capture(builder, stream, graph)?;
        Ok((Block { bytes, stream, kind, alignment, tag, heap, rule, frames: None }, options))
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
        let Options { device, graphs, .. } = words.options(&["device", "graphs"])?;
        let builder = self.devices.entry(device).or_insert_with(|| Builder::new(device));
        self.heaps.declare(number, name, graphs, builder)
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
    rule: Rule,
    graph: Option<GraphId>,
    graphs: Option<GraphHeap>,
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
            Some(("rule", "bound")) => self.rule = Rule::Bound,
            Some(("rule", "tensor")) => self.rule = Rule::Tensor,
            Some(("graphs", "shared")) => self.graphs = Some(GraphHeap::Shared),
            Some(("graphs", "pytorch")) => self.graphs = Some(GraphHeap::PyTorch),
            Some(("graph", value)) => self.graph = Some(number(value, "graph")?),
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

/// Begins or ends a capture, as a call's `graph=` or the lack of it shows.
fn follow_capture(builder: &mut Builder, order: Order, graph: Option<GraphId>) -> Result<()> {
    match graph {
        Some(graph) => builder.capture(order.context("graph= needs a STREAM, not *")?, graph),
        None => builder.end_capture(),
    }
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
