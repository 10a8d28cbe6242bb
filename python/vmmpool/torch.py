"""Makes the pool PyTorch's CUDA allocator."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
import pwd
import re
import threading
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from . import _captures, _heap, _receiving, _sleep
from ._hosts import memory_saver
from ._library import Error, address_of, library, library_path

if TYPE_CHECKING:
    import torch

__all__ = ["Heap", "fixed", "install", "install_pluggable"]

_Self = TypeVar("_Self", bound="Heap")

# Taken only after `import torch`, which comes back here through VMMPOOL=1, maybe on another thread.
_lock = threading.Lock()
_pluggable: object = None

# install.cpp's Outcome.
_INSTALLED, _STARTED, _NEVER_CACHES = range(3)

_TOO_LATE = (
    "PyTorch has already started CUDA, and cannot change its allocator any more. Install vmmpool before the "
    "first use of the GPU, right after `import torch`, or run the program with VMMPOOL=1."
)
_OLD_LIBSTDCXX = (
    "The compiler is newer than the libstdc++ that this Python has loaded, as is common under conda: "
    "update that library, or name an older compiler in CXX. "
)


def install() -> None:
    """Makes the pool PyTorch's allocator, with all of PyTorch's memory features. A second call does nothing.

    The first call for a version of PyTorch compiles a small adapter. Raises `vmmpool.Error` if there is no C++
    compiler, if the adapter does not know this PyTorch, or if CUDA has started; PyTorch is then as it was.

    Processes that this one starts keep their own allocator, and can open the tensors that it sends them.
    """
    _install()
    if _backend() == "vmmpool":
        _receiving.pass_on_to_children()


def _install() -> None:
    import torch  # noqa: F401

    from . import _adapter

    with _lock:
        if _backend() == "vmmpool":
            return
        _check_replaceable()
        path = _adapter.build()
        try:
            adapter = ctypes.CDLL(str(path))
        except OSError as error:
            advice = _OLD_LIBSTDCXX if "libstdc++" in str(error) else ""
            raise Error(
                f"cannot load the PyTorch adapter: {error}. {advice}Delete {path} to have it built again."
            ) from error
        reason = ctypes.c_char_p()
        outcome = adapter.vmmpool_install(ctypes.c_void_p(library()._handle), ctypes.byref(reason))
    if outcome == _STARTED:
        raise Error(_TOO_LATE)
    if outcome == _NEVER_CACHES:
        warnings.warn("vmmpool is not in use, because PYTORCH_NO_CUDA_MEMORY_CACHING is set", RuntimeWarning, 3)
    elif outcome != _INSTALLED:
        raise Error(os.fsdecode(reason.value or b""))
    else:
        _announce_captures(adapter)
        _prepare_sleep(adapter)
        _keep_nccl_off_the_pool()


def install_pluggable() -> None:
    """Makes the pool PyTorch's allocator through `CUDAPluggableAllocator`, with every hook set.

    It needs no compiler, but PyTorch then disables its memory statistics, snapshots, `cudnn.benchmark`, `MemPool`,
    `torch.compile(mode="reduce-overhead")` and sharing between processes. `install()` keeps them.
    """
    import torch

    global _pluggable
    with _lock:
        if _pluggable is not None:
            return
        _check_replaceable()
        fraction = _configured_share("per_process_memory_fraction", 1.0)
        threshold = _configured_share("garbage_collection_threshold", 0.0)
        library().pool_private_torch_set_threshold(ctypes.c_double(threshold))
        allocator = torch.cuda.memory.CUDAPluggableAllocator(library_path(), "pool_torch_malloc", "pool_torch_free")
        hooks = allocator.allocator()
        hooks.set_record_stream_fn(address_of("pool_torch_record_stream"))
        hooks.set_reset_fn(address_of("pool_torch_empty_cache"))
        hooks.set_memory_fraction_fn(address_of("pool_torch_set_fraction"))
        torch.cuda.memory.change_current_allocator(allocator)
        _pluggable = allocator
    if fraction < 1:
        torch.cuda._lazy_call(lambda: _set_fraction_of_each_device(fraction))
    _announce_captures(None)
    _prepare_sleep(None)
    _keep_nccl_off_the_pool()


@contextlib.contextmanager
def fixed() -> Iterator[None]:
    """Tensors that this thread makes inside are ordinary CUDA memory: for code that calls `cudaIpcGetMemHandle` itself.

    Where vmmpool is not PyTorch's allocator it does nothing.
    """
    library().pool_private_torch_fixed(1)
    try:
        yield
    finally:
        library().pool_private_torch_fixed(-1)


class Heap(_heap.Heap):
    """A named set of tensors on one device, with its own statistics and limit.

    Inside `with heap:`, this thread's new tensors on the heap's device come from it. It nests. Those of another thread,
    such as autograd's, and those of a capture do not.
    """

    def __init__(
        self, name: str, device: torch.device | str | int | None = None, kind: _heap.Kind | None = None
    ) -> None:
        """Finds or makes the heap of that name on a device, by default PyTorch's current one.

        With `kind="network"`, each new tensor is memory that a network card can register.
        """
        super().__init__(name, _device_number(device), kind)

    def __enter__(self: _Self) -> _Self:
        if not _is_installed():
            raise Error(
                f"tensors cannot come from {self!r}, because vmmpool is not PyTorch's allocator. "
                "Run the program with VMMPOOL=1, or call vmmpool.torch.install() before the first use of the GPU."
            )
        return super().__enter__()


def _device_number(device: torch.device | str | int | None) -> int | None:
    """None if that is the thread's own. Asking PyTorch before it has started CUDA would make `install()` too late."""
    import torch

    number: int | None
    if isinstance(device, (str, torch.device)):
        parsed = torch.device(device)
        if parsed.type != "cuda":
            raise ValueError(f"a heap's device must be a CUDA device, not {device!r}")
        number = parsed.index
    else:
        number = device
    return torch.cuda.current_device() if number is None and torch.cuda.is_initialized() else number


@functools.cache
def _announce_captures(adapter: ctypes.CDLL | None) -> None:
    """PyTorch tells an allocator neither a capture's stream nor, in 2.11, that a capture has failed."""
    import torch

    graph: Any = torch.cuda.CUDAGraph
    if adapter is not None:
        graph.capture_begin = _followed_by(lambda: adapter.vmmpool_after_capture_call(1), graph.capture_begin)
        graph.capture_end = _followed_by(lambda: adapter.vmmpool_after_capture_call(0), graph.capture_end)
    begin = graph.capture_begin

    @functools.wraps(begin)
    def capture_begin(*args: Any, **kwargs: Any) -> Any:
        stream = torch.cuda.current_stream()
        # The adapter asks PyTorch's own streams itself. Their ids are odd.
        is_asked = adapter is not None and stream.stream_id % 2 == 1
        with _captures.beginning(stream.device_index, None if is_asked else stream.cuda_stream):
            library().pool_private_torch_beginning_capture(True)
            try:
                return begin(*args, **kwargs)
            finally:
                library().pool_private_torch_beginning_capture(False)

    graph.capture_begin = capture_begin


def _prepare_sleep(adapter: ctypes.CDLL | None) -> None:
    _sleep.serve_pytorch(adapter)
    memory_saver.register()


def _followed_by(after: Callable[[], object], method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def followed(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            after()

    return followed


def _keep_nccl_off_the_pool() -> None:
    """NCCL registers a captured collective's buffers unasked, and a registration goes stale when a page moves.

    NCCL lets the environment win over its files, so a value in one of them is the one that is exported.
    """
    os.environ.setdefault("NCCL_GRAPH_REGISTER", _graph_register_in_nccl_files() or "0")


def _graph_register_in_nccl_files() -> str | None:
    """As in NCCL's src/misc/param.cc: the first line to set a name wins, and no space is dropped from a name."""
    homes = [os.path.expanduser("~")]
    with contextlib.suppress(KeyError):
        homes.insert(0, pwd.getpwuid(os.getuid()).pw_dir)  # NCCL asks this, whatever HOME says.
    named = os.environ.get("NCCL_CONF_FILE")
    users = [Path(named)] if named else [Path(home, ".nccl.conf") for home in homes]
    for path in [*users, Path("/etc/nccl.conf")]:
        with contextlib.suppress(OSError):
            if found := re.search(rb"^NCCL_GRAPH_REGISTER=([^\r\n\0]*)", path.read_bytes(), re.MULTILINE):
                return os.fsdecode(found[1])
    return None


def _configured_share(name: str, default: float) -> float:
    """An option of PyTorch's allocator. PyTorch passes none of them on to a pluggable one."""
    settings = os.environ.get("PYTORCH_CUDA_ALLOC_CONF", os.environ.get("PYTORCH_ALLOC_CONF", ""))
    found = re.findall(rf"(?:^|,){name}:([^,]*)", "".join(settings.split()))
    if not found:
        return default
    with contextlib.suppress(ValueError):
        if 0 <= float(found[-1]) <= 1:
            return float(found[-1])
    raise Error(f"{name} must be a number from 0 to 1, not {found[-1]!r}")


def _set_fraction_of_each_device(fraction: float) -> None:
    import torch

    for device in range(torch._C._cuda_getDeviceCount()):
        torch.cuda.set_per_process_memory_fraction(fraction, device)


def _backend() -> str:
    import torch

    if torch.version.cuda is None:
        raise Error(f"PyTorch {torch.__version__} was built without CUDA. Install a CUDA build of it.")
    return str(torch.cuda.get_allocator_backend())


def _is_installed() -> bool:
    return _pluggable is not None or _backend() == "vmmpool"


def _check_replaceable() -> None:
    import torch

    backend = _backend()
    if backend == "cudaMallocAsync":
        raise Error(
            "PyTorch is set to use backend:cudaMallocAsync. "
            "Remove that from PYTORCH_CUDA_ALLOC_CONF and PYTORCH_ALLOC_CONF to use vmmpool."
        )
    if backend == "vmmpool":
        raise Error("vmmpool is already PyTorch's allocator, by install() or VMMPOOL=1. Use one route only.")
    if backend != "native":
        raise Error(f"PyTorch's allocator has already been replaced, by a {backend} one. Install one allocator only.")
    if torch.cuda.is_initialized():
        raise Error(_TOO_LATE)


def _autoload() -> None:
    """Called at the end of every `import torch`, which an exception here would break."""
    _receiving.start_if_inherited()
    value = os.environ.get("VMMPOOL", "").strip()
    if value.lower() in ("", "0", "false", "no", "off"):
        return
    try:
        if value.lower() not in ("1", "true", "yes", "on"):
            raise Error("the value must be 1 or 0.")
        _install()
    except Exception as error:
        _fail_at_first_use(f"VMMPOOL={value} cannot be honoured: {error}", error)


def _fail_at_first_use(message: str, cause: Exception) -> None:
    """A job must not run for hours on another allocator. One that never uses CUDA has lost nothing."""
    import torch

    def fail() -> None:
        if not _is_installed():
            raise Error(f"vmmpool: {message}\nUnset VMMPOOL to run on PyTorch's own allocator.") from cause

    # If CUDA has started, its first use is past, and this raises at once.
    torch.cuda._lazy_call(fail)
