//! Sleep and wake. The stand-in keeps real bytes here, and stops the process at any access to an address
//! that is not mapped. So reading a block's pattern back asserts its address and its contents.

mod costs;
mod failures;
mod graphs;
mod meanwhile;
mod random;
mod saving;
mod shortage;
mod staying_awake;

use crate::support::*;

const KEEP: u32 = 0;
const DISCARD: u32 = 1;
const KEEP_BUFFER: u32 = 2;
const NOT_NOW: Status = Status(13);
/// Each byte of new device memory.
const GARBAGE: u8 = 0xdb;

/// With small pages, as the stand-in really copies each byte.
fn setup() -> Setup {
    Setup::pages().bytes().env("VMMPOOL_PAGE_SIZE", SMALL_PAGE)
}

/// A block whose bytes depend on its seed and on their place, so that a shifted copy shows.
#[derive(Clone, Copy, Debug)]
struct Filled {
    block: Block,
    seed: u64,
}

impl Filled {
    #[track_caller]
    fn new(rig: &Rig, heap: u64, size: u64, stream: Stream) -> Self {
        Self::of(rig, rig.malloc_in(heap, size, stream), stream)
    }

    fn of(rig: &Rig, block: Block, stream: Stream) -> Self {
        let filled = Self { block, seed: rig.pool.query(block.address).unwrap().id };
        for (address, value) in filled.samples() {
            rig.cuda.memset_async(address, value, 1, stream).unwrap();
        }
        filled
    }

    fn samples(self) -> impl Iterator<Item = (u64, u8)> {
        let Block { address, size } = self.block;
        let offsets = (0..size - 1).step_by(700 * KIB as usize).chain([size - 1]);
        offsets.map(move |offset| (address + offset, ((self.seed * 37 + offset) % 199) as u8))
    }

    fn is_kept(self, rig: &Rig, stream: Stream) {
        self.samples().for_each(|(at, value)| rig.sim.expect(stream, at, 1, value).unwrap());
    }

    fn is_discarded(self, rig: &Rig, stream: Stream) {
        self.samples().for_each(|(at, _)| rig.sim.expect(stream, at, 1, GARBAGE).unwrap());
    }
}

/// A block of two pages in a view, and the two live blocks between those pages. The heap has no others.
fn with_a_view(rig: &Rig, heap: u64, stream: Stream) -> [Filled; 3] {
    let [first, second, third, fourth] = [(); 4].map(|()| Filled::new(rig, heap, 2 * MIB, stream));
    rig.free_all([first.block, third.block], stream);
    let moves = rig.heap_stats(heap).moves;
    rig.pool.heap_set_limit(heap, 8 * MIB).unwrap();
    let in_view = Filled::new(rig, heap, 4 * MIB, stream);
    rig.pool.heap_set_limit(heap, u64::MAX).unwrap();
    assert_eq!(rig.heap_stats(heap).moves, moves + 2);
    [in_view, second, fourth]
}

/// A function that only these tests call.
///
/// # Safety
/// `F` must be its type in the header.
unsafe fn export<F: Copy>(name: &str) -> F {
    // SAFETY: the library is loaded already, and stays so.
    unsafe { *libloading::Library::new(process::library()).unwrap().get(name).unwrap() }
}

/// Over the ranges of a device's snapshot that are in one state: all bytes, and those asleep.
fn in_snapshot<const N: usize>(device: i32, states: [&str; N]) -> [(u64, u64); N] {
    type Call = unsafe extern "C" fn(i32, *mut u8, usize, *mut usize) -> Status;
    let (mut json, mut length) = (Vec::with_capacity(1 << 20), 0);
    // SAFETY: the buffer has that capacity, and on success `length` bytes of it are written.
    unsafe {
        let snapshot: Call = export("pool_snapshot");
        let status = snapshot(device, json.as_mut_ptr(), json.capacity(), &mut length);
        assert!(status == Status::SUCCESS && length <= json.capacity());
        json.set_len(length - 1);
    }
    let json = String::from_utf8(json).unwrap();
    let field = |line: &str, name: &str| {
        let value = line.split_once(&format!("\"{name}\":")).map_or("0", |(_, rest)| rest);
        value.split([',', '}']).next().unwrap().parse::<u64>().unwrap()
    };
    states.map(|state| {
        let start = format!("{{\"state\":\"{state}\"");
        json.lines().filter(|line| line.starts_with(&start)).fold((0, 0), |(all, asleep), line| {
            (all + field(line, "bytes"), asleep + field(line, "sleeping_bytes"))
        })
    })
}

/// The statistics, the snapshot and the driver must agree on every device.
#[track_caller]
fn audit(rig: &Rig) {
    for device in 0..rig.sim.get("devices") as i32 {
        let stats = rig.pool.stats(device).unwrap();
        let [live, free, pending] = in_snapshot(device, ["live", "free", "pending"]);
        assert_eq!(stats.held_bytes, rig.sim.device_counts(device).held_bytes);
        assert_eq!(live, (stats.used_bytes, stats.sleeping_bytes));
        assert_eq!((free, pending.0), ((stats.free_bytes, 0), stats.pending_bytes));
        assert_eq!(live.0 - live.1 + free.0 + pending.0 - pending.1, stats.held_bytes);
    }
}

#[track_caller]
fn sleep(rig: &Rig, heap: u64, flags: u32) {
    rig.pool.heap_sleep(heap, flags).unwrap();
    audit(rig);
}

#[track_caller]
fn wake(rig: &Rig, heap: u64) {
    rig.pool.heap_wake(heap).unwrap();
    assert_eq!(rig.heap_stats(heap).sleeping_bytes, 0);
    audit(rig);
}

fn pinned(rig: &Rig) -> u64 {
    rig.sim.transfers().pinned_bytes
}

/// Reads the blocks back on a stream that is ordered after nothing, frees them, and finds nothing left.
#[track_caller]
fn finish(rig: &Rig, blocks: impl IntoIterator<Item = Filled>) {
    rig.cuda.synchronize().unwrap();
    let stream = rig.stream();
    for filled in blocks {
        filled.is_kept(rig, stream);
        rig.free(filled.block, stream);
    }
    rig.settle();
    rig.assert_nothing_leaks();
    assert_eq!((pinned(rig), rig.stats().sleeping_bytes), (0, 0));
}
