//! Follows the opcodes that plain data needs, in protocols 2 to 5.

use std::io::{BufReader, ErrorKind, Read};

use anyhow::{Context, Result, anyhow, bail, ensure};

use super::store::{Item, Kind, Store, Tag, little_endian};
use crate::input::OtherFormat;

pub const CUT_SHORT: &str = "the pickle is cut short";
const DAMAGED: &str = "the pickle is damaged";

struct Machine<'a, R> {
    reader: &'a mut BufReader<R>,
    store: Store,
    stack: Vec<Item>,
    marks: Vec<usize>,
    /// Indexes of objects. Picklers remember no scalar.
    memo: Vec<u32>,
}

/// Reads up to the next STOP.
pub fn run(reader: &mut BufReader<impl Read>) -> Result<Store> {
    let (stack, marks, memo) = Default::default();
    let mut machine = Machine { reader, store: Store::default(), stack, marks, memo };
    loop {
        match machine.bytes()? {
            [b'.'] => break,
            [code] => machine.step(code)?,
        }
    }
    ensure!(machine.stack.len() == 1 && machine.marks.is_empty(), DAMAGED);
    machine.store.root = machine.stack.pop();
    Ok(machine.store)
}

impl<R: Read> Machine<'_, R> {
    #[inline]
    fn step(&mut self, code: u8) -> Result<()> {
        let item = match code {
            0x80 => return self.bytes::<1>().map(drop), // PROTO
            0x95 => return self.bytes::<8>().map(drop), // FRAME
            b'(' => {
                self.marks.push(self.stack.len());
                return Ok(());
            }
            b'N' => Item(Tag::None, 0),
            0x88 | 0x89 => Item(Tag::Bool, u64::from(code == 0x88)),
            b'K' => Item(Tag::Unsigned, self.number::<1>()?),
            b'M' => Item(Tag::Unsigned, self.number::<2>()?),
            b'J' => integer(i32::from_le_bytes(self.bytes()?).into()),
            0x8a => self.long_integer()?,
            b'G' => Item(Tag::Float, u64::from_be_bytes(self.bytes()?)),
            // Strings and bytes, after a length of 1, 4 or 8 bytes.
            0x8c | b'C' | b'U' => self.text::<1>()?,
            b'X' | b'B' | b'T' => self.text::<4>()?,
            0x8d | 0x8e => self.text::<8>()?,
            b')' | b']' | 0x8f => self.store.add_container(Kind::List),
            b'}' => self.store.add_container(Kind::Dict),
            // MEMOIZE, BINPUT and LONG_BINPUT, then BINGET and LONG_BINGET.
            0x94 => return self.remember::<0>(),
            b'q' => return self.remember::<1>(),
            b'r' => return self.remember::<4>(),
            b'h' => self.recall::<1>()?,
            b'j' => self.recall::<4>()?,
            // TUPLE1 to TUPLE3, then TUPLE and FROZENSET.
            0x85..=0x87 => self.tuple(Some(usize::from(code - 0x84)))?,
            b't' | 0x91 => self.tuple(None)?,
            // APPEND and SETITEM, then APPENDS, ADDITEMS and SETITEMS.
            b'a' => return self.fill(Kind::List, Some(1)),
            b's' => return self.fill(Kind::Dict, Some(2)),
            b'e' | 0x90 => return self.fill(Kind::List, None),
            b'u' => return self.fill(Kind::Dict, None),
            b'c' | 0x93 => bail!(OtherFormat(
                "the pickle holds Python objects, and a memory snapshot holds only plain data. \
                 Write one with torch.cuda.memory._dump_snapshot(FILE)"
            )),
            _ => bail!("{DAMAGED}, or is no memory snapshot: it has opcode {code:#04x}"),
        };
        self.stack.push(item);
        Ok(())
    }

    #[inline]
    fn read(&mut self, bytes: &mut [u8]) -> Result<()> {
        self.reader.read_exact(bytes).map_err(|error| match error.kind() {
            ErrorKind::UnexpectedEof => anyhow!(CUT_SHORT),
            _ => error.into(),
        })
    }

    #[inline]
    fn bytes<const WIDTH: usize>(&mut self) -> Result<[u8; WIDTH]> {
        let mut bytes = [0; WIDTH];
        self.read(&mut bytes)?;
        Ok(bytes)
    }

    #[inline]
    fn number<const WIDTH: usize>(&mut self) -> Result<u64> {
        Ok(little_endian(&self.bytes::<WIDTH>()?))
    }

    fn long_integer(&mut self) -> Result<Item> {
        let (width, mut bytes) = (self.number::<1>()? as usize, [0; 255]);
        self.read(&mut bytes[..width])?;
        Ok(match bytes[..width].split_last() {
            None => integer(0),
            Some(_) if width > size_of::<i128>() => Item(Tag::Huge, 0),
            Some((&highest, rest)) => {
                let shift_in = |number: i128, &byte| number << 8 | i128::from(byte);
                integer(rest.iter().rfold(i128::from(highest as i8), shift_in))
            }
        })
    }

    fn text<const WIDTH: usize>(&mut self) -> Result<Item> {
        let length = self.number::<WIDTH>()?;
        self.store.add_text(&mut *self.reader, length)
    }

    fn remember<const WIDTH: usize>(&mut self) -> Result<()> {
        // Picklers number the memo in order.
        ensure!(WIDTH == 0 || self.number::<WIDTH>()? == self.memo.len() as u64, DAMAGED);
        let Some(&Item(Tag::Object, object)) = self.stack.last() else { bail!(DAMAGED) };
        self.memo.push(object as u32);
        Ok(())
    }

    #[inline]
    fn recall<const WIDTH: usize>(&mut self) -> Result<Item> {
        let index = self.number::<WIDTH>()? as usize;
        Ok(Item(Tag::Object, u64::from(*self.memo.get(index).context(DAMAGED)?)))
    }

    /// Where the top `count` items begin, or those since the last mark.
    fn operands(&mut self, count: Option<usize>) -> Result<usize> {
        let from = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop(),
        };
        from.filter(|&from| from <= self.stack.len()).context(DAMAGED)
    }

    fn tuple(&mut self, count: Option<usize>) -> Result<Item> {
        let (from, tuple) = (self.operands(count)?, self.store.add_container(Kind::List));
        self.store.extend(tuple.1 as usize, &self.stack[from..])?;
        self.stack.truncate(from);
        Ok(tuple)
    }

    /// Moves the operands into the container below them.
    fn fill(&mut self, kind: Kind, count: Option<usize>) -> Result<()> {
        let from = self.operands(count)?;
        let ([.., Item(Tag::Object, container)], items) = self.stack.split_at(from) else {
            bail!(DAMAGED)
        };
        let is_whole = kind == Kind::List || items.len() % 2 == 0;
        ensure!(self.store.kind(*container as usize) == kind && is_whole, DAMAGED);
        self.store.extend(*container as usize, items)?;
        self.stack.truncate(from);
        Ok(())
    }
}

fn integer(number: i128) -> Item {
    match (u64::try_from(number), i64::try_from(number)) {
        (Ok(number), _) => Item(Tag::Unsigned, number),
        (_, Ok(number)) => Item(Tag::Negative, number as u64),
        _ => Item(Tag::Huge, 0),
    }
}
