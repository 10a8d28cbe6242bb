"""snapshots.py FOLDER MEGABYTES...: writes a PyTorch memory snapshot of each size.

A transformer trains on PyTorch's own allocator until its steps repeat exactly. Millions of events
would take long to run, so the last step is then copied, sharing objects as PyTorch does.
"""

import pickle
import sys
from pathlib import Path
from typing import Any

import torch


def train() -> tuple[dict[str, Any], int]:
    """The snapshot, and how many entries its last step has."""
    torch.cuda.memory._record_memory_history(stacks="python")
    layers = [torch.nn.TransformerEncoderLayer(1024, 16, 4096, dropout=0.0, device="cuda") for _ in range(12)]
    model = torch.nn.Sequential(*layers)
    optimizer = torch.optim.AdamW(model.parameters())
    steps: list[list[tuple[str, int]]] = []
    length = 0
    while len(steps) < 2 or steps[-1] != steps[-2]:
        assert len(steps) < 20, "the steps do not repeat"
        model(torch.empty(512, 8, 1024, device="cuda")).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        snapshot = torch.cuda.memory._snapshot()
        history = snapshot["device_traces"][0]
        steps.append([(entry["action"], entry["addr"]) for entry in history[length:]])
        length = len(history)
    return snapshot, len(steps[-1])


def with_copies(snapshot: dict[str, Any], step_length: int, count: int) -> bytes:
    history = snapshot["device_traces"][0]
    longer = list(history)
    for _ in range(count):
        lists: dict[int, list[Any]] = {}
        for entry in history[-step_length:]:
            longer.append(dict(entry))
            if frames := entry.get("frames"):
                longer[-1]["frames"] = lists.setdefault(id(frames), list(frames))
    return pickle.dumps(snapshot | {"device_traces": [longer]})


def main() -> None:
    folder, *sizes = sys.argv[1:]
    Path(folder).mkdir(parents=True, exist_ok=True)
    snapshot, step_length = train()
    base = len(with_copies(snapshot, step_length, 0))
    step_bytes = (len(with_copies(snapshot, step_length, 10)) - base) / 10
    for megabytes in sizes:
        count = round((int(megabytes) * 1e6 - base) / step_bytes)
        Path(folder, f"{megabytes}.pickle").write_bytes(with_copies(snapshot, step_length, count))


main()
