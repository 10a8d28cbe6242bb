//! A stand-in for `libcuda.so.1` that is stricter than the driver. See `docs/stand-in.md`.
//!
//! Each layer uses only those after it:
//!
//! - `api`: the exported functions, CUDA's and the controls of `cudasim.h`;
//! - `model`: contexts, streams, events, captures and graphs, behind one lock;
//! - `memory`: addresses, physical bytes, and the race detector;
//! - `time`: what is ordered before what, what is complete, and what the host has seen;
//! - `entry`: what every call passes first: counts, faults, and the life of process and thread.

#[macro_use]
mod error;
#[macro_use]
mod entry;

mod api;
mod cost;
mod memory;
mod model;
mod settings;
mod slots;
mod time;
