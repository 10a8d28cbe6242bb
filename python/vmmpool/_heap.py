"""Named heaps, and each thread's `with` blocks on them."""

from __future__ import annotations

import ctypes
import threading
from typing import Literal, TypeVar

from ._library import (
    ERROR_INVALID_ARGUMENT,
    KINDS,
    check,
    graph_heap_library,
    heap_library,
    last_error,
    network_heap_library,
)
from ._pool import _device_or_current, _limit, _read_stats
from ._sleep import sleep_heaps, wake_heaps
from ._stats import Stats

_Self = TypeVar("_Self", bound="Heap")

Kind = Literal["device", "network"]

# By handle, for the heaps that have been given one. To the library, a kind belongs to each request.
_kinds: dict[int, Kind] = {}


class HeapStats(Stats):
    """The statistics of one heap."""

    __module__ = "vmmpool"


class Heap:
    """A named set of blocks on one device, with its own statistics and limit.

    Inside `with heap:`, this thread's new CuPy arrays and PyTorch tensors on the heap's device come from it. It nests.
    The heap lasts until `release()`, whatever becomes of this object.
    """

    __module__ = "vmmpool"
    _is_for_graphs = False

    def __init__(self, name: str, device: int | None = None, kind: Kind | None = None) -> None:
        """Finds or makes the heap of that name on a device, by default the current one.

        A name is 1 to 63 bytes of UTF-8 with no control character. "default" is the heap that is used outside `with`.
        With `kind="network"`, each new array or tensor is memory that a network card can register. The heap keeps a
        kind once it is given one.
        """
        _check_kind(name, kind)
        encoded, number, handle = _encoded(name), _device_or_current(device), ctypes.c_uint64()
        status = heap_library().pool_heap_get(number, encoded, handle)
        if status == ERROR_INVALID_ARGUMENT:
            raise ValueError(last_error())
        check(status)
        self._name, self._device, self._handle = name, number, handle.value
        if kind is not None and _kinds.setdefault(self._handle, kind) != kind:
            raise ValueError(f"heap {name!r} is of kind {self.kind!r}, and cannot become {kind!r}")

    @staticmethod
    def for_graphs(device: int | None = None) -> Heap:
        """Makes a heap whose graphs share its memory. No name finds it. CuPy's captures follow its `with`.

        Its graphs must never run at the same time, and one's scratch may lie where another's outputs do, or an array
        that was made later. PyTorch's graphs share memory through their own `pool` argument.
        """
        number, handle = _device_or_current(device), ctypes.c_uint64()
        check(graph_heap_library().pool_graph_heap_create(number, handle))
        heap = Heap.__new__(Heap)
        heap._name, heap._device, heap._handle = f"graph heap {handle.value:#x}", number, handle.value
        heap._is_for_graphs = True
        return heap

    @property
    def name(self) -> str:
        return self._name

    @property
    def device(self) -> int:
        return self._device

    @property
    def kind(self) -> Kind:
        return _kinds.get(self._handle, "device")

    @property
    def handle(self) -> int:
        """The `pool_heap_t`, for C code in this process."""
        return self._handle

    def stats(self) -> HeapStats:
        """The statistics of this heap alone. It waits for nothing."""
        return HeapStats(_read_stats(heap_library().pool_heap_stats, self._handle))

    def set_limit(self, limit_bytes: int | None) -> None:
        """Sets the most bytes that this heap may hold. None removes the limit."""
        check(heap_library().pool_heap_set_limit(self._handle, _limit(limit_bytes)))

    def sleep(self, discard: bool = False, keep_buffer: bool = False) -> None:
        """`vmmpool.sleep()` for this heap, with the pools of the PyTorch graphs that were captured in its `with`."""
        sleep_heaps(self._device, self._handle, discard, keep_buffer)

    def wake(self) -> None:
        """Maps new pages at its addresses, and restores what was saved. After a failure it sleeps on."""
        wake_heaps(self._device, self._handle)

    def release(self) -> None:
        """Ends the heap and frees its name, without waiting. Live blocks stay valid until they are freed."""
        check(heap_library().pool_heap_release(self._handle))
        _kinds.pop(self._handle, None)

    def __enter__(self: _Self) -> _Self:
        try:
            check(_set_thread_heap(self._device, self))
        except BaseException:
            # The library keeps even a handle that it refuses.
            _restore_thread_heap(self._device)
            raise
        _thread.entered.append(self)
        return self

    def __exit__(self, *raised: object) -> None:
        entered = _thread.entered
        if self not in entered:
            raise RuntimeError(f"{self!r} was not entered on this thread")
        # Not always the last: generators and coroutines leave their blocks in any order.
        del entered[-1 - entered[::-1].index(self)]
        _restore_thread_heap(self._device)

    def __eq__(self, other: object) -> bool:
        return self._handle == other._handle if isinstance(other, Heap) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._handle)

    def __reduce__(self) -> tuple[type[Heap], tuple[str, int, Kind | None]]:
        """By name, since the handle may mean another heap in another process."""
        if self._is_for_graphs:
            raise TypeError(f"cannot pickle or copy {self!r}: no name finds a graph heap")
        return type(self), (self._name, self._device, _kinds.get(self._handle))

    def __repr__(self) -> str:
        if self._is_for_graphs:
            return f"<{self._name} on device {self._device}>"
        kind = "" if self.kind == "device" else f", kind={self.kind!r}"
        return f"{type(self).__name__}({self._name!r}, device={self._device}{kind})"


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entered: list[Heap] = []


_thread = _Thread()


def current_heap(device: int) -> Heap | None:
    """The heap of this thread's innermost `with` on a device."""
    for heap in reversed(_thread.entered):
        if heap.device == device:
            return heap
    return None


def _restore_thread_heap(device: int) -> None:
    """If that heap has been released meanwhile, the next allocation says so, and this does not."""
    _set_thread_heap(device, current_heap(device))


def _set_thread_heap(device: int, heap: Heap | None) -> int:
    if heap and heap.kind == "network":
        return int(network_heap_library().pool_private_set_thread_network_heap(device, heap._handle))
    return int(heap_library().pool_private_set_thread_heap(device, heap._handle if heap else 0))


def _check_kind(name: str, kind: Kind | None) -> None:
    if kind not in (None, *KINDS):
        raise ValueError(f"a heap's kind must be 'device' or 'network', not {kind!r}")
    if kind == "network":
        if name == "default":
            raise ValueError("the default heap cannot be of kind 'network': give the heap another name")
        network_heap_library()


def _encoded(name: str) -> bytes:
    """Refuses what a C string cannot carry. The library judges the rest."""
    if not isinstance(name, str):
        raise TypeError(f"a heap's name must be a str, not {name!r}")
    if "\0" in name:
        raise ValueError(f"a heap's name must have no control character: {name!r}")
    try:
        return name.encode()
    except UnicodeEncodeError:
        raise ValueError(f"a heap's name must be UTF-8, which has no lone surrogate: {name!r}") from None
