"""A stream-aware CUDA memory pool. Importing this package needs no PyTorch and starts no CUDA."""

from . import cupy as cupy
from . import torch as torch
from ._library import Error, library_path
from ._pool import Stats, owns, set_limit, snapshot, stats, trim

# Without `torch` and `cupy`, which `import *` would put over the real ones.
__all__ = ["Error", "Stats", "library_path", "owns", "set_limit", "snapshot", "stats", "trim"]
