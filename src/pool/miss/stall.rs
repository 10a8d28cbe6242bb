//! The last resort of a miss: blocking the host, with no lock held.

use std::time::Duration;

use super::Miss;
use crate::error::Result;
use crate::fence::Fence;
use crate::order;

/// Other threads may take what a stall has freed, so it is worth repeating, but not for ever.
const ROUNDS: usize = 4;
/// A driver thread reports a graph's end, some time after the call that destroyed it has returned.
const GRAPH_GRACE_MS: usize = 50;

impl Miss<'_> {
    pub(super) fn stalling(&mut self) -> Result<Option<u64>> {
        let mut foreign = Ok(());
        for _ in 0..ROUNDS {
            if !self.could_fit() {
                break;
            }
            // Another stream may be held up by something that waits for us. So the caller's own is
            // first, and no more are waited for than twice as many as it takes.
            let mut awaited = self.pool.awaited();
            awaited.sort_unstable_by_key(|&fence| (fence.timeline != self.request.owner, fence));
            let mut waited = 0;
            loop {
                let next = (2 * waited).max(1).min(awaited.len());
                self.pool.stall(&awaited[waited..next], &mut foreign)?;
                if let Some(address) = self.under_lock(Self::after_stalling)? {
                    return Ok(Some(address));
                }
                waited = next;
                if waited == awaited.len() {
                    break;
                }
            }
            if !any_completes(&awaited) {
                break;
            }
        }
        foreign.map(|()| None)
    }
}

fn any_completes(fences: &[Fence]) -> bool {
    let any = || fences.iter().any(|&fence| order::is_complete(fence));
    let graphs = fences.iter().any(|fence| order::timeline(fence.timeline).is_graph());
    for _ in 0..if graphs { GRAPH_GRACE_MS } else { 0 } {
        if any() {
            break;
        }
        std::thread::sleep(Duration::from_millis(1));
    }
    any()
}
