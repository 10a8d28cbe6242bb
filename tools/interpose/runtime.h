/* The little of the CUDA runtime's interface that the hooks need, so that they build with no
 * toolkit. It is the same in CUDA 12 and 13. */
#ifndef VMMPOOL_INTERPOSE_RUNTIME_H
#define VMMPOOL_INTERPOSE_RUNTIME_H

#include <vmmpool.h>

typedef int cudaError_t;
typedef pool_stream_t cudaStream_t;
typedef struct CUmemPoolHandle_st* cudaMemPool_t;
typedef struct {
  int location_type, location_id, flags;
} cudaMemAccessDesc;
typedef struct {
  size_t width, height, depth;
} cudaExtent;

enum {
  cudaSuccess = 0,
  cudaErrorInvalidValue = 1,
  cudaErrorMemoryAllocation = 2,
  cudaErrorInitializationError = 3,
  cudaErrorPeerAccessAlreadyEnabled = 704,
  cudaErrorUnknown = 999,
};
enum { cudaStreamCaptureStatusNone = 0, cudaStreamCaptureModeRelaxed = 2 };
enum { cudaMemLocationTypeDevice = 1, cudaMemAccessFlagsProtNone = 0 };

#define cudaStreamPerThread ((cudaStream_t)2)

/* X(name, parameters, arguments) for the allocations that the pool cannot serve. */
#define UNPOOLED_FUNCTIONS(X)                                                                      \
  X(cudaMallocPitch, (void** out, size_t* pitch, size_t width, size_t height),                     \
    (out, pitch, width, height))                                                                   \
  X(cudaMalloc3D, (void* out, cudaExtent extent), (out, extent))                                   \
  X(cudaMallocArray, (void* out, const void* format, size_t width, size_t height, unsigned flags), \
    (out, format, width, height, flags))                                                           \
  X(cudaMalloc3DArray, (void* out, const void* format, cudaExtent extent, unsigned flags),         \
    (out, format, extent, flags))                                                                  \
  X(cudaMallocMipmappedArray,                                                                      \
    (void* out, const void* format, cudaExtent extent, unsigned levels, unsigned flags),           \
    (out, format, extent, levels, flags))                                                          \
  X(cudaMallocFromPoolAsync, (void** out, size_t size, cudaMemPool_t pool, cudaStream_t on),       \
    (out, size, pool, on))                                                                         \
  X(cudaMallocFromPoolAsync_ptsz, (void** out, size_t size, cudaMemPool_t pool, cudaStream_t on),  \
    (out, size, pool, on))

/* The same for each function that has a hook. The build reads the linker's --wrap options from
 * the symbols that this list makes. */
#define HOOKED_FUNCTIONS(X)                                                                   \
  X(cudaMalloc, (void** out, size_t size), (out, size))                                       \
  X(cudaFree, (void* ptr), (ptr))                                                             \
  X(cudaMallocAsync, (void** out, size_t size, cudaStream_t on), (out, size, on))             \
  X(cudaMallocAsync_ptsz, (void** out, size_t size, cudaStream_t on), (out, size, on))        \
  X(cudaFreeAsync, (void* ptr, cudaStream_t on), (ptr, on))                                   \
  X(cudaFreeAsync_ptsz, (void* ptr, cudaStream_t on), (ptr, on))                              \
  X(cudaMemGetInfo, (size_t* free_bytes, size_t* total_bytes), (free_bytes, total_bytes))     \
  X(cudaDeviceEnablePeerAccess, (int peer, unsigned flags), (peer, flags))                    \
  X(cudaMemPoolSetAccess, (cudaMemPool_t pool, const cudaMemAccessDesc* peers, size_t count), \
    (pool, peers, count))                                                                     \
  X(cudaDeviceReset, (void), ())                                                              \
  X(cudaIpcGetMemHandle, (void* handle, void* ptr), (handle, ptr))                            \
  UNPOOLED_FUNCTIONS(X)

/* The same for those that the hooks only call. */
#define CALLED_FUNCTIONS(X)                                                   \
  X(cudaGetLastError, (void), ())                                             \
  X(cudaGetDevice, (int* device), (device))                                   \
  X(cudaGetDeviceCount, (int* count), (count))                                \
  X(cudaDeviceGetMemPool, (cudaMemPool_t * pool, int device), (pool, device)) \
  X(cudaDeviceSynchronize, (void), ())                                        \
  X(cudaStreamSynchronize, (cudaStream_t on), (on))                           \
  X(cudaStreamIsCapturing, (cudaStream_t on, int* status), (on, status))      \
  X(cudaThreadExchangeStreamCaptureMode, (int* mode), (mode))

#endif
