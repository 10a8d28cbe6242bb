//! The blocks that this process has imported: opening them, and closing them after their work.
//!
//! An exporter is connected for as long as something of its is imported. Invariant: a lease ends only
//! after this process has unmapped the pages that it alone stood for.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::{Arc, Weak};

use super::connection::{Connection, unexpected};
use super::handle::{ExporterName, Handle};
use super::messages::{Answer, Request};
use super::refusal;
use super::windows::Windows;
use crate::abi::{POOL_ERROR_INVALID_POINTER, pool_ipc_handle_t};
use crate::driver::{Context, code};
use crate::error::{Error, Result};
use crate::sync::Lock;
use crate::{order, process};

struct Exporter {
    connection: Connection,
    windows: Windows,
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

struct Imports {
    exporters: BTreeMap<ExporterName, Weak<Lock<Exporter>>>,
    /// By the block's address, once for each time that it was imported.
    open: BTreeMap<u64, Vec<Import>>,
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
    let new = Exporter { connection: Connection::to(name)?, windows: Windows::default() };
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
    let opened = locked.open(handle, context, &mut range);
    for peer in device.peers().into_iter().filter(|_| opened.is_ok()) {
        locked.windows.open_to(range.clone(), device.number, peer);
    }
    drop(locked);
    let import = Import { exporter, lease, context, range, is_user: true };
    match opened {
        Ok((address, _)) => IMPORTS.lock().open.entry(address).or_default().push(import),
        Err(_) => drop(end_or_keep(import)),
    }
    opened
}

impl Exporter {
    /// `range` gets the pages that have gained a user, even after a failure.
    fn open(
        &mut self,
        Handle { address, token, .. }: Handle,
        context: &'static Context,
        range: &mut Range<u64>,
    ) -> Result<(u64, u64)> {
        let (lease, _entered) = (self.connection.next_number(), context.enter()?);
        match self.connection.ask(Request::Open { address, token })?.0 {
            Answer::InSlab { size, offset, id, handle } => {
                *range = self.windows.join_or_open_slab(id, handle, context)?;
                Ok((range.start + offset, size))
            }
            Answer::OnPages { size, offset, bytes, first } => {
                let is_all = first.iter().map(|&(_, size)| size).sum::<u64>() == bytes;
                match is_all.then(|| self.windows.join(&first, context)).flatten() {
                    Some(joined) => *range = joined,
                    None => {
                        *range = self.windows.reserve(bytes, context)?;
                        self.fetch(lease, range.clone())?;
                        self.windows.open(range.clone(), context.device)?;
                    }
                }
                Ok((range.start + offset, size))
            }
            _ => Err(unexpected()),
        }
    }

    /// Fills a new window with the pages of a lease.
    fn fetch(&mut self, lease: u64, Range { mut start, end }: Range<u64>) -> Result<()> {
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
                self.windows.map(start, page, descriptor)?;
                (start, first) = (start + page.1, first + 1);
            }
        }
        Ok(())
    }
}

/// Ends an import that has no work pending. After a failure it is among those that are closing.
fn end_or_keep(mut import: Import) -> Result<()> {
    let mut exporter = import.exporter.lock();
    if std::mem::take(&mut import.is_user) {
        exporter.windows.leave(import.range.clone());
    }
    let ended = exporter.windows.unmap_unused(import.range.clone());
    if ended.is_ok() {
        exporter.connection.close(import.lease);
    }
    drop(exporter);
    ended.inspect_err(|_| IMPORTS.lock().closing.push(import))
}

pub fn close_import(address: u64) -> Result<()> {
    if address == 0 {
        return Ok(());
    }
    process::started()?;
    let mut imports = IMPORTS.lock();
    let Some(import) = imports.open.get_mut(&address).and_then(Vec::pop) else {
        let message = format!(
            "{address:#x} is not an open import: it is foreign, interior or already closed"
        );
        return Err(Error::new(POOL_ERROR_INVALID_POINTER, message));
    };
    if imports.open[&address].is_empty() {
        imports.open.remove(&address);
    }
    drop(imports);
    let ended = end_after_work(vec![import]);
    let _ = finish_closes();
    ended.or_else(|error| if error.is(code::DEINITIALIZED) { Ok(()) } else { Err(error) })
}

/// Tries again to end the imports that are closing.
pub fn finish_closes() -> Result<()> {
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
pub fn open_imports_to(device: i32, peer: i32) {
    let exporters: Vec<_> = IMPORTS.lock().exporters.values().filter_map(Weak::upgrade).collect();
    exporters
        .iter()
        .for_each(|exporter| exporter.lock().windows.open_to(0..u64::MAX, device, peer));
}
