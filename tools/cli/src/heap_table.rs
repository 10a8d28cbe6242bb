//! The table of a device's heaps, for the terminal and for the page.

use std::cmp::Reverse;
use std::io::{self, Write};

use vmmpool_cli::heap::Heap;
use vmmpool_cli::size::show;

use crate::table;

const MOST_ROWS: usize = 15;

#[derive(Clone, Copy)]
pub enum Sizes {
    Current,
    Peak,
}

pub struct HeapTable {
    pub headings: [&'static str; 4],
    /// Plain text.
    pub rows: Vec<[String; 4]>,
    /// Says what was left out.
    pub note: Option<String>,
}

impl HeapTable {
    /// The heap named `first`, then those that hold most. `None` if there is only the default heap.
    pub fn new(heaps: &[Heap], sizes: Sizes, first: Option<&str>) -> Option<Self> {
        if heaps.len() < 2 {
            return None;
        }
        let requested_and_held = |Heap { stats, .. }: &Heap| match sizes {
            Sizes::Current => (stats.requested_bytes, stats.held_bytes),
            Sizes::Peak => (stats.peak_requested_bytes, stats.peak_held_bytes),
        };
        let held = |heap| requested_and_held(heap).1;
        let mut heaps: Vec<_> = heaps.iter().collect();
        heaps.sort_by_key(|heap| {
            Reverse((first.is_some_and(|name| heap.answers_to(name)), held(heap)))
        });
        let (shown, rest) = heaps.split_at(heaps.len().min(MOST_ROWS));
        let row = |heap: &&Heap| {
            let (requested, held) = requested_and_held(heap);
            let limit = heap.limit_bytes().map_or("none".into(), show);
            let requested = match (sizes, heap.stats.sleeping_bytes) {
                (Sizes::Peak, _) | (_, 0) => show(requested),
                (_, asleep) => {
                    format!("{} ({} asleep)", show(requested), show(asleep.min(requested)))
                }
            };
            [heap.label(), requested, show(held), limit]
        };
        Some(Self {
            headings: match sizes {
                Sizes::Current => ["heap", "requested", "held", "limit"],
                Sizes::Peak => ["heap", "peak requested", "peak held", "limit"],
            },
            rows: shown.iter().map(row).collect(),
            note: rest.first().map(|largest| {
                let (all, most) = (heaps.len(), show(held(largest)));
                format!("{MOST_ROWS} of {all} heaps. None of the others held more than {most}.")
            }),
        })
    }

    pub fn print(&self, out: &mut impl Write) -> io::Result<()> {
        let cells = |row: &[String; 4]| self.headings.into_iter().zip(row.clone().map(Some));
        table::print(out, &self.rows.iter().map(|row| cells(row).collect()).collect::<Vec<_>>())?;
        self.note.iter().try_for_each(|note| writeln!(out, "{note}"))
    }
}
