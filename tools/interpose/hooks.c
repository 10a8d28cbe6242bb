/* The CUDA runtime's allocation functions on the pool, and the few others that must know of it. */
#include "hooks.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>

/* More than any device has. */
#define TOO_MANY_BYTES ((size_t)1 << 50)

/* Fails with cudaErrorMemoryAllocation or cudaErrorInvalidValue. Programs also read the error from
 * cudaGetLastError, which only the runtime can set, so it gets a request that fails that way. */
static cudaError_t fail(cudaError_t error) {
  void* unused;
  int mode = cudaStreamCaptureModeRelaxed; /* Another thread may be capturing. */
  if (REAL(cudaThreadExchangeStreamCaptureMode)(&mode) == cudaSuccess) {
    REAL(cudaMalloc)(error == cudaErrorMemoryAllocation ? &unused : NULL, TOO_MANY_BYTES);
    REAL(cudaThreadExchangeStreamCaptureMode)(&mode);
  }
  return error;
}

/* For a failure whose cause a CUDA error code cannot convey. */
static void explain(const char* call) {
  fprintf(stderr, "vmmpool: %s: %s\n", call, POOL(pool_last_error)());
}

/* The address is 0 for NULL, which programs free to start CUDA, and for a foreign pointer. The id
 * is 0 for idle memory too: CUDA must not see a second free, or it might free one of our slabs. */
static pool_block_info_t block_at(const void* ptr) {
  pool_block_info_t block = {0};
  POOL(pool_query)(ptr, &block, sizeof block);
  return block;
}

static cudaError_t real_malloc(void** out, size_t size, cudaStream_t stream, bool sync) {
  return sync ? REAL(cudaMalloc)(out, size) : REAL(cudaMallocAsync)(out, size, stream);
}

/* The pool cannot serve here, say in a context that is not primary. CUDA either can, or has its
 * own error for it. */
static cudaError_t leave_to_cuda(void** out, size_t size, cudaStream_t stream, bool sync) {
  static atomic_flag said = ATOMIC_FLAG_INIT;
  cudaError_t error = real_malloc(out, size, stream, sync);
  if (error == cudaSuccess && !atomic_flag_test_and_set(&said)) {
    explain("an allocation was left to CUDA");
  }
  return error;
}

static cudaError_t allocate(void** out, size_t size, cudaStream_t stream, bool sync) {
  /* The probe also starts the runtime and makes its context current, as the real call would. */
  int capture = cudaStreamCaptureStatusNone;
  if (!out || size == 0 ||
      REAL(cudaStreamIsCapturing)(sync ? cudaStreamPerThread : stream, &capture) != cudaSuccess) {
    return real_malloc(out, size, stream, sync);
  }
  /* A captured allocation is a graph node: each launch allocates, and the program may free after
   * each. A block is allocated once. */
  if (!sync && capture != cudaStreamCaptureStatusNone) {
    return real_malloc(out, size, stream, sync);
  }

  vmmpool_announce();
  const pool_options_t options = {.flags = sync ? POOL_FLAG_SYNC : 0};
  switch (POOL(pool_malloc_ex)(out, size, stream, &options, sizeof options)) {
    case POOL_SUCCESS:
      return cudaSuccess;
    case POOL_ERROR_OUT_OF_MEMORY:
      return fail(cudaErrorMemoryAllocation);
    case POOL_ERROR_INVALID_SETTING:
      explain(sync ? "cudaMalloc" : "cudaMallocAsync");
      return fail(cudaErrorInvalidValue);
    default:
      return leave_to_cuda(out, size, stream, sync);
  }
}

cudaError_t HOOK(cudaMalloc)(void** out, size_t size) { return allocate(out, size, NULL, true); }

cudaError_t HOOK(cudaMallocAsync)(void** out, size_t size, cudaStream_t stream) {
  return allocate(out, size, stream, false);
}

cudaError_t HOOK(cudaMallocAsync_ptsz)(void** out, size_t size, cudaStream_t stream) {
  return allocate(out, size, stream ? stream : cudaStreamPerThread, false);
}

/* A free is where many programs first hear of a kernel's fault. `cause` is the runtime's word. */
static cudaError_t failed_free(const char* call, cudaError_t cause) {
  if (cause != cudaSuccess) return cause;
  explain(call);
  return cudaErrorUnknown;
}

static void* free_or_explain(void* ptr) {
  if (POOL(pool_free_sync)(ptr) == POOL_SUCCESS) return NULL;
  explain("cudaFree");
  return ptr;
}

/* The pool cannot wait for a context that is not primary, and so refuses to free under one. CUDA
 * waits for it here, and the free is made from a new thread, which has no context. */
static cudaError_t free_under_another_context(void* ptr) {
  pthread_t thread;
  cudaError_t error = REAL(cudaDeviceSynchronize)();
  if (error != cudaSuccess) return error;
  if (pthread_create(&thread, NULL, free_or_explain, ptr) == 0) pthread_join(thread, &ptr);
  return ptr ? cudaErrorUnknown : cudaSuccess;
}

cudaError_t HOOK(cudaFree)(void* ptr) {
  if (!block_at(ptr).address) return REAL(cudaFree)(ptr);
  switch (POOL(pool_free_sync)(ptr)) {
    case POOL_SUCCESS:
      return cudaSuccess;
    case POOL_ERROR_INVALID_POINTER:
      return fail(cudaErrorInvalidValue);
    case POOL_ERROR_INVALID_CONTEXT:
      return free_under_another_context(ptr);
    default:
      return failed_free("cudaFree", REAL(cudaDeviceSynchronize)());
  }
}

cudaError_t HOOK(cudaFreeAsync)(void* ptr, cudaStream_t stream) {
  if (!block_at(ptr).address) return REAL(cudaFreeAsync)(ptr, stream);
  int capture;
  switch (POOL(pool_free)(ptr, stream)) {
    case POOL_SUCCESS:
      return cudaSuccess;
    case POOL_ERROR_INVALID_POINTER:
      return fail(cudaErrorInvalidValue);
    case POOL_ERROR_INVALID_CONTEXT: {
      /* The pool cannot fence that stream, so the host waits for it. */
      cudaError_t error = REAL(cudaStreamSynchronize)(stream);
      return error == cudaSuccess ? HOOK(cudaFree)(ptr) : error;
    }
    default:
      return failed_free("cudaFreeAsync", REAL(cudaStreamIsCapturing)(stream, &capture));
  }
}

cudaError_t HOOK(cudaFreeAsync_ptsz)(void* ptr, cudaStream_t stream) {
  return HOOK(cudaFreeAsync)(ptr, stream ? stream : cudaStreamPerThread);
}

static bool current_stats(int* device, pool_stats_t* stats) {
  return REAL(cudaGetDevice)(device) == cudaSuccess &&
         POOL(pool_stats)(*device, stats, sizeof *stats) == POOL_SUCCESS;
}

/* Programs size their work by this, so "free" is what a cudaMalloc could get. */
cudaError_t HOOK(cudaMemGetInfo)(size_t* free_bytes, size_t* total_bytes) {
  int device;
  pool_stats_t stats;
  cudaError_t error = REAL(cudaMemGetInfo)(free_bytes, total_bytes);
  if (error != cudaSuccess || !free_bytes || !current_stats(&device, &stats)) return error;

  uint64_t busy = stats.held_bytes - stats.free_bytes;
  uint64_t under_limit = stats.limit_bytes > busy ? stats.limit_bytes - busy : 0;
  *free_bytes += stats.free_bytes;
  if (*free_bytes > under_limit) *free_bytes = under_limit;
  return cudaSuccess;
}

/* Whether the current device got some of the pool's memory back. */
static bool make_room(void) {
  int device;
  pool_stats_t before, after;
  return current_stats(&device, &before) && POOL(pool_trim)(device, 0) == POOL_SUCCESS &&
         current_stats(&device, &after) && after.held_bytes < before.held_bytes;
}

/* Without the pool these would have had the memory that the program has freed. */
#define RETRY(name, parameters, arguments)                                \
  cudaError_t HOOK(name) parameters {                                     \
    cudaError_t error = REAL(name) arguments;                             \
    if (error != cudaErrorMemoryAllocation || !make_room()) return error; \
    REAL(cudaGetLastError)();                                             \
    return REAL(name) arguments;                                          \
  }
UNPOOLED_FUNCTIONS(RETRY)

static cudaError_t enable_peer(const char* call, int device, int peer) {
  pool_status status = POOL(pool_enable_peer)(device, peer);
  /* In a context that is not primary, the memory is CUDA's own. */
  if (status == POOL_SUCCESS || status == POOL_ERROR_INVALID_CONTEXT) return cudaSuccess;
  explain(call);
  return fail(status == POOL_ERROR_OUT_OF_MEMORY ? cudaErrorMemoryAllocation
                                                 : cudaErrorInvalidValue);
}

cudaError_t HOOK(cudaDeviceEnablePeerAccess)(int owner, unsigned flags) {
  int current;
  cudaError_t error = REAL(cudaDeviceEnablePeerAccess)(owner, flags);
  /* A library may have enabled it behind our back, and callers take that error for success. */
  if (error != cudaSuccess && error != cudaErrorPeerAccessAlreadyEnabled) return error;
  if (REAL(cudaGetDevice)(&current) != cudaSuccess) return error;
  cudaError_t ours = enable_peer("cudaDeviceEnablePeerAccess", owner, current);
  return ours == cudaSuccess ? error : ours;
}

/* The device whose cudaMallocAsync would draw on this pool of CUDA's, or -1. */
static int device_of(cudaMemPool_t pool) {
  int count = 0;
  REAL(cudaGetDeviceCount)(&count);
  for (int device = 0; device < count; device++) {
    cudaMemPool_t current;
    if (REAL(cudaDeviceGetMemPool)(&current, device) == cudaSuccess && current == pool) {
      return device;
    }
  }
  return -1;
}

/* This is how a program opens its cudaMallocAsync memory to peers. */
cudaError_t HOOK(cudaMemPoolSetAccess)(cudaMemPool_t pool, const cudaMemAccessDesc* peers,
                                       size_t count) {
  cudaError_t error = REAL(cudaMemPoolSetAccess)(pool, peers, count);
  int owner = error == cudaSuccess ? device_of(pool) : -1;
  for (size_t i = 0; owner >= 0 && error == cudaSuccess && i < count; i++) {
    if (peers[i].location_type == cudaMemLocationTypeDevice && peers[i].location_id != owner &&
        peers[i].flags != cudaMemAccessFlagsProtNone) {
      error = enable_peer("cudaMemPoolSetAccess", owner, peers[i].location_id);
    }
  }
  return error;
}

/* Pages outlive a reset, and a program that resets expects its memory back at once. */
cudaError_t HOOK(cudaDeviceReset)(void) {
  int device;
  pool_stats_t stats;
  bool holds = current_stats(&device, &stats) && stats.held_bytes > 0;
  cudaError_t error = REAL(cudaDeviceReset)();
  if (holds && POOL(pool_trim)(device, 0) != POOL_SUCCESS) explain("cudaDeviceReset");
  return error;
}

cudaError_t HOOK(cudaIpcGetMemHandle)(void* handle, void* ptr) {
  pool_block_info_t block = block_at(ptr);
  if (!block.id || block.kind == POOL_KIND_FIXED) {
    return REAL(cudaIpcGetMemHandle)(handle, ptr);
  }
  /* CUDA is not asked: for a block inside a slab it would give the handle of the whole slab. */
  fprintf(stderr,
          "vmmpool: cudaIpcGetMemHandle: %p is pooled memory, which CUDA cannot share. "
          "Run the program with VMMPOOL_FIXED=1.\n",
          ptr);
  return fail(cudaErrorInvalidValue);
}
