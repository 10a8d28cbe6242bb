//! The C interface: the exports, and the boundary that no panic crosses.
//!
//! It owns each thread's last failure, and is the only layer that reads or writes a caller's pointers.
//! Invariant: an export only forwards.

pub mod boundary;
pub mod exports;
mod host_captures;
mod onnxruntime;
mod replacement;
pub mod sharing;
pub mod sleep;
mod structs;
mod thread_heap;
mod torch;
mod torch_sleep;
