//! Who gets in, with which handle, and which bytes they see.

use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::os::unix::net::UnixStream;

use super::*;

const EXPORTER: std::ops::Range<usize> = 8..24;
const TOKEN: std::ops::Range<usize> = 24..40;
const ADDRESS: std::ops::Range<usize> = 40..48;

/// With the CRC-32 that makes it well-formed again.
fn sealed(mut handle: Handle) -> Handle {
    let shift = |sum: u32, _| (sum >> 1) ^ (0xedb8_8320 * (sum & 1));
    let sum = handle[..124].iter().fold(!0, |sum, &byte| (0..8).fold(sum ^ u32::from(byte), shift));
    handle[124..].copy_from_slice(&(!sum).to_le_bytes());
    handle
}

#[test]
fn a_cut_or_garbled_handle_is_refused_before_anyone_is_asked() {
    pages().run(|rig| {
        let peer = Peer::start();
        let (_, whole) = peer.offer(KIB, 1);
        let mut random = fastrand::Rng::with_seed(process::number("TEST_SEED", 1));
        rig.sim.reset_counts();
        for _ in 0..20_000 {
            let (mut handle, at) = (whole, random.usize(..128));
            match random.u8(..4) {
                0 => handle[at] ^= 1 << random.u8(..8),
                1 => handle[at..].fill(0),
                2 => random.fill(&mut handle[at..]),
                _ => handle.rotate_left(at),
            }
            if handle != whole {
                refused(rig.import(handle), Status::INVALID_ARGUMENT).says(&["garbled"]);
            }
        }
        assert_eq!(rig.sim.calls("*"), 0);
        let mut newer = whole;
        newer[7] = 2;
        refused(rig.import(sealed(newer)), Status::INVALID_ARGUMENT).says(&["version 2"]);
    });
}

#[test]
fn a_well_formed_handle_with_the_wrong_token_or_address_gets_nothing() {
    routes().run(|rig| {
        let peer = Peer::start();
        let [(_, handle), (exported, _)] = [1, 2].map(|value| rig.offer(KIB, value));
        let private = rig.malloc(KIB, Stream::NULL);
        let mut random = fastrand::Rng::with_seed(process::number("TEST_SEED", 1));
        for at in TOKEN {
            let mut wrong = handle;
            wrong[at] ^= random.u8(1..);
            assert_stale(&peer, sealed(wrong));
        }
        let chosen = [exported.address, private.address, exported.address + 1, 1, u64::MAX];
        for address in chosen.into_iter().chain((0..50).map(|_| random.u64(1..))) {
            let mut wrong = handle;
            wrong[ADDRESS].copy_from_slice(&address.to_le_bytes());
            assert_stale(&peer, sealed(wrong));
        }
        assert_eq!(rig.sim.transfers().exports + rig.sim.transfers().ipc_exports, 0);
        peer.expect(peer.import(sealed(handle)).unwrap(), 1);
    });
}

#[test]
fn an_importer_has_the_whole_pages_under_its_block_and_no_others() {
    pages().run(|rig| {
        let (peer, [apart]) = (Peer::start(), rig.heaps(["apart"]));
        let (neighbour, _) = rig.offer(KIB, 1);
        let (block, handle) = rig.offer(KIB, 2);
        rig.malloc_many(8, MIB, Stream::NULL);
        let theirs = peer.import(handle).unwrap();
        let address = theirs.address + neighbour.address - block.address;
        peer.expect(Block { address, ..neighbour }, 1);
        assert_eq!(peer.run(|rig| rig.sim.transfers().imported_bytes), SMALL_PAGE);

        let alone = rig.malloc_in(apart, KIB, Stream::NULL);
        peer.import(rig.pool.export(alone.address).unwrap()).unwrap();
        assert_eq!(peer.run(|rig| rig.sim.transfers().imported_bytes), 2 * SMALL_PAGE);
    });
}

/// Connects to the handle's exporter without the library, and so without the importer's own check.
fn connect(handle: Handle) -> UnixStream {
    let name = u128::from_le_bytes(handle[EXPORTER].try_into().unwrap());
    let name = format!("\0vmmpool-{name:032x}");
    let mut address = libc::sockaddr_un { sun_family: libc::AF_UNIX as _, sun_path: [0; 108] };
    address.sun_path.iter_mut().zip(name.bytes()).for_each(|(to, byte)| *to = byte as _);
    // SAFETY: the address has that many bytes, and nothing else owns the socket.
    unsafe {
        let socket = libc::socket(libc::AF_UNIX, libc::SOCK_SEQPACKET, 0);
        assert_eq!(libc::connect(socket, (&raw const address).cast(), 2 + name.len() as u32), 0);
        UnixStream::from_raw_fd(socket)
    }
}

fn is_answered(mut socket: &UnixStream, handle: Handle) -> bool {
    let (low, high) = handle[TOKEN].split_at(8);
    let open = [&1u64.to_le_bytes(), &[0; 8], &handle[ADDRESS], high, low].concat();
    socket.write_all(&open).and_then(|()| socket.read(&mut [0; 2048])).is_ok_and(|bytes| bytes > 0)
}

#[test]
fn each_side_refuses_another_user() {
    pages().run(|rig| {
        // SAFETY: it takes a number.
        let become_user = |user| unsafe { libc::seteuid(user) } == 0;
        let peer = Peer::start();
        let (_, handle) = rig.offer(KIB, 1);
        if !peer.run(move |_| become_user(0) && become_user(65534)) {
            return println!("skipped: only root can be another user");
        }
        refused(peer.import(handle), Status::SHARING).says(&["another user"]);
        assert!(!peer.run(move |_| is_answered(&connect(handle), handle)));
        assert!(peer.run(move |_| become_user(0) && is_answered(&connect(handle), handle)));
    });
}

#[test]
fn a_client_that_talks_nonsense_and_never_reads_holds_up_nobody() {
    pages().run(|rig| {
        let peer = Peer::start();
        let (block, handle) = peer.offer(KIB, 1);
        let (mut socket, mut random) = (connect(handle), fastrand::Rng::with_seed(1));
        for _ in 0..2000 {
            let words =
                (0..random.usize(1..7)).map(|_| random.u64(..) >> [0, 62][random.usize(..2)]);
            let message: Vec<_> = words.flat_map(u64::to_le_bytes).collect();
            socket.write_all(&message[random.usize(..2)..]).unwrap();
        }
        let imported = rig.import(handle).unwrap();
        rig.expect(imported, 1, Stream::NULL);
        rig.close(imported);
        assert_eq!(peer.free_and_trim(block), 0);
    });
}
