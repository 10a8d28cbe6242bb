//! Buffers from the pool, used with cudarc's streams.

use cudarc::driver::CudaContext;
use vmmpool::Buffer;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let context = CudaContext::new(0)?;
    let (upload, compute) = (context.new_stream()?, context.new_stream()?);

    let input = Buffer::from_slice(&upload, &[1.0f32, 2.0, 3.0])?;
    let mut output = Buffer::zeroed(&compute, input.len())?;
    compute.memcpy_dtod(&input, &mut output)?;
    // The block is not reused until the copy on the other stream has read it.
    drop(input);

    let values = compute.clone_dtoh(&output)?;
    compute.synchronize()?;
    println!("{values:?} in {} live block", vmmpool::stats(0)?.live_allocations);
    Ok(())
}
