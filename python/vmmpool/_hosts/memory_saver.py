"""torch_memory_saver's interface on the pool. A tag is a heap on each device, or two if only some of it is saved.

That package's own library still runs beside the pool, and pauses what other libraries get from `cudaMalloc`.
"""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any, NoReturn

from .. import _sleep
from .._heap import Heap
from .._library import Error, check, library
from .._pool import owns
from . import after_import, check_able_to_sleep, heap_of_tag

TESTED = "0.0.9.post1 and 0.0.10"
_DEFAULT_TAG = "default"
_NEEDED = ("region", "cuda_graph", "disable", "pause", "resume", "_with_region_config")

# Each heap that a region has used, with its tag and whether a pause saves it.
_heaps: dict[Heap, tuple[str, bool]] = {}
# The graph pools that a pause saves.
_saved_pools: set[tuple[int, int]] = set()
# The program's own `MemPool`s that have been in use inside a region, each with that region's tag.
_own_pools: set[tuple[tuple[int, int], str]] = set()


class _Thread(threading.local):
    # How many `disable()` blocks are open, inside the innermost region.
    disabled = 0
    # Of the innermost region.
    tag: str | None = None
    # Those of the open `use_mem_pool` blocks.
    pools: tuple[tuple[int, int], ...] = ()


_thread = _Thread()


@functools.cache
def register() -> None:
    after_import("torch_memory_saver.entrypoint", _adapt)


def _adapt(module: Any) -> None:
    inner: Any = getattr(module, "_TorchMemorySaverImpl", None)
    if not all(hasattr(inner, name) for name in _NEEDED):
        module.TorchMemorySaver.pause = _refuse
        return
    inner.region, inner.disable = _region, _disable
    for name, method in _WRAPPERS.items():
        if hasattr(inner, name):
            setattr(inner, name, functools.partialmethod(method, getattr(inner, name)))
    # Its one check refuses expandable segments, which the pool's tensors are never in.
    module._sanity_checks = lambda: None
    _warn_of_margin(module)
    _watch_own_pools()


def _refuse(*args: object, **kwargs: object) -> NoReturn:
    raise Error(
        "this torch_memory_saver cannot pause vmmpool's memory, since vmmpool does not know its version. "
        f"Use one that it knows ({TESTED}), or run the program without vmmpool."
    )


def _warn_of_margin(module: ModuleType) -> None:
    margin = getattr(module.TorchMemorySaver, "memory_margin_bytes", None)
    if margin is None:
        return

    def set_margin(saver: object, size: int) -> None:
        margin.fset(saver, size)
        if size:
            message = "memory_margin_bytes does not bound vmmpool. Leave room with VMMPOOL_LIMIT or a memory fraction."
            warnings.warn(message, RuntimeWarning, 2)

    module.TorchMemorySaver.memory_margin_bytes = margin.setter(set_margin)


def _watch_own_pools() -> None:
    """`use_mem_pool` may have been imported by name already, so this wraps the two functions that it calls."""
    import torch

    memory: Any = torch.cuda.memory
    if not all(hasattr(memory, name) for name in ("_cuda_beginAllocateCurrentThreadToPool", "_cuda_endAllocateToPool")):
        return
    begin, end = memory._cuda_beginAllocateCurrentThreadToPool, memory._cuda_endAllocateToPool

    def begin_and_note(device: int, pool: tuple[int, int]) -> None:
        begin(device, pool)
        _thread.pools += (pool,)
        _note_own_pool()

    def end_and_forget(device: int, pool: tuple[int, int]) -> None:
        _thread.pools = _thread.pools[:-1]
        end(device, pool)

    memory._cuda_beginAllocateCurrentThreadToPool, memory._cuda_endAllocateToPool = begin_and_note, end_and_forget


def _note_own_pool() -> None:
    if _thread.pools and _thread.tag is not None and not _thread.disabled:
        _own_pools.add((_thread.pools[-1], _thread.tag))


def _check_own_pools(tag: str | None) -> None:
    """Such a pool sleeps whole, with the default heap. It may have other tensors too, so it cannot take the tag."""
    import torch

    pools = {pool for pool, own in _own_pools if not tag or own == tag}
    if not pools or _pauses_default_heap(tag):
        return
    segments = [segment for segment in torch.cuda.memory_snapshot() if segment["segment_pool_id"] in pools]
    # The memory of a pool with its own allocator is not paused without vmmpool either.
    if size := sum(segment["allocated_size"] for segment in segments if owns(segment["address"])):
        raise Error(
            f"vmmpool cannot pause {size / 2**20:.2f} MiB of tensors in a torch.cuda.MemPool that was used with a "
            "region. Make the region's tensors outside use_mem_pool(), or run the program without vmmpool."
        )


def _devices() -> range:
    import torch

    return range(torch.cuda.device_count())


@contextlib.contextmanager
def _disabled(depth: int) -> Iterator[None]:
    """Each level is a `fixed()`: such tensors never sleep, and trainers send them to other processes."""
    before, _thread.disabled = _thread.disabled, depth
    library().pool_private_torch_fixed(depth - before)
    try:
        yield
    finally:
        _thread.disabled = before
        library().pool_private_torch_fixed(before - depth)


@contextlib.contextmanager
def _in_heaps(tag: str, is_saved: bool) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.enter_context(_disabled(0))
        for device in _devices():
            heap = heap_of_tag("saver+backup" if is_saved else "saver", tag, device)
            _heaps[heap] = tag, is_saved
            stack.enter_context(heap)
        stack.callback(setattr, _thread, "tag", _thread.tag)
        _thread.tag = tag
        _note_own_pool()
        yield


@contextlib.contextmanager
def _region(saver: Any, **config: Any) -> Iterator[None]:
    """It replaces a `MemPool`, which would take the tensors from the heap."""
    on_disk = config.get("enable_disk_backup", False)
    if on_disk:
        warnings.warn("vmmpool saves a paused region in host memory, and not on disk", RuntimeWarning, 1)
    with _in_heaps(config["tag"], bool(config["enable_cpu_backup"] or on_disk)), saver._with_region_config(**config):
        yield


@contextlib.contextmanager
def _cuda_graph(saver: Any, original: Callable[..., Any], **config: Any) -> Iterator[None]:
    if not _sleep.is_on_full_route():
        raise Error("a graph cannot be paused under install_pluggable(). Use VMMPOOL=1 or vmmpool.torch.install().")
    # A pool sleeps whole, with the heap of its last capture. That must not lose what an earlier graph keeps.
    is_saved = bool(config["enable_cpu_backup"]) or config["pool"] in _saved_pools
    with _in_heaps(config["tag"], is_saved), original(saver, **config):
        yield
    if is_saved:
        _saved_pools.add(config["cuda_graph"].pool())


@contextlib.contextmanager
def _disable(saver: Any) -> Iterator[None]:
    """It too replaces a `MemPool`, which would take the tensors of a region inside."""
    import torch

    settings = saver._binary_wrapper.cdll
    was_on = settings.tms_get_interesting_region()
    settings.tms_set_interesting_region(False)
    try:
        with _disabled(_thread.disabled + 1):
            yield
    finally:
        settings.tms_set_interesting_region(was_on)
    if not torch.cuda.is_current_stream_capturing():
        torch.cuda.empty_cache()


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "true", "yes")


def _pauses_default_heap(tag: str | None) -> bool:
    return _is_set("TMS_INIT_ENABLE") and (not tag or tag == _DEFAULT_TAG)


def _chosen(tag: str | None) -> list[tuple[Heap, bool]]:
    """The heaps of a tag, or of all. Those to be saved come first, since that can fail for want of host memory."""
    heaps = dict(_heaps)
    if _pauses_default_heap(tag):
        # Then all that any thread makes outside a region has the default tag.
        is_saved = _is_set("TMS_INIT_ENABLE_CPU_BACKUP") or _is_set("TMS_INIT_ENABLE_DISK_BACKUP")
        heaps.update({Heap("default", device): (_DEFAULT_TAG, is_saved) for device in _devices()})
    chosen = [(heap, is_saved) for heap, (own, is_saved) in heaps.items() if not tag or own == tag]
    return sorted(chosen, key=lambda entry: not entry[1])


def _pause(saver: Any, original: Callable[..., Any], tag: str | None) -> None:
    retains = getattr(saver._binary_wrapper.cdll, "tms_get_retain_cpu_backup", bool)()
    chosen = _chosen(tag)
    check_able_to_sleep(heap for heap, _ in chosen)
    _check_own_pools(tag)
    for heap, is_saved in chosen:
        heap.sleep(discard=not is_saved, keep_buffer=bool(retains))
    original(saver, tag)


def _resume(saver: Any, original: Callable[..., Any], tag: str | None) -> None:
    # The pool goes first. Its wake can be repeated after a failure, while the library ends the process at one.
    for heap, _ in _chosen(tag):
        heap.wake()
    original(saver, tag)


def _get_cpu_backup(saver: Any, original: Callable[..., Any], tensor: Any, **options: Any) -> Any:
    """Always a copy, since the saved bytes need not lie together. None if the tensor is awake."""
    import torch

    if tensor.is_cuda and not tensor.numel():
        return None
    if not owns(tensor.data_ptr()):
        return original(saver, tensor, **options)
    if not tensor.is_contiguous():
        raise ValueError("only a contiguous tensor has a backup that can be read")
    copy, is_asleep = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu"), ctypes.c_bool()
    source, target = ctypes.c_uint64(tensor.data_ptr()), ctypes.c_void_p(copy.data_ptr())
    check(library().pool_private_read_saved(source, target, ctypes.c_size_t(copy.nbytes), ctypes.byref(is_asleep)))
    return copy if is_asleep else None


_WRAPPERS: dict[str, Callable[..., Any]] = {
    "cuda_graph": _cuda_graph,
    "pause": _pause,
    "resume": _resume,
    "get_cpu_backup": _get_cpu_backup,
}
