"""Lets a PyTorch process that is not on the pool open the pool's tensors.

A program that calls `install()` under `if __name__ == "__main__":` has spawned children that never call it. They keep
their allocator, which cannot open what the parent sends. This does PyTorch's part of receiving in its place.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from typing import Any

from ._library import library
from ._sharing import HANDLE_START, Import

# Outside VMMPOOL_*, where the library reports every name that is not one of its settings.
_MARKER = "_VMMPOOL_RECEIVE"


def pass_on_to_children() -> None:
    os.environ[_MARKER] = "1"


def start_if_inherited(announce_captures: Callable[[], None]) -> None:
    """It loads no library and starts no CUDA. From the first tensor on, the library must know of captures."""
    import torch

    if os.environ.get(_MARKER) != "1":
        return
    storage: Any = torch.UntypedStorage
    original = storage._new_shared_cuda

    @functools.wraps(original)
    def new_shared_cuda(*arguments: Any) -> Any:
        is_pools = len(arguments) == 8 and isinstance(arguments[1], bytes) and arguments[1].startswith(HANDLE_START)
        # The child may have called install() since.
        if not is_pools or torch.cuda.get_allocator_backend() == "vmmpool":
            return original(*arguments)
        announce_captures()
        return _receive(*arguments)

    storage._new_shared_cuda = staticmethod(new_shared_cuda)


class _Received(Import):
    """An import whose end also tells the sender's PyTorch, which keeps the tensor alive until then."""

    def __init__(self, handle: bytes, device: int, counter: tuple[bytes, int]) -> None:
        import torch

        self._release = functools.partial(torch.UntypedStorage._release_ipc_counter_cuda, *counter)
        super().__init__(handle, device)

    def __del__(self) -> None:
        if not self.closed and not self._is_inherited():
            self._end()
            self._release()


def _receive(
    device: int,
    handle: bytes,
    size: int,
    offset: int,
    counter_file: bytes,
    counter_offset: int,
    event: bytes,
    has_event: bool,
) -> Any:
    import torch

    torch.cuda.init()
    _open_to_peers(device)
    block = _Received(handle, device, (counter_file, counter_offset))
    if has_event:
        torch.cuda.current_stream(device).wait_event(torch.cuda.Event.from_ipc_handle(device, event))
    storage = torch._C._construct_storage_from_data_pointer(block.address + offset, torch.device("cuda", device), size)
    # PyTorch keeps a storage's Python object, with its attributes, for as long as any tensor uses the storage.
    storage._vmmpool_import = block
    return storage


@functools.cache
def _open_to_peers(device: int) -> None:
    """PyTorch's own allocator would not say when another device needs access. One that cannot have it is refused."""
    import torch

    for peer in range(torch.cuda.device_count()):
        library().pool_enable_peer(device, peer)
