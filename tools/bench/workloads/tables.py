"""Tables whose columns are tensors, for the workloads that run queries."""

from __future__ import annotations

import torch
from job import Job
from torch import Tensor

Table = dict[str, Tensor]


def rows(table: Table) -> int:
    return len(table["key"])


def take(table: Table, positions: Tensor) -> Table:
    return {name: column.index_select(0, positions) for name, column in table.items()}


def draw_schema(job: Job, prefix: str, columns: int) -> dict[str, torch.dtype]:
    types = [torch.float64, torch.int64, torch.float32, torch.int32, torch.int16, torch.int8]
    return {"key": torch.int64} | {f"{prefix}{index}": job.random.choice(types) for index in range(columns)}


def zeros(schema: dict[str, torch.dtype], count: int) -> Table:
    return {name: torch.zeros(count, dtype=dtype, device="cuda") for name, dtype in schema.items()}


def read_count(job: Job, count: Tensor, drawn: float) -> int:
    """Waits for `count`, and answers with `drawn`, since the stand-in computes no values."""
    count.item()
    job.waited()
    return max(int(drawn), 1)
