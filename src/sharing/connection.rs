//! An importer's connection to one exporter. Dropping it ends all of its leases.
//!
//! Invariant: no answer is awaited for longer than its patience, and a failure ends no lease.

use std::time::{Duration, Instant};

use rustix::io::Errno;

use super::descriptors::Descriptor;
use super::handle::ExporterName;
use super::messages::{Answer, Request};
use super::socket::{PAUSE, Socket};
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
    /// Whether the last wait for an answer was in vain.
    is_silent: bool,
    /// The leases whose ends found the socket full.
    unsent_closes: Vec<u64>,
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
        Ok(Self { socket, number: 0, is_silent: false, unsent_closes: Vec::new() })
    }

    /// The number that the next request will have.
    pub fn next_number(&self) -> u64 {
        self.number + 1
    }

    pub fn ask(&mut self, request: Request) -> Result<(Answer, Vec<Descriptor>)> {
        let deadline = Instant::now() + PATIENCE;
        self.number += 1;
        // The socket is full while the exporter works off what it was sent when it was stopped.
        while let Err(error) = self.send(request) {
            if error != Errno::AGAIN || Instant::now() > deadline {
                return Err(explain(error));
            }
            std::thread::sleep(PAUSE);
        }
        self.answer(PATIENCE, PATIENCE)
    }

    /// If the exporter cannot be told now, it is told by a later `send_closes`, or by the connection's end.
    pub fn close(&mut self, lease: u64) {
        self.unsent_closes.push(lease);
        self.send_closes();
    }

    pub fn send_closes(&mut self) {
        while let Some(&lease) = self.unsent_closes.last() {
            self.number += 1;
            if self.send(Request::Close { lease }).is_err() {
                return;
            }
            self.unsent_closes.pop();
            let patience = if self.is_silent { Duration::ZERO } else { PATIENCE_TO_CLOSE };
            let _ = self.answer(patience, PATIENCE_TO_CLOSE);
        }
    }

    /// The error that says so, if the exporter has ended. No answer may be awaited.
    pub fn ended(&self) -> Option<Error> {
        self.socket.receive(Instant::now()).err().filter(|&it| it == Errno::CONNRESET).map(explain)
    }

    /// Late answers are read first, since the exporter drops an answer for which there is no room.
    fn send(&mut self, request: Request) -> std::result::Result<(), Errno> {
        while self.socket.receive(Instant::now()).is_ok() {
            self.is_silent = false;
        }
        self.socket.send(&request.encode(self.number), &[])
    }

    /// The answer to the last request. `later` is the patience once a late answer has shown that the
    /// exporter is at work again.
    fn answer(&mut self, first: Duration, later: Duration) -> Result<(Answer, Vec<Descriptor>)> {
        let began = Instant::now();
        let mut deadline = began + first;
        loop {
            let received = self.socket.receive(deadline);
            (self.is_silent, deadline) = (received.is_err(), began + later);
            let (message, descriptors) = received.map_err(explain)?;
            match Answer::decode(&message).ok_or_else(unexpected)? {
                (number, _) if number != self.number => {}
                (_, Answer::Refused(status, why)) => {
                    return Err(Error::new(status, format!("in the exporting process: {why}")));
                }
                (_, answer) => return Ok((answer, descriptors)),
            }
        }
    }
}
