//! Contexts: primary, created and green; their reset and destruction.

use std::collections::BTreeMap;

use super::{Driver, Locked, wait};
use crate::entry::thread;
use crate::error::{Code, Result};
use crate::memory::Devices;
use crate::settings;
use crate::time::{Clock, Line};

const FIRST_HANDLE: u64 = 0xc7c0_0000;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum ContextKind {
    Primary,
    Created,
    Green,
}

/// The first contexts are the devices' primary ones, in order. None is ever removed.
pub struct Context {
    pub kind: ContextKind,
    pub device: usize,
    pub is_alive: bool,
    pub id: u64,
    pub retains: u32,
    pub peers: Devices,
    pub limits: BTreeMap<u32, u64>,
    pub(super) legacy: Line,
    /// How many operations the legacy stream has had.
    pub(super) legacy_operations: u64,
    /// The blocking streams that have had one since the legacy stream's last.
    pub(super) ahead_of_legacy: Vec<Line>,
    /// By thread id.
    pub(super) per_thread: BTreeMap<u64, Line>,
}

pub fn context_handle(context: usize) -> u64 {
    FIRST_HANDLE + 16 * context as u64
}

pub fn device_index(device: i32) -> Result<usize> {
    let index = usize::try_from(device).ok();
    index.filter(|&index| (index as u64) < settings::DEVICES.get()).ok_or(Code::INVALID_DEVICE)
}

impl Driver {
    pub fn add_primary_contexts(&mut self) {
        for device in self.contexts.len()..settings::DEVICES.get() as usize {
            self.add_context(ContextKind::Primary, device);
        }
    }

    /// It is not alive until activated.
    pub fn add_context(&mut self, kind: ContextKind, device: usize) -> usize {
        self.contexts.push(Context {
            kind,
            device,
            is_alive: false,
            id: 0,
            retains: 0,
            peers: 0,
            limits: BTreeMap::new(),
            legacy: 0,
            legacy_operations: 0,
            ahead_of_legacy: Vec::new(),
            per_thread: BTreeMap::new(),
        });
        self.contexts.len() - 1
    }

    pub fn activate(&mut self, context: usize) {
        if !self.contexts[context].is_alive {
            let (id, legacy) = (self.new_id(), self.open_stream(context, true, 0));
            let context = &mut self.contexts[context];
            (context.is_alive, context.id, context.legacy) = (true, id, legacy);
        }
    }

    /// A context by its handle, alive or not.
    pub fn any_context(&self, handle: u64) -> Result<usize> {
        let index = (handle.wrapping_sub(FIRST_HANDLE) / 16) as usize;
        let is_known = index < self.contexts.len() && context_handle(index) == handle;
        if is_known { Ok(index) } else { Err(Code::INVALID_CONTEXT) }
    }

    /// A live context by its handle; 0 is the current one.
    pub fn context(&self, handle: u64) -> Result<usize> {
        let index = self.any_context(if handle == 0 { thread::context() } else { handle })?;
        if self.contexts[index].is_alive { Ok(index) } else { Err(Code::CONTEXT_IS_DESTROYED) }
    }

    pub fn current(&self) -> Result<usize> {
        self.context(0)
    }

    /// All work submitted to a context so far, on destroyed streams too.
    pub fn context_clock(&self, context: usize) -> Clock {
        let streams = self.streams.lines.iter().filter(|stream| stream.context == context);
        let mut clock = Clock::default();
        clock.join(streams.flat_map(|stream| stream.clock.stamps()), &self.time);
        clock
    }

    /// A reset, for a primary context. Handles from `cuMemCreate` survive it.
    pub fn destroy_context(driver: Locked, context: usize) {
        let clock = driver.context_clock(context);
        let mut driver = wait(driver, &clock);
        if !std::mem::take(&mut driver.contexts[context].is_alive) {
            return;
        }
        driver.destroy_executables_of(context);
        driver.destroy_streams_of(context);
        driver.events.extract(|event| event.context == context);
        driver.memory.free_all_of(context);
        driver.contexts[context].peers = 0;
        if driver.contexts[context].kind == ContextKind::Primary {
            let device = driver.contexts[context].device;
            driver.memory.spoil_mappings(device);
            driver.contexts.iter_mut().for_each(|other| other.peers &= !(1 << device));
        }
    }
}
