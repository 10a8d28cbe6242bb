"""Peers for CuPy and Numba, whose own way to enable access does not cover the pool's pages."""

from __future__ import annotations

import threading

from ._library import library

_lock = threading.RLock()
_devices: set[int] = set()


def note_device(device: int) -> None:
    """Makes peers of the devices on which such a host allocates. Any other is left alone, and gets no context."""
    if device in _devices:
        return
    with _lock:
        for other in _devices - {device}:
            # A pair that cannot be peers must not fail the allocation: the host finds that out for itself.
            library().pool_enable_peer(device, other)
            library().pool_enable_peer(other, device)
        _devices.add(device)
