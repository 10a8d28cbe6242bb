"""Hash joins over a star schema, a partition at a time."""

from __future__ import annotations

import torch
from job import Job
from tables import Table, draw_schema, read_count, rows, take, zeros
from torch import Tensor

# Each dimension's rows, and the bytes of its text column.
DIMENSIONS = {
    "date": (3_650, 10),
    "store": (40_000, 32),
    "supplier": (2_000_000, 25),
    "product": (18_000_000, 56),
    "customer": (70_000_000, 40),
}
EMPTY = -1


class HashTable:
    """A join's build side: the rows of a dimension that pass its filter, found by linear probing."""

    def __init__(self, job: Job, name: str, dimension: Table) -> None:
        self._job, self._name = job, name
        self._share = job.random.uniform(0.35, 1)
        passes = dimension[f"{name}0"] > 0
        count = read_count(job, passes.sum(), rows(dimension) * self._share)
        self._payload = take(dimension, passes.nonzero_static(size=count)[:, 0])
        self._keys = self._payload.pop("key")
        self._slots = self._keys.new_full((1 << (2 * count).bit_length(),), EMPTY, dtype=torch.int32)
        waiting = torch.arange(count, dtype=torch.int32, device="cuda")
        for distance in range(3):
            slots = self._slot(self._keys[waiting], distance)
            occupants = self._slots[slots]
            self._slots.scatter_(0, slots, torch.where(occupants == EMPTY, waiting, occupants))
            waiting = waiting[self._collisions(self._slots[slots] != waiting)]

    def join(self, facts: Table) -> Table:
        """The facts that have a match, with the dimension's columns in place of their key to it."""
        keys = facts.pop(self._name)
        found = self._slots[self._slot(keys, 0)]
        again = self._collisions((found != EMPTY) & (self._keys[found] != keys))
        found.scatter_(0, again, self._slots[self._slot(keys[again], 1)])
        matched = (found != EMPTY) & (self._keys[found] == keys)
        count = read_count(self._job, matched.sum(), len(keys) * self._share * self._job.random.uniform(0.85, 1))
        positions = matched.nonzero_static(size=count)[:, 0]
        del keys, again, matched
        return take(facts, positions) | take(self._payload, found[positions])

    def _slot(self, keys: Tensor, distance: int) -> Tensor:
        return (keys.long() * 2654435761).add_(distance).bitwise_and_(len(self._slots) - 1)

    def _collisions(self, collided: Tensor) -> Tensor:
        count = read_count(self._job, collided.sum(), len(collided) * self._job.random.uniform(0.1, 0.3))
        return collided.nonzero_static(size=count)[:, 0]


def star_joins(job: Job) -> None:
    """Refreshes four materialized views of a star schema by hash joins, written here with torch's operators. It is no
    dataframe library, and there are no data. Five dimensions of 3,650 to 70 million rows stay on the device. A refresh
    builds hash tables over 2 to 4 of them, then joins 5 to 14 partitions of facts, one in each step. Of a partition's
    wide result a few rows and columns are kept, and at the end these pieces replace the view. Drawn by the script:
    column types, each view's dimensions, the order of refreshes, a partition's rows (log-normal, median 35 million,
    at most 120 million), and every count that values would decide: the rows that pass a filter, collide, match or
    are kept. Inserts take three rounds and probes two. Scans allocate columns and copy nothing.
    """
    dimensions = {
        name: zeros(draw_schema(job, name, 3), count)
        | {f"{name}_text": torch.zeros(count, text, dtype=torch.uint8, device="cuda")}
        for name, (count, text) in DIMENSIONS.items()
    }
    measures = draw_schema(job, "measure", 5)
    plans = [job.random.sample(list(DIMENSIONS), joins) for joins in (2, 3, 3, 4)]
    views: dict[int, Table] = {}

    def join_partition(plan: list[str], builds: list[HashTable], share_kept: float) -> Table:
        count = min(int(35e6 * job.random.lognormvariate(0, 0.6)), 120_000_000)
        wide = zeros(measures | dict.fromkeys(plan, torch.int32), count)
        for build in builds:
            wide = build.join(wide)
        wide["revenue"] = wide["measure0"].double() * wide["measure1"] * (1 - wide[f"{plan[0]}1"] / 100)
        kept = (wide["revenue"] > wide[f"{plan[-1]}2"]) & (wide[f"{plan[0]}_text"] == ord("a")).any(1)
        count = read_count(job, kept.sum(), rows(wide) * share_kept * job.random.uniform(0.5, 1.5))
        narrow = {name: wide[name] for name in ("key", "revenue", f"{plan[0]}1", f"{plan[-1]}_text")}
        return take(narrow, kept.nonzero_static(size=count)[:, 0])

    def refresh(plan: list[str]) -> Table:
        builds = [HashTable(job, name, dimensions[name]) for name in plan]
        share_kept = 0.02 * 15 ** job.random.random()
        pieces = []
        for _ in range(job.random.randint(5, 14)):
            job.step()
            pieces.append(join_partition(plan, builds, share_kept))
        del builds
        return {name: torch.cat([piece.pop(name) for piece in pieces]) for name in list(pieces[0])}

    for _ in range(10):
        view = job.random.randrange(len(plans))
        views[view] = refresh(plans[view])
        views[view]["revenue"].sum().item()
        job.waited()
