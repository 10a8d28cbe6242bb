//! The exporter: one socket, and one thread that answers importers and keeps their leases.
//!
//! Invariant: a lease ends only at its importer's word or when that one's end of the socket closes.
//! No fault on this side drops a connection, since the importer would go on using the memory.

use std::collections::BTreeMap;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::time::Instant;

use once_cell::sync::OnceCell;
use rustix::io::Errno;
use rustix::rand::{GetRandomFlags, getrandom};

use super::descriptors::Descriptor;
use super::handle::{ExporterName, Handle};
use super::messages::{Answer, BATCH, Page, Request};
use super::socket::{Listener, PAUSE, Socket};
use super::{failed_to, refusal};
use crate::abi::{POOL_ERROR_INTERNAL, pool_ipc_handle_t};
use crate::device::{Imported, heap_of};
use crate::error::{Error, Result};
use crate::heap::{Block, Token};
use crate::pages::{Backing, ImportedPage};
use crate::{background, process};

static NAME: OnceCell<ExporterName> = OnceCell::new();

pub fn export(address: u64) -> Result<pool_ipc_handle_t> {
    if address == 0 {
        return Ok(Handle::default().to_bytes());
    }
    let found = process::started()?.zip(block_at(address));
    let (process, block) = found.ok_or_else(|| Error::invalid_pointer(address))?;
    let token = process.device_of(block.heap).export(&block, random()?)?;
    Ok(Handle { exporter: *NAME.get_or_try_init(start)?, token, address }.to_bytes())
}

pub fn has_exported() -> bool {
    NAME.get().is_some()
}

fn block_at(address: u64) -> Option<Block> {
    heap_of(address)?.block(address)
}

fn random() -> Result<u128> {
    let mut bytes = [0; 16];
    getrandom(&mut bytes, GetRandomFlags::empty()).map_err(failed_to("get random bytes"))?;
    Ok(u128::from_ne_bytes(bytes))
}

fn start() -> Result<ExporterName> {
    let name = random()?;
    let listener = Listener::new(name).map_err(failed_to("open a socket for importers"))?;
    let mut server = Server { listener, importers: Vec::new() };
    background::repeat("vmmpool-export", move || server.round())
        .map_err(failed_to("start a thread for importers"))?;
    Ok(name)
}

struct Server {
    listener: Listener,
    importers: Vec<Importer>,
}

struct Importer {
    socket: Socket,
    leases: BTreeMap<u64, Imported>,
}

impl Server {
    /// False once the process is exiting.
    fn round(&mut self) -> bool {
        let Ok((is_called, news)) =
            self.listener.wait(self.importers.iter().map(|each| &each.socket))
        else {
            std::thread::sleep(PAUSE);
            return true;
        };
        let mut news = news.into_iter();
        let serve = || self.importers.retain_mut(|each| news.next() != Some(true) || each.serve());
        if !background::unless_exiting(serve) {
            return false;
        }
        match is_called.then(|| self.listener.accept()) {
            Some(Ok(socket)) => self.importers.push(Importer { socket, leases: BTreeMap::new() }),
            None | Some(Err(Errno::ACCESS)) => {}
            // With no descriptor to spare the caller stays in the queue, and would keep this thread busy.
            Some(Err(_)) => std::thread::sleep(PAUSE),
        }
        true
    }
}

impl Importer {
    /// Answers one request. False if the importer has gone.
    fn serve(&mut self) -> bool {
        let request = match self.socket.receive(Instant::now()) {
            Ok((message, _)) => Request::decode(&message),
            Err(error) => return error != Errno::CONNRESET,
        };
        let Some((number, request)) = request else { return true };
        let answered = catch_unwind(AssertUnwindSafe(|| {
            let (answer, descriptors) = self.answer(number, request)?;
            self.socket
                .send(&answer.encode(number), &descriptors)
                .map_err(failed_to("send an answer"))
        }));
        let bug = |_| Err(Error::new(POOL_ERROR_INTERNAL, "vmmpool met a bug of its own"));
        if let Err(error) = answered.unwrap_or_else(bug) {
            let _ = self
                .socket
                .send(&Answer::Refused(error.status(), error.to_string()).encode(number), &[]);
        }
        true
    }

    fn answer(&mut self, number: u64, request: Request) -> Result<(Answer, Vec<Descriptor>)> {
        match request {
            Request::Open { address, token } => {
                let lent = lend(address, token)?;
                let answer = describe(&lent);
                self.leases.insert(number, lent);
                Ok((answer, Vec::new()))
            }
            Request::Fetch { lease, first } => {
                let Some(lent @ Imported { backing: Backing::Pages(pages), .. }) =
                    self.leases.get(&lease)
                else {
                    return Err(refusal("there is no such lease"));
                };
                let pages = batch(pages, first as usize);
                let open = |page: &Arc<_>| lent.descriptor(page, |make| Descriptor::open(make));
                Ok((Answer::Fetched(listed(pages)), pages.iter().map(open).collect::<Result<_>>()?))
            }
            Request::Close { lease } => {
                self.leases.remove(&lease);
                Ok((Answer::Closed, Vec::new()))
            }
        }
    }
}

fn lend(address: u64, token: Token) -> Result<Imported> {
    let (process, block) = (process::get()?, block_at(address));
    let lent = block.map(|block| process.device_of(block.heap).lend(&block, token)).transpose()?;
    lent.flatten().ok_or_else(|| {
        refusal("the handle is stale: its block has been freed, or its device reset")
    })
}

fn batch(pages: &[Arc<ImportedPage>], first: usize) -> &[Arc<ImportedPage>] {
    let rest = pages.get(first..).unwrap_or_default();
    &rest[..rest.len().min(BATCH)]
}

fn listed(pages: &[Arc<ImportedPage>]) -> Vec<Page> {
    pages.iter().map(|page| (page.id, page.size)).collect()
}

fn describe(&Imported { size, offset, ref backing, .. }: &Imported) -> Answer {
    match *backing {
        Backing::Pages(ref pages) => {
            let bytes = pages.iter().map(|page| page.size).sum();
            Answer::OnPages { size, offset, bytes, first: listed(batch(pages, 0)) }
        }
        Backing::Slab(id, handle) => Answer::InSlab { size, offset, id, handle },
    }
}
