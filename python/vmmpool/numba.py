"""The pool as Numba's memory manager: an External Memory Management plugin."""

from __future__ import annotations

import ctypes
import weakref
from typing import Any

from numba import cuda
from numba.cuda.cudadrv.driver import CudaAPIError

from . import _driver, _peers, _requests
from ._driver import LEGACY_STREAM
from ._pool import stats, trim
from ._requests import FLAG_SYNC, Kind, OutOfMemoryError, find, pool
from ._sharing import Import, export

__all__ = ["MemoryManager", "install"]


_CUDA_ERROR_OUT_OF_MEMORY = 2


class _OutOfMemoryError(OutOfMemoryError, CudaAPIError):
    """Programs catch Numba's own error, and read its code."""

    def __init__(self, message: str, status: int | None) -> None:
        super().__init__(message, status)
        self.code, self.msg = _CUDA_ERROR_OUT_OF_MEMORY, message


class MemoryManager(cuda.GetIpcHandleMixin, cuda.HostOnlyCUDAMemoryManager):
    """Serves device arrays from the pool. Pinned, mapped and managed arrays stay Numba's own.

    Numba names no stream, and its arrays may be in use on any. So a free waits for the device as `cuMemFree` does,
    and goes through Numba's own queue of deferred frees.
    """

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        # Addresses by block id, since after a reset an old array's address may be a new one's.
        self._blocks: dict[int, int] = {}

    @property
    def interface_version(self) -> int:
        return 1

    def initialize(self) -> None:
        # The queue holds up to a share of this. Numba calls here each time that it makes the context current.
        if not self.deallocations.memory_capacity:
            self.deallocations.memory_capacity = _driver.memory_info()[1]

    def memalloc(self, size: int) -> Any:
        device = int(self.context.device.id)
        _peers.note_device(device)
        heap = _requests.enclosing_heap(LEGACY_STREAM, device)
        # Numba's plain copy between devices that are not peers works only on the driver's own allocations.
        kind: Kind | None = None if _driver.can_all_be_peers() or (heap and heap.kind != "device") else "fixed"
        try:
            address = _requests.allocate(size, LEGACY_STREAM, device, kind, heap, FLAG_SYNC, self.deallocations.clear)
        except OutOfMemoryError as error:
            raise _OutOfMemoryError(str(error), error.status) from None
        block = find(address).id
        self._blocks[block] = address
        return _pointer(
            self.context, address, size, finalizer=lambda: self.deallocations.add_item(self._free, block, size)
        )

    def _free(self, block: int) -> None:
        """It raises nothing, since it runs in whichever finalizer or allocation empties the queue."""
        address = self._blocks.pop(block, 0)
        if address and find(address).id == block:
            pool().pool_free_sync(address)

    def reset(self) -> None:
        super().reset()
        for block in list(self._blocks):
            self._free(block)

    def get_memory_info(self) -> Any:
        """Idle memory is released first, so that anyone can allocate what is free. The pool's limit bounds both."""
        device = int(self.context.device.id)
        trim(device)
        (free, total), now = _driver.memory_info(), stats(device)
        room = min(free, now["limit_bytes"] - now["held_bytes"])
        return cuda.MemoryInfo(free=max(room, 0), total=min(total, now["limit_bytes"]))

    def get_ipc_handle(self, memory: Any) -> Any:
        address = memory.device_ctypes_pointer.value or 0
        block = find(address)
        if not block.id:
            return super().get_ipc_handle(memory)
        source = self.context.device.get_device_identity()
        return _IpcHandle(memory, export(block.address), memory.size, source, address - block.address)


class _IpcHandle(cuda.IpcHandle):
    """CUDA's IPC cannot name the pool's pages, so this carries the pool's own handle."""

    _opened: Import | None = None

    def open_direct(self, context: Any) -> Any:
        block = self._open(int(context.device.id))
        return _pointer(context, block.address + self.offset, self.size, owner=block)

    def open_staged(self, context: Any) -> Any:
        """A copy, for a device that cannot reach the exporter's."""
        source = int(context.device.from_identity(self.source_info).id)
        copy = context.memalloc(self.size)
        with self._open(source) as block:
            to = copy.device_ctypes_pointer.value
            _driver.copy_between_devices(to, int(context.device.id), block.address + self.offset, source, self.size)
        return copy

    def _open(self, device: int) -> Import:
        if self.base is not None:
            raise ValueError("an IPC handle cannot be opened in the process that made it")
        if self._opened is not None:
            raise ValueError("the IPC handle is open already")
        self._opened = Import(self.handle, device)
        return self._opened

    def close(self) -> None:
        opened, self._opened = self._opened, None
        if opened is None:
            raise ValueError("the IPC handle is not open")
        opened.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return _IpcHandle, (None, self.handle, self.size, self.source_info, self.offset)


def _pointer(context: Any, address: int, size: int, **ownership: Any) -> Any:
    return cuda.MemoryPointer(context=weakref.proxy(context), pointer=ctypes.c_void_p(address), size=size, **ownership)


def install() -> None:
    """Makes the pool Numba's memory manager. A device that Numba has already used keeps the one that it has."""
    cuda.set_memory_manager(MemoryManager)


# Numba looks for this name under NUMBA_CUDA_MEMORY_MANAGER=vmmpool.numba.
_numba_memory_manager = MemoryManager
