//! The report on a PyTorch snapshot that has no history.

use vmmpool_cli::heap::{self, Heap};
use vmmpool_cli::input::records::{PoolId, Segment};
use vmmpool_cli::size::show;
use vmmpool_cli::snapshot::State::{Free, Live, Pending, Unmapped};
use vmmpool_cli::snapshot::{self, Device, Range, Region};
use vmmpool_cli::state::{HOW_TO_RECORD, State, block_state, requested_bytes};
use vmmpool_cli::stats::Stats;

use super::finding::LiveBlock;
use super::html::{put, text};
use super::{map, page};

const DEFAULT_POOL: PoolId = (0, 0);

pub fn headline(state: &State) -> String {
    let (live, reserved) = (show(state.bytes(Live)), show(state.reserved_bytes()));
    format!("No history: {live} live of {reserved} reserved")
}

pub fn render(out: &mut String, label: &str, state: &State) {
    put!(out, "<section class=\"verdict neutral\"><p class=\"note\">{}</p>", text(label));
    put!(out, "<h2>{}</h2><p>{}</p>", headline(state), explanation(state));
    put!(out, "<h3>What to try</h3><p>{}</p></section>", text(HOW_TO_RECORD));
    let figures = [
        ("Requested", Some(state.blocks(Live).map(requested_bytes).sum())),
        ("Live", Some(state.bytes(Live))),
        ("PyTorch reserved", Some(state.reserved_bytes())),
        ("Largest free block", state.blocks(Free).map(|block| block.size).max()),
    ];
    page::figure_list(out, figures);
    put!(out, "\n<h3>PyTorch's segments</h3>{}", map::render(&as_pool(state)));
    page::live_blocks(out, "", &live_blocks(state));
}

fn explanation(state: &State) -> String {
    let is_private = |segment: &Segment| segment.segment_pool_id != DEFAULT_POOL;
    let is_idle = |segment: &Segment| segment.blocks.iter().all(|it| block_state(it) == Free);
    let default_free_bytes = |keep: &dyn Fn(&Segment) -> bool| {
        state.free_bytes_in(|segment| !is_private(segment) && keep(segment))
    };
    let shares = [
        (
            default_free_bytes(&is_idle),
            "is in idle segments, which torch.cuda.empty_cache() gives back",
        ),
        (
            default_free_bytes(&|segment| !is_idle(segment) && segment.is_expandable),
            "is free in expandable segments, whose whole pages torch.cuda.empty_cache() gives back",
        ),
        (
            default_free_bytes(&|segment| !is_idle(segment) && !segment.is_expandable),
            "is in holes beside blocks in use, which PyTorch can neither join nor give back",
        ),
        (state.free_bytes_in(is_private), "is free in the pools of graphs or of MemPools"),
        (state.bytes(Pending), "is freed, but waits for another stream"),
    ];
    let mut explanation = String::from(
        "This snapshot shows one moment, so it cannot tell the job's peak, or whether it fits.",
    );
    for (bytes, what) in shares.into_iter().filter(|&(bytes, _)| bytes > 0) {
        put!(explanation, " {} {what}.", show(bytes));
    }
    explanation
}

fn pool_name(pool: PoolId) -> String {
    if pool == DEFAULT_POOL { heap::DEFAULT.into() } else { format!("pool {pool:?}") }
}

fn ranges(segment: &Segment) -> impl Iterator<Item = Range> {
    segment.blocks.iter().scan(segment.address, |next, block| {
        let address = std::mem::replace(next, *next + block.size);
        Some(range(block_state(block), address, block.size))
    })
}

fn range(state: snapshot::State, address: u64, bytes: u64) -> Range {
    let (requested_bytes, stream, tag, age_ns, busy, sleeping_bytes) = Default::default();
    Range { state, address, bytes, requested_bytes, stream, tag, age_ns, busy, sleeping_bytes }
}

/// The segments as the map draws them, with a heap for each of PyTorch's pools.
fn as_pool(state: &State) -> Device {
    let mut pools: Vec<_> = state.segments.iter().map(|segment| segment.segment_pool_id).collect();
    pools.sort_unstable();
    pools.dedup();
    let region = |(index, segment): (usize, &Segment)| {
        let end = segment.address + segment.total_size;
        let next = state.segments.get(index + 1).map_or(end, |next| next.address.max(end));
        Region {
            address: segment.address,
            bytes: next - segment.address,
            kind: "device".into(),
            page_bytes: None,
            heap: pools.partition_point(|&pool| pool < segment.segment_pool_id),
            ranges: ranges(segment).chain([range(Unmapped, end, next - end)]).collect(),
        }
    };
    let heap = |&pool| Heap { name: pool_name(pool), released: false, stats: Stats::default() };
    Device {
        device: state.device,
        backend: String::new(),
        page_bytes: 0,
        total_bytes: state.reserved_bytes(),
        device_free_bytes: None,
        stats: Stats::default(),
        heaps: pools.iter().map(heap).collect(),
        regions: state.segments.iter().enumerate().map(region).collect(),
    }
}

fn live_blocks(state: &State) -> Vec<LiveBlock> {
    let has_pools = state.segments.iter().any(|segment| segment.segment_pool_id != DEFAULT_POOL);
    let mut blocks = Vec::new();
    for segment in &state.segments {
        let live = ranges(segment).zip(&segment.blocks).filter(|(range, _)| range.state == Live);
        blocks.extend(live.map(|(range, block)| LiveBlock {
            bytes: requested_bytes(block),
            address: range.address,
            stream: Some(segment.stream),
            tag: 0,
            heap: has_pools.then(|| pool_name(segment.segment_pool_id)),
            age_ns: None,
            is_asleep: false,
            frames: block.frames.0.clone(),
        }));
    }
    blocks
}
