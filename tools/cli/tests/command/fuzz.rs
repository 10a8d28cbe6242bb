//! Damaged files get an answer or an error, never a panic. `FUZZ_ROUNDS` makes the search longer.

use fastrand::Rng;
use vmmpool_cli::heap;
use vmmpool_cli::trace::{DEFAULT_HEAP, Event, Trace};

use crate::heap_lines::WITH_HEAPS;
use crate::profiles::profile;
use crate::rmm_logs::LOG;
use crate::support::{Folder, parse, pickle};
use crate::traces::{CLEAN, gzip};

const WORDS: [&str; 11] = [
    "0",
    "*",
    " ",
    "\n",
    "%",
    " heap=1",
    "\nr 1\n",
    "null",
    "4294967296",
    "1152921504606846976",
    "18446744073709551615",
];

fn damage(sample: &[u8], rng: &mut Rng) -> Vec<u8> {
    let mut bytes = sample.to_vec();
    for _ in 0..rng.usize(1..4) {
        let at = rng.usize(..bytes.len());
        let end = (at + rng.usize(1..12)).min(bytes.len());
        let from = rng.usize(..sample.len());
        let other = &sample[from..(from + rng.usize(1..40)).min(sample.len())];
        match rng.u8(..6) {
            0 => bytes[at] = rng.u8(..),
            1 => bytes[at] ^= 1 << rng.u8(..8),
            2 => bytes[at] = other[0],
            3 => drop(bytes.drain(at..end)),
            4 => drop(bytes.splice(at..at, other.iter().copied())),
            _ => drop(bytes.splice(at..=at, rng.choice(WORDS).unwrap().bytes())),
        }
    }
    bytes
}

pub fn rounds(usual: u64) -> u64 {
    std::env::var("FUZZ_ROUNDS").map_or(usual, |rounds| rounds.parse().unwrap())
}

fn fuzz(sample: &[u8]) {
    let (rounds, mut accepted) = (rounds(20_000), 0);
    for seed in 0..rounds {
        let Ok(traces) = parse(damage(sample, &mut Rng::with_seed(seed))) else {
            continue;
        };
        accepted += 1;
        for trace in traces {
            let mut live = vec![false; trace.blocks.len()];
            for event in &trace.events {
                let sound = match *event {
                    Event::Allocate(block) => !std::mem::replace(&mut live[block as usize], true),
                    Event::Free(block, _) => std::mem::take(&mut live[block as usize]),
                    Event::Use(block, _) | Event::Release(block) => live[block as usize],
                    _ => true,
                };
                assert!(sound, "seed {seed}: {event:?}");
            }
            assert!(uses_only_living_heaps(&trace), "seed {seed}");
            assert!(trace.peak().1 < trace.events.len(), "seed {seed}");
        }
    }
    assert!(0 < accepted && accepted < rounds, "the damage is too heavy or too light: {accepted}");
}

fn uses_only_living_heaps(trace: &Trace) -> bool {
    let mut living = Vec::new();
    let is_living = |living: &[bool], heap| living.get(heap as usize) == Some(&true);
    trace.events.iter().all(|event| match *event {
        Event::DeclareHeap(heap) => {
            living.push(true);
            heap as usize + 1 == living.len() && heap::check_name(trace.heap_name(heap)).is_ok()
        }
        Event::ReleaseHeap(heap) => {
            heap != DEFAULT_HEAP && std::mem::take(&mut living[heap as usize])
        }
        Event::LimitHeap(heap, _) => is_living(&living, heap),
        Event::Allocate(block) | Event::Refused(block) => {
            let heap = trace.block(block).heap;
            heap == DEFAULT_HEAP || is_living(&living, heap)
        }
        _ => true,
    })
}

#[test]
fn traces() {
    fuzz(CLEAN.as_bytes());
    fuzz(WITH_HEAPS.as_bytes());
    fuzz(&gzip(CLEAN.as_bytes()));
}

#[test]
fn pickles() {
    fuzz(&pickle("training()", 4));
    fuzz(&pickle("fragmented(150)", 2));
    fuzz(&pickle("pinned()", 5));
}

#[test]
fn profiles_and_rmm_logs() {
    fuzz(profile().as_bytes());
    fuzz(LOG.as_bytes());
}

#[test]
fn pool_snapshots() {
    let script =
        "free(malloc(3 * MIB)); malloc_ex(1, heap=heap('a')); print(json.dumps(snapshot()))";
    fuzz(Folder::new().host("", script).exits(0).out.as_bytes());
}
