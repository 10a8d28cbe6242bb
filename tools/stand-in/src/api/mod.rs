//! The exported functions. Handles are passed as `u64`, which on this ABI is the same as a pointer.

mod arguments;
mod contexts;
mod control;
mod copies;
mod devices;
mod events;
mod graphs;
mod kernels;
mod lookup;
mod memory;
mod pointers;
mod streams;
mod vmm;

use crate::entry::Function;

fn functions() -> impl Iterator<Item = &'static Function> {
    [
        contexts::FUNCTIONS,
        copies::FUNCTIONS,
        devices::FUNCTIONS,
        events::FUNCTIONS,
        graphs::FUNCTIONS,
        kernels::FUNCTIONS,
        lookup::FUNCTIONS,
        memory::FUNCTIONS,
        pointers::FUNCTIONS,
        streams::FUNCTIONS,
        vmm::FUNCTIONS,
    ]
    .into_iter()
    .flatten()
    .copied()
}
