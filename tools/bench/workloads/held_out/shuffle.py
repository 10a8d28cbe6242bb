"""Joins of two large tables, which are first shuffled into partitions by their key."""

from __future__ import annotations

from collections.abc import Iterator

import torch
from job import Job
from tables import Table, draw_schema, read_count, rows, take, zeros
from torch import Tensor

ROWS_A_PARTITION = 40_000_000


def concatenate(pieces: list[Table]) -> Table:
    """Empties the list."""
    whole = {name: torch.cat([piece[name] for piece in pieces]) for name in pieces[0]}
    pieces.clear()
    return whole


def select(job: Job, table: Table, passes: Tensor, share: float) -> Table:
    count = read_count(job, passes.sum(), rows(table) * share)
    return take(table, passes.nonzero_static(size=count)[:, 0])


class Dataset:
    """A table in files of unequal lengths."""

    def __init__(self, job: Job, name: str, columns: int, files: int, median: int) -> None:
        self._job = job
        self._schema = draw_schema(job, name, columns)
        self.files = [job.draw_length(median, 0.35, median // 4, 3 * median) for _ in range(files)]

    def scan(self, columns: int, reader: torch.cuda.Stream) -> Iterator[Table]:
        """The key and some other columns of each file, which is read one ahead."""
        names = ["key", *self._job.random.sample(list(self._schema)[1:], columns)]

        def read(count: int) -> Table:
            table: Table = {}
            with torch.cuda.stream(reader):
                for name in names:
                    dtype = self._schema[name]
                    size = int(count * dtype.itemsize * self._job.random.uniform(0.25, 0.6))
                    compressed = torch.empty(size, dtype=torch.uint8, device="cuda")
                    table |= zeros({name: dtype}, count)
                    del compressed
            return table

        ahead = [read(self.files[0])]
        for following in [*self.files[1:], None]:
            torch.cuda.current_stream().wait_stream(reader)
            for name in names:
                ahead[0][name].record_stream(torch.cuda.current_stream())
            if following:
                ahead.append(read(following))
            yield ahead.pop(0)


def shuffle(job: Job, files: Iterator[Table], share: float, weights: list[float]) -> list[list[Table]]:
    """The rows that pass a filter, as a piece of each file for each partition."""
    partitions: list[list[Table]] = [[] for _ in weights]
    for table in files:
        job.step()
        table = select(job, table, list(table.values())[1] > 0, share * job.random.uniform(0.9, 1))
        homes, order = (table["key"] * 2654435761 % len(weights)).int().sort()
        torch.searchsorted(homes, torch.arange(len(weights), dtype=torch.int32, device="cuda")).cpu()
        job.waited()
        shares = [weight * job.random.uniform(0.97, 1.03) for weight in weights]
        start = 0
        for pieces, part in zip(partitions, shares, strict=True):
            count = int(len(order) * part / sum(shares))
            pieces.append(take(table, order[start : start + count]))
            start += count
        del table, homes, order
    return partitions


def join(job: Job, items: Table, orders: Table, share: float) -> Table:
    """The items that have an order, with its columns. No two orders have the same key."""
    keys, positions = orders.pop("key").sort()
    places = torch.searchsorted(keys, items["key"]).clamp_(max=len(keys) - 1)
    joined = select(job, items | {"order": positions[places]}, keys[places] == items["key"], share)
    return take(orders, joined.pop("order")) | joined


def total_by_key(job: Job, table: Table, share: float) -> Table:
    _, first, *_, last = table.values()
    keys, order = table["key"].sort()
    sums = (first.double() * (1 - last.double()))[order].cumsum(0)
    ends = select(job, {"key": keys, "total": sums}, keys != keys.roll(-1), share)
    return ends | {"total": ends["total"].diff(prepend=sums.new_zeros(1))}


def shuffle_joins(job: Job) -> None:
    """Joins of 690 million items to 170 million orders, as in TPC-H, written here with torch's operators. It is
    no dataframe library, and there are no data. A second stream reads each file one ahead. The file is filtered and
    cut into partitions by a hash of its key, and the pieces stay on the device. Then each partition is concatenated,
    joined and totalled by order, and the best totals are fetched. A step is one file or one partition. Drawn by the
    script: column types, the files' rows and compression, each of 8 queries' columns, the partitions' skew, and every
    count that values would decide. A read allocates a column and its compressed bytes, and copies nothing.
    """
    items, orders = Dataset(job, "item", 12, 20, 28_000_000), Dataset(job, "order", 8, 6, 24_000_000)
    reader = torch.cuda.Stream()

    def query() -> None:
        of_items, of_orders = job.random.uniform(0.25, 1), job.random.uniform(0.15, 1)
        count = 1 + int(sum(items.files) * of_items) // ROWS_A_PARTITION
        weights = [job.random.lognormvariate(0, 0.15) for _ in range(count)]
        right = shuffle(job, orders.scan(job.random.randint(2, 4), reader), of_orders, weights)
        left = shuffle(job, items.scan(job.random.randint(3, 7), reader), of_items, weights)
        totals = []
        for item_pieces, order_pieces in zip(left, right, strict=True):
            job.step()
            joined = join(job, concatenate(item_pieces), concatenate(order_pieces), of_orders)
            totals.append(total_by_key(job, joined, job.random.uniform(0.25, 0.3) / of_items**0.5))
            del joined
        result = concatenate(totals)
        for column in take(result, result["total"].topk(100).indices).values():
            column.cpu()
        job.waited()

    for _ in range(8):
        query()
