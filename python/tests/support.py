import ctypes
import os
import subprocess
import sys
from ctypes import c_char_p, c_size_t, c_uint64, c_void_p
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import vmmpool

MIB, GIB = 1 << 20, 1 << 30
ROOT = Path(__file__).parents[2]
FOREVER = 2**64 - 1


class Sim:
    """The stand-in driver's controls: see sim/include/cudasim.h."""

    def __init__(self):
        self.driver = ctypes.CDLL("libcuda.so.1")
        self.driver.cudasim_set.argtypes = (c_char_p, c_uint64)
        self.driver.cudasim_calls.restype = c_uint64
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

    def read(self, tensor):
        """A kernel on the current stream that reads the tensor."""
        self._kernel(self.driver.cudasim_read, tensor)

    def write(self, tensor):
        self._kernel(self.driver.cudasim_write, tensor)

    def _kernel(self, launch, tensor):
        torch.cuda.is_current_stream_capturing()  # Gives this thread a context, as a real launch does.
        last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
        size = (last + 1) * tensor.element_size()
        assert launch(torch.cuda.current_stream().cuda_stream, tensor.data_ptr(), size) == 0


sim = Sim()
runtime = ctypes.CDLL("libcudart.so.13")


class TouchingKernels(TorchDispatchMode):
    """Has each operator read its inputs and write its results, so that the stand-in sees any race between them."""

    touched = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        if any(kind is not torch.Tensor and kind is not torch.nn.Parameter for kind in types):
            return NotImplemented
        result = operator(*args, **(kwargs or {}))
        name = operator.__name__.split(".")[0]
        if not (operator.is_view or "empty" in name or name in ("record_stream", "set_", "resize_", "_unsafe_view")):
            for touch, values in ((sim.read, (args, kwargs)), (sim.write, result)):
                for value in tree_leaves(values):
                    if isinstance(value, torch.Tensor) and value.is_cuda and value.numel() and value.data_ptr():
                        touch(value)
                        self.touched += 1
        return result


def block(size, device="cuda"):
    return torch.empty(size, dtype=torch.uint8, device=device)


def filled(size, value, device="cuda"):
    """Filled by a copy, since kernels compute nothing."""
    return torch.full((size,), value, dtype=torch.uint8).to(device)


def holds(tensor, value):
    return bool((tensor.cpu() == value).all())


def in_pool(tensor):
    return vmmpool.owns(tensor.data_ptr())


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
