//! Fragments the pool, then asks for more than any hole. The demo shows it and `doctor` checks it.

use anyhow::{Context, Result, ensure};
use cudasim_api::{Cuda, Stream};
use vmmpool_cli::pool::Pool;
use vmmpool_cli::replay::Allocator;
use vmmpool_cli::stats::Stats;
use vmmpool_cli::trace::Block;

/// The pool just before the large request, and just after it.
pub struct Outcome {
    pub before: Stats,
    pub after: Stats,
    pub request_bytes: u64,
    pub checked_bytes: u64,
}

/// Alternates `pairs` kept and freed blocks, limits the pool to what it then holds, and asks for
/// half of the freed bytes in one piece. Fails unless that is served and every byte is intact.
pub fn close_holes(
    cuda: &Cuda,
    pool: &mut Pool,
    pairs: u8,
    kept_bytes: u64,
    hole_bytes: u64,
) -> Result<Outcome> {
    let stream = cuda.stream_create()?;
    let (mut kept, mut holes) = (Vec::new(), Vec::new());
    for value in 1..=pairs {
        kept.push(Filled::new(cuda, pool, stream, kept_bytes, value)?);
        holes.push(allocate(pool, stream, hole_bytes)?);
    }
    pool.set_limit(pool.stats()?.held_bytes)?;
    for address in holes {
        pool.free(address, Some(stream))?;
    }
    let before = pool.stats()?;
    let request_bytes = hole_bytes * u64::from(pairs) / 2;
    kept.push(Filled::new(cuda, pool, stream, request_bytes, 0xff)?);
    let after = pool.stats()?;
    let checked_bytes = kept.iter().map(|block| block.bytes).sum();
    for block in kept {
        block.check_and_free(cuda, pool, stream)?;
    }
    Ok(Outcome { before, after, request_bytes, checked_bytes })
}

fn allocate(pool: &mut Pool, stream: Stream, bytes: u64) -> Result<u64> {
    pool.allocate(&Block { bytes, ..Block::default() }, Some(stream))?
        .with_context(|| pool.last_error())
}

/// A block with one value in every byte.
pub struct Filled {
    address: u64,
    bytes: u64,
    value: u8,
}

impl Filled {
    pub fn new(
        cuda: &Cuda,
        pool: &mut Pool,
        stream: Stream,
        bytes: u64,
        value: u8,
    ) -> Result<Self> {
        let address = allocate(pool, stream, bytes)?;
        cuda.memset_async(address, value, bytes as usize, stream)?;
        Ok(Self { address, bytes, value })
    }

    pub fn check_and_free(self, cuda: &Cuda, pool: &mut Pool, stream: Stream) -> Result<()> {
        let bytes = cuda.download(self.address, self.bytes as usize, stream)?;
        let changed = bytes.iter().filter(|&&byte| byte != self.value).count();
        ensure!(changed == 0, "{changed} bytes of the block at {:#x} changed", self.address);
        pool.free(self.address, Some(stream))
    }
}
