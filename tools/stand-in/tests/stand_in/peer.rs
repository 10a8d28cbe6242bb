//! A second process for a case, and a socket to it.

use std::io::{Read, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::{Child, Command, Output, Stdio};

pub struct Socket(UnixStream);

/// A control message that carries one descriptor.
#[repr(C)]
struct Rights {
    header: libc::cmsghdr,
    descriptor: i32,
}

impl Socket {
    pub fn send(&self, handle: [u8; 64]) {
        (&self.0).write_all(&handle).unwrap();
    }

    pub fn receive(&self) -> [u8; 64] {
        let mut handle = [0; 64];
        (&self.0).read_exact(&mut handle).unwrap();
        handle
    }

    /// Returns once the other side has come to its own `meet`.
    pub fn meet(&self) {
        self.send([0; 64]);
        self.receive();
    }

    pub fn send_descriptor(&self, descriptor: OwnedFd) {
        // SAFETY: the message's buffers outlive the call.
        self.transfer(descriptor.as_raw_fd(), |socket, message| unsafe {
            libc::sendmsg(socket, message, 0)
        });
    }

    pub fn receive_descriptor(&self) -> OwnedFd {
        // SAFETY: as above, and a received descriptor is owned by nothing else.
        unsafe {
            OwnedFd::from_raw_fd(
                self.transfer(-1, |socket, message| libc::recvmsg(socket, message, 0)),
            )
        }
    }

    fn transfer(&self, descriptor: i32, call: impl FnOnce(i32, &mut libc::msghdr) -> isize) -> i32 {
        // SAFETY: zeros are valid for both C structs.
        let (mut message, header): (libc::msghdr, _) = unsafe { std::mem::zeroed() };
        let mut rights = Rights { header, descriptor };
        rights.header.cmsg_len = size_of::<libc::cmsghdr>() + size_of::<i32>();
        (rights.header.cmsg_level, rights.header.cmsg_type) = (libc::SOL_SOCKET, libc::SCM_RIGHTS);
        let mut byte = 0u8;
        let mut data = libc::iovec { iov_base: (&raw mut byte).cast(), iov_len: 1 };
        (message.msg_iov, message.msg_iovlen) = (&raw mut data, 1);
        (message.msg_control, message.msg_controllen) =
            ((&raw mut rights).cast(), size_of::<Rights>());
        assert_eq!(call(self.0.as_raw_fd(), &mut message), 1);
        rights.descriptor
    }
}

pub struct Peer(Child);

impl Peer {
    /// Runs the case again in a new process, which does `part` here and ends. So call it first.
    pub fn start(part: impl FnOnce(&Socket)) -> (Self, Socket) {
        if std::env::var_os("STAND_IN_PEER").is_some() {
            part(&Socket(std::io::stdin().as_fd().try_clone_to_owned().unwrap().into()));
            println!("the case ran to its end");
            std::process::exit(0);
        }
        let (ours, theirs) = UnixStream::pair().unwrap();
        let mut command = Command::new(std::env::current_exe().unwrap());
        command.args(std::env::args().skip(1)).env("STAND_IN_PEER", "1");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::piped());
        (Self(command.spawn().unwrap()), Socket(ours))
    }

    pub fn join(self) {
        let Output { status, stdout, .. } = self.0.wait_with_output().unwrap();
        assert!(
            status.success()
                && String::from_utf8_lossy(&stdout).contains("the case ran to its end")
        );
    }

    pub fn kill(mut self) {
        self.0.kill().unwrap();
        self.0.wait().unwrap();
    }
}
