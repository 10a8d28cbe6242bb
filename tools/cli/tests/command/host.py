"""The start of a job that uses the pool on the stand-in. Its argument is the build folder."""

import contextlib
import ctypes
import json
import sys
from ctypes import byref, c_int, c_size_t, c_uint32, c_uint64, c_void_p

MIB = 1 << 20
cuda = ctypes.CDLL(f"{sys.argv[1]}/sim/libcuda.so.1")
pool = ctypes.CDLL(f"{sys.argv[1]}/libvmmpool.so")
pool.pool_malloc.restype = pool.pool_malloc_sync.restype = c_void_p


class Options(ctypes.Structure):
    _fields_ = [
        ("alignment", c_uint64),
        ("tag", c_uint64),
        ("kind", c_uint32),
        ("flags", c_uint32),
        ("device", c_int),
        ("reserved", c_uint32),
        ("heap", c_uint64),
    ]


def use_device(device):
    context = c_void_p()
    assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(byref(context), device) == 0
    assert cuda.cuCtxSetCurrent(context) == 0


def new_stream():
    stream = c_void_p()
    assert cuda.cuStreamCreate(byref(stream), 1) == 0
    return stream


def malloc(size, stream=None):
    return c_void_p(pool.pool_malloc(c_size_t(size), stream))


def malloc_ex(size, stream=None, **fields):
    block, options = c_void_p(), Options(**fields)
    pool.pool_malloc_ex(byref(block), c_size_t(size), stream, byref(options), c_size_t(ctypes.sizeof(options)))
    return block


def free(block, stream=None):
    assert pool.pool_free(block, stream) == 0


def heap(name, device=0):
    handle = c_uint64()
    assert pool.pool_heap_get(device, name.encode(), byref(handle)) == 0
    return handle


def graph_heap(device=0):
    handle = c_uint64()
    assert pool.pool_graph_heap_create(device, byref(handle)) == 0
    return handle


@contextlib.contextmanager
def capturing(stream):
    assert cuda.cuStreamBeginCapture_v2(stream, 0) == 0
    yield
    assert cuda.cuStreamEndCapture(stream, byref(c_void_p())) == 0


def set_heap_limit(handle, size):
    assert pool.pool_heap_set_limit(handle, c_size_t(size)) == 0


def release_heap(handle):
    assert pool.pool_heap_release(handle) == 0


def snapshot(device=-1):
    length = c_size_t()
    assert pool.pool_snapshot(c_int(device), None, c_size_t(0), byref(length)) == 0
    buffer = ctypes.create_string_buffer(2 * length.value)
    assert pool.pool_snapshot(c_int(device), buffer, c_size_t(len(buffer)), byref(length)) == 0
    assert length.value == len(buffer.value) + 1
    return json.loads(buffer.value)
