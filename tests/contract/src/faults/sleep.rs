//! The calls that only a sleep and a wake make. `sleep::failures` sweeps all the others of theirs too.

use super::Caller;
use crate::support::MIB;

pub const COPYING: &[&str] = &[
    "cuMemHostAlloc",
    "cuMemFreeHost",
    "cuMemcpyDtoHAsync",
    "cuMemcpyHtoDAsync",
    "cuStreamSynchronize",
];

pub fn workload(caller: &Caller) {
    let (rig, stream) = (caller.rig, caller.rig.stream());
    let block = caller.malloc(MIB, stream);
    rig.mark(block, 1, stream);
    caller.call(|| rig.pool.sleep(0, 0));
    caller.call(|| rig.pool.wake(0));
    rig.expect(block, 1, stream);
    caller.free(block, stream);
}
