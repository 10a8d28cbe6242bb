//! Writes the trace that `VMMPOOL_TRACE` asks for. docs/formats.md has its format.
//!
//! Each line is written at once, so nothing waits for an exit that may never come. An allocation
//! is recorded after the pool has served it and a free before the pool takes the block back, so an
//! address that passes between threads is never live twice.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use crate::blocks::ALIGNMENT;
use crate::device::Device;
use crate::driver::{Context, Stream};
use crate::fence::Fence;
use crate::hash::{self, Map};
use crate::heap::{Heap, HeapId, Kind, Options};
use crate::order;
use crate::output::Output;
use crate::sync::{Lock, this_thread};

pub struct Recorder {
    path: &'static Path,
    /// Taken with no other lock held.
    state: Lock<State>,
}

struct State {
    /// Opened at the first event, and gone after a failed write.
    output: Option<Output>,
    started: bool,
    /// The lines of the event in hand.
    text: String,
    last_id: u64,
    /// Each live block's id and device, by address.
    blocks: BTreeMap<u64, (u64, i32)>,
    /// By handle and, for a per-thread stream, thread.
    streams: Map<(Stream, usize), usize>,
    /// The devices that have their `d` line, each with its last block's context.
    devices: Map<i32, Option<u64>>,
    /// The heaps that have their `h` line, by their ids' numbers: each one's number here, and its name.
    heaps: BTreeMap<u64, (u64, String)>,
    /// The same heaps, by device and name.
    names: BTreeMap<(i32, String), HeapId>,
    last_heap: u64,
    /// The graphs that have been named and may still exist, by capture: each one's device and fence.
    graphs: BTreeMap<u64, (i32, Fence)>,
}

impl Recorder {
    pub fn new(path: &'static Path) -> Self {
        let state = State {
            output: None,
            started: false,
            text: String::new(),
            last_id: 0,
            blocks: BTreeMap::new(),
            streams: hash::new(),
            devices: hash::new(),
            heaps: BTreeMap::new(),
            names: BTreeMap::new(),
            last_heap: 0,
            graphs: BTreeMap::new(),
        };
        Self { path, state: Lock::new(state) }
    }

    #[cold]
    pub fn allocated(&self, device: &Device, context: &Context, address: u64, request: Request) {
        self.write(|state| {
            state.introduce(device);
            if state.devices.insert(device.number, Some(context.id)) != Some(Some(context.id)) {
                state.forget_blocks(device.number, |_| false);
            }
            state.last_id += 1;
            state.blocks.insert(address, (state.last_id, device.number));
            let request = state.request(device, request);
            writeln!(state.text, "a {} {request}", state.last_id)
        });
    }

    /// The blocks at some addresses have outlived a reset, and are now `context`'s.
    #[cold]
    pub fn kept_through_reset(&self, device: &Device, context: &Context, at: impl Fn(u64) -> bool) {
        self.write(|state| {
            state.devices.insert(device.number, Some(context.id));
            state.forget_blocks(device.number, at);
            Ok(())
        });
    }

    /// A request has failed for want of memory.
    #[cold]
    pub fn refused(&self, device: &Device, context: &Context, request: Request) {
        let available = device.available_bytes(context);
        self.write(|state| {
            state.introduce(device);
            let request = state.request(device, request);
            let available = available.map(|bytes| format!(" available={bytes}"));
            writeln!(state.text, "x {request}{}", available.unwrap_or_default())
        });
    }

    /// No stream means `pool_free_sync`.
    #[cold]
    pub fn freed(&self, address: u64, stream: Option<Stream>, graph: Option<Graph>) {
        self.write(|state| {
            let Some((id, device)) = state.blocks.remove(&address) else { return Ok(()) };
            let (stream, graph) = (state.stream(stream), state.graph(device, graph));
            writeln!(state.text, "f {id} {stream}{graph}")
        });
    }

    #[cold]
    pub fn used(&self, address: u64, stream: Stream) {
        self.write(|state| {
            let Some(&(id, _)) = state.blocks.get(&address) else { return Ok(()) };
            let stream = state.stream(Some(stream));
            writeln!(state.text, "u {id} {stream}")
        });
    }

    #[cold]
    pub fn trimmed(&self, device: &Device, keep: u64) {
        self.write(|state| match state.devices.contains_key(&device.number) {
            true => writeln!(state.text, "t {keep}{}", on(device)),
            false => Ok(()),
        });
    }

    #[cold]
    pub fn limited(&self, device: &Device, bytes: u64) {
        self.write(|state| {
            state.introduce(device);
            writeln!(state.text, "l {bytes}{}", on(device))
        });
    }

    #[cold]
    pub fn heap_limited(&self, device: &Device, heap: &Heap, bytes: u64) {
        self.write(|state| {
            state.introduce(device);
            let number = state.heap(device, heap);
            writeln!(state.text, "l {bytes}{} heap={number}", on(device))
        });
    }

    #[cold]
    pub fn heap_released(&self, id: HeapId) {
        self.write(|state| {
            state.release(id);
            Ok(())
        });
    }

    /// No heap means all of the device's.
    #[cold]
    pub fn slept(&self, device: &Device, heap: Option<&Heap>, discards: bool) {
        self.sleep_line("z", device, heap, if discards { " contents=discard" } else { "" });
    }

    /// With `available`, the wake has failed for want of memory.
    #[cold]
    pub fn woke(&self, device: &Device, heap: Option<&Heap>, available: Option<u64>) {
        let available = available.map(|bytes| format!(" available={bytes}"));
        self.sleep_line("w", device, heap, &available.unwrap_or_default());
    }

    fn sleep_line(&self, letter: &str, device: &Device, heap: Option<&Heap>, end: &str) {
        self.write(|state| {
            if !state.devices.contains_key(&device.number) {
                return Ok(());
            }
            let heap = heap.map(|heap| format!(" heap={}", state.heap(device, heap)));
            writeln!(state.text, "{letter}{}{}{end}", on(device), heap.unwrap_or_default())
        });
    }

    fn write(&self, event: impl FnOnce(&mut State) -> std::fmt::Result) {
        let state = &mut *self.state.lock();
        if !std::mem::replace(&mut state.started, true) {
            state.output = Output::create("VMMPOOL_TRACE", self.path);
            let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
            state.text = format!("# Recorded by vmmpool {version} in process {pid}.\nv 1\n");
        }
        state.note_destroyed_graphs();
        if state.output.is_some() && event(state).is_ok() {
            state.output.take_if(|output| !output.append(&state.text));
            state.text.clear();
        }
    }
}

/// The capture that a stream is in, and a fence that is complete once its graph is gone.
pub type Graph = (u64, Fence);

/// The size, stream, options, heap and capture of an allocation.
pub type Request<'a> = (u64, Stream, &'a Options, &'a Heap, Option<Graph>);

impl State {
    /// Describes a device before its first event.
    fn introduce(&mut self, device: &Device) {
        if self.devices.contains_key(&device.number) {
            return;
        }
        self.devices.insert(device.number, None);
        if let (Ok(total), Ok(limit)) = (device.total_bytes(), device.initial_limit()) {
            self.text += &format!("d {} {total}\n", device.number);
            if limit != u64::MAX {
                self.text += &format!("l {limit}{}\n", on(device));
            }
        }
    }

    /// A reset has taken the device's blocks, but for those at the addresses that it `spares`.
    fn forget_blocks(&mut self, device: i32, spares: impl Fn(u64) -> bool) {
        self.blocks.retain(|&address, &mut (id, of)| {
            let stays = of != device || spares(address);
            if !stays {
                self.text += &format!("f {id} *\n");
            }
            stays
        });
    }

    fn request(&mut self, device: &Device, request: Request) -> String {
        let (size, stream, options, heap, graph) = request;
        let stream = self.stream((!options.sync).then_some(stream));
        let mut text = format!("{size} {stream}{}", on(device));
        if options.kind != Kind::Device {
            text += &format!(" kind={}", options.kind.name());
        }
        if options.alignment != ALIGNMENT {
            text += &format!(" align={}", options.alignment);
        }
        if options.tag != 0 {
            text += &format!(" tag={}", options.tag);
        }
        if !heap.is(device.default_heap) {
            text += &format!(" heap={}", self.heap(device, heap));
        }
        if options.bound {
            text += if options.is_tensor { " rule=tensor" } else { " rule=bound" };
        }
        match options.captures {
            // PyTorch counts the graphs of its pools itself, so these have no number.
            true => text + " graph=0",
            false => text + &self.graph(device.number, graph.filter(|_| !options.sync)),
        }
    }

    /// The word that says that a call was made in a capture, if it was.
    fn graph(&mut self, device: i32, graph: Option<Graph>) -> String {
        let Some((capture, fence)) = graph else { return String::new() };
        self.graphs.insert(capture, (device, fence));
        format!(" graph={capture}")
    }

    fn note_destroyed_graphs(&mut self) {
        self.graphs.retain(|capture, &mut (device, fence)| {
            let is_gone = order::is_complete(fence);
            if is_gone && self.output.is_some() {
                self.text += &format!("g {capture}{}\n", on_number(device));
            }
            !is_gone
        });
    }

    /// A heap's number, which is declared at its first use.
    fn heap(&mut self, device: &Device, heap: &Heap) -> u64 {
        let (id, name) = heap.id_and_name();
        if let Some(&(number, _)) = self.heaps.get(&id.number()) {
            return number;
        }
        let mut key = (device.number, name);
        while let Some(&namesake) = self.names.get(&key) {
            match device.is_heap(namesake) && device.is_heap(id) {
                // A named heap may have a graph heap's name, which the format does not allow.
                true => key.1.push('+'),
                // Another thread has released one of the two, and may have yet to say so.
                false => self.release(namesake),
            }
        }
        self.last_heap += 1;
        let graphs = match heap.lock().graphs.as_ref().map(|graphs| graphs.pool) {
            Some(Some(_)) => " graphs=pytorch",
            Some(None) => " graphs=shared",
            None => "",
        };
        let name = as_one_word(&key.1);
        self.text += &format!("h {} {name}{}{graphs}\n", self.last_heap, on(device));
        self.heaps.insert(id.number(), (self.last_heap, key.1.clone()));
        self.names.insert(key, id);
        self.last_heap
    }

    fn release(&mut self, id: HeapId) {
        if let Some((number, name)) = self.heaps.remove(&id.number()) {
            self.names.remove(&(id.device(), name));
            self.text += &format!("r {number}\n");
        }
    }

    fn stream(&mut self, stream: Option<Stream>) -> String {
        let key = match stream {
            None => return "*".into(),
            Some(Stream::LEGACY) => return "0".into(),
            Some(Stream::PER_THREAD) => (Stream::PER_THREAD, this_thread()),
            Some(stream) => (stream, 0),
        };
        let next = self.streams.len() + 1;
        self.streams.entry(key).or_insert(next).to_string()
    }
}

fn on(device: &Device) -> String {
    on_number(device.number)
}

fn on_number(device: i32) -> String {
    if device == 0 { String::new() } else { format!(" device={device}") }
}

fn as_one_word(name: &str) -> String {
    let escape = |byte: u8| match byte.is_ascii_alphanumeric() || b"-_.".contains(&byte) {
        true => char::from(byte).to_string(),
        false => format!("%{byte:02X}"),
    };
    name.bytes().map(escape).collect()
}
