"""Replays traces as cudaMalloc and cudaFree on the stand-in, with and without the replacement.

It fails unless the summed driver time is at most a fifth, and each trace fits on the smallest device that
it needs without the replacement. docs/cpp.md has the figures.
"""

import argparse
import ctypes
import gzip
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

RELEASE = Path(__file__).resolve().parents[2] / "target/release"
ROOMY = 80 << 30
TARGET = 1 / 5


class Counts(ctypes.Structure):
    """cudasim_counts_t."""

    _fields_ = (
        ("held_bytes", ctypes.c_uint64),
        ("peak_held_bytes", ctypes.c_uint64),
        ("others", ctypes.c_uint64 * 14),
        ("modelled_memory_us", ctypes.c_double),
        ("modelled_event_us", ctypes.c_double),
    )


class Result(NamedTuple):
    fits: bool
    driver_ms: float
    peak_bytes: int


def replay(trace: Path) -> Result:
    """Runs in a process that has the runtime, and perhaps the replacement, preloaded."""
    process = ctypes.CDLL(None)
    malloc, free = process.cudaMalloc, process.cudaFree
    malloc.argtypes, free.argtypes = (ctypes.c_void_p, ctypes.c_size_t), (ctypes.c_void_p,)
    block, blocks, fits = ctypes.c_void_p(), {}, True
    with gzip.open(trace, "rt") as lines:
        for line in lines:
            match line.split():
                case ["a", name, size, *_]:
                    if malloc(ctypes.byref(block), int(size)):
                        fits = False
                        break
                    blocks[name] = block.value
                case ["f", name, *_]:
                    if error := free(blocks.pop(name)):
                        sys.exit(f"{trace}: cudaFree failed with {error}")
    counts = Counts()
    process.cudasim_counts(-1, ctypes.byref(counts))
    return Result(fits, (counts.modelled_memory_us + counts.modelled_event_us) / 1000, counts.peak_held_bytes)


def measure(trace: Path, capacity: int, *preloaded: Path) -> Result:
    settings = {
        "CUDASIM_CAPACITY": str(capacity),
        "LD_LIBRARY_PATH": str(RELEASE / "sim"),
        "LD_PRELOAD": " ".join([*map(str, preloaded), "libcudart.so.13"]),
    }
    command = [sys.executable, __file__, "--replay", str(trace)]
    return Result(*json.loads(subprocess.check_output(command, env=os.environ | settings)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replay", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("paths", nargs="+", type=Path, help="traces, or folders of them")
    args = parser.parse_args()
    traces = [file for path in args.paths for file in (sorted(path.glob("*.trace.gz")) if path.is_dir() else [path])]
    if not traces:
        sys.exit("no traces there")
    if args.replay:
        print(json.dumps(replay(traces[0])))
        return

    replacement, rows = RELEASE / "libvmmpool_preload.so", []
    print(f"{'modelled driver time':32}{'CUDA, ms':>10}{'80 GiB':>10}{'smallest':>10}{'its GiB':>10}")
    for trace in traces:
        plain = measure(trace, ROOMY)
        if not plain.fits:
            sys.exit(f"{trace} does not fit on 80 GiB")
        # The stand-in's memory does not fragment, so the peak is the smallest device.
        runs = [measure(trace, capacity, replacement) for capacity in (ROOMY, plain.peak_bytes)]
        rows.append([plain, *runs])
        shares = "".join(f"{run.driver_ms / plain.driver_ms:10.3f}" if run.fits else f"{'fails':>10}" for run in runs)
        name = trace.name.removesuffix(".trace.gz")
        print(f"{name:32}{plain.driver_ms:10.0f}{shares}{plain.peak_bytes / 2**30:10.1f}", flush=True)
    cuda, roomy, smallest = (sum(run.driver_ms for run in column) for column in zip(*rows, strict=True))
    print(f"{'summed':32}{cuda:10.0f}{roomy / cuda:10.3f}{smallest / cuda:10.3f}")
    if not all(run.fits for row in rows for run in row):
        sys.exit("a trace that fits without the replacement fails with it")
    if roomy > TARGET * cuda:
        sys.exit("the driver time is more than a fifth of CUDA's")


if __name__ == "__main__":
    main()
