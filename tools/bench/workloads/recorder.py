"""Records each workload as a trace: real PyTorch, with the pool as its allocator."""

from __future__ import annotations

import argparse
import gzip
import inspect
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import held_out
import torch
import tuned_on
from job import Job

import vmmpool

ORIGIN = """\
Recorded by tools/bench/workloads/recorder.py, with torch {version} on {device}.
Allocations, frees, streams and `u` lines are observed. Input shapes are drawn by the script.
The script writes `m step`, and `s 0` where the host waits. On the stand-in no kernel runs, and
cuDNN's workspace sizes are the stand-in's."""


GROUPS = {"tuned-on": tuned_on.WORKLOADS, "held-out": held_out.WORKLOADS}


def name(workload: Callable[[Job], None]) -> str:
    return workload.__name__.replace("_", "-")


def record(workload: Callable[[Job], None]) -> bytes:
    with tempfile.NamedTemporaryFile() as file:
        os.environ["VMMPOOL_TRACE"] = file.name
        vmmpool.torch.install()
        job = Job(Path(file.name))
        workload(job)
        events = Path(file.name).read_bytes()

    origin = ORIGIN.format(version=torch.__version__, device=torch.cuda.get_device_name())
    lines = [f"# {line}" for line in f"{inspect.getdoc(workload)}\n{origin}".splitlines() if line]
    start = 0
    for end, mark in job.marks:
        # The library's own comment and its `d` line tell of the process, not of the workload.
        # The benchmarks choose the rule about streams themselves.
        text = events[start:end].decode().replace(" rule=tensor", "")
        lines += [line for line in text.splitlines() if line[0] not in "#d"]
        lines.append(mark)
        start = end
    return "".join(f"{line}\n" for line in lines).encode()


def write(workload: Callable[[Job], None], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    path = folder / f"{name(workload)}.trace.gz"
    path.write_bytes(gzip.compress(record(workload), mtime=0))
    print(f"{path}: a peak of {torch.cuda.max_memory_allocated() / 2**30:.1f} GiB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("traces", type=Path, help="where the folders tuned-on and held-out go")
    names = [name(workload) for workloads in GROUPS.values() for workload in workloads]
    parser.add_argument("--only", nargs="+", choices=names, default=names, metavar="NAME", help="record only these")
    arguments = parser.parse_args()
    for group, workloads in GROUPS.items():
        for workload in workloads:
            if name(workload) not in arguments.only:
                continue
            # A process has one pool, and one trace.
            with ProcessPoolExecutor(1, get_context("fork")) as process:
                process.submit(write, workload, arguments.traces / group).result()


if __name__ == "__main__":
    main()
