//! What PyTorch is told of one device: its counts, its mapped runs, and the events that change them.
//!
//! It reads the device and changes nothing there. The heaps know the tensors, so none is listed here.
//! Events are recorded under one lock, in an order that can be replayed: a range is mapped before a
//! tensor lies in it, and a free completes before its address is reused or unmapped.

use std::collections::BTreeSet;

use super::counts::{Counts, Measure};
use super::per_device::PerDevice;
use super::segments::{self, Run};
use super::types::{Action, Block, Observer, Refresh, SegmentPart, State, Stats, Usage};
use crate::blocks::{ALIGNMENT, Label};
use crate::device::Device;
use crate::driver::Stream;
use crate::error::Result;
use crate::process;
use crate::sync::{Guard, Lock};

#[derive(Default)]
struct Books {
    counts: Counts,
    /// The ids of tensors that the program has dropped and their heaps still take to be live.
    dropped: BTreeSet<u64>,
    /// The device's runs at this `layout_version`.
    runs: Vec<Run>,
    layout_version: Option<u64>,
}

static BOOKS: PerDevice<Lock<Books>> = PerDevice::new();

/// A device's books for the length of one call, with that call's observer.
#[derive(Clone, Copy)]
pub struct Accounts<'a> {
    pub device: &'static Device,
    observer: Option<&'a Observer>,
}

impl Block {
    #[inline(always)]
    pub fn of_tensor(device: i32, address: u64, label: &Label) -> Self {
        let is_legacy = label.stream == Stream::LEGACY.number();
        Self {
            id: label.id,
            address,
            requested: label.requested,
            used: label.requested.next_multiple_of(ALIGNMENT),
            stream: if is_legacy { 0 } else { label.stream as usize },
            device,
        }
    }
}

impl<'a> Accounts<'a> {
    #[inline(always)]
    pub fn of(device: i32, observer: Option<&'a Observer>) -> Result<Self> {
        Ok(Self { device: process::get()?.device(device)?, observer })
    }

    #[inline(always)]
    fn lock(self) -> Guard<'static, Books> {
        BOOKS.of(self.device).lock()
    }

    /// A new tensor of which no observer hears, and for which no page has changed.
    #[inline(always)]
    pub fn allocated_warm(self, requested: u64) {
        let mut books = self.lock();
        self.complete_frees(&mut books);
        let used = requested.next_multiple_of(ALIGNMENT);
        books.counts.allocated(&Block { requested, used, ..Block::default() });
    }

    pub fn allocated(self, block: &Block) {
        let mut books = self.lock();
        self.follow_device(&mut books);
        self.record(Action::Alloc, block);
        books.counts.allocated(block);
        self.announce(books, block, false);
    }

    /// A tensor that is free already, of which no observer hears.
    #[inline(always)]
    pub fn freed_warm(self, block: &Block) {
        let counts = &mut self.lock().counts;
        counts.free_requested(block);
        counts.free_completed(block);
    }

    /// Comes before the pool's free. The tensor stays active until the device reports it finished.
    /// False if its free was requested before.
    pub fn request_free(self, block: &Block) -> bool {
        let mut books = self.lock();
        if !books.dropped.insert(block.id) {
            return false;
        }
        self.record(Action::FreeRequested, block);
        books.counts.free_requested(block);
        self.announce(books, block, true);
        true
    }

    /// Comes after the pool's free.
    pub fn freed(self, block: &Block) {
        let mut books = self.lock();
        books.dropped.remove(&block.id);
        self.complete_frees(&mut books);
    }

    pub fn follow(self) {
        self.follow_device(&mut self.lock());
    }

    pub fn set_native(self, usage: Usage) {
        let mut books = self.lock();
        books.counts.set_native(usage);
        self.follow_device(&mut books);
        books.counts.raise_peaks();
    }

    pub fn count_retry(self) {
        self.lock().counts.stats.retries += 1;
    }

    pub fn count_out_of_memory(self) {
        self.lock().counts.stats.ooms += 1;
    }

    pub fn stats(self, refresh: Refresh) -> Stats {
        let counts = &mut self.lock().counts;
        match refresh {
            Refresh::Only => {}
            Refresh::ResetPeaks => counts.reset_peaks(),
            Refresh::ResetAccumulated => counts.reset_accumulated(),
        }
        counts.stats
    }

    /// The parts of each mapped run, with whether it is for small blocks.
    pub fn segments(self) -> Vec<(Vec<SegmentPart>, bool)> {
        let (number, mut books) = (self.device.number, self.lock());
        self.follow_device(&mut books);
        let part = |(address, label): (u64, Label), is_live: bool| {
            let is_allocated = is_live && !books.dropped.contains(&label.id);
            let state = if is_allocated { State::Allocated } else { State::FreeRequested };
            SegmentPart { block: Block::of_tensor(number, address, &label), state }
        };
        let live = self.device.tensors().into_iter().map(|node| (node.address, node.label()));
        let mut tensors: Vec<_> = live.map(|tensor| part(tensor, true)).collect();
        tensors.extend(self.device.pending_tensors().into_iter().map(|tensor| part(tensor, false)));
        tensors.sort_unstable_by_key(|tensor| tensor.block.address);
        let fill = |(run, is_small): &Run| (segments::fill(number, run, &tensors), *is_small);
        books.runs.iter().map(fill).collect()
    }

    fn record(self, action: Action, block: &Block) {
        if let Some(observer) = self.observer {
            (observer.record)(observer.user, action, block);
        }
    }

    fn announce(self, books: Guard<'_, Books>, block: &Block, is_free: bool) {
        let allocated = books.counts.current(Measure::AllocatedBytes);
        let reserved = books.counts.current(Measure::ReservedBytes);
        drop(books);
        if let Some(observer) = self.observer {
            (observer.announce)(block, is_free, allocated, reserved);
        }
    }

    #[inline(always)]
    fn complete_frees(self, books: &mut Books) {
        for (address, label) in self.device.take_finished_tensors() {
            let block = Block::of_tensor(self.device.number, address, &label);
            self.record(Action::FreeCompleted, &block);
            books.counts.free_completed(&block);
        }
    }

    /// Turns what the device has done since the last look into events and counts.
    fn follow_device(self, books: &mut Books) {
        let version = Some(self.device.layout_version());
        // The runs are read first, so every free in a range that has gone is among the finished.
        let runs = (version != books.layout_version).then(|| self.device.mapped_runs());
        self.complete_frees(books);
        let Some(runs) = runs else { return };
        for gone in segments::uncovered(&books.runs, &runs) {
            self.record(Action::Unmap, &Block::of_range(self.device.number, gone));
            books.counts.stats.unmaps += 1;
        }
        for added in segments::uncovered(&runs, &books.runs) {
            self.record(Action::Map, &Block::of_range(self.device.number, added));
            books.counts.stats.maps += 1;
        }
        let small = || runs.iter().filter(|(_, is_small)| *is_small);
        let (held, small_runs) = (self.device.held_bytes(), small().count() as u64);
        let small_bytes = small().map(|(run, _)| run.end - run.start).sum::<u64>().min(held);
        books.counts.set(Measure::Segments, small_runs, runs.len() as u64 - small_runs);
        books.counts.set(Measure::ReservedBytes, small_bytes, held - small_bytes);
        (books.runs, books.layout_version) = (runs, version);
    }
}
