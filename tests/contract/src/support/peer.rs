//! A second process with its own pool and stand-in, which runs closures for a test.
//!
//! It is this executable again, in the same case. A closure and its result travel as plain bytes, so
//! they may hold numbers but no reference, not even to a static string.

use std::io::{Read, Write};
use std::mem::MaybeUninit;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus, Stdio};

use super::api::{Failure, Handle, Outcome};
use super::{Block, Rig, Status, Stream};

const PEER: &str = "TEST_PEER";

type Step = fn(&'static Rig, &UnixStream);

pub struct Peer {
    socket: UnixStream,
    child: Child,
}

fn send<T: Copy>(socket: &UnixStream, value: T) {
    let (from, size) = ((&raw const value).cast(), size_of::<T>());
    // SAFETY: `value` has that many bytes.
    let sent = unsafe { libc::send(socket.as_raw_fd(), from, size, libc::MSG_NOSIGNAL) };
    assert_eq!(sent, size as isize, "the other process has ended");
}

/// The other side must have sent a `T`. `None` if it has ended instead.
fn receive<T: Copy>(socket: &UnixStream) -> Option<T> {
    let (mut value, size) = (MaybeUninit::<T>::uninit(), size_of::<T>());
    let (socket, into) = (socket.as_raw_fd(), value.as_mut_ptr().cast());
    // SAFETY: there is room for that many bytes, and they are those of a `T` with no reference in it.
    unsafe {
        (size == 0 || libc::recv(socket, into, size, libc::MSG_WAITALL) == size as isize)
            .then(|| value.assume_init())
    }
}

/// The executable lies elsewhere in each process, so a step is named by its distance from this.
fn origin() -> usize {
    static ORIGIN: u8 = 0;
    &raw const ORIGIN as usize
}

fn step<T: Copy, F: Copy + FnOnce(&'static Rig) -> Outcome<T>>(
    rig: &'static Rig,
    mut socket: &UnixStream,
) {
    match receive::<F>(socket).unwrap()(rig) {
        Ok(value) => send(socket, Ok::<T, (Status, usize)>(value)),
        Err(Failure { status, message }) => {
            send(socket, Err::<T, _>((status, message.len())));
            socket.write_all(message.as_bytes()).unwrap();
        }
    }
}

/// In a peer, this never returns.
pub fn serve_if_peer(rig: &'static Rig) {
    if std::env::var_os(PEER).is_none() {
        return;
    }
    // SAFETY: nothing else uses the standard input.
    let socket = unsafe { UnixStream::from_raw_fd(0) };
    while let Some(distance) = receive::<usize>(&socket) {
        // SAFETY: `try_run` has measured the distance of a `Step` in the same executable.
        unsafe { std::mem::transmute::<usize, Step>(origin().wrapping_add(distance))(rig, &socket) }
    }
    std::process::exit(0)
}

impl Peer {
    pub fn start() -> Self {
        Self::start_by(Command::new(std::env::current_exe().unwrap()))
    }

    /// It is in a session of its own, and is no child of this process.
    pub fn start_unrelated() -> Self {
        let mut command = Command::new("setsid");
        command.arg("--fork").arg(std::env::current_exe().unwrap());
        Self::start_by(command)
    }

    fn start_by(mut command: Command) -> Self {
        let (socket, theirs) = UnixStream::pair().unwrap();
        command.args(std::env::args_os().skip(1)).env(PEER, "1");
        command.stdin(OwnedFd::from(theirs)).stdout(Stdio::null());
        // A peer that is stopped or held would outlive a case that has failed.
        // SAFETY: it makes one system call.
        unsafe {
            command.pre_exec(|| {
                libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
                Ok(())
            })
        };
        Self { socket, child: command.spawn().unwrap() }
    }

    #[track_caller]
    pub fn try_run<T, F>(&self, body: F) -> Outcome<T>
    where
        T: Copy + 'static,
        F: Copy + 'static + FnOnce(&'static Rig) -> Outcome<T>,
    {
        send(&self.socket, (step::<T, F> as Step as usize).wrapping_sub(origin()));
        send(&self.socket, body);
        let result: Result<T, (Status, usize)> = receive(&self.socket).expect("the peer has ended");
        result.map_err(|(status, length)| {
            let mut message = vec![0; length];
            (&self.socket).read_exact(&mut message).unwrap();
            Failure { status, message: String::from_utf8(message).unwrap() }
        })
    }

    #[track_caller]
    pub fn run<T: Copy + 'static>(
        &self,
        body: impl Copy + 'static + FnOnce(&'static Rig) -> T,
    ) -> T {
        self.try_run(move |rig| Ok(body(rig))).unwrap()
    }

    #[track_caller]
    pub fn offer(&self, size: u64, value: u8) -> (Block, Handle) {
        self.run(move |rig| rig.offer(size, value))
    }

    #[track_caller]
    pub fn import(&self, handle: Handle) -> Outcome<Block> {
        self.try_run(move |rig| rig.import(handle))
    }

    #[track_caller]
    pub fn expect(&self, block: Block, value: u8) {
        self.run(move |rig| rig.expect(block, value, Stream::NULL))
    }

    #[track_caller]
    pub fn close(&self, block: Block) {
        self.run(move |rig| rig.close(block))
    }

    /// Frees a block, trims, and gives the bytes that are still held.
    #[track_caller]
    pub fn free_and_trim(&self, block: Block) -> u64 {
        self.run(move |rig| rig.free(block, Stream::NULL));
        self.run(Rig::held_after_trim)
    }

    pub fn signal(&self, signal: i32) {
        // SAFETY: the child has not been waited for, so the id is still its own.
        assert_eq!(unsafe { libc::kill(self.child.id() as i32, signal) }, 0);
    }

    /// Returns once all of its threads have stopped.
    pub fn stop(&self) {
        self.signal(libc::SIGSTOP);
        // SAFETY: a NULL status is allowed.
        unsafe { libc::waitpid(self.child.id() as i32, std::ptr::null_mut(), libc::WUNTRACED) };
    }

    pub fn kill(&mut self) {
        self.child.kill().unwrap();
        self.child.wait().unwrap();
    }

    /// Lets it call `exit`.
    pub fn end(&mut self) -> ExitStatus {
        self.socket.shutdown(std::net::Shutdown::Write).unwrap();
        self.child.wait().unwrap()
    }
}

impl Drop for Peer {
    fn drop(&mut self) {
        self.kill();
    }
}

/// The steps of either side. Their work is on the default stream.
impl Rig {
    /// A new block, marked with `value` and exported.
    #[track_caller]
    pub fn offer(&self, size: u64, value: u8) -> (Block, Handle) {
        let block = self.malloc(size, Stream::NULL);
        self.mark(block, value, Stream::NULL);
        (block, self.pool.export(block.address).unwrap())
    }

    pub fn import(&self, handle: Handle) -> Outcome<Block> {
        self.pool.import(Some(&handle), 0).map(|(address, size)| Block { address, size })
    }

    #[track_caller]
    pub fn close(&self, block: Block) {
        self.pool.close_import(block.address).unwrap();
    }

    pub fn held_after_trim(&self) -> u64 {
        self.trim();
        self.held()
    }

    /// For a process that has no block of its own.
    #[track_caller]
    pub fn assert_no_import_is_left(&self) {
        let (counts, transfers) = (self.sim.counts(), self.sim.transfers());
        let left = [
            transfers.imported_handles,
            transfers.imported_mapped_bytes,
            transfers.ipc_mappings,
            counts.reservations,
        ];
        assert_eq!(left, [0; 4], "{counts:?} {transfers:?}");
    }
}
