"""The pool as a memory resource of cuda.core."""

from __future__ import annotations

from typing import Any

import cuda.core as core

from . import _requests
from ._heap import Heap
from ._library import check, library
from ._pool import _device_or_current
from ._requests import Kind, stream_handle

__all__ = ["MemoryResource", "install"]


class MemoryResource(core.MemoryResource):
    """Allocates and frees in stream order on one device, by default the heap's or the current one."""

    def __init__(self, device: Any = None, *, kind: Kind | None = None, heap: Heap | None = None) -> None:
        """The device is a number or a `cuda.core.Device`. With no heap, it follows the enclosing `with`."""
        _requests.check_choices(kind, heap)
        number = getattr(device, "device_id", device)
        self._device = heap.device if heap and number is None else _device_or_current(number)
        self._kind, self._heap = kind, heap
        # Kept here, since at exit this module's names may go before the last buffer does.
        self._free, self._check = library().pool_free, check

    def allocate(self, size: int, *, stream: Any = None) -> Any:
        """A `cuda.core.Buffer`, which is freed on the same stream unless its `close` names another."""
        stream = core.LEGACY_DEFAULT_STREAM if stream is None else stream
        handle = stream_handle(stream)
        heap = self._heap or _requests.enclosing_heap(handle, self._device)
        address = _requests.allocate(size, handle, self._device, self._kind, heap)
        try:
            return core.Buffer.from_handle(address, size, mr=self, stream=stream)
        except BaseException:
            self._free(address, handle)
            raise

    def deallocate(self, ptr: Any, size: int, *, stream: Any = None) -> None:
        self._check(self._free(int(ptr), None if stream is None else stream.__cuda_stream__()[1]))

    @property
    def is_device_accessible(self) -> bool:
        return True

    @property
    def is_host_accessible(self) -> bool:
        return self._kind == "managed"

    @property
    def is_managed(self) -> bool:
        return self._kind == "managed"

    @property
    def device_id(self) -> int:
        return self._device


def install(device: Any = None) -> None:
    """Makes the pool the resource behind `Device.allocate`, on one device or on each.

    cuda.core has a `Device` object for each thread, so this holds for the calling thread.
    """
    for each in core.Device.get_all_devices() if device is None else [core.Device(device)]:
        each.memory_resource = MemoryResource(each)
