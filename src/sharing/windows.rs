//! One exporter's memory as one context of this process has mapped it.
//!
//! A *window* is a reservation with the pages of one import side by side, or an opened slab. Later
//! imports that lie on the same pages use it too. Invariant: a page is mapped for exactly as long as it
//! has users, unless the driver refuses the unmap, and a window lasts as long as its last page.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::os::fd::AsFd;

use super::descriptors::Descriptor;
use super::messages::Page;
use crate::device::DriverScope;
use crate::driver::memory::{self, Handle};
use crate::driver::{Context, LegacyHandle, code, ipc};
use crate::error::Result;
use crate::pages::PageId;

#[derive(Clone, Copy)]
struct Window {
    end: u64,
    is_slab: bool,
}

struct Mapped {
    id: PageId,
    size: u64,
    /// Until it is released, which is right after it is mapped. The mapping keeps the memory.
    handle: Option<Handle>,
    users: usize,
    /// Those of them that have been closed, and so may have waited for the device already.
    leaving: usize,
    /// The other devices that have been given access.
    peers: Vec<i32>,
}

/// Each context has its own, since after a reset a new slab may open at the address of an old one.
pub struct Windows {
    context: &'static Context,
    /// By their starts.
    windows: BTreeMap<u64, Window>,
    /// By their addresses.
    pages: BTreeMap<u64, Mapped>,
    /// Of the pages that are ready for more users.
    addresses: BTreeSet<(PageId, u64)>,
}

impl Windows {
    pub fn new(context: &'static Context) -> Self {
        let (windows, pages, addresses) = Default::default();
        Self { context, windows, pages, addresses }
    }

    fn window_at(&self, address: u64) -> (u64, &Window) {
        let (&start, window) =
            self.windows.range(..=address).next_back().expect("it is in a window");
        (start, window)
    }

    /// Adds a user to `pages`, if they lie side by side in a window.
    pub fn join(&mut self, pages: &[Page]) -> Option<Range<u64>> {
        let &(first, _) = pages.first()?;
        let bytes = pages.iter().try_fold(0u64, |sum, &(_, size)| sum.checked_add(size))?;
        let starts = self.addresses.range((first, 0)..=(first, u64::MAX));
        let range = starts.map(|&(_, start)| start..start.saturating_add(bytes)).find(|range| {
            let (_, window) = self.window_at(range.start);
            let there = self.pages.range(range.clone()).map(|(_, page)| (page.id, page.size));
            range.end <= window.end && there.eq(pages.iter().copied())
        })?;
        self.pages.range_mut(range.clone()).for_each(|(_, page)| page.users += 1);
        Some(range)
    }

    fn add_page(&mut self, address: u64, (id, size): Page, handle: Option<Handle>) {
        self.pages
            .insert(address, Mapped { id, size, handle, users: 1, leaving: 0, peers: Vec::new() });
    }

    /// A slab counts as one page of one byte, since only its start matters.
    pub fn join_or_open_slab(
        &mut self,
        id: PageId,
        handle: LegacyHandle,
        scope: &DriverScope,
    ) -> Result<Range<u64>> {
        if let Some(range) = self.join(&[(id, 1)]) {
            return Ok(range);
        }
        let start = ipc::open_plain(handle, scope.guards())?;
        self.windows.insert(start, Window { end: start + 1, is_slab: true });
        self.add_page(start, (id, 1), None);
        self.addresses.insert((id, start));
        Ok(start..start + 1)
    }

    /// An empty window, which `unmap_unused` gives back.
    pub fn reserve(&mut self, bytes: u64) -> Result<Range<u64>> {
        let start = memory::reserve(bytes, 0)?;
        self.windows.insert(start, Window { end: start + bytes, is_slab: false });
        Ok(start..start + bytes)
    }

    /// Maps a page in a window, with one user and as yet no access.
    pub fn map(&mut self, address: u64, page: Page, descriptor: &Descriptor) -> Result<()> {
        let handle = ipc::import(descriptor.as_fd())?;
        let mapped = memory::map(address, page.1, handle);
        let unreleased = memory::release(handle).is_err().then_some(handle);
        match mapped {
            Ok(()) => self.add_page(address, page, unreleased),
            Err(_) => drop(unreleased.map(memory::release)),
        }
        mapped
    }

    /// Gives the device access to a window that is full.
    pub fn open(&mut self, window: Range<u64>) -> Result<()> {
        memory::grant(window.start, window.end - window.start, &[self.context.device])?;
        self.addresses.extend(self.pages.range(window).map(|(&address, page)| (page.id, address)));
        Ok(())
    }

    /// Lets a peer of `device` use the pages of a range, if they were imported for that device.
    pub fn open_to(&mut self, range: Range<u64>, device: i32, peer: i32) -> Result<()> {
        if self.context.device != device || !self.context.is_alive()? {
            return Ok(());
        }
        for address in self.pages.range(range).map(|(&address, _)| address).collect::<Vec<_>>() {
            let is_slab = self.window_at(address).1.is_slab;
            let page = self.pages.get_mut(&address).expect("it was just found");
            if is_slab {
                // Starting a context only for this would cost that device's memory.
                Context::if_active(peer)?.map_or(Ok(()), |peer| peer.reach(self.context))?;
            } else if !page.peers.contains(&peer) {
                match memory::grant(address, page.size, &[peer]) {
                    // The page may be on a third device, which the peer cannot reach.
                    Err(error) if !error.is_any(&code::UNREACHABLE) => return Err(error),
                    _ => page.peers.push(peer),
                }
            }
        }
        Ok(())
    }

    /// Notes that a user of a range has been closed. Says whether each page has another that is open.
    pub fn begin_leaving(&mut self, range: Range<u64>) -> bool {
        self.pages.range_mut(range.clone()).for_each(|(_, page)| page.leaving += 1);
        self.pages.range(range).all(|(_, page)| page.users > page.leaving)
    }

    /// Takes such a user from the pages. The last one of each must have waited for the device.
    pub fn leave(&mut self, range: Range<u64>) {
        for (_, page) in self.pages.range_mut(range) {
            (page.users, page.leaving) = (page.users - 1, page.leaving - 1);
        }
    }

    /// Unmaps the pages of a range that have no user, and gives back their window if it is then empty.
    /// After a failure it can be called again.
    pub fn unmap_unused(&mut self, range: Range<u64>) -> Result<()> {
        let Some((&start, window)) = self
            .windows
            .range(..=range.start)
            .next_back()
            .filter(|(_, window)| range.start < window.end)
        else {
            return Ok(());
        };
        let (Window { end, is_slab }, context) = (*window, self.context);
        // A reset has closed the slabs. Whether mappings outlive one is not documented.
        let (was_reset, mut is_bare) = (!context.is_alive()?, true);
        let scope = (!was_reset).then(|| DriverScope::enter(context)).transpose()?;
        // A range from a failed close may be older than the window that is there now.
        let within = self.pages.range(range.start..range.end.min(end));
        let unused = within.filter(|(_, page)| page.users == 0);
        for address in unused.map(|(&address, _)| address).collect::<Vec<_>>() {
            let page = self.pages.get_mut(&address).expect("it was just found");
            page.handle.map_or(Ok(()), memory::release)?;
            page.handle = None;
            match (is_slab, &scope) {
                (true, None) => {}
                (true, Some(scope)) => ipc::close_plain(address, scope.guards())?,
                (false, None) => is_bare &= memory::unmap(address, page.size).is_ok(),
                (false, Some(_)) => memory::unmap(address, page.size)?,
            }
            self.addresses.remove(&(page.id, address));
            self.pages.remove(&address);
        }
        if self.pages.range(start..end).next().is_none() {
            if !is_slab && is_bare {
                memory::unreserve(start, end - start)?;
            }
            self.windows.remove(&start);
        }
        Ok(())
    }
}
