//! A device's heaps: their names, which of them have memory, and reusing those that are released.
//!
//! A named heap is *active* from its first miss until it has given everything back. Only active
//! heaps are ever walked, so that any number of empty ones cost nothing.
//!
//! Invariant: a named heap is in `active` exactly while it has a context. Both change together,
//! with the supply and the state locked.

use std::collections::BTreeMap;

use super::supply::PageSupply;
use super::{Device, DeviceState};
use crate::blocks::State;
use crate::driver::Context;
use crate::error::{Error, Result};
use crate::heap::{Counts, DEFAULT_NAME, GraphHeap, Heap, HeapId, LockedHeap, PoolId};

const LONGEST_NAME: usize = 63;

pub(super) struct Heaps {
    /// The named heaps that are not released.
    by_name: BTreeMap<String, &'static Heap>,
    /// The graph heaps that are not released, by their ids' numbers.
    graph_heaps: BTreeMap<u64, &'static Heap>,
    /// The default heap is first, and stays.
    active: Vec<&'static Heap>,
    /// Released and empty, each with the id of its next life.
    unused: Vec<(HeapId, &'static Heap)>,
    slots: u32,
    /// What heaps had counted when they became empty.
    pub earlier_counts: Counts,
    /// Calls of `pool_reset_peaks`.
    pub peak_resets: u64,
}

impl Heaps {
    pub fn new(default: &'static Heap) -> Self {
        Self {
            by_name: BTreeMap::new(),
            graph_heaps: BTreeMap::new(),
            active: vec![default],
            unused: Vec::new(),
            slots: 1,
            earlier_counts: Counts::default(),
            peak_resets: 0,
        }
    }

    pub fn active(&self) -> &[&'static Heap] {
        &self.active
    }

    /// The default heap, the named ones by name, the graph heaps, then the released ones that still have memory.
    pub fn all(&self) -> impl Iterator<Item = &'static Heap> {
        let released = self.active.iter().filter(|heap| heap.is_released());
        let living = self.by_name.values().chain(self.graph_heaps.values());
        self.active[..1].iter().chain(living).chain(released).copied()
    }

    /// Locks a heap, after any `pool_reset_peaks` that it has missed.
    pub fn lock_up_to_date(&self, heap: &'static Heap) -> LockedHeap<'static> {
        let mut state = heap.lock();
        if std::mem::replace(&mut state.peak_resets, self.peak_resets) != self.peak_resets {
            state.reset_peaks();
            heap.pages.reset_peaks();
        }
        state
    }

    /// Locks several heaps at once, so that they are read at one instant. Only the holder of the
    /// device's state does this, and always in the order of their addresses.
    pub fn lock_together(&self, heaps: &[&'static Heap]) -> Vec<LockedHeap<'static>> {
        let mut order: Vec<_> = (0..heaps.len()).collect();
        order.sort_unstable_by_key(|&index| std::ptr::from_ref(heaps[index]));
        let mut locked: Vec<_> =
            order.into_iter().map(|index| (index, self.lock_up_to_date(heaps[index]))).collect();
        locked.sort_unstable_by_key(|&(index, _)| index);
        locked.into_iter().map(|(_, heap)| heap).collect()
    }

    /// Takes a named heap off the active list, and forgets its blocks and regions.
    pub fn deactivate(&mut self, heap: &'static Heap) {
        let mut state = heap.lock();
        state.forget_blocks();
        state.keep_totals(false);
        self.earlier_counts = self.earlier_counts.plus(state.close_counts());
        drop(state);
        self.active.retain(|active| !active.is(heap));
        self.active[0].lock().keep_totals(self.active.len() > 1);
        if heap.is_released() {
            self.set_aside(heap);
        }
    }

    fn set_aside(&mut self, heap: &'static Heap) {
        let mut state = heap.lock();
        state.graphs = None;
        self.unused.extend(state.id.next().map(|id| (id, heap)));
    }
}

fn check_name(name: &str) -> Result<()> {
    let fault = if name.is_empty() {
        "this one is empty".to_owned()
    } else if name.len() > LONGEST_NAME {
        format!("this one has {} bytes", name.len())
    } else if name.contains(char::is_control) {
        format!("{name:?} has one")
    } else {
        return Ok(());
    };
    Err(Error::invalid_argument(format!(
        "a heap's name is 1 to {LONGEST_NAME} bytes of UTF-8 with no control character, and {fault}"
    )))
}

impl Device {
    /// Finds the heap of this name, or makes it.
    pub fn heap_named(&self, name: &str) -> Result<HeapId> {
        check_name(name)?;
        let heaps = &mut self.state.lock().heaps;
        let known = heaps.by_name.get(name).copied();
        if let Some(heap) = known.or((name == DEFAULT_NAME).then_some(self.default_heap)) {
            return Ok(heap.lock().id);
        }
        let (id, heap) = self.new_heap(heaps, name)?;
        heaps.by_name.insert(name.to_owned(), heap);
        Ok(id)
    }

    /// No name finds it. The one that it has is for statistics, messages and traces.
    pub fn new_graph_heap(&self, pool: Option<PoolId>) -> Result<HeapId> {
        let heaps = &mut self.state.lock().heaps;
        let (id, heap) = self.new_heap(heaps, "")?;
        let mut state = heap.lock();
        state.name = match pool {
            Some([first, second]) => format!("graph pool ({first}, {second})"),
            None => format!("graph heap {:#x}", id.number()),
        };
        state.graphs = Some(Box::new(GraphHeap::new(pool)));
        heaps.graph_heaps.insert(id.number(), heap);
        Ok(id)
    }

    fn new_heap(&self, heaps: &mut Heaps, name: &str) -> Result<(HeapId, &'static Heap)> {
        let (id, heap) = match heaps.unused.pop() {
            Some((id, heap)) => {
                heap.reuse(id, name);
                (id, heap)
            }
            None if heaps.slots < HeapId::SLOTS => {
                let id = HeapId::first(self.number, heaps.slots);
                heaps.slots += 1;
                (id, Heap::new(id, name, self.shared))
            }
            None => {
                let (device, most) = (self.number, HeapId::SLOTS);
                return Err(Error::invalid_argument(format!(
                    "device {device} has {most} heaps, which is the most: release some"
                )));
            }
        };
        self.heap_slots.set(id.slot(), heap);
        Ok((id, heap))
    }

    /// It takes no lock, so the heap may be released right after.
    #[inline(always)]
    pub fn heap(&self, id: Option<HeapId>) -> Result<&'static Heap> {
        let Some(id) = id else { return Ok(self.default_heap) };
        let found = self.heap_slots.get(id.slot()).filter(|heap| heap.answers_to(id));
        found.ok_or_else(|| self.not_a_heap(id))
    }

    /// Whether `heap` would find it. It takes no lock.
    pub fn is_heap(&self, id: HeapId) -> bool {
        self.heap_slots.get(id.slot()).is_some_and(|heap| heap.answers_to(id))
    }

    /// It names the heap, unless another has taken its slot.
    #[cold]
    fn not_a_heap(&self, id: HeapId) -> Error {
        match self.heap_slots.get(id.slot()).map(Heap::id_and_name) {
            Some((last, name)) if last == id => Error::invalid_argument(format!(
                "\"{name}\" is not a heap any more: it was released"
            )),
            _ => Error::invalid_heap(id.number()),
        }
    }

    /// Ends a heap's id and name, and says what is left to trim.
    pub(super) fn end_heap(&self, id: HeapId) -> Result<Option<&'static Heap>> {
        let heaps = &mut self.state.lock().heaps;
        let heap = self.heap(Some(id))?;
        if heap.is(self.default_heap) {
            return Err(Error::invalid_argument("the default heap cannot be released"));
        }
        heap.release();
        let state = heap.lock();
        if heaps.graph_heaps.remove(&id.number()).is_none() {
            heaps.by_name.remove(&state.name);
        }
        if state.context.is_some() {
            return Ok(Some(heap));
        }
        drop(state);
        heaps.set_aside(heap);
        Ok(None)
    }

    /// Readies a heap for a miss in `context`, unless it has been released.
    pub(super) fn activate(
        &self,
        _: &PageSupply,
        id: Option<HeapId>,
        context: &'static Context,
    ) -> Result<()> {
        let DeviceState { context: known, heaps, .. } = &mut *self.state.lock();
        let (heap, context) = (self.heap(id)?, *known.get_or_insert(context));
        self.default_heap.lock().context = Some(context);
        if heaps.lock_up_to_date(heap).context.is_none() {
            // In this order, so that no block of the new heap is served before the totals are whole.
            self.default_heap.lock().keep_totals(true);
            let mut state = heap.lock();
            state.keep_totals(true);
            state.context = Some(context);
            heaps.active.push(heap);
        }
        Ok(())
    }

    /// Gives back the addresses of those named heaps that hold nothing, and deactivates them.
    pub(super) fn deactivate_empty(&self, supply: &mut PageSupply, heaps: &[&'static Heap]) {
        for &heap in
            heaps.iter().filter(|heap| heap.pages.held() == 0 && !heap.is(self.default_heap))
        {
            let regions: Vec<_> = {
                let state = heap.lock();
                let regions = state.blocks.regions().map(|id| (id, state.blocks[id]));
                let regions: Vec<_> = regions.collect();
                let is_bare = regions
                    .iter()
                    .all(|(_, node)| node.state == State::Hole && node.is_whole_region());
                if state.context.is_none() || !is_bare || state.blocks.views().next().is_some() {
                    continue;
                }
                regions
            };
            // What fails is tried again after the next miss or trim.
            if regions.into_iter().all(|(hole, _)| supply.unreserve(heap, hole).is_ok()) {
                self.state.lock().heaps.deactivate(heap);
            }
        }
    }

    /// Adds to the counts of a heap that may not be active. If the caller `named` it and it has been
    /// released since, it may be another heap by now, so the device alone counts.
    pub(super) fn count(&self, heap: &Heap, named: Option<HeapId>, add: impl FnOnce(&mut Counts)) {
        let heaps = &mut self.state.lock().heaps;
        if named.is_some_and(|id| !heap.answers_to(id)) {
            return add(&mut heaps.earlier_counts);
        }
        let mut state = heap.lock();
        add(&mut state.counts);
        if state.context.is_none() && !heap.is(self.default_heap) {
            heaps.earlier_counts = heaps.earlier_counts.plus(state.close_counts());
        }
    }
}
