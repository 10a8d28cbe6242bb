//! The steps of a worker that make and end graphs.

use std::sync::atomic::Ordering::Relaxed;

use super::{BRANCH, CAPTURED, LANES, Owned, PER_THREAD, Worker};

impl Worker<'_> {
    /// Two branches that allocate and free, with ordinary calls on other streams in between.
    pub(super) fn capture(&mut self) {
        let (rig, _capturing) = (self.rig, self.world.captures.read().unwrap());
        let number = self.world.graphs.fetch_add(1, Relaxed);
        let mut outside = std::mem::take(&mut self.blocks);
        self.capturing = true;
        let opening = self.world.openings.write().unwrap();
        let (replay, ()) = rig.capture(self.stream(CAPTURED), || {
            rig.try_malloc(u64::MAX, self.stream(CAPTURED)).unwrap_err();
            self.shadow().failed(0);
            drop(opening);
            self.order(BRANCH, CAPTURED);
            for _ in 0..self.random.u8(1..10) {
                match self.random.u8(..8) {
                    0..3 => {
                        let lane = self.random.usize(CAPTURED..=BRANCH);
                        self.malloc(lane, Some(number));
                    }
                    3..6 => self.with_any_block(Self::free),
                    6 => self.free_older(&mut outside, number),
                    _ => {
                        let lane = self.random.usize(PER_THREAD..LANES);
                        if self.malloc(lane, None) {
                            outside.extend(self.blocks.pop());
                        }
                    }
                }
                self.check();
            }
            self.order(CAPTURED, BRANCH);
        });
        self.capturing = false;
        let outputs = self.blocks.drain(..).map(|owned| Owned { lane: CAPTURED, mark: 0, ..owned });
        outside.extend(outputs);
        self.blocks = outside;
        self.graphs.push((number, replay));
    }

    /// Frees a block from before the capture: as its input, or on a stream beside it.
    fn free_older(&mut self, older: &mut Vec<Owned>, graph: u64) {
        let input = older.iter().position(|owned| owned.lane == CAPTURED && !owned.bound);
        let input = input.filter(|_| self.world.may_need_fences);
        let beside = older.iter().position(|owned| owned.lane > BRANCH);
        if let Some(index) = if self.random.bool() { input } else { beside } {
            let owned = older.swap_remove(index);
            if owned.lane == CAPTURED {
                self.shadow().pin(graph, owned.block);
            }
            self.free(owned);
        }
    }

    pub(super) fn discard_graph(&mut self) {
        if !self.graphs.is_empty() {
            let (number, replay) = self.graphs.swap_remove(self.random.usize(..self.graphs.len()));
            self.shadow().unpin(number);
            self.rig.discard(replay);
        }
    }
}
