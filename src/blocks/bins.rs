//! Free blocks of one owner by size: best fit in constant time.
//!
//! It owns the lists' heads, and writes the links in free nodes. Invariant: a bin's bit is set
//! exactly while its list has a node.

use super::ALIGNMENT;
use super::node::{Arena, NIL, Node, NodeId};

/// 16 bins for each power of two.
const STEP_BITS: u32 = 4;
const WORDS: usize = 9;
const BINS: usize = WORDS * 64;
/// How many blocks of a bin are compared. Taking the first, as TLSF does, holds up to a third
/// more memory than exact best fit; the best of eight matches it.
const COMPARED: usize = 8;

pub struct Bins {
    /// Bit `n` is set if `words[n]` is not 0.
    summary: u64,
    words: [u64; WORDS],
    heads: [NodeId; BINS],
}

#[inline]
fn bin_of(size: u64) -> usize {
    let units = size / ALIGNMENT;
    let shift = (units | 1 << STEP_BITS).ilog2() - STEP_BITS;
    (((shift as usize) << STEP_BITS) + (units >> shift) as usize).min(BINS - 1)
}

impl Bins {
    #[cold]
    pub fn new() -> Box<Self> {
        Box::new(Self { summary: 0, words: [0; WORDS], heads: [NIL; BINS] })
    }

    #[inline(always)]
    pub fn insert(&mut self, nodes: &mut Arena, id: NodeId) {
        let node = &mut nodes[id];
        let bin = bin_of(node.size);
        let head = std::mem::replace(&mut self.heads[bin], id);
        (node.previous, node.next) = (NIL, head);
        nodes[head].previous = id;
        self.words[bin / 64] |= 1 << (bin % 64);
        self.summary |= 1 << (bin / 64);
    }

    #[inline(always)]
    pub fn remove(&mut self, nodes: &mut Arena, id: NodeId) {
        let Node { previous, next, size, .. } = nodes[id];
        nodes[next].previous = previous;
        if previous != NIL {
            nodes[previous].next = next;
            return;
        }
        let bin = bin_of(size);
        self.heads[bin] = next;
        let word = &mut self.words[bin / 64];
        *word &= !(u64::from(next == NIL) << (bin % 64));
        self.summary &= !(u64::from(*word == 0) << (bin / 64));
    }

    /// The first bin at or above `bin` that has a block.
    #[inline(always)]
    fn at_or_above(&self, bin: usize) -> Option<usize> {
        let here = self.words.get(bin / 64)? >> (bin % 64);
        if here != 0 {
            return Some(bin + here.trailing_zeros() as usize);
        }
        let word = (self.summary & !1 << (bin / 64)).trailing_zeros() as usize;
        Some(word * 64 + self.words.get(word)?.trailing_zeros() as usize)
    }

    fn below(&self, bin: usize) -> Option<usize> {
        (0..bin.div_ceil(64)).rev().find_map(|word| {
            let mask = if word == bin / 64 { (1 << (bin % 64)) - 1 } else { u64::MAX };
            (self.words[word] & mask).checked_ilog2().map(|bit| word * 64 + bit as usize)
        })
    }

    /// The smallest block of at least `size` bytes, and of those the lowest.
    #[inline(always)]
    pub fn best_fit(&self, nodes: &Arena, size: u64) -> Option<NodeId> {
        let mut bin = bin_of(size);
        loop {
            bin = self.at_or_above(bin)?;
            let (mut id, mut best, mut least) = (self.heads[bin], NIL, (u64::MAX, 0));
            for _ in 0..COMPARED {
                let node = &nodes[id];
                if node.size >= size && (node.size, node.address) < least {
                    (best, least) = (id, (node.size, node.address));
                }
                id = node.next;
                if id == NIL {
                    break;
                }
            }
            if best != NIL {
                return Some(best);
            }
            // Only the request's own bin can have blocks that are too small.
            bin += 1;
        }
    }

    fn chain<'a>(&self, nodes: &'a Arena, bin: usize) -> impl Iterator<Item = NodeId> + use<'a> {
        let next = |&id: &NodeId| Some(nodes[id].next).filter(|&next| next != NIL);
        std::iter::successors(Some(self.heads[bin]), next)
    }

    /// From the bin of `size` upwards. The first few blocks may be a little smaller.
    pub fn smallest_first<'a>(
        &'a self,
        nodes: &'a Arena,
        size: u64,
    ) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.at_or_above(bin_of(size)), |bin| self.at_or_above(bin + 1))
            .flat_map(|bin| self.chain(nodes, bin))
    }

    /// From the largest bin downwards.
    pub fn largest_first<'a>(&'a self, nodes: &'a Arena) -> impl Iterator<Item = NodeId> {
        std::iter::successors(self.below(BINS), |&bin| self.below(bin))
            .flat_map(|bin| self.chain(nodes, bin))
    }

    #[cfg(any(test, feature = "check"))]
    pub fn check(&self, nodes: &Arena) {
        for (bin, &head) in self.heads.iter().enumerate() {
            assert_eq!(head != NIL, self.words[bin / 64] >> (bin % 64) & 1 == 1);
            assert_eq!(self.words[bin / 64] != 0, self.summary >> (bin / 64) & 1 == 1);
            let (mut previous, mut id) = (NIL, head);
            while id != NIL {
                assert_eq!((bin_of(nodes[id].size), nodes[id].previous), (bin, previous));
                (previous, id) = (id, nodes[id].next);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bins_rise_with_size_and_span_a_sixteenth_at_most() {
        let mut start = ALIGNMENT;
        for size in (2..1 << 20).map(|units| units * ALIGNMENT) {
            if bin_of(size) != bin_of(start) {
                assert_eq!(bin_of(size), bin_of(start) + 1);
                assert!(size - start <= (start / 16).max(ALIGNMENT));
                start = size;
            }
        }
        assert!(bin_of(1 << 47) < BINS - 1);
    }
}
