"""Builds snapshots shaped like PyTorch's. Sizes are in MiB, and frames are shared, as they are there."""

MIB = 1 << 20
BASE = 0x7F00_0000_0000
FRAMES = [
    {"name": "torch::unwind::unwind()", "filename": "??", "line": 0},
    {"name": "forward", "filename": "/env/site-packages/torch/nn/linear.py", "line": 125},
    {"name": "step", "filename": "train.py", "line": 42},
]


def entry(action, at, size, stream=0, frames=FRAMES):
    return {"action": action, "addr": BASE + at * MIB, "size": size * MIB, "stream": stream, "frames": frames}


def free(at, size):
    return [entry("free_requested", at, size), entry("free_completed", at, size)]


def oom(size, device_free):
    return {"action": "oom", "size": size * MIB, "stream": 0, "device_free": device_free * MIB, "frames": FRAMES}


def segment(at, blocks, device=0):
    """Each block is (size, requested size, state)."""
    return {
        "device": device,
        "address": BASE + at * MIB,
        "total_size": sum(size for size, _, _ in blocks) * MIB,
        "stream": 0,
        "segment_pool_id": (0, 0),
        "blocks": [
            {"size": size * MIB, "requested_size": requested * MIB, "state": state, "frames": FRAMES}
            for size, requested, state in blocks
        ],
    }


def snapshot(segments, *histories):
    return {"segments": segments, "device_traces": list(histories), "allocator_settings": {"threshold": 0.0}}


def training():
    """Two blocks precede the history: 7 MiB that stays, and 20 MiB that it frees. The peak is 127."""
    return snapshot(
        [segment(0, [(8, 7, "active_allocated"), (22, 20, "inactive")]), segment(300, [(60, 50, "active_allocated")])],
        [
            entry("segment_alloc", 100, 110),
            entry("alloc", 100, 100),
            *free(8, 20),
            *free(100, 100),
            entry("segment_free", 100, 110),
            entry("segment_alloc", 300, 60),
            entry("alloc", 300, 50),
            entry("snapshot", 0, 0),
        ],
    )


def fragmented(request, frames=FRAMES):
    """Ends out of memory with 200 MiB live, 400 reserved and 10 free on the device."""
    return snapshot(
        [segment(at, [(100, 100, "active_allocated"), (100, 100, "inactive")]) for at in (0, 200)],
        [
            *(entry("alloc", at, 100, frames=frames) for at in (0, 100, 200, 300)),
            *free(100, 100),
            *free(300, 100),
            oom(request, 10),
        ],
    )


def pinned():
    """100 MiB is let go, but another stream still uses it when the next 100 MiB is asked for."""
    return snapshot(
        [segment(0, [(200, 0, "inactive")])],
        [
            entry("alloc", 0, 100),
            entry("free_requested", 0, 100),
            entry("alloc", 100, 100),
            entry("free_completed", 0, 100),
            *free(100, 100),
        ],
    )
