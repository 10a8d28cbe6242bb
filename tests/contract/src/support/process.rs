//! One process for each case: the library reads its settings once, and a race aborts.
//!
//! A test starts this executable again, on itself alone, with the name of one of its cases.

use std::env;
use std::ffi::OsStr;
use std::io::Read;
use std::path::PathBuf;
use std::process::{Command, ExitStatus};
use std::sync::mpsc;
use std::time::Duration;

const CASE: &str = "TEST_CASE";

/// A hang is a failure. `TEST_TIMEOUT` gives the seconds.
fn timeout() -> Duration {
    Duration::from_secs(number("TEST_TIMEOUT", 300))
}

/// A number from the environment, for runs longer or shorter than CI's.
pub fn number(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |text| text.parse().expect(name))
}

/// `target/release`.
pub fn release_folder() -> PathBuf {
    env::current_exe().unwrap().ancestors().nth(2).unwrap().into()
}

/// The library under test: the shipped one, unless `TEST_LIBRARY` names another build.
pub fn library() -> PathBuf {
    env::var_os("TEST_LIBRARY").map_or_else(|| release_folder().join("libvmmpool.so"), Into::into)
}

/// The stand-in, unless a case names an altered copy in `TEST_DRIVER`.
pub fn driver() -> PathBuf {
    env::var_os("TEST_DRIVER").map_or_else(|| release_folder().join("sim/libcuda.so.1"), Into::into)
}

/// The case that this process was started for.
pub fn current_case() -> Option<String> {
    env::var(CASE).ok()
}

/// A command that inherits no setting of the pool or the stand-in.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    for (name, _) in env::vars_os() {
        let bytes = name.as_encoded_bytes();
        if bytes.starts_with(b"VMMPOOL_") || bytes.starts_with(b"CUDASIM_") {
            command.env_remove(name);
        }
    }
    command
}

/// The command that runs one case of the calling test, under `tool` if that is not empty.
pub fn case(name: &str, tool: &[&str]) -> Command {
    let thread = std::thread::current();
    let executable = env::current_exe().unwrap();
    let mut words = tool.iter().map(OsStr::new).chain([executable.as_os_str()]);
    let mut command = command(words.next().unwrap());
    command.args(words);
    command.args([thread.name().unwrap(), "--exact", "--include-ignored", "--nocapture"]);
    command.env(CASE, name);
    command
}

/// Ends a case. Without this mark, a process that ran no case at all would pass.
pub fn pass() -> ! {
    println!("{PASSED}");
    std::process::exit(0)
}

const PASSED: &str = "case passed";

pub struct Ended {
    pub status: ExitStatus,
    /// Both of its outputs.
    pub output: String,
}

impl Ended {
    pub fn passed(&self) -> bool {
        self.status.success() && self.output.contains(PASSED)
    }
}

pub fn run(mut command: Command) -> Ended {
    let (mut reader, writer) = std::io::pipe().unwrap();
    command.stdout(writer.try_clone().unwrap()).stderr(writer);
    let mut child = command.spawn().unwrap_or_else(|error| panic!("{command:?}: {error}"));
    drop(command);

    let (sender, receiver) = mpsc::channel();
    std::thread::spawn(move || {
        let mut bytes = Vec::new();
        reader.read_to_end(&mut bytes).unwrap();
        sender.send(String::from_utf8_lossy(&bytes).into_owned())
    });
    let output = receiver.recv_timeout(timeout()).unwrap_or_else(|_| {
        child.kill().unwrap();
        receiver.recv_timeout(Duration::from_secs(1)).unwrap_or_default() + "\nIt hung."
    });
    Ended { status: child.wait().unwrap(), output }
}
