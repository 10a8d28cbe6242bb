"""vLLM's sleep mode on the pool. `register` is a `vllm.general_plugins` entry point.

Where this adapter stands aside, vLLM's own allocator still sleeps: it is a `MemPool` with a user's allocator, whose
memory is not the pool's.
"""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import warnings
from collections.abc import Collection, Iterator
from types import ModuleType
from typing import Any

from .. import _sleep
from .._heap import Heap
from . import after_import, check_able_to_sleep, heap_of_tag

_GRAPHS_TAG = "cudagraph"
# KV connectors register the cache for RDMA, which the memory of vLLM's own allocator allows.
_REGISTERED_TAG = "kv_cache"


def register() -> None:
    """vLLM calls this in each of its processes, maybe more than once."""
    # Under VMMPOOL_FIXED the pool's memory cannot sleep, and that of vLLM's own allocator can.
    if _sleep.is_on_full_route() and not _sleep.is_switched_on("VMMPOOL_FIXED"):
        _wait_for_allocator()


@functools.cache
def _wait_for_allocator() -> None:
    after_import("vllm.device_allocator.cumem", _adapt)


def _adapt(module: ModuleType) -> None:
    theirs: Any = getattr(module, "CuMemAllocator", None)
    if unknown := _unknown_parts(theirs):
        warnings.warn(
            f"vmmpool does not know this vLLM's CuMemAllocator ({', '.join(unknown)}), so sleep mode uses that and not "
            "the pool. Update vmmpool to have the weights and the cache in the pool.",
            RuntimeWarning,
            1,
        )
    elif theirs.instance is None:
        # It passes for theirs in isinstance(), and overrides every public method.
        adapted = type("CuMemAllocator", (Allocator, theirs), {"__module__": __name__})
        theirs.instance = adapted(theirs.default_tag, getattr(module, "DEFERRABLE_TAGS", None))


def _unknown_parts(theirs: Any) -> list[str]:
    """A method or a parameter that `Allocator` lacks would fail only when a server first sleeps."""
    unknown = [f"no {name}" for name in ("instance", "default_tag", "get_instance") if not hasattr(theirs, name)]
    for name, method in inspect.getmembers(theirs, inspect.isfunction):
        if name.startswith("_") or name == "get_instance":
            continue
        ours = getattr(Allocator, name, None)
        parameters = list(inspect.signature(method).parameters)
        if ours is None or list(inspect.signature(ours).parameters)[: len(parameters)] != parameters:
            unknown.append(f"{name}({', '.join(parameters[1:])})")
    return unknown


def _tags(tags: Collection[str] | str) -> Collection[str]:
    return (tags,) if isinstance(tags, str) else tags


class Allocator:
    """Takes the place of the one `CuMemAllocator`. A tag is a heap on each device where it is used."""

    def __init__(self, default_tag: str, deferrable_tags: Collection[str] | None) -> None:
        """Where vLLM names tags whose wake can be deferred, any wake takes all the others."""
        self.default_tag = default_tag
        self._deferrable_tags = deferrable_tags
        self._heaps: dict[Heap, str] = {}
        self._graph_pool: Any = None

    @contextlib.contextmanager
    def use_memory_pool(self, tag: str | None = None) -> Iterator[None]:
        import torch

        with self._heap(self.default_tag if tag is None else tag):
            yield
        # vLLM sizes its cache by what the driver has free, and loading weights leaves temporaries behind.
        if not torch.cuda.is_current_stream_capturing():
            torch.cuda.empty_cache()

    @contextlib.contextmanager
    def cudagraph_pool(self) -> Iterator[tuple[int, int]]:
        import torch

        if self._graph_pool is None:
            self._graph_pool = torch.cuda.MemPool()
        with self._heap(_GRAPHS_TAG):
            yield self._graph_pool.id

    def sleep(self, offload_tags: Collection[str] | str | None = None, discardable: Collection[int] = ()) -> None:
        """Saves the tags named, but for the weights whose addresses are in `discardable`, and discards the rest."""
        import torch

        saved = _tags(self.default_tag if offload_tags is None else offload_tags)
        gc.collect()
        check_able_to_sleep(self._heaps)
        # Saving can fail for want of host memory, and then nothing should have been discarded yet.
        for heap, tag in sorted(self._heaps.items(), key=lambda entry: entry[1] not in saved):
            unsaved = discardable if tag == "weights" else ()
            _sleep.sleep_heaps(heap.device, heap.handle, tag not in saved, False, unsaved)
        torch.cuda.empty_cache()

    def discard(self, tags: Collection[str] | str) -> None:
        chosen = [heap for heap, tag in self._heaps.items() if tag in _tags(tags)]
        check_able_to_sleep(chosen)
        for heap in chosen:
            heap.sleep(discard=True)

    def wake_up(self, tags: Collection[str] | None = None) -> None:
        gc.collect()
        for heap, tag in self._heaps.items():
            is_deferrable = self._deferrable_tags is None or tag in self._deferrable_tags
            if tags is None or tag in _tags(tags) or not is_deferrable:
                heap.wake()

    def get_current_usage(self) -> int:
        """Asleep or awake. Some versions start an engine only if this is 0."""
        return sum(heap.stats().used_bytes for heap in self._heaps)

    def release_pools(self) -> None:
        self._graph_pool = None

    close = release_pools

    def _heap(self, tag: str) -> Heap:
        import torch

        heap = heap_of_tag("vllm", tag, torch.cuda.current_device(), "network" if tag == _REGISTERED_TAG else None)
        self._heaps[heap] = tag
        return heap
