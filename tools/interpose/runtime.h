/* The little of CUDA's interface that the hooks need, so that they build with no
 * toolkit. It is the same in CUDA 12 and 13. */
#ifndef VMMPOOL_INTERPOSE_RUNTIME_H
#define VMMPOOL_INTERPOSE_RUNTIME_H

#include <vmmpool.h>

typedef int cudaError_t;
typedef pool_stream_t cudaStream_t;
typedef struct CUmemPoolHandle_st* cudaMemPool_t;
typedef struct {
  int type, handle_types, location_type, location_id; /* and more */
} CUmemAllocationProp;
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
enum { cudaMemAttachGlobal = 1, cudaMemLocationTypeDevice = 1, cudaMemAccessFlagsProtNone = 0 };
enum {
  cudaMemPoolAttrReleaseThreshold = 4,
  cudaMemPoolAttrReservedMemCurrent = 5,
  cudaMemPoolAttrReservedMemHigh = 6,
  cudaMemPoolAttrUsedMemCurrent = 7,
  cudaMemPoolAttrUsedMemHigh = 8,
};

#define cudaStreamPerThread ((cudaStream_t)2)

/* Each list has X(name, parameters, arguments) for some functions. This adds the twin that code
 * compiled for per-thread default streams calls. */
#define BOTH(X, name, parameters, arguments) \
  X(name, parameters, arguments) X(name##_ptsz, parameters, arguments)

/* Calls that take device memory of CUDA's own. Before CUDA 12, cudaGraphInstantiate had five
 * parameters. */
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
  X(cudaMallocManaged, (void** out, size_t size, unsigned flags), (out, size, flags))              \
  BOTH(X, cudaMallocFromPoolAsync, (void** out, size_t size, cudaMemPool_t pool, cudaStream_t on), \
       (out, size, pool, on))                                                                      \
  X(cudaDeviceSetLimit, (int limit, size_t value), (limit, value))                                 \
  X(cudaGraphInstantiate, (void* out, void* graph, size_t third, void* fourth, size_t fifth),      \
    (out, graph, third, fourth, fifth))                                                            \
  X(cudaGraphInstantiateWithFlags, (void* out, void* graph, unsigned long long flags),             \
    (out, graph, flags))                                                                           \
  BOTH(X, cudaGraphInstantiateWithParams, (void* out, void* graph, void* given),                   \
       (out, graph, given))                                                                        \
  BOTH(X, cudaGraphUpload, (void* graph, cudaStream_t on), (graph, on))                            \
  BOTH(X, cudaGraphLaunch, (void* graph, cudaStream_t on), (graph, on))

/* The driver's, where they take the current device's memory. */
#define UNPOOLED_DRIVER_FUNCTIONS(X)                                                               \
  X(cuMemAlloc_v2, (void* out, size_t size), (out, size))                                          \
  X(cuMemAllocPitch_v2, (void* out, size_t* pitch, size_t width, size_t height, unsigned element), \
    (out, pitch, width, height, element))                                                          \
  X(cuMemAllocManaged, (void* out, size_t size, unsigned flags), (out, size, flags))               \
  BOTH(X, cuMemAllocAsync, (void* out, size_t size, cudaStream_t on), (out, size, on))             \
  BOTH(X, cuMemAllocFromPoolAsync, (void* out, size_t size, cudaMemPool_t pool, cudaStream_t on),  \
       (out, size, pool, on))

/* Calls after which the host has seen work finish. */
#define WAITING_FUNCTIONS(X)                      \
  X(cudaDeviceSynchronize, (void), ())            \
  X(cudaEventSynchronize, (void* event), (event)) \
  BOTH(X, cudaStreamSynchronize, (cudaStream_t on), (on))

/* Calls that begin a capture, and those that end one. `prefix` is cuda or cu. */
#define BEGINNING_FUNCTIONS(X, prefix, version)                                           \
  BOTH(X, prefix##StreamBeginCapture##version, (cudaStream_t on, int mode), (on, mode))   \
  BOTH(X, prefix##StreamBeginCaptureToGraph,                                              \
       (cudaStream_t on, void* graph, const void* nodes, const void* edges, size_t count, \
        int mode),                                                                        \
       (on, graph, nodes, edges, count, mode))
#define ENDING_FUNCTIONS(X, prefix) \
  BOTH(X, prefix##StreamEndCapture, (cudaStream_t on, void* graph), (on, graph))

/* The runtime's functions that have a hook. The build reads the linker's --wrap options from the
 * symbols that this list and the next make. */
#define RUNTIME_FUNCTIONS(X)                                                                     \
  X(cudaMalloc, (void** out, size_t size), (out, size))                                          \
  X(cudaFree, (void* ptr), (ptr))                                                                \
  BOTH(X, cudaMallocAsync, (void** out, size_t size, cudaStream_t on), (out, size, on))          \
  BOTH(X, cudaFreeAsync, (void* ptr, cudaStream_t on), (ptr, on))                                \
  X(cudaMemGetInfo, (size_t* free_bytes, size_t* total_bytes), (free_bytes, total_bytes))        \
  X(cudaDeviceEnablePeerAccess, (int peer, unsigned flags), (peer, flags))                       \
  X(cudaDeviceSetMemPool, (int device, cudaMemPool_t pool), (device, pool))                      \
  X(cudaMemSetMemPool, (void* where, int type, cudaMemPool_t pool), (where, type, pool))         \
  X(cudaMemPoolSetAccess, (cudaMemPool_t pool, const cudaMemAccessDesc* peers, size_t count),    \
    (pool, peers, count))                                                                        \
  X(cudaMemPoolGetAttribute, (cudaMemPool_t pool, int which, void* value), (pool, which, value)) \
  X(cudaMemPoolSetAttribute, (cudaMemPool_t pool, int which, void* value), (pool, which, value)) \
  X(cudaMemPoolTrimTo, (cudaMemPool_t pool, size_t keep), (pool, keep))                          \
  X(cudaDeviceReset, (void), ())                                                                 \
  X(cudaIpcGetMemHandle, (void* handle, void* ptr), (handle, ptr))                               \
  UNPOOLED_FUNCTIONS(X)                                                                          \
  WAITING_FUNCTIONS(X)                                                                           \
  BEGINNING_FUNCTIONS(X, cuda, )                                                                 \
  ENDING_FUNCTIONS(X, cuda)

/* The driver's. It numbers the errors that matter here as the runtime does. */
#define DRIVER_FUNCTIONS(X)                                                                 \
  X(cuMemGetInfo_v2, (size_t* free_bytes, size_t* total_bytes), (free_bytes, total_bytes))  \
  X(cuMemFree_v2, (void* ptr), (ptr))                                                       \
  BOTH(X, cuMemFreeAsync, (void* ptr, cudaStream_t on), (ptr, on))                          \
  X(cuDeviceSetMemPool, (int device, cudaMemPool_t pool), (device, pool))                   \
  X(cuMemSetMemPool, (void* where, int type, cudaMemPool_t pool), (where, type, pool))      \
  X(cuMemPoolSetAccess, (cudaMemPool_t pool, const cudaMemAccessDesc* peers, size_t count), \
    (pool, peers, count))                                                                   \
  X(cuMemCreate,                                                                            \
    (void* out, size_t size, const CUmemAllocationProp* where, unsigned long long flags),   \
    (out, size, where, flags))                                                              \
  UNPOOLED_DRIVER_FUNCTIONS(X)                                                              \
  BEGINNING_FUNCTIONS(X, cu, _v2)                                                           \
  ENDING_FUNCTIONS(X, cu)

#define HOOKED_FUNCTIONS(X) RUNTIME_FUNCTIONS(X) DRIVER_FUNCTIONS(X)

/* The runtime's functions that the hooks only call. */
#define CALLED_FUNCTIONS(X)                                                   \
  X(cudaGetLastError, (void), ())                                             \
  X(cudaPeekAtLastError, (void), ())                                          \
  X(cudaGetDevice, (int* device), (device))                                   \
  X(cudaGetDeviceCount, (int* count), (count))                                \
  X(cudaDeviceGetMemPool, (cudaMemPool_t * pool, int device), (pool, device)) \
  X(cudaStreamIsCapturing, (cudaStream_t on, int* status), (on, status))      \
  X(cudaThreadExchangeStreamCaptureMode, (int* mode), (mode))

#endif
