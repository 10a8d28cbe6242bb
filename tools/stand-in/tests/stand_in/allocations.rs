//! Plain, managed and async allocations.

use cudasim_api::{Error, Stream};

use crate::harness::{MIB, passes, stops, twins};

#[test]
fn one_byte_past_the_end_is_caught() {
    for size in [100, 512, 3 * MIB] {
        twins("past the end", |gpu, careful| {
            let block = gpu.mem_alloc(size).unwrap();
            gpu.mem_alloc(size).unwrap();
            assert!(block.is_multiple_of(512));
            gpu.memset_async(block, 0, size + usize::from(!careful), Stream::NULL).unwrap();
        });
    }
}

#[test]
fn a_free_does_not_wait_unless_asked_to() {
    twins("the host has not seen complete", |gpu, waits| {
        gpu.sim.set("free_waits", waits.into());
        let block = gpu.mem_alloc(64).unwrap();
        gpu.sim.read(Stream::NULL, block, 64).unwrap();
        gpu.mem_free(block).unwrap();
    });
}

#[test]
fn only_a_live_allocation_can_be_freed() {
    stops("not the start", |gpu| _ = gpu.mem_free(gpu.mem_alloc(1024).unwrap() + 512));
    stops("not the start", |gpu| _ = gpu.mem_free(gpu.pages(1)));
    passes(|gpu| {
        gpu.sim.set("strict", 0);
        let block = gpu.mem_alloc(64).unwrap();
        gpu.mem_free(block).unwrap();
        assert_eq!(gpu.mem_free(block), Err(Error::INVALID_VALUE));
    });
}

#[test]
fn huge_sizes_are_out_of_memory() {
    passes(|gpu| {
        assert_eq!(gpu.mem_alloc(usize::MAX), Err(Error::OUT_OF_MEMORY));
        assert_eq!(gpu.mem_create(1 << 63, 0), Err(Error::OUT_OF_MEMORY));
        assert_eq!(gpu.address_reserve(1 << 63), Err(Error::OUT_OF_MEMORY));
        assert_eq!(gpu.sim.counts().peak_held_bytes, 0);
    });
}

#[test]
fn the_host_reads_managed_memory_even_with_bytes_off() {
    passes(|gpu| {
        gpu.sim.set("bytes", 0);
        let block = gpu.mem_alloc_managed(8).unwrap();
        gpu.memset_async(block, 9, 8, Stream::NULL).unwrap();
        gpu.synchronize().unwrap();
        // SAFETY: managed memory is host memory, and the work on it is over.
        assert_eq!(unsafe { *(block as *const [u8; 8]) }, [9; 8]);
    });
}

#[test]
fn managed_memory_beyond_the_device_is_served_or_refused_as_set() {
    passes(|gpu| {
        gpu.sim.set("capacity", 4 * MIB as u64);
        gpu.sim.set("oversubscribe", 0);
        assert_eq!(gpu.mem_alloc_managed(6 * MIB), Err(Error::OUT_OF_MEMORY));
        gpu.sim.set("oversubscribe", 1);
        gpu.mem_alloc_managed(6 * MIB).unwrap();
        assert_eq!(gpu.mem_info().unwrap().0, 0);
        assert_eq!(gpu.mem_alloc_managed(1 << 60), Err(Error::OUT_OF_MEMORY));
    });
}

#[test]
fn unreported_memory_can_be_allocated() {
    passes(|gpu| {
        gpu.sim.set("capacity", 8 * MIB as u64);
        gpu.sim.set("unreported", 6 * MIB as u64);
        assert_eq!(gpu.mem_info().unwrap(), (2 * MIB, 8 * MIB));
        gpu.mem_alloc(8 * MIB).unwrap();
    });
}

#[test]
fn a_program_for_a_real_card_may_not_ask_for_more_managed_memory_than_is_free() {
    twins("can hang a real card", |gpu, careful| {
        gpu.sim.set("oversubscribe", 2);
        gpu.sim.set("capacity", 4 * MIB as u64);
        gpu.mem_alloc_managed(4 * MIB + usize::from(!careful)).unwrap();
    });
}

#[test]
fn a_peer_needs_access_enabled() {
    twins("peer access is not enabled", |gpu, careful| {
        let (block, owner) = (gpu.mem_alloc(64).unwrap(), gpu.current().unwrap());
        gpu.use_device(1).unwrap();
        if careful {
            gpu.enable_peer_access(owner).unwrap();
        }
        gpu.sim.write(Stream::NULL, block, 64).unwrap();
    });
}

#[test]
fn an_async_free_must_come_after_every_use() {
    twins("still in use", |gpu, careful| {
        let [first, second] = [(); 2].map(|()| gpu.stream_create().unwrap());
        let block = gpu.mem_alloc_async(64, first).unwrap();
        if careful {
            gpu.stream_wait_stream(second, first).unwrap();
        }
        gpu.mem_free_async(block, second).unwrap();
    });
}

#[test]
fn only_plain_memory_has_an_ipc_handle() {
    passes(|gpu| {
        let block = gpu.mem_alloc(64).unwrap();
        gpu.memset_async(block, 5, 64, Stream::NULL).unwrap();
        assert!(gpu.ipc_handle(block).is_ok());
        gpu.sim.expect(Stream::NULL, block, 64, 5).unwrap();
        assert_eq!(gpu.ipc_handle(gpu.pages(1)), Err(Error::INVALID_VALUE));
    });
}

#[test]
fn expected_bytes_are_checked() {
    twins("wrong bytes", |gpu, careful| {
        let block = gpu.mem_alloc(64).unwrap();
        gpu.memset_async(block, 5, if careful { 64 } else { 63 }, Stream::NULL).unwrap();
        gpu.sim.expect(Stream::NULL, block, 64, 5).unwrap();
    });
    stops("needs the `bytes` setting", |gpu| {
        gpu.sim.set("bytes", 0);
        _ = gpu.sim.expect(Stream::NULL, gpu.mem_alloc(64).unwrap(), 64, 0);
    });
}
