//! Gathers what a report says about one device, from a replay or from a pool snapshot.

use std::collections::{BTreeMap, HashSet};
use std::rc::Rc;

use anyhow::{Context, Result, ensure};
use serde::{Deserialize, Serialize};
use vmmpool_cli::heap::{self, Heap};
use vmmpool_cli::isolate;
use vmmpool_cli::replay::Moment;
use vmmpool_cli::snapshot::{self, Snapshot, State};
use vmmpool_cli::trace::{BlockId, Event, Live, Trace};

use crate::dry_run::{Method, Search};
use crate::heap_table::{HeapTable, Sizes};
use crate::remedies::Remedies;
use crate::room::Room;

/// The most points in a timeline.
const POINTS: usize = 480;

pub struct Finding {
    pub device: u32,
    /// The pool at the failure, else at the peak of live bytes, or whenever it was saved.
    pub pool: snapshot::Device,
    pub settings: BTreeMap<String, String>,
    /// The device's whole memory, and the part that the pool could have had.
    pub total_bytes: u64,
    pub available_bytes: u64,
    pub failure: Option<Failure>,
    pub blocks: Vec<LiveBlock>,
    pub history: Option<History>,
}

pub struct Failure {
    pub bytes: u64,
    pub message: String,
    /// The name of the heap that was asked.
    pub heap: String,
    /// That heap, if its own limit caused the failure.
    pub limiting_heap: Option<Heap>,
    pub frames: Option<Rc<[Rc<str>]>>,
}

pub struct LiveBlock {
    pub bytes: u64,
    pub address: u64,
    pub stream: Option<u64>,
    pub tag: u64,
    /// The label of its heap, unless the device has only the default heap.
    pub heap: Option<String>,
    pub age_ns: Option<u64>,
    pub is_asleep: bool,
    pub frames: Option<Rc<[Rc<str>]>>,
}

/// What only a replay tells.
pub struct History {
    pub points: Vec<Point>,
    pub events: usize,
    pub events_a_point: usize,
    /// The event at which `Finding::pool` was taken.
    pub shown_at: usize,
    pub peak_live_bytes: u64,
    pub peak_held_bytes: u64,
    pub search: Search,
    /// Each heap as at the end of the replay, or at its release.
    pub heaps: Vec<Heap>,
    pub pytorch_peak_bytes: Option<u64>,
    pub death: Option<Death>,
    pub room: Room,
    pub remedies: Option<Remedies>,
    pub caveats: Vec<String>,
}

/// The recorded job's state at the request that it died of.
pub struct Death {
    pub request_bytes: u64,
    pub live_bytes: u64,
    pub pytorch_bytes: Option<u64>,
    pub frames: Option<Rc<[Rc<str>]>>,
}

impl Death {
    fn of(trace: &Trace) -> Option<Self> {
        let (request, at) = trace.fatal_request()?;
        let mut live = Live::new(trace);
        trace.events[..at].iter().for_each(|&event| live.apply(event));
        let reserved = trace.recorded.reserved.iter().rfind(|&&(from, _)| from <= at);
        Some(Self {
            request_bytes: request.bytes,
            live_bytes: live.bytes,
            pytorch_bytes: reserved.map(|&(_, bytes)| bytes),
            frames: request.frames.clone(),
        })
    }
}

/// The most of each quantity over a run of events.
#[derive(Clone, Copy, Default, Serialize, Deserialize)]
pub struct Point {
    pub requested: u64,
    pub used: u64,
    pub held: u64,
    pub pytorch: u64,
}

/// The replay at one event.
#[derive(Serialize, Deserialize)]
struct Still {
    at: usize,
    snapshot: Snapshot,
    addresses: Vec<(BlockId, u64)>,
}

impl Still {
    fn take(snapshot: Snapshot, moment: &Moment) -> Self {
        let addresses = (0..).zip(moment.addresses.iter().copied());
        Self { at: moment.at, snapshot, addresses: addresses.filter(|&(_, at)| at != 0).collect() }
    }
}

impl Finding {
    pub fn of_snapshot(snapshot: Snapshot, method: &Method) -> Result<Vec<Self>> {
        ensure!(
            method.capacity.is_none(),
            "--capacity needs a history, and a pool snapshot has none"
        );
        let Snapshot { settings, failure, mut devices } = snapshot;
        ensure!(!devices.is_empty(), "the pool had not used any device yet");
        devices.retain(|pool| method.device.is_none_or(|device| device == pool.device));
        ensure!(!devices.is_empty(), "--device names no device of this snapshot");
        let failure_on = |device| failure.as_ref().filter(|failure| failure.device == device);
        devices.sort_by_key(|pool| failure_on(pool.device).is_none());
        let finding = |pool: snapshot::Device| {
            let live = pool.ranges().filter(|(range, _)| range.state == State::Live);
            let blocks = live.map(|(range, heap)| LiveBlock {
                bytes: range.requested_bytes.unwrap_or(range.bytes).min(range.bytes),
                address: range.address,
                stream: range.stream,
                tag: range.tag.unwrap_or(0),
                heap: pool.has_named_heaps().then(|| pool.heaps[heap].label()),
                age_ns: range.age_ns,
                is_asleep: range.sleeping_bytes > 0,
                frames: None,
            });
            Self {
                device: pool.device,
                settings: settings.clone(),
                total_bytes: pool.total_bytes,
                available_bytes: pool.available_bytes(),
                failure: failure_on(pool.device).map(|failure| Failure {
                    bytes: failure.requested_bytes,
                    message: failure.message.clone(),
                    heap: failure.heap.clone(),
                    limiting_heap: pool
                        .limiting_heap(&failure.heap, failure.requested_bytes)
                        .cloned(),
                    frames: None,
                }),
                blocks: blocks.collect(),
                history: None,
                pool,
            }
        };
        Ok(devices.into_iter().map(finding).collect())
    }

    pub fn of_trace(trace: &Trace, method: &Method) -> Result<Self> {
        let (peak_live_bytes, peak_at) = trace.peak();
        let events_a_point = trace.events.len().div_ceil(POINTS);
        let (outcome, mut points, still) = isolate::run(|| {
            let (mut points, mut still) = (Vec::<Point>::new(), None);
            let outcome = method.run_here(trace, method.stand_in(trace), |pool, moment| {
                let stats = pool.stats()?;
                points.resize(moment.at / events_a_point + 1, Point::default());
                let point = &mut points[moment.at / events_a_point];
                let served = match trace.events[moment.at] {
                    Event::Refused(id) if moment.addresses[id as usize] != 0 => {
                        trace.block(id).bytes
                    }
                    _ => 0,
                };
                point.requested = point.requested.max(moment.live.bytes + served);
                point.used = point.used.max(snapshot::awake_bytes(&stats));
                point.held = point.held.max(stats.held_bytes);
                if moment.failed || moment.at == peak_at {
                    still = Some(Still::take(pool.snapshot()?, moment));
                }
                Ok(())
            })?;
            Ok((outcome, points, still))
        })?;
        let mut still = still.context("the replay reached neither its peak nor a failure")?;
        add_pytorch(&mut points, &trace.recorded.reserved, events_a_point);

        let search = method.search(trace, &outcome)?;
        // Where a larger device fits, the heap's limit was not what stood in the way.
        let limiting_heap =
            outcome.limiting_heap.clone().filter(|_| search.smallest_device_bytes.is_none());
        let failed = outcome.run.failed_at.and_then(|at| trace.request_at(at));
        let ranges = still.snapshot.devices.iter().flat_map(snapshot::Device::ranges);
        let asleep: HashSet<_> =
            ranges.filter_map(|(it, _)| (it.sleeping_bytes > 0).then_some(it.address)).collect();
        let blocks = still.addresses.iter().map(|&(id, address)| {
            let block = trace.block(id);
            LiveBlock {
                bytes: block.bytes,
                address,
                stream: block.stream.map(|stream| trace.streams[stream as usize]),
                tag: block.tag,
                heap: (trace.heaps.len() > 1).then(|| heap::printable(trace.heap_name(block.heap))),
                age_ns: None,
                is_asleep: asleep.contains(&address),
                frames: block.frames.clone(),
            }
        });
        let room = method.room(trace);
        let total_bytes = room.card_bytes().or(trace.recorded.total_bytes);
        let remedies = Remedies::of(trace, search.smallest_device_bytes, room, method.lag)?;
        Ok(Self {
            device: trace.device,
            pool: still.snapshot.devices.pop().context("the pool's snapshot has no device")?,
            settings: still.snapshot.settings,
            total_bytes: total_bytes.unwrap_or(0).max(outcome.capacity_bytes),
            available_bytes: outcome.capacity_bytes,
            failure: failed.zip(outcome.failure.clone()).map(|(block, message)| Failure {
                bytes: block.bytes,
                message,
                heap: trace.heap_name(block.heap).into(),
                limiting_heap,
                frames: block.frames.clone(),
            }),
            blocks: blocks.collect(),
            history: Some(History {
                points,
                events: trace.events.len(),
                events_a_point,
                shown_at: still.at,
                peak_live_bytes,
                peak_held_bytes: outcome.held_bytes(),
                search,
                heaps: outcome.heaps,
                pytorch_peak_bytes: trace.peak_reserved(),
                death: Death::of(trace),
                room,
                remedies,
                caveats: trace.recorded.caveats.clone(),
            }),
        })
    }

    /// A replay's heaps have their peaks, and a snapshot's their sizes at that moment.
    pub fn heap_table(&self) -> Option<HeapTable> {
        let failed = self.failure.as_ref().map(|failure| failure.heap.as_str());
        match &self.history {
            Some(history) => HeapTable::new(&history.heaps, Sizes::Peak, failed),
            None => HeapTable::new(&self.pool.heaps, Sizes::Current, failed),
        }
    }

    /// Rounded bytes of the blocks that the job holds, and that are awake.
    pub fn live_bytes(&self) -> u64 {
        snapshot::awake_bytes(&self.pool.stats)
    }

    /// Freed bytes that other streams' work, or a graph, keeps out of use.
    pub fn pending_bytes(&self) -> u64 {
        let pending = self.pool.ranges().filter(|(range, _)| range.state == State::Pending);
        let asleep = pending.map(|(range, _)| range.sleeping_bytes.min(range.bytes)).sum();
        self.pool.stats.pending_bytes.saturating_sub(asleep)
    }

    pub fn outside_bytes(&self) -> u64 {
        self.total_bytes - self.available_bytes
    }

    pub fn limit_bytes(&self) -> Option<u64> {
        Some(self.pool.stats.limit_bytes).filter(|&limit| limit < self.total_bytes)
    }
}

fn add_pytorch(points: &mut [Point], reserved: &[(usize, u64)], events_a_point: usize) {
    let mut changes = reserved.iter().peekable();
    let mut now = 0;
    for (index, point) in points.iter_mut().enumerate() {
        point.pytorch = now;
        while let Some(&(_, bytes)) = changes.next_if(|(at, _)| at / events_a_point <= index) {
            now = bytes;
            point.pytorch = point.pytorch.max(bytes);
        }
    }
}
