//! Loading and calling CUDA. Everything above this module is free of raw driver calls.
//!
//! It owns the table of the driver's functions and each device's primary context. Invariant: a call
//! leaves the thread's context and capture mode as they were, once its guard is dropped.

mod context;
pub mod device;
mod graph;
mod host;
pub mod ipc;
pub mod memory;
mod stream;
mod table;

pub use context::{Context, ContextGuard, CurrentContext};
pub use graph::{Graph, wait_for_destructors};
pub use host::HostBuffer;
pub use stream::{Capture, Event, Relaxed, Stream};
pub use table::{LegacyHandle, Node, start};

/// The driver's result codes that the pool tells apart.
pub mod code {
    pub const INVALID_VALUE: i32 = 1;
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const DEINITIALIZED: i32 = 4;
    pub const STUB_LIBRARY: i32 = 34;
    pub const NO_DEVICE: i32 = 100;
    pub const INVALID_CONTEXT: i32 = 201;
    pub const NOT_READY: i32 = 600;
    pub const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
    pub const CONTEXT_IS_DESTROYED: i32 = 709;
    pub const NOT_SUPPORTED: i32 = 801;
    pub const STREAM_CAPTURE_UNSUPPORTED: i32 = 900;
    pub const STREAM_CAPTURE_IMPLICIT: i32 = 906;
    pub const CAPTURED_EVENT: i32 = 907;
    /// A device cannot be given access to memory that it has no way to.
    pub const UNREACHABLE: [i32; 4] = [1, 101, 217, NOT_SUPPORTED];
    /// After one of these no call succeeds again: a kernel has faulted, or the driver has ended.
    pub const STICKY: [i32; 12] =
        [DEINITIALIZED, 214, 220, 700, 702, 710, 714, 715, 716, 717, 718, 719];
}
