//! Reads the files that the command takes. docs/formats.md describes them and their limits.

mod builder;
mod files;
mod heaps;
mod history;
mod json;
mod lossy;
mod pickle;
mod profiler;
mod pytorch;
pub mod records;
mod rmm;
mod stacks;
mod text;

use std::fmt;
use std::io::{self, BufRead, BufReader, Cursor, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;
use zip::ZipArchive;

use crate::snapshot::Snapshot;
use crate::state::{HOW_TO_RECORD, State};
use crate::trace::Trace;
pub use files::{File, each_file};

/// The most bytes in a pickle or a JSON file, which are kept in memory while they are decoded.
const MAX_WHOLE_BYTES: u64 = 2 << 30;
const TOO_LARGE: &str = "a pickle or a JSON file may have at most 2 GiB. Record fewer steps, or \
    give _record_memory_history a lower max_entries";
const BUFFER_BYTES: usize = 1 << 16;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";
const ZIP_MAGIC: &[u8] = b"PK\x03\x04";

/// What a file holds.
pub enum Input {
    /// One workload for each device that was asked for memory.
    History(Vec<Trace>),
    /// A PyTorch snapshot with no history: each device at one moment.
    State(Vec<State>),
    /// The output of `pool_snapshot`.
    Snapshot(Snapshot),
}

impl Input {
    pub fn has_device(&self, device: u32) -> bool {
        match self {
            Self::History(traces) => traces.iter().any(|trace| trace.device == device),
            Self::State(states) => states.iter().any(|state| state.device == device),
            Self::Snapshot(snapshot) => snapshot.devices.iter().any(|pool| pool.device == device),
        }
    }

    pub fn history(self) -> Result<Vec<Trace>> {
        match self {
            Self::History(traces) => Ok(traces),
            Self::State(_) => bail!(
                "this snapshot has no history to replay, but `vmmpool report` shows its state. \
                 {HOW_TO_RECORD}"
            ),
            Self::Snapshot(_) => bail!(OtherFormat(
                "a pool snapshot has no history to replay. Record one with VMMPOOL_TRACE=FILE, \
                 or give this file to `vmmpool report`"
            )),
        }
    }
}

/// The error for a file that is something else, as opposed to a damaged recording.
#[derive(Debug)]
pub struct OtherFormat(&'static str);

impl fmt::Display for OtherFormat {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str(self.0)
    }
}

/// Reads every history at the path. Any file that is not one is an error.
pub fn read(path: &Path) -> Result<Vec<Trace>> {
    let mut found = Vec::new();
    each_file(path, &mut |file, input| {
        found.push(input.and_then(Input::history).context(file.path));
    });
    Ok(found.into_iter().collect::<Result<Vec<_>>>()?.into_iter().flatten().collect())
}

/// Reads one file, plain or gzipped, telling its format from its first bytes. `length` is 0 if it
/// is not known.
pub fn parse(reader: impl Read, length: u64) -> Result<Input> {
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    if reader.fill_buf()?.starts_with(b"\x1f\x8b") {
        parse_plain(Box::new(MultiGzDecoder::new(reader)), 0)
    } else {
        parse_plain(Box::new(reader), length)
    }
}

fn parse_plain(reader: Box<dyn Read + '_>, length: u64) -> Result<Input> {
    let mut reader = BufReader::with_capacity(BUFFER_BYTES, reader);
    if reader.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    let traces = match reader.fill_buf()?.trim_ascii_start() {
        [0x80, ..] => return parse_pickle(Box::new(reader), length),
        [b'{' | b'[', ..] => return json::parse(whole(reader, length)?),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("this is UTF-16 text: save it as UTF-8"),
        head if head.starts_with(ZIP_MAGIC) => {
            let mut archive = ZipArchive::new(Cursor::new(whole(reader, length)?))?;
            let index = files::saved_object(&archive).context("unpack this archive first")?;
            let member = archive.by_index(index)?;
            let length = member.size();
            return parse_pickle(Box::new(member), length);
        }
        head if head.get(257..262) == Some(b"ustar") => {
            bail!(OtherFormat("this is a tar archive: unpack it, and give the folder"))
        }
        head => {
            let head = String::from_utf8_lossy(head);
            let mut lines = head.lines().map(str::trim);
            let first = lines.find(|line| !line.is_empty() && !line.starts_with('#')).unwrap_or("");
            // A trace's lines start with one small letter.
            let is_event = |word: &str| matches!(word.as_bytes(), [b'a'..=b'z']);
            if first.split_whitespace().next().is_none_or(is_event) {
                text::parse(reader)?
            } else if rmm::is_header(first) {
                rmm::parse(reader)?
            } else {
                let formats = "this is no trace, snapshot, profiler's trace or RMM log";
                text::parse(reader).context(OtherFormat(formats))?
            }
        }
    };
    ensure!(!traces.is_empty(), "there is no allocation in it");
    Ok(Input::History(traces))
}

fn parse_pickle(reader: Box<dyn Read + '_>, length: u64) -> Result<Input> {
    pytorch::parse_pickle(BufReader::with_capacity(BUFFER_BYTES, Limited::new(reader, length)?))
}

fn whole(reader: impl Read, length: u64) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    Limited::new(reader, length)?.read_to_end(&mut bytes)?;
    Ok(bytes)
}

/// Fails past `MAX_WHOLE_BYTES`: at once where the length is known.
struct Limited<R>(io::Take<R>);

impl<R: Read> Limited<R> {
    fn new(reader: R, length: u64) -> Result<Self> {
        ensure!(length <= MAX_WHOLE_BYTES, TOO_LARGE);
        Ok(Self(reader.take(MAX_WHOLE_BYTES + 1)))
    }
}

impl<R: Read> Read for Limited<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let read = self.0.read(buffer)?;
        if self.0.limit() == 0 { Err(io::Error::other(TOO_LARGE)) } else { Ok(read) }
    }
}
