"""A stream-aware CUDA memory pool. Importing this package needs no PyTorch and starts no CUDA."""

from . import cupy as cupy
from . import onnxruntime as onnxruntime
from . import torch as torch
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
from ._sharing import Import, export
from ._sleep import sleep, wake
from ._stats import Stats

# Without the hosts' modules, which `import *` would put over the real ones.
__all__ = [
    "BlockInfo",
    "Error",
    "Heap",
    "HeapStats",
    "Import",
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
