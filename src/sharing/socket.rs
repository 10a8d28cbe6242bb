//! Unix sockets that carry whole messages with descriptors, between processes of one user.
//!
//! Their names are abstract, so a killed process leaves no file behind. Invariant: nothing here blocks
//! past a deadline but `Listener::wait`, and no `Socket` exists whose other end is another user's.
#![forbid(unsafe_code)]

use std::io::{IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::AsFd;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, Result, retry_on_intr};
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, SendAncillaryBuffer, SendAncillaryMessage,
};

use super::descriptors::Descriptor;
use super::handle::ExporterName;
use super::messages::{BATCH, MOST_BYTES};

const FLAGS: SocketFlags = SocketFlags::CLOEXEC.union(SocketFlags::NONBLOCK);
const CONTROL_BYTES: usize = rustix::cmsg_space!(ScmRights(BATCH));
/// Between tries at what cannot be polled for.
pub const PAUSE: Duration = Duration::from_millis(5);

pub struct Listener(Descriptor);
pub struct Socket(Descriptor);

fn new_socket() -> Result<Descriptor> {
    Descriptor::open(|| net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, FLAGS, None))
}

fn address(name: ExporterName) -> Result<SocketAddrUnix> {
    SocketAddrUnix::new_abstract_name(format!("vmmpool-{name:032x}").as_bytes())
}

impl Listener {
    pub fn new(name: ExporterName) -> Result<Self> {
        let socket = new_socket()?;
        net::bind(&socket, &address(name)?)?;
        net::listen(&socket, libc::SOMAXCONN)?;
        Ok(Self(socket))
    }

    /// Fails with `ACCESS` if the caller was another user.
    pub fn accept(&self) -> Result<Socket> {
        Socket::of_same_user(Descriptor::open(|| net::accept_with(&self.0, FLAGS))?)
    }

    /// Blocks until there is news, and says whether it is here and whether it is on each of `sockets`.
    pub fn wait<'a>(&self, sockets: impl Iterator<Item = &'a Socket>) -> Result<(bool, Vec<bool>)> {
        let sockets = sockets.map(|socket| PollFd::new(&socket.0, PollFlags::IN));
        let mut all: Vec<_> = sockets.collect();
        all.push(PollFd::new(&self.0, PollFlags::IN));
        poll(&mut all, None)?;
        let mut news: Vec<_> = all.iter().map(|each| !each.revents().is_empty()).collect();
        Ok((news.pop() == Some(true), news))
    }
}

impl Socket {
    fn of_same_user(socket: Descriptor) -> Result<Self> {
        let is_same = net::sockopt::socket_peercred(&socket)?.uid == rustix::process::geteuid();
        is_same.then_some(Self(socket)).ok_or(Errno::ACCESS)
    }

    /// Fails with `ACCESS` if the listener is another user's.
    pub fn connect(name: ExporterName, deadline: Instant) -> Result<Self> {
        let (socket, address) = (new_socket()?, address(name)?);
        loop {
            match net::connect(&socket, &address) {
                Err(Errno::AGAIN) if Instant::now() < deadline => std::thread::sleep(PAUSE),
                connected => return connected.and_then(|()| Self::of_same_user(socket)),
            }
        }
    }

    /// Fails with `AGAIN` if the other side has stopped reading.
    pub fn send(&self, message: &[u8], descriptors: &[Descriptor]) -> Result<()> {
        let descriptors: Vec<_> = descriptors.iter().map(AsFd::as_fd).collect();
        let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
        let mut control = SendAncillaryBuffer::new(&mut space);
        if !descriptors.is_empty() {
            control.push(SendAncillaryMessage::ScmRights(&descriptors));
        }
        net::sendmsg(&self.0, &[IoSlice::new(message)], &mut control, SendFlags::NOSIGNAL).map(drop)
    }

    /// Fails with `AGAIN` if nothing comes in time, and with `CONNRESET` once the other side has gone.
    /// Descriptors for which this process has no room are left out.
    pub fn receive(&self, deadline: Instant) -> Result<(Vec<u8>, Vec<Descriptor>)> {
        retry_on_intr(|| {
            let left = Timespec::try_from(deadline.saturating_duration_since(Instant::now()));
            poll(&mut [PollFd::new(&self.0, PollFlags::IN)], Some(&left.unwrap_or_default()))
        })?;
        let mut message = vec![0; MOST_BYTES];
        let descriptors = Descriptor::open_several(|| {
            let mut space = [MaybeUninit::uninit(); CONTROL_BYTES];
            let mut control = RecvAncillaryBuffer::new(&mut space);
            let into = &mut [IoSliceMut::new(&mut message)];
            let bytes = net::recvmsg(&self.0, into, &mut control, RecvFlags::CMSG_CLOEXEC)?.bytes;
            message.truncate(bytes);
            let rights = control.drain().filter_map(|each| match each {
                RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
                _ => None,
            });
            Ok::<_, Errno>(rights.flatten().collect())
        })?;
        if message.is_empty() { Err(Errno::CONNRESET) } else { Ok((message, descriptors)) }
    }
}
