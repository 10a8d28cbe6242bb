"""What the workloads share."""

from __future__ import annotations

from pathlib import Path
from random import Random

import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore


class Job:
    """A workload's random shapes, and the lines of its trace that the library cannot write."""

    def __init__(self, trace: Path) -> None:
        self.random = Random(0)
        self.marks: list[tuple[int, str]] = []
        self._trace = trace

    def step(self) -> None:
        self._mark("m step")

    def waited(self, stream: int = 0) -> None:
        """The host has just waited for a stream. 0 is the default one, and others count from 1 by first use."""
        self._mark(f"s {stream}")

    def draw_length(self, median: int, spread: float, least: int, most: int) -> int:
        """A log-normal draw, within limits."""
        return min(max(int(median * self.random.lognormvariate(0, spread)), least), most)

    def _mark(self, line: str) -> None:
        # The library writes each line at once, so the file's size says where this one belongs.
        self.marks.append((self._trace.stat().st_size, line))


def join_fake_group(ranks: int, rank: int = 0) -> None:
    """Makes this process one of several ranks. The others do not exist, and nothing is exchanged."""
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=FakeStore())


def update(loss: torch.Tensor, optimizer: torch.optim.Optimizer) -> None:
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
