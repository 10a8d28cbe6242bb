//! Writes the trace that `VMMPOOL_TRACE` asks for. docs/formats.md has its format.
//!
//! Each line is written at once, so nothing waits for an exit that may never come. An allocation
//! is recorded after the pool has served it and a free before the pool takes the block back, so an
//! address that passes between threads is never live twice.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::path::Path;

use crate::blocks::ALIGNMENT;
use crate::driver::{Context, Stream};
use crate::hash::{self, Map};
use crate::output::Output;
use crate::pool::{Kind, Options, Pool};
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
        };
        Self { path, state: Lock::new(state) }
    }

    #[cold]
    pub fn allocated(&self, pool: &Pool, context: &Context, address: u64, request: Request) {
        self.write(|state| {
            state.introduce(pool);
            if state.devices.insert(pool.device, Some(context.id)) != Some(Some(context.id)) {
                state.forget_blocks(pool.device);
            }
            state.last_id += 1;
            state.blocks.insert(address, (state.last_id, pool.device));
            let request = state.request(pool, request);
            writeln!(state.text, "a {} {request}", state.last_id)
        });
    }

    /// A request has failed for want of memory.
    #[cold]
    pub fn refused(&self, pool: &Pool, context: &Context, request: Request) {
        let available = pool.available_bytes(context);
        self.write(|state| {
            state.introduce(pool);
            let request = state.request(pool, request);
            let available = available.map(|bytes| format!(" available={bytes}"));
            writeln!(state.text, "x {request}{}", available.unwrap_or_default())
        });
    }

    /// No stream means `pool_free_sync`.
    #[cold]
    pub fn freed(&self, address: u64, stream: Option<Stream>) {
        self.write(|state| {
            let Some((id, _)) = state.blocks.remove(&address) else { return Ok(()) };
            let stream = state.stream(stream);
            writeln!(state.text, "f {id} {stream}")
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
    pub fn trimmed(&self, pool: &Pool, keep: u64) {
        self.write(|state| match state.devices.contains_key(&pool.device) {
            true => writeln!(state.text, "t {keep}{}", on(pool)),
            false => Ok(()),
        });
    }

    #[cold]
    pub fn limited(&self, pool: &Pool, bytes: u64) {
        self.write(|state| {
            state.introduce(pool);
            writeln!(state.text, "l {bytes}{}", on(pool))
        });
    }

    fn write(&self, event: impl FnOnce(&mut State) -> std::fmt::Result) {
        let state = &mut *self.state.lock();
        if !std::mem::replace(&mut state.started, true) {
            state.output = Output::create("VMMPOOL_TRACE", self.path);
            let (version, pid) = (env!("CARGO_PKG_VERSION"), std::process::id());
            state.text = format!("# Recorded by vmmpool {version} in process {pid}.\nv 1\n");
        }
        if state.output.is_some() && event(state).is_ok() {
            state.output.take_if(|output| !output.append(&state.text));
            state.text.clear();
        }
    }
}

/// The size, stream and options of an allocation.
pub type Request<'a> = (u64, Stream, &'a Options);

impl State {
    /// Describes a device before its first event.
    fn introduce(&mut self, pool: &Pool) {
        if self.devices.contains_key(&pool.device) {
            return;
        }
        self.devices.insert(pool.device, None);
        if let Ok((total, limit)) = pool.initial_bounds() {
            self.text += &format!("d {} {total}\n", pool.device);
            if limit != u64::MAX {
                self.text += &format!("l {limit}{}\n", on(pool));
            }
        }
    }

    /// A reset has taken the device's blocks.
    fn forget_blocks(&mut self, device: i32) {
        self.blocks.retain(|_, &mut (id, of)| {
            if of == device {
                self.text += &format!("f {id} *\n");
            }
            of != device
        });
    }

    fn request(&mut self, pool: &Pool, (size, stream, options): Request) -> String {
        let stream = self.stream((!options.sync).then_some(stream));
        let mut text = format!("{size} {stream}{}", on(pool));
        if options.kind != Kind::Device {
            text += &format!(" kind={}", options.kind.name());
        }
        if options.alignment != ALIGNMENT {
            text += &format!(" align={}", options.alignment);
        }
        if options.tag != 0 {
            text += &format!(" tag={}", options.tag);
        }
        text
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

fn on(pool: &Pool) -> String {
    if pool.device == 0 { String::new() } else { format!(" device={}", pool.device) }
}
