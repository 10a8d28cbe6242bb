//! The blocks that this process has imported: opening them, and closing them after their work.
//!
//! An exporter is connected for as long as something of its is imported. Invariant: a lease ends only
//! after this process has unmapped the pages that it alone stood for.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::connection::{Connection, unexpected};
use super::handle::{ExporterName, Handle};
use super::messages::{Answer, Request};
use super::refusal;
use super::windows::Windows;
use crate::abi::{POOL_ERROR_INVALID_POINTER, pool_ipc_handle_t};
use crate::device::DriverScope;
use crate::driver::{Context, code};
use crate::error::{Error, Result};
use crate::sync::Lock;
use crate::{order, process};

struct Exporter {
    connection: Connection,
    /// By a context's id.
    windows: BTreeMap<u64, Windows>,
}

struct Import {
    exporter: Arc<Lock<Exporter>>,
    lease: u64,
    context: &'static Context,
    /// The pages that it lies on.
    range: Range<u64>,
    /// Whether it still counts among their users.
    is_user: bool,
}

impl Import {
    /// Says whether open imports keep all of its pages mapped.
    fn begin_leaving(&self) -> bool {
        self.exporter.lock().windows(self.context).begin_leaving(self.range.clone())
    }
}

/// When a close waits for the device.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Wait {
    Always,
    /// For PyTorch, which itself orders a tensor's work before the sender's free.
    BeforeUnmapping,
}

struct Imports {
    exporters: BTreeMap<ExporterName, Weak<Lock<Exporter>>>,
    /// By the block's address, once for each time that it was imported. The oldest is closed first,
    /// since it may be from before a reset, when its address was another slab's.
    open: BTreeMap<u64, VecDeque<Import>>,
    /// Closed by the caller, while a capture or a failure keeps them mapped.
    closing: Vec<Import>,
}

/// It is never held while anything is waited for.
static IMPORTS: Lock<Imports> =
    Lock::new(Imports { exporters: BTreeMap::new(), open: BTreeMap::new(), closing: Vec::new() });

fn connect(name: ExporterName) -> Result<Arc<Lock<Exporter>>> {
    let known = |imports: &Imports| imports.exporters.get(&name).and_then(Weak::upgrade);
    if let Some(known) = known(&IMPORTS.lock()) {
        return Ok(known);
    }
    let new = Exporter { connection: Connection::to(name)?, windows: BTreeMap::new() };
    let mut imports = IMPORTS.lock();
    let exporter = known(&imports).unwrap_or_else(|| Arc::new(Lock::new(new)));
    imports.exporters.retain(|_, other| other.strong_count() > 0);
    imports.exporters.insert(name, Arc::downgrade(&exporter));
    Ok(exporter)
}

/// Gives the block's address and size.
pub fn import(handle: &pool_ipc_handle_t, device: i32) -> Result<(u64, u64)> {
    let handle = Handle::from_bytes(handle)?;
    if handle.address == 0 {
        return Ok((0, 0));
    }
    let device = process::get()?.device(device)?;
    // What is left of other imports is not this one's failure.
    let _ = finish_closes();
    let (exporter, context) = (connect(handle.exporter)?, Context::primary(device.number)?);
    let mut locked = exporter.lock();
    let (lease, mut range) = (locked.connection.next_number(), 0..0);
    let opened = locked.open(handle, context, &mut range).and_then(|block| {
        let open_to = |peer| locked.windows(context).open_to(range.clone(), device.number, peer);
        device.peers().into_iter().try_for_each(open_to).map(|()| block)
    });
    drop(locked);
    let import = Import { exporter, lease, context, range, is_user: true };
    match opened {
        Ok((address, _)) => IMPORTS.lock().open.entry(address).or_default().push_back(import),
        Err(_) => {
            import.begin_leaving();
            let _ = end_or_keep(import);
        }
    }
    opened
}

impl Exporter {
    fn windows(&mut self, context: &'static Context) -> &mut Windows {
        self.windows.entry(context.id).or_insert_with(|| Windows::new(context))
    }

    /// `range` gets the pages that have gained a user, even after a failure.
    fn open(
        &mut self,
        Handle { address, token, .. }: Handle,
        context: &'static Context,
        range: &mut Range<u64>,
    ) -> Result<(u64, u64)> {
        let (lease, scope) = (self.connection.next_number(), DriverScope::enter(context)?);
        match self.connection.ask(Request::Open { address, token })?.0 {
            Answer::InSlab { size, offset, id, handle } => {
                let opened = self.windows(context).join_or_open_slab(id, handle, &scope);
                // Of an exporter that has just ended, the driver says only that the handle is invalid.
                *range = opened.map_err(|error| self.connection.ended().unwrap_or(error))?;
                Ok((range.start + offset, size))
            }
            Answer::OnPages { size, offset, bytes, first } => {
                let is_all = first.iter().map(|&(_, size)| size).sum::<u64>() == bytes;
                match is_all.then(|| self.windows(context).join(&first)).flatten() {
                    Some(joined) => *range = joined,
                    None => {
                        *range = self.windows(context).reserve(bytes)?;
                        self.fetch(lease, context, range.clone())?;
                        self.windows(context).open(range.clone())?;
                    }
                }
                Ok((range.start + offset, size))
            }
            _ => Err(unexpected()),
        }
    }

    /// Fills a new window with the pages of a lease.
    fn fetch(
        &mut self,
        lease: u64,
        context: &'static Context,
        Range { mut start, end }: Range<u64>,
    ) -> Result<()> {
        let mut first = 0;
        while start < end {
            let (Answer::Fetched(pages), descriptors) =
                self.connection.ask(Request::Fetch { lease, first })?
            else {
                return Err(unexpected());
            };
            if descriptors.len() < pages.len() {
                return Err(refusal(
                    "this process has too many open files to receive the block's pages",
                ));
            }
            if pages.is_empty() || pages.iter().map(|&(_, size)| size).sum::<u64>() > end - start {
                return Err(unexpected());
            }
            for (page, descriptor) in pages.into_iter().zip(&descriptors) {
                self.windows(context).map(start, page, descriptor)?;
                (start, first) = (start + page.1, first + 1);
            }
        }
        Ok(())
    }
}

/// Ends an import that need not wait any more. After a failure it is among those that are closing.
fn end_or_keep(mut import: Import) -> Result<()> {
    let mut exporter = import.exporter.lock();
    if std::mem::take(&mut import.is_user) {
        exporter.windows(import.context).leave(import.range.clone());
    }
    let ended = exporter.windows(import.context).unmap_unused(import.range.clone());
    if ended.is_ok() {
        exporter.connection.close(import.lease);
    }
    drop(exporter);
    ended.inspect_err(|_| IMPORTS.lock().closing.push(import))
}

pub fn close_import(address: u64, wait: Wait) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    process::started()?;
    let mut imports = IMPORTS.lock();
    let Some(import) = imports.open.get_mut(&address).and_then(VecDeque::pop_front) else {
        let message = format!(
            "{address:#x} is not an open import: it is foreign, interior or already closed"
        );
        return Err(Error::new(POOL_ERROR_INVALID_POINTER, message));
    };
    if imports.open[&address].is_empty() {
        imports.open.remove(&address);
    }
    drop(imports);
    let ended = match import.begin_leaving() && wait == Wait::BeforeUnmapping {
        true => end_or_keep(import),
        false => end_after_work(vec![import]),
    };
    let _ = finish_closes();
    ended.or_else(|error| if error.is(code::DEINITIALIZED) { Ok(()) } else { Err(error) })
}

fn exporters() -> Vec<Arc<Lock<Exporter>>> {
    IMPORTS.lock().exporters.values().filter_map(Weak::upgrade).collect()
}

/// Tries again to end the imports that are closing, and to tell exporters that were not listening.
pub fn finish_closes() -> Result<()> {
    for exporter in exporters() {
        if let Some(mut exporter) = exporter.try_lock() {
            exporter.connection.send_closes();
        }
    }
    let closing = std::mem::take(&mut IMPORTS.lock().closing);
    end_after_work(closing)
}

/// Those that a capture or a failure keeps are then among the closing ones.
fn end_after_work(imports: Vec<Import>) -> Result<()> {
    let (mut result, mut waits) = (Ok(()), BTreeMap::new());
    for import in imports {
        let device = import.context.device;
        match waits.entry(device).or_insert_with(|| wait_for(device)).clone() {
            Ok(true) => result = result.and(end_or_keep(import)),
            waited => {
                IMPORTS.lock().closing.push(import);
                result = result.and(waited.map(drop));
            }
        }
    }
    result
}

/// False if a capture forbids the wait.
fn wait_for(device: i32) -> Result<bool> {
    order::wait_for_devices(&[vec![device], process::get()?.device(device)?.peers()].concat())
}

/// For `pool_enable_peer`.
pub fn open_imports_to(device: i32, peer: i32) -> Result<()> {
    let open = |windows: &mut Windows| windows.open_to(0..u64::MAX, device, peer);
    exporters()
        .iter()
        .try_for_each(|exporter| exporter.lock().windows.values_mut().try_for_each(open))
}
