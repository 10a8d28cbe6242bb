//! Reads a pickle of plain data. No opcode that names or calls anything is implemented.
//!
//! The pickle libraries build a tree of some 15 times the file's size, and copy a shared value at
//! each reference. Here `machine` streams the file into a `store` of about its own size, and
//! `value` hands serde only the parts that it asks for.

mod machine;
mod store;
mod value;

use std::io::{BufRead, BufReader, Read};

use anyhow::{Result, ensure};

pub use store::Store;
pub use value::{SHARED, Value};

/// How the format that `torch.save` used before zip files begins, after the protocol's number.
const TORCH_SAVE_MAGIC: &[u8] = b"\x8a\x0a\x6c\xfc\x9c\x46\xf9\x20\x6a\xa8\x50\x19";

pub fn load(reader: &mut BufReader<impl Read>) -> Result<Store> {
    let head = reader.fill_buf()?;
    let is_torch_save = head.get(2..).is_some_and(|rest| rest.starts_with(TORCH_SAVE_MAGIC));
    // There the object follows that number, a version and a description of the host. The names of
    // its tensors come last.
    let (before, after) = if is_torch_save { (3, 1) } else { (0, 0) };
    (0..before).try_for_each(|_| machine::run(reader).map(drop))?;
    let store = machine::run(reader)?;
    (0..after).try_for_each(|_| machine::run(reader).map(drop))?;
    // Reaching the end is also what makes a decompressor compare its checksum.
    ensure!(reader.fill_buf()?.is_empty(), "the file goes on after the pickle's end");
    Ok(store)
}
