"""Sleep and wake, for one heap or for all."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import warnings
from collections.abc import Collection
from ctypes import POINTER, c_int, c_size_t, c_uint32, c_uint64, c_void_p

from ._library import ERROR_OUT_OF_MEMORY, Error, check, last_error, library, library_path
from ._pool import _device

_DISCARD, _KEEP_BUFFER = 1, 2
# In place of a heap's handle.
_ALL_HEAPS = 0

_PARAMETERS = {
    "pool_heap_sleep": (c_uint64, c_uint32),
    "pool_heap_wake": (c_uint64,),
    "pool_sleep": (c_int, c_uint32),
    "pool_wake": (c_int,),
    "pool_private_bytes_unable_to_sleep": (c_int, c_uint64, POINTER(c_uint64)),
}

_is_pytorchs = False
_adapter: ctypes.CDLL | None = None


def sleep(device: int | None = None, *, discard: bool = False, keep_buffer: bool = False) -> None:
    """Gives every heap's pages back to the driver, on one device or on each, and keeps their addresses.

    The contents wait in pinned host memory, unless `discard` is true. With `keep_buffer` the wake keeps that memory for
    the next sleep. Until `wake()`, no tensor or array that exists now may be touched, nor a graph replayed.
    """
    sleep_heaps(-1 if device is None else _device(device), _ALL_HEAPS, discard, keep_buffer)


def wake(device: int | None = None) -> None:
    """Wakes every heap, on one device or on each. After a failure they sleep on, and it can be called again."""
    wake_heaps(-1 if device is None else _device(device), _ALL_HEAPS)


def serve_pytorch(adapter: ctypes.CDLL | None) -> None:
    """The pool has become PyTorch's allocator. The pluggable route has no adapter."""
    global _is_pytorchs, _adapter
    _is_pytorchs, _adapter = True, adapter
    if adapter is not None:
        adapter.vmmpool_sleep.argtypes = (c_int, c_uint64, c_uint32, c_void_p, c_size_t)
        adapter.vmmpool_wake.argtypes = (c_int, c_uint64)


def is_on_full_route() -> bool:
    return _adapter is not None


def sleep_heaps(device: int, handle: int, discard: bool, keep_buffer: bool, unsaved: Collection[int] = ()) -> None:
    """`unsaved` has the addresses of tensors whose contents the full route need not save."""
    flags = _flag("discard", discard, _DISCARD) | _flag("keep_buffer", keep_buffer, _KEEP_BUFFER)
    if adapter := _started_adapter():
        addresses = (c_uint64 * len(unsaved))(*sorted(unsaved))
        check(adapter.vmmpool_sleep(device, handle, flags, addresses, len(addresses)))
    elif handle == _ALL_HEAPS:
        check(_library().pool_sleep(device, flags))
    else:
        check(_library().pool_heap_sleep(handle, flags))
    if size := bytes_unable_to_sleep(device, handle):
        warnings.warn(why_unable_to_sleep(size), RuntimeWarning, 3)


def bytes_unable_to_sleep(device: int, handle: int) -> int:
    size = c_uint64()
    check(_library().pool_private_bytes_unable_to_sleep(device, handle, size))
    return size.value


def is_switched_on(variable: str) -> bool:
    return os.environ.get(variable, "").strip().lower() in ("1", "true", "on", "yes")


def why_unable_to_sleep(size: int) -> str:
    start = f"vmmpool cannot give back {size / 2**20:.2f} MiB in a sleep, since it is ordinary CUDA memory"
    if is_switched_on("VMMPOOL_FIXED"):
        return f"{start} under VMMPOOL_FIXED. Unset that, and use vmmpool.torch.fixed() for the tensors that need it."
    if is_switched_on("VMMPOOL_SANITIZE"):
        return f"{start} under VMMPOOL_SANITIZE. Unset that."
    return (
        f"{start}: the driver has no virtual memory calls, or has refused them or their addresses. "
        "Lift any `ulimit -v`, or use a device that has those calls, or do without sleep."
    )


def wake_heaps(device: int, handle: int) -> None:
    if adapter := _started_adapter():
        status = adapter.vmmpool_wake(device, handle)
    elif handle == _ALL_HEAPS:
        status = _library().pool_wake(device)
    else:
        status = _library().pool_heap_wake(handle)
    if status == ERROR_OUT_OF_MEMORY and _is_pytorchs:
        # accelerate and Lightning know an out-of-memory error by these words.
        message = f"CUDA out of memory. vmmpool: {last_error()}"
        from ._torch_errors import OutOfMemoryError

        raise OutOfMemoryError(message, status)
    check(status)


def _started_adapter() -> ctypes.CDLL | None:
    """Before PyTorch has started CUDA its own allocator has nothing, and cannot be asked."""
    return _adapter if _adapter is not None and sys.modules["torch"].cuda.is_initialized() else None


def _flag(name: str, value: bool, bit: int) -> int:
    # A tag or a device in the place of `discard` must not cost the contents.
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bit if value else 0


@functools.cache
def _library() -> ctypes.CDLL:
    loaded = library()
    for name, parameters in _PARAMETERS.items():
        if not hasattr(loaded, name):
            raise Error(f"this process uses {library_path()}, which is too old to sleep: update it")
        getattr(loaded, name).argtypes = parameters
    return loaded
