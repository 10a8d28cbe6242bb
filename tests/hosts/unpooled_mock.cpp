// The allocation calls that the stand-in runtime lacks, with NVIDIA's own prototypes. Each takes
// the product of its numbers in bytes, so that an argument which a hook garbles shows.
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
