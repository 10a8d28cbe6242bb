import ctypes
import itertools
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import tempfile
import weakref
from collections import Counter
from ctypes import byref, c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch

import vmmpool

MIB, GIB = 1 << 20, 1 << 30
ROOT = Path(__file__).parents[2]
FOREVER = 2**64 - 1


class Sim:
    """The stand-in driver's controls: see tools/stand-in/include/cudasim.h."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.driver.cudasim_set.argtypes = (c_char_p, c_uint64)
        self.driver.cudasim_calls.restype = c_uint64
        self.driver.cudasim_function.argtypes, self.driver.cudasim_function.restype = (c_size_t,), c_char_p
        self.driver.cudasim_read.argtypes = self.driver.cudasim_write.argtypes = (c_void_p, c_uint64, c_size_t)

    def set(self, **settings):
        for name, value in settings.items():
            self.driver.cudasim_set(name.encode(), value)

    def calls(self, function="*"):
        return self.driver.cudasim_calls(function.encode())

    def held(self, device=0):
        """Physical bytes now and at their peak, as the driver counts them."""
        counts = (c_uint64 * 64)()
        self.driver.cudasim_counts(device, counts)
        return counts[0], counts[1]

    def calls_by_function(self):
        """The functions that have been called, with their counts."""
        names = itertools.takewhile(bool, map(self.driver.cudasim_function, itertools.count()))
        return +Counter({name.decode(): self.driver.cudasim_calls(name) for name in names})

    def fences(self):
        """Calls that cover all of a device's streams."""
        return self.calls("cuCtxRecordEvent")

    def read(self, tensor, stream=None):
        """A kernel that reads the tensor, on the current stream or on the one with this handle."""
        self._kernel(self.driver.cudasim_read, tensor, stream)

    def write(self, tensor, stream=None):
        self._kernel(self.driver.cudasim_write, tensor, stream)

    def _kernel(self, launch, tensor, stream):
        torch.cuda.is_current_stream_capturing()  # Gives this thread a context, as a real launch does.
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size()
        stream = torch.cuda.current_stream().cuda_stream if stream is None else stream
        assert launch(stream, tensor.data_ptr(), size) == 0


sim = Sim()
runtime = ctypes.CDLL("libcudart.so.13")


class ForeignStream:
    """Another library's non-blocking stream. Like CuPy's, it has a `ptr`, and destroys that handle when it goes."""

    def __init__(self):
        handle = c_void_p()
        assert runtime.cudaStreamCreateWithFlags(byref(handle), 1) == 0
        self.ptr = handle.value
        self.destroy = weakref.finalize(self, runtime.cudaStreamDestroy, handle)


class ForeignGraph:
    """A capture that another library makes by itself, of the stream with this handle."""

    def __init__(self, stream):
        self.stream, self.executable = c_void_p(stream), c_void_p()

    def __enter__(self):
        relaxed = 2
        assert sim.driver.cuStreamBeginCapture_v2(self.stream, relaxed) == 0
        return self

    def __exit__(self, *raised):
        graph = c_void_p()
        assert sim.driver.cuStreamEndCapture(self.stream, byref(graph)) == 0, "the capture was invalidated"
        assert sim.driver.cuGraphInstantiateWithFlags(byref(self.executable), graph, c_uint64(0)) == 0
        assert sim.driver.cuGraphDestroy(graph) == 0

    def replay(self):
        assert sim.driver.cuGraphLaunch(self.executable, self.stream) == 0


def objection(program):
    """Runs a function in a fork, and returns the line with which the stand-in stopped it, or None if it ended."""

    def run():
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        os.dup2(said.fileno(), 2)
        program()

    with tempfile.TemporaryFile("w+") as said:
        child = multiprocessing.get_context("fork").Process(target=run)
        child.start()
        child.join()
        said.seek(0)
        text = said.read()
    assert child.exitcode in (0, -signal.SIGABRT), text
    return next(line for line in text.splitlines() if line.startswith("cudasim:")) if child.exitcode else None


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size, value, device="cuda"):
    """Filled by a copy, since kernels compute nothing."""
    return torch.full((size,), value, dtype=torch.uint8).to(device)


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def in_pool(tensor):
    return vmmpool.owns(tensor.data_ptr())


def kind_at(address):
    info = (ctypes.c_uint32 * 16)()  # pool_block_info_t, as far as its kind.
    assert ctypes.CDLL(vmmpool.library_path()).pool_query(c_void_p(address), info, c_size_t(ctypes.sizeof(info))) == 0
    return ("device", "managed", "fixed", "network")[info[15]]


def overlap(address, tensor):
    return abs(address - tensor.data_ptr()) < tensor.nbytes


def run(*command, cwd=None, **environment):
    """Runs a command that must succeed. A variable given as None is removed."""
    merged = {name: str(value) for name, value in {**os.environ, **environment}.items() if value is not None}
    result = subprocess.run(list(map(str, command)), env=merged, cwd=cwd, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    return result


def python(*arguments, **environment):
    return run(sys.executable, *arguments, **environment)
