//! Each sort of block reaches another process, or is refused with its cause.

use super::*;

#[test]
fn both_sides_see_each_others_bytes_and_nothing_is_copied_or_moved() {
    let shareable = Backend::ALL.iter().copied().filter(|&each| each != Backend::Managed);
    on(&shareable.chain([Backend::Network]).collect::<Vec<_>>()).run(|rig| {
        let peer = Peer::start();
        let blocks = [1, 1000, 3 * MIB + 1, 50 * MIB].map(|size| rig.malloc(size, Stream::NULL));
        let before = rig.stats();
        rig.sim.reset_counts();
        for (block, value) in blocks.into_iter().zip(1..) {
            rig.mark(block, value, Stream::NULL);
            let theirs = peer.import(rig.pool.export(block.address).unwrap()).unwrap();
            assert_eq!((theirs.size, theirs.address % 512), (block.size, 0));
            peer.expect(theirs, value);
            peer.run(move |rig| rig.mark(theirs, value + 100, Stream::NULL));
            rig.expect(block, value + 100, Stream::NULL);
            rig.mark(block, value + 200, Stream::NULL);
            peer.expect(theirs, value + 200);
            assert_eq!(peer.run(|rig| (rig.held(), rig.stats().live_allocations)), (0, 0));
            peer.close(theirs);
        }
        assert_eq!((rig.sim.counts().memory_calls, rig.sim.counts().stalls), (0, 0));
        assert_eq!((rig.held(), rig.stats().used_bytes), (before.held_bytes, before.used_bytes));
        peer.run(Rig::assert_no_import_is_left);
        rig.free_all(blocks, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn the_pages_of_many_batches_arrive_in_their_order() {
    small_pages().run(|rig| {
        let peer = Peer::start();
        rig.malloc(3 * MIB, Stream::NULL);
        let (block, handle) = rig.offer(MANY_PAGES, 0);
        let piece = |of: Block, index: u8| Block {
            address: of.address + u64::from(index) * MIB,
            size: MIB,
        };
        (0..200).for_each(|index| rig.mark(piece(block, index), index, Stream::NULL));
        let theirs = peer.import(handle).unwrap();
        assert!(rig.sim.transfers().exports >= 100);
        peer.run(move |rig| {
            (0..200).for_each(|index| rig.expect(piece(theirs, index), index, Stream::NULL))
        });
        peer.close(theirs);
        peer.run(Rig::assert_no_import_is_left);
    });
}

#[test]
fn a_block_in_a_view_is_shared_and_keeps_its_bytes_at_home_after_its_free() {
    pages().capacity(16 * PAGE).run(|rig| {
        let peer = Peer::start();
        let live = rig.fragment(8, 2 * PAGE, Stream::NULL);
        let (large, handle) = rig.offer(8 * PAGE, 2);
        assert!(rig.stats().moves > 0);
        let theirs = peer.import(handle).unwrap();
        peer.expect(theirs, 2);
        peer.run(move |rig| rig.mark(theirs, 3, Stream::NULL));
        rig.expect(large, 3, Stream::NULL);
        live.iter().for_each(|&block| rig.expect(block, 1, Stream::NULL));

        rig.free(large, Stream::NULL);
        assert_eq!(rig.held_after_trim(), 16 * PAGE);
        refused(rig.try_malloc(2 * MIB, Stream::NULL), Status::OUT_OF_MEMORY);
        peer.close(theirs);
        rig.churn(8 * PAGE, Stream::NULL);
        rig.free_all(live, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn what_is_no_live_block_is_not_exported_and_managed_memory_says_why() {
    routes().run(|rig| {
        let live = rig.malloc(MIB, Stream::NULL);
        let freed = rig.churn(MIB, Stream::NULL);
        for address in [live.address + 512, freed.address, rig.cuda.mem_alloc(512).unwrap()] {
            refused(rig.pool.export(address), Status::INVALID_POINTER);
        }
        let managed = rig.try_malloc_ex(MIB, Stream::NULL, Options::of(Kind::Managed)).unwrap();
        refused(rig.pool.export(managed.address), Status::NOT_SUPPORTED).says(&["managed"]);
    });
}

#[test]
fn null_is_shared_as_null_with_no_driver() {
    Setup::pages().cold().run(|rig| {
        let before = sockets();
        assert_eq!(rig.import(rig.pool.export(0).unwrap()), Ok(Block { address: 0, size: 0 }));
        rig.pool.close_import(0).unwrap();
        refused(rig.pool.export(512), Status::INVALID_POINTER);
        refused(rig.pool.close_import(512), Status::INVALID_POINTER);
        refused(rig.pool.import(None, 0), Status::INVALID_ARGUMENT);
        assert_eq!((rig.sim.calls("*"), sockets()), (0, before));
    });
}

#[test]
fn an_import_is_no_block_and_a_block_is_no_import() {
    routes().run(|rig| {
        let peer = Peer::start();
        let (_, handle) = peer.offer(MIB, 1);
        for device in [-1, 1] {
            refused(rig.pool.import(Some(&handle), device), Status::NO_DEVICE);
        }
        let (own, imported) = (rig.malloc(MIB, Stream::NULL), rig.import(handle).unwrap());
        refused(rig.pool.free(imported.address, Stream::NULL), Status::INVALID_POINTER);
        refused(rig.pool.export(imported.address), Status::INVALID_POINTER);
        for address in [own.address, imported.address + 512] {
            refused(rig.pool.close_import(address), Status::INVALID_POINTER);
        }
        rig.expect(imported, 1, Stream::NULL);
        rig.close(imported);
        refused(rig.pool.close_import(imported.address), Status::INVALID_POINTER);
    });
}

#[test]
fn where_pages_have_no_descriptors_the_pool_serves_and_names_the_fixed_kind() {
    for (name, value) in [("CUDASIM_POSIX_FD", 0), ("CUDASIM_POSIX_FD_FAILS", 1)] {
        pages().even_pages().env(name, value).run(|rig| {
            let block = rig.malloc(PAGE, Stream::NULL);
            rig.sim.reset_counts();
            rig.malloc(3 * PAGE, Stream::NULL);
            assert_eq!(rig.sim.calls("cuMemCreate"), 3, "the driver was probed again");
            refused(rig.pool.export(block.address), Status::NOT_SUPPORTED).says(&["fixed"]);

            let peer = Peer::start();
            let fixed = rig.try_malloc_ex(MIB, Stream::NULL, Options::of(Kind::Fixed)).unwrap();
            rig.mark(fixed, 1, Stream::NULL);
            peer.expect(peer.import(rig.pool.export(fixed.address).unwrap()).unwrap(), 1);
        });
    }
}

#[test]
fn a_process_can_import_its_own_pages() {
    on(&[Backend::Pages, Backend::Network]).run(|rig| {
        let (block, handle) = rig.offer(3 * MIB, 1);
        let again = rig.import(handle).unwrap();
        rig.free(block, Stream::NULL);
        rig.expect(again, 1, Stream::NULL);
        rig.close(again);
        rig.assert_nothing_leaks();
    });
}

/// As a container's profile does, for this thread and those that it starts.
fn forbid_pidfd_getfd() {
    use libc::{BPF_ABS, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W};
    let rule = |code: u32, skipped_if_not, k| libc::sock_filter {
        code: code as u16,
        jt: 0,
        jf: skipped_if_not,
        k,
    };
    let mut rules = [
        rule(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        rule(BPF_JMP | BPF_JEQ, 1, libc::SYS_pidfd_getfd as u32),
        rule(BPF_RET, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        rule(BPF_RET, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let program = libc::sock_fprog { len: rules.len() as u16, filter: rules.as_mut_ptr() };
    // SAFETY: the program outlives the call that copies it, and the last call names no process.
    unsafe {
        assert_eq!(libc::prctl(libc::PR_SET_NO_NEW_PRIVS, 1u64, 0u64, 0u64, 0u64), 0);
        assert_eq!(libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER, &program), 0);
        assert_eq!(libc::syscall(libc::SYS_pidfd_getfd, -1, 0, 0), -1);
    }
    assert_eq!(std::io::Error::last_os_error().raw_os_error(), Some(libc::EPERM));
}

#[test]
fn unrelated_processes_share_where_pidfd_getfd_is_forbidden() {
    routes().run(|rig| {
        forbid_pidfd_getfd();
        let peer = Peer::start_unrelated();
        assert_eq!(peer.run(|_| std::process::id()) as i32, peer.run(|_| session()));
        peer.expect(peer.import(rig.offer(30 * MIB, 1).1).unwrap(), 1);
        rig.expect(rig.import(peer.offer(30 * MIB, 2).1).unwrap(), 2, Stream::NULL);
    });
}

fn session() -> i32 {
    // SAFETY: it takes a number.
    unsafe { libc::getsid(0) }
}
