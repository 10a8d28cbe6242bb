//! A block's export, and the leases of the processes that have imported it.
//!
//! The block owns its export, so nothing outlasts the block but the leases. Invariant: no lease begins
//! after the free, and the free's fence completes when the last one ends.

use std::sync::Arc;

use crate::driver::Context;
use crate::fence::Fence;
use crate::order::Keeper;
use crate::sync::Lock;

/// The secret that an importer must know.
pub type Token = u128;

pub struct Export {
    pub token: Token,
    importers: Lock<Importers>,
}

#[derive(Default)]
struct Importers {
    leases: usize,
    is_freed: bool,
    /// It keeps the bytes of a freed block for the remaining leases.
    keeper: Option<Keeper>,
}

/// While it lives, the block's bytes serve nobody else.
pub struct Lease(Arc<Export>);

impl Export {
    pub(super) fn new(token: Token) -> Arc<Self> {
        Arc::new(Self { token, importers: Lock::default() })
    }

    /// `None` unless the token is right and the block is still live.
    pub fn lease(self: &Arc<Self>, token: Token) -> Option<Lease> {
        let mut importers = self.importers.lock();
        (token == self.token && !importers.is_freed).then(|| {
            importers.leases += 1;
            Lease(Arc::clone(self))
        })
    }

    /// For the block's free: the fence of the last lease's end, if there is a lease. No heap may be locked.
    pub fn end(&self, context: &'static Context) -> Option<Fence> {
        let mut importers = self.importers.lock();
        importers.is_freed = true;
        let is_imported = importers.leases > 0;
        is_imported.then(|| importers.keeper.get_or_insert_with(|| Keeper::new(context)).defer())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let mut importers = self.0.importers.lock();
        importers.leases -= 1;
        let is_last = importers.leases == 0;
        if let Some(keeper) = importers.keeper.take_if(|_| is_last) {
            keeper.end_finished();
        }
    }
}
