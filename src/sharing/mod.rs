//! Blocks that other processes import, and those that this one imports. docs/sharing.md has the rules.
//!
//! Pages travel as file descriptors over a Unix socket, and an importer's connection is its lease.
//! Nothing here exists before the first export or import. Locks are taken in this order: the imports,
//! one exporter, a device's page supply, the descriptors.
//!
//! Invariant: an importer maps a page only while it has a lease on a block that lies on it.

mod connection;
mod descriptors;
mod handle;
mod imports;
mod messages;
mod server;
mod socket;
mod windows;

pub use imports::{Wait, close_import, finish_closes, import, open_imports_to};
pub use server::{export, has_exported};

use crate::abi::POOL_ERROR_SHARING;
use crate::error::Error;

fn refusal(message: impl Into<String>) -> Error {
    Error::new(POOL_ERROR_SHARING, message)
}

/// Turns the failure of a system call into an error that says what it was for.
fn failed_to<E: Into<std::io::Error>>(what: &'static str) -> impl Fn(E) -> Error {
    move |error| refusal(format!("cannot {what}: {}", error.into()))
}
