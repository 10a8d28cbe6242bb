"""Makes the pool the allocator of an ONNX Runtime session. Importing it needs no ONNX Runtime."""

from __future__ import annotations

import ctypes

from ._library import Error, check, library, library_path
from ._pool import _device_or_current

__all__ = ["provider_options"]

_FUNCTIONS = ("gpu_external_alloc", "gpu_external_free", "gpu_external_empty_cache")


def provider_options(device: int | None = None) -> dict[str, str]:
    """The options of `CUDAExecutionProvider` that put a session on a device's pool, by default the current one's.

    The session then runs on the legacy default stream. The addresses are of native functions, so they need no GIL,
    and they hold in this process only.
    """
    number, loaded = _device_or_current(device), library()
    if not hasattr(loaded, "pool_private_onnxruntime_functions"):
        raise Error(f"this process uses {library_path()}, which is too old to serve ONNX Runtime: update it")
    addresses = (ctypes.c_size_t * len(_FUNCTIONS))()
    check(loaded.pool_private_onnxruntime_functions(number, addresses, ctypes.c_size_t(ctypes.sizeof(addresses))))
    return {"device_id": str(number), **dict(zip(_FUNCTIONS, map(str, addresses), strict=True))}
