//! Typed calls into a `libcuda.so.1`, real or stand-in, for tools and tests.
//!
//! ```no_run
//! use cudasim_api::{Cuda, Stream};
//!
//! let cuda = Cuda::open("target/release/sim/libcuda.so.1")?;
//! if let Some(sim) = cuda.sim() {
//!     sim.set("latency", 1000);
//! }
//! cuda.use_device(0)?;
//! let block = cuda.mem_alloc(4096)?;
//! cuda.memset_async(block, 7, 4096, Stream::NULL)?;
//! ```
//!
//! Handles are plain numbers that nothing frees for you. The calls are safe in the sense a test
//! needs: a stale handle or a wild device address is the driver's to reject.

#[macro_use]
mod table;
mod control;
mod driver;
pub mod raw;
mod types;

pub use control::{Counts, FOREVER, Sim, Transfers};
pub use driver::Cuda;
pub use types::{
    CaptureMode, CaptureStatus, Context, Error, Event, Graph, GraphExec, Handle, Kernel, MemPool,
    Module, Result, Stream, UserObject,
};
