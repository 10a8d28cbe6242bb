//! Device work. It is checked, and its bytes are moved, when it is submitted: in a program with no
//! race that is one of the orders the device could have chosen. Only its completion comes late.

use super::{Callback, Driver};
use crate::entry::thread;
use crate::error::Result;
use crate::memory::{Actor, Memory, Reach};
use crate::settings::{self, FOREVER};
use crate::time::Line;

#[derive(Clone, Copy)]
pub enum Work {
    Nothing,
    /// A long kernel: it runs until the host waits for it.
    Spin,
    Host(Callback),
    Touch {
        address: u64,
        size: u64,
        is_write: bool,
    },
    /// Sets 32-bit word `i` to `first + i * step`. The size need not be whole words.
    Fill {
        address: u64,
        size: u64,
        first: u32,
        step: u32,
    },
    /// Adds to a 32-bit counter the number of words that differ from `first + i`.
    Count {
        address: u64,
        size: u64,
        first: u32,
        counter: u64,
    },
    Expect {
        address: u64,
        size: u64,
        value: u8,
    },
    Copy {
        to: u64,
        from: u64,
        size: u64,
        is_peer: bool,
    },
}

impl Driver {
    pub fn submit(&mut self, stream: u64, work: Work) -> Result {
        let line = self.line(stream)?;
        match self.route(line)? {
            Some(member) => self.capture_work(member, work),
            None => {
                self.begin_operation(line);
                self.execute(line, work);
            }
        }
        Ok(())
    }

    pub(super) fn execute(&mut self, line: Line, work: Work) {
        let stream = &mut self.streams.lines[line];
        if let Work::Host(callback) = work {
            let after = stream.clock.clone();
            let stamp = stream.clock.tick(line, 0, &mut self.time);
            self.time.block(stamp);
            return self.schedule(callback, after, Some(line));
        }
        let latency = match work {
            Work::Spin => FOREVER,
            _ => stream.latency.unwrap_or_else(|| settings::LATENCY.get()),
        };
        let context = &self.contexts[stream.context];
        let actor = Actor {
            function: thread::function(),
            device: context.device,
            peers: context.peers,
            stamp: stream.clock.tick(line, latency, &mut self.time),
            clock: &stream.clock,
            time: &self.time,
        };
        perform(work, &actor, &mut self.memory);
    }
}

fn word(first: u32, step: u32, offset: usize) -> [u8; 4] {
    first.wrapping_add(step.wrapping_mul((offset / 4) as u32)).to_le_bytes()
}

fn perform(work: Work, actor: &Actor, memory: &mut Memory) {
    match work {
        Work::Nothing | Work::Spin | Work::Host(_) => {}
        Work::Touch { address, size, is_write } => {
            memory.touch(actor, Reach::Kernel, address, size, is_write)
        }
        Work::Fill { address, size, first, step } => {
            memory.touch(actor, Reach::Kernel, address, size, true);
            let is_one_byte = step == 0 && first == first.rotate_left(8);
            memory.visit(address, size, |offset, bytes| {
                if is_one_byte {
                    return bytes.fill(first as u8);
                }
                for (index, chunk) in bytes.chunks_exact_mut(4).enumerate() {
                    chunk.copy_from_slice(&word(first, step, offset + 4 * index));
                }
            });
        }
        Work::Count { address, size, first, counter } => {
            read_kept(actor, memory, address, size);
            let mut wrong = 0;
            memory.visit(address, size, |offset, bytes| {
                let words = bytes.chunks_exact(4).enumerate();
                wrong += words
                    .filter(|&(index, chunk)| chunk != word(first, 1, offset + 4 * index))
                    .count();
            });
            // Atomic additions do not race with each other, just as reads do not.
            memory.touch(actor, Reach::Kernel, counter, 4, false);
            memory.visit(counter, 4, |_, bytes| {
                let old = u32::from_le_bytes(bytes.try_into().expect("an aligned word"));
                bytes.copy_from_slice(&old.wrapping_add(wrong as u32).to_le_bytes());
            });
        }
        Work::Expect { address, size, value } => {
            read_kept(actor, memory, address, size);
            memory.visit(address, size, |offset, bytes| {
                if let Some(index) = bytes.iter().position(|&byte| byte != value) {
                    let at = address + (offset + index) as u64;
                    stop!("wrong bytes: {at:#x} holds {:#04x}, not {value:#04x}", bytes[index]);
                }
            });
        }
        Work::Copy { to, from, size, is_peer } => {
            let is_staged = is_peer || memory.is_on_host(to) || memory.is_on_host(from);
            let reach = if is_staged { Reach::Staged } else { Reach::Copy };
            for (address, is_write) in [(from, false), (to, true)] {
                if !memory.is_pageable(address) {
                    memory.touch(actor, reach, address, size, is_write);
                }
            }
            match (memory.is_on_host(from), memory.is_on_host(to)) {
                (false, true) => memory.transfers.bytes_to_host += size,
                (true, false) => memory.transfers.bytes_to_device += size,
                _ => {}
            }
            copy_bytes(memory, to, from, size);
        }
    }
}

/// A read whose bytes matter, so that dropped ones must not pass for right.
fn read_kept(actor: &Actor, memory: &mut Memory, address: u64, size: u64) {
    memory.touch(actor, Reach::Kernel, address, size, false);
    if !memory.has_bytes(address) {
        stop!("{}: checking device bytes needs the `bytes` setting", actor.function);
    }
}

/// Whole pages go back to the kernel, so that saving a large model takes none of the host's memory.
fn clear_pinned(bytes: &mut [u8]) {
    /// A multiple of any host's page.
    #[repr(C, align(65536))]
    struct Pages([u8; 65536]);
    // SAFETY: any bytes are valid `Pages`.
    let (before, pages, after) = unsafe { bytes.align_to_mut::<Pages>() };
    let (start, length) = (pages.as_mut_ptr().cast(), size_of_val(pages));
    // SAFETY: pinned memory is a private, anonymous mapping, whose dropped pages read as zeros.
    if unsafe { libc::madvise(start, length, libc::MADV_DONTNEED) } != 0 {
        pages.iter_mut().for_each(|pages| pages.0.fill(0));
    }
    before.fill(0);
    after.fill(0);
}

fn copy_bytes(memory: &mut Memory, to: u64, from: u64, size: u64) {
    const CHUNK: u64 = 1 << 16;
    if !memory.has_bytes(to) {
        return;
    }
    let (is_to_pageable, is_from_pageable) = (memory.is_pageable(to), memory.is_pageable(from));
    if !memory.has_bytes(from) && memory.is_on_host(to) && !is_to_pageable {
        return memory.visit(to, size, |_, bytes| clear_pinned(bytes));
    }
    // Stays zero where the source's bytes are not kept.
    let mut buffer = vec![0; size.min(CHUNK) as usize];
    for done in (0..size).step_by(CHUNK as usize) {
        let length = CHUNK.min(size - done);
        let buffer = &mut buffer[..length as usize];
        if is_from_pageable {
            // SAFETY: the caller of the copy vouches for host memory that the driver does not know.
            unsafe { buffer.as_mut_ptr().copy_from((from + done) as *const u8, buffer.len()) };
        } else {
            memory.visit(from + done, length, |offset, bytes| {
                buffer[offset..][..bytes.len()].copy_from_slice(bytes)
            });
        }
        if is_to_pageable {
            // SAFETY: as above.
            unsafe { buffer.as_ptr().copy_to((to + done) as *mut u8, buffer.len()) };
        } else {
            memory.visit(to + done, length, |offset, bytes| {
                bytes.copy_from_slice(&buffer[offset..][..bytes.len()])
            });
        }
    }
}
