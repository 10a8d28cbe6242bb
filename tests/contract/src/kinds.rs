//! The managed and fixed kinds, beside the device kind.

use crate::support::api::refused;
use crate::support::*;

const KINDS: [Kind; 3] = [Kind::Device, Kind::Managed, Kind::Fixed];

#[test]
fn the_host_reads_what_a_stream_wrote_to_managed_memory() {
    for fixed in [0, 1] {
        Setup::on(&[Backend::Managed]).env("VMMPOOL_FIXED", fixed).run(|rig| {
            let stream = rig.stream();
            for size in [100, 3 * MIB] {
                let block = rig.malloc(size, stream);
                rig.cuda.memset_async(block.address, 9, size as usize, stream).unwrap();
                rig.cuda.stream_synchronize(stream).unwrap();
                // SAFETY: managed memory is the host's too, and nothing is working on it.
                let bytes = unsafe {
                    std::slice::from_raw_parts(block.address as *const u8, size as usize)
                };
                assert!(bytes.iter().all(|&byte| byte == 9));
            }
        });
    }
}

#[test]
fn a_device_without_managed_memory_says_so() {
    Setup::on(&[Backend::Managed]).env("CUDASIM_MANAGED", 0).run(|rig| {
        let stream = rig.stream();
        refused(rig.try_malloc(KIB, stream), Status::NOT_SUPPORTED).says(&["managed"]);
        rig.pool.malloc(KIB, stream).unwrap();
    });
}

#[test]
fn a_fixed_block_is_a_whole_driver_allocation() {
    Setup::on(&[Backend::Fixed, Backend::AllFixed, Backend::Sanitize]).run(|rig| {
        let stream = rig.stream();
        rig.churn(100 * MIB, stream);
        for size in [1, 1, 1000, MIB, 40 * MIB, 40 * MIB] {
            let block = rig.malloc(size, stream);
            let (base, length) = rig.cuda.address_range(block.address).unwrap();
            assert!(base == block.address && length as u64 >= size);
            assert!(rig.backend != Backend::Sanitize || length as u64 == size);
            rig.cuda.ipc_handle(block.address).unwrap();
        }
        assert_eq!(rig.sim.calls("cuMemCreate"), 0);
    });
}

#[test]
fn with_the_debug_setting_a_cached_allocation_is_never_too_large() {
    Setup::on(&[Backend::Sanitize]).run(|rig| {
        let stream = rig.stream();
        for size in [1024, 1000, 999, 1001, 4 * MIB, 4 * MIB - 1] {
            let block = rig.malloc(size, stream);
            assert_eq!(rig.cuda.address_range(block.address), Ok((block.address, size as usize)));
            rig.free(block, stream);
        }
    });
}

#[test]
fn a_block_never_comes_from_another_kinds_memory() {
    Setup::on(&[Backend::Pages, Backend::Slabs]).run(|rig| {
        let stream = rig.stream();
        for size in [KIB, PAGE] {
            let blocks = KINDS.map(|kind| {
                let block = rig.try_malloc_ex(size, stream, Options::of(kind)).unwrap();
                assert_eq!(rig.pool.query(block.address).unwrap().kind, kind as u32);
                rig.free(block, stream);
                block
            });
            assert!((0..3).all(|index| !blocks[index].overlaps(blocks[(index + 1) % 3])));
        }
        assert_eq!(rig.held(), rig.sim.counts().held_bytes);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn one_kinds_cache_gives_way_to_another_kind() {
    for setup in [Setup::pages().limit(GIB), Setup::pages().capacity(GIB)] {
        setup.run(|rig| {
            let [one, other] = rig.streams();
            for (first, second) in
                KINDS.into_iter().flat_map(|first| KINDS.map(|second| (first, second)))
            {
                let block = rig.try_malloc_ex(GIB, one, Options::of(first)).unwrap();
                rig.write(block, one);
                refused(rig.try_malloc_ex(1, other, Options::of(second)), Status::OUT_OF_MEMORY);
                rig.free(block, one);
                let block = rig.try_malloc_ex(GIB, other, Options::of(second)).unwrap();
                rig.write(block, other);
                rig.free(block, other);
            }
            assert_eq!(rig.sim.counts().peak_held_bytes, GIB);
        });
    }
}
