//! The C contract, tested through `libvmmpool.so` on the stand-in driver: see `docs/testing.md`.
//!
//! Unless a test says otherwise no work completes until the host waits for it, and the stand-in
//! stops the process at a race. So a `write` to a new block asserts that the block is safe to use.
#![cfg(test)]

mod support;

mod arguments;
mod captured_streams;
mod devices;
mod faults;
mod field_reports;
mod freed_in_captures;
mod graph_heaps;
mod graphs;
mod heap_limits;
mod heap_passing;
mod heaps;
mod idle;
mod imports;
mod kinds;
mod limits;
mod locking;
mod network;
mod order;
mod page_policy;
mod pages;
mod programs;
mod random;
mod registration;
mod reservations;
mod resets;
mod settings;
mod sharing;
mod sleep;
mod statistics;
mod stream_bound;
mod streams;
mod timelines;
mod unreliable_drivers;
mod views;
mod warm;
