"""The few CUDA driver calls that this package makes by itself."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import itertools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint64, c_void_p

from ._library import Error

LEGACY_STREAM = 1
PER_THREAD_STREAM = 2

_ERROR_DRIVER = 5
_ERROR_NO_DRIVER = 6
_EVENT_DISABLE_TIMING = 2


@functools.cache
def _driver() -> ctypes.CDLL:
    try:
        return ctypes.CDLL("libcuda.so.1")
    except OSError as error:
        raise Error(f"there is no CUDA driver: {error}", _ERROR_NO_DRIVER) from None


def _call(function: str, *arguments: object) -> None:
    code = getattr(_driver(), function)(*arguments)
    if code != 0:
        name = c_char_p()
        _driver().cuGetErrorName(code, byref(name))
        raise Error(f"{function} failed: {name.value.decode() if name.value else code}", _ERROR_DRIVER)


@contextlib.contextmanager
def _entered(context: c_void_p) -> Iterator[c_void_p]:
    _call("cuCtxPushCurrent_v2", context)
    try:
        yield context
    finally:
        _driver().cuCtxPopCurrent_v2(byref(c_void_p()))


@contextlib.contextmanager
def on_device(device: int) -> Iterator[c_void_p]:
    """Makes a device's primary context current. The thread may have another, or none."""
    context = c_void_p()
    _call("cuDevicePrimaryCtxRetain", byref(context), device)
    try:
        with _entered(context):
            yield context
    finally:
        _driver().cuDevicePrimaryCtxRelease_v2(device)


def device_count() -> int:
    count = c_int()
    _call("cuInit", 0)
    _call("cuDeviceGetCount", byref(count))
    return count.value


def device_of(stream: int) -> int:
    """Not for a default stream, which every device has."""
    context, device = c_void_p(), c_int()
    if is_capturing(stream):
        # Asking the stream would invalidate its capture. The pool requires its device to be the current one.
        _call("cuCtxGetCurrent", byref(context))
    else:
        _call("cuStreamGetCtx", c_void_p(stream), byref(context))
    with _entered(context):
        _call("cuCtxGetDevice", byref(device))
    return device.value


def is_capturing(stream: int) -> bool:
    status = c_int()
    return _driver().cuStreamIsCapturing(c_void_p(stream), byref(status)) == 0 and status.value != 0


def make_wait(waiter: int, stream: int) -> None:
    """Orders one stream's later work after what another, of the current context, has now. The host does not wait."""
    event = c_void_p()
    _call("cuEventCreate", byref(event), _EVENT_DISABLE_TIMING)
    try:
        _call("cuEventRecord", event, c_void_p(stream))
        _call("cuStreamWaitEvent", c_void_p(waiter), event, 0)
    finally:
        _driver().cuEventDestroy_v2(event)


def copy(to: int, source: int, size: int, stream: int) -> None:
    _call("cuMemcpyDtoDAsync_v2", c_uint64(to), c_uint64(source), c_size_t(size), c_void_p(stream))


def copy_between_devices(to: int, to_device: int, source: int, source_device: int, size: int) -> None:
    """Only the peer form can copy mapped pages between devices that are not peers. It waits for the copy."""
    with on_device(source_device) as theirs, on_device(to_device) as ours:
        _call("cuMemcpyPeer", c_uint64(to), ours, c_uint64(source), theirs, c_size_t(size))
        _call("cuStreamSynchronize", c_void_p(LEGACY_STREAM))


@functools.cache
def can_all_be_peers() -> bool:
    can = c_int(1)
    for device, other in itertools.permutations(range(device_count()), 2):
        _call("cuDeviceCanAccessPeer", byref(can), device, other)
        if not can.value:
            return False
    return True


def memory_info() -> tuple[int, int]:
    """The free and the total bytes of the current context's device."""
    free, total = c_size_t(), c_size_t()
    _call("cuMemGetInfo_v2", byref(free), byref(total))
    return free.value, total.value
