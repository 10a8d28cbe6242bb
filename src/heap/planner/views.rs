//! Placing a block in a view: one that is mapped already, or a new one.
//!
//! A new view is whole idle pages, then any that the heap must gain, between the free end of one
//! partly used page and the free start of another. A page maps whole, so no other free part can serve.

use std::cmp::Reverse;
use std::ops::Range;

use super::idle::{IdleRuns, PageAt};
use super::rules::{End, Obstacle, Part, Rules};
use super::windows::{Plan, best_window, plan};
use crate::blocks::{ALIGNMENT, Blocks, View, at_home, join_neighbours};

#[derive(Debug, PartialEq, Eq)]
pub enum InView {
    /// The view's address.
    Mapped(u64),
    /// The homes of its pages.
    New(Vec<Range<u64>>),
}

#[derive(Debug)]
pub struct ViewPlan {
    pub view: InView,
    /// The block, from the view's start.
    pub block: Range<u64>,
    /// Its bytes at home, but for those of the new pages.
    pub lent: Vec<Part>,
}

/// The growth that a new view must save, in bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct ViewPrice {
    pub fixed: u64,
    pub per_page: u64,
}

fn len(range: &Range<u64>) -> u64 {
    range.end - range.start
}

/// The idle stretches of a view that reach one of its seams. Others lie side by side at home too.
fn idle_stretches(view: &View, idle: &IdleRuns, mut visit: impl FnMut(Range<u64>)) {
    let (mut start, mut offset) = (0, 0);
    for home in &view.homes {
        let first = idle.run_at(home.start).map_or(0, |run| run.end.min(home.end) - home.start);
        if first < len(home) {
            visit(start..offset + first);
            let last =
                idle.run_at(home.end - 1).map_or(0, |run| home.end - run.start.max(home.start));
            start = offset + len(home) - last;
        }
        offset += len(home);
    }
    visit(start..offset);
}

/// The shortest idle stretch of an open view that holds the block. It costs no driver call.
pub fn in_mapped_view(blocks: &Blocks, idle: &IdleRuns, size: u64, align: u64) -> Option<ViewPlan> {
    let mut best: Option<(u64, u64, &View)> = None;
    for view in blocks.views().filter(|view| view.suits(size)) {
        idle_stretches(view, idle, |stretch| {
            let start = (view.address + stretch.start).next_multiple_of(align) - view.address;
            if start + size <= stretch.end && best.is_none_or(|(least, ..)| len(&stretch) < least) {
                best = Some((len(&stretch), start, view));
            }
        });
    }
    let (_, start, view) = best?;
    let lent =
        at_home(&view.homes, start..start + size).flat_map(|home| idle.parts(home)).collect();
    Some(ViewPlan { view: InView::Mapped(view.address), block: start..start + size, lent })
}

/// A new view, and the plan for the pages that the heap must gain for it.
pub fn plan_view(
    blocks: &Blocks,
    (idle, page_at): (&IdleRuns, PageAt),
    size: u64,
    (rules, price): (&Rules, ViewPrice),
) -> Result<(Plan, ViewPlan), Obstacle> {
    // Each is a partly used page, with its free bytes.
    let (mut first, mut lasts, mut whole_runs) = (None, Vec::new(), Vec::new());
    for run in &idle.runs {
        let (Some(low), Some(high)) = (page_at(run.start), page_at(run.end - 1)) else { continue };
        let start = if low.start < run.start { low.end } else { run.start };
        let end = if run.end < high.end { high.start } else { run.end };
        let bytes = start.saturating_sub(run.start.next_multiple_of(rules.align));
        if start <= run.end && bytes < size && first.as_ref().map_or(0, |(most, _)| *most) < bytes {
            first = Some((bytes, low));
        }
        lasts.extend((run.start <= end && end < run.end).then_some((run.end - end, high)));
        whole_runs.extend((start < end).then_some(start..end));
    }
    // A page that was in a view twice could later be given to one block twice.
    lasts.retain(|(_, page)| first.as_ref().is_none_or(|(_, first)| first != page));
    lasts.sort_unstable_by_key(|(bytes, page)| (*bytes, page.start));
    let most_in_last = lasts.last().map_or(0, |(bytes, _)| *bytes);
    let skipped = first.as_ref().map_or(0, |(bytes, page)| len(page) - bytes);
    let mut lacking = size - first.as_ref().map_or(0, |(bytes, _)| *bytes);
    let mut pages: Vec<_> = first.into_iter().map(|(_, page)| page).collect();

    // The longest runs first, as a view of few runs is the likeliest to be idle again.
    whole_runs.sort_unstable_by_key(|run| (Reverse(len(run)), run.start));
    let mut whole = whole_runs.iter().flat_map(|run| {
        let next = |page: &Range<u64>| (page.end < run.end).then(|| page_at(page.end)).flatten();
        std::iter::successors(page_at(run.start), next)
    });
    while let Some(page) = (lacking > most_in_last).then(|| whole.next()).flatten() {
        lacking = lacking.saturating_sub(len(&page));
        pages.push(page);
    }

    let needed = lacking.saturating_sub(most_in_last).next_multiple_of(rules.sizes.granule);
    let at_home_needs = best_window(blocks, size, rules).map_or(size, |window| window.hole_bytes);
    let mappings = pages.len() as u64 + 1;
    let saved = at_home_needs.saturating_sub(needed);
    if saved == 0 || saved < price.fixed.saturating_add(price.per_page.saturating_mul(mappings)) {
        return Err(Obstacle::NoGain);
    }
    let mut growth = Plan::default();
    if needed > 0 {
        let in_one_hole =
            Rules { usable_owners: Vec::new(), end: End::Low, align: ALIGNMENT, ..rules.clone() };
        growth = plan(blocks, needed, &in_one_hole)?;
        let gained = growth.fills.iter().map(|fill| len(&fill.range)).sum::<u64>().min(lacking);
        growth.window.end = growth.window.start + gained;
        lacking -= gained;
        pages.extend(growth.fills.iter().map(|fill| fill.range.clone()));
    }
    let last = lasts.into_iter().find(|(bytes, _)| lacking > 0 && *bytes >= lacking);
    pages.extend(last.map(|(_, page)| page));

    let block = skipped..skipped + size;
    let homes = join_neighbours(pages.clone());
    let lent = at_home(&homes, block.clone()).flat_map(|home| idle.parts(home)).collect();
    Ok((growth, ViewPlan { view: InView::New(pages), block, lent }))
}
