"""The pool's own controls, whoever allocates from it."""

from __future__ import annotations

import ctypes
import json
import operator
import os
from collections.abc import Callable
from typing import Any, cast

from ._library import ERROR_INVALID_POINTER, SIZE_MAX, check, library
from ._stats import Stats


def stats(device: int | None = None) -> Stats:
    """A device's statistics, by default the current one's. It creates no context and waits for nothing."""
    return cast(Stats, _read_stats(library().pool_stats, _device_or_current(device)))


def trim(device: int | None = None, *, keep_bytes: int = 0) -> None:
    """Gives idle memory back to the driver, on one device or on each, until at most `keep_bytes` are held."""
    check(library().pool_trim(-1 if device is None else _device(device), _size("keep_bytes", keep_bytes)))


def set_limit(limit_bytes: int | None, *, device: int | None = None) -> None:
    """Sets the most bytes that the pool may hold on a device, by default the current one. None removes the limit."""
    limit = _limit(limit_bytes)
    check(library().pool_set_limit(_device_or_current(device), limit))


def owns(address: int) -> bool:
    """Whether an address, such as a tensor's `data_ptr()`, lies in a live block of the pool. It starts no CUDA."""
    # A tensor of one integer would pass for that number.
    if hasattr(address, "data_ptr"):
        raise TypeError("owns() takes an address: pass the tensor's data_ptr()")
    if not 0 < _integer("address", address) <= SIZE_MAX:
        return False
    status = library().pool_query(operator.index(address), None, 0)
    if status == ERROR_INVALID_POINTER:
        return False
    check(status)
    return True


def snapshot(device: int | None = None) -> dict[str, Any]:
    """The pool's blocks and pages, on one device or on each. Saved as JSON, the `vmmpool` command reads it."""
    number = -1 if device is None else _device(device)
    needed = ctypes.c_size_t(1 << 16)
    while True:
        # With room to spare, since other threads allocate between two tries.
        buffer = ctypes.create_string_buffer(needed.value * 5 // 4)
        check(library().pool_snapshot(number, buffer, len(buffer), needed))
        if needed.value <= len(buffer):
            return cast("dict[str, Any]", json.loads(buffer.value))


def _read_stats(function: Callable[..., int], device_or_heap: int) -> dict[str, int]:
    values = (ctypes.c_uint64 * len(Stats.__annotations__))()
    check(function(device_or_heap, values, ctypes.sizeof(values)))
    return dict(zip(Stats.__annotations__, values, strict=True))


def _device_or_current(device: int | None) -> int:
    """The current device is that of the thread's CUDA context, or device 0 where it has none."""
    if device is not None:
        return _device(device)
    try:
        driver = ctypes.CDLL("libcuda.so.1", os.RTLD_NOLOAD)
    except OSError:
        return 0
    current = ctypes.c_int()
    return current.value if driver.cuCtxGetDevice(ctypes.byref(current)) == 0 else 0


# ctypes wraps a number that does not fit, so each is checked here.


def _integer(name: str, value: int) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    return operator.index(value)


def _device(device: int) -> int:
    number = _integer("device", device)
    if not 0 <= number < 1 << 31:
        raise ValueError(f"device must be a device's number, not {number}")
    return number


def _size(name: str, size: int) -> int:
    number = _integer(name, size)
    if number < 0:
        raise ValueError(f"{name} must not be negative: {number}")
    return min(number, SIZE_MAX)


def _limit(limit_bytes: int | None) -> int:
    return SIZE_MAX if limit_bytes is None else _size("limit_bytes", limit_bytes)
