//! The steps of a worker that choose, limit and release heaps.

use super::{CAPACITY, DEVICES, Worker};

const NAMES: [&str; 4] = ["default", "weights", "cache", "scratch"];

impl Worker<'_> {
    pub(super) fn any_heap(&mut self, device: usize) -> u64 {
        self.rig.pool.heap_get(device as i32, NAMES[self.random.usize(..NAMES.len())]).unwrap()
    }

    pub(super) fn change_heap(&mut self) {
        let _no_opening = self.world.openings.read().unwrap();
        let _no_use = self.world.heaps.as_ref().unwrap().write().unwrap();
        let (pool, name) = (&self.rig.pool, NAMES[self.random.usize(1..NAMES.len())]);
        let heap = pool.heap_get(self.random.i32(0..DEVICES as i32), name).unwrap();
        match self.random.u8(..3) {
            0 => pool.heap_release(heap),
            1 => pool.heap_set_limit(heap, self.random.u64(..CAPACITY / 2)),
            _ => pool.heap_set_limit(heap, u64::MAX),
        }
        .unwrap();
    }

    /// With one thread: each heap's figures add up, and the device's cover them all.
    pub(super) fn check_heaps(&self) {
        for device in (0..DEVICES as i32).filter(|_| self.world.heaps.is_some()) {
            let pool = &self.rig.pool;
            let heaps =
                NAMES.map(|name| pool.heap_stats(pool.heap_get(device, name).unwrap()).unwrap());
            for heap in heaps {
                assert!(
                    heap.used_bytes + heap.free_bytes + heap.pending_bytes <= heap.held_bytes,
                    "{heap:#?}"
                );
                assert_eq!(heap.hits + heap.misses, heap.total_frees + heap.live_allocations);
            }
            // Released heaps make up the difference.
            let (all, held) =
                (pool.stats(device).unwrap(), heaps.iter().map(|heap| heap.held_bytes));
            assert!(held.sum::<u64>() <= all.held_bytes, "{all:#?}");
        }
    }
}
