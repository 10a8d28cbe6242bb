//! Turns the snapshot that `torch.cuda.memory._dump_snapshot` writes into traces.

use anyhow::{Result, ensure};

use super::{Stacks, history, opcodes, pickle};
use crate::trace::Trace;

const NO_HISTORY: &str = "this snapshot has no history to replay. Call \
    torch.cuda.memory._record_memory_history() before the job allocates, without \
    enabled=\"state\", and torch.cuda.memory._dump_snapshot(FILE) after it";

pub fn parse(bytes: &[u8], stacks: Stacks) -> Result<Vec<Trace>> {
    let is_list = opcodes::check(bytes)? == opcodes::EMPTY_LIST;
    // `torch.cuda.memory_snapshot()` gives only the list of segments.
    ensure!(!is_list, NO_HISTORY);
    let snapshot = pickle::read(bytes, stacks)?;
    let traces = history::traces(&snapshot)?;
    ensure!(!traces.is_empty(), NO_HISTORY);
    Ok(traces)
}
