//! Decodes PyTorch's memory snapshot, and takes its history if it has one, else its state.

use std::io::{BufReader, Read};

use anyhow::{Result, anyhow, ensure};
use serde::Deserialize;

use super::records::Snapshot;
use super::{Input, OtherFormat, history, pickle, stacks};
use crate::escape;
use crate::state::{HOW_TO_RECORD, State};

pub fn parse_pickle(mut reader: BufReader<impl Read>) -> Result<Input> {
    let store = pickle::load(&mut reader)?;
    drop(reader);
    let snapshot = stacks::sharing(|| store.read(decode))?;
    drop(store);
    interpret(snapshot)
}

fn decode(root: pickle::Value) -> Result<Snapshot> {
    // `torch.cuda.memory_snapshot()` gives only the list of segments.
    let snapshot = if root.is_list() {
        Vec::deserialize(root).map(|segments| Snapshot { segments, ..Snapshot::default() })
    } else {
        ensure!(
            root.has_key("segments"),
            OtherFormat("this pickle is not a PyTorch memory snapshot: it has no \"segments\"")
        );
        Snapshot::deserialize(root)
    };
    snapshot.map_err(|error| {
        let cause = escape::excerpt(&error.to_string());
        anyhow!("this pickle is not a PyTorch memory snapshot: {cause}")
    })
}

pub fn interpret(snapshot: Snapshot) -> Result<Input> {
    let traces = history::traces(&snapshot)?;
    if !traces.is_empty() {
        return Ok(Input::History(traces));
    }
    ensure!(
        !snapshot.segments.is_empty(),
        "this snapshot has no history, and PyTorch held no memory. {HOW_TO_RECORD}"
    );
    State::of_each_device(snapshot.segments).map(Input::State)
}
