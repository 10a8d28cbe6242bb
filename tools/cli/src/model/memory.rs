//! Where PyTorch's two allocators put a block, under their default settings.
//!
//! Memory is a row of segments, each filled exactly by its pieces. A segment serves one `Class`.
//! The default allocator's segments are mapped whole. An expandable one is mapped page by page.

use std::collections::{BTreeMap, BTreeSet};

use rangemap::RangeSet;

use crate::size::MIB;
use crate::trace::{HeapId, StreamId, TorchAllocator};

const ROUNDING: u64 = 512;
const LARGEST_SMALL: u64 = MIB;
const SMALL_PAGE: u64 = 2 * MIB;
const LARGE_PAGE: u64 = 20 * MIB;
/// From this size on, the default allocator makes a segment just for the request.
const OWN_SEGMENT: u64 = 10 * MIB;

/// A segment's start, and an offset in it.
pub type Address = (u64, u64);

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Class {
    heap: HeapId,
    stream: StreamId,
    is_small: bool,
}

impl Class {
    fn page(self) -> u64 {
        if self.is_small { SMALL_PAGE } else { LARGE_PAGE }
    }
}

#[derive(Clone, Copy, PartialEq)]
enum State {
    Taken,
    Free,
    Unmapped,
}

#[derive(Clone, Copy)]
struct Piece {
    at: Address,
    bytes: u64,
    class: Class,
    state: State,
}

impl Piece {
    fn end(self) -> Address {
        (self.at.0, self.at.1 + self.bytes)
    }
}

pub struct Memory {
    allocator: TorchAllocator,
    capacity: u64,
    pub reserved: u64,
    pieces: BTreeMap<Address, Piece>,
    free: BTreeSet<(Class, u64, Address)>,
    unmapped: BTreeSet<(Class, Address)>,
    /// The addresses that no segment has. They matter since the lower of two equal pieces is taken.
    vacant: RangeSet<u64>,
}

impl Memory {
    pub fn new(allocator: TorchAllocator, capacity: u64) -> Self {
        let (pieces, free, unmapped) = Default::default();
        let vacant = RangeSet::from_iter(std::iter::once(0..u64::MAX));
        Self { allocator, capacity, reserved: 0, pieces, free, unmapped, vacant }
    }

    /// `None` if the device lacks the memory that this would have to reserve.
    pub fn allocate(&mut self, bytes: u64, heap: HeapId, stream: StreamId) -> Option<Address> {
        let bytes = (bytes <= self.capacity).then(|| bytes.max(1).next_multiple_of(ROUNDING))?;
        let class = Class { heap, stream, is_small: bytes <= LARGEST_SMALL };
        let piece = match (self.best_fit(class, bytes), self.allocator) {
            (Some(piece), _) => piece,
            (None, TorchAllocator::Default) => self.add_segment(class, bytes)?,
            (None, TorchAllocator::Expandable) => self.expand(class, bytes)?,
        };
        let keeps_rest = self.allocator == TorchAllocator::Default
            && !class.is_small
            && piece.bytes - bytes <= LARGEST_SMALL;
        self.change(piece, 0, if keeps_rest { piece.bytes } else { bytes }, State::Taken);
        Some(piece.at)
    }

    pub fn free(&mut self, at: Address) {
        let piece = self.pieces[&at];
        self.change(piece, 0, piece.bytes, State::Free);
    }

    /// Gives the device the idle segments, or pages, of the heaps for which `may_release` holds.
    pub fn release(&mut self, may_release: impl Fn(HeapId) -> bool) {
        let idle = self.free.iter().filter(|(class, ..)| may_release(class.heap));
        for piece in idle.map(|(.., at)| self.pieces[at]).collect::<Vec<_>>() {
            let mut whole = piece;
            if self.allocator == TorchAllocator::Expandable {
                let page = piece.class.page();
                let (start, end) = (piece.at.1.next_multiple_of(page), piece.end().1 / page * page);
                if start >= end {
                    continue;
                }
                self.reserved -= end - start;
                whole = self.change(piece, start - piece.at.1, end - start, State::Unmapped);
            }
            if whole.at.1 == 0 && self.after(whole).is_none() {
                self.reserved -= if whole.state == State::Free { whole.bytes } else { 0 };
                self.remove(whole);
                self.vacant.insert(whole.at.0..whole.at.0 + whole.bytes);
            }
        }
    }

    /// The smallest free piece that fits. One that could grow counts with the room that it has for it.
    fn best_fit(&self, class: Class, bytes: u64) -> Option<Piece> {
        let fitting = self.free.range((class, bytes, (0, 0))..).take_while(|it| it.0 == class);
        let mut fitting = fitting.map(|(.., at)| self.pieces[at]);
        let reach = |piece: Piece| {
            let room = self.after(piece).filter(|next| next.state == State::Unmapped);
            piece.bytes + room.map_or(0, |next| next.bytes)
        };
        let mut best = fitting.next()?;
        for next in fitting {
            if reach(next) >= reach(best) {
                break;
            }
            best = next;
        }
        Some(best)
    }

    fn add_segment(&mut self, class: Class, bytes: u64) -> Option<Piece> {
        let bytes =
            if bytes < OWN_SEGMENT { class.page() } else { bytes.next_multiple_of(SMALL_PAGE) };
        self.reserve(bytes)?;
        self.new_segment(class, bytes, State::Free)
    }

    /// Maps pages at the lowest place where free and unmapped pieces together have room.
    fn expand(&mut self, class: Class, bytes: u64) -> Option<Piece> {
        let holes = self.unmapped.range((class, (0, 0))..).take_while(|it| it.0 == class);
        let mut starts = holes.map(|(_, at)| self.pieces[at]).map(|hole| {
            self.before(hole).filter(|previous| previous.state == State::Free).unwrap_or(hole)
        });
        let has_room = |&start: &Piece| {
            let row = std::iter::successors(Some(start), |&piece| self.after(piece));
            let mut row = row.take_while(|piece| piece.state != State::Taken);
            row.any(|piece| piece.end().1 - start.at.1 >= bytes)
        };
        let mut piece = starts.find(has_room).or_else(|| {
            let addresses = (self.capacity + self.capacity / 8).max(bytes);
            self.new_segment(class, addresses.next_multiple_of(class.page()), State::Unmapped)
        })?;
        while piece.state == State::Unmapped || piece.bytes < bytes {
            let (hole, lacking) = match piece.state {
                State::Unmapped => (piece, bytes),
                _ => (self.after(piece)?, bytes - piece.bytes),
            };
            let mapped = lacking.next_multiple_of(class.page()).min(hole.bytes);
            self.reserve(mapped)?;
            piece = self.change(hole, 0, mapped, State::Free);
        }
        Some(piece)
    }

    fn reserve(&mut self, bytes: u64) -> Option<()> {
        (self.reserved + bytes <= self.capacity).then(|| self.reserved += bytes)
    }

    /// The driver is taken to reuse the smallest range of addresses that fits.
    fn new_segment(&mut self, class: Class, bytes: u64, state: State) -> Option<Piece> {
        let ranges = self.vacant.iter().map(|range| (range.end - range.start, range.start));
        let (_, start) = ranges.filter(|&(length, _)| length >= bytes).min()?;
        self.vacant.remove(start..start + bytes);
        let piece = Piece { at: (start, 0), bytes, class, state };
        self.insert(piece);
        Some(piece)
    }

    /// Gives part of a piece a new state, and returns that part merged with neighbours like it.
    fn change(&mut self, piece: Piece, offset: u64, bytes: u64, state: State) -> Piece {
        self.remove(piece);
        let mut part = Piece { at: (piece.at.0, piece.at.1 + offset), bytes, state, ..piece };
        self.insert(Piece { bytes: offset, ..piece });
        self.insert(Piece { at: part.end(), bytes: piece.bytes - offset - bytes, ..piece });
        if state != State::Taken {
            let neighbours = [self.before(part), self.after(part)];
            for like in neighbours.into_iter().flatten().filter(|it| it.state == state) {
                self.remove(like);
                (part.at, part.bytes) = (part.at.min(like.at), part.bytes + like.bytes);
            }
        }
        self.insert(part);
        part
    }

    fn before(&self, piece: Piece) -> Option<Piece> {
        self.pieces.range((piece.at.0, 0)..piece.at).next_back().map(|(_, &piece)| piece)
    }

    fn after(&self, piece: Piece) -> Option<Piece> {
        self.pieces.get(&piece.end()).copied()
    }

    fn insert(&mut self, piece: Piece) {
        if piece.bytes == 0 {
            return;
        }
        self.pieces.insert(piece.at, piece);
        match piece.state {
            State::Free => _ = self.free.insert((piece.class, piece.bytes, piece.at)),
            State::Unmapped => _ = self.unmapped.insert((piece.class, piece.at)),
            State::Taken => {}
        }
    }

    fn remove(&mut self, piece: Piece) {
        self.pieces.remove(&piece.at);
        match piece.state {
            State::Free => _ = self.free.remove(&(piece.class, piece.bytes, piece.at)),
            State::Unmapped => _ = self.unmapped.remove(&(piece.class, piece.at)),
            State::Taken => {}
        }
    }
}
