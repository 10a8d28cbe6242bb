//! The C interface: the exports, their types, and the boundary that no panic crosses.

pub mod boundary;
pub mod exports;
mod host_captures;
mod structs;
mod torch;
pub mod types;
