"""Choosing a route, and what the user is told when that cannot be done."""

import os
import sys
from pathlib import Path

import pytest
import torch
from support import MIB, block, in_pool, python, run

import vmmpool
from vmmpool import _adapter

ROUTES = [vmmpool.torch.install, vmmpool.torch.install_pluggable]


@pytest.mark.parametrize("install", ROUTES)
def test_installing_starts_no_cuda_and_may_be_repeated(install):
    assert torch.cuda.is_available()
    install()
    assert not torch.cuda.is_initialized()
    assert in_pool(block(1))
    install()


@pytest.mark.parametrize("install", ROUTES)
def test_too_late(install):
    block(1)
    with pytest.raises(vmmpool.Error, match=r"already started CUDA.*VMMPOOL=1"):
        install()
    assert not in_pool(block(1))


@pytest.mark.parametrize(("first", "second"), [ROUTES, ROUTES[::-1]])
def test_one_route_only(first, second):
    first()
    with pytest.raises(vmmpool.Error, match="only"):
        second()


def test_with_no_compiler_only_the_pluggable_route_or_a_cached_adapter_works(monkeypatch, tmp_path):
    cached = _adapter.build()
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert _adapter.build() == cached
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    with pytest.raises(vmmpool.Error, match=r"`no-such-compiler` was not found\. Install g\+\+.*install_pluggable"):
        vmmpool.torch.install()
    vmmpool.torch.install_pluggable()
    assert in_pool(block(1))


def test_a_failed_build_shows_the_compilers_words_and_is_not_cached(monkeypatch, tmp_path):
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path))
    monkeypatch.setenv("CXX", "c++ -fno-such-option")
    with pytest.raises(vmmpool.Error, match=r"(?s)did not compile.*error.*no-such-option"):
        vmmpool.torch.install()
    assert [path.suffix for path in (tmp_path / "vmmpool").iterdir()] == [".lock"]


def test_an_adapter_too_new_for_the_loaded_libstdcxx(monkeypatch, tmp_path):
    (tmp_path / "newer.cpp").write_text("void newer() {}")
    (tmp_path / "versions").write_text("GLIBCXX_9.9 { global: *; };")
    (tmp_path / "adapter.cpp").write_text("void newer(); void use() { newer(); }")
    shared = ("c++", "-shared", "-fPIC", "-nostdlib")
    run(*shared, "newer.cpp", "-Wl,-soname,libstdc++.so.6,--version-script=versions", "-onewer.so", cwd=tmp_path)
    run(*shared, "adapter.cpp", "newer.so", "-oadapter.so", cwd=tmp_path)
    monkeypatch.setattr(_adapter, "build", lambda: tmp_path / "adapter.so")
    with pytest.raises(vmmpool.Error, match=r"GLIBCXX_9\.9.*older compiler in CXX"):
        vmmpool.torch.install()


def test_an_unusable_cache_folder(monkeypatch, tmp_path):
    (tmp_path / "file").touch()
    monkeypatch.setenv("TORCH_EXTENSIONS_DIR", str(tmp_path / "file"))
    with pytest.raises(vmmpool.Error, match="Set TORCH_EXTENSIONS_DIR"):
        vmmpool.torch.install()


@pytest.mark.parametrize(
    ("method", "problem"),
    [
        ("virtual void cacheInfo(); virtual void\n  lendMemory(", "does not know: lendMemory"),
        ("virtual void cacheInfo(); virtual void cacheInfo(", "does not know: cacheInfo"),
        ("// virtual void cacheInfo(", "lacks methods that vmmpool needs: cacheInfo"),
    ],
)
def test_an_unknown_allocator_class_is_refused(monkeypatch, tmp_path, method, problem):
    for header in _adapter._CLASSES.values():
        copy = tmp_path / "include" / header
        copy.parent.mkdir(parents=True, exist_ok=True)
        text = (Path(torch.__file__).parent / "include" / header).read_text()
        copy.write_text(text.replace("virtual void cacheInfo(", method))
    monkeypatch.setattr(torch, "__file__", str(tmp_path / "__init__.py"))
    with pytest.raises(vmmpool.Error, match=rf"{problem}\. Use PyTorch 2\.11"):
        vmmpool.torch.install()
    assert torch.cuda.get_allocator_backend() == "native"


@pytest.mark.parametrize(("value", "backend"), [("", "native"), ("0", "native"), (" True\r", "vmmpool")])
def test_values_of_the_variable(monkeypatch, value, backend):
    monkeypatch.setenv("VMMPOOL", value)
    vmmpool.torch._autoload()
    assert torch.cuda.get_allocator_backend() == backend
    assert in_pool(block(1)) == (backend == "vmmpool")


@pytest.mark.parametrize(("value", "cause"), [("2", "must be 1 or 0"), ("1", "`no-such-compiler` was not found")])
def test_a_variable_that_cannot_be_honoured_fails_every_use_of_cuda(tmp_path, value, cause):
    os.environ.update(VMMPOOL=value, CXX="no-such-compiler", TORCH_EXTENSIONS_DIR=str(tmp_path))
    vmmpool.torch._autoload()
    assert torch.cuda.is_available() and torch.ones(2).sum() == 2
    for use in [lambda: block(1), lambda: block(1), lambda: torch.ones(1).cuda(), torch.cuda.synchronize]:
        with pytest.raises(torch.cuda.DeferredCudaCallError, match=f"VMMPOOL={value} cannot be honoured.*{cause}"):
            use()


def test_the_program_may_honour_the_variable_by_the_other_route(tmp_path):
    os.environ.update(VMMPOOL="1", CXX="no-such-compiler", TORCH_EXTENSIONS_DIR=str(tmp_path))
    vmmpool.torch._autoload()
    vmmpool.torch.install_pluggable()
    assert in_pool(block(1))


INSTALL_DURING_IMPORT = """
import faulthandler, sys, threading, time, vmmpool
faulthandler.dump_traceback_later(300, exit=True)
threading.Thread(target=__import__, args=["torch"]).start()
while "torch" not in sys.modules:
    time.sleep(0.01)
vmmpool.torch.install()
print(sys.modules["torch"].cuda.get_allocator_backend())
"""


def test_installing_while_another_thread_imports_torch_with_the_variable_set():
    assert python("-c", INSTALL_DURING_IMPORT, VMMPOOL=1).stdout == "vmmpool\n"


IMPORT_THEN_USE = """
import torch
print(torch.cuda.get_allocator_backend())
try:
    torch.empty(1, device="cuda")
except Exception as error:
    print(error)
"""


def test_the_variable_breaks_the_first_use_of_cuda_but_never_import_torch():
    result = python("-c", IMPORT_THEN_USE, VMMPOOL=1, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    backend, error = result.stdout.split("\n", 1)
    assert backend == "cudaMallocAsync"
    assert "VMMPOOL=1 cannot be honoured" in error and "Remove that from PYTORCH_CUDA_ALLOC_CONF" in error


def test_no_caching_is_respected():
    program = "import vmmpool; vmmpool.torch.install(); import torch; print(torch.cuda.get_allocator_backend())"
    result = python("-c", program, PYTORCH_NO_CUDA_MEMORY_CACHING=1)
    assert result.stdout == "native\n" and "PYTORCH_NO_CUDA_MEMORY_CACHING is set" in result.stderr


# Half of its output is there at once, and the rest only when every rank is waiting for it.
COUNTING_COMPILER = """#!/bin/sh
cd "$(dirname "$0")" && echo built >> builds
for output; do :; done
head -c 5000 "$BUILT" > "$output"
until [ -e 0.building -a -e 1.building -a -e 2.building ]; do sleep 0.1; done
sleep 1
cp "$BUILT" "$output"
"""

RANK = """
import os, pathlib, sys

def note_building(event, arguments):
    if event == "open" and str(arguments[0]).endswith(".lock"):
        pathlib.Path(__file__).with_name(os.environ["LOCAL_RANK"] + ".building").touch()

sys.addaudithook(note_building)
import torch
torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
torch.empty(1, device="cuda")
try:
    torch.empty(41 << 30, dtype=torch.uint8, device="cuda")
except torch.OutOfMemoryError:
    os.write(1, f"{torch.cuda.get_allocator_backend()} {torch.cuda.get_per_process_memory_fraction()}\\n".encode())
"""


def test_torchrun_ranks_share_one_build_and_obey_the_configured_fraction(tmp_path):
    (tmp_path / "rank.py").write_text(RANK)
    compiler = tmp_path / "counting-compiler"
    compiler.write_text(COUNTING_COMPILER)
    compiler.chmod(0o755)
    # Set for the ranks alone, since torchrun itself imports torch and would build the adapter before them.
    ranks = ["--no-python", "env", "VMMPOOL=1", sys.executable, tmp_path / "rank.py"]
    result = python(
        *("-m", "torch.distributed.run", "--nproc-per-node=3", "--standalone", "--local-addr=127.0.0.1", *ranks),
        CXX=compiler,
        BUILT=_adapter.build(),
        TORCH_EXTENSIONS_DIR=tmp_path / "a cache",
        CUDASIM_DEVICES=3,
        PYTORCH_CUDA_ALLOC_CONF="per_process_memory_fraction:0.5",
    )
    assert result.stdout == "vmmpool 0.5\n" * 3
    assert (tmp_path / "builds").read_text() == "built\n"


def test_what_pytorch_disables_on_the_pluggable_route(pluggable):
    """Keeps the table in docs/pytorch.md true."""
    tensor = block(MIB)
    torch.backends.cudnn.benchmark = True
    for feature in [
        torch.cuda.memory_allocated,
        torch.cuda.memory_snapshot,
        torch.cuda.memory._record_memory_history,
        torch.cuda.MemPool,
        tensor.untyped_storage()._share_cuda_,
        lambda: torch._C._cuda_getCheckpointState(0, (0, 1)),
        lambda: torch.nn.Conv2d(3, 8, 3).cuda()(torch.empty(2, 3, 32, 32, device="cuda")),
    ]:
        with pytest.raises(RuntimeError, match="does not yet support"):
            feature()
    # PyTorch 2.11 answers 0, and 2.16 raises.
    try:
        assert torch.accelerator.memory_allocated() == 0
    except RuntimeError as error:
        assert "does not yet support" in str(error)
