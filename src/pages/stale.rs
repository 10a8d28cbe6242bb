//! The addresses of blocks that a device reset has taken from their owners.
//!
//! An owner may still free one, and only its address tells which block is meant. So new memory is
//! kept off these addresses, on every device, until that free comes.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::sync::Lock;

static STALE: Lock<BTreeSet<u64>> = Lock::new(BTreeSet::new());

pub fn add(addresses: impl IntoIterator<Item = u64>) {
    STALE.lock().extend(addresses);
}

pub fn remove(address: u64) {
    STALE.lock().remove(&address);
}

pub fn within(range: Range<u64>) -> Vec<u64> {
    STALE.lock().range(range).copied().collect()
}

pub(super) fn contains(address: u64) -> bool {
    STALE.lock().contains(&address)
}

pub(super) fn last_in(range: Range<u64>) -> Option<u64> {
    STALE.lock().range(range).next_back().copied()
}
