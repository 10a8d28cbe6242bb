"""A stream-aware CUDA memory pool. Importing this package needs no PyTorch and starts no CUDA."""

import importlib as _importlib
import typing as _typing

from . import cupy as cupy
from . import onnxruntime as onnxruntime
from . import rmm as rmm
from . import torch as torch
from ._buffer import Buffer
from ._heap import Heap, HeapStats
from ._library import Error, library_path
from ._pool import (
    BlockInfo,
    enable_peer,
    owns,
    query,
    register_stream,
    reset_peaks,
    set_limit,
    set_oom_callback,
    snapshot,
    stats,
    trim,
    unregister_stream,
    version,
)
from ._requests import OutOfMemoryError
from ._sharing import Import, export
from ._sleep import sleep, wake
from ._stats import Stats

# Without the hosts' modules, which `import *` would put over the real ones.
__all__ = [
    "BlockInfo",
    "Buffer",
    "Error",
    "Heap",
    "HeapStats",
    "Import",
    "OutOfMemoryError",
    "Stats",
    "enable_peer",
    "export",
    "library_path",
    "owns",
    "query",
    "register_stream",
    "reset_peaks",
    "set_limit",
    "set_oom_callback",
    "sleep",
    "snapshot",
    "stats",
    "trim",
    "unregister_stream",
    "version",
    "wake",
]

__version__ = "0.1.0"

# These two import their hosts, so they wait for their first use.
if _typing.TYPE_CHECKING:
    from . import cuda_core as cuda_core
    from . import numba as numba
else:

    def __getattr__(name: str) -> object:
        if name in ("cuda_core", "numba"):
            return _importlib.import_module(f"{__name__}.{name}")
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
