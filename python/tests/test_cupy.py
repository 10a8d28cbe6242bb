"""Real CuPy arrays on the pool, on the stand-in driver.

CuPy's wheel has NVIDIA's runtime linked in, which cannot run on the stand-in. So the two calls that ask it for the
current device and stream are replaced, and no CuPy kernel runs.
"""

import gc
import weakref
from ctypes import byref, c_void_p

import cupy
import pytest
from support import FOREVER, GIB, MIB, runtime, sim

import vmmpool


class Stream:
    """Like CuPy's, it destroys its handle when it goes."""

    def __init__(self):
        handle = c_void_p()
        assert runtime.cudaStreamCreateWithFlags(byref(handle), 1) == 0
        self.ptr = handle.value
        weakref.finalize(self, runtime.cudaStreamDestroy, handle)


@pytest.fixture(autouse=True)
def current(monkeypatch):
    state = {"device": 0, "stream": cupy.cuda.Stream.null}
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", lambda: state["device"])
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: state["stream"])
    vmmpool.cupy.install()
    return state


def test_arrays_come_from_the_current_devices_pool(current):
    current["device"] = 1
    array = cupy.empty(1000, "float32")
    view = array[500:]
    del array
    assert vmmpool.owns(view.data.ptr) and view.device.id == 1
    assert vmmpool.stats(1)["requested_bytes"] == 4000
    del view
    assert vmmpool.stats(1)["requested_bytes"] == 0
    assert vmmpool.cupy.allocator(0).ptr == 0


def test_an_array_keeps_its_stream_alive_and_is_freed_on_it(current):
    sim.set(latency=FOREVER)
    current["stream"] = Stream()
    first = weakref.ref(current["stream"])
    array = cupy.empty(48 * MIB, "uint8")
    assert sim.driver.cudasim_write(first().ptr, array.data.ptr, array.nbytes) == 0
    current["stream"] = Stream()
    assert first() is not None
    del array
    assert first() is None
    array = cupy.empty(48 * MIB, "uint8")
    assert sim.driver.cudasim_write(current["stream"].ptr, array.data.ptr, array.nbytes) == 0


def test_garbage_is_collected_before_running_out():
    gc.disable()
    cycle = [cupy.empty(3 * GIB, "uint8")]
    cycle.append(cycle)
    del cycle
    _kept = cupy.empty(3 * GIB, "uint8")
    with pytest.raises(cupy.cuda.memory.OutOfMemoryError, match="allocating 2,147,483,648 bytes"):
        cupy.empty(2 * GIB, "uint8")
