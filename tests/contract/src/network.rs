//! The network kind: one handle for each block, as able as the driver allows, and never moved.

use crate::support::api::refused;
use crate::support::*;

fn network() -> Setup {
    Setup::on(&[Backend::Network])
}

/// Whether the handle under a block is exportable and RDMA-capable. `None` for a plain allocation.
fn abilities(rig: &Rig, block: Block) -> Option<(bool, bool)> {
    if rig.cuda.ipc_handle(block.address).is_ok() {
        return None;
    }
    let [first, last] = [block.address, block.end() - 1].map(|at| rig.cuda.mem_retain(at).unwrap());
    assert_eq!(first, last, "the block has several handles");
    let properties = rig.cuda.mem_properties(first).unwrap();
    [first, last].into_iter().for_each(|handle| rig.cuda.mem_release(handle).unwrap());
    Some((properties.handle_types == 1, properties.flags[1] == 1))
}

#[test]
fn each_block_is_one_able_handle_at_the_recommended_granularity() {
    for granularity in [2 * MIB, 16 * MIB] {
        network().env("CUDASIM_RECOMMENDED_GRANULARITY", granularity).run(|rig| {
            let (stream, mut held) = (rig.stream(), 0);
            let blocks = [1, 1, 3 * MIB, 16 * MIB, GIB + 1].map(|size| rig.malloc(size, stream));
            for block in blocks {
                let whole = block.size.next_multiple_of(granularity);
                assert_eq!(
                    rig.cuda.address_range(block.address),
                    Ok((block.address, whole as usize))
                );
                assert_eq!(block.address % granularity, 0);
                assert_eq!(abilities(rig, block), Some((true, true)));
                assert_eq!(rig.pool.query(block.address).unwrap().kind, Kind::Network as u32);
                held += whole;
            }
            let counts = rig.sim.counts();
            assert_eq!((counts.handles, counts.mappings, counts.held_bytes), (5, 5, held));
            assert_eq!(rig.held(), held);
            rig.free(rig.try_malloc_ex(1, stream, rig.options().aligned(GIB)).unwrap(), stream);
            rig.free_all(blocks, stream);
            rig.assert_nothing_leaks();
            assert_eq!(rig.sim.counts().reservations, 0);
        });
    }
}

#[test]
fn a_freed_block_is_cached_whole_and_never_cut() {
    network().env("CUDASIM_RECOMMENDED_GRANULARITY", 16 * MIB).run(|rig| {
        let stream = rig.stream();
        let blocks = [KIB, 100 * MIB].map(|size| rig.churn(size, stream));
        rig.sim.reset_counts();
        for block in blocks {
            assert_eq!(rig.churn(block.size, stream), block);
        }
        assert_eq!(rig.sim.counts().memory_calls, 0);
        assert!(!rig.malloc(20 * MIB, stream).overlaps(blocks[1]));
    });
}

#[test]
fn its_idle_pages_are_released_to_make_room_and_never_mapped_elsewhere() {
    network().capacity(8 * PAGE).env("VMMPOOL_REMAP", "always").bytes().run(|rig| {
        let stream = rig.stream();
        let live = rig.fragment(8, PAGE, stream);
        for kind in [Kind::Network, Kind::Device, Kind::Network] {
            let block = rig.try_malloc_ex(4 * PAGE, stream, Options::of(kind)).unwrap();
            rig.write(block, stream);
            assert!(kind == Kind::Device || abilities(rig, block) == Some((true, true)));
            rig.free(block, stream);
        }
        assert_eq!(rig.stats().moves, 0);
        assert_eq!(rig.sim.calls("cuMemMap"), rig.sim.calls("cuMemCreate"));
        live.into_iter().for_each(|block| rig.expect(block, 1, stream));
    });
}

#[test]
fn what_the_driver_refuses_is_found_out_once_and_done_without() {
    for (name, value, expected) in [
        ("CUDASIM_RDMA", 0, Some((true, false))),
        ("CUDASIM_RDMA_VMM", 0, Some((true, false))),
        ("CUDASIM_RDMA_FAILS", 1, Some((true, false))),
        ("CUDASIM_POSIX_FD", 0, Some((false, true))),
        ("CUDASIM_POSIX_FD_FAILS", 1, Some((false, true))),
        ("CUDASIM_FAIL", 0, None),
        ("CUDASIM_VMM", 0, None),
        ("CUDASIM_MAX_RESERVATION", 0, None),
    ] {
        let value = match name {
            "CUDASIM_FAIL" => "cuMemSetAccess:1:999:1000".into(),
            _ => value.to_string(),
        };
        network().ordinary().env(name, value).run(|rig| {
            let first = rig.malloc(3 * MIB, Stream::NULL);
            assert_eq!(abilities(rig, first), expected);
            rig.free(first, Stream::NULL);
            rig.assert_nothing_leaks();
            assert_eq!(rig.sim.counts().reservations, 0);
            rig.sim.reset_counts();
            assert_eq!(abilities(rig, rig.malloc(3 * MIB, Stream::NULL)), expected);
            assert_eq!(rig.sim.calls("cuMemCreate"), u64::from(expected.is_some()));
        });
    }
}

#[test]
fn a_plain_allocation_serves_only_for_as_long_as_addresses_are_refused() {
    network().ordinary().run(|rig| {
        for has_addresses in [false, true, false, true] {
            rig.sim.set("max_reservation", if has_addresses { FOREVER } else { 0 });
            let block = rig.malloc(3 * MIB, Stream::NULL);
            assert_eq!(abilities(rig, block), has_addresses.then_some((true, true)));
        }
    });
}

#[test]
fn a_full_device_is_not_taken_for_one_that_lacks_rdma() {
    network().capacity(4 * PAGE).run(|rig| {
        let stream = rig.stream();
        let all = rig.pool.malloc(4 * PAGE, stream).unwrap();
        refused(rig.try_malloc(MIB, stream), Status::OUT_OF_MEMORY);
        rig.pool.free(all, stream).unwrap();
        assert_eq!(abilities(rig, rig.malloc(4 * PAGE, stream)), Some((true, true)));
    });
}

#[test]
fn it_passes_between_heaps_where_it_lies() {
    network().run(|rig| {
        let (stream, [giver, taker]) = (rig.stream(), rig.heaps(["giver", "taker"]));
        let block = rig.churn_in(giver, PAGE, stream);
        rig.sim.reset_counts();
        assert_eq!(rig.malloc_in(taker, PAGE, stream), block);
        assert_eq!(rig.sim.counts().memory_calls, 0);
        let books = |heap| (rig.heap_stats(heap).held_bytes, rig.heap_stats(heap).reserved_bytes);
        assert_eq!([giver, taker].map(books), [(0, 0), (PAGE, PAGE)]);
        rig.free(block, stream);
        rig.assert_nothing_leaks();
        assert_eq!(books(taker), (0, 0));
    });
}

#[test]
fn limits_count_the_whole_handle_from_the_first_one_on() {
    network().limit(40 * MIB).env("CUDASIM_RECOMMENDED_GRANULARITY", 16 * MIB).run(|rig| {
        let (stream, [heap]) = (rig.stream(), rig.heaps(["small"]));
        let other = rig.try_malloc_ex(30 * MIB, stream, Options::of(Kind::Fixed)).unwrap();
        refused(rig.try_malloc(KIB, stream), Status::OUT_OF_MEMORY);
        rig.free(other, stream);
        let blocks = rig.malloc_many(2, KIB, stream);
        refused(rig.try_malloc(KIB, stream), Status::OUT_OF_MEMORY);
        rig.free_all(blocks, stream);
        rig.pool.heap_set_limit(heap, 15 * MIB).unwrap();
        refused(rig.try_malloc_in(heap, KIB, stream), Status::OUT_OF_MEMORY);
        rig.malloc(32 * MIB, stream);
        assert_eq!(rig.sim.counts().peak_held_bytes, 32 * MIB);
    });
}

#[test]
fn peers_reach_it_whenever_they_were_enabled() {
    network().devices(2).run(|rig| {
        let (stream, peer) = (rig.stream(), rig.with_device(1, || rig.plain_stream()));
        let before = rig.malloc(MIB, stream);
        rig.pool.enable_peer(0, 1).unwrap();
        let after = rig.malloc(MIB, stream);
        rig.order(peer, stream);
        [before, after].into_iter().for_each(|block| rig.write(block, peer));
    });
}

#[test]
fn a_reset_releases_its_handles_and_a_late_free_is_refused() {
    network().ordinary().run(|rig| {
        let old = rig.malloc(PAGE, Stream::NULL);
        rig.churn(2 * PAGE, Stream::NULL);
        rig.cuda.primary_reset(0).unwrap();
        rig.cuda.use_device(0).unwrap();
        let new = rig.malloc(PAGE, Stream::NULL);
        assert_eq!((rig.held(), rig.sim.counts().held_bytes), (PAGE, PAGE));
        assert_eq!(abilities(rig, new), Some((true, true)));
        refused(rig.pool.free(old.address, Stream::NULL), Status::INVALID_POINTER);
        rig.free(new, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}
