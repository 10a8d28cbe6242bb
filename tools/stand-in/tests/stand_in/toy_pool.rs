//! A pool of one page, with one bug at a time. Each bug must be stopped, however early work completes.

use cudasim_api::{Event, FOREVER, Handle, Stream};

use crate::harness::{Gpu, PAGE, passes, stops};

#[derive(Clone, Copy, PartialEq)]
enum Bug {
    None,
    SkipsTheWait,
    SkipsTheWaitOnAMove,
    NeverRecords,
    FencesTheWrongStream,
    ForgetsAccess,
    UnmapsEarly,
    TakesAStreamWaitForTheHost,
    KeepsTheOldAddress,
}

struct Pool<'a> {
    gpu: &'a Gpu,
    bug: Bug,
    page: Handle,
    address: u64,
    fence: Event,
}

impl<'a> Pool<'a> {
    fn new(gpu: &'a Gpu, bug: Bug) -> Self {
        let (page, address) =
            (gpu.mem_create(PAGE, 0).unwrap(), gpu.address_reserve(2 * PAGE).unwrap());
        gpu.mem_map(address, PAGE, page).unwrap();
        gpu.mem_set_access(address, PAGE, 0).unwrap();
        Self { gpu, bug, page, address, fence: gpu.event_create().unwrap() }
    }

    fn free(&self, stream: Stream) {
        match self.bug {
            Bug::NeverRecords => {}
            Bug::FencesTheWrongStream => self.gpu.event_record(self.fence, Stream::NULL).unwrap(),
            _ => self.gpu.event_record(self.fence, stream).unwrap(),
        }
    }

    fn take(&self, stream: Stream) -> u64 {
        if self.bug != Bug::SkipsTheWait {
            self.gpu.stream_wait_event(stream, self.fence).unwrap();
        }
        self.address
    }

    fn take_moved(&self, stream: Stream) -> u64 {
        let address = self.address + PAGE as u64;
        self.gpu.mem_map(address, PAGE, self.page).unwrap();
        if self.bug != Bug::ForgetsAccess {
            self.gpu.mem_set_access(address, PAGE, 0).unwrap();
        }
        if self.bug != Bug::SkipsTheWaitOnAMove {
            self.gpu.stream_wait_event(stream, self.fence).unwrap();
        }
        if self.bug == Bug::KeepsTheOldAddress { self.address } else { address }
    }

    fn retire(&self) {
        match self.bug {
            Bug::UnmapsEarly => {}
            Bug::TakesAStreamWaitForTheHost => {
                self.gpu.stream_wait_event(Stream::NULL, self.fence).unwrap()
            }
            _ => self.gpu.event_synchronize(self.fence).unwrap(),
        }
        self.gpu.mem_unmap(self.address, PAGE).unwrap();
    }
}

fn work(gpu: &Gpu, bug: Bug, latency: u64) {
    gpu.sim.set("latency", latency);
    let pool = Pool::new(gpu, bug);
    let [first, second, third] = [(); 3].map(|()| gpu.stream_create().unwrap());

    gpu.memset_async(pool.take(first), 1, PAGE, first).unwrap();
    pool.free(first);
    gpu.memset_async(pool.take(second), 2, PAGE, second).unwrap();
    pool.free(second);
    let moved = pool.take_moved(third);
    gpu.memset_async(moved, 3, 512, third).unwrap();
    pool.retire();
    let bytes = gpu.download(moved, 1024, third).unwrap();
    assert_eq!(bytes, [[3; 512], [2; 512]].concat());
}

fn is_stopped(bug: Bug, message: &str) {
    for latency in [0, 1000, FOREVER] {
        stops(message, |gpu| work(gpu, bug, latency));
    }
}

#[test]
fn the_correct_pool_runs() {
    for latency in [0, 1000, FOREVER] {
        passes(|gpu| work(gpu, Bug::None, latency));
    }
}

#[test]
fn a_skipped_wait() {
    is_stopped(Bug::SkipsTheWait, "race");
}

#[test]
fn a_skipped_wait_at_a_new_address() {
    is_stopped(Bug::SkipsTheWaitOnAMove, "race");
}

#[test]
fn a_fence_never_recorded() {
    is_stopped(Bug::NeverRecords, "race");
}

#[test]
fn a_fence_on_the_wrong_stream() {
    is_stopped(Bug::FencesTheWrongStream, "race");
}

#[test]
fn forgotten_access() {
    is_stopped(Bug::ForgetsAccess, "cuMemSetAccess has not granted");
}

#[test]
fn an_early_unmap() {
    is_stopped(Bug::UnmapsEarly, "the host has not seen complete");
}

#[test]
fn an_unmap_behind_only_a_stream_wait() {
    is_stopped(Bug::TakesAStreamWaitForTheHost, "the host has not seen complete");
}

#[test]
fn a_block_left_at_the_retiring_address() {
    is_stopped(Bug::KeepsTheOldAddress, "the host has not seen complete");
}
