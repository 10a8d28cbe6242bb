//! Times the stand-in itself, whose cost is part of any host time measured on it: `make bench-sim`.

use std::error::Error;
use std::time::Instant;

use cudasim_api::{Cuda, Result};

const PAGE: usize = 24 << 20;

fn time(name: &str, rounds: usize, mut round: impl FnMut(usize) -> Result) -> Result {
    let start = Instant::now();
    (0..rounds).try_for_each(&mut round)?;
    let each = start.elapsed().as_nanos() / rounds as u128;
    println!("{each:>6} ns  {name}");
    Ok(())
}

fn main() -> std::result::Result<(), Box<dyn Error>> {
    let cuda = Cuda::load()?;
    let sim = cuda.sim().ok_or("libcuda.so.1 is not the stand-in")?;
    sim.set("latency", 1000);
    cuda.use_device(0)?;
    let (stream, event) = (cuda.stream_create()?, cuda.event_create()?);
    let base = cuda.address_reserve(2000 * PAGE)?;
    for index in 0..2000 {
        cuda.mem_map(base + (index * PAGE) as u64, PAGE, cuda.mem_create(PAGE, 0)?)?;
    }
    cuda.mem_set_access(base, 2000 * PAGE, 0)?;

    let many = 2_000_000;
    time("cuCtxGetCurrent", many, |_| cuda.current().map(drop))?;
    time("cuStreamGetId", many, |_| cuda.stream_id(stream).map(drop))?;
    time("cuStreamIsCapturing", many, |_| cuda.capture_status(stream).map(drop))?;
    time("cuEventRecord", many, |_| cuda.event_record(event, stream))?;
    time("cuEventQuery", many, |_| cuda.event_query(event).map(drop))?;

    let mut random = fastrand::Rng::with_seed(1);
    for (name, size) in [("1 MiB", 1 << 20), ("1 GiB", 1 << 30)] {
        time(&format!("write of {name} at random, on 24 MiB pages"), 200_000, |_| {
            sim.advance(1);
            sim.write(stream, base + 512 * random.u64(..4 << 20), size)
        })?;
    }

    cuda.synchronize()?;
    let streams = (0..1000).map(|_| cuda.stream_create_blocking()).collect::<Result<Vec<_>>>()?;
    time("write and record, on 1000 busy streams", 200_000, |round| {
        sim.write(streams[round % 1000], base + (round % 1000 * 512) as u64, 512)?;
        cuda.event_record(event, streams[round % 1000])
    })?;
    Ok(())
}
