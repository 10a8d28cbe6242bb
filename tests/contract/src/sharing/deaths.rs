//! Either side is killed, stopped, forked or ended, and the other goes on.

use std::process::Command;
use std::time::{Duration, Instant};

use super::*;

/// The driver calls of an import and its close, in order.
fn importers_calls(rig: &Rig) -> &'static [&'static str] {
    match rig.backend {
        Backend::Fixed => &["cuIpcOpenMemHandle", "cuCtxSynchronize", "cuIpcCloseMemHandle"],
        _ => &[
            "cuMemAddressReserve",
            "cuMemImportFromShareableHandle",
            "cuMemMap",
            "cuMemRelease",
            "cuMemSetAccess",
            "cuCtxSynchronize",
            "cuMemUnmap",
            "cuMemAddressFree",
        ],
    }
}

fn exporters_call(rig: &Rig) -> &'static str {
    if rig.backend == Backend::Fixed { "cuIpcGetMemHandle" } else { "cuMemExportToShareableHandle" }
}

fn both_routes() -> Setup {
    on(&[Backend::Pages, Backend::Fixed]).env("VMMPOOL_PAGE_SIZE", SMALL_PAGE)
}

/// More than one batch.
const SIZE: u64 = 40 * SMALL_PAGE;

#[test]
fn an_importer_that_is_killed_at_any_point_leaves_no_page_and_no_descriptor() {
    both_routes().run(|rig| {
        // From its first export on, the stand-in has a descriptor of its own.
        let (first, handle) = rig.offer(KIB, 1);
        let (listening, peer) = (sockets(), Peer::start());
        peer.close(peer.import(handle).unwrap());
        rig.free(first, Stream::NULL);
        drop(peer);
        eventually("the connection closes", || sockets() == listening);
        let before = descriptors().len();

        // After the importer's own calls comes the exporter's, whose answer then has nowhere to go.
        for point in 0..=importers_calls(rig).len() {
            let (peer, (block, handle)) = (Peer::start(), rig.offer(SIZE, 1));
            let is_here = point == importers_calls(rig).len();
            rig.sim.hold(exporters_call(rig), is_here.into());
            peer.run(move |rig| {
                let held = importers_calls(rig).get(point);
                held.inspect(|call| rig.sim.hold(call, 1));
                std::thread::spawn(move || rig.close(rig.import(handle).unwrap()));
                assert!(held.is_none_or(|call| rig.sim.wait_held(call, PATIENCE)));
            });
            assert!(!is_here || rig.sim.wait_held(exporters_call(rig), PATIENCE));
            rig.free(block, Stream::NULL);
            assert!(is_here || rig.held_after_trim() >= SIZE);
            drop(peer);
            rig.sim.release(exporters_call(rig));
            eventually("the lease ends", || sockets() == listening && rig.held_after_trim() == 0);
            assert_eq!(descriptors().len(), before);
        }
        rig.assert_nothing_leaks();
    });
}

#[test]
fn an_exporter_that_is_killed_at_any_point_gives_an_error_or_valid_memory() {
    both_routes().run(|rig| {
        let before = descriptors().len();
        for point in 0..=importers_calls(rig).len() {
            let mut peer = Peer::start();
            let (_, handle) = peer.offer(SIZE, 1);
            let held = importers_calls(rig).get(point);
            match held {
                Some(call) => rig.sim.hold(call, 1),
                None => peer.run(|rig| rig.sim.hold(exporters_call(rig), 1)),
            }
            let importer = std::thread::spawn(move || {
                rig.cuda.use_device(0).unwrap();
                let imported = rig.import(handle)?;
                rig.expect(imported, 1, Stream::NULL);
                rig.pool.close_import(imported.address)
            });
            assert!(match held {
                Some(call) => rig.sim.wait_held(call, PATIENCE),
                None => peer.run(|rig| rig.sim.wait_held(exporters_call(rig), PATIENCE)),
            });
            peer.kill();
            held.inspect(|call| rig.sim.release(call));
            let has_everything = if rig.backend == Backend::Fixed { 1 } else { 4 };
            match importer.join().unwrap() {
                outcome if held.is_some() && point >= has_everything => outcome.unwrap(),
                outcome => refused(outcome, Status::SHARING).says(&["has ended"]),
            }
            refused(rig.import(handle), Status::SHARING).says(&["has ended"]);
            drop(peer);
            rig.assert_no_import_is_left();
            assert_eq!(descriptors().len(), before);
        }
    });
}

#[test]
fn an_import_outlives_its_exporter() {
    routes().run(|rig| {
        let mut peer = Peer::start();
        let (_, handle) = peer.offer(PAGE, 1);
        let imported = rig.import(handle).unwrap();
        peer.kill();
        refused(rig.import(handle), Status::SHARING).says(&["has ended"]);
        rig.expect(imported, 1, Stream::NULL);
        rig.mark(imported, 2, Stream::NULL);
        rig.expect(imported, 2, Stream::NULL);
        rig.close(imported);
        rig.assert_no_import_is_left();
    });
}

#[test]
fn a_stopped_exporter_is_an_error_in_the_stated_time_and_loses_no_close() {
    pages().run(|rig| {
        let (peer, healthy) = (Peer::start(), Peer::start());
        let offers: Vec<_> = (0..1000).map(|_| peer.offer(KIB, 1)).collect();
        let imports: Vec<_> = offers.iter().map(|each| rig.import(each.1).unwrap()).collect();
        let (lasting, late) = (rig.import(peer.offer(KIB, 2).1).unwrap(), peer.offer(KIB, 3).1);
        peer.stop();

        let start = Instant::now();
        let waiting = std::thread::spawn(move || rig.import(offers[0].1).map_err(|e| (e, offers)));
        rig.close(rig.import(healthy.offer(KIB, 4).1).unwrap());
        assert!(!waiting.is_finished());
        let (failure, offers) = waiting.join().unwrap().unwrap_err();
        failure.says(&["not answered", "10s"]);
        assert!(start.elapsed() >= Duration::from_secs(10));
        // More than the socket has room for.
        imports.into_iter().for_each(|imported| rig.close(imported));
        assert!(start.elapsed() < 3 * PATIENCE);

        peer.signal(libc::SIGCONT);
        offers.iter().for_each(|&(block, _)| peer.run(move |rig| rig.free(block, Stream::NULL)));
        let imported = rig.import(late).unwrap();
        rig.expect(imported, 3, Stream::NULL);
        assert_eq!(peer.run(|rig| rig.stats().pending_bytes), 0);
        rig.close(imported);
        rig.expect(lasting, 2, Stream::NULL);
    });
}

#[test]
fn an_exporter_exits_cleanly_while_it_is_being_asked() {
    routes().run(|rig| {
        let mut peer = Peer::start();
        let [(_, kept), (_, handle)] = [1, 2].map(|value| peer.offer(PAGE, value));
        let kept = rig.import(kept).unwrap();
        rig.sim.reset_counts();
        let asking = std::thread::spawn(move || {
            loop {
                match rig.import(handle) {
                    Ok(imported) => rig.close(imported),
                    Err(failure) => return failure,
                }
            }
        });
        eventually("it asks", || rig.sim.calls("cuCtxSynchronize") > 3);
        assert!(peer.end().success());
        asking.join().unwrap().says(&["has ended"]);
        rig.expect(kept, 1, Stream::NULL);
    });
}

#[test]
fn an_importer_may_close_after_the_driver_has_shut_down_or_not_at_all() {
    routes().run(|rig| {
        let mut peer = Peer::start();
        let (block, handle) = rig.offer(PAGE, 1);
        let [theirs, _] = [(); 2].map(|()| peer.import(handle).unwrap());
        rig.free(block, Stream::NULL);
        peer.run(|rig| rig.sim.deinitialize());
        peer.close(theirs);
        assert!(peer.end().success());
        eventually("the leases end", || rig.held_after_trim() == 0);
    });
}

/// Gives the id of a child that runs `body`, and exits with what that gives.
fn fork(body: impl FnOnce() -> i32) -> i32 {
    // SAFETY: glibc's `malloc` works in the child, which never returns from here.
    unsafe {
        match libc::fork() {
            0 => libc::_exit(body()),
            child => child,
        }
    }
}

fn in_forked_child(body: impl FnOnce() -> i32) -> i32 {
    let mut status = 0;
    // SAFETY: `status` is writable.
    assert!(unsafe { libc::waitpid(fork(body), &mut status, 0) } > 0 && libc::WIFEXITED(status));
    libc::WEXITSTATUS(status)
}

#[test]
fn a_forked_child_keeps_neither_a_lease_nor_the_socket_alive() {
    pages().run(|rig| {
        let mut peer = Peer::start();
        let ((block, ours), (_, theirs)) = (rig.offer(PAGE, 1), peer.offer(PAGE, 2));
        peer.import(ours).unwrap();
        rig.import(theirs).unwrap();
        peer.run(|_| {
            // It lives until the test hangs up, which is after its parent has been killed.
            // SAFETY: it is given one valid entry.
            fork(|| unsafe {
                libc::poll(&mut libc::pollfd { fd: 0, events: 0, revents: 0 }, 1, -1)
            })
        });
        peer.kill();
        refused(rig.import(theirs), Status::SHARING).says(&["has ended"]);
        rig.free(block, Stream::NULL);
        eventually("the lease ends", || rig.held_after_trim() == 0);
    });
}

#[test]
fn no_child_inherits_a_descriptor_even_in_the_middle_of_an_import() {
    small_pages().run(|rig| {
        // `Command` spawns without running the handlers of `fork`.
        let inherited = || {
            let listed = Command::new("ls").arg("/proc/self/fd").output().unwrap().stdout;
            (
                listed.split(|&byte| byte == b'\n').count(),
                in_forked_child(|| descriptors().len() as i32),
            )
        };
        let peer = Peer::start();
        let before = (inherited(), descriptors().len());
        let ((block, _), (_, handle)) = (rig.offer(KIB, 1), peer.offer(SIZE, 2));
        rig.sim.hold("cuMemImportFromShareableHandle", 1);
        let importer = std::thread::spawn(move || rig.import(handle).unwrap());
        assert!(rig.sim.wait_held("cuMemImportFromShareableHandle", PATIENCE));
        assert!(descriptors().len() > before.1 + 30);
        assert_eq!(inherited(), before.0);
        rig.sim.release("cuMemImportFromShareableHandle");
        let imported = importer.join().unwrap();

        in_forked_child(|| {
            refused(rig.pool.export(block.address), Status::FORKED);
            refused(rig.import(handle), Status::FORKED);
            refused(rig.pool.close_import(imported.address), Status::FORKED);
            0
        });
        rig.expect(imported, 2, Stream::NULL);
        rig.close(imported);
    });
}
