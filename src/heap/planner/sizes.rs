//! How large new pages are. It is plain arithmetic.
//!
//! The driver charges about the same for a page of any size, but a block keeps the whole of each page
//! that it touches. So pages grow with the heap, and shrink as the device fills.

use crate::config::units::MIB;
use crate::tuning;

/// How full a device is, or a heap that has a limit of its own.
#[derive(Clone, Copy, Debug)]
pub struct Fullness {
    pub held: u64,
    pub most: u64,
}

impl Fullness {
    pub fn share(self) -> f64 {
        self.held as f64 / self.most.max(1) as f64
    }

    /// The size of page that strands no more than can be spared.
    fn affordable(self) -> f64 {
        let share = self.most as f64 / tuning::pages_per_device();
        let fine = tuning::fine_page_mib() * MIB as f64;
        let (coarse, fine) = (share.max(fine), share.clamp(1.0, fine));
        let past = self.share() - tuning::shrink_from();
        coarse * (fine / coarse).powf((past / tuning::shrink_over()).clamp(0.0, 1.0))
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PageSizes {
    /// A page is at least this large if there is room, even where the block needs less.
    pub least: u64,
    pub most: u64,
    /// Every size is a multiple of this.
    pub granule: u64,
    /// Whether a block that ends inside a granule gets that one as a page apart. The next block will
    /// start there, and so keeps none of the large pages.
    pub has_small_edge: bool,
}

impl PageSizes {
    pub fn all(size: u64, granule: u64) -> Self {
        Self { least: size, most: size, granule, has_small_edge: false }
    }

    /// For a block of `request` bytes, in a heap that holds `heap.held`.
    pub fn of(request: u64, heap: Fullness, device: Fullness, granule: u64) -> Self {
        let affordable = heap.affordable().min(device.affordable());
        let for_heap = heap.held as f64 / tuning::pages_per_heap();
        let least = for_heap.max(tuning::first_page_mib() * MIB as f64).min(affordable);
        // The pages inside a large block have no edge in them, for as long as it lives.
        let most = (request as f64).clamp(least, affordable * tuning::large_block_pages());
        let has_own_pages = most.min(request as f64) > tuning::own_pages_mib() * MIB as f64
            && heap.share().max(device.share()) >= tuning::careful_from();
        let least = if has_own_pages { 0.0 } else { least };
        let rounded = |bytes: f64| (bytes as u64 / granule).max(1) * granule;
        Self { least: rounded(least), most: rounded(most), granule, has_small_edge: has_own_pages }
            .at_most((tuning::largest_page_mib() as u64) * MIB)
    }

    /// The page of a crowded device, with `spare` bytes beyond the job's peak and so many free `runs`.
    pub fn traded(usual_block: u64, spare: u64, runs: u64) -> u64 {
        let for_views = usual_block / tuning::pages_per_block() as u64;
        let for_runs = (spare as f64 * tuning::stranded_share()) as u64 / runs.max(1);
        let (least, most) = (tuning::traded_page_mib() as u64, tuning::first_page_mib() as u64);
        for_views.min(for_runs).min(most * MIB).max(least * MIB)
    }

    /// For the inside of a block that has slept, where its heap may hold `most` bytes.
    pub fn woken(most: u64, granule: u64) -> Self {
        let share = (most as f64 / tuning::woken_pages_per_device()) as u64;
        Self { least: granule, ..Self::all(u64::MAX, granule).at_most(share) }
    }

    pub fn at_most(self, bytes: u64) -> Self {
        let bytes = (bytes / self.granule).max(1) * self.granule;
        let has_small_edge = self.has_small_edge && bytes > tuning::own_pages_mib() as u64 * MIB;
        Self { least: self.least.min(bytes), most: self.most.min(bytes), has_small_edge, ..self }
    }

    /// With `room` bytes left, so that the last of them are not all spent on one page.
    pub fn within(self, room: u64) -> Self {
        Self { least: self.at_most(room / tuning::last_pages() as u64).least, ..self }
    }

    /// The next page, while a block lacks `bytes`. Those are shared evenly among the fewest pages.
    pub fn next(self, bytes: u64) -> u64 {
        bytes.div_ceil(bytes.div_ceil(self.most)).max(self.least).next_multiple_of(self.granule)
    }
}
