/* CUDA's allocation functions on the library, and the others that must know of it. */
#include "hooks.h"

#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <string.h>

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

/* A failure that the program is not to see stays as the last error only if it has replaced an
 * `earlier` one, which must not go unnoticed. */
static void take_back_failure(cudaError_t earlier) {
  if (earlier == cudaSuccess) REAL(cudaGetLastError)();
}

/* The wait inside CUDA's own free spares the captures that a synchronization would invalidate. */
static cudaError_t free_a_spare(void) {
  void* spare;
  cudaError_t earlier = REAL(cudaPeekAtLastError)(), error = REAL(cudaMalloc)(&spare, 1);
  if (error == cudaErrorMemoryAllocation) {
    /* Managed memory needs no room on the device until it is used. */
    take_back_failure(earlier);
    error = REAL(cudaMallocManaged)(&spare, 1, cudaMemAttachGlobal);
  }
  return error == cudaSuccess ? REAL(cudaFree)(spare) : error;
}

static bool wait_in_any_capture_mode(void) {
  /* The spare may itself come to a hook of the driver's, and find no room. */
  static _Thread_local bool is_waiting;
  int mode = cudaStreamCaptureModeRelaxed;
  if (is_waiting || REAL(cudaThreadExchangeStreamCaptureMode)(&mode) != cudaSuccess) return false;
  is_waiting = true;
  cudaError_t error = free_a_spare();
  is_waiting = false;
  REAL(cudaThreadExchangeStreamCaptureMode)(&mode);
  return error == cudaSuccess;
}

static void make_room_on(int device) {
  POOL(pool_replacement_finish_frees)(wait_in_any_capture_mode);
  POOL(pool_replacement_make_room)(device);
}

/* Without the replacement, a call that has run out of memory would have had what the program has
 * freed. */
#define WITH_ROOM(call, make_room)                                    \
  ({                                                                  \
    cudaError_t first = (call);                                       \
    first == cudaErrorMemoryAllocation ? (make_room, (call)) : first; \
  })
#define IN_RUNTIME_WITH_ROOM(call)                                               \
  ({                                                                             \
    cudaError_t earlier = REAL(cudaPeekAtLastError)();                           \
    WITH_ROOM(call, (make_room_on(CURRENT_DEVICE), take_back_failure(earlier))); \
  })
#define IN_DRIVER_WITH_ROOM(call, device) WITH_ROOM(call, make_room_on(device))

#define RETRY(name, parameters, arguments) \
  cudaError_t HOOK(name) parameters { return IN_RUNTIME_WITH_ROOM(REAL(name) arguments); }
UNPOOLED_FUNCTIONS(RETRY)

#define RETRY_IN_DRIVER(name, parameters, arguments)                  \
  cudaError_t HOOK(name) parameters {                                 \
    return IN_DRIVER_WITH_ROOM(REAL(name) arguments, CURRENT_DEVICE); \
  }
UNPOOLED_DRIVER_FUNCTIONS(RETRY_IN_DRIVER)

cudaError_t HOOK(cuMemCreate)(void* out, size_t size, const CUmemAllocationProp* where,
                              unsigned long long flags) {
  return IN_DRIVER_WITH_ROOM(REAL(cuMemCreate)(out, size, where, flags), where->location_id);
}

static cudaError_t real_malloc(void** out, size_t size, cudaStream_t stream, bool sync) {
  return IN_RUNTIME_WITH_ROOM(sync ? REAL(cudaMalloc)(out, size)
                                   : REAL(cudaMallocAsync)(out, size, stream));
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
  pool_status status = POOL(pool_replacement_malloc)(out, size, stream, !sync);
  if (status == POOL_ERROR_OUT_OF_MEMORY &&
      POOL(pool_replacement_finish_frees)(wait_in_any_capture_mode)) {
    status = POOL(pool_replacement_malloc)(out, size, stream, !sync);
  }
  switch (status) {
    case POOL_SUCCESS:
      return cudaSuccess;
    case LEFT_TO_CUDA:
      return real_malloc(out, size, stream, sync);
    case POOL_ERROR_OUT_OF_MEMORY: {
      if (POOL(pool_replacement_room_under_limit)() != UINT64_MAX)
        return fail(cudaErrorMemoryAllocation);
      /* CUDA may have room for what does not fill a page. The last word must not harm a capture. */
      int mode = cudaStreamCaptureModeRelaxed;
      REAL(cudaThreadExchangeStreamCaptureMode)(&mode);
      cudaError_t error = real_malloc(out, size, stream, sync);
      REAL(cudaThreadExchangeStreamCaptureMode)(&mode);
      return error;
    }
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

static cudaError_t wait_as_a_free_does(void) {
  cudaError_t earlier = REAL(cudaPeekAtLastError)(), error = free_a_spare();
  if (error != cudaErrorMemoryAllocation) return error;
  take_back_failure(earlier);
  return REAL(cudaDeviceSynchronize)();
}

/* A free may be a thread's first call, and CUDA's then gives the thread a context. */
static void enter_runtime(void) {
  int capture;
  REAL(cudaStreamIsCapturing)(cudaStreamPerThread, &capture);
}

cudaError_t HOOK(cudaFree)(void* ptr) {
  if (ptr) enter_runtime();
  pool_status status = POOL(pool_replacement_free)(ptr, false);
  if (status == NEEDS_WAIT) {
    cudaError_t error = wait_as_a_free_does();
    if (error != cudaSuccess) return error;
    status = POOL(pool_replacement_free)(ptr, true);
  }
  switch (status) {
    case POOL_SUCCESS:
      return cudaSuccess;
    case LEFT_TO_CUDA:
    case POOL_ERROR_FORKED:
      return REAL(cudaFree)(ptr);
    case POOL_ERROR_INVALID_POINTER:
      return fail(cudaErrorInvalidValue);
    default:
      return failed_free("cudaFree", REAL(cudaDeviceSynchronize)());
  }
}

cudaError_t HOOK(cudaFreeAsync)(void* ptr, cudaStream_t stream) {
  int capture;
  if (ptr) enter_runtime();
  switch (POOL(pool_replacement_free_async)(ptr, stream)) {
    case POOL_SUCCESS:
      return cudaSuccess;
    case LEFT_TO_CUDA:
    case POOL_ERROR_FORKED:
      return REAL(cudaFreeAsync)(ptr, stream);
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

/* All zeros if the address is in no live block of the pool. */
static pool_block_info_t block_at(void* ptr) {
  pool_block_info_t block;
  return POOL(pool_query)(ptr, &block, sizeof block) == POOL_SUCCESS ? block
                                                                     : (pool_block_info_t){0};
}

/* The driver frees what the runtime has allocated, but knows no block. The cache needs no hook
 * here, since it notices a free by itself. */
cudaError_t HOOK(cuMemFree_v2)(void* ptr) {
  return block_at(ptr).id ? HOOK(cudaFree)(ptr) : REAL(cuMemFree_v2)(ptr);
}

cudaError_t HOOK(cuMemFreeAsync)(void* ptr, cudaStream_t stream) {
  return (block_at(ptr).id ? HOOK(cudaFreeAsync) : REAL(cuMemFreeAsync))(ptr, stream);
}

cudaError_t HOOK(cuMemFreeAsync_ptsz)(void* ptr, cudaStream_t stream) {
  return HOOK(cuMemFreeAsync)(ptr, stream ? stream : cudaStreamPerThread);
}

/* Programs size their work by this, and may leave the allocation to a library that the hooks miss.
 * So idle memory is released, and not merely counted. */
static cudaError_t free_and_total(__typeof__(REAL(cudaMemGetInfo))* real, size_t* free_bytes,
                                  size_t* total_bytes) {
  POOL(pool_replacement_release_idle)();
  cudaError_t error = real(free_bytes, total_bytes);
  uint64_t room = POOL(pool_replacement_room_under_limit)();
  if (error == cudaSuccess && free_bytes && *free_bytes > room) *free_bytes = room;
  return error;
}

cudaError_t HOOK(cudaMemGetInfo)(size_t* free_bytes, size_t* total_bytes) {
  return free_and_total(REAL(cudaMemGetInfo), free_bytes, total_bytes);
}

cudaError_t HOOK(cuMemGetInfo_v2)(size_t* free_bytes, size_t* total_bytes) {
  return free_and_total(REAL(cuMemGetInfo_v2), free_bytes, total_bytes);
}

#define WAIT(name, parameters, arguments)                            \
  cudaError_t HOOK(name) parameters {                                \
    cudaError_t error = REAL(name) arguments;                        \
    if (error == cudaSuccess) POOL(pool_replacement_synchronized)(); \
    return error;                                                    \
  }
WAITING_FUNCTIONS(WAIT)

/* CUDA cannot be asked whether a capture is open, and the wait in a cached free would break one. */
static void note_capture(const char* call, cudaStream_t stream, bool begins) {
  if (!stream && strstr(call, "_ptsz")) stream = cudaStreamPerThread;
  POOL(pool_replacement_note_capture)(stream, begins);
}

#define BEGIN(name, parameters, arguments)                    \
  cudaError_t HOOK(name) parameters {                         \
    note_capture(#name, on, true);                            \
    cudaError_t error = REAL(name) arguments;                 \
    if (error != cudaSuccess) note_capture(#name, on, false); \
    return error;                                             \
  }
BEGINNING_FUNCTIONS(BEGIN, cuda, )
BEGINNING_FUNCTIONS(BEGIN, cu, _v2)

#define END(name, parameters, arguments)      \
  cudaError_t HOOK(name) parameters {         \
    cudaError_t error = REAL(name) arguments; \
    note_capture(#name, on, false);           \
    return error;                             \
  }
ENDING_FUNCTIONS(END, cuda)
ENDING_FUNCTIONS(END, cu)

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

static atomic_bool has_own_pool;

/* A pool that the program has made may be exportable, bounded or elsewhere, which blocks are not.
 * `error` is that of the call which chose it. */
static cudaError_t chose_own_pool(cudaError_t error) {
  if (error == cudaSuccess) {
    has_own_pool = true;
    POOL(pool_replacement_leave_async_to_cuda)();
  }
  return error;
}

cudaError_t HOOK(cudaDeviceSetMemPool)(int device, cudaMemPool_t pool) {
  cudaMemPool_t before;
  bool is_same = REAL(cudaDeviceGetMemPool)(&before, device) == cudaSuccess && before == pool;
  cudaError_t error = REAL(cudaDeviceSetMemPool)(device, pool);
  return is_same ? error : chose_own_pool(error);
}

cudaError_t HOOK(cuDeviceSetMemPool)(int device, cudaMemPool_t pool) {
  return chose_own_pool(REAL(cuDeviceSetMemPool)(device, pool));
}

cudaError_t HOOK(cudaMemSetMemPool)(void* where, int type, cudaMemPool_t pool) {
  return chose_own_pool(REAL(cudaMemSetMemPool)(where, type, pool));
}

cudaError_t HOOK(cuMemSetMemPool)(void* where, int type, cudaMemPool_t pool) {
  return chose_own_pool(REAL(cuMemSetMemPool)(where, type, pool));
}

/* The device whose cudaMallocAsync would draw on this pool of CUDA's, or -1. The current one is
 * asked first, since a question about another may start its context. */
static int device_of(cudaMemPool_t pool) {
  int first = 0, count = 0;
  REAL(cudaGetDevice)(&first);
  REAL(cudaGetDeviceCount)(&count);
  for (int i = 0; i < count; i++) {
    cudaMemPool_t current;
    int device = (first + i) % count;
    if (REAL(cudaDeviceGetMemPool)(&current, device) == cudaSuccess && current == pool)
      return device;
  }
  return -1;
}

/* The device on which the library stands in for this pool, after a call on it that gave `error`; or
 * -1. */
static int replaced_on(cudaMemPool_t pool, cudaError_t error) {
  return error == cudaSuccess && !has_own_pool ? device_of(pool) : -1;
}

cudaError_t HOOK(cudaMemPoolGetAttribute)(cudaMemPool_t pool, int which, void* value) {
  pool_stats_t stats;
  cudaError_t error = REAL(cudaMemPoolGetAttribute)(pool, which, value);
  int device = replaced_on(pool, error);
  if (device < 0 || POOL(pool_stats)(device, &stats, sizeof stats) != POOL_SUCCESS) return error;
  uint64_t* bytes = value;
  if (which == cudaMemPoolAttrReservedMemCurrent) *bytes += stats.held_bytes;
  if (which == cudaMemPoolAttrReservedMemHigh) *bytes += stats.peak_held_bytes;
  if (which == cudaMemPoolAttrUsedMemCurrent) *bytes += stats.requested_bytes;
  if (which == cudaMemPoolAttrUsedMemHigh) *bytes += stats.peak_requested_bytes;
  return error;
}

cudaError_t HOOK(cudaMemPoolSetAttribute)(cudaMemPool_t pool, int which, void* value) {
  cudaError_t error = REAL(cudaMemPoolSetAttribute)(pool, which, value);
  int device = replaced_on(pool, error);
  if (device < 0) return error;
  if (which == cudaMemPoolAttrReleaseThreshold) {
    POOL(pool_replacement_set_threshold)(device, *(uint64_t*)value);
  } else if (which == cudaMemPoolAttrReservedMemHigh || which == cudaMemPoolAttrUsedMemHigh) {
    POOL(pool_reset_peaks)(device);
  }
  return error;
}

cudaError_t HOOK(cudaMemPoolTrimTo)(cudaMemPool_t pool, size_t keep) {
  cudaError_t error = REAL(cudaMemPoolTrimTo)(pool, keep);
  int device = replaced_on(pool, error);
  if (device >= 0 && POOL(pool_trim)(device, keep) != POOL_SUCCESS) explain("cudaMemPoolTrimTo");
  return error;
}

/* This is how a program opens its cudaMallocAsync memory to peers. */
static cudaError_t set_access(__typeof__(REAL(cudaMemPoolSetAccess))* real, cudaMemPool_t pool,
                              const cudaMemAccessDesc* peers, size_t count) {
  cudaError_t error = real(pool, peers, count);
  int owner = error == cudaSuccess ? device_of(pool) : -1;
  for (size_t i = 0; owner >= 0 && error == cudaSuccess && i < count; i++) {
    if (peers[i].location_type == cudaMemLocationTypeDevice && peers[i].location_id != owner &&
        peers[i].flags != cudaMemAccessFlagsProtNone) {
      error = enable_peer("cudaMemPoolSetAccess", owner, peers[i].location_id);
    }
  }
  return error;
}

cudaError_t HOOK(cudaMemPoolSetAccess)(cudaMemPool_t pool, const cudaMemAccessDesc* peers,
                                       size_t count) {
  return set_access(REAL(cudaMemPoolSetAccess), pool, peers, count);
}

cudaError_t HOOK(cuMemPoolSetAccess)(cudaMemPool_t pool, const cudaMemAccessDesc* peers,
                                     size_t count) {
  return set_access(REAL(cuMemPoolSetAccess), pool, peers, count);
}

/* Pages outlive a reset, and a program that resets expects its memory back at once, but for the
 * live blocks of cudaMallocAsync. */
cudaError_t HOOK(cudaDeviceReset)(void) {
  enum { NOT_CALLED = -1 };
  int device;
  cudaError_t error = NOT_CALLED;
  pool_status status =
      REAL(cudaGetDevice)(&device) == cudaSuccess
          ? POOL(pool_replacement_reset_device)(device, REAL(cudaDeviceReset), &error)
          : POOL_SUCCESS;
  if (error == NOT_CALLED) return REAL(cudaDeviceReset)();
  if (error != cudaSuccess || status == POOL_SUCCESS) return error;
  explain("cudaDeviceReset has lost the blocks of cudaMallocAsync");
  return fail(cudaErrorInvalidValue);
}

cudaError_t HOOK(cudaIpcGetMemHandle)(void* handle, void* ptr) {
  pool_block_info_t block = block_at(ptr);
  if (!block.id || block.kind == POOL_KIND_FIXED) return REAL(cudaIpcGetMemHandle)(handle, ptr);
  /* CUDA is not asked: for a block inside a slab it would give the handle of the whole slab. */
  fprintf(stderr,
          "vmmpool: cudaIpcGetMemHandle: %p is pooled memory, which CUDA cannot share. "
          "Take it from cudaMalloc, with VMMPOOL_POOL_MALLOC unset, or set VMMPOOL_FIXED=1.\n",
          ptr);
  return fail(cudaErrorInvalidValue);
}
