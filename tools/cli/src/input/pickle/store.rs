//! A pickle's values, packed about as tightly as in the file.

use std::io::Read;

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

#[derive(Clone, Copy, PartialEq)]
#[repr(u8)]
pub enum Tag {
    None,
    Bool,
    Unsigned,
    Negative,
    Float,
    /// An integer of more than 64 bits, whose value is not kept.
    Huge,
    /// An index into the store's objects.
    Object,
}

/// A scalar, or a reference to an object.
#[derive(Clone, Copy)]
pub struct Item(pub Tag, pub u64);

impl Item {
    /// Packed, an item is a byte with its tag and its width, and then that many bytes.
    fn pack(self, out: &mut Vec<u8>) {
        let width = 8 - self.1.leading_zeros() as usize / 8;
        out.push((self.0 as u8) << 4 | width as u8);
        out.extend_from_slice(&self.1.to_le_bytes());
        out.truncate(out.len() - (8 - width));
    }

    pub fn unpack(packed: &mut &[u8]) -> Option<Self> {
        use Tag::{Bool, Float, Huge, Negative, Object, Unsigned};
        const TAGS: [Tag; 7] = [Tag::None, Bool, Unsigned, Negative, Float, Huge, Object];
        let head = usize::from(*packed.split_off_first()?);
        Some(Self(TAGS[head >> 4], little_endian(packed.split_off(..head & 15)?)))
    }
}

pub fn little_endian(bytes: &[u8]) -> u64 {
    bytes.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte))
}

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    /// A string, or bytes.
    Text,
    /// A list, a tuple or a set.
    List,
    /// Its items are keys and values in turn.
    Dict,
}

struct Object {
    start: u32,
    end: u32,
    kind: Kind,
    /// Its contents are in `Store::grown`.
    has_grown: bool,
}

#[derive(Default)]
pub struct Store {
    objects: Vec<Object>,
    /// Each text's bytes, and each container's packed items.
    contents: Vec<u8>,
    /// The containers that were filled in several batches, as Python does past 1000 items.
    grown: HashMap<usize, Vec<u8>>,
    pub root: Option<Item>,
}

impl Store {
    pub fn add_container(&mut self, kind: Kind) -> Item {
        self.objects.push(Object { start: 0, end: 0, kind, has_grown: false });
        Item(Tag::Object, self.objects.len() as u64 - 1)
    }

    pub fn add_text(&mut self, reader: impl Read, length: u64) -> Result<Item> {
        let start = self.end()?;
        let read = reader.take(length).read_to_end(&mut self.contents)?;
        ensure!(read as u64 == length, super::machine::CUT_SHORT);
        self.objects.push(Object { start, end: self.end()?, kind: Kind::Text, has_grown: false });
        Ok(Item(Tag::Object, self.objects.len() as u64 - 1))
    }

    pub fn kind(&self, object: usize) -> Kind {
        self.objects[object].kind
    }

    pub fn extend(&mut self, container: usize, items: &[Item]) -> Result<()> {
        let Object { start, end, .. } = self.objects[container];
        if start == end {
            let start = self.end()?;
            items.iter().for_each(|item| item.pack(&mut self.contents));
            (self.objects[container].start, self.objects[container].end) = (start, self.end()?);
        } else {
            let first_batch = || self.contents[start as usize..end as usize].to_vec();
            let packed = self.grown.entry(container).or_insert_with(first_batch);
            items.iter().for_each(|item| item.pack(packed));
            self.objects[container].has_grown = true;
        }
        Ok(())
    }

    pub fn contents(&self, object: usize) -> &[u8] {
        match self.objects[object] {
            Object { has_grown: true, .. } => &self.grown[&object],
            Object { start, end, .. } => &self.contents[start as usize..end as usize],
        }
    }

    pub fn size(&self) -> usize {
        self.contents.len() + self.grown.values().map(Vec::len).sum::<usize>()
    }

    fn end(&self) -> Result<u32> {
        self.contents.len().try_into().context("a pickle's values may take at most 4 GiB")
    }
}
