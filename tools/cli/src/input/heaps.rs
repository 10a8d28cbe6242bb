//! The heaps that a trace has declared so far, by their numbers in the file.

use std::collections::HashMap;

use anyhow::{Context, Result, bail, ensure};

use super::builder::Builder;
use crate::heap::{self, quoted};
use crate::trace::{DEFAULT_HEAP, GraphHeap, HeapId};

#[derive(Default)]
pub struct Heaps {
    by_number: HashMap<u64, Declared>,
    /// The number of each heap that is not released, by device and name.
    living: HashMap<(u32, String), u64>,
}

struct Declared {
    device: u32,
    id: HeapId,
    name: String,
    released: bool,
}

impl Heaps {
    /// Declares a heap on the builder's device.
    pub fn declare(
        &mut self,
        number: u64,
        name: String,
        graphs: Option<GraphHeap>,
        builder: &mut Builder,
    ) -> Result<()> {
        let device = builder.trace.device;
        ensure!(number != 0, "a heap's number must be at least 1");
        ensure!(
            !self.by_number.contains_key(&number),
            "heap {number} is already declared: each heap needs a number of its own"
        );
        let key = (device, name.clone());
        if let Some(other) = self.living.get(&key) {
            bail!("heap {other} of device {device} is already named {}", quoted(&name));
        }
        let id = match graphs {
            Some(kind) => builder.declare_graph_heap(&name, kind)?,
            None => builder.declare_heap(&name)?,
        };
        self.living.insert(key, number);
        self.by_number.insert(number, Declared { device, id, name, released: false });
        Ok(())
    }

    /// The heap that a line for `device` calls `number`.
    pub fn find(&mut self, number: u64, device: u32) -> Result<HeapId> {
        let heap = unreleased(&mut self.by_number, number)?;
        ensure!(
            heap.device == device,
            "heap {number} is on device {0}, not {device}: this line needs device={0}",
            heap.device
        );
        Ok(heap.id)
    }

    /// Returns the heap's device, and its id there.
    pub fn release(&mut self, number: u64) -> Result<(u32, HeapId)> {
        let heap = unreleased(&mut self.by_number, number)?;
        ensure!(heap.id != DEFAULT_HEAP, "the default heap cannot be released");
        heap.released = true;
        self.living.remove(&(heap.device, heap.name.clone()));
        Ok((heap.device, heap.id))
    }
}

fn unreleased(heaps: &mut HashMap<u64, Declared>, number: u64) -> Result<&mut Declared> {
    let heap = heaps.get_mut(&number).with_context(|| {
        format!("heap {number} is not declared: a line \"h {number} NAME\" must come first")
    })?;
    ensure!(!heap.released, "heap {number}, {}, is already released", quoted(&heap.name));
    Ok(heap)
}

/// Reads a NAME, in which `%XX` stands for a byte.
pub fn decode_name(word: &str) -> Result<String> {
    const NOT_UTF8: &str = "a heap's name must be UTF-8";
    // Otherwise `h 1 device=1` would declare a heap of that name on device 0.
    ensure!(!word.contains('='), "NAME is missing, or has a \"=\" that must be written %3D");
    // The line's bytes that were not UTF-8 have become this character.
    ensure!(!word.contains(char::REPLACEMENT_CHARACTER), NOT_UTF8);
    let mut parts = word.split('%');
    let mut bytes = Vec::from(parts.next().unwrap_or_default());
    for part in parts {
        let (digits, rest) = (part.split_at_checked(2))
            .filter(|(digits, _)| digits.bytes().all(|digit| digit.is_ascii_hexdigit()))
            .context("a \"%\" in NAME needs two hex digits after it: write %25 for \"%\" itself")?;
        bytes.push(u8::from_str_radix(digits, 16)?);
        bytes.extend(rest.bytes());
    }
    let name = String::from_utf8(bytes).ok().context(NOT_UTF8)?;
    heap::check_name(&name)?;
    Ok(name)
}
