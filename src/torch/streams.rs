//! PyTorch's streams: which are its own, and which have been recorded on a tensor.
//!
//! It registers streams, and marks tensors. PyTorch never destroys its own streams, so
//! only those are registered, or asked whether they capture. A tensor with recorded streams is
//! marked in its heap, so that the warm free passes it over.

use super::per_device::PerDevice;
use super::types::Route;
use crate::device::Device;
use crate::driver::{Capture, Context, Stream};
use crate::error::Result;
use crate::hash::Map;
use crate::sync::Lock;
use crate::{api, order};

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
    /// By a tensor's address. The pool hears of them only at the free, since a stream that is
    /// recorded while it captures would tie the tensor to the graph.
    recorded: Map<u64, Vec<TorchStream>>,
}

static STREAMS: PerDevice<Lock<Streams>> = PerDevice::new();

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

/// Whether the pool serves this stream, which is then registered if it can be. An `ExternalStream`
/// is left to the native allocator, since it may be gone by the time of the free.
pub fn admit(device: &Device, stream: Stream, route: Route) -> bool {
    let known = STREAMS.of(device).lock().own.get(&stream).copied();
    let is_own = known.is_some() || route == Route::OwnStream || stream == Stream::LEGACY;
    if route == Route::Scope || !is_own {
        return false;
    }
    if known != Some(true) {
        // A refusal, as of a capturing stream, only costs speed.
        let is_registered = register(device.number, stream).is_ok();
        STREAMS.of(device).lock().own.insert(stream, is_registered);
    }
    true
}

fn register(device: i32, stream: Stream) -> Result<()> {
    let _entered = Context::primary(device)?.enter()?;
    order::register_for_bound_blocks(stream)
}

/// False if the tensor is not the pool's.
pub fn record_stream(address: u64, stream: Stream, device: i32, is_own: bool) -> Result<bool> {
    let Some((home, block)) = api::find_block(address)?.filter(|(_, block)| block.label.is_tensor)
    else {
        return Ok(false);
    };
    if (device, stream.number()) != (home.number, block.label.stream) {
        block.expect_use()?;
        let mut streams = STREAMS.of(home).lock();
        let (recorded, user) =
            (streams.recorded.entry(address).or_default(), TorchStream { stream, device, is_own });
        if !recorded.contains(&user) {
            recorded.push(user);
        }
    }
    Ok(true)
}

pub fn take_recorded(device: &Device, address: u64) -> Vec<TorchStream> {
    STREAMS.of(device).lock().recorded.remove(&address).unwrap_or_default()
}
