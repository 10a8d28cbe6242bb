//! Replays a trace on an allocator. docs/diagnosis.md gives the method.

mod captures;
mod opening;
mod player;
mod search;

use std::env;

use anyhow::{Context, Result, anyhow, ensure};
use cudasim_api::{Cuda, Stream};

pub use opening::{opening, smallest_device_for};
pub use player::{DriverCounts, Moment, Run, play};
pub use search::smallest_device;

use crate::locate;
use crate::size::{GIB, MAX_DEVICE, MIB};
use crate::trace::{Block, GraphHeap, HeapId, Recorded, Trace};

/// What a trace can be replayed on. A stream of `None` asks for the rules of `cudaMalloc` and
/// `cudaFree`.
pub trait Allocator {
    /// The block's address, or `None` when out of memory.
    fn allocate(&mut self, block: &Block, stream: Option<Stream>) -> Result<Option<u64>>;

    fn free(&mut self, address: u64, stream: Option<Stream>) -> Result<()>;

    /// The block is used on this stream too.
    fn record_stream(&mut self, address: u64, stream: Stream) -> Result<()>;

    /// The stream will neither be destroyed nor captured.
    fn register_stream(&mut self, _stream: Stream) -> Result<()> {
        Ok(())
    }

    fn trim(&mut self, _keep_bytes: u64) -> Result<()> {
        Ok(())
    }

    fn set_limit(&mut self, _bytes: u64) -> Result<()> {
        Ok(())
    }

    /// Gets the heap that has the next `HeapId`, counting from 0.
    fn declare_heap(&mut self, _name: &str, _graphs: Option<GraphHeap>) -> Result<()> {
        Ok(())
    }

    /// A capture is about to begin, or has ended.
    fn set_capturing(&mut self, _is_capturing: bool) -> Result<()> {
        Ok(())
    }

    fn set_heap_limit(&mut self, _heap: HeapId, _bytes: u64) -> Result<()> {
        Ok(())
    }

    fn release_heap(&mut self, _heap: HeapId) -> Result<()> {
        Ok(())
    }

    /// No heap means each one.
    fn sleep(&mut self, _heap: Option<HeapId>, _discards: bool) -> Result<()> {
        Ok(())
    }

    /// False when out of memory.
    fn wake(&mut self, _heap: Option<HeapId>) -> Result<bool> {
        Ok(true)
    }
}

/// How many allocations later work completes on the stand-in, unless the host waits for it.
pub const LAG: u64 = 1000;

/// Loads the stand-in with one device and makes it current. An allocator that is loaded
/// afterwards gets it as `libcuda.so.1`.
pub fn stand_in(capacity: u64, lag: u64) -> Result<Cuda> {
    ensure!(capacity <= MAX_DEVICE, "a device may have at most 2 TiB: give a --capacity");
    let path = locate::stand_in()?;
    let cuda = Cuda::open(&path).with_context(|| format!("cannot load {}", path.display()))?;
    let sim = cuda.sim().with_context(|| format!("{} is not the stand-in", path.display()))?;
    sim.set("capacity", capacity);
    sim.set("latency", lag);
    // The question is whether the job fits on the device, so managed memory may not spill.
    sim.set("oversubscribe", 0);
    cuda.use_device(0)?;
    Ok(cuda)
}

/// Loads the driver that any program here would get, and makes its first device current.
pub fn gpu() -> Result<Cuda> {
    let cuda = Cuda::load().context("there is no CUDA driver")?;
    cuda.use_device(0).map_err(|error| anyhow!("there is no GPU: {}", cuda.error_name(error)))?;
    Ok(cuda)
}

/// The settings that name a file to write.
pub const RECORDING: [&str; 2] = ["VMMPOOL_TRACE", "VMMPOOL_OOM_SNAPSHOT"];

/// Keeps the pool in this process from writing the files that the environment names for a job.
///
/// # Safety
/// The process must have one thread.
pub unsafe fn silence_recording() {
    for name in RECORDING {
        // SAFETY: no other thread reads the environment.
        unsafe { env::remove_var(name) };
    }
}

/// The device that the job had, as far as the file tells.
pub fn recorded_device(trace: &Trace) -> Option<u64> {
    let Recorded { available_bytes, total_bytes, .. } = trace.recorded;
    // A job that survived a failure and then held more must have had more by then.
    let needed = || trace.peak_reserved().unwrap_or_else(|| trace.peak().0);
    available_bytes
        .filter(|&bytes| trace.fatal_request().is_some() || bytes >= needed())
        .or(total_bytes)
}

/// The device to replay on when the user names none.
pub fn default_device(trace: &Trace) -> u64 {
    recorded_device(trace).unwrap_or_else(|| trace.peak_reserved().unwrap_or(0).max(80 * GIB))
}

/// A device with little room beyond the peak of live bytes.
pub fn tight_device(peak_bytes: u64) -> u64 {
    MAX_DEVICE.min(peak_bytes.saturating_add(peak_bytes / 100 * 3 + 96 * MIB))
}
