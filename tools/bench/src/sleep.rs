//! One sleep and wake of a 7B model: its weights are kept, and its cache is discarded.
//!
//! The baseline has one handle for each tensor, and makes the driver calls that vLLM's `CuMemAllocator`
//! makes for each of its allocations (`cumem.py` and `cumem_allocator.cpp`). Its pinned memory comes from
//! PyTorch's cache, which keeps it for the next sleep, so the pool keeps its buffers too.

use anyhow::{Context, Result, ensure};
use cudasim_api::{Cuda, Error, Handle, Stream};
use serde::{Deserialize, Serialize};
use vmmpool_cli::isolate;
use vmmpool_cli::pool::{Pool, SLEEP_DISCARD, SLEEP_KEEP_BUFFER};
use vmmpool_cli::replay::{self, Allocator};
use vmmpool_cli::size::{self, MIB, show};
use vmmpool_cli::trace::{Block, HeapId};

use crate::table::{Table, verdict};

const LAYERS: u64 = 32;
const PARTS: [&str; 2] = ["weights", "cache"];
const WEIGHTS: usize = 0;
const CYCLES: [&str; 2] = ["first", "later"];

#[derive(clap::Args)]
pub struct Args {
    /// The device's memory
    #[arg(long, value_name = "SIZE", value_parser = size::parse, default_value = "80G")]
    capacity: u64,
    /// The percentage of it that the weights and the cache fill
    #[arg(long, default_value_t = 90, value_parser = clap::value_parser!(u64).range(1..100))]
    fill: u64,
}

/// Llama 2 7B in 16 bits, with the fused projections that vLLM makes, and a cache tensor for each layer.
fn tensors(args: &Args) -> Result<[Vec<u64>; 2]> {
    let (hidden, inner, words) = (4096, 11008, 32000);
    let layer = [3 * hidden, hidden, 2 * inner, inner, 1, 1];
    let rows = [words].into_iter().chain((0..LAYERS).flat_map(|_| layer)).chain([1, words]);
    let weights: Vec<u64> = rows.map(|rows| rows * hidden * 2).collect();
    let room = (args.capacity / 100 * args.fill).saturating_sub(weights.iter().sum());
    // Keys and values, for 16 tokens.
    let cache_block = 2 * 16 * hidden * 2;
    let cache = room / LAYERS / cache_block * cache_block;
    ensure!(cache > 0, "the weights leave no room for a cache: raise --capacity or --fill");
    Ok([weights, vec![cache; LAYERS as usize]])
}

trait Sleeper {
    fn allocate(&mut self, part: usize, bytes: u64) -> Result<u64>;
    fn sleep(&mut self, part: usize) -> Result<()>;
    fn wake(&mut self, part: usize) -> Result<()>;
}

impl Sleeper for Pool {
    fn allocate(&mut self, part: usize, bytes: u64) -> Result<u64> {
        let block = Block { bytes, heap: part as HeapId + 1, ..Block::default() };
        Allocator::allocate(self, &block, Some(Stream::NULL))?.with_context(|| self.last_error())
    }

    fn sleep(&mut self, part: usize) -> Result<()> {
        let flags = if part == WEIGHTS { SLEEP_KEEP_BUFFER } else { SLEEP_DISCARD };
        self.sleep_with(Some(part as HeapId + 1), flags)
    }

    fn wake(&mut self, part: usize) -> Result<()> {
        ensure!(Allocator::wake(self, Some(part as HeapId + 1))?, self.last_error());
        Ok(())
    }
}

struct PerTensor<'a> {
    cuda: &'a Cuda,
    parts: [Vec<Tensor>; 2],
}

struct Tensor {
    address: u64,
    size: usize,
    handle: Handle,
    backup: Option<u64>,
}

impl PerTensor<'_> {
    fn create_and_map(cuda: &Cuda, address: u64, size: usize) -> Result<Handle> {
        cuda.current()?;
        let handle = cuda.mem_create(size, 0)?;
        cuda.mem_map(address, size, handle)?;
        cuda.mem_set_access(address, size, 0)?;
        Ok(handle)
    }

    fn copy(cuda: &Cuda, to: u64, from: u64, size: usize) -> Result<()> {
        type Call = unsafe extern "C" fn(u64, u64, usize) -> i32;
        // SAFETY: the type is the function's own, and both ranges are the driver's.
        let code = unsafe { cuda.symbol::<Call>("cuMemcpy").map(|copy| copy(to, from, size)) };
        Ok(Error::check(code.context("the driver has no cuMemcpy")?)?)
    }
}

impl Sleeper for PerTensor<'_> {
    fn allocate(&mut self, part: usize, bytes: u64) -> Result<u64> {
        let size = bytes.next_multiple_of(2 * MIB) as usize;
        let address = self.cuda.address_reserve(size)?;
        let handle = Self::create_and_map(self.cuda, address, size)?;
        self.parts[part].push(Tensor { address, size, handle, backup: None });
        Ok(address)
    }

    fn sleep(&mut self, part: usize) -> Result<()> {
        for Tensor { address, size, handle, backup } in &mut self.parts[part] {
            if part == WEIGHTS {
                let pinned = backup.map_or_else(|| self.cuda.host_alloc(*size), Ok)?;
                Self::copy(self.cuda, *backup.insert(pinned), *address, *size)?;
            }
            self.cuda.current()?;
            self.cuda.mem_unmap(*address, *size)?;
            self.cuda.mem_release(*handle)?;
        }
        Ok(())
    }

    fn wake(&mut self, part: usize) -> Result<()> {
        for Tensor { address, size, handle, backup } in &mut self.parts[part] {
            *handle = Self::create_and_map(self.cuda, *address, *size)?;
            backup.map(|pinned| Self::copy(self.cuda, *address, pinned, *size)).transpose()?;
        }
        Ok(())
    }
}

#[derive(Clone, Copy, Default, Serialize, Deserialize)]
struct Cost {
    calls: u64,
    memory_calls: u64,
    copied_bytes: u64,
    modelled_us: f64,
}

/// By cycle: each part, and then their total.
type Costs = [[Cost; 3]; 2];

fn measure(cuda: &Cuda, sleeper: &mut impl Sleeper, tensors: &[Vec<u64>; 2]) -> Result<Costs> {
    let (sim, mut blocks) = (cuda.sim().context("this is not the stand-in")?, Vec::new());
    for (part, sizes) in tensors.iter().enumerate() {
        for &bytes in sizes {
            blocks.push((sleeper.allocate(part, bytes)?, bytes as usize));
        }
    }
    let mut costs = Costs::default();
    for cycle in &mut costs {
        for wakes in [false, true] {
            for part in 0..PARTS.len() {
                sim.reset_counts();
                if wakes { sleeper.wake(part) } else { sleeper.sleep(part) }?;
                let (counts, copied) = (sim.counts(), sim.transfers());
                for cost in cycle.get_disjoint_mut([part, PARTS.len()])? {
                    cost.calls += counts.calls;
                    cost.memory_calls += counts.memory_calls;
                    cost.copied_bytes += copied.bytes_to_host + copied.bytes_to_device;
                    cost.modelled_us += counts.modelled_memory_us + counts.modelled_event_us;
                }
            }
            ensure!(wakes || sim.counts().held_bytes == 0, "memory is held during the sleep");
        }
        // The stand-in stops the process unless every byte is mapped again.
        blocks.iter().try_for_each(|&(address, bytes)| sim.write(Stream::NULL, address, bytes))?;
        cuda.synchronize()?;
    }
    Ok(costs)
}

pub fn main(args: &Args) -> Result<()> {
    let tensors = tensors(args)?;
    let pool = isolate::run(|| {
        let (cuda, mut pool) = (replay::stand_in(args.capacity, replay::LAG)?, Pool::load()?);
        ["default"].iter().chain(&PARTS).try_for_each(|name| pool.declare_heap(name, None))?;
        measure(&cuda, &mut pool, &tensors)
    })?;
    let baseline = isolate::run(|| {
        let cuda = replay::stand_in(args.capacity, replay::LAG)?;
        measure(&cuda, &mut PerTensor { cuda: &cuda, parts: Default::default() }, &tensors)
    })?;

    let headings = ["cycle", "driver calls", "memory calls", "MiB copied", "modelled ms", "target"];
    let mut table =
        Table::new("A sleep and a wake: the pool / one handle for each tensor", headings);
    for ((cycle, pool), baseline) in CYCLES.into_iter().zip(pool).zip(baseline) {
        for ((part, pool), baseline) in PARTS.iter().chain(&["total"]).zip(pool).zip(baseline) {
            let both = |of: fn(Cost) -> f64| format!("{:.0} / {:.0}", of(pool), of(baseline));
            let cells = [
                both(|cost| cost.calls as f64),
                both(|cost| cost.memory_calls as f64),
                both(|cost| cost.copied_bytes as f64 / MIB as f64),
                both(|cost| cost.modelled_us / 1000.0),
                verdict(pool.calls <= baseline.calls && pool.copied_bytes <= baseline.copied_bytes),
            ];
            table.row(format!("{cycle}, {part}"), cells);
        }
    }
    let [weights, cache] =
        tensors.map(|it| format!("{} in {} tensors", show(it.iter().sum()), it.len()));
    println!(
        "{table}\nOn the stand-in driver, with a device of {}. The weights are {weights}, and the \
         cache {cache}.\nThe target is no more driver calls and no more bytes. The modelled time \
         leaves out copying and pinning.",
        show(args.capacity)
    );
    Ok(())
}
