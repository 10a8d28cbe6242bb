// Calls that the stand-in runtime lacks, with NVIDIA's own prototypes. Each allocation takes
// the product of its numbers in bytes, so that an argument which a hook garbles shows.
#include <cuda.h>
#include <cuda_runtime_api.h>

#include "check.h"

// Found by handle, which no hook catches.
static cudaError_t take(void* out, std::size_t bytes) {
  const auto allocate = loaded<decltype(cudaMalloc)>("libcudart.so.13", "cudaMalloc");
  return allocate(static_cast<void**>(out), bytes);
}

static std::size_t volume(cudaExtent extent) { return extent.width * extent.height * extent.depth; }

cudaError_t cudaMallocPitch(void** out, size_t* pitch, size_t width, size_t height) {
  *pitch = width;
  return take(out, width * height);
}

cudaError_t cudaMalloc3D(cudaPitchedPtr* out, cudaExtent extent) {
  return take(&out->ptr, volume(extent));
}

cudaError_t cudaMallocArray(cudaArray_t* out, const cudaChannelFormatDesc* format, size_t width,
                            size_t height, unsigned flags) {
  return take(out, format->x * width * height * flags);
}

cudaError_t cudaMalloc3DArray(cudaArray_t* out, const cudaChannelFormatDesc* format,
                              cudaExtent extent, unsigned flags) {
  return take(out, format->x * volume(extent) * flags);
}

cudaError_t cudaMallocMipmappedArray(cudaMipmappedArray_t* out, const cudaChannelFormatDesc* format,
                                     cudaExtent extent, unsigned levels, unsigned flags) {
  return take(out, format->x * volume(extent) * levels * flags);
}

cudaError_t cudaMallocFromPoolAsync(void** out, size_t size, cudaMemPool_t pool,
                                    cudaStream_t stream) {
  CHECK(pool && stream == cudaStreamPerThread);
  return take(out, size);
}

cudaError_t cudaDeviceSetLimit(cudaLimit, size_t bytes) {
  void* unused;
  return take(&unused, bytes);
}

cudaError_t cudaGraphUpload(cudaGraphExec_t bytes, cudaStream_t) {
  void* unused;
  return take(&unused, reinterpret_cast<std::size_t>(bytes));
}

// Only device 0's default pool is asked about.
static CUmemoryPool drivers_pool() {
  CUmemoryPool pool;
  CHECK(DRIVER(cuDeviceGetMemPool)(&pool, 0) == CUDA_SUCCESS);
  return pool;
}

cudaError_t cudaMemPoolGetAttribute(cudaMemPool_t, cudaMemPoolAttr which, void* value) {
  return cudaError_t(
      DRIVER(cuMemPoolGetAttribute)(drivers_pool(), CUmemPool_attribute(which), value));
}

cudaError_t cudaMemPoolSetAttribute(cudaMemPool_t, cudaMemPoolAttr which, void* value) {
  return cudaError_t(
      DRIVER(cuMemPoolSetAttribute)(drivers_pool(), CUmemPool_attribute(which), value));
}

cudaError_t cudaMemPoolTrimTo(cudaMemPool_t, size_t) { return cudaSuccess; }

cudaError_t cudaDeviceSetMemPool(int, cudaMemPool_t) { return cudaSuccess; }

cudaError_t cudaMemSetMemPool(cudaMemLocation*, cudaMemAllocationType, cudaMemPool_t) {
  return cudaSuccess;
}

CUresult cuDeviceSetMemPool(CUdevice, CUmemoryPool) { return CUDA_SUCCESS; }

CUresult cuMemSetMemPool(CUmemLocation*, CUmemAllocationType, CUmemoryPool) { return CUDA_SUCCESS; }

CUresult cuMemPoolSetAccess(CUmemoryPool, const CUmemAccessDesc*, size_t) { return CUDA_SUCCESS; }

CUresult cuMemAllocFromPoolAsync(CUdeviceptr* out, size_t size, CUmemoryPool pool,
                                 CUstream stream) {
  CHECK(pool && stream == CU_STREAM_PER_THREAD);
  return DRIVER(cuMemAlloc_v2)(out, size);
}
