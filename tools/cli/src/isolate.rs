//! Runs a closure in a process of its own: a process has one pool, and cannot start it afresh.

use std::io::{self, Read, Write};
use std::os::unix::process::ExitStatusExt;
use std::panic::{self, AssertUnwindSafe};
use std::process::ExitStatus;

use anyhow::{Context, Result, anyhow, ensure};
use serde::Serialize;
use serde::de::DeserializeOwned;

/// Forks, runs `work` in the child and returns its result.
///
/// The caller must have one thread, and must not have started CUDA.
pub fn run<T: Serialize + DeserializeOwned>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    let (mut reader, mut writer) = io::pipe()?;
    // SAFETY: the process has one thread, so the child inherits no held lock.
    let child = unsafe { libc::fork() };
    if child < 0 {
        return Err(io::Error::last_os_error()).context("cannot start a process");
    }
    if child == 0 {
        drop(reader);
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
    ensure!(!reaped || status.success(), "the run stopped ({status})");
    serde_json::from_slice::<Result<T, String>>(&answer)?.map_err(|message| anyhow!(message))
}
