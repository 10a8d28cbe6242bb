"""The real Numba, cuda.core and RMM packages on the pool, on the stand-in driver. No kernel of theirs runs."""

import gc
import pickle
import site

import numpy
import pytest
from peers import Peer, kept
from support import FOREVER, GIB, MIB, ROOT, ForeignStream, kind_at, python, sim

import vmmpool

HOSTS = ROOT / "build/python-hosts"


@pytest.fixture(autouse=True)
def hosts():
    """As a site folder, since a .pth file there puts numba-cuda in the place of Numba's own target."""
    site.addsitedir(HOSTS)


def live(device=0):
    return vmmpool.stats(device)["live_allocations"]


def write(stream, address, size):
    assert sim.driver.cudasim_write(int(stream), int(address), size) == 0


@pytest.fixture
def cuda():
    from numba import cuda

    assert "numba_cuda" in cuda.__file__
    vmmpool.numba.install()
    return cuda


def address_of(array):
    return array.__cuda_array_interface__["data"][0]


def test_numba_arrays_views_heaps_and_deferred_frees(cuda):
    with vmmpool.Heap("numba") as heap:
        view = cuda.to_device(numpy.arange(100))[90:]
    queue = cuda.current_context().memory_manager.deallocations
    queue.clear()
    assert list(view.copy_to_host()) == list(range(90, 100)) and heap.stats().requested_bytes == 800
    with cuda.defer_cleanup():
        cuda.device_array(2 * GIB, "u1")
        assert live() == 2
    del view
    queue.clear()
    assert live() == 0
    assert cuda.current_context().get_memory_info() == (4 * GIB, 4 * GIB) and sim.held()[0] == 0
    vmmpool.set_limit(GIB)
    _array = cuda.device_array(256 * MIB, "u1")
    assert cuda.current_context().get_memory_info() == (768 * MIB, GIB)


def test_numba_reuses_nothing_under_any_streams_work_and_frees_all_it_can_before_it_fails(cuda):
    sim.set(latency=FOREVER, bytes=0)
    gc.disable()
    vmmpool.set_limit(600 * MIB)
    cuda.current_context()
    for stream in (ForeignStream(), ForeignStream()):
        cycle = [cuda.device_array(500 * MIB, "u1")]
        cycle.append(cycle)
        write(stream.ptr, address_of(cycle[0]), 500 * MIB)
        with pytest.raises(vmmpool.OutOfMemoryError) as raised:
            cuda.device_array(500 * MIB, "u1")
        assert isinstance(raised.value, cuda.cudadrv.driver.CudaAPIError) and raised.value.code == 2
        del cycle, raised


@pytest.mark.parametrize("peers", [0, 1])
def test_numba_copies_between_devices_and_survives_a_reset(cuda, peers):
    sim.set(peer=peers)
    old = cuda.to_device(numpy.arange(10))
    cuda.synchronize()
    with cuda.gpus[1]:
        other = cuda.device_array_like(old)
        other.copy_to_device(old)
        assert list(other.copy_to_host()) == list(range(10)) and live(1) == 1
    cuda.current_context().reset()
    assert live() == 0
    new = cuda.to_device(numpy.arange(10))
    assert address_of(new) == address_of(old)
    del old
    cuda.current_context().memory_manager.deallocations.clear()
    assert live() == 1


def add_one(pickled, device):
    from numba import cuda

    with cuda.gpus[device], pickle.loads(pickled) as array:
        seen = array.copy_to_host()
        array.copy_to_device(seen + 1)
    return list(seen)


@pytest.mark.parametrize(("device", "peers", "is_shared"), [(0, 1, True), (1, 1, True), (1, 0, False)])
def test_numba_ipc_handles(cuda, device, peers, is_shared):
    sim.set(peer=peers)
    peer = Peer()
    _before, array = cuda.device_array(1000), cuda.to_device(numpy.arange(10))
    handle = array[7:].get_ipc_handle()
    assert peer(add_one, pickle.dumps(handle), device) == [7, 8, 9]
    assert list(array.copy_to_host()[6:]) == ([6, 8, 9, 10] if is_shared else [6, 7, 8, 9])
    with pytest.raises(ValueError, match="process that made it"):
        handle.open()


@pytest.fixture
def core():
    import cuda.core

    cuda.core.Device(0).set_current()
    return cuda.core


def test_cuda_core_buffers(core):
    vmmpool.cuda_core.install()
    device = core.Device(1)
    device.set_current()
    stream = device.create_stream()
    buffer = device.allocate(1000, stream=stream)
    buffer.fill(7, stream=stream)
    twin = buffer.copy_to(stream=stream)
    host = vmmpool.cuda_core.MemoryResource(device, kind="managed").allocate(1000, stream=stream)
    host.copy_from(twin, stream=stream)
    stream.sync()
    assert (live(0), live(1), twin.device_id, twin.is_host_accessible) == (0, 3, 1, False)
    assert kind_at(int(host.handle)) == "managed" and set(numpy.from_dlpack(host)) == {7}
    buffer.close()
    del twin, host
    assert live(1) == 0 and device.allocate(0, stream=stream).size == 0


def test_cuda_core_frees_on_the_allocations_stream_or_the_one_named(core):
    sim.set(latency=FOREVER, bytes=0)
    heap = vmmpool.Heap("core")
    resource = vmmpool.cuda_core.MemoryResource(heap=heap)
    first, second, third = (core.Device().create_stream() for _ in range(3))
    buffer = resource.allocate(3 * GIB, stream=first)
    write(first.handle, buffer.handle, 3 * GIB)
    del buffer
    buffer = resource.allocate(3 * GIB, stream=second)
    third.wait(second)
    write(third.handle, buffer.handle, 3 * GIB)
    buffer.close(third)
    buffer = resource.allocate(3 * GIB, stream=first)
    write(first.handle, buffer.handle, 3 * GIB)
    assert heap.stats().total_allocations == 3
    with pytest.raises(vmmpool.OutOfMemoryError):
        resource.allocate(3 * GIB, stream=first)


# RMM has NVIDIA's runtime linked in, which cannot run on the stand-in. These calls of it make no use of that runtime.


def test_rmm_gets_a_resource_on_each_device_that_its_adaptors_can_use():
    import rmm

    vmmpool.rmm.install()
    counting = rmm.mr.StatisticsResourceAdaptor(rmm.mr.get_per_device_resource(1))
    with vmmpool.Heap("rmm", 1) as heap:
        address = counting.allocate(1000)
    assert (live(0), heap.stats().requested_bytes, counting.allocation_counts.current_bytes) == (0, 1000, 1000)
    counting.deallocate(address, 1000)
    assert live(1) == 0 and counting.allocate(0) == 0
    managed = vmmpool.rmm.resource(kind="managed")
    assert kind_at(managed.allocate(1)) == "managed"
    with pytest.raises(ValueError, match="no device 2"):
        vmmpool.rmm.install(2)


def test_rmm_spills_on_its_own_exception_and_frees_in_stream_order():
    import rmm
    from rmm.pylibrmm.stream import Stream

    class Named(ForeignStream):
        def __cuda_stream__(self):
            return 0, self.ptr

    def spill(size):
        if not kept:
            return False
        spilling.deallocate(kept.pop(), 3 * GIB, Stream(first))
        return True

    sim.set(latency=FOREVER, bytes=0)
    first, second = Named(), Named()
    spilling = rmm.mr.FailureCallbackResourceAdaptor(vmmpool.rmm.resource(), spill)
    kept.append(spilling.allocate(3 * GIB, Stream(first)))
    write(first.ptr, kept[0], 3 * GIB)
    write(second.ptr, spilling.allocate(3 * GIB, Stream(second)), 3 * GIB)
    with pytest.raises(MemoryError, match="out_of_memory"):
        spilling.allocate(3 * GIB)


AT_EXIT = f"""
import site; site.addsitedir({str(HOSTS)!r})
import cuda.core, numba.cuda, rmm, vmmpool
array = numba.cuda.device_array(10)
buffer = vmmpool.cuda_core.MemoryResource().allocate(10, stream=cuda.core.Device().create_stream())
vmmpool.rmm.install()

class Column:
    def __init__(self):
        self.resource = rmm.mr.get_per_device_resource(0)
        self.address = self.resource.allocate(10)
    def __del__(self):
        self.resource.deallocate(self.address, 10)

column = Column()
print(vmmpool.stats()["live_allocations"])
"""


def test_numbas_variable_chooses_the_pool_and_each_hosts_memory_may_be_live_at_exit():
    result = python("-c", AT_EXIT, NUMBA_CUDA_MEMORY_MANAGER="vmmpool.numba")
    assert (result.stdout, result.stderr) == ("3\n", "")
