"""Tells the pool of a host's CUDA graph captures, which a device fence would invalidate."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

from ._library import library


@contextlib.contextmanager
def beginning(device: int, watched_stream: int | None) -> Iterator[None]:
    """Goes around the call that begins a capture. The stream is None if the pool can ask it by other means.

    No fence can be made in the capture, so one is made first. A failure of these calls is not the capture's.
    """
    pool = library()
    pool.pool_private_fence_before_capture(device)
    pool.pool_private_hold_fences(device, 1)
    try:
        yield
        if watched_stream is not None:
            pool.pool_private_watch_capture(device, watched_stream)
    finally:
        pool.pool_private_hold_fences(device, -1)
