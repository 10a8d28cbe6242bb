// A program that calls only CUDA to allocate, and looks at the pool from the side. Every case runs
// by each route, with and without VMMPOOL_POOL_MALLOC. Those named sim_* need the stand-in, and
// those named gpu_* a GPU.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudasim.h>

#include <cstring>
#include <thread>
#include <vector>

#include "check.h"

#define OK(call) CHECK((call) == cudaSuccess)
// CUDA gives each error twice: as the result, and as the thread's last error.
#define FAILS(call, error) \
  CHECK((call) == (error) && cudaGetLastError() == (error) && cudaGetLastError() == cudaSuccess)

#ifdef CUDA_API_PER_THREAD_DEFAULT_STREAM
constexpr bool per_thread = true;
#else
constexpr bool per_thread = false;
#endif

// Whether cudaMalloc's blocks are the pool's, and so in its statistics.
static const bool pooled = std::getenv("VMMPOOL_POOL_MALLOC");

static char* allocate(std::size_t bytes) {
  void* block = nullptr;
  OK(cudaMalloc(&block, bytes));
  CHECK(block_at(block).requested_bytes == (pooled ? bytes : 0));
  return static_cast<char*>(block);
}

static cudaStream_t new_stream() {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

static std::size_t free_bytes() {
  std::size_t free, total;
  OK(cudaMemGetInfo(&free, &total));
  return free;
}

static void limit(std::size_t bytes) { CHECK(POOL(pool_set_limit)(0, bytes) == POOL_SUCCESS); }

CASE(blocks_hold_their_bytes) {
  char* block = allocate(100);
  CUcontext current = nullptr;
  CHECK(DRIVER(cuCtxGetCurrent)(&current) == CUDA_SUCCESS && current);

  char back[6] = {};
  OK(cudaMemcpy(block, "bytes", 6, cudaMemcpyHostToDevice));
  OK(cudaMemcpy(back, block, 6, cudaMemcpyDeviceToHost));
  CHECK(std::strcmp(back, "bytes") == 0);
  OK(cudaFree(block));
  CHECK(stats().live_allocations == 0 && (stats().held_bytes > 0) == pooled);
  // CUDA would have freed it.
  CHECK(DRIVER(cuMemGetAddressRange_v2)(nullptr, nullptr, reinterpret_cast<CUdeviceptr>(block)) ==
        CUDA_SUCCESS);
}

CASE(a_free_waits_for_every_stream) {
  const cudaStream_t stream = new_stream();
  char* block = allocate(64 * MiB);
  OK(cudaMemsetAsync(block, 1, 64 * MiB, stream));
  OK(cudaFree(block));
  OK(cudaStreamQuery(stream));
}

CASE(the_async_pair_keeps_stream_order) {
  const cudaStream_t a = new_stream(), b = new_stream();
  limit(64 * MiB);
  // All get the same memory, so a wrong stream is a race.
  for (const cudaStream_t stream : {a, cudaStream_t{}, b, cudaStream_t{}, a}) {
    void* block;
    OK(cudaMallocAsync(&block, 64 * MiB, stream));
    CHECK(stream || (block_at(block).stream == 2) == per_thread);
    OK(cudaMemsetAsync(block, 1, 64 * MiB, stream));
    OK(cudaFreeAsync(block, stream));
  }
  CHECK(stats().total_allocations == 5 && stats().total_frees == 5);
}

CASE(sim_a_per_thread_free_is_on_that_stream) {
  void *first, *second;
  OK(cudaMallocAsync(&first, 64 * MiB, nullptr));
  OK(cudaMemsetAsync(first, 1, 64 * MiB, nullptr));
  OK(cudaFreeAsync(first, nullptr));
  OK(cudaMallocAsync(&second, 64 * MiB, nullptr));
  CHECK(first == second && stats().stream_waits == 0 && stats().host_stalls == 0);
}

CASE(either_free_takes_either_block) {
  void* block;
  OK(cudaMallocAsync(&block, MiB, nullptr));
  OK(cudaFree(block));
  OK(cudaFreeAsync(allocate(MiB), nullptr));
  CHECK(stats().total_frees == 1u + pooled);
}

CASE(null_and_zero_are_forwarded) {
  CUcontext current = nullptr;
  OK(cudaFree(nullptr));
  CHECK(DRIVER(cuCtxGetCurrent)(&current) == CUDA_SUCCESS && current);
  void* block = &current;
  OK(cudaMalloc(&block, 0));
  CHECK(!block);
  FAILS(cudaMalloc(nullptr, 1), cudaErrorInvalidValue);
  OK(cudaFree(allocate(1)));
}

CASE(foreign_pointers_are_forwarded) {
  char* ours = allocate(1024);
  void* managed;
  OK(cudaMallocManaged(&managed, MiB));
  OK(cudaFree(managed));
  FAILS(cudaFree(managed), cudaErrorInvalidValue);

  FAILS(cudaFree(ours + 512), cudaErrorInvalidValue);
  FAILS(cudaFreeAsync(ours + 512, nullptr), cudaErrorInvalidValue);
  OK(cudaFree(ours));
}

CASE(a_second_free_is_refused_and_harms_nothing) {
  char* block = allocate(4 * MiB);
  OK(cudaFree(block));
  FAILS(cudaFree(block), cudaErrorInvalidValue);
  FAILS(cudaFreeAsync(block, nullptr), cudaErrorInvalidValue);
  OK(cudaMemset(allocate(4 * MiB), 1, 4 * MiB));
  OK(cudaDeviceSynchronize());
}

CASE(out_of_memory_is_cudas_error) {
  limit(64 * MiB);
  void* block = &block;
  FAILS(cudaMalloc(&block, 65 * MiB), cudaErrorMemoryAllocation);
  CHECK(!block);
  FAILS(cudaMallocAsync(&block, SIZE_MAX, nullptr), cudaErrorMemoryAllocation);
  OK(cudaFree(allocate(64 * MiB)));
  OK(cudaGetLastError());
}

CASE(idle_bytes_count_as_free) {
  // A real driver takes some memory of its own along the way.
  const auto about = [](std::size_t a, std::size_t b) { return a - b + 32 * MiB <= 64 * MiB; };
  const std::size_t before = free_bytes();
  char* block = allocate(512 * MiB);
  CHECK(about(free_bytes(), before - 512 * MiB));
  OK(cudaFree(block));
  CHECK(about(free_bytes(), before));

  limit(256 * MiB);
  allocate(64 * MiB);
  CHECK(free_bytes() == 192 * MiB);
}

CASE(sim_all_that_is_said_to_be_free_can_be_had) {
  DRIVER(cudasim_set)("capacity", 1024 * MiB);
  OK(cudaFree(allocate(700 * MiB)));
  CHECK(free_bytes() == 1024 * MiB);
  allocate(free_bytes());
  CHECK(free_bytes() == 0);
}

CASE(a_device_reset_is_survived) {
  const std::size_t before = free_bytes();
  char* dead = allocate(512 * MiB);
  OK(cudaFree(allocate(512 * MiB)));
  OK(cudaDeviceReset());
  CHECK(stats().held_bytes == 0 && free_bytes() + 32 * MiB >= before);
  FAILS(cudaFree(dead), cudaErrorInvalidValue);

  char* block = allocate(64 * MiB);
  OK(cudaMemset(block, 1, 64 * MiB));
  OK(cudaFree(block));
  OK(cudaDeviceReset());
}

// The stand-in stops the program at an access that was not granted.
static void reach_device_0_from_1(void (*enable)()) {
  const auto allocate = [](std::size_t bytes) {
    void* block;
    OK(cudaMallocAsync(&block, bytes, nullptr));
    return block;
  };
  void* early = allocate(64 * MiB);
  OK(cudaSetDevice(1));
  allocate(1);
  enable();
  OK(cudaSetDevice(0));
  void* late = allocate(64 * MiB);
  OK(cudaSetDevice(1));
  for (void* block : {early, late}) {
    const auto address = reinterpret_cast<std::uint64_t>(block);
    CHECK(DRIVER(cudasim_write)(new_stream(), address, 64 * MiB) == 0);
    OK(cudaFree(block));
  }
}

CASE(sim_peer_access_reaches_the_pool) {
  reach_device_0_from_1([] {
    OK(cudaDeviceEnablePeerAccess(0, 0));
    FAILS(cudaDeviceEnablePeerAccess(0, 0), cudaErrorPeerAccessAlreadyEnabled);
  });
}

CASE(sim_a_memory_pools_peers_reach_the_pool) {
  reach_device_0_from_1([] {
    cudaMemPool_t pool;
    const cudaMemAccessDesc peer{{cudaMemLocationTypeDevice, 1}, cudaMemAccessFlagsProtReadWrite};
    OK(cudaDeviceGetMemPool(&pool, 0));
    OK(cudaMemPoolSetAccess(pool, &peer, 1));
  });
}

CASE(ipc_of_pooled_blocks_needs_the_fixed_kind) {
  allocate(MiB);
  char* block = allocate(MiB);
  cudaIpcMemHandle_t handle;
  if (!pooled || std::getenv("VMMPOOL_FIXED")) {
    OK(cudaIpcGetMemHandle(&handle, block));
  } else {
    FAILS(cudaIpcGetMemHandle(&handle, block), cudaErrorInvalidValue);
  }
}

// The stand-in has no allocation nodes, so there the call is only followed into the driver.
CASE(sim_a_captured_allocation_is_left_to_cuda) {
  const cudaStream_t stream = new_stream();
  void* captured;
  allocate(1);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  cudaMallocAsync(&captured, MiB, stream);
  CHECK(DRIVER(cudasim_calls)("cuMemAllocAsync") == 1 && stats().total_allocations == pooled);
}

CASE(gpu_a_graphs_allocation_can_be_freed_after_each_launch) {
  const cudaStream_t stream = new_stream();
  void* captured;
  cudaGraph_t graph;
  cudaGraphExec_t executable;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMallocAsync(&captured, MiB, stream));
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaGraphInstantiateWithFlags(&executable, graph, 0));
  for (int launch = 0; launch < 2; launch++) {
    OK(cudaGraphLaunch(executable, stream));
    OK(cudaFreeAsync(captured, stream));
  }
  OK(cudaStreamSynchronize(stream));
}

CASE(neither_success_nor_failure_harms_a_capture) {
  const cudaStream_t stream = new_stream(), other = new_stream();
  void* block;
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaMallocAsync(&block, MiB, other));
  OK(cudaFreeAsync(block, other));
  FAILS(cudaMallocAsync(&block, SIZE_MAX, other), cudaErrorMemoryAllocation);
  OK(cudaStreamEndCapture(stream, &graph));
  CHECK(stats().total_allocations == 1);
}

CASE(another_context_is_left_to_cuda) {
  char* ours = allocate(MiB);
  CUcontext context;
  using create = CUresult(CUcontext*, unsigned, CUdevice);
  CHECK(loaded<create>("libcuda.so.1", "cuCtxCreate_v2")(&context, 0, 0) == CUDA_SUCCESS);
  void* block;
  OK(cudaMalloc(&block, MiB));
  CHECK(block && block_at(block).id == 0);
  OK(cudaFree(block));
  OK(cudaFreeAsync(ours, new_stream()));
  CHECK(stats().live_allocations == 0);
}

CASE(sim_a_kernels_fault_comes_back_as_itself) {
  char* block = allocate(MiB);
  DRIVER(cudasim_sticky_error)(cudaErrorIllegalAddress);
  void* other;
  CHECK(cudaFree(block) == cudaErrorIllegalAddress);
  CHECK(cudaFreeAsync(block, nullptr) == cudaErrorIllegalAddress);
  CHECK(cudaMalloc(&other, MiB) == cudaErrorIllegalAddress);
}

CASE(threads_allocate_at_once) {
  std::vector<std::thread> threads;
  for (int i = 1; i <= 4; i++) {
    threads.emplace_back([i] {
      for (int round = 0; round < 50; round++) {
        char* block = allocate(i * MiB);
        OK(cudaMemsetAsync(block, i, i * MiB, nullptr));
        OK(round % 2 ? cudaFree(block) : cudaFreeAsync(block, nullptr));
      }
    });
  }
  for (auto& thread : threads) thread.join();
  CHECK(stats().total_frees == (pooled ? 200 : 0));
}

CASE(a_free_from_an_exit_handler_is_quiet) {
  static char* block;
  std::atexit([] { OK(cudaFree(block)); });
  block = allocate(MiB);
}

int main(int argc, char** argv) { return run_case(argc, argv); }
