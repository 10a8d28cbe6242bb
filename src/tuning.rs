//! The policy's constants, each beside its reason. `make sweep` shows how results move with each.

macro_rules! constants {
    ($($(#[$reason:meta])* $name:ident = $value:expr;)*) => {$(
        $(#[$reason])*
        #[inline]
        pub fn $name() -> f64 {
            #[cfg(feature = "sweep")]
            if let Some(value) = {
                static SET: std::sync::LazyLock<Option<f64>> = std::sync::LazyLock::new(|| {
                    let text = std::env::var(concat!("VMMPOOL_TUNE_", stringify!($name)).to_uppercase());
                    text.ok().map(|text| text.parse().expect("a tuning constant is a number"))
                });
                *SET
            } {
                return value;
            }
            $value
        }
    )*};
}

constants! {
    /// The page of a heap that holds little. The driver charges about the same for a page of any size,
    /// so large ones cost less time; but each end of a free run strands part of one.
    first_page_mib = 20.0;
    /// Later pages are this fraction of the heap, so that the calls grow with the logarithm of its size
    /// and the unused end of the newest page stays a small share of it.
    pages_per_heap = 40.0;
    /// But no more than this fraction of the device or the limit: pages that were made early must not
    /// strand much if the job later fills it.
    pages_per_device = 640.0;
    /// A large block's own pages may be this many times that. It strands nothing while it lives, and
    /// weights often live for good.
    large_block_pages = 2.0;
    /// A block of this size may get pages that no other block shares, since a neighbour that outlived it
    /// would keep them. Smaller ones would cost more calls than under expandable segments.
    own_pages_mib = 24.0;
    /// Up to this share of the device or the limit, pages are shared, and several streams crowd nothing. Pages of their
    /// own for all blocks would take a fifth more driver time than PyTorch's default allocator.
    careful_from = 0.33;
    /// No page that a miss makes is larger. The driver's cost is known only up to 64 MiB, and extrapolated from there.
    largest_page_mib = 256.0;
    /// The pages inside a block that has slept come back as up to this fraction of the device or the limit.
    /// Larger ones would save more calls, and strand more once the block is freed.
    woken_pages_per_device = 320.0;
    /// From this share of the device or the limit on, pages shrink, since the job may be going to fill it.
    shrink_from = 0.6;
    /// They shrink over this further share, so that a job that stops short of it pays little.
    shrink_over = 0.15;
    /// What they shrink to. With less, filling a device costs more than under expandable segments.
    fine_page_mib = 12.0;
    /// A page that is larger than its block needs is at most this fraction of the room that is left.
    last_pages = 64.0;
    /// Blocks up to this size are kept at the other end of a run from larger ones, so that those which
    /// outlive their neighbours share a few pages instead of pinning one each.
    middle_mib = 16.0;
    /// So are blocks this many times smaller than those that the heap has lately grown for.
    middle_ratio = 3.0;
    /// But none over this size. With more, one huge block would put sizes far apart in the same class.
    largest_middle_mib = 48.0;
    /// Each growth lowers that bound by this fraction, so that it follows the blocks of the moment.
    middle_memory = 8.0;
    /// A block is not cut from a slab or a view of more than this many times its size, which it would pin.
    pinning_ratio = 16.0;
    /// Slabs that are made only for that reason add up to at most this share of the peak used. Past it
    /// such blocks are the job's main load, and keeping them apart would double what is held.
    slabs_apart = 0.25;
    /// A heap grows freely while held stays under this multiple of the peak used. Past it views are tried.
    slack = 1.015;
    /// Each page that has been mapped in a view raises the growth that the next view must save, by the
    /// peak over this. So a rare peak costs no memory, and a loop with room soon makes no driver call.
    view_pages_per_peak = 2800.0;
    /// What a capture takes in a graph heap is never trimmed, and its calls are made only once. So its
    /// pages have at most this much to spare, and a view is made if it saves as much.
    captured_page_mib = 4.0;
    /// Views that stay mapped for later blocks. A miss looks at each, but a loop that needs more never settles.
    open_views = 128.0;
    /// Mappings of views that have no block. A device is reported to have about 523,000 in all.
    spare_mappings = 32768.0;
    /// Pages are traded once waste passes this share of the room that is left. Trading earlier costs
    /// driver time on devices that the job would have fitted anyway.
    crowded_at = 0.4;
    /// A job that has used this share may fill the rest in one step, with no time to trade.
    nearly_full = 0.7;
    /// So from there, pages are traded once they strand this share of the device or the limit.
    most_stranded = 0.01;
    /// With several streams, holding this share more than the peak used counts as waste. A steady
    /// loop stays below it.
    wasteful_share = 0.05;
    /// The page of a crowded device is this fraction of the usual block, since a view costs a call for each page.
    pages_per_block = 24.0;
    /// But one page for each free run is at most this share of the room that is left.
    stranded_share = 0.25;
    /// And it is at least this. At a fifth of expandable segments' it strands less than they do.
    traded_page_mib = 4.0;
    /// A trade is made each time that this share of the pool has fallen idle, and not in every free.
    /// With more, a server that stays nearly full would make none.
    trade_step = 0.02;
    /// Rather than hold more than this multiple of the peak used, plus 1 GiB, a stream waits for
    /// another. A hidden wait costs overlap, so none is added earlier.
    growth_cap = 2.0;
    /// With several streams, a registered one gets an event when it has freed this fraction of the
    /// heap, and at least 32 MiB. So other streams see at most that much late, and a job with large
    /// tensors does not pay for an event in every free.
    events_per_heap = 64.0;
    /// The old address of a stream-bound page stays mapped until a device fence, and keeps its heap from
    /// becoming empty. So one is made each time that this many such pages have passed between heaps.
    passes_per_fence = 128.0;
    /// A miss in a capture can make no device fence. So one is made ahead, once blocks that were freed
    /// in captures take this share of the device or the limit.
    unfenced_share = 0.0625;
    /// Streams polled in one miss, in turn, so that a thousand busy ones cost no more than a few.
    streams_polled = 8.0;
}
