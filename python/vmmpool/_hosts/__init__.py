"""Runs other projects' sleep interfaces on the pool. This file has what their adapters share."""

from __future__ import annotations

import hashlib
import sys
from collections.abc import Callable, Iterable
from types import ModuleType

from .. import _sleep
from .._heap import Heap, Kind
from .._library import Error


def heap_of_tag(prefix: str, tag: str, device: int, kind: Kind | None = None) -> Heap:
    """A tag may be any text, so one that makes no name for a heap goes by its digest."""
    try:
        return Heap(f"{prefix}:{tag}", device, kind)
    except ValueError:
        return Heap(f"{prefix}#{hashlib.sha256(ascii(tag).encode()).hexdigest()[:16]}", device, kind)


def check_able_to_sleep(heaps: Iterable[Heap]) -> None:
    """A host counts on getting its memory back. It must hear otherwise before anything has been discarded."""
    if size := sum(_sleep.bytes_unable_to_sleep(heap.device, heap.handle) for heap in heaps):
        raise Error(_sleep.why_unable_to_sleep(size))


def after_import(name: str, adapt: Callable[[ModuleType], None]) -> None:
    """Calls `adapt` with a package's submodule as soon as that is whole. It imports nothing.

    The submodule may be half run now, since its own `import torch` may be what has installed the pool. So this waits
    for the last step of an import, which makes the submodule an attribute of its package.
    """
    package_name, _, child = name.rpartition(".")

    def watch(package: ModuleType) -> None:
        original = type(package)

        def bind(self: ModuleType, attribute: str, value: object) -> None:
            original.__setattr__(self, attribute, value)
            if attribute == child and isinstance(value, ModuleType):
                self.__class__ = original
                adapt(value)

        package.__class__ = type(original.__name__, (original,), {"__setattr__": bind})

    class Finder:
        """It finds nothing, and only learns that the import has begun."""

        is_done = False

        def find_spec(self, fullname: str, path: object, target: object = None) -> None:
            if fullname == name and not self.is_done and package_name in sys.modules:
                self.is_done = True
                watch(sys.modules[package_name])

    if name not in sys.modules:
        sys.meta_path.insert(0, Finder())
    elif child in vars(sys.modules[package_name]):
        adapt(sys.modules[name])
    else:
        watch(sys.modules[package_name])
