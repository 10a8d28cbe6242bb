//! Runs a closure in a process of its own: a process has one pool, and cannot start it afresh.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitStatus;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::size::show;

/// Forks, runs `work` in the child and returns its result.
///
/// The caller must have one thread, and must not have started CUDA.
pub fn run<T: Serialize + DeserializeOwned>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (mut reader, mut writer) = io::pipe()?;
    let parent = std::process::id();
    // SAFETY: the process has one thread, so the child inherits no held lock.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error()).context("cannot start a process");
    }
    if child == 0 {
        drop(reader);
        die_with(parent);
        let sent = panic::catch_unwind(AssertUnwindSafe(|| -> Result<()> {
            let result = work().map_err(|error| format!("{error:#}"));
            Ok(writer.write_all(&serde_json::to_vec(&result)?)?)
        }));
        // SAFETY: `_exit` ends the child without running the parent's exit handlers.
        unsafe { libc::_exit(if matches!(sent, Ok(Ok(()))) { 0 } else { 2 }) }
    }
    drop(writer);
    let mut answer = Vec::new();
    reader.read_to_end(&mut answer)?;
    let mut status = 0;
    // SAFETY: `child` is this process's child, and `status` is writable.
    let reaped = unsafe { libc::waitpid(child, &mut status, 0) } == child;
    let status = ExitStatus::from_raw(status);
    ensure!(!reaped || status.success(), "the run stopped ({status}){}", likely_cause(status));
    serde_json::from_slice::<Result<T, String>>(&answer)?.map_err(|message| anyhow!(message))
}

/// Keeps a child from working on after a `timeout` or a `kill` has ended its parent.
fn die_with(parent: u32) {
    // SAFETY: this option takes a signal's number, and touches no memory.
    unsafe { libc::prctl(libc::PR_SET_PDEATHSIG, libc::SIGKILL as libc::c_ulong) };
    if std::os::unix::process::parent_id() != parent {
        std::process::abort();
    }
}

/// Under a cgroup's cap the kernel kills a process, and under `ulimit` Rust aborts it.
fn likely_cause(status: ExitStatus) -> String {
    let cap = [libc::RLIMIT_AS, libc::RLIMIT_DATA].into_iter().filter_map(|resource| {
        let mut limit = libc::rlimit { rlim_cur: libc::RLIM_INFINITY, rlim_max: 0 };
        // SAFETY: `limit` is writable.
        unsafe { libc::getrlimit(resource, &mut limit) };
        Some(limit.rlim_cur).filter(|&bytes| bytes != libc::RLIM_INFINITY)
    });
    let (cause, times) = match (status.signal(), cap.min()) {
        (Some(libc::SIGKILL), _) => ("the system kills a process when memory runs out".into(), 3),
        // `ulimit` counts addresses, of which a growing array takes up to twice what it uses.
        (Some(libc::SIGABRT), Some(cap)) => {
            (format!("ulimit caps host memory at {}", show(cap)), 6)
        }
        _ => return String::new(),
    };
    format!(": {cause}. Allow about {times} x the file's unzipped size, or record fewer steps")
}
