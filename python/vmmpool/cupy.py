"""Makes the pool CuPy's allocator. Tested on the stand-in driver only, without CuPy's own CUDA calls."""

from __future__ import annotations

import ctypes
import functools
import gc
import os
import threading
from typing import TYPE_CHECKING, Any

from . import _captures, _peers
from ._library import (
    ERROR_OUT_OF_MEMORY,
    FLAG_DEVICE,
    FLAG_STREAM_BOUND,
    KINDS,
    SIZE_MAX,
    Error,
    Options,
    check,
    last_error,
    library,
)
from ._pool import snapshot, stats
from ._requests import enclosing_heap

if TYPE_CHECKING:
    from cupy.cuda import MemoryPointer

__all__ = ["allocator", "install"]

_PER_THREAD_STREAM = 2
_PEER_ACCESS_ALREADY_ENABLED = 704


class _Allowance:
    """The bytes that CuPy's arrays may take of a device. The pool's own limit would bind other hosts too."""

    def __init__(self, limit: int) -> None:
        self.limit, self.taken = limit, 0
        # Reentrant, since the collector may drop an array at any point.
        self._lock = threading.RLock()

    def take(self, size: int) -> bool:
        """A negative size gives bytes back."""
        with self._lock:
            fits = size <= 0 or self.taken + size <= self.limit
            self.taken += size if fits else 0
        return fits


@functools.cache
def _allowance(device: int) -> _Allowance:
    """As CuPy reads its variable: bytes, or a percentage of the device, with 0 for no limit."""
    text = os.environ.get("CUPY_GPU_MEMORY_LIMIT", "").strip() or "0"
    try:
        limit = float(text[:-1]) / 100 if text.endswith("%") else int(text)
    except ValueError:
        limit = -1
    if not limit >= 0:
        raise Error(f"CUPY_GPU_MEMORY_LIMIT must be a number of bytes or a percentage such as 50%, not {text!r}")
    if text.endswith("%"):
        limit = min(limit, 1) * snapshot(device)["devices"][0]["total_bytes"]
    return _Allowance(int(limit) or SIZE_MAX)


class _Block:
    """Owns a block for CuPy. It is stream-bound, so any thread may free it, and its stream may be gone by then."""

    __slots__ = ("_address", "_allowance", "_free", "_size")

    def __init__(self, address: int, size: int, allowance: _Allowance) -> None:
        self._address, self._size, self._allowance = address, size, allowance
        # Kept here, since at exit this module's names may go before the last array does.
        self._free = library().pool_free

    def __del__(self) -> None:
        self._free(self._address, None)
        self._allowance.take(-self._size)


class _GraphHeapBlock(_Block):
    """A graph heap takes no stream-bound block, so this one keeps its stream alive, and is freed on it."""

    __slots__ = ("_handle", "_stream")

    def __init__(self, address: int, size: int, allowance: _Allowance, stream: Any) -> None:
        super().__init__(address, size, allowance)
        self._stream, self._handle = stream, stream.ptr

    def __del__(self) -> None:
        self._free(self._address, self._handle)
        self._allowance.take(-self._size)


@functools.cache
def _announce_captures() -> None:
    """CuPy has no hook for the start of a capture."""
    import cupy

    base: Any = next(kind for kind in cupy.cuda.Stream.__mro__ if "begin_capture" in vars(kind))
    begin = base.begin_capture

    @functools.wraps(begin)
    def begin_capture(stream: Any, *args: Any, **kwargs: Any) -> Any:
        device = stream.device_id if stream.device_id >= 0 else cupy.cuda.runtime.getDevice()
        with _captures.beginning(device, stream.ptr):
            return begin(stream, *args, **kwargs)

    base.begin_capture = begin_capture


@functools.cache
def _follow_peer_access() -> None:
    """CuPy has no hook for this either. The access that it enables by itself is covered by `note_device`."""
    import cupy
    from cupy_backends.cuda.api import runtime as backend

    runtime = cupy.cuda.runtime
    enable = runtime.deviceEnablePeerAccess

    @functools.wraps(enable)
    def enable_peer_access(peerDevice: int) -> None:
        device = runtime.getDevice()
        try:
            enable(peerDevice)
        except runtime.CUDARuntimeError as error:
            # The pool may have been first, which the program cannot know.
            if error.status != _PEER_ACCESS_ALREADY_ENABLED:
                raise
        check(library().pool_enable_peer(peerDevice, device))

    runtime.deviceEnablePeerAccess = backend.deviceEnablePeerAccess = enable_peer_access


def allocator(size: int) -> MemoryPointer:
    """Allocates on CuPy's current device and stream. For `cupy.cuda.set_allocator` and `using_allocator`."""
    import cupy

    _announce_captures()
    _follow_peer_access()
    device = cupy.cuda.runtime.getDevice()
    _peers.note_device(device)
    stream = cupy.cuda.get_current_stream()
    heap = enclosing_heap(stream.ptr, device)
    is_bound = heap is None or not heap._is_for_graphs
    if not is_bound and stream.ptr == _PER_THREAD_STREAM:
        raise Error(f"{heap!r} serves no array on the per-thread stream, since any thread may drop it: use a Stream")
    flags = FLAG_DEVICE | (FLAG_STREAM_BOUND if is_bound else 0)
    kind = KINDS[heap.kind if heap else "device"]
    options = Options(kind=kind, flags=flags, device=device, heap=heap.handle if heap else 0)
    block, allowance = ctypes.c_void_p(), _allowance(device)

    def ask() -> int | None:
        """The pool's status, or None if the allowance is too small."""
        if not allowance.take(size):
            return None
        status = int(library().pool_malloc_ex(block, size, stream.ptr, options, ctypes.sizeof(options)))
        allowance.take(-size if status else 0)
        return status

    status = ask()
    if status in (None, ERROR_OUT_OF_MEMORY):
        # Arrays in reference cycles keep their memory until the collector runs.
        gc.collect()
        status = ask()
    if status is None:
        raise cupy.cuda.memory.OutOfMemoryError(size, allowance.taken, allowance.limit)
    if status == ERROR_OUT_OF_MEMORY:
        reason = MemoryError(last_error())
        now = heap.stats() if heap and heap.stats().limit_bytes != SIZE_MAX else stats(device)
        limit = 0 if now["limit_bytes"] == SIZE_MAX else now["limit_bytes"]
        raise cupy.cuda.memory.OutOfMemoryError(size, now["held_bytes"], limit) from reason
    check(status)
    address = block.value or 0
    owner = _Block(address, size, allowance) if is_bound else _GraphHeapBlock(address, size, allowance, stream)
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, owner, device), 0)


def install() -> None:
    """Makes the pool the allocator of every CuPy array made from now on."""
    import cupy

    _follow_peer_access()
    cupy.cuda.set_allocator(allocator)
