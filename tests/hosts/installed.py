"""One installation for all the tests: made in one place, moved to another, and used from outside the checkout."""

import atexit
import functools
import os
import shlex
import shutil
import subprocess
import tempfile
import unittest
from pathlib import Path

TESTS = Path(__file__).resolve().parent
ROOT = TESTS.parents[1]
STAND_IN = ROOT / "target/release/sim"
WHEELS = ROOT / "build/cpp-tools"
CUDA = WHEELS / "nvidia/cu13"
CARGO_HOME = Path(os.environ.get("CARGO_HOME", Path.home() / ".cargo"))
CARGO_TARGET = ROOT / "build/rust-example"
# The pool is compiled once for each way of getting it, and these two make that slow.
os.environ |= {"CARGO_PROFILE_DEV_DEBUG": "0", "CARGO_INCREMENTAL": "0"}
WORK = Path(tempfile.mkdtemp(prefix="vmmpool-")).resolve()
atexit.register(shutil.rmtree, WORK)

STRICT = ["-Wall", "-Wextra", "-Werror"]
CXX = ["c++", "-std=c++17", *STRICT]
NVCC = [CUDA / "bin/nvcc", "-std=c++17", "-arch=sm_90", "-Werror=all-warnings", "-Xcompiler=" + ",".join(STRICT)]
CUDA_HEADERS = ["-isystem", CUDA / "include"]
SHARED_RUNTIME = [f"-L{CUDA}/lib", "-lcudart"]
SIM_HEADERS = [f"-I{ROOT}/tools/stand-in/include"]
DRIVER = [*SIM_HEADERS, f"-L{STAND_IN}", "-l:libcuda.so.1"]

# Work never completes unless it is waited for, so that every race shows.
ON_STAND_IN = {
    "LD_LIBRARY_PATH": str(STAND_IN),
    "CUDASIM_BYTES": "1",
    "CUDASIM_LATENCY": "forever",
    "CUDASIM_DEVICES": "2",
}


def environment(**settings):
    inherited = {k: v for k, v in os.environ.items() if not k.startswith(("VMMPOOL", "CUDASIM", "LD_", "MAKE"))}
    return inherited | {name: str(value) for name, value in settings.items()}


def run(*command, status=0, cwd=WORK, **settings):
    command = [str(word) for word in command]
    done = subprocess.run(command, cwd=cwd, env=environment(**settings), capture_output=True, text=True, timeout=600)
    if status is not None and done.returncode != status:
        raise AssertionError(f"{shlex.join(command)} gave {done.returncode}\n{done.stdout}{done.stderr}")
    return done


def on_stand_in(*command, **settings):
    return run(*command, **ON_STAND_IN | settings)


def make(*arguments, **settings):
    # As under sudo: with no cargo, it installs what is built.
    return run("make", "-C", ROOT, "CARGO=false", *arguments, **settings)


@functools.cache
def prefix():
    make("install", f"PREFIX={WORK}/first")
    return (WORK / "first").rename(WORK / "moved")


def pkg_config(*arguments):
    return shlex.split(run("pkg-config", *arguments, PKG_CONFIG_PATH=prefix() / "lib/pkgconfig").stdout)


def flags(package="vmmpool"):
    return [*pkg_config("--cflags", "--libs", package), f"-Wl,-rpath,{prefix()}/lib"]


def example(name):
    return shutil.copytree(ROOT / "examples" / name, WORK / name, ignore=shutil.ignore_patterns("target"))


def cmake(source, *options):
    run("cmake", "-S", source, "-B", source / "build", f"-DCMAKE_PREFIX_PATH={prefix()}", *options)
    run("cmake", "--build", source / "build")
    return source / "build"


class Programs(unittest.TestCase):
    def run_cases(self, *command, skip="gpu_", **settings):
        """Runs each case of a program that is built on check.h."""
        cases = [case for case in on_stand_in(*command).stdout.split() if not case.startswith(skip)]
        self.assertTrue(cases)
        for case in cases:
            with self.subTest(case, **settings):
                on_stand_in(*command, case, **settings)
