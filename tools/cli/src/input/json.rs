//! Tells the JSON formats apart, in the one pass that reads a large file.

use anyhow::{Result, anyhow, bail};
use serde::Deserialize;
use serde::de::IgnoredAny;

use super::records::{Entry, Segment, Settings, Snapshot};
use super::{Input, OtherFormat, profiler, pytorch, stacks};
use crate::{escape, snapshot};

#[derive(Default, Deserialize)]
#[serde(default)]
struct Document {
    // A pool snapshot.
    format: Option<IgnoredAny>,
    // PyTorch's memory snapshot.
    segments: Option<Vec<Segment>>,
    device_traces: Vec<Vec<Entry>>,
    allocator_settings: Settings,
    // Its profiler's trace.
    #[serde(rename = "traceEvents")]
    events: Option<profiler::Events>,
    #[serde(rename = "deviceProperties")]
    devices: Vec<profiler::Device>,
}

/// What follows an object of no known format is not read, as the file may be a log in JSON lines.
fn object(json: &[u8]) -> serde_json::Result<Document> {
    let mut reader = serde_json::Deserializer::from_slice(json);
    let document = Document::deserialize(&mut reader)?;
    if document.format.is_some() || document.segments.is_some() || document.events.is_some() {
        reader.end()?;
    }
    Ok(document)
}

pub fn parse(json: Vec<u8>) -> Result<Input> {
    let is_list = json.trim_ascii_start().starts_with(b"[");
    let document = stacks::sharing(|| match is_list {
        // `torch.cuda.memory_snapshot()` gives only the list of segments.
        true => {
            serde_json::from_slice(&json).map(|segments| Document { segments, ..<_>::default() })
        }
        false => object(&json),
    });
    // The lines of a log often start with a bracket too, as `[rank0]:` does.
    let is_log = matches!(json.trim_ascii_start(), [b'[', next, ..] if next.is_ascii_alphabetic());
    let document = document.map_err(|error| {
        let cause = anyhow!(escape::excerpt(&error.to_string()));
        match (error.is_data(), is_list) {
            _ if is_log => cause.context(OtherFormat("this is not JSON, nor any other recording")),
            (true, true) => cause.context(OtherFormat("this JSON is not a list of segments")),
            (true, false) => cause.context("this JSON has a field that cannot be read"),
            (false, _) if error.is_eof() => {
                cause.context("this is not valid JSON: it is cut short")
            }
            (false, _) => cause.context("this is not valid JSON"),
        }
    })?;
    match document {
        Document { segments: Some(segments), device_traces, allocator_settings, .. } => {
            drop(json);
            pytorch::interpret(Snapshot { segments, device_traces, allocator_settings })
        }
        Document { events: Some(events), devices, .. } => {
            drop(json);
            profiler::traces(events, &devices).map(Input::History)
        }
        Document { format: Some(_), .. } => snapshot::Snapshot::parse(&json).map(Input::Snapshot),
        _ => bail!(OtherFormat(
            "this JSON is not a pool snapshot, a PyTorch memory snapshot or a profiler's trace: \
             it has no \"format\", \"segments\" or \"traceEvents\""
        )),
    }
}
