//! The policy, case by case, with no driver.
//!
//! A heap is drawn as a string, one character for each page: `#` is live, `.` is a hole, and a digit is
//! free and owned by that timeline (`0` is ownerless). `<` is ownerless in its low half and live in the
//! other, and `>` is the reverse. The caller is timeline 1. A plan is drawn over it: `=` is kept in
//! place, `N` is new and `O` comes from another heap. A view's pages are lettered in its order.

use std::ops::Range;
use std::sync::atomic::AtomicU64;

use super::*;
use crate::blocks::{ALIGNMENT, Blocks, Label, Merge};
use crate::config::units::{GIB, MIB};
use crate::fence::{Fence, NOBODY};
use crate::heap::request::Space;

const PAGE: u64 = 8 * MIB;
const HALF: u64 = PAGE / 2;
const GRANULE: u64 = 2 * MIB;
const BASE: u64 = 1 << 40;
const VIEW: u64 = 1 << 41;

/// A roomy device.
fn rules() -> Rules {
    Rules {
        space: Space::LARGE,
        align: ALIGNMENT,
        owner: 1,
        usable_owners: vec![NOBODY, 1],
        end: End::Either,
        spares_other_end: false,
        sizes: PageSizes::all(PAGE, GRANULE),
        room: u64::MAX,
        most_needed: u64::MAX,
        offered: Vec::new(),
        heap_room: u64::MAX,
        thorough: false,
    }
}

fn full() -> Rules {
    Rules { room: 0, ..rules() }
}

fn page(index: usize) -> Range<u64> {
    BASE + index as u64 * PAGE..BASE + (index as u64 + 1) * PAGE
}

fn page_at(address: u64) -> Option<Range<u64>> {
    Some(page(((address - BASE) / PAGE) as usize))
}

fn blocks_of(picture: &str) -> Blocks {
    static CHANGES: AtomicU64 = AtomicU64::new(0);
    let mut blocks = Blocks::new(&CHANGES);
    let region = blocks.add_region(Space::LARGE.0, BASE..page(picture.len()).start, false);
    let halves = picture.bytes().flat_map(|sign| match sign {
        b'<' => *b"0#",
        b'>' => *b"#0",
        _ => [sign; 2],
    });
    for (index, sign) in halves.collect::<Vec<_>>().into_iter().enumerate().rev() {
        let node = if index == 0 { region } else { blocks.cut(region, BASE + index as u64 * HALF) };
        match sign {
            b'#' => blocks.occupy(node, Label { requested: HALF, ..Label::default() }),
            b'.' => _ = blocks.make_hole(node),
            digit => {
                let timeline = u32::from(digit - b'0');
                let fence = Fence { timeline, sequence: timeline.into() };
                blocks.free(node, fence, Merge::Equals);
            }
        }
    }
    blocks.check();
    blocks
}

fn draw(signs: &mut [u8], range: &Range<u64>, sign: u8) {
    signs[((range.start - BASE) / PAGE) as usize..((range.end - BASE) / PAGE) as usize].fill(sign);
}

#[track_caller]
fn drawn(picture: &str, pages: u64, rules: Rules) -> String {
    let plan = plan(&blocks_of(picture), pages * PAGE, &rules).unwrap();
    assert_eq!(plan.window.end - plan.window.start, pages * PAGE);
    let mut signs = picture.as_bytes().to_vec();
    plan.kept.iter().for_each(|(_, range)| draw(&mut signs, range, b'='));
    for fill in &plan.fills {
        draw(&mut signs, &fill.range, if fill.source == Source::New { b'N' } else { b'O' });
    }
    String::from_utf8(signs).unwrap()
}

/// The sizes of a plan's pages, in MiB.
#[track_caller]
fn page_sizes(picture: &str, size: u64, rules: Rules) -> Vec<u64> {
    let fills = plan(&blocks_of(picture), size, &rules).unwrap().fills;
    fills.iter().map(|fill| (fill.range.end - fill.range.start) / MIB).collect()
}

#[track_caller]
fn obstacle(picture: &str, pages: u64, rules: Rules) -> Obstacle {
    plan(&blocks_of(picture), pages * PAGE, &rules).unwrap_err()
}

fn short_by(pages: u64, of: u64) -> Obstacle {
    Obstacle::Memory { needed: of * PAGE, short: pages * PAGE }
}

/// Draws a new view, for a block of so many half pages.
#[track_caller]
fn viewed(picture: &str, halves: u64, rules: Rules, price: ViewPrice) -> Result<String, Obstacle> {
    let (blocks, size) = (blocks_of(picture), halves * HALF);
    let idle = IdleRuns::of(&blocks, &rules.usable_owners, size);
    let (growth, view) = plan_view(&blocks, (&idle, &page_at), size, (&rules, price))?;
    let lent: u64 = view.lent.iter().map(|(_, part)| part.end - part.start).sum();
    assert_eq!(lent + (growth.window.end - growth.window.start), size);
    let InView::New(pages) = view.view else { panic!("no view is mapped") };
    let mut signs = picture.as_bytes().to_vec();
    pages.iter().zip(b'a'..).for_each(|(page, letter)| draw(&mut signs, page, letter));
    Ok(String::from_utf8(signs).unwrap())
}

#[track_caller]
fn view_of(picture: &str, halves: u64, rules: Rules) -> String {
    viewed(picture, halves, rules, ViewPrice::default()).unwrap()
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
fn middle_and_large_blocks_grow_from_opposite_ends_and_keep_off_each_others_run() {
    let middle = || Rules { end: End::High, spares_other_end: true, ..rules() };
    assert_eq!(drawn("#..1#", 1, Rules { end: End::Low, ..middle() }), "#N.1#");
    assert_eq!(drawn("#1....", 1, middle()), "#1...N");
    assert_eq!(drawn("#1..1#", 2, middle()), "#1.N=#");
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
    assert_eq!(viewed("2#2#..", 4, full(), ViewPrice::default()), Err(Obstacle::NoGain));
    assert_eq!(view_of("2#2#..", 4, waiting()), "a#b#..");
}

#[test]
fn another_heaps_pages_come_before_any_new_page() {
    assert_eq!(drawn("#...", 2, Rules { offered: vec![PAGE], ..rules() }), "#ON.");
    assert_eq!(drawn("#..", 1, Rules { offered: vec![PAGE], ..full() }), "#O.");
    let wider_than_the_hole = Rules { offered: vec![2 * PAGE], ..rules() };
    assert_eq!(drawn("#.#", 1, wider_than_the_hole), "#N#");
}

#[test]
fn the_heaps_limit_counts_new_and_offered_pages_but_not_its_own() {
    let limited = || Rules { offered: vec![PAGE], heap_room: 2 * PAGE, ..rules() };
    assert_eq!(drawn("#1....", 3, limited()), "#=ON..");
    assert_eq!(obstacle("#1....", 4, limited()), short_by(1, 3));
}

#[test]
fn the_last_page_is_cut_down_to_the_room_that_is_left() {
    let size = PAGE + 3 * MIB;
    assert_eq!(page_sizes("...", size, rules()), [8, 8]);
    assert_eq!(page_sizes("...", size, Rules { room: PAGE + 4 * MIB, ..rules() }), [8, 4]);
}

#[test]
fn a_block_that_needs_several_pages_shares_its_bytes_evenly_among_them() {
    let sizes = PageSizes { least: 4 * MIB, most: 16 * MIB, ..PageSizes::all(PAGE, GRANULE) };
    assert_eq!(page_sizes(".....", 36 * MIB, Rules { sizes, ..rules() }), [12, 12, 12]);
}

#[test]
fn a_block_with_pages_of_its_own_ends_in_a_small_one_unless_it_fills_its_last() {
    let sizes =
        PageSizes { least: GRANULE, most: 16 * MIB, granule: GRANULE, has_small_edge: true };
    assert_eq!(page_sizes(".....", 29 * MIB, Rules { sizes, ..rules() }), [14, 14, 2]);
    assert_eq!(page_sizes(".....", 28 * MIB, Rules { sizes, ..rules() }), [14, 14]);
}

#[test]
fn a_strongly_aligned_block_takes_only_the_pages_that_it_needs() {
    let aligned = || Rules { align: 2 * PAGE, ..rules() };
    assert_eq!(drawn("#....", 1, aligned()), "#.N..");
    assert_eq!(page_sizes("#....", 3 * MIB, aligned()), [4]);
}

#[test]
fn a_failure_says_whether_addresses_or_memory_are_missing() {
    assert_eq!(obstacle("1.#..#2..", 3, rules()), Obstacle::Addresses);
    assert_eq!(obstacle("1#1...", 4, full()), short_by(3, 3));
    assert_eq!(obstacle("1#1...", 4, Rules { most_needed: 2 * PAGE, ..rules() }), short_by(1, 3));
}

#[test]
fn only_a_thorough_attempt_looks_past_the_largest_free_blocks() {
    // Each block of the window at the end is smaller than eight others of its owner.
    let picture = "00#11#".repeat(8) + "010";
    assert_eq!(obstacle(&picture, 3, full()), Obstacle::Addresses);
    assert!(drawn(&picture, 3, Rules { thorough: true, ..full() }).ends_with("#==="));
}

#[test]
fn a_view_takes_the_longest_runs_first() {
    assert_eq!(view_of("1#111#01#.....", 10, full()), "1#abc#de#.....");
}

#[test]
fn a_view_starts_and_ends_in_partly_used_pages() {
    assert_eq!(view_of("<#1#>#..", 4, full()), "c#b#a#..");
    assert_eq!(view_of("#<#>#..", 2, full()), "#b#a#..");
}

#[test]
fn a_view_has_only_one_partly_used_page_at_each_end() {
    let only_halves = viewed("<#<#>#>#..", 4, full(), ViewPrice::default());
    assert_eq!(only_halves, Err(short_by(1, 1)));
}

#[test]
fn what_idle_pages_lack_is_created_at_home_and_joins_the_view() {
    assert_eq!(view_of("1#1#....", 6, rules()), "a#b#c...");
}

#[test]
fn a_view_is_made_only_if_it_saves_its_price() {
    let at = |fixed, per_page| viewed("1#1#..", 4, rules(), ViewPrice { fixed, per_page });
    assert_eq!(at(2 * PAGE, 0).unwrap(), "a#b#..");
    assert_eq!(at(2 * PAGE + 1, 0), Err(Obstacle::NoGain));
    assert_eq!(at(0, PAGE), Err(Obstacle::NoGain));
    let as_good_at_home = viewed("#11...", 6, rules(), ViewPrice::default());
    assert_eq!(as_good_at_home, Err(Obstacle::NoGain));
}

#[test]
fn a_mapped_view_serves_again_wherever_it_is_idle_and_only_while_it_is_open() {
    let place = |picture, halves: u64, is_open| {
        let mut blocks = blocks_of(picture);
        blocks.add_view(VIEW, vec![page(4), page(0), page(2)], 3);
        if is_open {
            blocks.open_view(VIEW);
        }
        let idle = IdleRuns::of(&blocks, &[NOBODY, 1], halves * HALF);
        let plan = in_mapped_view(&blocks, &idle, halves * HALF, ALIGNMENT)?;
        assert_eq!(plan.view, InView::Mapped(VIEW));
        Some(plan.block.start / HALF..plan.block.end / HALF)
    };
    assert_eq!(place("1#0#1", 6, true), Some(0..6));
    assert_eq!(place("1#0#1", 6, false), None);
    assert_eq!(place("1#<#>", 4, true), Some(1..5));
    assert_eq!(place("1#<#>", 5, true), None);
    assert_eq!(place("2#1#1", 3, true), None, "another stream has the page between them");
}

#[test]
fn only_what_finer_pages_would_free_counts_as_stranded() {
    let stranded = |picture, size| {
        IdleRuns::of(&blocks_of(picture), &[NOBODY, 1], 0).stranded_beyond(size, &page_at)
    };
    assert_eq!(stranded("#11#", 0), 0);
    assert_eq!(stranded(">1<#<", 0), 3 * HALF);
    assert_eq!(stranded(">1<#<", HALF), HALF);
}

/// The least and the most size of a new page in MiB, where one heap holds `held` of an 80 GiB device.
fn sizes(request: u64, held: u64) -> (u64, u64) {
    let (heap, device) = (Fullness { held, most: u64::MAX }, Fullness { held, most: 80 * GIB });
    let sizes = PageSizes::of(request, heap, device, GRANULE);
    (sizes.least / MIB, sizes.most / MIB)
}

#[test]
fn pages_grow_with_the_heap_and_shrink_as_the_device_fills() {
    let least = [0, 2, 8, 40, 54, 60, 79].map(|gib| sizes(2 * MIB, gib * GIB).0);
    assert!(least[..4].is_sorted() && least[0] < least[1] && least[1] < least[2], "{least:?}");
    assert!(least[3] > least[4] && least[4] > least[5] && least[5] == least[6], "{least:?}");
    assert!(least[0] <= 20 && least[3] >= 100 && least[6] <= 16, "{least:?}");
}

#[test]
fn a_large_block_has_larger_pages_than_its_heap_would_but_none_past_the_largest() {
    assert_eq!(sizes(200 * MIB, 0).1, 200);
    assert_eq!(sizes(20 * GIB, 0).1, crate::tuning::largest_page_mib() as u64);
}

#[test]
fn a_heaps_own_limit_shrinks_pages_as_the_devices_end_does() {
    let device = Fullness { held: 8 * GIB, most: 80 * GIB };
    let least = |most| PageSizes::of(MIB, Fullness { held: 8 * GIB, most }, device, GRANULE).least;
    assert_eq!(least(9 * GIB) / MIB, sizes(MIB, 79 * GIB).0);
    assert!(least(u64::MAX) > 8 * least(9 * GIB));
}
