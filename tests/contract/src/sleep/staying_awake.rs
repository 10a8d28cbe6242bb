//! The kinds, and pages that are imported. The process imports its own blocks, as another would.

use super::*;

type Handle = [u8; 128];

fn export_block(block: Block) -> Handle {
    type Call = unsafe extern "C" fn(u64, *mut Handle) -> Status;
    let mut handle = [0; 128];
    // SAFETY: the handle is writable.
    assert_eq!(unsafe { export::<Call>("pool_export")(block.address, &mut handle) }.0, 0);
    handle
}

fn import(handle: &Handle) -> Result<Block, Status> {
    type Call = unsafe extern "C" fn(*mut u64, *mut u64, *const Handle, i32) -> Status;
    let (mut address, mut size) = (0, 0);
    // SAFETY: all three are locals.
    match unsafe { export::<Call>("pool_import")(&mut address, &mut size, handle, 0) } {
        Status::SUCCESS => Ok(Block { address, size }),
        status => Err(status),
    }
}

fn close(imported: Block) {
    // SAFETY: it checks its argument.
    let close: extern "C" fn(u64) -> Status = unsafe { export("pool_close_import") };
    assert_eq!(close(imported.address), Status::SUCCESS);
}

#[test]
fn fixed_and_managed_blocks_stay_awake_and_held() {
    for kind in [Kind::Fixed, Kind::Managed] {
        setup().ordinary().label(kind).run(|rig| {
            let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
            let block = rig.try_malloc_ex(2 * MIB, stream, Options::of(kind).in_heap(heap));
            let (awake, held) = (Filled::of(rig, block.unwrap(), stream), rig.held());
            let asleep = Filled::new(rig, heap, 4 * MIB, stream);
            sleep(rig, heap, KEEP);
            assert_eq!((rig.held(), rig.stats().sleeping_bytes), (held, 4 * MIB));
            awake.is_kept(rig, stream);
            wake(rig, heap);
            finish(rig, [awake, asleep]);
        });
    }
}

#[test]
fn where_pages_cannot_be_mapped_everything_stays_awake() {
    Setup::on(&[Backend::Slabs, Backend::AllFixed]).ordinary().bytes().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let (weights, held) = (Filled::new(rig, heap, 2 * MIB, stream), rig.held());
        sleep(rig, heap, DISCARD);
        assert_eq!((rig.held(), rig.stats().sleeping_bytes), (held, 0));
        wake(rig, heap);
        finish(rig, [weights]);
    });
}

#[test]
fn the_network_kind_sleeps_and_comes_back_as_one_handle_of_the_same_sort() {
    Setup::pages().bytes().ordinary().capacity(GIB).run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let options = Options { kind: 3, ..Options::default() }.in_heap(heap);
        let buffer = Filled::of(rig, rig.try_malloc_ex(9 * MIB, stream, options).unwrap(), stream);
        let properties = || {
            let handle = rig.cuda.mem_retain(buffer.block.address).unwrap();
            let properties = rig.cuda.mem_properties(handle).unwrap();
            rig.cuda.mem_release(handle).unwrap();
            format!("{properties:?}")
        };
        let before = properties();
        sleep(rig, heap, KEEP);
        assert_eq!(rig.held(), 0);
        let meanwhile = rig.try_malloc_ex(9 * MIB, stream, options).unwrap();
        rig.write(meanwhile, stream);
        wake(rig, heap);
        assert_eq!((rig.sim.counts().handles, properties()), (2, before));
        rig.free(meanwhile, stream);
        finish(rig, [buffer]);
    });
}

#[test]
fn imported_pages_stay_awake_under_their_neighbours_too() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let [shared, neighbour] = [3, 5].map(|size| Filled::new(rig, heap, size * MIB, stream));
        let imported = import(&export_block(shared.block)).unwrap();
        sleep(rig, heap, KEEP);
        assert_eq!([rig.held(), rig.stats().sleeping_bytes, pinned(rig)], [4 * MIB; 3]);
        Filled { block: imported, ..shared }.is_kept(rig, stream);
        wake(rig, heap);
        neighbour.is_kept(rig, stream);

        // The neighbour falls asleep in two halves.
        sleep(rig, heap, KEEP);
        close(imported);
        eventually("the closed import's pages sleep", || {
            sleep(rig, heap, KEEP);
            rig.held() == 0
        });
        wake(rig, heap);
        finish(rig, [shared, neighbour]);
    });
}

#[test]
fn freeing_a_block_that_is_half_asleep_frees_both_halves() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let [shared, neighbour] = [3, 5].map(|size| Filled::new(rig, heap, size * MIB, stream));
        let imported = import(&export_block(shared.block)).unwrap();
        sleep(rig, heap, KEEP);
        rig.free(neighbour.block, stream);
        audit(rig);
        assert_eq!((rig.stats().free_bytes, rig.stats().sleeping_bytes, pinned(rig)), (MIB, 0, 0));
        wake(rig, heap);
        assert_eq!(rig.held(), 4 * MIB);
        close(imported);
        shared.is_kept(rig, stream);
    });
}

#[test]
fn a_sleeping_block_cannot_be_imported_until_its_wake() {
    setup().ordinary().run(|rig| {
        let ([heap], stream) = (rig.heaps(["weights"]), rig.stream());
        let weights = Filled::new(rig, heap, 3 * MIB, stream);
        let handle = export_block(weights.block);
        sleep(rig, heap, KEEP);
        assert_eq!((rig.held(), import(&handle)), (0, Err(NOT_NOW)));
        rig.pool.last_failure().says(&["asleep"]);
        wake(rig, heap);
        Filled { block: import(&handle).unwrap(), ..weights }.is_kept(rig, stream);
    });
}
