//! Streams, fences and captures: when memory that a stream has used may be used again.
//!
//! Each stream, and each branch of a capture, has a [`Timeline`]. Events on the stream complete its
//! fences. Stream-bound blocks have timelines of their own, whose fences only a device fence
//! completes. This module knows nothing of blocks or pages.

mod captures;
mod device;
mod graph_ends;
mod marks;
mod registered;
mod route;
mod table;
mod timeline;

pub use captures::{CaptureProbe, open_graphs, set_capture_probe};
pub use device::{
    device_timeline, fence_device, hold_fences, synchronize, wait_for_captures, wait_for_devices,
};
pub use graph_ends::take_ended_graphs;
pub use registered::{Lease, Named, register, register_for_bound_blocks, unregister};
pub use route::{Route, Target};
pub use table::{Pinned, forget_context, is_complete, lacks_device_fence, timeline};
pub use timeline::{Freed, Timeline};
