//! Pinned host memory, and the copies that save device bytes in it.

use cudasim_api::{Error, Stream};

use crate::harness::{MIB, PAGE, passes, twins};

#[test]
fn pinned_bytes_are_counted_and_bounded() {
    passes(|gpu| {
        gpu.sim.set("pinned_capacity", 3 * MIB as u64);
        let first = gpu.host_alloc(2 * MIB).unwrap();
        assert_eq!(gpu.host_alloc(MIB + 1), Err(Error::OUT_OF_MEMORY));
        gpu.host_alloc(MIB).unwrap();
        gpu.host_free(first).unwrap();
        let now = gpu.sim.transfers();
        assert_eq!((now.pinned_allocations, now.pinned_bytes), (1, MIB as u64));
        assert_eq!((now.peak_pinned_bytes, gpu.sim.counts().held_bytes), (3 * MIB as u64, 0));
        gpu.host_alloc(2 * MIB).unwrap();
    });
}

#[test]
fn a_new_page_holds_garbage_until_its_bytes_are_copied_back() {
    passes(|gpu| {
        let (page, saved) = (gpu.pages(1), gpu.host_alloc(PAGE).unwrap());
        gpu.memset_async(page, 7, PAGE, Stream::NULL).unwrap();
        gpu.copy_to_pinned_async(saved, page, PAGE, Stream::NULL).unwrap();
        gpu.synchronize().unwrap();
        gpu.mem_unmap(page, PAGE).unwrap();
        gpu.mem_map(page, PAGE, gpu.mem_create(PAGE, 0).unwrap()).unwrap();
        gpu.mem_set_access(page, PAGE, 0).unwrap();
        gpu.copy_from_pinned_async(page, saved, 100, Stream::NULL).unwrap();
        gpu.sim.expect(Stream::NULL, page, 100, 7).unwrap();
        gpu.sim.expect(Stream::NULL, page + 100, PAGE - 100, 0xdb).unwrap();
        gpu.copy_async(page + 200, page, 8, Stream::NULL).unwrap();
        let copied = gpu.sim.transfers();
        assert_eq!((copied.bytes_to_host, copied.bytes_to_device), (PAGE as u64, 100));
    });
}

#[test]
fn pinned_memory_freed_under_a_copy() {
    for is_to_host in [false, true] {
        twins("still in use", |gpu, is_careful| {
            let (page, saved) = (gpu.pages(1), gpu.host_alloc(8).unwrap());
            match is_to_host {
                true => gpu.copy_to_pinned_async(saved, page, 8, Stream::NULL).unwrap(),
                false => gpu.copy_from_pinned_async(page, saved, 8, Stream::NULL).unwrap(),
            }
            if is_careful {
                gpu.synchronize().unwrap();
            }
            gpu.host_free(saved).unwrap();
        });
    }
}

#[test]
fn a_copy_to_the_host_races_with_a_kernel() {
    twins("race", |gpu, is_careful| {
        let (page, saved) = (gpu.pages(1), gpu.host_alloc(8).unwrap());
        let (worker, copier) = (gpu.stream_create().unwrap(), gpu.stream_create().unwrap());
        gpu.sim.write(worker, page, 8).unwrap();
        if is_careful {
            gpu.stream_wait_stream(copier, worker).unwrap();
        }
        gpu.copy_to_pinned_async(saved, page, 8, copier).unwrap();
    });
}

#[test]
fn without_device_bytes_a_copy_out_gives_zeros_in_its_range_alone() {
    passes(|gpu| {
        gpu.sim.set("bytes", 0);
        let (page, saved) = (gpu.pages(1), gpu.host_alloc(PAGE).unwrap());
        gpu.memset_async(saved, 7, PAGE, Stream::NULL).unwrap();
        gpu.copy_to_pinned_async(saved + 1, page, PAGE - 2, Stream::NULL).unwrap();
        for (offset, size, value) in [(0, 1, 7), (1, PAGE - 2, 0), (PAGE - 1, 1, 7)] {
            gpu.sim.expect(Stream::NULL, saved + offset as u64, size, value).unwrap();
        }
    });
}
