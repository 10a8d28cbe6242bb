//! Noticing that pages strand memory which the job may need, and choosing a smaller size for them.
//!
//! Pages were sized before the job's peak was known. Once they waste much of the room that is left, the
//! device is *crowded*. This only reads the heap and the pages.
//!
//! Invariant: until a trim starts it afresh, the size never rises, so no page is traded back and forth.

use crate::fence::NOBODY;
use crate::heap::HeapState;
use crate::heap::planner::{Fullness, IdleRuns, PageSizes};
use crate::pages::Pages;
use crate::tuning;

#[derive(Default)]
pub struct Crowding {
    /// The size of new pages, if the device is crowded.
    pub page: Option<u64>,
    /// A free that leaves more idle bytes than this gives up the large pages among them.
    pub trade_above: Option<u64>,
    most_runs: u64,
    missed_bytes: f64,
    /// The sum, over those bytes, of the logarithm of their block's size.
    missed_logarithms: f64,
}

fn share(bytes: u64, share: f64) -> u64 {
    (bytes as f64 * share) as u64
}

/// The bytes that fall idle between two trades.
pub fn trade_step(pages: &Pages) -> u64 {
    share(pages.held(), tuning::trade_step())
}

impl Crowding {
    pub fn note_miss(&mut self, size: u64) {
        self.missed_bytes += size as f64;
        self.missed_logarithms += size as f64 * (size as f64).ln();
    }

    /// The size of block that a missed byte was usually for. A geometric mean lets no one block decide.
    fn usual_block(&self) -> u64 {
        (self.missed_logarithms / self.missed_bytes).exp() as u64
    }

    /// After a miss in `heap`. `peak` is the most that the job has used, of what it may.
    pub fn notice(&mut self, heap: &HeapState, pages: &Pages, peak: Fullness, preallocated: u64) {
        let spare = peak.most.saturating_sub(peak.held);
        let mut tolerated = share(spare, tuning::crowded_at());
        if peak.share() > tuning::nearly_full() {
            tolerated = tolerated.min(share(peak.most, tuning::most_stranded()));
        }
        // With several streams the layout follows their timing, so the next step may strand far more.
        let excess = pages.held().saturating_sub(peak.held.max(preallocated));
        let is_wasteful = heap.several_streams
            && peak.share() > tuning::careful_from()
            && excess > share(peak.held, tuning::wasteful_share())
            && excess > share(peak.most.saturating_sub(pages.held()), tuning::crowded_at());
        if !is_wasteful && heap.blocks.free_bytes() <= tolerated {
            return;
        }
        let owners: Vec<_> = heap.blocks.owners().chain([NOBODY]).collect();
        let idle = IdleRuns::of(&heap.blocks, &owners, 0);
        self.most_runs = self.most_runs.max(idle.count());
        let page = PageSizes::traded(self.usual_block(), spare, self.most_runs);
        if is_wasteful || idle.stranded_beyond(page, &|address| pages.page_at(address)) > tolerated
        {
            let lower = |kept: Option<u64>, new: u64| Some(kept.map_or(new, |kept| kept.min(new)));
            self.page = lower(self.page, page);
            self.trade_above = lower(self.trade_above, trade_step(pages));
        }
    }
}
