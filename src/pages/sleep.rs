//! Pages that give their memory back and keep their addresses.
//!
//! A sleeping page stays in the books with all of its mappings, so it can be released like any other.
//! Invariant: the books say what the driver has after each call, so any step that fails can be repeated.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;
use std::sync::Weak;

use super::{Mapping, MappingState, Page, Pages, new_id, with_retries};
use crate::driver::memory;
use crate::error::Result;
use crate::hash;

impl Pages {
    pub(super) fn is_mapped(&self, address: u64) -> bool {
        self.mappings[&address].state != MappingState::Asleep
    }

    pub(super) fn set_state(&mut self, address: u64, state: MappingState) {
        self.mappings.get_mut(&address).expect("it is a mapping").state = state;
    }

    /// By its home, every address that each of these pages has, the home too.
    pub fn addresses_of(&self, homes: impl Iterator<Item = u64>) -> BTreeMap<u64, Vec<u64>> {
        let mut by_page = hash::new();
        by_page.extend(homes.map(|home| (self.mappings[&home].page, (home, Vec::new()))));
        for (&address, mapping) in &self.mappings {
            by_page.entry(mapping.page).and_modify(|(_, addresses)| addresses.push(address));
        }
        by_page.into_values().collect()
    }

    /// The bytes that `map_again` would take from the driver for a page.
    pub fn bytes_to_wake(&self, home: u64) -> u64 {
        let page = &self.mapped[&self.mappings[&home].page];
        if page.handle.is_none() { page.size } else { 0 }
    }

    /// Unmaps an address in the driver alone. The page keeps its contents.
    pub fn unmap_for_sleep(&mut self, address: u64) -> Result<()> {
        if self.is_mapped(address) {
            self.account_at(address).count_mapping_call();
            memory::unmap(address, self.mappings[&address].size)?;
            self.set_state(address, MappingState::Asleep);
        }
        Ok(())
    }

    /// The same for many. Neighbours of one size, in one reservation, take one call.
    pub fn unmap_together(&mut self, mut addresses: Vec<u64>) -> Result<()> {
        addresses.retain(|&address| self.is_mapped(address));
        addresses.sort_unstable();
        let size = |address: &u64| self.mappings[address].size;
        let joins = |low: &u64, high: &u64| {
            (low + size(low), size(low)) == (*high, size(high))
                && !self.reservations.contains_key(high)
        };
        for run in addresses.chunk_by(joins).collect::<Vec<_>>() {
            self.account_at(run[0]).count_mapping_call();
            memory::unmap(run[0], self.mappings[&run[0]].size * run.len() as u64)?;
            run.iter().for_each(|&address| self.set_state(address, MappingState::Asleep));
        }
        Ok(())
    }

    /// Makes fewer pages, if it can, of those in `block` that have no memory and no second address.
    /// `next` gives a page's size from the bytes that are left. `homes` follows the change.
    pub fn cut_again(
        &mut self,
        block: Range<u64>,
        homes: &mut BTreeSet<u64>,
        next: impl Fn(u64) -> u64,
    ) {
        let is_bare = |range: &Range<u64>| {
            let page = &self.mapped[&self.mappings[&range.start].page];
            page.handle.is_none() && page.mappings == 1
        };
        for run in self.runs(self.inside(block).filter(is_bare)) {
            let rest = |start: u64| (start < run.end).then(|| start..start + next(run.end - start));
            let new: Vec<_> =
                std::iter::successors(rest(run.start), |last| rest(last.end)).collect();
            let old: Vec<_> = self.starts_in(run.clone()).collect();
            if new.len() >= old.len() {
                continue;
            }
            let &mut Page { abilities, account, .. } = self.page_mut(run.start);
            for home in old {
                self.mappings.remove(&home).map(|mapping| self.mapped.remove(&mapping.page));
                homes.remove(&home);
            }
            for Range { start, end } in new {
                let (id, size, imported) = (new_id(), end - start, Weak::new());
                let page = Page { handle: None, size, abilities, mappings: 1, account, imported };
                self.mapped.insert(id, page);
                self.mappings
                    .insert(start, Mapping { page: id, size, state: MappingState::Asleep });
                homes.insert(start);
            }
        }
    }

    /// Gives back the memory of a page that is unmapped at all of its addresses.
    pub fn release_for_sleep(&mut self, home: u64) -> Result<()> {
        let page = self.page_mut(home);
        if let Some(handle) = page.handle {
            with_retries(|| memory::release(handle))?;
            page.handle = None;
            page.account.lose(page.size);
        }
        Ok(())
    }

    /// Maps and opens those of `addresses` that are not awake, on new memory where the old is gone.
    pub fn map_again(&mut self, mut addresses: Vec<u64>) -> Result<()> {
        addresses.retain(|address| self.mappings[address].state != MappingState::Awake);
        addresses.sort_unstable();
        addresses.dedup();
        for &address in &addresses {
            if self.is_mapped(address) {
                continue;
            }
            let (device, page) = (self.device, self.page_mut(address));
            let handle = match page.handle {
                Some(handle) => handle,
                None => {
                    let handle =
                        with_retries(|| memory::create(device, page.size, page.abilities))?;
                    page.account.gain(page.size);
                    *page.handle.insert(handle)
                }
            };
            with_retries(|| memory::map(address, page.size, handle))?;
            self.set_state(address, MappingState::Waking);
        }
        let ranges =
            addresses.iter().map(|&address| address..address + self.mappings[&address].size);
        self.runs(ranges).into_iter().try_for_each(|run| self.grant(run))?;
        addresses.into_iter().for_each(|address| self.set_state(address, MappingState::Awake));
        Ok(())
    }
}
