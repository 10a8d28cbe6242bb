//! The plain baseline: best fit in a `BTreeMap` behind a mutex. It knows no streams and calls no
//! driver, so it does less than the pool must.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::ffi::c_char;
use std::sync::{LazyLock, Mutex};

use cudasim_api::Stream;

use crate::calls::{Calls, OUT_OF_MEMORY, Status};

const INVALID_POINTER: Status = 2;

pub const CALLS: Calls = Calls {
    malloc,
    free,
    record_stream,
    register_stream: None,
    trim: None,
    last_status,
    last_error,
};

#[derive(Default)]
struct Heap {
    by_size: BTreeSet<(u64, u64)>,
    by_address: BTreeMap<u64, u64>,
    live: HashMap<u64, u64>,
}

static HEAP: LazyLock<Mutex<Heap>> = LazyLock::new(|| Mutex::new(Heap::new(1 << 40, 1 << 40)));

impl Heap {
    fn new(address: u64, size: u64) -> Self {
        let mut heap = Self::default();
        heap.insert(address, size);
        heap
    }

    fn insert(&mut self, address: u64, size: u64) {
        self.by_size.insert((size, address));
        self.by_address.insert(address, size);
    }

    fn remove(&mut self, address: u64, size: u64) {
        self.by_size.remove(&(size, address));
        self.by_address.remove(&address);
    }

    fn allocate(&mut self, bytes: u64) -> Option<u64> {
        let wanted = bytes.next_multiple_of(512);
        let &(size, address) = self.by_size.range((wanted, 0)..).next()?;
        self.remove(address, size);
        if size > wanted {
            self.insert(address + wanted, size - wanted);
        }
        self.live.insert(address, wanted);
        Some(address)
    }

    fn free(&mut self, mut address: u64) -> Option<()> {
        let mut size = self.live.remove(&address)?;
        if let Some(&next) = self.by_address.get(&(address + size)) {
            self.remove(address + size, next);
            size += next;
        }
        if let Some((&start, &before)) = self.by_address.range(..address).next_back()
            && start + before == address
        {
            self.remove(start, before);
            (address, size) = (start, before + size);
        }
        self.insert(address, size);
        Some(())
    }
}

extern "C" fn malloc(bytes: usize, _: Stream) -> u64 {
    HEAP.lock().unwrap().allocate(bytes as u64).unwrap_or(0)
}

extern "C" fn free(address: u64, _: Stream) -> Status {
    let freed = HEAP.lock().unwrap().free(address);
    freed.map_or(INVALID_POINTER, |()| 0)
}

extern "C" fn record_stream(_: u64, _: Stream) -> Status {
    0
}

extern "C" fn last_status() -> Status {
    OUT_OF_MEMORY
}

extern "C" fn last_error() -> *const c_char {
    c"the baseline has no such block".as_ptr()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn takes_the_best_fit_and_merges_both_ways() {
        let mut heap = Heap::new(4096, 8192);
        let blocks = [2048, 512, 1024, 512].map(|bytes| heap.allocate(bytes).unwrap());
        heap.free(blocks[0]).unwrap();
        heap.free(blocks[2]).unwrap();
        assert_eq!(heap.allocate(1000), Some(blocks[2]));
        for block in [blocks[3], blocks[1], blocks[2]] {
            heap.free(block).unwrap();
        }
        assert_eq!(heap.allocate(8192), Some(4096));
    }
}
