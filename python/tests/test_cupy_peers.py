"""CuPy's arrays and other devices. As in test_cupy.py, CuPy's calls of its own runtime are replaced."""

import ctypes

import cupy
import pytest
from support import MIB, objection, runtime, sim

import vmmpool


@pytest.fixture(autouse=True)
def on_the_stand_in_runtime(monkeypatch):
    def get_device():
        device = ctypes.c_int()
        assert runtime.cudaGetDevice(ctypes.byref(device)) == 0
        return device.value

    def enable_peer_access(peer):
        if status := runtime.cudaDeviceEnablePeerAccess(peer, 0):
            raise cupy.cuda.runtime.CUDARuntimeError(status)

    sim.set(devices=3)
    monkeypatch.setattr(cupy.cuda.runtime, "getDevice", get_device)
    monkeypatch.setattr(cupy.cuda.runtime, "deviceEnablePeerAccess", enable_peer_access)
    monkeypatch.setattr(cupy.cuda, "get_current_stream", lambda: cupy.cuda.Stream.null)
    vmmpool.cupy.install()


def array_on(device):
    assert runtime.cudaSetDevice(device) == 0
    return cupy.empty(100 * MIB, "uint8")


def read_from(device, array):
    assert runtime.cudaSetDevice(device) == 0
    assert sim.driver.cudasim_read(None, array.data.ptr, array.nbytes) == 0


@pytest.mark.parametrize("is_enabled", [False, True])
def test_enabling_a_peer_opens_old_and_new_arrays(is_enabled):
    def program():
        old = array_on(0)
        assert runtime.cudaSetDevice(1) == 0
        if is_enabled:
            cupy.cuda.runtime.deviceEnablePeerAccess(0)
        read_from(1, old)
        read_from(1, array_on(0))

    assert (objection(program) is None) == is_enabled


def test_devices_with_arrays_reach_each_other_and_a_third_gets_no_context():
    first, second = array_on(0), array_on(1)
    read_from(0, second)
    read_from(1, first)
    flags, is_active = ctypes.c_uint(), ctypes.c_int()
    assert sim.driver.cuDevicePrimaryCtxGetState(2, ctypes.byref(flags), ctypes.byref(is_active)) == 0
    assert not is_active.value


def test_a_program_can_still_enable_access_that_the_pool_has_enabled():
    _slab, _first, _second = vmmpool.Buffer(1, kind="fixed"), array_on(0), array_on(1)
    assert runtime.cudaDeviceEnablePeerAccess(0, 0) == 704
    cupy.cuda.runtime.deviceEnablePeerAccess(0)


def test_devices_that_cannot_be_peers_still_allocate():
    sim.set(peer=0)
    _first, _second = array_on(0), array_on(1)
    with pytest.raises(cupy.cuda.runtime.CUDARuntimeError):
        cupy.cuda.runtime.deviceEnablePeerAccess(0)
