"""The pool's own controls, whoever allocates from it."""

from __future__ import annotations

import atexit
import ctypes
import json
import operator
import os
import traceback
from collections.abc import Callable
from typing import Any, TypedDict, cast

from ._library import ERROR_INVALID_POINTER, SIZE_MAX, check, library
from ._stats import Stats

_KIND_NAMES = {0: "device", 1: "managed", 2: "fixed", 3: "network"}


class BlockInfo(TypedDict):
    """A live block: the fields of `pool_block_info_t`, which vmmpool.h explains, with the kind by name."""

    id: int
    address: int
    requested_bytes: int
    used_bytes: int
    stream: int
    age_ns: int
    tag: int
    device: int
    kind: str
    heap: int


class _BlockInfo(ctypes.Structure):
    _fields_ = tuple(
        (name, ctypes.c_int32 if name in ("device", "kind") else ctypes.c_uint64) for name in BlockInfo.__annotations__
    )


def version() -> str:
    """The version of the library that this process uses. It starts no CUDA."""
    return str(library().pool_version(), "ascii")


def stats(device: int | None = None) -> Stats:
    """A device's statistics, by default the current one's. It creates no context and waits for nothing."""
    return Stats(_read_stats(library().pool_stats, _device_or_current(device)))


def reset_peaks(device: int | None = None) -> None:
    """Sets each `peak_*` statistic of a device, by default the current one, and of its heaps to its present value."""
    check(library().pool_reset_peaks(_device_or_current(device)))


def trim(device: int | None = None, *, keep_bytes: int = 0) -> None:
    """Gives idle memory back to the driver, on one device or on each, until at most `keep_bytes` are held."""
    check(library().pool_trim(-1 if device is None else _device(device), _size("keep_bytes", keep_bytes)))


def set_limit(limit_bytes: int | None, *, device: int | None = None) -> None:
    """Sets the most bytes that the pool may hold on a device, by default the current one. None removes the limit."""
    limit = _limit(limit_bytes)
    check(library().pool_set_limit(_device_or_current(device), limit))


def enable_peer(device: int, peer: int) -> None:
    """Lets `peer` use all of `device`'s blocks, present and future. CUDA's own peer access does not cover them."""
    check(library().pool_enable_peer(_device(device), _device(peer)))


def query(address: int) -> BlockInfo | None:
    """Describes the live block that contains an address, or gives None. It starts no CUDA."""
    block = _BlockInfo()
    if not _find_block("query", address, block):
        return None
    fields = {name: getattr(block, name) for name in BlockInfo.__annotations__}
    return cast(BlockInfo, fields | {"kind": _KIND_NAMES.get(block.kind, str(block.kind))})


def owns(address: int) -> bool:
    """Whether an address, such as a tensor's `data_ptr()`, lies in a live block of the pool. It starts no CUDA."""
    return _find_block("owns", address, _BlockInfo())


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


def register_stream(stream: int) -> None:
    """Promises that the stream with this handle lives, and is not captured, until it is unregistered.

    Warm calls on it then need no driver call. Registrations are counted. `pool_register_stream` has the rules.
    """
    check(library().pool_register_stream(_stream_handle(stream)))


def unregister_stream(stream: int) -> None:
    """Takes back one `register_stream`."""
    check(library().pool_unregister_stream(_stream_handle(stream)))


def set_oom_callback(callback: Callable[[int, int], object] | None) -> None:
    """Sets the process's one out-of-memory callback. None removes it.

    `callback(device, size)` runs on the allocating thread, frees what it can, and returns whether to try again. If it
    raises, the exception is printed and the allocation fails.
    """
    global _oom_callback
    if callback is not None and not callable(callback):
        raise TypeError(f"callback must be callable or None, not {callback!r}")
    check(library().pool_set_oom_callback(None if callback is None else _C_OOM_CALLBACK, None))
    _oom_callback = callback
    # The library outlives the interpreter, and C++ code may allocate in its destructors.
    atexit.unregister(_remove_oom_callback)
    if callback is not None:
        atexit.register(_remove_oom_callback)


_oom_callback: Callable[[int, int], object] | None = None


def _call_oom_callback(device: int, size: int, user: int | None) -> bool:
    try:
        callback = _oom_callback
        return callback is not None and bool(callback(device, size))
    except BaseException:
        traceback.print_exc()
        return False


# One C function serves every callback, since another thread may still be running one that has been replaced.
_C_OOM_CALLBACK = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p)(_call_oom_callback)


def _remove_oom_callback() -> None:
    library().pool_set_oom_callback(None, None)


def _find_block(function: str, address: int, block: _BlockInfo) -> bool:
    # A tensor of one integer would pass for that number.
    if hasattr(address, "data_ptr"):
        raise TypeError(f"{function}() takes an address: pass the tensor's data_ptr()")
    if not 0 < _integer("address", address) <= SIZE_MAX:
        return False
    status = library().pool_query(operator.index(address), ctypes.byref(block), ctypes.sizeof(block))
    if status == ERROR_INVALID_POINTER:
        return False
    check(status)
    return True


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


def _stream_handle(stream: int) -> int:
    number = _integer("stream", stream)
    if not 0 <= number <= SIZE_MAX:
        raise ValueError(f"stream must be a stream's handle, not {number}")
    return number


def _size(name: str, size: int) -> int:
    number = _integer(name, size)
    if number < 0:
        raise ValueError(f"{name} must not be negative: {number}")
    return min(number, SIZE_MAX)


def _limit(limit_bytes: int | None) -> int:
    return SIZE_MAX if limit_bytes is None else _size("limit_bytes", limit_bytes)
