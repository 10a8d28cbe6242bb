//! What the `vmmpool` command is made of. The benchmarks use it to replay traces on other
//! allocators.

pub mod escape;
pub mod heap;
pub mod input;
pub mod isolate;
pub mod locate;
pub mod model;
pub mod pool;
pub mod progress;
pub mod replay;
pub mod size;
pub mod snapshot;
pub mod state;
pub mod stats;
mod tensors;
pub mod trace;
