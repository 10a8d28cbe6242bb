"""Builds the C++ adapter against the user's PyTorch, once for each version, and keeps it in a cache."""

from __future__ import annotations

import fcntl
import hashlib
import os
import platform
import re
import shlex
import shutil
import subprocess
import sys
import uuid
from collections import Counter
from pathlib import Path

from .._library import Error

SOURCE = Path(__file__).parent
TESTED = "2.11 to 2.16"
_OTHER_ROUTE = "vmmpool.torch.install_pluggable() works without the adapter, with fewer features."

# The allocator's class and its bases, each with its header.
_CLASSES = {
    "Allocator": "c10/core/Allocator.h",
    "DeviceAllocator": "c10/core/CachingDeviceAllocator.h",
    "CUDAAllocator": "c10/cuda/CUDACachingAllocator.h",
}

# PyTorch 2.11's virtual methods. recordStream has two forms.
_REQUIRED = """
    allocate attachAllocatorTraceTracker attachOutOfMemoryObserver beginAllocateToPool cacheInfo
    checkPoolLiveAllocations copy_data createOrIncrefPool emptyCache enable enablePeerAccess endAllocateToPool
    getBaseAllocation getCheckpointState getDeviceStats getExpandableSegmentSizes getIpcDevPtr getMemoryFraction
    getMemoryInfo getPoolUseCount getUserMetadata init initialized isEnabled isHistoryEnabled is_simple_data_ptr
    memcpyAsync name popCompileContext pushCompileContext raw_alloc raw_alloc_with_stream raw_delete raw_deleter
    recordAnnotation recordHistory recordStream recordStream releasePool resetAccumulatedStats resetPeakStats
    setCheckpointPoolState setMemoryFraction setNoSplit setUseOnOOM setUserMetadata shareIpcHandle snapshot
"""

# The later ones that allocator.h handles.
_OPTIONAL = """
    allocateWithAddress allocation_stream_info annotateMemory attachOomRejectionObserver getContextForPointer
    isCaptureContext markCaptureBegin markCaptureEnd restoreExpandableSegment supportsUserMetadata
"""


def build() -> Path:
    """Returns the adapter for the PyTorch in use, compiling it if the cache has none."""
    import torch

    root = Path(torch.__file__).parent
    later = _later_methods(root / "include", torch.__version__)

    digest = hashlib.sha256(repr((torch.version.git_version, later, platform.machine(), platform.libc_ver())).encode())
    for source in sorted([*SOURCE.rglob("*.h"), *SOURCE.glob("*.cpp")]):
        digest.update(source.read_bytes())
    adapter = _cache() / f"torch-{torch.__version__}-{digest.hexdigest()[:16]}.so"
    if adapter.exists():
        return adapter

    command = [
        *_compiler(),
        *("-std=c++20", "-O2", "-shared", "-fPIC", "-fno-plt", "-fvisibility=hidden", "-Wall", "-Wextra"),
        f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}",
        *(f"-DHAS_{name}" for name in later),
        *("-isystem", str(root / "include"), "-isystem", str(_cuda_headers(root, str(torch.version.cuda)))),
        *("-idirafter", str(SOURCE / "fallback"), f"-I{SOURCE}", str(SOURCE / "install.cpp")),
        *(f"-L{root / 'lib'}", "-lc10", "-lc10_cuda", "-ldl"),
    ]
    try:
        adapter.parent.mkdir(parents=True, exist_ok=True)
        with adapter.with_suffix(".lock").open("w") as lock:
            # The first rank compiles and the others wait. The lock ends with its process, however that ends.
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not adapter.exists():
                _compile(command, adapter, torch.__version__)
    except OSError as error:
        raise Error(
            f"cannot build the PyTorch adapter in {adapter.parent}: {error}. "
            "Set TORCH_EXTENSIONS_DIR to a folder that you can write to and lock files in."
        ) from error
    return adapter


def _later_methods(include: Path, version: str) -> list[str]:
    """Checks the allocator's class against what the adapter knows, and names its methods newer than 2.11.

    An unknown virtual method would keep its default, which can compile and then corrupt a capture.
    """
    declared: Counter[str] = Counter()
    for name, header in _CLASSES.items():
        try:
            text = (include / header).read_text(encoding="utf-8")
        except FileNotFoundError:
            continue
        text = re.sub(r"//[^\n]*|/\*.*?\*/", "", text, flags=re.S)
        if body := re.search(rf"^(?:class|struct) (?:\w+ )?{name}\b[^;{{]*{{(.*?)^}};", text, flags=re.S | re.M):
            declared.update(re.findall(r"\bvirtual\s[^(;~]*?(\w+)\s*\(", body[1]))

    required, optional = Counter(_REQUIRED.split()), Counter(_OPTIONAL.split())
    if unknown := declared - required - optional:
        problem = f"has methods that this vmmpool does not know: {', '.join(sorted(unknown))}"
    elif missing := required - declared:
        problem = f"lacks methods that vmmpool needs: {', '.join(sorted(missing))}"
    else:
        return sorted(declared - required)
    raise Error(
        f"the allocator class of PyTorch {version} (in {include}) {problem}. "
        f"Use PyTorch {TESTED}, or a vmmpool made for this one. {_OTHER_ROUTE}"
    )


def _cache() -> Path:
    base = os.environ.get("TORCH_EXTENSIONS_DIR") or os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    return Path(os.path.expanduser(base), "vmmpool").absolute()


def _compiler() -> list[str]:
    command = shlex.split(os.environ.get("CXX", "")) or ["c++"]
    if not shutil.which(command[0]):
        raise Error(
            f"the PyTorch adapter is compiled on first use, and the C++ compiler `{command[0]}` was not found. "
            "Install g++ 10 or later (`apt install g++`), or name yours in CXX. "
            "vmmpool.torch.install_pluggable() needs no compiler, and has fewer features."
        )
    return command


def _cuda_headers(torch_root: Path, cuda_version: str) -> Path:
    """The runtime's headers: those that pip installed with PyTorch, else a toolkit's or conda's."""
    wheels = [Path(folder, "nvidia") for folder in (str(torch_root.parent), *sys.path)]
    folders = [wheel / name for wheel in wheels for name in (f"cu{cuda_version.split('.')[0]}", "cuda_runtime")]
    folders += [Path(os.environ[name]) for name in ("CUDA_HOME", "CUDA_PATH") if os.environ.get(name)]
    folders += [Path(sys.prefix, "targets", f"{platform.machine()}-linux"), Path("/usr/local/cuda"), Path("/usr")]
    for folder in folders:
        if (folder / "include" / "cuda_runtime_api.h").exists():
            return folder / "include"
    raise Error(
        f"the PyTorch adapter needs the headers of CUDA {cuda_version}, and cuda_runtime_api.h was not found. "
        "Set CUDA_HOME to the toolkit that PyTorch was built with."
    )


def _compile(command: list[str], adapter: Path, version: str) -> None:
    # Renamed when whole, since other ranks look for it without the lock.
    partial = adapter.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        result = subprocess.run([*command, "-o", str(partial)], capture_output=True, text=True, errors="replace")
        if result.returncode != 0:
            raise Error(
                f"the PyTorch adapter did not compile. It needs g++ 10 or later (name one in CXX) and PyTorch "
                f"{TESTED}; this is {version}. {_OTHER_ROUTE}\n{shlex.join(command)}\n{result.stderr[:4000]}"
            )
        partial.replace(adapter)
    finally:
        partial.unlink(missing_ok=True)
