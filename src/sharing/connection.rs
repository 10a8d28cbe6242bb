//! An importer's connection to one exporter. Dropping it ends all of its leases.
//!
//! Invariant: no call waits for longer than its patience, and a failure ends no lease.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::descriptors::Descriptor;
use super::handle::ExporterName;
use super::messages::{Answer, Request};
use super::socket::Socket;
use super::{failed_to, refusal};
use crate::error::{Error, Result};

/// For each answer. An exporter may be stopped, or in a debugger.
const PATIENCE: Duration = Duration::from_secs(10);
/// A close is waited for only so that the exporter has its memory back when the close returns.
const PATIENCE_TO_CLOSE: Duration = Duration::from_secs(1);

pub struct Connection {
    socket: Socket,
    /// Of the last request.
    number: u64,
    /// Whether that was not answered in time.
    is_behind: bool,
}

fn explain(error: Errno) -> Error {
    match error {
        Errno::AGAIN => refusal(format!("the exporting process has not answered in {PATIENCE:?}")),
        Errno::ACCESS => refusal("the exporting process is another user's"),
        Errno::CONNRESET | Errno::PIPE => refusal("the exporting process has ended"),
        Errno::CONNREFUSED => refusal(
            "the exporting process has ended, or is on another machine or in another network namespace",
        ),
        other => failed_to("reach the exporting process")(other),
    }
}

pub fn unexpected() -> Error {
    refusal("the exporting process gave an answer that makes no sense")
}

impl Connection {
    pub fn to(exporter: ExporterName) -> Result<Self> {
        let socket = Socket::connect(exporter, Instant::now() + PATIENCE).map_err(explain)?;
        Ok(Self { socket, number: 0, is_behind: false })
    }

    /// The number that the next request will have.
    pub fn next_number(&self) -> u64 {
        self.number + 1
    }

    pub fn ask(&mut self, request: Request) -> Result<(Answer, Vec<Descriptor>)> {
        self.ask_within(request, PATIENCE)
    }

    /// If the exporter cannot be told, the lease ends with the connection.
    pub fn close(&mut self, lease: u64) {
        let patience = if self.is_behind { Duration::ZERO } else { PATIENCE_TO_CLOSE };
        let _ = self.ask_within(Request::Close { lease }, patience);
    }

    fn ask_within(
        &mut self,
        request: Request,
        patience: Duration,
    ) -> Result<(Answer, Vec<Descriptor>)> {
        let deadline = Instant::now() + patience;
        (self.number, self.is_behind) = (self.number + 1, true);
        self.socket.send(&request.encode(self.number), &[]).map_err(explain)?;
        loop {
            let (message, descriptors) = self.socket.receive(deadline).map_err(explain)?;
            let (number, answer) = Answer::decode(&message).ok_or_else(unexpected)?;
            self.is_behind = number != self.number;
            match answer {
                _ if number != self.number => {}
                Answer::Refused(status, why) => {
                    return Err(Error::new(status, format!("in the exporting process: {why}")));
                }
                answer => return Ok((answer, descriptors)),
            }
        }
    }
}
