"""Allocates with no framework. `torch.from_dlpack(buffer)` or `cupy.asarray(buffer)` would use the block in place."""

import vmmpool

scratch = vmmpool.Heap("scratch")
scratch.set_limit(256 << 20)

with vmmpool.Buffer(100 << 20, heap=scratch) as buffer:
    print(f"allocated {scratch.stats().requested_bytes >> 20} MiB; the pool owns it: {vmmpool.owns(buffer.address)}")
    try:
        vmmpool.Buffer(200 << 20, heap=scratch)
    except vmmpool.OutOfMemoryError:
        print("200 MiB more would pass the heap's limit")

vmmpool.trim()
print(f"held after a trim: {vmmpool.stats()['held_bytes']} bytes")
