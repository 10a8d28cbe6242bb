//! The policy, case by case, with no driver.
//!
//! A heap is drawn as a string, one character for each large page: `#` is live, `.` is a hole, and a
//! digit is free and owned by that timeline (`0` is ownerless). The caller is timeline 1. A plan is
//! drawn over it: `=` is kept in place, `N` is new, `O` comes from another heap, `M` is moved there,
//! and `m` is where that came from.

use std::ops::Range;

use super::*;
use crate::blocks::{ALIGNMENT, Blocks, Label, Merge};
use crate::config::units::MIB;
use crate::fence::{Fence, NOBODY};
use crate::heap::request::Space;

const PAGE: u64 = 8 * MIB;
const SMALL_PAGE: u64 = 2 * MIB;
const BASE: u64 = 1 << 40;

/// A roomy device, on which pages may be created and none may move.
fn rules() -> Rules {
    Rules {
        space: Space::LARGE,
        align: ALIGNMENT,
        owner: 1,
        owner_is_graph: false,
        usable_owners: vec![NOBODY, 1],
        small_page: SMALL_PAGE,
        large_page: PAGE,
        moves: Moves::None,
        long_run: 0,
        room: u64::MAX,
        large_room: u64::MAX,
        slack: 0,
        offered: Offered::default(),
        heap_room: u64::MAX,
        thorough: false,
    }
}

/// A full device, on which any number of pages may move.
fn full() -> Rules {
    Rules { moves: Moves::Freely, room: 0, ..rules() }
}

fn page(index: usize) -> Range<u64> {
    BASE + index as u64 * PAGE..BASE + (index as u64 + 1) * PAGE
}

fn plan_on(picture: &str, size: u64, rules: &Rules) -> Result<Plan, Obstacle> {
    let mut blocks = Blocks::new();
    let region = blocks.add_region(Space::LARGE.0, BASE..page(picture.len()).start);
    for (index, sign) in picture.bytes().enumerate().rev() {
        let node = if index == 0 { region } else { blocks.cut(region, page(index).start) };
        match sign {
            b'#' => blocks.occupy(node, Label { requested: PAGE, ..Label::default() }),
            b'.' => _ = blocks.make_hole(node),
            digit => {
                let timeline = u32::from(digit - b'0');
                let fence = Fence { timeline, sequence: timeline.into() };
                blocks.free(node, fence, Merge::Equals);
            }
        }
    }
    blocks.check();
    let pages = |range: Range<u64>| {
        let mapped = picture.bytes().enumerate().filter(|&(_, sign)| sign != b'.');
        let mapped = mapped.map(|(index, _)| page(index));
        mapped.filter(|page| range.start <= page.start && page.end <= range.end).collect()
    };
    plan(&blocks, &pages, size, rules)
}

#[track_caller]
fn drawn(picture: &str, pages: u64, rules: Rules) -> String {
    let plan = plan_on(picture, pages * PAGE, &rules).unwrap();
    assert_eq!(plan.window.end - plan.window.start, pages * PAGE);
    let mut signs = picture.as_bytes().to_vec();
    let mut draw = |range: &Range<u64>, sign| {
        signs[((range.start - BASE) / PAGE) as usize..((range.end - BASE) / PAGE) as usize]
            .fill(sign);
    };
    plan.kept.iter().for_each(|(_, range)| draw(range, b'='));
    for fill in &plan.fills {
        match &fill.source {
            Source::New => draw(&fill.range, b'N'),
            Source::OtherHeap => draw(&fill.range, b'O'),
            Source::Moved(from) => {
                draw(&fill.range, b'M');
                draw(&from.range, b'm');
            }
        }
    }
    String::from_utf8(signs).unwrap()
}

/// The sizes of a plan's pages, in MiB.
#[track_caller]
fn page_sizes(picture: &str, size: u64, rules: Rules) -> Vec<u64> {
    let fills = plan_on(picture, size, &rules).unwrap().fills;
    fills.iter().map(|fill| (fill.range.end - fill.range.start) / MIB).collect()
}

#[track_caller]
fn obstacle(picture: &str, pages: u64, rules: Rules) -> Obstacle {
    plan_on(picture, pages * PAGE, &rules).unwrap_err()
}

#[test]
fn an_empty_heap_grows_from_its_lowest_address() {
    assert_eq!(drawn(".....", 2, rules()), "NN...");
}

#[test]
fn a_free_run_is_extended_in_either_direction_rather_than_a_new_one_begun() {
    assert_eq!(drawn("....#11...", 3, rules()), "....#==N..");
    assert_eq!(drawn("#...11#....", 3, rules()), "#..N==#....");
}

#[test]
fn the_window_that_needs_the_fewest_pages_wins_and_then_the_lowest() {
    assert_eq!(drawn("1..#1.0#...", 3, rules()), "1..#=N=#...");
    assert_eq!(drawn("#1.#1.#", 2, rules()), "#=N#1.#");
}

#[test]
fn own_and_ownerless_neighbours_serve_together_with_no_page() {
    assert_eq!(drawn("#110#...", 3, rules()), "#===#...");
}

#[test]
fn another_streams_memory_is_used_only_where_a_wait_is_allowed() {
    let waiting = || Rules { usable_owners: vec![NOBODY, 1, 2], ..rules() };
    assert_eq!(drawn("22#..", 2, rules()), "22#NN");
    assert_eq!(drawn("22#..", 2, waiting()), "==#..");
    assert_eq!(drawn("22#10", 2, waiting()), "22#==", "a window with no wait is better");
}

#[test]
fn within_the_slack_pages_are_created_and_past_it_they_move() {
    let budgeted = |slack| Rules { moves: Moves::Budgeted(9), slack, ..rules() };
    assert_eq!(drawn("1#1#...", 2, budgeted(2 * PAGE)), "1#1#NN.");
    assert_eq!(drawn("1#1#...", 2, budgeted(PAGE)), "m#1#NM.");
    assert_eq!(drawn("1#1#...", 2, budgeted(0)), "m#m#MM.");
}

#[test]
fn once_the_budget_is_spent_pages_are_created_again() {
    assert_eq!(drawn("1#1#...", 2, Rules { moves: Moves::Budgeted(1), ..rules() }), "m#1#MN.");
}

#[test]
fn a_budgeted_move_opens_a_new_hole_only_in_a_long_run() {
    let budgeted = || Rules { moves: Moves::Budgeted(9), long_run: 2 * PAGE, ..rules() };
    assert_eq!(drawn("#1#...", 3, budgeted()), "#1#NNN");
    assert_eq!(drawn("#11#...", 3, budgeted()), "#mm#MMN");
    assert_eq!(drawn("#.1#...", 3, budgeted()), "#.m#MNN", "this one only widens a hole");
}

#[test]
fn free_moves_come_after_new_pages_and_eager_ones_before() {
    assert_eq!(drawn("1#1#..", 2, Rules { room: PAGE, ..full() }), "m#1#NM");
    assert_eq!(drawn("1#1#..", 2, Rules { moves: Moves::First, ..rules() }), "m#m#MM");
}

#[test]
fn the_shortest_runs_give_their_pages_first() {
    assert_eq!(drawn("111#1#11#....", 4, full()), "11m#m#mm#MMMM");
}

#[test]
fn pages_that_need_no_wait_move_first() {
    let waiting = Rules { usable_owners: vec![NOBODY, 1, 2], ..full() };
    assert_eq!(drawn("2#2#11#...", 3, waiting), "m#2#mm#MMM");
}

#[test]
fn a_run_gives_the_pages_that_lie_beside_a_hole() {
    assert_eq!(drawn("#.11#111.#", 4, full()), "#.m1#===M#");
    assert_eq!(drawn("#11.#111.#", 4, full()), "#1m.#===M#");
}

#[test]
fn a_graphs_own_pages_serve_in_place_but_never_move() {
    let capturing = || Rules { owner_is_graph: true, ..full() };
    assert_eq!(drawn("0#1#1.", 2, capturing()), "m#1#=M");
    assert_eq!(obstacle("1#1#..", 2, capturing()), Obstacle::Memory(2 * PAGE));
}

#[test]
fn another_heaps_pages_come_after_own_moves_and_before_any_new_page() {
    let offered = Offered { large: 1, small: 0 };
    let roomy = Rules { moves: Moves::Budgeted(9), slack: u64::MAX, offered, ..rules() };
    assert_eq!(drawn("1#...", 3, roomy), "m#MON");
    assert_eq!(drawn("#..", 1, Rules { offered, ..full() }), "#O.");
}

#[test]
fn the_heaps_limit_counts_new_and_offered_pages_but_not_its_own() {
    let offered = Offered { large: 1, small: 0 };
    let limited = || Rules { moves: Moves::Freely, offered, heap_room: 2 * PAGE, ..rules() };
    assert_eq!(drawn("1#....", 3, limited()), "m#MON.");
    assert_eq!(obstacle("1#....", 4, limited()), Obstacle::Memory(PAGE));
}

#[test]
fn a_block_gets_whole_large_pages_until_the_device_is_nearly_full() {
    let size = PAGE + 3 * MIB;
    assert_eq!(page_sizes("...", size, rules()), [8, 8]);
    assert_eq!(page_sizes("...", size, Rules { large_room: PAGE, ..rules() }), [8, 2, 2]);
    assert_eq!(page_sizes("...", size, Rules { room: PAGE + 4 * MIB, ..rules() }), [8, 2, 2]);
}

#[test]
fn a_budgeted_attempt_gives_up_rather_than_make_small_pages() {
    let nearly_full = Rules { moves: Moves::Budgeted(0), large_room: 0, ..rules() };
    assert_eq!(obstacle("..", 1, nearly_full), Obstacle::Memory(PAGE));
}

#[test]
fn a_strongly_aligned_block_takes_only_the_pages_that_it_needs() {
    let aligned = || Rules { align: 2 * PAGE, ..rules() };
    assert_eq!(drawn("#....", 1, aligned()), "#.N..");
    assert_eq!(page_sizes("#....", 3 * MIB, aligned()), [2, 2]);
}

#[test]
fn a_failure_says_whether_addresses_or_memory_are_missing() {
    assert_eq!(obstacle("1.#..#2..", 3, rules()), Obstacle::Addresses);
    assert_eq!(obstacle("1#1...", 4, full()), Obstacle::Memory(2 * PAGE));
}

#[test]
fn only_a_thorough_attempt_looks_past_the_largest_free_blocks() {
    // Each block of the window at the end is smaller than eight others of its owner.
    let picture = "00#11#".repeat(8) + "010";
    assert_eq!(obstacle(&picture, 3, full()), Obstacle::Addresses);
    assert!(drawn(&picture, 3, Rules { thorough: true, ..full() }).ends_with("#==="));
}
