//! Loading and calling CUDA. Everything above this module is free of raw driver calls.

mod context;
pub mod device;
mod graph;
pub mod memory;
mod stream;
mod table;

pub use context::{Context, Current, Entered};
pub use graph::{Graph, Node};
pub use stream::{Capture, Event, Relaxed, Stream};
pub use table::start;

/// The driver's result codes that the pool tells apart.
pub mod code {
    pub const OUT_OF_MEMORY: i32 = 2;
    pub const DEINITIALIZED: i32 = 4;
    pub const STUB_LIBRARY: i32 = 34;
    pub const NO_DEVICE: i32 = 100;
    pub const INVALID_CONTEXT: i32 = 201;
    pub const NOT_READY: i32 = 600;
    pub const PEER_ACCESS_ALREADY_ENABLED: i32 = 704;
    pub const CONTEXT_IS_DESTROYED: i32 = 709;
    pub const NOT_SUPPORTED: i32 = 801;
    pub const STREAM_CAPTURE_IMPLICIT: i32 = 906;
    pub const CAPTURED_EVENT: i32 = 907;
}
