//! Random operations, checked against a model that knows the fate of every 512 bytes.

use super::*;

const UNITS: usize = 2048;
const BASE: u64 = 1 << 30;
const CELL: u64 = 32 * ALIGNMENT;
const TIMELINES: usize = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
enum Unit {
    Live,
    /// The fence of the free that gave it back.
    Free(Fence),
}

struct Model {
    units: Vec<Unit>,
    passed: [u64; TIMELINES],
}

impl Model {
    fn of(&mut self, node: &Node) -> &mut [Unit] {
        let first = ((node.address - BASE) / ALIGNMENT) as usize;
        &mut self.units[first..first + (node.size / ALIGNMENT) as usize]
    }

    /// Whether waiting for `fence` is enough to use the node.
    fn covers(&mut self, node: &Node, fence: Fence) -> bool {
        let passed = self.passed;
        self.of(node).iter().all(|unit| match *unit {
            Unit::Live => false,
            Unit::Free(last) => {
                last.sequence <= passed[last.timeline as usize]
                    || (last.timeline == fence.timeline && last <= fence)
            }
        })
    }
}

fn blocks_of(units: usize) -> Blocks {
    static CHANGES: AtomicU64 = AtomicU64::new(0);
    let mut blocks = Blocks::new(&CHANGES);
    let region = blocks.add_region(0, BASE..BASE + units as u64 * ALIGNMENT, false);
    blocks.add_stamps(region, CELL);
    blocks.free(region, Fence::DONE, Merge::Equals);
    blocks
}

fn occupy(blocks: &mut Blocks, owner: TimelineId, size: u64, align: u64) -> Option<NodeId> {
    let run = blocks.best_fit(0, owner, size + align - ALIGNMENT)?;
    let id = blocks.cut_from(run, size, align, size == 3 * ALIGNMENT);
    blocks.occupy(id, Label { requested: size - 1, ..Label::default() });
    Some(id)
}

fn give_back(blocks: &mut Blocks, id: NodeId, fence: Fence, merge: Merge) {
    blocks.vacate(id);
    blocks.free(id, fence, merge);
}

#[test]
fn no_block_overlaps_another_or_escapes_its_fence() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let mut blocks = blocks_of(UNITS);
        let mut model =
            Model { units: vec![Unit::Free(Fence::DONE); UNITS], passed: [0; TIMELINES] };
        let (mut live, mut issued) = (Vec::new(), [0u64; TIMELINES]);
        for step in 0..3000 {
            if step == seed * 100 {
                blocks.start_stamping();
            }
            let timeline = random.u32(1..TIMELINES as u32);
            let list = timeline as usize;
            match random.u8(0..10) {
                0..=4 => {
                    let most = 1 << random.u32(0..8);
                    let size = random.u64(1..=most) * ALIGNMENT;
                    let align =
                        ALIGNMENT << if random.u8(0..8) == 0 { random.u32(1..5) } else { 0 };
                    if let Some(id) = occupy(&mut blocks, timeline, size, align) {
                        let node = blocks[id];
                        assert_eq!((node.size, node.address % align), (size, 0));
                        assert!(model.covers(&node, Fence { timeline, sequence: u64::MAX }));
                        model.of(&node).fill(Unit::Live);
                        live.push(node.address);
                    }
                }
                5..=8 if !live.is_empty() => {
                    let address = live.swap_remove(random.usize(..live.len()));
                    assert_eq!(
                        blocks.containing(address + 7).map(|node| node.address),
                        Some(address)
                    );
                    let id = blocks.find(address).unwrap();
                    issued[list] += 1;
                    // Pending blocks come back with fences older than the newest.
                    let sequence = issued[list].saturating_sub(random.u64(0..3) * 4).max(1);
                    let fence = Fence { timeline, sequence };
                    model.of(&blocks[id]).fill(Unit::Free(fence));
                    let merge = if random.u8(0..8) == 0 { Merge::Equals } else { Merge::Freely };
                    give_back(&mut blocks, id, fence, merge);
                    assert_eq!(blocks.find(address), None);
                }
                _ => {
                    model.passed[list] = random.u64(model.passed[list]..=issued[list]);
                    blocks.reclaim(
                        Fence { timeline, sequence: model.passed[list] },
                        random.usize(0..20),
                    );
                }
            }
            blocks.check();
            let free: Vec<Node> =
                blocks.walk().filter(|n| n.state == State::Free).copied().collect();
            assert!(free.iter().all(|node| model.covers(node, node.fence())), "seed {seed}");
            assert_eq!(blocks.largest_free(), free.iter().map(|node| node.size).max().unwrap_or(0));
        }
    }
}

#[test]
fn the_fit_is_the_smallest_block_and_of_those_the_lowest() {
    let mut blocks = blocks_of(UNITS);
    let fence = Fence { timeline: 1, sequence: 1 };
    let mut gaps = Vec::new();
    for units in [70, 65, 67, 65, 64] {
        gaps.push(occupy(&mut blocks, 1, units * ALIGNMENT, ALIGNMENT).unwrap());
        occupy(&mut blocks, 1, ALIGNMENT, ALIGNMENT);
    }
    let expected = [1, 3, 2, 0].map(|gap| blocks[gaps[gap]].address);
    gaps.into_iter().for_each(|id| give_back(&mut blocks, id, fence, Merge::Freely));
    for address in expected {
        let id = occupy(&mut blocks, 1, 65 * ALIGNMENT, ALIGNMENT).unwrap();
        assert_eq!(blocks[id].address, address);
    }
}

#[test]
fn finished_cells_leave_an_unfinished_run() {
    let mut blocks = blocks_of(128);
    blocks.start_stamping();
    let live = [(); 4].map(|()| occupy(&mut blocks, 1, CELL, ALIGNMENT).unwrap());
    for (id, sequence) in live.into_iter().zip([1, 4, 2, 3]) {
        give_back(&mut blocks, id, Fence { timeline: 1, sequence }, Merge::Freely);
    }
    assert_eq!(blocks.free_blocks(), 1);
    blocks.reclaim(Fence { timeline: 1, sequence: 3 }, usize::MAX);
    let owners: Vec<_> =
        blocks.walk().map(|node| (node.size / CELL, node.fence().timeline)).collect();
    assert_eq!(owners, [(1, NOBODY), (1, 1), (2, NOBODY)]);
}
