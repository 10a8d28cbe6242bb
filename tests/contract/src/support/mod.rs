//! What the tests share.

pub mod api;
mod peer;
pub mod process;
mod rig;
mod setup;

pub use api::{Kind, Options, Status};
pub use cudasim_api::{CaptureMode, Error, FOREVER, Stream};
pub use peer::Peer;
pub use rig::{Block, Replay, Rig};
pub use setup::{Backend, Setup};

pub const KIB: u64 = 1 << 10;
pub const MIB: u64 = 1 << 20;
pub const GIB: u64 = 1 << 30;

/// The size of a shared slab, and of every large page under `Setup::even_pages`.
pub const PAGE: u64 = 24 * MIB;
pub const SMALL_PAGE: u64 = 2 * MIB;

/// Only a test that has already failed waits this long.
pub const PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

/// Waits for something that another thread brings about.
#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    let start = std::time::Instant::now();
    while !condition() {
        assert!(start.elapsed() < PATIENCE, "never happened: {what}");
        std::thread::sleep(std::time::Duration::from_millis(2));
    }
}

/// Every driver function that the pool can call.
pub fn driver_functions() -> impl Iterator<Item = &'static str> {
    include_str!("../../../../src/driver/table.rs")
        .lines()
        .filter(|line| line.starts_with("    cu") && line.ends_with(");"))
        .chain(["cuCtxRecordEvent("])
        .map(|line| line.trim().split(['(', '_']).next().unwrap())
}

/// Runs `body` on a thread that has no context, and returns once that thread is gone.
pub fn on_new_thread<T: Send>(body: impl FnOnce() -> T + Send) -> T {
    std::thread::scope(|scope| scope.spawn(body).join().unwrap())
}

/// What the process has from `malloc`.
pub fn host_bytes() -> u64 {
    // SAFETY: it takes no arguments and cannot fail.
    let info = unsafe { libc::mallinfo2() };
    (info.uordblks + info.hblkhd) as u64
}
