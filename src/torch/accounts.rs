//! What PyTorch is told of one device: its counts, its mapped runs, and the events that change them.
//!
//! It only reads the device, though a warm free runs under its lock. The heaps know the tensors,
//! so none is listed here.
//!
//! Events are recorded under one lock, in an order that can be replayed: a range is mapped before a
//! tensor lies in it, and a free completes before its address is reused or unmapped.

use std::collections::BTreeSet;
use std::ops::Range;

use super::counts::{Counts, Measure};
use super::per_device::PerDevice;
use super::segments::{self, Run};
use super::types::{
    Action, Block, Observer, PoolId, Refresh, SIZE_CLASSES, SegmentPart, Stat, State, Stats, Usage,
};
use crate::blocks::{ALIGNMENT, Label, overlaps};
use crate::device::{Device, heap_of};
use crate::driver::Stream;
use crate::error::{Error, Result};
use crate::heap::{FinishedTensor, Heap, WarmFree};
use crate::process;
use crate::sync::{Guard, Lock};

#[derive(Default)]
struct AccountState {
    counts: Counts,
    /// The ids of tensors that the program has dropped and their heaps still take to be live.
    dropped: BTreeSet<u64>,
    /// The device's runs at this `layout_version`.
    runs: Vec<Run>,
    layout_version: Option<u64>,
    /// Empty between calls. It is kept for its memory.
    finished: Vec<FinishedTensor>,
}

static ACCOUNTS: PerDevice<Lock<AccountState>> = PerDevice::new();

/// A device's accounts for the length of one call, with that call's observer.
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
    pub fn unobserved(device: &'static Device) -> Self {
        Self { device, observer: None }
    }

    #[inline(always)]
    fn lock(self) -> Guard<'static, AccountState> {
        ACCOUNTS.of(self.device).lock()
    }

    /// A new tensor of which no observer hears, and for which no page has changed.
    #[inline(always)]
    pub fn allocated_warm(self, requested: u64) {
        let mut state = self.lock();
        self.complete_frees(&mut state);
        state.counts.allocated(requested);
    }

    /// A new tensor.
    pub fn allocated_at(self, address: u64) -> Result<()> {
        let found = heap_of(address).and_then(|heap| heap.block(address));
        let label = found.ok_or_else(|| Error::invalid_pointer(address))?.label;
        let block = &Block::of_tensor(self.device.number, address, &label);
        let mut state = self.lock();
        self.follow_device(&mut state);
        self.record(Action::Alloc, block);
        state.counts.allocated(block.requested);
        self.announce(state, block, false);
        Ok(())
    }

    /// Counts the tensor that `free` frees, if any, of which no observer hears. The lock is held over
    /// both, or another thread could count the same memory for its own tensor first.
    #[inline(always)]
    pub fn free_warm(self, free: impl FnOnce() -> WarmFree) -> WarmFree {
        let counts = &mut self.lock().counts;
        let outcome = free();
        if let WarmFree::Done(Label { requested, .. }) = outcome {
            counts.free_requested(requested);
            counts.free_completed(requested);
        }
        outcome
    }

    /// The same for a tensor that stays active until the device reports it finished.
    #[inline(always)]
    pub fn free_marked(self, free: impl FnOnce() -> Option<Label>) -> bool {
        let counts = &mut self.lock().counts;
        free().map(|label| counts.free_requested(label.requested)).is_some()
    }

    /// Comes before the pool's free. The tensor stays active until the device reports it finished.
    /// False if its free was requested before.
    pub fn request_free(self, block: &Block) -> bool {
        let mut state = self.lock();
        if !state.dropped.insert(block.id) {
            return false;
        }
        self.record(Action::FreeRequested, block);
        state.counts.free_requested(block.requested);
        self.announce(state, block, true);
        true
    }

    /// Comes after the pool's free.
    pub fn freed(self, block: &Block) {
        let mut state = self.lock();
        state.dropped.remove(&block.id);
        self.complete_frees(&mut state);
    }

    pub fn follow(self) {
        self.follow_device(&mut self.lock());
    }

    pub fn set_native(self, usage: Usage) {
        let mut state = self.lock();
        state.counts.set_native(usage);
        self.follow_device(&mut state);
        state.counts.raise_peaks();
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

    pub fn reserved_by_pools(self) -> Vec<(PoolId, [Stat; SIZE_CLASSES])> {
        self.lock().counts.pools.iter().map(|(&id, &stats)| (id, stats)).collect()
    }

    /// The parts of each mapped run, with whether it is for small blocks.
    pub fn segments(self) -> Vec<(Vec<SegmentPart>, bool)> {
        let (number, mut state) = (self.device.number, self.lock());
        self.follow_device(&mut state);
        let part = |(address, label): (u64, Label), is_live: bool| {
            let is_allocated = is_live && !state.dropped.contains(&label.id);
            let shown = if is_allocated { State::Allocated } else { State::FreeRequested };
            SegmentPart { block: Block::of_tensor(number, address, &label), state: shown }
        };
        let live = self.device.tensors().into_iter().map(|node| (node.address, node.label()));
        let mut tensors: Vec<_> = live.map(|tensor| part(tensor, true)).collect();
        tensors.extend(self.device.pending_tensors().into_iter().map(|tensor| part(tensor, false)));
        tensors.sort_unstable_by_key(|tensor| tensor.block.address);
        let fill = |(run, is_small): &Run| (segments::fill(number, run, &tensors), *is_small);
        state.runs.iter().map(fill).collect()
    }

    /// The tensors of a heap that the program has not dropped.
    pub fn held_tensors(self, heap: &Heap) -> Vec<Block> {
        let state = self.lock();
        let held =
            heap.tensors().into_iter().filter(|node| !state.dropped.contains(&node.label().id));
        held.map(|node| Block::of_tensor(self.device.number, node.address, &node.label())).collect()
    }

    fn record(self, action: Action, block: &Block) {
        if let Some(observer) = self.observer {
            (observer.record)(observer.user, action, block);
        }
    }

    fn announce(self, state: Guard<'_, AccountState>, block: &Block, is_free: bool) {
        let allocated = state.counts.current(Measure::AllocatedBytes);
        let reserved = state.counts.current(Measure::ReservedBytes);
        drop(state);
        if let Some(observer) = self.observer {
            (observer.announce)(block, is_free, allocated, reserved);
        }
    }

    #[inline(always)]
    fn complete_frees(self, state: &mut AccountState) {
        self.device.take_finished_tensors(&mut state.finished);
        if !state.finished.is_empty() {
            self.count_finished(state);
        }
    }

    #[inline(never)]
    fn count_finished(self, state: &mut AccountState) {
        for FinishedTensor { address, label, was_lost } in state.finished.drain(..) {
            let block = Block::of_tensor(self.device.number, address, &label);
            if was_lost && !state.dropped.remove(&block.id) {
                self.record(Action::FreeRequested, &block);
                state.counts.free_requested(block.requested);
            }
            self.record(Action::FreeCompleted, &block);
            state.counts.free_completed(block.requested);
        }
    }

    /// Turns what the device has done since the last look into events and counts.
    fn follow_device(self, state: &mut AccountState) {
        let version = Some(self.device.layout_version());
        // The runs are read first, so every free in a range that has gone is among the finished.
        let runs = (version != state.layout_version).then(|| self.device.mapped_runs());
        self.complete_frees(state);
        let Some(runs) = runs else { return };
        for gone in segments::uncovered(&state.runs, &runs) {
            self.record(Action::Unmap, &Block::of_range(self.device.number, gone));
            state.counts.stats.unmaps += 1;
        }
        for added in segments::uncovered(&runs, &state.runs) {
            self.record(Action::Map, &Block::of_range(self.device.number, added));
            state.counts.stats.maps += 1;
        }
        // A sleeping run stays a segment, since tensors lie in it, but its bytes are not reserved.
        let sleeping = self.device.sleeping_runs();
        let awake = |run: &Range<u64>| {
            let asleep = overlaps(&sleeping, run.clone()).map(|part| part.end - part.start);
            (run.end - run.start).saturating_sub(asleep.sum())
        };
        let small = || runs.iter().filter(|(_, is_small)| *is_small);
        let (held, small_runs) = (self.device.held_bytes(), small().count() as u64);
        let small_bytes = small().map(|(run, _)| awake(run)).sum::<u64>().min(held);
        state.counts.set(Measure::Segments, small_runs, runs.len() as u64 - small_runs);
        state.counts.set(Measure::ReservedBytes, small_bytes, held - small_bytes);
        state.counts.set_pools(runs.iter().filter_map(|(run, is_small)| {
            Some((heap_of(run.start)?.pool()?, awake(run), *is_small))
        }));
        (state.runs, state.layout_version) = (runs, version);
    }
}
