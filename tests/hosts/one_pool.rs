//! Allocates once from Rust and once from C, and prints how many blocks each side's pool has.
//! Why it can have no heap, if so, goes to standard error.

use std::ffi::{c_char, c_void};

use cudarc::driver::CudaContext;

type CSide = extern "C" fn() -> u64;

unsafe extern "C" {
    fn dlopen(name: *const c_char, flags: i32) -> *mut c_void;
    fn dlsym(library: *mut c_void, name: *const c_char) -> Option<CSide>;
}

fn load() -> CSide {
    // SAFETY: one_pool.c defines the function with this signature.
    unsafe { dlsym(dlopen(c"./libcside.so".as_ptr(), 2), c"allocate_and_count".as_ptr()) }.unwrap()
}

fn main() {
    let early = std::env::args().any(|word| word == "early").then(load);
    let stream = CudaContext::new(0).unwrap().default_stream();
    let _buffer = vmmpool::Buffer::<u8>::zeroed(&stream, 1).unwrap();
    let in_c = early.unwrap_or_else(load)();
    println!("{in_c} {}", vmmpool::stats(0).unwrap().live_allocations);
    if let Err(error) = vmmpool::Heap::get(0, "cache") {
        eprintln!("{error}");
    }
    // SAFETY: nothing is captured.
    if let Err(error) = unsafe { vmmpool::Heap::for_graphs(0) } {
        eprintln!("{error}");
    }
}
