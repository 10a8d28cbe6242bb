// Calls that the pool does not serve can still have the memory that the program has freed.
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudasim.h>

#include "check.h"

constexpr cudaChannelFormatDesc format{8, 0, 0, 0, cudaChannelFormatKindUnsigned};

static std::size_t held() {
  cudasim_counts_t counts;
  DRIVER(cudasim_counts)(0, &counts);
  return counts.held_bytes;
}

// It leaves less than 512 MiB free, unless the freed block is released.
static void fill_the_device(bool keep) {
  void* block;
  DRIVER(cudasim_set)("capacity", 1024 * MiB);
  CHECK(cudaMalloc(&block, 400 * MiB) == cudaSuccess);
  CHECK(cudaMalloc(&block, 150 * MiB) == cudaSuccess);
  CHECK(keep || cudaFree(block) == cudaSuccess);
  CHECK(held() == 550 * MiB);
}

template <class Allocate>
static void takes_512_mib(Allocate allocate) {
  fill_the_device(false);
  CHECK(allocate() == cudaSuccess && cudaGetLastError() == cudaSuccess);
  CHECK(held() == 912 * MiB);
}

static void* block;
static std::size_t pitch;

CASE(pitched) {
  takes_512_mib([] { return cudaMallocPitch(&block, &pitch, MiB, 512); });
}

CASE(volume) {
  cudaPitchedPtr volume;
  takes_512_mib([&] { return cudaMalloc3D(&volume, {MiB, 32, 16}); });
}

CASE(array) {
  cudaArray_t array;
  takes_512_mib([&] { return cudaMallocArray(&array, &format, MiB, 32, 2); });
}

CASE(volume_array) {
  cudaArray_t array;
  takes_512_mib([&] { return cudaMalloc3DArray(&array, &format, {MiB, 8, 4}, 2); });
}

CASE(mipmapped_array) {
  cudaMipmappedArray_t array;
  takes_512_mib([&] { return cudaMallocMipmappedArray(&array, &format, {MiB, 4, 2}, 4, 2); });
}

CASE(cudas_own_pool) {
  takes_512_mib([] {
    cudaMemPool_t pool;
    CHECK(cudaDeviceGetMemPool(&pool, 0) == cudaSuccess);
    return cudaMallocFromPoolAsync(&block, 512 * MiB, pool, cudaStreamPerThread);
  });
}

static CUdeviceptr address;

CASE(the_drivers_asynchronous_memory) {
  takes_512_mib([] { return cudaError_t(cuMemAllocAsync(&address, 512 * MiB, nullptr)); });
}

CASE(the_drivers_managed_memory) {
  DRIVER(cudasim_set)("oversubscribe", 0);
  takes_512_mib(
      [] { return cudaError_t(cuMemAllocManaged(&address, 512 * MiB, CU_MEM_ATTACH_GLOBAL)); });
}

CASE(the_drivers_own_pool) {
  takes_512_mib([] {
    cudaMemPool_t pool;
    CHECK(cudaDeviceGetMemPool(&pool, 0) == cudaSuccess);
    return cudaError_t(cuMemAllocFromPoolAsync(&address, 512 * MiB, pool, CU_STREAM_PER_THREAD));
  });
}

CASE(a_larger_stack) {
  takes_512_mib([] { return cudaDeviceSetLimit(cudaLimitStackSize, 512 * MiB); });
}

CASE(a_graphs_allocation_nodes) {
  takes_512_mib(
      [] { return cudaGraphUpload(reinterpret_cast<cudaGraphExec_t>(512 * MiB), nullptr); });
}

CASE(one_that_fits_leaves_the_pool_alone) {
  fill_the_device(false);
  CHECK(cudaMallocPitch(&block, &pitch, MiB, 1) == cudaSuccess);
  CHECK(held() == 551 * MiB);
}

CASE(a_full_device_is_still_cudas_error) {
  fill_the_device(true);
  CHECK(cudaMallocPitch(&block, &pitch, MiB, 512) == cudaErrorMemoryAllocation);
  CHECK(cudaGetLastError() == cudaErrorMemoryAllocation);
}

int main(int argc, char** argv) { return run_case(argc, argv); }
