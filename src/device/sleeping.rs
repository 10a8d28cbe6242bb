//! What a device remembers of its sleeping heaps: their pages, and their contents in pinned host memory.
//!
//! It belongs to the page supply. Invariant: a buffer is freed only once the copies have finished.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::blocks::overlaps;
use crate::config::units::MIB;
use crate::driver::{ContextGuard, HostBuffer, Relaxed, Stream};
use crate::error::Result;
use crate::heap::{Heap, HeapId};
use crate::pages::{Pages, with_retries};

/// Pinning the next buffer overlaps with filling this one, and so does mapping the next one's pages.
/// Smaller ones would overlap more, for more calls.
const CHUNK: u64 = 512 * MIB;

#[derive(Default)]
pub struct Sleeping {
    /// For the copies. It is made at the first, and lasts as long as the context.
    stream: Option<Stream>,
    pub heaps: Vec<Sleeper>,
}

/// A heap that has sleeping pages or buffers.
pub struct Sleeper {
    pub heap: &'static Heap,
    pub id: HeapId,
    /// The homes of the pages that have given up their contents.
    pub asleep: BTreeSet<u64>,
    pub saved: Vec<Chunk>,
    /// The same during a sleep. If that could neither finish nor be undone, these pages stay here,
    /// unmapped and with their contents.
    pub falling: BTreeSet<u64>,
    pub saving: Vec<Chunk>,
    pub spare: Vec<HostBuffer>,
    pub keeps_buffers: bool,
}

/// Ranges of the device in address order, each with its offset in a buffer.
pub type Pieces = Vec<(Range<u64>, u64)>;

pub struct Chunk {
    pub buffer: HostBuffer,
    pub pieces: Pieces,
}

/// Packs `contents` into buffers, and gives the size of each.
pub fn pack(contents: impl Iterator<Item = Range<u64>>) -> Vec<(Pieces, u64)> {
    let mut chunks: Vec<(Pieces, u64)> = Vec::new();
    for Range { mut start, end } in contents {
        while start < end {
            if chunks.last().is_none_or(|&(_, size)| size == CHUNK) {
                chunks.push((Vec::new(), 0));
            }
            let (pieces, size) = chunks.last_mut().expect("there is one now");
            let bytes = (end - start).min(CHUNK - *size);
            pieces.push((start..start + bytes, *size));
            (start, *size) = (start + bytes, *size + bytes);
        }
    }
    chunks
}

impl Sleeping {
    pub fn stream(&mut self, (entered, relaxed): (&ContextGuard, &Relaxed)) -> Result<Stream> {
        let stream = self.stream.map_or_else(|| Stream::create(entered, relaxed), Ok)?;
        Ok(*self.stream.insert(stream))
    }

    pub fn finish_copies(&self, relaxed: &Relaxed) -> Result<()> {
        self.stream.map_or(Ok(()), |stream| with_retries(|| stream.synchronize(relaxed)))
    }

    /// The place in `heaps` of a heap's present life.
    pub fn find_or_add(&mut self, heap: &'static Heap) -> usize {
        let id = heap.lock().id;
        self.heaps.iter().position(|each| each.id == id).unwrap_or_else(|| {
            let (asleep, saved, falling, saving, spare, keeps_buffers) = Default::default();
            self.heaps.push(Sleeper {
                heap,
                id,
                asleep,
                saved,
                falling,
                saving,
                spare,
                keeps_buffers,
            });
            self.heaps.len() - 1
        })
    }

    /// Frees the buffers that nobody keeps, and forgets the heaps that have nothing left. What fails is
    /// tried again next time.
    pub fn free_spare_buffers(&mut self, relaxed: &Relaxed) {
        let has_unwanted = |each: &Sleeper| {
            let is_kept = each.keeps_buffers && each.heap.answers_to(each.id);
            !is_kept && !each.spare.is_empty()
        };
        if self.heaps.iter().any(has_unwanted) && self.finish_copies(relaxed).is_ok() {
            for each in self.heaps.iter_mut().filter(|each| has_unwanted(each)) {
                each.free_spare(relaxed);
            }
        }
        self.heaps.retain(|each| each.has_pages() || !each.spare.is_empty());
    }
}

impl Sleeper {
    pub fn has_pages(&self) -> bool {
        !self.asleep.is_empty() || !self.falling.is_empty()
    }

    /// The pages that no block may be served from, in order.
    pub fn ranges(&self, pages: &Pages) -> Vec<Range<u64>> {
        self.asleep.union(&self.falling).filter_map(|&home| pages.page_at(home)).collect()
    }

    /// The smallest spare buffer that has `size` bytes, or else a new one. That replaces the spare ones,
    /// or a heap that grows would pile them up. No copy may be pending on those.
    pub fn buffer(&mut self, size: u64, relaxed: &Relaxed) -> Result<HostBuffer> {
        let fitting = (0..self.spare.len()).filter(|&at| self.spare[at].size >= size);
        if let Some(at) = fitting.min_by_key(|&at| self.spare[at].size) {
            return Ok(self.spare.remove(at));
        }
        self.free_spare(relaxed);
        HostBuffer::new(size, relaxed)
    }

    fn free_spare(&mut self, relaxed: &Relaxed) {
        self.spare.retain_mut(|buffer| with_retries(|| buffer.free(relaxed)).is_err());
    }

    /// Forgets what was saved of anything but `contents`.
    pub fn keep_only(&mut self, contents: &[Range<u64>]) {
        for chunk in &mut self.saved {
            let kept = chunk.pieces.iter().flat_map(|(piece, offset)| {
                let parts = overlaps(contents, piece.clone());
                parts.map(move |part| (part.clone(), offset + (part.start - piece.start)))
            });
            chunk.pieces = kept.collect();
        }
        let empty = self.saved.extract_if(.., |chunk| chunk.pieces.is_empty());
        self.spare.extend(empty.map(|chunk| chunk.buffer));
    }
}
