"""Makes the pool CuPy's allocator. Tested on the stand-in driver only, without CuPy's own CUDA calls."""

from __future__ import annotations

import ctypes
import functools
import gc
from typing import TYPE_CHECKING, Any

from . import _captures
from ._library import ERROR_OUT_OF_MEMORY, FLAG_DEVICE, FLAG_STREAM_BOUND, SIZE_MAX, Options, check, last_error, library
from ._pool import stats

if TYPE_CHECKING:
    from cupy.cuda import MemoryPointer

__all__ = ["allocator", "install"]


class _Block:
    """Owns a block for CuPy. It is stream-bound, so any thread may free it, and its stream may be gone by then."""

    __slots__ = ("_address", "_free")

    def __init__(self, address: int) -> None:
        self._address = address
        # Kept here, since at exit this module's names may go before the last array does.
        self._free = library().pool_free

    def __del__(self) -> None:
        self._free(self._address, None)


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


def allocator(size: int) -> MemoryPointer:
    """Allocates on CuPy's current device and stream. For `cupy.cuda.set_allocator` and `using_allocator`."""
    import cupy

    _announce_captures()
    device = cupy.cuda.runtime.getDevice()
    stream = cupy.cuda.get_current_stream()
    options = Options(flags=FLAG_DEVICE | FLAG_STREAM_BOUND, device=device)
    block = ctypes.c_void_p()

    def ask() -> int:
        return int(library().pool_malloc_ex(block, min(size, SIZE_MAX), stream.ptr, options, ctypes.sizeof(options)))

    status = ask()
    if status == ERROR_OUT_OF_MEMORY:
        # Arrays in reference cycles keep their memory until the collector runs.
        gc.collect()
        status = ask()
    if status == ERROR_OUT_OF_MEMORY:
        reason = MemoryError(last_error())
        now = stats(device)
        limit = 0 if now["limit_bytes"] == SIZE_MAX else now["limit_bytes"]
        raise cupy.cuda.memory.OutOfMemoryError(size, now["held_bytes"], limit) from reason
    check(status)
    address = block.value or 0
    return cupy.cuda.MemoryPointer(cupy.cuda.UnownedMemory(address, size, _Block(address), device), 0)


def install() -> None:
    """Makes the pool the allocator of every CuPy array made from now on."""
    import cupy

    cupy.cuda.set_allocator(allocator)
