//! Shortens the search on a long trace. Each device that fits costs a whole replay, but a job that
//! repeats its steps has usually shown what it needs soon after its first peak.

use anyhow::Result;

use super::smallest_device;
use crate::trace::{Event, Trace};

const LEAST_EVENTS: usize = 4096;
/// An opening must be this many times shorter than the trace, to be worth a search of its own.
const SHORTENING: usize = 8;

/// The trace up to well past its first peak, if that is a small part of it.
pub fn opening(trace: &Trace) -> Option<Trace> {
    first_events(trace, LEAST_EVENTS.max(2 * trace.peak().1), trace.events.len() / SHORTENING)
}

/// The smallest device that is found to fit. Fitting is not monotonic, so that may be less than a
/// `device` that does not fit. It would then read as a promise, so the answer is sought above it.
pub fn smallest_device_for(
    trace: &Trace,
    heaps: usize,
    guess: u64,
    device: Option<u64>,
    mut fits: impl FnMut(&Trace, u64) -> Result<bool>,
) -> Result<Option<u64>> {
    match (search(trace, heaps, guess, &mut fits)?, device) {
        (Some(found), Some(device)) if found < device && !fits(trace, device)? => {
            smallest_device(device + 1, heaps, guess, |capacity| fits(trace, capacity))
        }
        (found, _) => Ok(found),
    }
}

/// Searches on the opening, and tries the answer on the whole trace. If that fails, the search goes
/// on above it with a longer opening. So the result was seen to fit the whole trace.
fn search(
    trace: &Trace,
    heaps: usize,
    mut guess: u64,
    mut fits: impl FnMut(&Trace, u64) -> Result<bool>,
) -> Result<Option<u64>> {
    let (mut least, mut part) = (trace.peak().0, opening(trace));
    while let Some(start) = part {
        match smallest_device(least, heaps, guess, |capacity| fits(&start, capacity))? {
            Some(found) if !fits(trace, found)? => (least, guess) = (found + 1, found + 1),
            settled => return Ok(settled),
        }
        part = first_events(trace, 2 * start.events.len(), trace.events.len() / 2);
    }
    smallest_device(least, heaps, guess, |capacity| fits(trace, capacity))
}

/// From `least` to `most` events. It ends in an allocation, so that no refusal in it looks fatal.
fn first_events(trace: &Trace, least: usize, most: usize) -> Option<Trace> {
    let mut candidates = trace.events[..most].iter().enumerate().skip(least);
    let (at, block) = candidates.find_map(|(at, event)| match event {
        Event::Allocate(block) => Some((at, *block as usize)),
        _ => None,
    })?;
    Some(Trace {
        device: trace.device,
        events: trace.events[..=at].to_vec(),
        blocks: trace.blocks[..=block].to_vec(),
        streams: trace.streams.clone(),
        heaps: trace.heaps.clone(),
        graph_heaps: trace.graph_heaps.clone(),
        recorded: trace.recorded.clone(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::size::GIB;
    use crate::trace::Block;

    #[test]
    fn a_need_that_shows_late_is_found_and_an_early_one_takes_one_whole_replay() {
        let steps = 200_000;
        let trace = Trace {
            events: (0..steps)
                .flat_map(|id| [Event::Allocate(id), Event::Free(id, None)])
                .collect(),
            blocks: vec![Block { bytes: GIB, ..Block::default() }; steps as usize],
            ..Trace::default()
        };
        for shows_at in [10, 20_000, 399_000] {
            let mut whole_replays = 0;
            let found = smallest_device_for(&trace, 0, 3 * GIB, None, |part, capacity| {
                whole_replays += usize::from(part.events.len() == trace.events.len());
                Ok(capacity >= if part.events.len() > shows_at { 2 * GIB } else { GIB })
            });
            assert_eq!(found.unwrap(), Some(2 * GIB));
            assert_eq!(whole_replays == 1, shows_at == 10);
        }
    }
}
