"""A stream-aware CUDA memory pool. Importing this package needs no PyTorch and starts no CUDA."""

from . import cupy as cupy
from . import onnxruntime as onnxruntime
from . import torch as torch
from ._heap import Heap, HeapStats
from ._library import Error, library_path
from ._pool import owns, set_limit, snapshot, stats, trim
from ._stats import Stats

# Without the hosts' modules, which `import *` would put over the real ones.
__all__ = ["Error", "Heap", "HeapStats", "Stats", "library_path", "owns", "set_limit", "snapshot", "stats", "trim"]
