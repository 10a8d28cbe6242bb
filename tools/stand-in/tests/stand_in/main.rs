//! The stand-in, through the built `libcuda.so.1`. Run with `make test-sim`.

mod abilities;
mod allocations;
mod captures;
mod controls;
mod harness;
mod ipc;
mod mappings;
mod peer;
mod pinned;
mod process;
mod random;
mod shareable;
mod streams;
mod toy_pool;
