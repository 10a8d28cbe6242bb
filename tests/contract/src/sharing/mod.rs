//! Export and import, between real processes.
//!
//! The stand-in sees no race between processes, so these tests judge by bytes, addresses and counts.

mod access;
mod deaths;
mod devices;
mod lifetime;
mod resources;
mod routes;

use crate::support::api::{Handle, refused};
use crate::support::*;

/// More small pages than three answers carry.
const MANY_PAGES: u64 = 100 * SMALL_PAGE;

fn on(backends: &[Backend]) -> Setup {
    Setup::on(backends).ordinary().bytes()
}

fn routes() -> Setup {
    on(&[Backend::Pages, Backend::Slabs, Backend::Fixed, Backend::Network])
}

fn pages() -> Setup {
    on(&[Backend::Pages])
}

fn small_pages() -> Setup {
    pages().env("VMMPOOL_PAGE_SIZE", SMALL_PAGE)
}

/// What the process's descriptors lead to.
fn descriptors() -> Vec<String> {
    let entries = std::fs::read_dir("/proc/self/fd").unwrap();
    let links = entries.filter_map(|entry| std::fs::read_link(entry.unwrap().path()).ok());
    links.map(|link| link.display().to_string()).collect()
}

fn sockets() -> usize {
    descriptors().iter().filter(|link| link.starts_with("socket:")).count()
}

#[track_caller]
fn assert_stale(peer: &Peer, handle: Handle) {
    refused(peer.import(handle), Status::SHARING).says(&["stale"]);
}
