//! What sharing costs in threads, descriptors, mappings and memory.

use std::os::fd::AsRawFd;

use super::*;

fn threads() -> usize {
    std::fs::read_dir("/proc/self/task").unwrap().count()
}

fn limit_descriptors(most: u64) {
    let mut limit = libc::rlimit { rlim_cur: 0, rlim_max: 0 };
    // SAFETY: `limit` is valid for both calls.
    unsafe {
        libc::getrlimit(libc::RLIMIT_NOFILE, &mut limit);
        limit.rlim_cur = most;
        assert_eq!(libc::setrlimit(libc::RLIMIT_NOFILE, &limit), 0);
    }
}

fn leave_descriptors(spare: usize) {
    limit_descriptors(1024);
    let free: Vec<_> = (0..=spare).map(|_| std::fs::File::open("/dev/null").unwrap()).collect();
    limit_descriptors(free[spare].as_raw_fd() as u64);
}

#[test]
fn there_is_no_thread_and_no_socket_before_the_first_export_and_one_of_each_after() {
    routes().run(|rig| {
        let before = (threads(), descriptors().len());
        let blocks = rig.malloc_many(50, 3 * MIB, Stream::NULL);
        rig.churn(PAGE, Stream::NULL);
        rig.trim();
        assert_eq!((threads(), descriptors().len()), before);
        blocks.iter().for_each(|block| _ = rig.pool.export(block.address).unwrap());
        assert_eq!((threads(), descriptors().len()), (before.0 + 1, before.1 + 1));
    });
}

#[test]
fn a_thousand_small_blocks_cost_a_few_mappings_and_one_socket() {
    on(&[Backend::Pages, Backend::Slabs]).devices(2).run(|rig| {
        let peer = Peer::start();
        let before = (threads(), descriptors().len());
        rig.pool.enable_peer(0, 1).unwrap();
        let import = |index| rig.import(peer.offer(5000, index as u8).1).unwrap();
        let imports: Vec<_> = (0..1000).map(import).collect();
        assert_eq!((threads(), descriptors().len()), (before.0, before.1 + 1));
        let calls = rig.sim.counts().memory_calls + rig.sim.transfers().ipc_opens;
        assert!(calls <= 50, "{calls}");
        for (index, imported) in imports.into_iter().enumerate() {
            rig.expect(imported, index as u8, Stream::NULL);
            rig.close(imported);
        }
        rig.assert_no_import_is_left();
        assert_eq!(descriptors().len(), before.1);
    });
}

#[test]
fn a_block_of_more_pages_than_either_side_has_descriptors_is_shared() {
    small_pages().run(|rig| {
        let peer = Peer::start();
        let (_, handle) = peer.offer(MANY_PAGES, 1);
        peer.run(|_| leave_descriptors(40));
        leave_descriptors(40);
        rig.expect(rig.import(handle).unwrap(), 1, Stream::NULL);
    });
}

#[test]
fn ten_thousand_blocks_in_turn_keep_memory_and_descriptors_flat() {
    Setup::pages().ordinary().run(|rig| {
        limit_descriptors(1024);
        let peer = Peer::start();
        let sample = |rig: &Rig| {
            let counts = rig.sim.counts();
            let addresses = counts.reserved_bytes + rig.sim.transfers().imported_bytes;
            (host_bytes(), [rig.held(), addresses, descriptors().len() as u64])
        };
        let (mut samples, mut last) = (Vec::new(), Block { address: 0, size: 0 });
        for index in 1..=10_000 {
            let (block, handle) = rig.offer([KIB, 600 * KIB, 3 * MIB, 5 * KIB][index % 4], 1);
            // Every hundredth time nothing stays imported, so the connection is made anew.
            last = peer.run(move |rig| {
                let is_closed_first = index % 100 == 1;
                is_closed_first.then(|| rig.close(last));
                let next = rig.import(handle).unwrap();
                (!is_closed_first).then(|| rig.close(last));
                next
            });
            rig.free(block, Stream::NULL);
            rig.cuda.synchronize().unwrap();
            if index == 2000 || index == 10_000 {
                samples.push([sample(rig), peer.run(sample)]);
            }
        }
        for (early, late) in samples[0].into_iter().zip(samples[1]) {
            // A leak of one smallest allocation for each block would be 256 kB.
            assert!(late.0 < early.0 + 64 * KIB && late.1 == early.1, "{early:?} {late:?}");
        }
        peer.close(last);
        rig.assert_nothing_leaks();
    });
}

#[test]
fn an_importer_that_is_out_of_descriptors_says_so_and_keeps_nothing() {
    small_pages().run(|rig| {
        let peer = Peer::start();
        let (block, handle) = peer.offer(MANY_PAGES, 1);
        let before = descriptors().len();
        for spare in [0, 1, 10] {
            leave_descriptors(spare);
            refused(rig.import(handle), Status::SHARING).says(&["open files"]);
            limit_descriptors(1024);
            rig.assert_no_import_is_left();
            assert_eq!(descriptors().len(), before);
        }
        rig.close(rig.import(handle).unwrap());
        assert_eq!(peer.free_and_trim(block), 0);
    });
}

#[test]
fn an_exporter_that_is_out_of_descriptors_says_so_and_recovers() {
    small_pages().run(|rig| {
        let (peer, block) = (Peer::start(), rig.malloc(MANY_PAGES, Stream::NULL));
        leave_descriptors(0);
        refused(rig.pool.export(block.address), Status::SHARING).says(&["open files"]);
        leave_descriptors(10);
        let handle = rig.pool.export(block.address).unwrap();
        let listening = sockets();
        refused(peer.import(handle), Status::DRIVER).says(&["exporting process", "cuMemExport"]);
        eventually("the connection closes", || sockets() == listening);

        // With no room even for the connection, the importer waits its turn.
        leave_descriptors(0);
        std::thread::scope(|scope| {
            let importer = scope.spawn(|| peer.import(handle));
            std::thread::sleep(std::time::Duration::from_millis(50));
            assert!(!importer.is_finished());
            limit_descriptors(1024);
            peer.close(importer.join().unwrap().unwrap());
        });
        rig.free(block, Stream::NULL);
        rig.assert_nothing_leaks();
    });
}
