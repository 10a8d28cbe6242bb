"""A block of the pool as a Python object, which array libraries take with no copy."""

from __future__ import annotations

import ctypes
import functools
import weakref
from ctypes import c_int, c_int64, c_void_p, py_object
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from . import _driver, _requests
from ._driver import LEGACY_STREAM, PER_THREAD_STREAM
from ._heap import Heap
from ._library import check
from ._pool import _device_or_current, _size
from ._requests import Kind, find, pool, stream_handle
from ._sharing import export

_Self = TypeVar("_Self", bound="Buffer")

_DLPACK_CUDA = 2
_DLPACK_NO_STREAM = -1


class _Block:
    """What a buffer shares with the arrays that borrow it. The last of those users frees it."""

    def __init__(self, address: int, stream: int, stream_object: object) -> None:
        self.address, self.found = address, find(address)
        # Any thread may free the block, and the legacy stream is ordered with every thread's own.
        self.stream = LEGACY_STREAM if stream == PER_THREAD_STREAM else stream
        # By id, the objects whose end would destroy a stream that the free needs.
        self.streams: dict[int, object] = {}
        self.keep(stream_object)
        # One entry for each user, and only the bottom one is true. A pop is atomic, so one thread alone is last.
        self._users = [True]

    def keep(self, stream: object) -> None:
        if not isinstance(stream, int):
            self.streams[id(stream)] = stream

    def record(self, stream: int) -> None:
        check(pool().pool_record_stream(self.address, stream))

    def is_lent(self) -> bool:
        return len(self._users) > 1

    def join(self) -> None:
        self._users.append(False)

    def leave(self) -> int:
        """The status of the free, if there is one. After a failure the caller is still a user."""
        if not self._users.pop():
            return 0
        # A device reset takes the block, and its address may be another's by now.
        status = pool().pool_free(self.address, self.stream) if self.is_live() else 0
        if status != 0 and self.is_live():
            self._users.append(True)
            return int(status)
        self.streams.clear()
        return 0

    def is_live(self) -> bool:
        return self.address != 0 and bool(find(self.address).id == self.found.id)


class _Loan:
    """Only a DLPack tensor refers to it, so it is in no reference cycle and ends with that tensor."""

    def __init__(self, block: _Block) -> None:
        block.join()
        self._block = block

    def __del__(self) -> None:
        self._block.leave()


@functools.cache
def _capsule_maker() -> Any:
    make = ctypes.PyDLL(str(Path(__file__).with_name("libvmmpool_dlpack.so"))).vmmpool_capsule
    make.argtypes, make.restype = (py_object, c_void_p, c_int64, c_int, c_int, c_int), py_object
    return make


class Buffer:
    """One block of the pool, until `free()`, the end of a `with`, or the last reference.

    `torch.from_dlpack`, `cupy.asarray` and their like see it as one row of bytes, and keep the block alive.
    """

    __module__ = "vmmpool"

    def __init__(
        self,
        size: int,
        *,
        stream: Any = None,
        device: int | None = None,
        kind: Kind | None = None,
        heap: Heap | None = None,
    ) -> None:
        """Allocates in the order of a stream, by default the legacy one. The contents are undefined.

        A stream object is kept alive, but a bare handle must outlive the block. The device is by default the heap's,
        the stream's or the current one. The heap is by default that of the enclosing `with`, and the kind the heap's.
        """
        _requests.check_choices(kind, heap)
        self._size, self._stream = _size("size", size), stream_handle(stream)
        self._heap = heap or _requests.enclosing_heap(self._stream, device)
        self._kind = _requests.kind_in(self._heap, kind)
        block = _Block(_requests.allocate(size, self._stream, device, kind, self._heap), self._stream, stream)
        # Unlike __del__, this keeps the streams out of any cycle that the buffer is in, whose members end in any order.
        self._finalizer = weakref.finalize(self, block.leave)
        # Other exit handlers and threads may still use the block.
        self._finalizer.atexit = False
        self._device: int = block.found.device if block.address else self._device_if_empty(device)
        # A pop is atomic, so only one of two threads frees it.
        self._live = [block]

    def _device_if_empty(self, device: int | None) -> int:
        if self._heap:
            return self._heap.device
        is_default = self._stream <= PER_THREAD_STREAM
        return _device_or_current(device) if is_default else _driver.device_of(self._stream)

    def _live_block(self) -> _Block:
        for block in self._live:
            return block
        raise ValueError("the buffer is freed")

    @property
    def address(self) -> int:
        """0 for an empty buffer. Raises `ValueError` once it is freed."""
        return self._live_block().address

    @property
    def size(self) -> int:
        return self._size

    @property
    def stream(self) -> int:
        """The handle of the stream that it was allocated on. The legacy default stream is 1."""
        return self._stream

    @property
    def device(self) -> int:
        return self._device

    @property
    def kind(self) -> Kind:
        return self._kind

    @property
    def heap(self) -> Heap | None:
        return self._heap

    @property
    def freed(self) -> bool:
        return not self._live

    def record_stream(self, stream: Any) -> None:
        """Names one more stream whose work, up to the free, must finish before the block is reused."""
        block, handle = self._live_block(), stream_handle(stream)
        block.record(handle)
        block.keep(stream)

    def export(self) -> bytes:
        """Names the block to this user's other processes, which pass it to `Import`."""
        return export(self.address)

    def free(self, stream: Any = None) -> None:
        """Frees in the order of a stream, by default the buffer's, without waiting. A second call does nothing.

        An array from DLPack keeps the block until it goes. Any other array over the buffer must not be used again.
        """
        handle = None if stream is None else stream_handle(stream)
        try:
            block = self._live.pop()
        except IndexError:
            return
        own_stream = block.stream
        try:
            if handle is not None:
                block.keep(stream)
                if block.is_lent():
                    # The borrowers' work is ordered with the buffer's own stream, so the free stays there.
                    block.record(handle)
                else:
                    block.stream = handle
            check(block.leave())
        except Exception:
            block.stream = own_stream
            self._live.append(block)
            raise
        self._finalizer.detach()

    @property
    def __cuda_array_interface__(self) -> dict[str, Any]:
        block = self._live_block()
        row = {"shape": (self._size,), "typestr": "|u1", "strides": None}
        return {"version": 3, **row, "data": (block.address, False), "stream": block.stream}

    def __dlpack_device__(self) -> tuple[int, int]:
        """Managed memory is given as CUDA's too, since not every library takes DLPack's own type for it."""
        return _DLPACK_CUDA, self._device

    def __dlpack__(
        self,
        *,
        stream: Any = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any:
        """Lends the block, and makes the consumer's stream wait for the work now on the buffer's."""
        if self.freed:
            raise BufferError("the buffer is freed")
        if dl_device is not None and tuple(dl_device) != self.__dlpack_device__():
            raise BufferError(f"the buffer is on CUDA device {self._device}, and cannot be given for {dl_device}")
        consumer = None if stream == _DLPACK_NO_STREAM else stream_handle(stream)
        lender = self._copy() if copy else self
        if consumer is not None and self._size:
            lender._hand_to(consumer)
        is_versioned = max_version is not None and max_version[0] >= 1
        block = lender._live_block()
        return _capsule_maker()(_Loan(block), block.address, self._size, self._device, is_versioned, bool(copy))

    def _hand_to(self, consumer: int) -> None:
        block = self._live_block()
        if consumer == block.stream:
            return
        with _driver.on_device(self._device):
            # A capture cannot wait for work outside it. Its launch is ordered by whoever makes it.
            if not _driver.is_capturing(consumer) or _driver.is_capturing(block.stream):
                _driver.make_wait(consumer, block.stream)
        # Any other stream may be destroyed before the free, and DLPack gives no way to keep it.
        if consumer <= PER_THREAD_STREAM:
            block.record(consumer)

    def _copy(self) -> Buffer:
        block = self._live_block()
        twin = Buffer(self._size, stream=block.stream, device=self._device, kind=self._kind, heap=self._heap)
        twin._live_block().streams.update(block.streams)
        if self._size:
            with _driver.on_device(self._device):
                _driver.copy(twin.address, block.address, self._size, block.stream)
        return twin

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.free()

    def __reduce__(self) -> NoReturn:
        raise TypeError("cannot pickle or copy a buffer: send its export() to another process")

    def __repr__(self) -> str:
        where = "freed" if self.freed else f"at {self.address:#x}"
        return f"<buffer of {self._size} bytes, {self._kind}, on device {self._device}, {where}>"
