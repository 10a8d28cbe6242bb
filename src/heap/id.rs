//! A heap's handle, which is `pool_heap_t` in C. It is plain arithmetic.
//!
//! From the top, its bits are a generation, the device and a slot on that device. Invariant: the
//! generation starts at 1 and rises each time that a slot is reused, so no handle is given twice.

use std::num::NonZeroU64;

const SLOT_BITS: u32 = 22;
const DEVICE_BITS: u32 = 10;
const GENERATION: u64 = 1 << (SLOT_BITS + DEVICE_BITS);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct HeapId(NonZeroU64);

impl HeapId {
    /// How many heaps a device can have at once.
    pub const SLOTS: u32 = 1 << SLOT_BITS;

    pub fn first(device: i32, slot: u32) -> Self {
        let number = GENERATION | (device as u64) << SLOT_BITS | u64::from(slot);
        Self::from_number(number).expect("it has a generation")
    }

    /// The id of the slot's next life, unless its generations are used up.
    pub fn next(self) -> Option<Self> {
        self.0.checked_add(GENERATION).map(Self)
    }

    /// `None` for 0. Any other number is an id, though perhaps no heap's.
    #[inline]
    pub fn from_number(number: u64) -> Option<Self> {
        NonZeroU64::new(number).map(Self)
    }

    #[inline]
    pub fn number(self) -> u64 {
        self.0.get()
    }

    #[inline]
    pub fn device(self) -> i32 {
        ((self.number() % GENERATION) >> SLOT_BITS) as i32
    }

    #[inline]
    pub fn slot(self) -> u32 {
        self.number() as u32 % Self::SLOTS
    }
}
