"""Allocation for `Buffer`, Numba, cuda.core and RMM: the stream, the heap, the kind, and the second try."""

from __future__ import annotations

import ctypes
import functools
import gc
from collections.abc import Callable
from ctypes import c_int32, c_uint64, c_void_p
from typing import Any, Literal

from . import _driver, _heap
from ._heap import Heap
from ._library import ERROR_OUT_OF_MEMORY, FLAG_DEVICE, SIZE_MAX, Error, Options, check, last_error, library
from ._pool import _device, _device_or_current, _integer, _size

Kind = Literal["device", "managed", "fixed", "network"]

FLAG_SYNC = 1
_KINDS = {"device": 0, "managed": 1, "fixed": 2, "network": 3}


class OutOfMemoryError(Error, MemoryError):
    """The request does not fit on the device, or under a limit."""

    __module__ = "vmmpool"


class Found(ctypes.Structure):
    """The fields of pool_block_info_t that are needed here. They are zero where no live block contains the address."""

    _fields_ = (("id", c_uint64), ("address", c_uint64), ("_between", c_uint64 * 5), ("device", c_int32))


def find(address: int) -> Found:
    found = Found()
    return found if library().pool_query(address, ctypes.byref(found), ctypes.sizeof(found)) == 0 else Found()


@functools.cache
def pool() -> ctypes.CDLL:
    """`library()` with the functions that only these hosts call."""
    loaded = library()
    loaded.pool_free_sync.argtypes = (c_void_p,)
    loaded.pool_record_stream.argtypes = (c_void_p, c_void_p)
    return loaded


def stream_handle(stream: Any) -> int:
    """Takes None, a handle, or a library's stream object. NULL comes back as the legacy stream's own handle."""
    if stream is None:
        return _driver.LEGACY_STREAM
    if hasattr(stream, "__cuda_stream__"):
        stream = stream.__cuda_stream__()[1]
    elif hasattr(stream, "cuda_stream") or hasattr(stream, "ptr"):
        # The streams of PyTorch and CuPy had these before that protocol.
        stream = stream.cuda_stream if hasattr(stream, "cuda_stream") else stream.ptr
    elif not hasattr(stream, "__index__"):
        raise TypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    handle = _integer("stream", stream)
    if not 0 <= handle <= SIZE_MAX:
        raise ValueError(f"stream must be a stream's handle, not {handle}")
    return handle or _driver.LEGACY_STREAM


def check_choices(kind: Kind | None, heap: Heap | None) -> None:
    if kind not in (None, *_KINDS):
        raise ValueError(f"kind must be 'device', 'managed', 'fixed' or 'network', not {kind!r}")
    if not (heap is None or isinstance(heap, Heap)):
        raise TypeError(f"heap must be a vmmpool.Heap, not {heap!r}")


def enclosing_heap(stream: int, device: int | None) -> Heap | None:
    """The heap of this thread's `with` on the request's device. A capture follows it only into a graph heap."""
    if not _heap._thread.entered:
        return None
    if device is None and stream > _driver.PER_THREAD_STREAM:
        device = _driver.device_of(stream)
    heap = _heap.current_heap(_device_or_current(device))
    return heap if heap is None or heap._is_for_graphs or not _driver.is_capturing(stream) else None


def kind_in(heap: Heap | None, kind: Kind | None) -> Kind:
    return kind or (heap.kind if heap else "device")


def allocate(
    size: int,
    stream: int,
    device: int | None,
    kind: Kind | None,
    heap: Heap | None,
    flags: int = 0,
    free_deferred: Callable[[], None] = lambda: None,
) -> int:
    """The block's address, or 0 for no bytes. `free_deferred` frees what the host has put off freeing."""
    size, block = _size("size", size), c_void_p()
    options = Options(kind=_KINDS[kind_in(heap, kind)], flags=flags, heap=heap.handle if heap else 0)
    if device is not None:
        options.device, options.flags = _device(device), flags | FLAG_DEVICE
    request = (block, size, stream, options, ctypes.sizeof(options))
    status = library().pool_malloc_ex(*request)
    if status == ERROR_OUT_OF_MEMORY:
        # Objects in reference cycles keep their memory until the collector runs.
        gc.collect()
        free_deferred()
        status = library().pool_malloc_ex(*request)
    if status == ERROR_OUT_OF_MEMORY:
        raise OutOfMemoryError(last_error(), status)
    check(status)
    return block.value or 0
