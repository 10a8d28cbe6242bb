//! Finds the smallest device that a workload fits.

use anyhow::Result;

use crate::size::{GIB, MAX_DEVICE, MIB};

/// Devices are tried in steps of the driver's granularity.
const STEP: u64 = 2 * MIB;
/// Heaps share no page, so each may hold about this much however little it is asked for.
const ROOM_FOR_A_HEAP: u64 = 128 * MIB;

/// Bisects between `peak_bytes`, which no allocator can beat, and `guess`, which probably fits.
///
/// The result was seen to fit. It is `None` where even a roomy device does not, as under a limit.
pub fn smallest_device(
    peak_bytes: u64,
    heaps: usize,
    guess: u64,
    mut fits: impl FnMut(u64) -> Result<bool>,
) -> Result<Option<u64>> {
    if peak_bytes > MAX_DEVICE {
        return Ok(None);
    }
    let roomy = MAX_DEVICE.min(4 * peak_bytes + GIB + heaps as u64 * ROOM_FOR_A_HEAP);
    let mut too_small = peak_bytes.saturating_sub(1) / STEP;
    let mut enough = guess.min(MAX_DEVICE).div_ceil(STEP).max(too_small + 1);
    while !fits(enough * STEP)? {
        if enough * STEP >= roomy {
            return Ok(None);
        }
        let more = enough + 2 * (enough - too_small).max(16);
        (too_small, enough) = (enough, more.min(MAX_DEVICE / STEP));
    }
    while enough - too_small > 1 {
        let middle = too_small.midpoint(enough);
        if fits(middle * STEP)? {
            enough = middle;
        } else {
            too_small = middle;
        }
    }
    Ok(Some(enough * STEP))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn finds_the_least_step_from_any_guess() {
        for needed in [GIB, GIB + 1, GIB + 77 * MIB, 3 * GIB] {
            for guess in [0, GIB, 2 * GIB, 80 * GIB] {
                let found = smallest_device(GIB, 0, guess, |capacity| Ok(capacity >= needed));
                assert_eq!(found.unwrap(), Some(needed.next_multiple_of(STEP)));
            }
        }
    }

    #[test]
    fn allows_for_a_page_in_each_of_many_heaps() {
        let needed = 10_000 * STEP;
        let found = smallest_device(MIB, 10_000, 0, |capacity| Ok(capacity >= needed));
        assert_eq!(found.unwrap(), Some(needed));
    }

    #[test]
    fn gives_up_when_nothing_fits() {
        assert_eq!(smallest_device(GIB, 0, GIB, |_| Ok(false)).unwrap(), None);
        let never = |capacity| {
            assert!(capacity <= MAX_DEVICE);
            Ok(false)
        };
        for peak in [MAX_DEVICE - GIB, MAX_DEVICE, u64::MAX] {
            assert_eq!(smallest_device(peak, 0, 0, never).unwrap(), None);
        }
    }
}
