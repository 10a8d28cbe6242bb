//! A value for each device, for this layer's statics. It is made once, and never moves.

use once_cell::sync::OnceCell;

use crate::device::Device;
use crate::driver::Context;

pub struct PerDevice<T>(OnceCell<Box<[OwnCacheLine<T>]>>);

/// Keeps two devices' threads from contending.
#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLine<T>(T);

impl<T: Default> PerDevice<T> {
    pub const fn new() -> Self {
        Self(OnceCell::new())
    }

    #[inline(always)]
    pub fn of(&self, device: &Device) -> &T {
        let each = || (0..Context::devices()).map(|_| Default::default()).collect();
        &self.0.get_or_init(each)[device.number as usize].0
    }
}
