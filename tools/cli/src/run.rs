//! `vmmpool run`: starts a program with its `cudaMalloc` on the pool.

use std::ffi::{OsStr, OsString, c_int};
use std::io::{self, ErrorKind};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::Path;
use std::process::{self, Child, Command, ExitCode, ExitStatus};
use std::time::UNIX_EPOCH;
use std::{env, mem, ptr};

use anyhow::{Context, Result, ensure};
use vmmpool_cli::locate;

const PRELOAD: &str = "libvmmpool_preload.so";
/// Names the socket on which a process says that it has reached the pool: see tools/interpose/announce.c.
const SOCKET_VARIABLE: &str = "_VMMPOOL_RUN_SOCKET";
const UNREACHED: &str = include_str!("../../interpose/unreached.txt");

/// What schedulers and people send a job.
const PASSED_ON: [c_int; 6] =
    [libc::SIGHUP, libc::SIGINT, libc::SIGQUIT, libc::SIGTERM, libc::SIGUSR1, libc::SIGUSR2];

#[derive(clap::Args)]
pub struct Args {
    /// The program and its arguments. It must use the shared CUDA runtime (nvcc -cudart shared)
    #[arg(required = true, trailing_var_arg = true, value_name = "PROGRAM")]
    command: Vec<OsString>,
}

pub fn main(args: Args) -> Result<ExitCode> {
    let program = &args.command[0];
    let mut command = Command::new(program);
    command.args(&args.command[1..]);
    preload(&mut command, &locate::beside(PRELOAD)?)?;

    // An abstract socket leaves no file behind, however this process ends.
    let name = format!("vmmpool-run-{}-{}", process::id(), UNIX_EPOCH.elapsed()?.as_nanos());
    let socket = UnixDatagram::bind_addr(&SocketAddr::from_abstract_name(&name)?)
        .context("cannot listen for the program's first allocation")?;
    socket.set_nonblocking(true)?;
    command.env(SOCKET_VARIABLE, name);

    let signals = hold_signals(&mut command);
    let status = match command.spawn() {
        Ok(child) => wait(child, &signals)?,
        Err(error) => {
            eprintln!("vmmpool: cannot run {}: {error}", program.display());
            // A shell's codes.
            return Ok(ExitCode::from(if error.kind() == ErrorKind::NotFound { 127 } else { 126 }));
        }
    };
    if socket.recv(&mut [0]).is_err() {
        eprint!("vmmpool: {} never reached the pool.\n{UNREACHED}", program.display());
    }
    Ok(end_like(status))
}

/// Puts `library` ahead of what is preloaded already, which may be the CUDA runtime itself.
fn preload(command: &mut Command, library: &Path) -> Result<()> {
    let has = |byte| library.as_os_str().as_encoded_bytes().contains(&byte);
    ensure!(
        !has(b':') && !has(b';'),
        "the loader cannot preload {}: move vmmpool to a path with no ':' or ';'",
        library.display()
    );
    let inherited = |name| env::var_os(name).filter(|value| !value.is_empty());
    let mut entry = library.as_os_str();
    // LD_PRELOAD is split at spaces, and the search path is not.
    if let Some(folder) = library.parent().filter(|_| has(b' ')) {
        command.env("LD_LIBRARY_PATH", list([inherited("LD_LIBRARY_PATH"), Some(folder.into())]));
        entry = OsStr::new(PRELOAD);
    }
    command.env("LD_PRELOAD", list([Some(entry.into()), inherited("LD_PRELOAD")]));
    Ok(())
}

fn list(entries: [Option<OsString>; 2]) -> OsString {
    entries.into_iter().flatten().collect::<Vec<_>>().join(OsStr::new(":"))
}

fn signal_set(signals: impl IntoIterator<Item = c_int>) -> libc::sigset_t {
    // SAFETY: a set is plain data, and these calls only write to it.
    unsafe {
        let mut set = mem::zeroed();
        libc::sigemptyset(&mut set);
        for signal in signals {
            libc::sigaddset(&mut set, signal);
        }
        set
    }
}

/// Blocks the signals that `wait` takes, in this process but not in the program.
fn hold_signals(command: &mut Command) -> libc::sigset_t {
    let signals = signal_set(PASSED_ON.into_iter().chain([libc::SIGCHLD]));
    let mut before = signal_set([]);
    // SAFETY: the sets are valid, and the closure makes only async-signal-safe calls.
    unsafe {
        // If it came ignored, the program's end would raise nothing.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_BLOCK, &signals, &mut before);
        command.pre_exec(move || {
            libc::sigprocmask(libc::SIG_SETMASK, &before, ptr::null_mut());
            // SIGKILL cannot be passed on, and must not leave the program holding the GPU.
            libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL);
            Ok(())
        });
    }
    signals
}

fn wait(mut child: Child, signals: &libc::sigset_t) -> io::Result<ExitStatus> {
    loop {
        if let Some(status) = child.try_wait()? {
            return Ok(status);
        }
        // SAFETY: `info` is plain data. The child has not been reaped, so its id is still its own.
        unsafe {
            let mut info: libc::siginfo_t = mem::zeroed();
            let signal = libc::sigwaitinfo(signals, &mut info);
            // The terminal sends its keys' signals to the program as well.
            let typed =
                matches!(signal, libc::SIGINT | libc::SIGQUIT) && info.si_code == libc::SI_KERNEL;
            if PASSED_ON.contains(&signal) && !typed {
                libc::kill(child.id() as libc::pid_t, signal);
            }
        }
    }
}

/// Ends as the program did, so that a shell's loop stops at Ctrl-C and a crash reads as one.
fn end_like(status: ExitStatus) -> ExitCode {
    let Some(signal) = status.signal() else {
        return ExitCode::from(status.code().unwrap_or(1) as u8);
    };
    // SAFETY: the set is valid, and nothing is left to clean up.
    unsafe {
        // A core of this process would replace the program's.
        libc::prctl(libc::PR_SET_DUMPABLE, 0);
        libc::signal(signal, libc::SIG_DFL);
        libc::sigprocmask(libc::SIG_UNBLOCK, &signal_set([signal]), ptr::null_mut());
        libc::raise(signal);
    }
    ExitCode::from(128 + signal as u8)
}
