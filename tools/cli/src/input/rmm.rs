//! Reads the CSV that RMM's logging adaptor writes. A log is of one device.

use std::collections::{HashMap, HashSet};
use std::io::Read;

use anyhow::{Context, Result, bail, ensure};
use csv::{ByteRecord, ReaderBuilder, Trim};

use super::builder::{Builder, MAX_EVENTS};
use crate::escape;
use crate::size::show;
use crate::trace::{Block, Event, StreamId, Trace};

const HEADER: &str = "Thread,Time,Action,Pointer,Size,Stream";
const COLUMNS: [&str; 5] = ["Thread", "Action", "Pointer", "Size", "Stream"];
/// `cudaStreamLegacy` and `cudaStreamPerThread`.
const LEGACY_STREAM: u64 = 1;
const PER_THREAD_STREAM: u64 = 2;

#[derive(Clone, Copy, PartialEq)]
enum Action {
    Allocate,
    Refuse,
    Free,
}

struct Row {
    line: u64,
    action: Action,
    address: u64,
    bytes: u64,
    stream: StreamId,
}

pub fn is_header(line: &str) -> bool {
    let line = line.to_ascii_lowercase();
    line.contains("action") && line.contains("pointer")
}

pub fn parse(reader: impl Read) -> Result<Vec<Trace>> {
    let mut builder = Builder::new(0);
    let rows = rows(reader, &mut builder)?;
    let block =
        |row: &Row| Block { bytes: row.bytes, stream: Some(row.stream), ..Block::default() };

    // A free that no allocation precedes is of a block from before the log.
    let (mut seen, mut live, mut earlier_bytes) = (HashSet::new(), HashMap::new(), 0);
    for row in &rows {
        if row.action != Action::Refuse && seen.insert(row.address) && row.action == Action::Free {
            live.insert(row.address, builder.allocate(block(row))?);
            earlier_bytes += row.bytes;
        }
    }
    if earlier_bytes > 0 {
        builder.caveat(format!(
            "The log began late: it frees {} that it does not allocate. Earlier blocks that it \
             never frees are not counted.",
            show(earlier_bytes)
        ));
    }
    for row @ Row { line, address, .. } in &rows {
        match (row.action, live.get(address)) {
            (Action::Refuse, _) => builder.refuse(block(row))?,
            (Action::Allocate, None) => drop(live.insert(*address, builder.allocate(block(row))?)),
            (Action::Free, Some(&block)) => {
                live.remove(address);
                builder.push(Event::Free(block, Some(row.stream)))?;
            }
            (action, _) => bail!(
                "line {line}: {address:#x} is already {}. Rows are missing or out of order, or \
                 several processes or adaptors wrote this log",
                if action == Action::Free { "freed" } else { "live" }
            ),
        }
    }
    Ok(builder.finish().into_iter().collect())
}

fn rows(reader: impl Read, builder: &mut Builder) -> Result<Vec<Row>> {
    let mut csv = ReaderBuilder::new().flexible(true).trim(Trim::Headers).from_reader(reader);
    let header = csv.byte_headers()?.clone();
    let mut columns = [0; COLUMNS.len()];
    for (column, name) in columns.iter_mut().zip(COLUMNS) {
        let found = header.iter().position(|it| it.eq_ignore_ascii_case(name.as_bytes()));
        *column = found.with_context(|| {
            format!("there is no column {name}. RMM writes {HEADER}, with commas between them")
        })?;
    }
    let (mut rows, mut record) = (Vec::new(), ByteRecord::new());
    while csv.read_byte_record(&mut record)? {
        let line = record.position().map_or(0, csv::Position::line);
        if record.as_slice().trim_ascii().is_empty() {
            continue;
        }
        let fields = columns.map(|column| record.get(column).unwrap_or_default().trim_ascii());
        // RMM writes through a buffer, so a process that dies leaves part of a row.
        let is_cut = record.len() < header.len() || matches!(fields, [.., b"" | b"0x"]);
        if is_cut && !csv.read_byte_record(&mut ByteRecord::new())? {
            let note = format!("Line {line}, the last, is cut short and was left out.");
            builder.caveat(note);
            break;
        }
        let whole = !is_cut && record.len() == header.len();
        ensure!(whole, "line {line}: a row must have the header's {} fields", header.len());
        ensure!(rows.len() < MAX_EVENTS, "there may be at most {MAX_EVENTS} events");
        let row = row(line, fields, builder).with_context(|| format!("line {line}"))?;
        // Empty blocks have no address of their own.
        rows.extend(Some(row).filter(|row| row.bytes > 0));
    }
    Ok(rows)
}

fn row(line: u64, fields: [&[u8]; COLUMNS.len()], builder: &mut Builder) -> Result<Row> {
    let [thread, action, pointer, size, stream] = fields.map(String::from_utf8_lossy);
    let action = match &*action {
        "allocate" => Action::Allocate,
        "allocate failure" => Action::Refuse,
        "free" => Action::Free,
        _ => bail!(expected("Action", "allocate, allocate failure or free", &action)),
    };
    let stream = match handle("Stream", &stream)? {
        LEGACY_STREAM => 0,
        PER_THREAD_STREAM => decimal("Thread", &thread)?,
        handle => handle,
    };
    let (address, bytes) = (handle("Pointer", &pointer)?, decimal("Size", &size)?);
    Ok(Row { line, action, address, bytes, stream: builder.stream(stream)? })
}

fn decimal(column: &str, text: &str) -> Result<u64> {
    text.parse().ok().with_context(|| expected(column, "a whole number in plain digits", text))
}

/// RMM's versions write a null pointer in three ways.
fn handle(column: &str, text: &str) -> Result<u64> {
    let digits = if matches!(text, "(nil)" | "0") { Some("0") } else { text.strip_prefix("0x") };
    let number = digits.and_then(|digits| u64::from_str_radix(digits, 16).ok());
    number.with_context(|| expected(column, "hexadecimal, as in 0x7f00", text))
}

fn expected(column: &str, form: &str, text: &str) -> String {
    format!("{column} must be {form}, not \"{}\"", escape::excerpt(text))
}
