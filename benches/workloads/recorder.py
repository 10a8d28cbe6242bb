"""Records a workload of models.py as a trace: real PyTorch, with the pool as its allocator."""

from __future__ import annotations

import argparse
import gzip
import inspect
import os
import random
import tempfile
from pathlib import Path

import torch
from models import WORKLOADS

import vmmpool

ORIGIN = """\
Recorded by benches/workloads/recorder.py, with torch {version} on {device}.
Allocations, frees, streams and `u` lines are observed. Input shapes are drawn by the script.
The script writes `m step`, and `s 0` where it reads a result. On the stand-in no kernel runs, and
cuDNN's workspace sizes are the stand-in's."""


def record(name: str) -> bytes:
    workload = WORKLOADS[name]
    with tempfile.NamedTemporaryFile() as file:
        os.environ["VMMPOOL_TRACE"] = file.name
        vmmpool.torch.install()
        # The library writes each line at once, so the file's size says where a mark belongs.
        marks = [(os.path.getsize(file.name), mark) for mark in workload(random.Random(0))]
        events = Path(file.name).read_bytes()

    origin = ORIGIN.format(version=torch.__version__, device=torch.cuda.get_device_name())
    lines = [f"# {line}" for line in f"{inspect.getdoc(workload)}\n{origin}".splitlines() if line]
    start = 0
    for end, mark in marks:
        # The library's own comment and its `d` line tell of the process, not of the workload.
        lines += [line for line in events[start:end].decode().splitlines() if line[0] not in "#d"]
        lines.append(mark)
        start = end
    return "".join(f"{line}\n" for line in lines).encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("folder", type=Path, help="where WORKLOAD.trace.gz goes")
    args = parser.parse_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    path = args.folder / f"{args.workload}.trace.gz"
    path.write_bytes(gzip.compress(record(args.workload), mtime=0))
    print(f"{path}: a peak of {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


if __name__ == "__main__":
    main()
