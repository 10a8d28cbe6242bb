//! Memory for network cards: slabs that are each one page, alone in a reservation.
//!
//! Registration has broken on buffers over several handles, and goes stale when a page moves.
//! Invariant: such a page is mapped once, at the start of its reservation.

use std::collections::BTreeSet;

use super::counts::{Account, PageCounts};
use super::{Pages, is_mapping_trouble, with_retries};
use crate::driver::device::{advertised_abilities, recommended_granularity};
use crate::driver::memory::{self, Abilities};
use crate::error::Result;
use crate::log::log;

/// How a device's network slabs are made.
#[derive(Clone, Copy)]
pub struct NetworkForm {
    pub granularity: u64,
    abilities: Abilities,
}

#[derive(Default)]
pub(super) struct Network {
    /// `None` until it is probed, and `Some(None)` if no page can be mapped.
    form: Option<Option<NetworkForm>>,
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

impl Pages {
    /// The most able form that the driver really gives, found once. `None` if there is none.
    pub fn network_form(&mut self) -> Result<Option<NetworkForm>> {
        if let Some(known) = self.network.form {
            return Ok(known);
        }
        let all = advertised_abilities(self.device)?;
        let mut forms = vec![all];
        for fewer in [
            Abilities { rdma: false, ..all },
            Abilities { export: false, ..all },
            Abilities::default(),
        ] {
            forms.extend(Some(fewer).filter(|fewer| !forms.contains(fewer)));
        }
        let mut found = None;
        for abilities in forms {
            match self.probe(abilities) {
                Ok(form) => found = Some(form),
                Err(error) if is_mapping_trouble(&error) => {
                    log!(
                        info,
                        device = self.device,
                        "no network memory with {abilities:?}: {error}"
                    );
                    continue;
                }
                Err(error) => return Err(error),
            }
            break;
        }
        Ok(*self.network.form.insert(found))
    }

    /// Goes through a page's whole life, since on WSL2 only setting its access fails.
    fn probe(&self, abilities: Abilities) -> Result<NetworkForm> {
        let size = with_retries(|| recommended_granularity(self.device, abilities))?;
        let address = with_retries(|| memory::reserve(size, size))?;
        let mut is_mapped = false;
        let worked =
            with_retries(|| memory::create(self.device, size, abilities)).and_then(|handle| {
                let opened = with_retries(|| memory::map(address, size, handle)).and_then(|()| {
                    let opened = with_retries(|| memory::grant(address, size, &[self.device]));
                    is_mapped = with_retries(|| memory::unmap(address, size)).is_err();
                    opened
                });
                let _ = with_retries(|| memory::release(handle));
                opened
            });
        if !is_mapped {
            let _ = with_retries(|| memory::unreserve(address, size));
        }
        worked.map(|()| NetworkForm { granularity: size, abilities })
    }

    /// `size` is a multiple of the form's granularity.
    pub fn add_network_slab(
        &mut self,
        heap: &'static PageCounts,
        (size, align): (u64, u64),
        NetworkForm { granularity, abilities }: NetworkForm,
    ) -> Result<u64> {
        let range =
            self.reserve_aligned(heap, (size, size), granularity, align.max(granularity))?;
        let start = range.start;
        let added = with_retries(|| memory::create(self.device, size, abilities))
            .and_then(|handle| self.add_page(start, size, handle, abilities))
            .and_then(|()| self.grant(range));
        match added {
            Ok(()) => _ = self.network.slabs.insert(start),
            Err(_) if self.mappings.contains_key(&start) => _ = self.remove_network_slab(start),
            Err(_) => _ = with_retries(|| self.unreserve(start)),
        }
        added.map(|()| start)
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
