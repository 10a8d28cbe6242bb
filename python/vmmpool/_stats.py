"""Generated from `pool_stats_t` by `make header`: do not edit."""

from typing import TYPE_CHECKING


class Stats(dict[str, int]):
    """The fields of `pool_stats_t`, which vmmpool.h explains, by attribute and by key."""

    __module__ = "vmmpool"

    requested_bytes: int
    used_bytes: int
    held_bytes: int
    peak_requested_bytes: int
    peak_used_bytes: int
    peak_held_bytes: int
    live_allocations: int
    total_allocations: int
    total_frees: int
    total_allocated_bytes: int
    total_freed_bytes: int
    hits: int
    misses: int
    failures: int
    largest_request_bytes: int
    free_bytes: int
    free_blocks: int
    largest_free_bytes: int
    pending_bytes: int
    pages: int
    peak_pages: int
    moves: int
    retiring_bytes: int
    reserved_bytes: int
    stream_waits: int
    host_stalls: int
    mapping_calls: int
    limit_bytes: int
    sleeping_bytes: int

    # A type checker that saw this would let a misspelt field pass.
    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> int:
            if name not in self:
                raise AttributeError(f"there is no statistic {name!r}")
            return self[name]
