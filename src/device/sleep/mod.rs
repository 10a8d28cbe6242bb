//! Putting heaps to sleep and waking them, on one device or on several at once.
//!
//! Each first does all that can be undone, on every device, and only then commits. The page supplies
//! stay locked meanwhile. Invariant: a page's memory is released only after its contents are on the host.

mod falling;
mod reading;
mod tidy;
mod waking;

use super::supply::{DriverScope, PageSupply};
use super::{Device, Extent};
use crate::abi::{POOL_ERROR_NOT_NOW, POOL_ERROR_OUT_OF_MEMORY};
use crate::driver::Context;
use crate::error::{Error, Result};
use crate::heap::{Heap, HeapId};
use crate::order;
use crate::sync::Guard;

/// The heaps of a device that a call is about.
#[derive(Clone, Copy)]
pub enum Sleepers {
    All,
    /// With the graph heaps that follow it.
    Heap(HeapId),
    /// The same for a wake, which also takes those that followed it when they fell asleep.
    WakingHeap(HeapId),
}

#[derive(Clone, Copy)]
pub struct SleepOptions<'a> {
    pub discards: bool,
    pub keeps_buffers: bool,
    /// The addresses, in order, of blocks that are discarded even if the others are not.
    pub unsaved: &'a [u64],
}

/// A device during a sleep or a wake.
struct Locked<'a> {
    device: &'a Device,
    context: &'static Context,
    supply: Guard<'a, PageSupply>,
    which: Sleepers,
}

impl Sleepers {
    pub fn named(self) -> Option<HeapId> {
        if let Self::Heap(id) | Self::WakingHeap(id) = self { Some(id) } else { None }
    }

    fn include(self, heap: &Heap) -> bool {
        let Some(id) = self.named() else { return true };
        let (state, is_wake) = (heap.lock(), matches!(self, Self::WakingHeap(_)));
        state.id == id
            || state.graphs.as_ref().is_some_and(|graphs| {
                graphs.sleeps_with == Some(id) || (is_wake && graphs.slept_with == Some(id))
            })
    }
}

impl Device {
    /// Those that have memory.
    pub fn heaps_among(&self, which: Sleepers) -> Vec<&'static Heap> {
        self.heaps_in(Extent::Device).into_iter().filter(|heap| which.include(heap)).collect()
    }

    /// `None` if the device has no memory.
    fn lock_for(&self, which: Sleepers) -> Result<Option<Locked<'_>>> {
        let lock = |context| Locked { device: self, context, supply: self.supply.lock(), which };
        Ok(self.living_context()?.map(lock))
    }

    fn refuse_beside_captures(&self, what: &str) -> Result<()> {
        if !order::any_captures(&[vec![self.number], self.fenced_devices()].concat())? {
            return Ok(());
        }
        let message =
            format!("device {} cannot {what} while a capture is open: end that first", self.number);
        Err(Error::new(POOL_ERROR_NOT_NOW, message))
    }
}

fn lock_all<'a>(devices: &[&'a Device], which: Sleepers) -> Result<Vec<Locked<'a>>> {
    devices.iter().filter_map(|device| device.lock_for(which).transpose()).collect()
}

impl Locked<'_> {
    /// The places among the sleeping heaps of those that the call is about.
    fn chosen(&self) -> Vec<usize> {
        let heaps = &self.supply.sleeping.heaps;
        (0..heaps.len())
            .filter(|&at| heaps[at].has_pages() && self.which.include(heaps[at].heap))
            .collect()
    }

    /// Runs a step in the device's context.
    fn step(&mut self, step: impl FnOnce(&mut Self, &DriverScope) -> Result<()>) -> Result<()> {
        let scope = DriverScope::enter(self.context)?;
        step(self, &scope)
    }

    /// Whatever the outcome was.
    fn finish(&mut self) {
        self.device.restart_policy(&mut self.supply);
        let _ = self.step(|locked, scope| {
            locked.supply.sleeping.free_spare_buffers(scope.guards().1);
            Ok(())
        });
    }
}

/// `devices` are in order.
pub fn sleep(devices: &[&Device], which: Sleepers, options: SleepOptions) -> Result<()> {
    devices.iter().try_for_each(|device| device.refuse_beside_captures("sleep"))?;
    devices.iter().try_for_each(|device| device.settle(which))?;
    let mut all = lock_all(devices, which)?;
    let mut each = all.iter_mut();
    let unmapped =
        each.try_for_each(|each| each.step(|each, scope| each.save_and_unmap(options, scope)));
    // Once one page is gone there is no way back without a wake.
    let mut result =
        unmapped.and_then(|()| all.iter_mut().find_map(Locked::release_one).unwrap_or(Ok(())));
    let has_failed = result.is_err();
    for each in &mut all {
        if !has_failed {
            each.commit_sleep(options);
        } else if let (Err(error), Err(second)) = (&result, each.undo_sleep()) {
            let message = format!(
                "{error}. Some blocks are left asleep, with their contents, since {second}"
            );
            result = Err(Error::new(error.status(), message));
        }
        each.finish();
    }
    result
}

/// A wake that has failed, with the bytes that it needed of a device.
pub type FailedWake<'a> = (Error, &'a Device, u64);

/// `devices` are in order.
pub fn wake<'a>(
    devices: &[&'a Device],
    which: Sleepers,
) -> std::result::Result<(), FailedWake<'a>> {
    // The driver's estimate of free memory may be wrong, so the second try releases all that is idle.
    try_wake(devices, which, false).or_else(|failure| match failure.0.status() {
        POOL_ERROR_OUT_OF_MEMORY => try_wake(devices, which, true),
        _ => Err(failure),
    })
}

fn try_wake<'a>(
    devices: &[&'a Device],
    which: Sleepers,
    releases_all: bool,
) -> std::result::Result<(), FailedWake<'a>> {
    let mut sleeping = Vec::new();
    for &device in devices {
        let has_any = device.make_room_to_wake(which, releases_all);
        sleeping.extend(has_any.map_err(|error| (error, device, 0))?.then_some(device));
    }
    let mut all = lock_all(&sleeping, which).map_err(|error| (error, devices[0], 0))?;
    let result = all.iter_mut().try_for_each(|each| {
        let bytes = each.bytes_to_wake(|_| true);
        each.step(Locked::map_and_restore).map_err(|error| (error, each.device, bytes))
    });
    for each in &mut all {
        match result {
            Ok(()) => each.commit_wake(),
            Err(_) => drop(each.step(Locked::undo_wake)),
        }
        each.finish();
    }
    result
}
