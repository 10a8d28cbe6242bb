//! The policy's constants, each beside its reason. `make sweep` shows how results move with each.

macro_rules! constants {
    ($($(#[$reason:meta])* $name:ident = $value:expr;)*) => {$(
        $(#[$reason])*
        #[inline]
        pub fn $name() -> f64 {
            #[cfg(feature = "sweep")]
            if let Ok(text) = std::env::var(concat!("VMMPOOL_TUNE_", stringify!($name)).to_uppercase()) {
                return text.parse().expect("a tuning constant is a number");
            }
            $value
        }
    )*};
}

constants! {
    /// The driver charges for each page, whatever its size, so large ones cost less time; but each
    /// end of a run strands part of one.
    page_mib = 24.0;
    /// Pages are created freely while held stays under this multiple of the peak used.
    slack = 1.015;
    /// Past that, idle pages move instead, for as long as this many moves for each page ever
    /// created last. So a rare peak costs no memory, and a loop soon makes no driver call.
    moves_per_page = 1.0;
    /// The same for stream-bound blocks. Their old addresses stay mapped, so a move costs two thirds
    /// as much, and more are needed since it leaves no hole to fill.
    bound_moves_per_page = 1.5;
    /// Each hole strands about a page for good, so holes get dearer as they add up: a budgeted move
    /// opens another only in a run of this many pages times the share of the device so stranded.
    hole_price = 6000.0;
    /// Past this share of the device or the limit only small pages are created, to use all of it.
    large_pages_until = 0.99;
    /// Rather than hold more than this multiple of the peak used, plus 1 GiB, a stream waits for
    /// another. A hidden wait costs overlap, so none is added earlier.
    growth_cap = 2.0;
    /// With several streams, a registered one gets an event when it has freed this fraction of the
    /// heap, and at least 32 MiB. So other streams see at most that much late, and a job with large
    /// tensors does not pay for an event in every free.
    events_per_heap = 64.0;
    /// Old addresses that may wait for their fence at once. Each costs a mapping. Those of
    /// stream-bound blocks wait long, so this covers the budget of moves of a large device.
    retiring_cap = 4096.0;
    /// The old address of a stream-bound page stays mapped until a device fence, and keeps its heap from
    /// becoming empty. So one is made each time that this many such pages have passed between heaps.
    passes_per_fence = 128.0;
    /// A miss in a capture can make no device fence. So one is made ahead, once blocks that were freed
    /// in captures take this share of the device or the limit.
    unfenced_share = 0.0625;
    /// Streams polled in one miss, in turn, so that a thousand busy ones cost no more than a few.
    streams_polled = 8.0;
}
