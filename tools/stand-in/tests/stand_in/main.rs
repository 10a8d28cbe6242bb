//! The stand-in, through the built `libcuda.so.1`. Run with `make test-sim`.

mod allocations;
mod captures;
mod controls;
mod harness;
mod mappings;
mod process;
mod random;
mod streams;
mod toy_pool;
