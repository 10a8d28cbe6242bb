"""Calls the C library through ctypes: allocate, fill, read back, free, trim."""

import ctypes
from ctypes import c_char_p, c_size_t, c_ubyte, c_void_p

import vmmpool

pool = ctypes.CDLL(vmmpool.library_path())
pool.pool_malloc.argtypes = (c_size_t, c_void_p)
pool.pool_malloc.restype = c_void_p
pool.pool_free.argtypes = (c_void_p, c_void_p)
pool.pool_last_error.restype = c_char_p

size = 100 << 20
block = pool.pool_malloc(size, None)  # None is the default stream.
if not block:
    raise SystemExit(pool.pool_last_error().decode())
print(f"allocated {vmmpool.stats()['requested_bytes'] >> 20} MiB; the pool owns it: {vmmpool.owns(block)}")

cuda = ctypes.CDLL("libcuda.so.1")
context, last = c_void_p(), c_ubyte()
if (
    cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0)
    or cuda.cuCtxSetCurrent(context)
    or cuda.cuMemsetD8_v2(c_void_p(block), c_ubyte(42), c_size_t(size))
    or cuda.cuMemcpyDtoH_v2(ctypes.byref(last), c_void_p(block + size - 1), c_size_t(1))
):
    raise SystemExit("a driver call failed")
print(f"its last byte is {last.value}")

if pool.pool_free(block, None):
    raise SystemExit(pool.pool_last_error().decode())
vmmpool.trim()
print(f"held after a trim: {vmmpool.stats()['held_bytes']} bytes")
