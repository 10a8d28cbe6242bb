//! What the pool holds of the driver: reservations, slabs, and the peers that may use them.

use crate::support::api::refused;
use crate::support::*;

#[test]
fn a_refused_reservation_is_halved_and_no_more() {
    Setup::pages().env("CUDASIM_MAX_RESERVATION", 8 * GIB).run(|rig| {
        rig.malloc(PAGE, rig.stream());
        let reserved = rig.stats().reserved_bytes;
        assert!(4 * GIB - PAGE < reserved && reserved <= 8 * GIB, "{reserved}");
        assert!(reserved.is_multiple_of(SMALL_PAGE) && rig.sim.calls("cuMemAddressReserve") <= 10);
    });
}

#[test]
fn a_slab_is_counted_as_the_driver_rounds_it() {
    Setup::on(&[Backend::Sanitize]).ordinary().run(|rig| {
        for size in [1, 513, MIB - 1, MIB, MIB + 1, 2 * MIB + 1] {
            rig.malloc(size, Stream::NULL);
            assert_eq!(rig.held(), rig.sim.counts().held_bytes, "{size}");
        }
    });
}

#[test]
fn a_slab_is_padded_only_if_the_driver_misaligns_it() {
    Setup::on(&[Backend::Sanitize]).ordinary().run(|rig| {
        // The stand-in aligns a small allocation to 512 bytes and a large one to 2 MiB.
        let blocks = [(KIB, 65 * KIB), (2 * MIB, 2 * MIB)].map(|(size, length)| {
            let aligned = rig.options().aligned(64 * KIB);
            let block = rig.try_malloc_ex(size, Stream::NULL, aligned).unwrap();
            rig.write(block, Stream::NULL);
            assert_eq!(rig.cuda.address_range(block.address).unwrap().1 as u64, length);
            block
        });
        assert_eq!(rig.sim.counts().allocations, 2);
        rig.free_all(blocks, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}

/// A program's own `cudaDeviceEnablePeerAccess` fails if the pool got there first.
#[test]
fn peer_access_is_left_to_the_program_until_a_slab_needs_it() {
    Setup::on(&[Backend::Pages, Backend::Managed]).devices(2).run(|rig| {
        let stream = rig.stream();
        rig.malloc(PAGE, stream);
        rig.pool.enable_peer(0, 1).unwrap();
        rig.malloc(2 * PAGE, stream);
        assert_eq!(rig.sim.calls("cuCtxEnablePeerAccess"), 0);
    });
}

#[test]
fn a_peer_reaches_slabs_from_before_and_after_it_was_enabled() {
    for before in [false, true] {
        Setup::on(&[Backend::Fixed]).devices(2).label(before).run(|rig| {
            let older = before.then(|| rig.malloc_sync(PAGE));
            rig.pool.enable_peer(0, 1).unwrap();
            let block = older.unwrap_or_else(|| rig.malloc_sync(PAGE));
            rig.write(block, rig.with_device(1, || rig.stream()));
        });
    }
}

#[test]
fn a_new_peer_is_granted_each_run_of_pages_in_one_call() {
    let setup = Setup::pages().even_pages().ordinary().devices(2);
    setup.env("VMMPOOL_RESERVATION_SIZE", 4 * PAGE).run(|rig| {
        // Two adjacent reservations, the first with a hole in it.
        let mut blocks = [1, 1, 2, 4].map(|pages| rig.malloc_sync(pages * PAGE)).to_vec();
        assert_eq!(blocks[2].end(), blocks[3].address);
        rig.free(blocks.remove(1), Stream::NULL);
        rig.trim();
        rig.sim.reset_counts();
        for _ in 0..2 {
            rig.pool.enable_peer(0, 1).unwrap();
        }
        assert_eq!(rig.sim.calls("cuMemSetAccess"), 3);
        let peer = rig.with_device(1, || rig.stream());
        blocks.into_iter().for_each(|block| rig.write(block, peer));
    });
}

#[test]
fn a_peer_whose_grant_failed_is_granted_at_the_next_try() {
    Setup::pages().devices(2).run(|rig| {
        let block = rig.malloc_sync(PAGE);
        rig.sim.fail("cuMemSetAccess", 1, FOREVER, Error::UNKNOWN);
        refused(rig.pool.enable_peer(0, 1), Status::DRIVER);
        rig.sim.clear_failures();
        rig.pool.enable_peer(0, 1).unwrap();
        rig.write(block, rig.with_device(1, || rig.stream()));
    });
}

#[test]
fn a_reset_gives_back_pages_views_slabs_and_addresses() {
    Setup::pages().capacity(17 * PAGE).run(|rig| {
        let stream = rig.stream();
        rig.try_malloc_ex(PAGE, stream, Options::of(Kind::Fixed)).unwrap();
        rig.fragment(8, 2 * PAGE, stream);
        rig.malloc(8 * PAGE, stream);
        assert!(rig.stats().moves > 0);
        rig.cuda.primary_reset(0).unwrap();
        rig.cuda.use_device(0).unwrap();
        rig.assert_nothing_leaks();
        assert_eq!((rig.stats().reserved_bytes, rig.sim.counts().reserved_bytes), (0, 0));
    });
}

#[test]
fn the_pool_remembers_which_device_is_the_peer() {
    Setup::pages().devices(3).run(|rig| {
        let peer = rig.with_device(2, || rig.plain_stream());
        rig.pool.enable_peer(0, 2).unwrap();
        let block = rig.malloc_sync(PAGE);
        rig.write(block, peer);
        rig.pool.free_sync(block.address).unwrap();
        assert!(!rig.is_busy(peer));
    });
}

#[test]
fn a_peer_enabled_again_after_its_reset_reaches_older_slabs() {
    Setup::all().ordinary().devices(2).run(|rig| {
        rig.pool.enable_peer(0, 1).unwrap();
        let block = rig.malloc_sync(PAGE);
        rig.cuda.primary_reset(1).unwrap();
        rig.pool.enable_peer(0, 1).unwrap();
        rig.write(block, rig.with_device(1, || rig.stream()));
    });
}

#[test]
fn pages_serve_again_after_a_trim_once_the_driver_has_addresses() {
    Setup::on(&[Backend::NoAddresses]).run(|rig| {
        let stream = rig.stream();
        rig.churn(KIB, stream);
        rig.sim.set("max_reservation", FOREVER);
        rig.trim();
        rig.malloc(4 * PAGE, stream);
        assert!(rig.sim.counts().handles > 0 && rig.sim.counts().allocations == 0);
    });
}

#[test]
fn alignment_costs_addresses_and_no_memory() {
    Setup::pages().limit(256 * MIB).run(|rig| {
        let stream = rig.stream();
        for (size, alignment) in [(256 * MIB, 4 * KIB), (MIB, 512 * MIB)] {
            let block = rig.try_malloc_ex(size, stream, rig.options().aligned(alignment)).unwrap();
            rig.write(block, stream);
            assert!(rig.held() <= size + 2 * PAGE);
            rig.free(block, stream);
            rig.assert_nothing_leaks();
        }
    });
}

#[test]
fn after_a_reset_only_a_reservation_whose_unmap_fails_is_abandoned() {
    Setup::pages().ordinary().env("VMMPOOL_RESERVATION_SIZE", PAGE).run(|rig| {
        rig.malloc_many(3, PAGE, Stream::NULL);
        rig.cuda.primary_reset(0).unwrap();
        rig.sim.fail("cuMemUnmap", 2, 1, Error::UNKNOWN);
        rig.trim();
        assert_eq!(rig.sim.counts().reservations, 1);
    });
}

#[test]
fn the_peak_of_pages_outlasts_them() {
    Setup::pages().even_pages().run(|rig| {
        rig.churn(3 * PAGE, rig.stream());
        rig.trim();
        assert_eq!((rig.stats().pages, rig.stats().peak_pages), (0, 3));
    });
}
