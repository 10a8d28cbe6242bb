"""Blocks that cross processes."""

from __future__ import annotations

import ctypes
import functools
import os
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_void_p
from typing import Any, NoReturn, TypeVar

from ._library import ERROR_INVALID_ARGUMENT, SIZE_MAX, Error, check, library, library_path
from ._pool import _device_or_current, _integer

_Self = TypeVar("_Self", bound="Import")

HANDLE_START = b"vmmpool"
_HANDLE_SIZE = 128

_PARAMETERS = {
    "pool_export": (c_void_p, c_char_p),
    "pool_import": (POINTER(c_void_p), POINTER(c_size_t), c_char_p, c_int),
    "pool_close_import": (c_void_p,),
}


@functools.cache
def _sharing_library() -> ctypes.CDLL:
    """`library()` with these functions, which a copy that the process loaded first may be too old to have."""
    loaded = library()
    for name, parameters in _PARAMETERS.items():
        if not hasattr(loaded, name):
            raise Error(f"this process uses {library_path()}, which is too old to share memory: update it")
        getattr(loaded, name).argtypes = parameters
    return loaded


def export(address: int) -> bytes:
    """Names the live block that starts at an address to this user's other processes, which pass it to `Import`.

    Nothing is copied. An importer can read and write the whole pages that the block touches.
    """
    # A tensor of one integer would pass for that number.
    if hasattr(address, "data_ptr"):
        raise TypeError("export() takes an address: pass the tensor's untyped_storage().data_ptr()")
    number = _integer("address", address)
    if not 0 <= number <= SIZE_MAX:
        raise ValueError(f"address must be an address, not {number}")
    handle = ctypes.create_string_buffer(_HANDLE_SIZE)
    check(_sharing_library().pool_export(number, handle))
    return handle.raw


class Import:
    """Another process's block, mapped in this one until `close()`, the end of a `with`, or the last reference.

    `torch.as_tensor` and `cupy.asarray` see it as an array of bytes, and keep a reference.
    """

    __module__ = "vmmpool"

    def __init__(self, handle: bytes | bytearray | memoryview, device: int | None = None) -> None:
        """Opens a handle from `export` for a device, by default the current one."""
        # It holds the address while that is open. A pop is atomic, so only one of two threads closes it.
        self._open: list[int] = []
        if not isinstance(handle, (bytes, bytearray, memoryview)):
            raise TypeError(f"a handle must be bytes, not {type(handle).__name__}")
        whole = bytes(handle)
        if len(whole) != _HANDLE_SIZE:
            fault = f"the handle is cut short or garbled: it has {len(whole)} bytes, not {_HANDLE_SIZE}"
            raise Error(fault, ERROR_INVALID_ARGUMENT)
        self._device, address, size = _device_or_current(device), c_void_p(), c_size_t()
        check(_sharing_library().pool_import(address, size, whole, self._device))
        # Kept here, since at exit this module's names may go before the last import does.
        self._close, self._getpid = library().pool_close_import, os.getpid
        self._size, self._process = size.value, os.getpid()
        self._open.append(address.value or 0)

    @property
    def address(self) -> int:
        """In this process. Raises `ValueError` once it is closed."""
        for address in self._open:
            return address
        raise ValueError("the import is closed")

    @property
    def size(self) -> int:
        """In bytes, as the exporter asked for it."""
        return self._size

    @property
    def device(self) -> int:
        return self._device

    @property
    def closed(self) -> bool:
        return not self._open

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "shape": (self._size,), "typestr": "|u1", "strides": None, "data": (self.address, False)}

    def close(self) -> None:
        """Waits for the device's work, and unmaps the block. No array over it may be used after that."""
        check(self._end())

    def _end(self) -> int:
        try:
            address = self._open.pop()
        except IndexError:
            return 0
        return 0 if self._is_inherited() else int(self._close(address))

    def _is_inherited(self) -> bool:
        """A forked child has the object, but not the import."""
        return self._getpid() != self._process

    def __del__(self) -> None:
        # A call with the wrong arguments never reaches __init__.
        if hasattr(self, "_open"):
            self._end()

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle or copy an import: open its handle again")

    def __repr__(self) -> str:
        where = "closed" if self.closed else f"at {self.address:#x}"
        return f"<import of {self._size} bytes on device {self._device}, {where}>"
