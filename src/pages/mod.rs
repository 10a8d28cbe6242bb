//! What one device has from the driver: reservations, pages, their mappings, and slabs.
//!
//! It makes those calls and keeps the books, for the device and for each heap. It knows nothing of
//! blocks or streams: the caller says when an address is safe to unmap.
//!
//! Invariant: each page and slab that the driver has given is counted for the device, and for at most
//! one heap.

mod counts;
mod exports;
mod network;
mod reset;
mod slabs;
mod sleep;
pub mod stale;

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Weak;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use crate::driver::memory::{self, Abilities, Handle};
use crate::driver::{self, code};
use crate::error::{Error, Result};
use crate::hash::{self, Map};
use counts::Account;
pub use counts::PageCounts;
pub use exports::{Backing, ImportedPage};
pub use network::NetworkSlab;
pub use slabs::footprint;

/// Of a call that fails for no lasting reason.
const RETRIES: usize = 2;

/// Never given to another page or slab of the process.
pub type PageId = u64;

/// A page is released with its last mapping, as only then does its memory come back.
struct Page {
    /// `None` while it sleeps. It is then not held.
    handle: Option<Handle>,
    size: u64,
    abilities: Abilities,
    mappings: u32,
    account: Account,
    /// It lives for as long as another process has the page.
    imported: Weak<ImportedPage>,
}

#[derive(Clone, Copy)]
struct Mapping {
    page: PageId,
    size: u64,
    state: MappingState,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum MappingState {
    Awake,
    /// The driver has nothing at the address.
    Asleep,
    /// Mapped again, as yet without access.
    Waking,
}

struct Reservation {
    base: u64,
    size: u64,
    account: Account,
}

pub struct Pages {
    device: i32,
    /// Other devices that may use every page.
    peers: Vec<i32>,
    /// By the first address in use, which is above the base if stale addresses lie there.
    reservations: BTreeMap<u64, Reservation>,
    /// A page is here once for its home and once for each view, and for its last home until that is unmapped.
    mappings: BTreeMap<u64, Mapping>,
    mapped: Map<PageId, Page>,
    /// Pages with no mapping, whose release has failed so far.
    unreleased: Vec<Page>,
    slabs: BTreeMap<u64, slabs::Slab>,
    network: network::Network,
    /// Those of ordinary pages, once one has been created.
    abilities: Option<Abilities>,
    leftovers: reset::Leftovers,
    counts: &'static PageCounts,
}

impl Pages {
    pub fn new(device: i32, counts: &'static PageCounts) -> Self {
        Self {
            device,
            peers: Vec::new(),
            reservations: BTreeMap::new(),
            mappings: BTreeMap::new(),
            mapped: hash::new(),
            unreleased: Vec::new(),
            slabs: BTreeMap::new(),
            network: network::Network::default(),
            abilities: None,
            leftovers: reset::Leftovers::default(),
            counts,
        }
    }

    pub fn held(&self) -> u64 {
        self.counts.held()
    }

    fn account(&self, heap: Option<&'static PageCounts>) -> Account {
        Account { device: self.counts, heap }
    }

    /// The account of the heap that has reserved an address.
    fn account_at(&self, address: u64) -> Account {
        self.reservations.range(..=address).next_back().expect("it is reserved").1.account
    }

    /// Reserves about `wanted` bytes of addresses, and at least `least`. Both are multiples of
    /// `unit`, and so is the result, in which no address is stale.
    pub fn reserve(
        &mut self,
        heap: &'static PageCounts,
        wanted: u64,
        least: u64,
        unit: u64,
    ) -> Result<Range<u64>> {
        self.reserve_aligned(heap, (wanted, least), unit, 0)
    }

    /// An `align` of 0 is the smallest granularity.
    fn reserve_aligned(
        &mut self,
        heap: &'static PageCounts,
        (wanted, least): (u64, u64),
        unit: u64,
        align: u64,
    ) -> Result<Range<u64>> {
        let mut size = wanted.max(least);
        // Held meanwhile, or the driver would offer them again.
        let mut useless = Vec::new();
        let reserved = loop {
            let base = match memory::reserve(size, align) {
                Ok(base) => base,
                Err(error) if size == least => break Err(error),
                Err(_) => {
                    size = (size / 2 / unit * unit).max(least);
                    continue;
                }
            };
            let skipped = stale::last_in(base..base + size)
                .map_or(0, |last| (last + 1 - base).next_multiple_of(unit));
            if size - skipped >= least {
                let account = self.account(Some(heap));
                self.reservations.insert(base + skipped, Reservation { base, size, account });
                account.reserve(size);
                break Ok(base + skipped..base + size);
            }
            useless.push((base, size));
        };
        useless.into_iter().for_each(|(base, size)| drop(memory::unreserve(base, size)));
        reserved
    }

    /// Gives back a reservation in which nothing is mapped.
    pub fn unreserve(&mut self, start: u64) -> Result<()> {
        let Reservation { base, size, account } = self.reservations[&start];
        memory::unreserve(base, size)?;
        self.reservations.remove(&start);
        account.unreserve(size);
        Ok(())
    }

    /// Creates a page for the heap that has reserved `address`, and maps it, as yet without access.
    pub fn create(&mut self, address: u64, size: u64) -> Result<()> {
        let (handle, abilities) = self.create_handle(size)?;
        self.add_page(address, size, handle, abilities)
    }

    /// Pages can be exported where the device allows it. The first one finds that out, as the driver
    /// may refuse what it has advertised.
    fn create_handle(&mut self, size: u64) -> Result<(Handle, Abilities)> {
        let create = |abilities| {
            with_retries(|| memory::create(self.device, size, abilities))
                .map(|handle| (handle, abilities))
        };
        if let Some(abilities) = self.abilities {
            return create(abilities);
        }
        let export = driver::device::advertised_abilities(self.device)?.export;
        let created = match create(Abilities { export, rdma: false }) {
            Err(error) if export && is_mapping_trouble(&error) => create(Abilities::default()),
            created => created,
        };
        created.inspect(|&(_, abilities)| self.abilities = Some(abilities))
    }

    fn add_page(
        &mut self,
        address: u64,
        size: u64,
        handle: Handle,
        abilities: Abilities,
    ) -> Result<()> {
        let account = self.account_at(address);
        let page = Page {
            handle: Some(handle),
            size,
            abilities,
            mappings: 1,
            account,
            imported: Weak::new(),
        };
        account.gain(size);
        if let Err(error) = with_retries(|| memory::map(address, size, handle)) {
            let _ = self.release(page);
            return Err(error);
        }
        let id = new_id();
        self.mappings.insert(address, Mapping { page: id, size, state: MappingState::Awake });
        self.mapped.insert(id, page);
        Ok(())
    }

    /// Maps the page at `old` a second time, as yet without access.
    pub fn alias(&mut self, old: u64, address: u64) -> Result<()> {
        let page = self.page_mut(old);
        let handle = page.handle.expect("a sleeping page is in no bin");
        with_retries(|| memory::map(address, page.size, handle))?;
        page.mappings += 1;
        self.mappings.insert(address, self.mappings[&old]);
        Ok(())
    }

    /// The page whose mapping starts at `address`.
    fn page_mut(&mut self, address: u64) -> &mut Page {
        self.mapped.get_mut(&self.mappings[&address].page).expect("a mapped page is counted")
    }

    /// From now on the page at `address` counts for the heap that has reserved that address.
    pub fn hand_over(&mut self, address: u64) {
        let (to, page) = (self.account_at(address), self.page_mut(address));
        page.account.hand_over(to, page.size);
    }

    /// Opens whole adjacent mappings of one reservation to the device and its peers.
    pub fn grant(&self, range: Range<u64>) -> Result<()> {
        let devices: Vec<_> = [self.device].into_iter().chain(self.peers.iter().copied()).collect();
        self.account_at(range.start).count_mapping_call();
        with_retries(|| memory::grant(range.start, range.end - range.start, &devices))
    }

    /// Unmaps one page's address. After a failure it is still mapped.
    pub fn unmap(&mut self, address: u64) -> Result<()> {
        self.unmap_for_sleep(address)?;
        self.counts.changes.fetch_add(1, Relaxed);
        let (id, page) = (self.mappings[&address].page, self.page_mut(address));
        page.mappings -= 1;
        if page.mappings == 0 {
            self.unreleased.extend(self.mapped.remove(&id));
        }
        self.mappings.remove(&address);
        Ok(())
    }

    /// Releases the pages that have lost their last mapping.
    pub fn release_unmapped(&mut self) -> Result<()> {
        while let Some(page) = self.unreleased.pop() {
            self.release(page)?;
        }
        Ok(())
    }

    fn release(&mut self, page: Page) -> Result<()> {
        let Some(handle) = page.handle else { return Ok(()) };
        let released = memory::release(handle);
        match released {
            Ok(()) => page.account.lose(page.size),
            Err(_) => self.unreleased.push(page),
        }
        released
    }

    /// The mapping that has `address` in it.
    pub fn page_at(&self, address: u64) -> Option<Range<u64>> {
        let (&start, page) = self.mappings.range(..=address).next_back()?;
        Some(start..start + page.size).filter(|page| address < page.end)
    }

    /// The mappings that lie wholly inside `range`, lowest first.
    pub fn inside(&self, range: Range<u64>) -> impl DoubleEndedIterator<Item = Range<u64>> {
        let mappings =
            self.mappings.range(range.clone()).map(|(&start, page)| start..start + page.size);
        mappings.filter(move |mapping| mapping.end <= range.end)
    }

    /// The mappings that start in `range`, lowest first.
    pub fn starts_in(&self, range: Range<u64>) -> impl Iterator<Item = u64> {
        self.mappings.range(range).map(|(&start, _)| start)
    }

    pub fn peers(&self) -> &[i32] {
        &self.peers
    }

    /// Joins the mappings, given in address order, that one `grant` can cover.
    pub fn runs(&self, mappings: impl Iterator<Item = Range<u64>>) -> Vec<Range<u64>> {
        let mut runs: Vec<Range<u64>> = Vec::new();
        for mapping in mappings {
            let same_reservation = !self.reservations.contains_key(&mapping.start);
            match runs.last_mut() {
                Some(run) if run.end == mapping.start && same_reservation => run.end = mapping.end,
                _ => runs.push(mapping),
            }
        }
        runs
    }

    /// Opens every mapping, present and future, to `peer`.
    pub fn add_peer(&mut self, peer: i32) -> Result<()> {
        if self.peers.contains(&peer) {
            // The peer may have been reset since, and its access to slabs went with its context.
            return self.open_slabs();
        }
        let runs = self.runs(self.inside(0..u64::MAX).filter(|each| self.is_mapped(each.start)));
        self.peers.push(peer);
        let opened = runs.into_iter().try_for_each(|run| self.grant(run));
        opened.and_then(|()| self.open_slabs()).inspect_err(|_| _ = self.peers.pop())
    }
}

fn new_id() -> PageId {
    static NEXT: AtomicU64 = AtomicU64::new(0);
    NEXT.fetch_add(1, Relaxed)
}

/// Whether a failed create, map or set-access may be the virtual memory calls' own trouble, as on
/// WSL2, where plain allocations go on working.
pub fn is_mapping_trouble(error: &Error) -> bool {
    !error.is(code::OUT_OF_MEMORY) && !error.is_any(&code::STICKY)
}

pub fn with_retries<T>(mut call: impl FnMut() -> Result<T>) -> Result<T> {
    (0..RETRIES).fold(call(), |result, _| match result {
        Err(error) if is_mapping_trouble(&error) => call(),
        result => result,
    })
}
