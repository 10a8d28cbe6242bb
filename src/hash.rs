//! Hashing for keys that are addresses and counters, where the standard hasher is the slow part.

use std::collections::HashMap;
use std::hash::{BuildHasherDefault, Hasher};

/// 2^64 over the golden ratio.
const MULTIPLIER: u64 = 0x9E37_79B9_7F4A_7C15;

pub type Map<K, V> = HashMap<K, V, BuildHasherDefault<Multiply>>;

pub const fn new<K, V>() -> Map<K, V> {
    HashMap::with_hasher(BuildHasherDefault::new())
}

/// The slot for `key` among `slots`, a power of two above 1.
#[inline]
pub fn spread(key: u64, slots: usize) -> usize {
    // One multiplication alone maps some strides to few slots, so its halves are folded first.
    let product = u128::from(key) * u128::from(MULTIPLIER);
    let folded = (product >> 64) as u64 ^ product as u64;
    (folded.wrapping_mul(MULTIPLIER) >> (64 - slots.trailing_zeros())) as usize
}

#[derive(Default)]
pub struct Multiply(u64);

impl Hasher for Multiply {
    fn write(&mut self, bytes: &[u8]) {
        for chunk in bytes.chunks(8) {
            let word = chunk.iter().fold(0, |word, &byte| word << 8 | u64::from(byte));
            self.write_u64(word);
        }
    }

    fn write_u64(&mut self, word: u64) {
        self.0 = (self.0 ^ word).wrapping_mul(MULTIPLIER).rotate_left(26);
    }

    fn write_u32(&mut self, word: u32) {
        self.write_u64(word.into());
    }

    fn write_usize(&mut self, word: usize) {
        self.write_u64(word as u64);
    }

    fn finish(&self) -> u64 {
        self.0
    }
}
