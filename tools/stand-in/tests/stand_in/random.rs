//! Random programs, judged by a second detector that keeps every operation and takes no short cut.

use std::collections::BTreeSet;
use std::ops::Range;

use cudasim_api::Stream;
use fastrand::Rng;

use crate::harness::{Gpu, PAGE, passes, stops};

/// The operations that some point comes after.
type Past = BTreeSet<usize>;

struct Lane {
    stream: Stream,
    is_blocking: bool,
    past: Past,
}

#[derive(Default)]
struct Judge {
    /// The first is the legacy stream.
    lanes: Vec<Lane>,
    operations: Vec<(Range<usize>, bool)>,
    seen: Past,
    /// What all blocking streams have done, destroyed ones too.
    blocking: Past,
}

impl Judge {
    fn past_of_next(&self, lane: usize) -> Past {
        let implicit = match lane {
            0 => &self.blocking,
            _ if self.lanes[lane].is_blocking => &self.lanes[0].past,
            _ => &Past::new(),
        };
        implicit | &self.lanes[lane].past
    }

    fn advance(&mut self, lane: usize, more: Past) -> Past {
        self.lanes[lane].past = &self.past_of_next(lane) | &more;
        if self.lanes[lane].is_blocking {
            self.blocking.extend(&self.lanes[lane].past);
        }
        self.lanes[lane].past.clone()
    }

    fn is_race(&self, lane: usize, range: &Range<usize>, is_write: bool) -> bool {
        let past = &self.past_of_next(lane) | &self.seen;
        self.operations.iter().enumerate().any(|(index, (other, wrote))| {
            (is_write || *wrote)
                && other.start < range.end
                && range.start < other.end
                && !past.contains(&index)
        })
    }
}

/// Leaves out the accesses that would race, but for the first after `race_from` steps.
fn program(gpu: &Gpu, seed: u64, race_from: usize) {
    const CELL: usize = PAGE / 16;
    let mut random = Rng::with_seed(seed);
    let base = gpu.address_reserve(4 * PAGE).unwrap();
    let handles = [(); 2].map(|()| gpu.mem_create(PAGE, 0).unwrap());
    for index in 0..4 {
        gpu.mem_map(base + (index * PAGE) as u64, PAGE, handles[index % 2]).unwrap();
    }
    gpu.mem_set_access(base, 4 * PAGE, 0).unwrap();
    let new_lane = |is_blocking| {
        let stream = if is_blocking { gpu.stream_create_blocking() } else { gpu.stream_create() };
        Lane { stream: stream.unwrap(), is_blocking, past: Past::new() }
    };
    let mut judge = Judge::default();
    judge.lanes.push(Lane { stream: Stream::NULL, is_blocking: true, past: Past::new() });
    judge.lanes.extend([true, true, false, false].map(new_lane));
    let mut events = [(); 3].map(|()| (gpu.event_create().unwrap(), Past::new()));

    for step in 0..1500 {
        let lane = random.usize(..judge.lanes.len());
        let (stream, event) = (judge.lanes[lane].stream, &mut events[random.usize(..3)]);
        match random.u32(..20) {
            0..=3 => {
                gpu.event_record(event.0, stream).unwrap();
                event.1 = judge.advance(lane, Past::new());
            }
            4..=7 => {
                gpu.stream_wait_event(stream, event.0).unwrap();
                // Waiting for an event that was never recorded is no operation; this is one.
                gpu.sim.write(stream, 0, 0).unwrap();
                judge.advance(lane, event.1.clone());
            }
            8 => {
                gpu.event_synchronize(event.0).unwrap();
                judge.seen.extend(&event.1);
            }
            9..=11 if lane != 0 => {
                if random.u32(..4) != 0 {
                    gpu.stream_synchronize(stream).unwrap();
                    judge.seen.extend(&judge.lanes[lane].past);
                } else {
                    gpu.event_record(event.0, stream).unwrap();
                    event.1 = judge.advance(lane, Past::new());
                }
                gpu.stream_destroy(stream).unwrap();
                judge.lanes[lane] = new_lane(random.bool());
            }
            12 if step % 8 == 0 => {
                gpu.synchronize().unwrap();
                judge.seen.extend(0..judge.operations.len());
            }
            _ => {
                let first = random.usize(..32);
                let (range, is_write) =
                    (first..(first + random.usize(1..6)).min(32), random.bool());
                let is_race = judge.is_race(lane, &range, is_write);
                if is_race && step < race_from {
                    continue;
                }
                let address = base + ((first + 32 * random.usize(..2)) * CELL) as u64;
                let touch = if is_write { cudasim_api::Sim::write } else { cudasim_api::Sim::read };
                touch(&gpu.sim, stream, address, range.len() * CELL).unwrap();
                assert!(!is_race, "a race went unnoticed");
                judge.advance(lane, Past::from([judge.operations.len()]));
                judge.operations.push((range, is_write));
            }
        }
    }
}

#[test]
fn programs_with_no_race_run() {
    for seed in 0..20 {
        passes(|gpu| program(gpu, seed, usize::MAX));
    }
}

/// The same seeds as above, so no access before the race is the cause.
#[test]
fn the_first_race_stops_a_program() {
    for seed in 0..200 {
        stops("race", |gpu| program(gpu, seed % 20, 5 * seed as usize));
    }
}

/// Streams, events, mappings and graphs come and go, and the host's memory must not grow.
/// `CUDASIM_TEST_ROUNDS` makes it longer: a round is 16 calls.
#[test]
fn host_memory_stays_flat() {
    let resident = || {
        let pages = std::fs::read_to_string("/proc/self/statm").unwrap();
        pages.split(' ').nth(1).unwrap().parse::<usize>().unwrap() * 4096
    };
    passes(|gpu| {
        gpu.sim.set("latency", 100);
        let rounds =
            std::env::var("CUDASIM_TEST_ROUNDS").map_or(200_000, |text| text.parse().unwrap());
        let (base, mut random) = (gpu.pages(64), Rng::with_seed(1));
        let mut fences = std::collections::VecDeque::new();
        let mut settled = 0;
        for round in 0..rounds {
            let (stream, fence) =
                (gpu.stream_create_blocking().unwrap(), gpu.event_create().unwrap());
            let slice = base + (round % 128 * PAGE / 2) as u64;
            gpu.begin_capture(stream, cudasim_api::CaptureMode::Global).unwrap();
            gpu.sim.write(stream, slice + random.u64(..1 << 19), random.usize(..4096)).unwrap();
            let graph = gpu.end_capture(stream).unwrap();
            let executable = gpu.graph_instantiate(graph).unwrap();
            gpu.graph_launch(executable, stream).unwrap();
            gpu.graph_exec_destroy(executable).unwrap();
            gpu.graph_destroy(graph).unwrap();
            gpu.event_record(fence, stream).unwrap();
            gpu.stream_destroy(stream).unwrap();
            gpu.mem_free(gpu.mem_alloc(random.usize(1..PAGE)).unwrap()).unwrap();
            fences.push_back(fence);
            gpu.sim.advance(1);
            if gpu.event_query(fences[0]).unwrap() {
                gpu.event_destroy(fences.pop_front().unwrap()).unwrap();
            }
            if round == 20_000 {
                settled = resident();
            }
        }
        assert!(resident() < settled + (512 << 10), "{settled} bytes grew to {}", resident());
    });
}
