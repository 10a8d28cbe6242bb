//! The rules of the virtual memory calls.

use cudasim_api::raw::AccessDesc;
use cudasim_api::{Error, Stream};

use crate::harness::{Gpu, PAGE, passes, stops, twins};

const STEP: u64 = PAGE as u64;

fn grant(gpu: &Gpu, address: u64, location_kind: i32, flags: i32) {
    let access = AccessDesc { location_kind, location_id: 0, flags };
    // SAFETY: one description is given, and it is there.
    Error::check(unsafe { (gpu.raw.cuMemSetAccess)(address, PAGE, &access, 1) }).unwrap();
}

#[test]
fn sizes_and_addresses_are_whole_granules() {
    stops("granularity", |gpu| _ = gpu.mem_create(PAGE + 512, 0));
    stops("granularity", |gpu| _ = gpu.address_reserve(0));
    stops("granularity", |gpu| {
        let base = gpu.address_reserve(2 * PAGE).unwrap();
        _ = gpu.mem_map(base + 4096, PAGE, gpu.mem_create(PAGE, 0).unwrap());
    });
}

#[test]
fn a_reservation_is_freed_whole_and_empty() {
    stops("exactly one reservation", |gpu| {
        _ = gpu.address_free(gpu.address_reserve(2 * PAGE).unwrap(), PAGE)
    });
    twins("mapping inside", |gpu, careful| {
        let base = gpu.pages(1);
        if careful {
            gpu.mem_unmap(base, PAGE).unwrap();
        }
        gpu.address_free(base, PAGE).unwrap();
    });
}

#[test]
fn a_handle_maps_whole_into_free_reserved_space() {
    stops("maps whole", |gpu| {
        _ = gpu.mem_map(
            gpu.address_reserve(PAGE).unwrap(),
            PAGE,
            gpu.mem_create(2 * PAGE, 0).unwrap(),
        );
    });
    stops("already mapped", |gpu| {
        _ = gpu.mem_map(gpu.pages(1), PAGE, gpu.mem_create(PAGE, 0).unwrap())
    });
    stops("inside one reservation", |gpu| {
        let [first, second] = [(); 2].map(|()| gpu.address_reserve(PAGE).unwrap());
        assert_eq!(first + STEP, second);
        _ = gpu.mem_map(first, 2 * PAGE, gpu.mem_create(2 * PAGE, 0).unwrap());
    });
    stops("released", |gpu| {
        let handle = gpu.mem_create(PAGE, 0).unwrap();
        gpu.mem_release(handle).unwrap();
        gpu.mem_create(PAGE, 0).unwrap();
        _ = gpu.mem_release(handle);
    });
}

#[test]
fn unmap_and_set_access_take_whole_mappings() {
    let large_then_small = |gpu: &Gpu| {
        let base = gpu.address_reserve(4 * PAGE).unwrap();
        gpu.mem_map(base, 2 * PAGE, gpu.mem_create(2 * PAGE, 0).unwrap()).unwrap();
        gpu.mem_map(base + 2 * STEP, PAGE, gpu.mem_create(PAGE, 0).unwrap()).unwrap();
        base
    };
    passes(|gpu| gpu.mem_set_access(large_then_small(gpu), 3 * PAGE, 0).unwrap());
    passes(|gpu| gpu.mem_unmap(gpu.pages(3), 3 * PAGE).unwrap());
    stops("part of a mapping", |gpu| _ = gpu.mem_unmap(large_then_small(gpu), PAGE));
    stops("part of a mapping", |gpu| {
        _ = gpu.mem_set_access(large_then_small(gpu) + STEP, 2 * PAGE, 0)
    });
    stops("different sizes", |gpu| _ = gpu.mem_unmap(large_then_small(gpu), 3 * PAGE));
    stops("hole", |gpu| _ = gpu.mem_set_access(large_then_small(gpu), 4 * PAGE, 0));
    stops("inside one reservation", |gpu| {
        let first = gpu.pages(1);
        gpu.pages(1);
        _ = gpu.mem_set_access(first, 2 * PAGE, 0);
    });
}

#[test]
fn an_old_address_pins_released_memory() {
    passes(|gpu| {
        gpu.sim.set("capacity", STEP);
        let base = gpu.pages(1);
        assert_eq!(gpu.mem_create(PAGE, 0), Err(Error::OUT_OF_MEMORY));
        assert_eq!(gpu.mem_info(), Ok((0, PAGE)));
        gpu.mem_unmap(base, PAGE).unwrap();
        gpu.mem_create(PAGE, 0).unwrap();
    });
}

#[test]
fn an_access_needs_every_page() {
    twins("not mapped", |gpu, careful| {
        let base = gpu.pages(3);
        gpu.mem_unmap(base + STEP, PAGE).unwrap();
        gpu.sim.write(Stream::NULL, base, if careful { PAGE } else { 3 * PAGE }).unwrap();
    });
}

#[test]
fn rights_are_for_one_device_and_one_direction() {
    twins("has not granted", |gpu, careful| {
        let base = gpu.pages(1);
        let owner = gpu.current().unwrap();
        gpu.use_device(1).unwrap();
        gpu.enable_peer_access(owner).unwrap();
        if careful {
            gpu.mem_set_access(base, PAGE, 1).unwrap();
        }
        gpu.sim.read(Stream::NULL, base, 4).unwrap();
    });
    stops("a write", |gpu| {
        let base = gpu.pages(1);
        grant(gpu, base, 1, 1);
        gpu.sim.read(Stream::NULL, base, 4).unwrap();
        gpu.sim.write(Stream::NULL, base, 4).unwrap();
    });
    stops("host access", |gpu| grant(gpu, gpu.pages(1), 2, 3));
}

#[test]
fn bytes_cross_pages() {
    passes(|gpu| {
        let (from, to) = (gpu.pages(2) + STEP - 70_000, gpu.pages(2) + STEP - 5);
        let bytes: Vec<u8> = (0..200_000u32).map(|index| (index % 251) as u8).collect();
        gpu.upload(from, &bytes, Stream::NULL).unwrap();
        gpu.copy_async(to, from, bytes.len(), Stream::NULL).unwrap();
        assert!(gpu.download(to, bytes.len(), Stream::NULL).unwrap() == bytes);
        gpu.memset32_async(to + 1, 0x0403_0201, 2, Stream::NULL).unwrap();
        assert_eq!(gpu.download(to, 10, Stream::NULL).unwrap(), [0, 1, 2, 3, 4, 1, 2, 3, 4, 9]);
    });
}

#[test]
fn a_mapping_from_before_a_reset_can_only_be_unmapped() {
    twins("before its device was reset", |gpu, careful| {
        let base = gpu.pages(1);
        gpu.sim.write(Stream::NULL, base, 4).unwrap();
        gpu.primary_reset(0).unwrap();
        gpu.use_device(0).unwrap();
        if !careful {
            gpu.sim.write(Stream::NULL, base, 4).unwrap();
        }
        gpu.mem_unmap(base, PAGE).unwrap();
    });
}
