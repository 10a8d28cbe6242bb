"""Loads libvmmpool.so.1, and declares the functions that this package calls."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_int32, c_size_t, c_uint32, c_uint64, c_void_p
from pathlib import Path

SONAME = "libvmmpool.so.1"
SIZE_MAX = c_size_t(-1).value

ERROR_OUT_OF_MEMORY = 1
ERROR_INVALID_POINTER = 2
ERROR_INVALID_ARGUMENT = 3
FLAG_DEVICE = 2
FLAG_STREAM_BOUND = 4
KINDS = {"device": 0, "network": 3}


class Error(RuntimeError):
    """A failure in vmmpool. `status` is the C library's `POOL_ERROR_*` number, or None for the package's own."""

    __module__ = "vmmpool"
    status: int | None = None

    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status


class Options(ctypes.Structure):
    """pool_options_t"""

    _fields_ = (
        ("alignment", c_uint64),
        ("tag", c_uint64),
        ("kind", c_uint32),
        ("flags", c_uint32),
        ("device", c_int32),
        ("reserved", c_uint32),
        ("heap", c_uint64),
    )


_PARAMETERS = {
    "pool_malloc_ex": (POINTER(c_void_p), c_size_t, c_void_p, POINTER(Options), c_size_t),
    "pool_free": (c_void_p, c_void_p),
    "pool_stats": (c_int, c_void_p, c_size_t),
    "pool_trim": (c_int, c_size_t),
    "pool_reset_peaks": (c_int,),
    "pool_enable_peer": (c_int, c_int),
    "pool_register_stream": (c_void_p,),
    "pool_unregister_stream": (c_void_p,),
    "pool_set_oom_callback": (c_void_p, c_void_p),
    "pool_set_limit": (c_int, c_size_t),
    "pool_query": (c_void_p, c_void_p, c_size_t),
    "pool_private_watch_capture": (c_int, c_void_p),
    "pool_snapshot": (c_int, c_char_p, c_size_t, POINTER(c_size_t)),
}
_HEAP_PARAMETERS = {
    "pool_heap_get": (c_int, c_char_p, POINTER(c_uint64)),
    "pool_heap_stats": (c_uint64, c_void_p, c_size_t),
    "pool_heap_set_limit": (c_uint64, c_size_t),
    "pool_heap_release": (c_uint64,),
    "pool_private_set_thread_heap": (c_int, c_uint64),
}


@functools.cache
def library() -> ctypes.CDLL:
    """The copy that the process has loaded, or else the package's, so that a process has one pool."""
    try:
        loaded = ctypes.CDLL(SONAME, os.RTLD_LOCAL | os.RTLD_NOLOAD)
    except OSError:
        # Local, since libsolv has a pool_free too.
        loaded = ctypes.CDLL(str(Path(__file__).with_name(SONAME)), os.RTLD_LOCAL)
    for name, parameters in _PARAMETERS.items():
        getattr(loaded, name).argtypes = parameters
    loaded.pool_last_error.restype = loaded.pool_version.restype = c_char_p
    return loaded


@functools.cache
def heap_library() -> ctypes.CDLL:
    """`library()` with its heap functions, which a copy that the process loaded first may be too old to have."""
    loaded = library()
    for name, parameters in _HEAP_PARAMETERS.items():
        if not hasattr(loaded, name):
            raise Error(f"this process uses {library_path()}, which is too old to have heaps: update it")
        getattr(loaded, name).argtypes = parameters
    return loaded


@functools.cache
def graph_heap_library() -> ctypes.CDLL:
    """The same with graph heaps, which a copy with named heaps may still lack."""
    loaded = heap_library()
    if not hasattr(loaded, "pool_graph_heap_create"):
        raise Error(f"this process uses {library_path()}, which is too old to have graph heaps: update it")
    loaded.pool_graph_heap_create.argtypes = (c_int, POINTER(c_uint64))
    return loaded


@functools.cache
def network_heap_library() -> ctypes.CDLL:
    """The same with heaps of the network kind."""
    loaded = heap_library()
    if not hasattr(loaded, "pool_private_set_thread_network_heap"):
        raise Error(f"this process uses {library_path()}, which is too old to have network memory: update it")
    loaded.pool_private_set_thread_network_heap.argtypes = (c_int, c_uint64)
    return loaded


def address_of(function: str) -> int:
    return ctypes.cast(getattr(library(), function), c_void_p).value or 0


def library_path() -> str:
    """The path of the libvmmpool.so.1 that this process uses. It starts no CUDA."""
    info = (c_char_p * 4)()  # Dl_info, whose first field is the path.
    ctypes.CDLL(None).dladdr(c_void_p(address_of("pool_free")), info)
    return os.path.abspath(os.fsdecode(info[0] or b""))


def last_error() -> str:
    return str(library().pool_last_error(), "utf-8", "replace")


def check(status: int) -> None:
    if status != 0:
        raise Error(last_error(), status)
