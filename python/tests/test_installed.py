"""What `pip install` gives, in an empty environment outside the checkout: from the wheel, and from a git URL."""

import ctypes
import importlib.metadata
import shutil
import signal
import subprocess
import sys

import pytest
from support import ROOT, python, run

import vmmpool

NO_STAND_IN = {"LD_PRELOAD": None, "LD_LIBRARY_PATH": None, "PYTHONPATH": None}

BARE_IMPORT = """
import sys, vmmpool
assert not {"torch", "cupy", "numba", "rmm", "cuda"} & set(sys.modules)
assert not vmmpool.owns(4096)
print(vmmpool.library_path())
assert "libcuda" not in open("/proc/self/maps").read()
"""

PLAIN_CUDA = """
import ctypes, vmmpool
block = ctypes.c_void_p()
assert ctypes.CDLL(None).cudaMallocAsync(ctypes.byref(block), ctypes.c_size_t(1 << 20), None) == 0
print(vmmpool.owns(block.value))
"""


def install(environment, source, **variables):
    python("-m", "venv", "--without-pip", environment)
    pip = ("-m", "pip", "--python", environment / "bin/python")
    python(*pip, "install", "--no-compile", source, **variables, **NO_STAND_IN)


def from_the_wheel(environment):
    (wheel,) = (ROOT / "build/wheel").glob("*.whl")
    install(environment, wheel)


def from_a_git_url(environment):
    checkout, hook = environment.with_name("checkout"), environment.with_name("hooks") / "post-checkout"
    shutil.copytree(ROOT, checkout, ignore=lambda folder, _: [".git", "build", "target"] * (folder == str(ROOT)))
    git = ("git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@localhost")
    for command in (["init"], ["add", "."], ["commit", "--no-verify", "--no-gpg-sign", "-m", "All"]):
        run(*git, *command)
    # The wheel was just built from these sources. Dated back, they let cargo keep that work, but only if all are there.
    hook.parent.mkdir()
    hook.write_text("#!/bin/sh\ngit ls-files -z | xargs -0 touch -d 2000-01-01\n")
    hook.chmod(0o755)
    hooked = {"GIT_CONFIG_COUNT": 1, "GIT_CONFIG_KEY_0": "core.hooksPath", "GIT_CONFIG_VALUE_0": hook.parent}
    install(environment, f"git+{checkout.as_uri()}", CARGO_TARGET_DIR=ROOT / "target", **hooked)
    shutil.rmtree(checkout)


@pytest.mark.parametrize("route", [from_the_wheel, from_a_git_url])
def test_the_example_and_the_command_run(route, tmp_path):
    environment = tmp_path / "with a space"
    route(environment)
    (package,) = environment.glob("lib/*/site-packages/vmmpool")
    interpreter, command = environment / "bin/python", environment / "bin/vmmpool"
    shutil.copy(ROOT / "python/examples/buffer.py", tmp_path)
    shutil.copy(ROOT / "tests/traces/survivors/survivors-outputs.trace.gz", tmp_path / "job.trace.gz")

    def with_no_driver(*arguments):
        return run(*arguments, cwd=tmp_path, **NO_STAND_IN).stdout

    def on_the_stand_in(*arguments, **variables):
        return run(*arguments, cwd=tmp_path, PYTHONPATH=None, **variables).stdout

    assert with_no_driver(interpreter, "-c", BARE_IMPORT).strip() == str(package / "libvmmpool.so.1")
    assert (package / "py.typed").exists()
    assert on_the_stand_in(interpreter, "buffer.py", VMMPOOL_TRACE="example.trace").splitlines() == [
        "allocated 100 MiB; the pool owns it: True",
        "200 MiB more would pass the heap's limit",
        "held after a trim: 0 bytes",
    ]
    assert "dltensor" in on_the_stand_in(interpreter, "-c", "import vmmpool; print(vmmpool.Buffer(1).__dlpack__())")

    assert with_no_driver(command, "--version").split() == ["vmmpool", vmmpool.__version__]
    assert " yes " in with_no_driver(command, "replay", "job.trace.gz")
    assert with_no_driver("sh", "-c", '"$0" replay job.trace.gz --capacity 2G; echo $?', command).endswith("\n1\n")
    with_no_driver(interpreter, "-m", "vmmpool", "report", "example.trace", "--output", "report.html")
    assert "scratch" in (tmp_path / "report.html").read_text()
    assert on_the_stand_in(interpreter, "-c", PLAIN_CUDA) == "False\n"
    assert on_the_stand_in(command, "run", interpreter, "-c", PLAIN_CUDA) == "True\n"


def test_a_program_that_the_command_runs_ignores_no_signal_for_pythons_sake():
    def ignored(*prefix):
        status = subprocess.run([*prefix, "cat", "/proc/self/status"], capture_output=True, text=True).stdout
        return int(status.split("SigIgn:")[1].split()[0], 16) & (1 << signal.SIGPIPE - 1 | 1 << signal.SIGXFSZ - 1)

    assert ignored(sys.executable, "-m", "vmmpool", "run") == ignored() == 0


def test_the_version_is_the_packages_and_the_librarys():
    version = ctypes.CDLL(vmmpool.library_path()).pool_version
    version.restype = ctypes.c_char_p
    assert vmmpool.__version__ == importlib.metadata.version("vmmpool") == version().decode()
    assert importlib.metadata.requires("vmmpool") is None
