//! PyTorch's streams: which are its own, and which have been recorded on a tensor.
//!
//! It registers streams, and marks tensors. PyTorch never destroys its own streams, so
//! only those are registered, or asked whether they capture. A tensor's recorded streams are bits, its
//! *marks*, in its heap. The pool hears what they stand for only at the free, since a stream that is
//! recorded while it captures would tie the tensor to the graph.

use super::per_device::PerDevice;
use super::types::Route;
use crate::device::{Device, heap_of};
use crate::driver::{Capture, Context, Stream};
use crate::error::Result;
use crate::hash::Map;
use crate::lock_free::AtomicRef;
use crate::order::{self, LastingStream};
use crate::sync::Lock;
use crate::{api, process};

#[derive(Clone, Copy, PartialEq)]
pub struct TorchStream {
    pub stream: Stream,
    pub device: i32,
    pub is_own: bool,
}

#[derive(Default)]
struct Streams {
    /// PyTorch's own streams that have allocated, and whether each is registered.
    own: Map<Stream, bool>,
    /// The recorded streams that have no mark of their own, by a tensor's address.
    recorded: Map<u64, Vec<TorchStream>>,
}

static STREAMS: PerDevice<Lock<Streams>> = PerDevice::new();

/// The mark of a tensor that has streams in `Streams::recorded`.
pub const LISTED: u64 = 1 << OWN_MARKS;
const OWN_MARKS: usize = 63;

/// What each of a device's other marks stands for: one of PyTorch's own streams on that device.
/// They are given in order and for good, with the device's `STREAMS` locked.
struct Marks([AtomicRef<LastingStream>; OWN_MARKS]);

static MARKS: PerDevice<Marks> = PerDevice::new();

impl Default for Marks {
    fn default() -> Self {
        Self([const { AtomicRef::none() }; OWN_MARKS])
    }
}

impl Marks {
    #[inline(always)]
    fn of(&self, stream: Stream) -> Option<u64> {
        let is_it = |known: &LastingStream| known.stream == stream && !known.context().has_ended();
        self.0.iter().map_while(AtomicRef::get).position(is_it).map(|index| 1 << index)
    }

    fn vacant_for(&self, stream: Stream) -> Option<&AtomicRef<LastingStream>> {
        self.0.iter().find(|mark| mark.get().is_none()).filter(|_| self.of(stream).is_none())
    }
}

/// Gives a recorded stream a mark of its own, if it can have one. A refusal only costs speed.
pub fn give_mark(device: &Device, user: TorchStream) {
    let marks = MARKS.of(device);
    if user.is_own
        && user.device == device.number
        && marks.vacant_for(user.stream).is_some()
        && let Ok(context) = Context::primary(device.number)
        && let Ok(Some(lasting)) = LastingStream::new(user.stream, context)
    {
        let _locked = STREAMS.of(device).lock();
        if let Some(mark) = marks.vacant_for(user.stream) {
            mark.set(Some(Box::leak(Box::new(lasting))));
        }
    }
}

/// The streams that a tensor's marks stand for, but for the listed ones.
#[inline(always)]
pub fn marked(device: &Device, marks: u64) -> impl Iterator<Item = &'static LastingStream> {
    let (all, mut left) = (&MARKS.of(device).0, marks);
    std::iter::from_fn(move || {
        let lowest = all.get(left.trailing_zeros() as usize)?;
        left &= left - 1;
        lowest.get()
    })
}

impl TorchStream {
    pub fn is_capturing(&self) -> bool {
        let can_ask = self.is_own && !self.stream.is_default();
        can_ask && self.stream.capture().is_ok_and(|capture| capture != Capture::None)
    }

    /// Makes the tensor of `device` at `address` wait for this stream.
    pub fn record_on(&self, device: i32, address: u64) -> Result<()> {
        if self.stream.is_default() && self.device != device {
            // The handle alone would mean the default stream of the tensor's own device.
            return api::record_default_streams(address, self.device..self.device + 1);
        }
        api::record_stream(address, self.stream)
    }
}

/// Whether it is one of PyTorch's own streams, which is then registered if it can be.
pub fn admit(device: &Device, stream: Stream, route: Route) -> bool {
    let known = STREAMS.of(device).lock().own.get(&stream).copied();
    let is_own = known.is_some() || route == Route::OwnStream || stream == Stream::LEGACY;
    if !is_own {
        return false;
    }
    if known != Some(true) {
        // A refusal, as of a capturing stream, only costs speed.
        let is_registered = register(device.number, stream).is_ok();
        STREAMS.of(device).lock().own.insert(stream, is_registered);
    }
    true
}

/// Whether it is one of PyTorch's own streams that has allocated.
pub fn is_own(device: &Device, stream: Stream) -> bool {
    STREAMS.of(device).lock().own.contains_key(&stream)
}

fn register(device: i32, stream: Stream) -> Result<()> {
    let _entered = Context::primary(device)?.enter()?;
    order::register_for_bound_blocks(stream)
}

/// False if the tensor is not the pool's.
pub fn record_stream(address: u64, stream: Stream, device: i32, is_own: bool) -> Result<bool> {
    let (Some(process), Some(heap)) = (process::started()?, heap_of(address)) else {
        return Ok(false);
    };
    let (home, is_at_home) = (process.device_of(heap), device == heap.device);
    let mark = if is_own && is_at_home { MARKS.of(home).of(stream) } else { None };
    let marked = heap.mark_tensor(address, mark.unwrap_or(LISTED), is_at_home.then_some(stream));
    if marked == Some(true) && mark.is_none() {
        let mut streams = STREAMS.of(home).lock();
        let (recorded, user) =
            (streams.recorded.entry(address).or_default(), TorchStream { stream, device, is_own });
        if !recorded.contains(&user) {
            recorded.push(user);
        }
    }
    Ok(marked.is_some())
}

pub fn take_recorded(device: &Device, address: u64, marks: u64) -> Vec<TorchStream> {
    let mut recorded = STREAMS.of(device).lock().recorded.remove(&address).unwrap_or_default();
    recorded.extend(marked(device, marks).map(|&LastingStream { stream, .. }| TorchStream {
        stream,
        device: device.number,
        is_own: true,
    }));
    recorded
}
