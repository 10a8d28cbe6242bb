"""Makes the pool RMM's memory resource, and so that of cuDF, cuML and the rest of RAPIDS."""

from __future__ import annotations

import ctypes
from typing import Any

from . import _driver, _requests
from ._heap import Heap
from ._library import library
from ._pool import _device, _device_or_current
from ._requests import Kind

__all__ = ["install", "resource"]


def resource(device: int | None = None, *, kind: Kind | None = None, heap: Heap | None = None) -> Any:
    """An RMM resource for a device, by default the heap's or the current one. RMM's adaptors take it as upstream."""
    import rmm

    _requests.check_choices(kind, heap)
    number = heap.device if heap and device is None else _device_or_current(device)
    free = library().pool_free

    def allocate(size: int, stream: Any) -> int:
        handle = _requests.stream_handle(stream)
        return _requests.allocate(size, handle, number, kind, heap or _requests.enclosing_heap(handle, number))

    # It uses no name of this module, since at exit those may go before the last column does. RMM's free cannot fail.
    def deallocate(address: int, size: int, stream: Any) -> None:
        free(address, stream.__cuda_stream__()[1])

    # C++ keeps copies of the resource that point to these functions, and do not count as references.
    for function in (allocate, deallocate):
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(function))
    return rmm.mr.CallbackMemoryResource(allocate, deallocate)


def install(device: int | None = None, *, kind: Kind | None = None) -> None:
    """Makes the pool RMM's resource on one device or on each, for what is allocated from now on."""
    import rmm

    count = _driver.device_count()
    if device is not None and _device(device) >= count:
        raise ValueError(f"there is no device {device}: the process sees {count}")
    for number in range(count) if device is None else [device]:
        rmm.mr.set_per_device_resource(number, resource(number, kind=kind))
