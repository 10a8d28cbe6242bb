//! The files that settings ask for: one a process, never overwritten, and never fatal to write.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::AsRawFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::ptr::null_mut;

pub struct Output {
    setting: &'static str,
    path: PathBuf,
    file: File,
    length: u64,
}

impl Output {
    /// Opens `name`, with the process id for `%p`. If that has contents or another writer, the
    /// process id is added to it. A failure is told on standard error.
    pub fn create(setting: &'static str, name: &Path) -> Option<Self> {
        let pid = std::process::id();
        let wanted = with_pid(name, pid);
        // In a container, every run may have the same process id.
        let suffixes = [String::new(), format!(".{pid}")].into_iter();
        for suffix in suffixes.chain((2..).map(|count| format!(".{pid}.{count}"))) {
            let mut path = wanted.clone();
            path.as_mut_os_string().push(&suffix);
            match claim(&path) {
                Ok(None) => {}
                Ok(Some(file)) => {
                    if !suffix.is_empty() {
                        let (wanted, path) = (wanted.display(), path.display());
                        tell(
                            setting,
                            format_args!("{wanted} exists, so this process writes {path}"),
                        );
                    }
                    return Some(Self { setting, path, file, length: 0 });
                }
                Err(error) => {
                    tell(setting, format_args!("cannot write {}: {error}", path.display()));
                    break;
                }
            }
        }
        None
    }

    /// Adds all of `text` or, telling why, none of it.
    pub fn append(&mut self, text: &str) -> bool {
        if let Err(error) = write_without_signals(&self.file, text) {
            let _ = self.file.set_len(self.length);
            tell(self.setting, format_args!("stopped writing {}: {error}", self.path.display()));
            return false;
        }
        self.length += text.len() as u64;
        true
    }
}

fn with_pid(name: &Path, pid: u32) -> PathBuf {
    let mut bytes = name.as_os_str().as_encoded_bytes().to_vec();
    while let Some(at) = bytes.windows(2).position(|pair| pair == b"%p") {
        bytes.splice(at..at + 2, pid.to_string().bytes());
    }
    OsString::from_vec(bytes).into()
}

/// `None` if the file is another process's, or an earlier run's.
fn claim(path: &Path) -> io::Result<Option<File>> {
    let file = File::options().append(true).create(true).open(path)?;
    if !file.metadata()?.is_file() {
        return Ok(Some(file));
    }
    // SAFETY: the descriptor is open.
    let contested = unsafe { libc::flock(file.as_raw_fd(), libc::LOCK_EX | libc::LOCK_NB) } != 0
        && io::Error::last_os_error().kind() == io::ErrorKind::WouldBlock;
    Ok((!contested && file.metadata()?.len() == 0).then_some(file))
}

fn tell(setting: &str, what: impl Display) {
    let _ = write_without_signals(io::stderr(), &format!("vmmpool: {setting}: {what}\n"));
}

/// Writing past `RLIMIT_FSIZE`, or to a closed pipe, would otherwise kill the program.
fn write_without_signals(mut to: impl Write, text: &str) -> io::Result<()> {
    // SAFETY: the sets are plain data and outlive the calls, and the thread's mask is restored.
    unsafe {
        let [mut fatal, mut before]: [libc::sigset_t; 2] = std::mem::zeroed();
        libc::sigaddset(&mut fatal, libc::SIGXFSZ);
        libc::sigaddset(&mut fatal, libc::SIGPIPE);
        libc::pthread_sigmask(libc::SIG_BLOCK, &fatal, &mut before);
        let result = to.write_all(text.as_bytes());
        if let Some(libc::EFBIG | libc::EPIPE) =
            result.as_ref().err().and_then(io::Error::raw_os_error)
        {
            libc::sigtimedwait(&fatal, null_mut(), &libc::timespec { tv_sec: 0, tv_nsec: 0 });
        }
        libc::pthread_sigmask(libc::SIG_SETMASK, &before, null_mut());
        result
    }
}
