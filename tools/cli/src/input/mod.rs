//! Reads the files that the command takes. docs/formats.md describes them and their limits.

mod builder;
mod heaps;
mod history;
mod opcodes;
mod pickle;
mod pytorch;
mod records;
mod text;

use std::fs::File;
use std::io::{BufRead, BufReader, Read};
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use flate2::bufread::MultiGzDecoder;

use crate::progress;
use crate::snapshot::Snapshot;
use crate::trace::Trace;

/// The most bytes in a pickle or a pool snapshot, which are read whole.
const MAX_WHOLE_BYTES: u64 = 2 << 30;
const BYTE_ORDER_MARK: &[u8] = b"\xef\xbb\xbf";

/// What a file holds.
#[derive(Debug)]
pub enum Input {
    /// A trace or a PyTorch snapshot: one workload for each device that was asked for memory.
    History(Vec<Trace>),
    /// The output of `pool_snapshot`.
    Snapshot(Snapshot),
}

/// Whether to read a pickle's call stacks, which takes most of the time.
#[derive(Clone, Copy, PartialEq)]
pub enum Stacks {
    Read,
    Skip,
}

/// Reads a file that has a history to replay, without its call stacks.
pub fn read(path: &Path) -> Result<Vec<Trace>> {
    match read_any(path, Stacks::Skip)? {
        Input::History(traces) => Ok(traces),
        Input::Snapshot(_) => bail!(
            "{}: a pool snapshot has no history to replay. Record one with VMMPOOL_TRACE=FILE, \
             or give this file to `vmmpool report`",
            path.display()
        ),
    }
}

/// Reads any file that the command takes, telling its format from its first bytes.
pub fn read_any(path: &Path, stacks: Stacks) -> Result<Input> {
    let open = || -> Result<Input> {
        let file = File::open(path)?;
        let length = file.metadata()?.len();
        let mut reader = BufReader::new(progress::bar("reading", length).wrap_read(file));
        if let [0x80 | b'{', ..] = reader.fill_buf()? {
            check_whole(length)?;
        }
        parse(reader, stacks)
    };
    open().with_context(|| path.display().to_string())
}

/// Reads a file's contents, plain or gzipped.
pub fn parse(mut reader: impl BufRead, stacks: Stacks) -> Result<Input> {
    if reader.fill_buf()?.starts_with(b"\x1f\x8b") {
        parse_plain(BufReader::new(MultiGzDecoder::new(reader)), stacks)
    } else {
        parse_plain(reader, stacks)
    }
}

fn parse_plain(mut reader: impl BufRead, stacks: Stacks) -> Result<Input> {
    if reader.fill_buf()?.starts_with(BYTE_ORDER_MARK) {
        reader.consume(BYTE_ORDER_MARK.len());
    }
    let traces = match reader.fill_buf()?.trim_ascii_start() {
        [0x80, ..] => pytorch::parse(&whole(reader)?, stacks)?,
        [b'{', ..] => return Ok(Input::Snapshot(Snapshot::parse(&whole(reader)?)?)),
        [0xff, 0xfe, ..] | [0xfe, 0xff, ..] => bail!("this is UTF-16 text: save it as UTF-8"),
        [b'P', b'K', 3, 4, ..] => bail!(
            "this is a zip archive, as torch.save writes. Write a memory snapshot with \
             torch.cuda.memory._dump_snapshot(FILE)"
        ),
        _ => text::parse(reader)?,
    };
    ensure!(!traces.is_empty(), "there is no allocation in it");
    Ok(Input::History(traces))
}

fn whole(reader: impl Read) -> Result<Vec<u8>> {
    let mut bytes = Vec::new();
    reader.take(MAX_WHOLE_BYTES + 1).read_to_end(&mut bytes)?;
    check_whole(bytes.len() as u64)?;
    Ok(bytes)
}

fn check_whole(length: u64) -> Result<()> {
    ensure!(length <= MAX_WHOLE_BYTES, "a snapshot may have at most 2 GiB");
    Ok(())
}
