//! Measures a pickle before it is read.
//!
//! The pickle library runs no code, but it recurses, and copies a shared value at each reference,
//! so a few crafted bytes could overflow the stack or take for ever. This pass follows the
//! opcodes that plain data needs, and keeps only each value's depth and expanded size.

use anyhow::{Context, Result, bail, ensure};

pub const EMPTY_LIST: u8 = b']';

const MAX_DEPTH: u32 = 32;
/// About six make an event.
const MAX_VALUES: usize = 100_000_000;
/// Far above what shared frames make a real snapshot expand to.
const MAX_EXPANSION: u64 = 2000;
/// What a small file may expand to all the same.
const MIN_BUDGET: u64 = 1 << 26;

#[derive(Clone, Copy)]
struct Measure {
    depth: u32,
    size: u64,
    /// Part of another value, whose measure would go stale if this one still grew.
    nested: bool,
    remembered: bool,
}

#[derive(Default)]
struct Machine<'a> {
    rest: &'a [u8],
    values: Vec<Measure>,
    stack: Vec<usize>,
    marks: Vec<usize>,
    memo: Vec<usize>,
    budget: u64,
}

/// Fails unless the pickle is plain data within the limits. Returns its first value's opcode.
pub fn check(bytes: &[u8]) -> Result<u8> {
    let budget = MIN_BUDGET.max(bytes.len() as u64 * MAX_EXPANSION);
    let mut machine = Machine { rest: bytes, budget, ..Machine::default() };
    let mut first = 0;
    loop {
        let code = machine.number(1)? as u8;
        if code == b'.' {
            return Ok(first);
        }
        if machine.values.is_empty() {
            first = code;
        }
        machine.step(code)?;
        let values = machine.values.len().max(machine.stack.len());
        ensure!(values <= MAX_VALUES, "the pickle may hold at most {MAX_VALUES} values");
    }
}

const DAMAGED: &str = "the pickle is damaged";

impl Machine<'_> {
    fn step(&mut self, code: u8) -> Result<()> {
        match code {
            0x80 => self.skip(1)?, // PROTO
            0x95 => self.skip(8)?, // FRAME
            b'(' => {
                ensure!(self.marks.len() < MAX_DEPTH as usize, too_deep());
                self.marks.push(self.stack.len());
            }
            // None, the booleans and the empty containers.
            b'N' | 0x88 | 0x89 | b')' | EMPTY_LIST | b'}' | 0x8f => self.leaf(0)?,
            // Numbers.
            b'K' => self.leaf(1)?,
            b'M' => self.leaf(2)?,
            b'J' => self.leaf(4)?,
            b'G' => self.leaf(8)?,
            // Long integers, strings and bytes, after a length of 1, 4 or 8 bytes.
            0x8a | 0x8c | b'C' | b'U' => self.counted(1)?,
            b'X' | b'B' | b'T' => self.counted(4)?,
            0x8d | 0x8e => self.counted(8)?,
            // The memo: MEMOIZE, BINPUT, LONG_BINPUT, BINGET, LONG_BINGET.
            0x94 => self.remember(0)?,
            b'q' => self.remember(1)?,
            b'r' => self.remember(4)?,
            b'h' => self.recall(1)?,
            b'j' => self.recall(4)?,
            // TUPLE1 to TUPLE3, then TUPLE and FROZENSET.
            0x85..=0x87 => self.collect(Some(usize::from(code - 0x84)), true)?,
            b't' | 0x91 => self.collect(None, true)?,
            // APPEND and SETITEM, then APPENDS, SETITEMS and ADDITEMS.
            b'a' => self.collect(Some(1), false)?,
            b's' => self.collect(Some(2), false)?,
            b'e' | b'u' | 0x90 => self.collect(None, false)?,
            b'c' | 0x93 => bail!(
                "the pickle holds Python objects, and a memory snapshot holds only plain data. \
                 Write one with torch.cuda.memory._dump_snapshot(FILE)"
            ),
            _ => bail!("{DAMAGED}, or is no memory snapshot: it has opcode {code:#04x}"),
        }
        Ok(())
    }

    fn take(&mut self, length: u64) -> Result<&[u8]> {
        self.rest.split_off(..length as usize).context("the pickle is cut short")
    }

    fn skip(&mut self, length: u64) -> Result<()> {
        self.take(length).map(drop)
    }

    fn number(&mut self, width: u64) -> Result<u64> {
        Ok(self.take(width)?.iter().rfold(0, |number, &byte| number << 8 | u64::from(byte)))
    }

    fn counted(&mut self, width: u64) -> Result<()> {
        let length = self.number(width)?;
        self.leaf(length)
    }

    fn leaf(&mut self, length: u64) -> Result<()> {
        self.skip(length)?;
        self.stack.push(self.values.len());
        self.values.push(Measure { depth: 1, size: length + 8, nested: false, remembered: false });
        Ok(())
    }

    fn remember(&mut self, width: u64) -> Result<()> {
        // Picklers number the memo in order, and enter each value once.
        ensure!(width == 0 || self.number(width)? == self.memo.len() as u64, DAMAGED);
        let value = *self.stack.last().context(DAMAGED)?;
        ensure!(!std::mem::replace(&mut self.values[value].remembered, true), DAMAGED);
        self.memo.push(value);
        Ok(())
    }

    fn recall(&mut self, width: u64) -> Result<()> {
        let index = self.number(width)? as usize;
        self.stack.push(*self.memo.get(index).context(DAMAGED)?);
        Ok(())
    }

    /// Moves the top `count` values, or those since the mark, into a new container or into the
    /// one below them.
    fn collect(&mut self, count: Option<usize>, new: bool) -> Result<()> {
        let from = match count {
            Some(count) => self.stack.len().checked_sub(count),
            None => self.marks.pop(),
        };
        let from = from.filter(|&from| from <= self.stack.len()).context(DAMAGED)?;
        let (mut depth, mut size) = (0, 0u64);
        for item in self.stack.drain(from..) {
            let item = &mut self.values[item];
            item.nested = true;
            (depth, size) = (depth.max(item.depth), size.saturating_add(item.size));
        }
        if new {
            self.leaf(0)?;
        }
        let container = &mut self.values[*self.stack.last().context(DAMAGED)?];
        ensure!(!container.nested, "the pickle contains itself, and so is no memory snapshot");
        container.depth = container.depth.max(depth + 1);
        container.size = container.size.saturating_add(size);
        ensure!(container.depth <= MAX_DEPTH, too_deep());
        ensure!(
            container.size <= self.budget,
            "the pickle's shared values may expand to at most {MAX_EXPANSION} times its size"
        );
        Ok(())
    }
}

fn too_deep() -> String {
    format!("the pickle may nest at most {MAX_DEPTH} deep")
}
