//! Streams, fences and captures: when memory that a stream has used may be used again.
//!
//! It owns the process's timelines. Each stream, and each branch of a capture, has one, and events
//! on the stream complete its fences. Stream-bound blocks have timelines of their own, whose fences
//! only a device fence completes. It calls the driver, and knows nothing of blocks or pages.
//!
//! Invariant: a fence reads as complete only after the work before it has finished.

mod captures;
mod device_fence;
mod events;
mod graph_ends;
mod keeper;
mod lasting;
mod ordinary;
mod registered;
mod registering;
mod resolved;
mod table;
mod timeline;

pub use captures::{open_captures, open_graphs, set_capture_probe};
pub use device_fence::{
    EVERY_DEVICE, any_captures, device_timeline, fence_device, hold_fences, synchronize,
    wait_beside_captures, wait_for_captures, wait_for_devices, wait_in_place_of_fence,
};
pub use graph_ends::take_ended_graphs;
pub use keeper::Keeper;
pub use lasting::LastingStream;
pub use ordinary::OrdinaryStream;
pub use registered::{RegisteredStream, StreamArg};
pub use registering::{register, register_for_bound_blocks, unregister};
pub use resolved::ResolvedStream;
pub use table::{KnownStream, TimelineRef, is_complete, lacks_device_fence, timeline};
pub use timeline::{FreedBytes, Timeline};

use crate::driver::Context;

/// Drops what belonged to a context that has been reset.
pub fn forget_context(context: &Context) {
    registering::forget_context(context);
    table::forget_context(context);
    captures::forget_context(context);
    events::forget_context(context);
}
