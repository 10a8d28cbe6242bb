"""vmmpool.Buffer, alone and under real PyTorch, CuPy and the stand-in's race detector."""

import copy
import ctypes
import gc
from concurrent.futures import ThreadPoolExecutor
from ctypes import c_char_p, c_void_p, py_object

import cupy
import pytest
import torch
from peers import Peer
from support import FOREVER, GIB, MIB, ForeignGraph, ForeignStream, holds, kind_at, objection, python, runtime, sim

import vmmpool
from vmmpool import Buffer


def live(device=0):
    return vmmpool.stats(device)["live_allocations"]


def write(buffer, stream):
    assert runtime.cudaSetDevice(buffer.device) == 0
    assert sim.driver.cudasim_write(stream, buffer.address, buffer.size) == 0


@pytest.fixture
def late():
    sim.set(latency=FOREVER, bytes=0)


def test_each_way_to_end_frees_once():
    freed, dropped = Buffer(1000), Buffer(1000)
    with Buffer(1000) as scoped:
        assert (scoped.size, scoped.stream, scoped.device, scoped.kind, scoped.heap) == (1000, 1, 0, "device", None)
        assert live() == 3
    address = freed.address
    freed.free()
    successor = Buffer(1000)
    assert successor.address == address
    freed.free()
    assert freed.freed and "freed" in repr(freed)
    del freed, dropped, scoped
    assert live() == 1 and vmmpool.owns(address)


@pytest.mark.parametrize("kind", ["device", "managed", "fixed", "network"])
def test_kinds(kind):
    buffer = Buffer(1000, kind=kind, device=1)
    assert kind_at(buffer.address) == buffer.kind == kind and (live(0), live(1)) == (0, 1)


def test_the_device_and_the_heap_follow_the_stream_and_the_enclosing_with():
    assert runtime.cudaSetDevice(1) == 0
    stream = ForeignStream()
    assert runtime.cudaSetDevice(0) == 0
    named = vmmpool.Heap("named", 1)
    with vmmpool.Heap("here") as here, vmmpool.Heap("there", 1, kind="network") as there:
        made = [Buffer(1), Buffer(1, stream=stream), Buffer(1, device=1, kind="device"), Buffer(1, heap=named)]
        with ForeignGraph((capturing := ForeignStream()).ptr):
            assert Buffer(1, stream=capturing).heap is None
    assert [(each.device, each.heap) for each in made] == [(0, here), (1, there), (1, there), (1, named)]
    assert [kind_at(each.address) for each in made] == ["device", "network", "device", "device"]
    assert [heap.stats().live_allocations for heap in (here, there, named)] == [1, 2, 1]
    assert Buffer(0, stream=stream).device == Buffer(0, heap=named).device == 1


def test_an_empty_buffer():
    empty = Buffer(0)
    assert empty.address == 0 and torch.from_dlpack(empty).shape == (0,)
    empty.record_stream(None)
    empty.free()


def test_bad_uses():
    freed = Buffer(1)
    freed.free()
    for call, error, words in [
        (lambda: Buffer(-1), ValueError, "size"),
        (lambda: Buffer(1.5), TypeError, "size"),
        (lambda: Buffer(2**70), MemoryError, None),
        (lambda: Buffer(1, kind="host"), ValueError, "kind"),
        (lambda: Buffer(1, heap="cache"), TypeError, "heap"),
        (lambda: Buffer(1, stream="0"), TypeError, "stream"),
        (lambda: Buffer(1, stream=-1), ValueError, "stream"),
        (lambda: Buffer(1, device=2), vmmpool.Error, "device"),
        (lambda: Buffer(1, device=0, heap=vmmpool.Heap("other", 1)), vmmpool.Error, "device"),
        (lambda: copy.copy(Buffer(1)), TypeError, "export"),
        (lambda: Buffer(1).__dlpack__(dl_device=(1, 0)), BufferError, "device 0"),
        (freed.__dlpack__, BufferError, "freed"),
        (freed.export, ValueError, "freed"),
        (lambda: freed.record_stream(None), ValueError, "freed"),
        (lambda: freed.__cuda_array_interface__, ValueError, "freed"),
    ]:
        with pytest.raises(error, match=words):
            call()


def test_out_of_memory_collects_first_and_a_cycle_does_not_end_the_stream_before_the_free():
    gc.disable()
    cycle = [ForeignStream()]
    cycle += [cycle, Buffer(3 * GIB, stream=cycle[0])]
    destroy = cycle[0].destroy
    del cycle
    _kept = Buffer(3 * GIB)
    with pytest.raises(vmmpool.OutOfMemoryError) as raised:
        Buffer(3 * GIB)
    assert raised.value.status == 1 and not destroy.alive


def test_a_buffer_whose_block_is_gone_frees_nothing():
    old, lost = Buffer(MIB), Buffer(MIB)
    assert ctypes.CDLL(vmmpool.library_path()).pool_free(c_void_p(old.address), None) == 0
    new = Buffer(MIB)
    assert new.address == old.address
    old.free()
    assert vmmpool.owns(new.address)
    assert sim.driver.cuDevicePrimaryCtxReset_v2(0) == 0
    lost.free()
    assert lost.freed


@pytest.mark.parametrize("remedy", [None, "record_stream", "free"])
def test_reuse_waits_for_a_stream_that_the_buffer_was_told_of(late, remedy):
    def program():
        own, other = ForeignStream(), ForeignStream()
        buffer = Buffer(3 * GIB, stream=own)
        write(buffer, other.ptr)
        if remedy:
            getattr(buffer, remedy)(other)
        buffer.free()
        write(Buffer(3 * GIB, stream=own), own.ptr)

    assert (objection(program) is None) == bool(remedy)


def test_a_per_thread_buffer_dropped_on_another_thread(late):
    buffers = [Buffer(3 * GIB, stream=2)]
    write(buffers[0], 2)
    with ThreadPoolExecutor(1) as other:
        other.submit(buffers.clear).result()
        other.submit(lambda: write(Buffer(3 * GIB, stream=2), 2)).result()


def read_import(handle):
    with vmmpool.Import(handle) as block:
        return block.size, holds(torch.as_tensor(block, device="cuda"), 7)


def test_export():
    peer, buffer = Peer(), Buffer(1000)
    torch.from_dlpack(buffer).copy_(torch.full((1000,), 7, dtype=torch.uint8))
    assert peer(read_import, buffer.export()) == (1000, True)


@pytest.mark.parametrize(
    "borrow",
    [
        torch.from_dlpack,
        lambda buffer: torch.from_dlpack(buffer.__dlpack__()),
        lambda buffer: torch.as_tensor(buffer, device="cuda:1"),
    ],
    ids=["versioned", "unversioned", "array interface"],
)
def test_a_tensor_keeps_the_block_and_any_thread_frees_it(borrow):
    buffer = Buffer(MIB, device=1)
    tensors, address = [borrow(buffer), borrow(buffer)], buffer.address
    assert [(each.data_ptr(), each.shape, each.dtype, each.device.index) for each in tensors] == [
        (address, (MIB,), torch.uint8, 1)
    ] * 2
    del buffer, tensors[0]
    assert live(1) == 1
    with ThreadPoolExecutor(1) as other:
        other.submit(tensors.clear).result()
    assert live(1) == 0


def test_cupy_takes_a_capsule():
    buffer = Buffer(MIB)
    memory = cupy._core.dlpack.DLPackMemory(buffer.__dlpack__(max_version=(1, 0)))
    assert (memory.ptr, memory.size) == (buffer.address, MIB)
    del buffer
    assert live() == 1
    del memory
    assert live() == 0


def test_free_leaves_the_block_to_its_borrowers():
    with Buffer(MIB) as buffer:
        tensor = torch.from_dlpack(buffer)
    assert buffer.freed and live() == 1
    del tensor
    assert live() == 0


@pytest.mark.parametrize(
    ("version", "name"), [(None, "dltensor"), ((0, 8), "dltensor"), ((2, 0), "dltensor_versioned")]
)
def test_a_capsule_that_nobody_takes_frees_the_block_and_loses_no_exception(version, name):
    capsule = Buffer(MIB).__dlpack__(max_version=version)
    assert f'"{name}"' in repr(capsule) and live() == 1
    del capsule
    with pytest.raises(ZeroDivisionError):
        print(Buffer(MIB).__dlpack__(max_version=version), 1 / 0)
    assert live() == 0


def test_the_deleter_runs_on_a_thread_that_python_does_not_know():
    api, libc = ctypes.pythonapi, ctypes.CDLL(None)
    api.PyCapsule_GetPointer.argtypes, api.PyCapsule_GetPointer.restype = (py_object, c_char_p), c_void_p
    capsule, used = Buffer(MIB).__dlpack__(max_version=(1, 0)), b"used_dltensor_versioned"
    managed = api.PyCapsule_GetPointer(capsule, b"dltensor_versioned")
    api.PyCapsule_SetName(py_object(capsule), used)
    del capsule
    assert live() == 1
    thread, deleter = ctypes.c_ulong(), c_void_p.from_address(managed + 16)
    assert libc.pthread_create(ctypes.byref(thread), None, deleter, c_void_p(managed)) == 0
    assert libc.pthread_join(thread, None) == 0 and live() == 0


AT_EXIT = """
import ctypes, vmmpool
from ctypes import c_void_p, py_object
api = ctypes.pythonapi
api.PyCapsule_GetPointer.restype = c_void_p
buffer, untaken, taken = vmmpool.Buffer(1), vmmpool.Buffer(1).__dlpack__(), vmmpool.Buffer(1).__dlpack__()
managed = api.PyCapsule_GetPointer(py_object(taken), b"dltensor")
api.PyCapsule_SetName(py_object(taken), None)
# As a C++ library's static tensor does, this calls the deleter after the interpreter has gone.
getattr(ctypes.CDLL(None), "__cxa_atexit")(c_void_p.from_address(managed + 56), c_void_p(managed), None)
"""


def test_borrowers_may_outlive_the_interpreter():
    assert python("-c", AT_EXIT).stderr == ""


@pytest.mark.parametrize("consumer", ["default", "side", "unordered"])
def test_the_consumers_stream_waits_for_the_buffers(late, consumer):
    def program():
        buffer = Buffer(MIB, stream=torch.cuda.Stream())
        write(buffer, buffer.stream)
        with torch.cuda.stream(torch.cuda.Stream() if consumer == "side" else None):
            sim.read(torch.from_dlpack(buffer.__dlpack__(stream=-1) if consumer == "unordered" else buffer))
        assert buffer.__cuda_array_interface__["stream"] == buffer.stream
        assert sim.calls("cuStreamSynchronize") == sim.calls("cuEventSynchronize") == 0

    assert (objection(program) is None) == (consumer != "unordered")


def test_reuse_waits_for_a_borrower_on_the_default_stream(late):
    own = ForeignStream()
    sim.write(torch.from_dlpack(Buffer(3 * GIB, stream=own)))
    write(Buffer(3 * GIB, stream=own), own.ptr)


def test_a_capture_can_borrow_a_buffer_from_before_it():
    buffer, stream = Buffer(MIB), ForeignStream()
    with ForeignGraph(stream.ptr):
        buffer.__dlpack__(stream=stream.ptr)


def test_a_copy():
    buffer = Buffer(1000)
    torch.from_dlpack(buffer).copy_(torch.full((1000,), 7, dtype=torch.uint8))
    twin = torch.from_dlpack(buffer, copy=True)
    assert twin.data_ptr() != buffer.address and holds(twin, 7) and live() == 2
    del twin
    assert live() == 1
