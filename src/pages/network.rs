//! Memory for network cards: slabs that are each one page, alone in a reservation.
//!
//! Registration has broken on buffers over several handles, and goes stale when a page moves.
//! Invariant: such a page is mapped once, at the start of its reservation.

use std::collections::BTreeSet;

use super::counts::{Account, PageCounts};
use super::{Pages, is_mapping_trouble, with_retries};
use crate::driver::code;
use crate::driver::device::{advertised_abilities, recommended_granularity};
use crate::driver::memory::{self, Abilities};
use crate::error::Result;
use crate::log::log;

/// What has come of asking for a network slab.
pub enum NetworkSlab {
    At(u64),
    /// It would take this many bytes more than there is room for.
    Short(u64),
    /// The driver maps no page, or has no addresses for one. A plain allocation can still serve.
    Unmappable,
}

#[derive(Default)]
pub(super) struct Network {
    /// `None` until it is probed, and `Some(None)` if no page can be mapped.
    abilities: Option<Option<Abilities>>,
    slabs: BTreeSet<u64>,
}

impl Network {
    pub fn has_slab(&self, start: u64) -> bool {
        self.slabs.contains(&start)
    }

    /// Their pages and reservations are forgotten with all the others.
    pub fn forget_slabs(&mut self) {
        self.slabs.clear();
    }
}

/// Every way of doing without some of these abilities, best first.
fn fallbacks(all: Abilities) -> Vec<Abilities> {
    let (without_rdma, without_export) =
        (Abilities { rdma: false, ..all }, Abilities { export: false, ..all });
    let mut forms = vec![all];
    for fewer in [without_rdma, without_export, Abilities::default()] {
        if !forms.contains(&fewer) {
            forms.push(fewer);
        }
    }
    forms
}

impl Pages {
    /// The first slab is the probe, since on WSL2 only setting its access fails. Later ones get the
    /// abilities that it got.
    pub fn add_network_slab(
        &mut self,
        heap: &'static PageCounts,
        shape: (u64, u64),
        room: u64,
    ) -> Result<NetworkSlab> {
        match self.network.abilities {
            Some(Some(known)) => return self.map_network_slab(heap, shape, room, known),
            Some(None) => return Ok(NetworkSlab::Unmappable),
            None => {}
        }
        for abilities in fallbacks(advertised_abilities(self.device)?) {
            match self.map_network_slab(heap, shape, room, abilities) {
                Err(error) if is_mapping_trouble(&error) => {
                    log!(
                        info,
                        device = self.device,
                        "no network memory with {abilities:?}: {error}"
                    );
                }
                added @ Ok(NetworkSlab::At(_)) => {
                    self.network.abilities = Some(Some(abilities));
                    return added;
                }
                undecided => return undecided,
            }
        }
        self.network.abilities = Some(None);
        Ok(NetworkSlab::Unmappable)
    }

    fn map_network_slab(
        &mut self,
        heap: &'static PageCounts,
        (size, align): (u64, u64),
        room: u64,
        abilities: Abilities,
    ) -> Result<NetworkSlab> {
        let unit = with_retries(|| recommended_granularity(self.device, abilities))?;
        let size = size.next_multiple_of(unit);
        if size > room {
            return Ok(NetworkSlab::Short(size - room));
        }
        let reserve = || self.reserve_aligned(heap, (size, size), unit, align.max(unit));
        let range = match with_retries(reserve) {
            Err(error) if error.is(code::OUT_OF_MEMORY) => return Ok(NetworkSlab::Unmappable),
            reserved => reserved?,
        };
        let start = range.start;
        let added = with_retries(|| memory::create(self.device, size, abilities))
            .and_then(|handle| self.add_page(start, size, handle, abilities))
            .and_then(|()| self.grant(range));
        match added {
            Ok(()) => _ = self.network.slabs.insert(start),
            Err(_) if self.mappings.contains_key(&start) => _ = self.remove_network_slab(start),
            Err(_) => _ = with_retries(|| self.unreserve(start)),
        }
        added.map(|()| NetworkSlab::At(start))
    }

    /// After a failure the slab is still there. A page that cannot be released yet is released later.
    pub(super) fn remove_network_slab(&mut self, start: u64) -> Result<()> {
        with_retries(|| self.unmap(start))?;
        self.network.slabs.remove(&start);
        let _ = self.release_unmapped();
        let _ = with_retries(|| self.unreserve(start));
        Ok(())
    }

    pub(super) fn hand_network_slab_over(&mut self, start: u64, to: Account) {
        let reservation = self.reservations.get_mut(&start).expect("it is reserved");
        std::mem::replace(&mut reservation.account, to).unreserve(reservation.size);
        to.reserve(reservation.size);
        self.hand_over(start);
    }
}
