"""Relational operators over columns that are tensors."""

from __future__ import annotations

import torch
from job import Job
from tables import Table, draw_schema, read_count, rows, take, zeros
from torch import Tensor


class Engine:
    """The operators. Where the values would decide a result's size, it is drawn."""

    def __init__(self, job: Job) -> None:
        self._job = job

    def scan(self, count: int, prefix: str, columns: int) -> Table:
        return zeros(draw_schema(self._job, prefix, columns), count)

    def filter(self, table: Table) -> Table:
        column = self._any_column(table)
        kept = (column > 10) & (column < 100)
        count = read_count(self._job, kept.sum(), rows(table) * self._job.random.uniform(0.05, 0.95))
        return take(table, kept.nonzero_static(size=count)[:, 0])

    def join(self, left: Table, right: Table) -> Table:
        keys, order = right["key"].sort()
        first = torch.searchsorted(keys, left["key"])
        matches = torch.searchsorted(keys, left["key"], right=True).sub_(first)
        ends = matches.cumsum(0)
        count = read_count(self._job, ends[-1], rows(left) * self._job.random.uniform(0.3, 1.5))
        from_left = torch.repeat_interleave(matches, output_size=count)
        first += matches - ends
        from_right = order[first[from_left] + torch.arange(count, device="cuda")]
        del keys, order, first, matches, ends
        return take(left, from_left) | take({name: right[name] for name in right if name != "key"}, from_right)

    def group(self, table: Table) -> Table:
        keys, order = table["key"].sort()
        groups = (keys != keys.roll(1)).cumsum(0)
        count = read_count(self._job, groups[-1], rows(table) * 10 ** self._job.random.uniform(-4, -0.2))
        groups %= count
        result = {"key": keys.new_empty(count).scatter_(0, groups, keys)}
        for name, column in table.items():
            if name != "key":
                sums = torch.zeros(count, dtype=torch.float64, device="cuda")
                result[name] = sums.index_add_(0, groups, column[order].double())
        return result

    def sort(self, table: Table) -> Table:
        order = self._any_column(table).argsort(stable=True)
        return take(table, order[self._any_column(table)[order].argsort(stable=True)])

    def _any_column(self, table: Table) -> Tensor:
        return self._job.random.choice(list(table.values()))


def dataframe_queries(job: Job) -> None:
    """Filters, sort-based joins and group-bys, and two-column sorts, written here with torch's operators. It is not
    cuDF or any other dataframe library, and there are no data. The script draws each query's plan, the tables' rows
    and column types, and every count that values would decide: the rows that a filter keeps, a join's matches and
    the groups. The operators' own temporaries are observed. A step is one query over 2 to 60 million rows, or over
    one of the last four results that were kept. Scans allocate columns and copy nothing.
    """
    engine = Engine(job)
    dimensions = [engine.scan(count, f"d{count}_", 3) for count in (25_000, 900_000, 6_000_000, 15_000_000)]
    kept: list[Table] = []

    def query() -> Table:
        if kept and job.random.random() < 0.3:
            table = job.random.choice(kept)
        else:
            table = engine.scan(int(2e6 * 30 ** job.random.random()), "fact", job.random.randint(3, 10))
        if job.random.random() < 0.7:
            table = engine.filter(table)
        for dimension in job.random.sample(dimensions, job.random.randint(0, 2)):
            table = engine.join(table, engine.filter(dimension))
        if job.random.random() < 0.6:
            table = engine.group(table)
        return engine.sort(table) if job.random.random() < 0.5 else table

    for _ in range(200):
        job.step()
        result = query()
        torch.stack([column[:100].double() for column in result.values()]).cpu()
        if job.random.random() < 0.35:
            kept = [*kept[-3:], result]
        del result
        job.waited()
