// Allocation, copies and sharing.
#include <cudasim.h>

#include <cstring>

#include "runtime.h"

using namespace runtime;

namespace {

CUdeviceptr* out_address(void** pointer) { return reinterpret_cast<CUdeviceptr*>(pointer); }

// The runtime serves size 0, which the driver refuses.
template <class Allocate>
cudaError_t allocate(void** pointer, size_t size, Allocate from_driver) {
  TRY(enter());
  if (!pointer) return report(cudaErrorInvalidValue);
  *pointer = nullptr;
  return size ? report(from_driver()) : cudaSuccess;
}

// The runtime answers a pointer that no allocation starts at with an error, where the strict
// driver would stop the program. Mapped handles are no allocation.
bool starts_allocation(const void* pointer) {
  CUdeviceptr base;
  size_t size;
  CUmemGenericAllocationHandle handle;
  if (cuMemGetAddressRange(&base, &size, address(pointer)) || base != address(pointer)) return false;
  if (cuMemRetainAllocationHandle(&handle, const_cast<void*>(pointer))) return true;
  cuMemRelease(handle);
  return false;
}

CUresult free_async(void* pointer, cudaStream_t stream) {
  if (!pointer) return CUDA_SUCCESS;
  return starts_allocation(pointer) ? cuMemFreeAsync(address(pointer), stream) : CUDA_ERROR_INVALID_VALUE;
}

CUresult copy(void* to, const void* from, size_t size, cudaStream_t stream) {
  return size ? cuMemcpyAsync(address(to), address(from), size, stream) : CUDA_SUCCESS;
}

CUresult fill(void* to, int value, size_t size, cudaStream_t stream) {
  return size ? cuMemsetD8Async(address(to), static_cast<unsigned char>(value), size, stream) : CUDA_SUCCESS;
}

}  // namespace

extern "C" {

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) { FORWARD(cuMemGetInfo(free, total)); }

cudaError_t cudaMalloc(void** pointer, size_t size) {
  return allocate(pointer, size, [&] { return cuMemAlloc(out_address(pointer), size); });
}

cudaError_t cudaMallocManaged(void** pointer, size_t size, unsigned flags) {
  return allocate(pointer, size, [&] { return cuMemAllocManaged(out_address(pointer), size, flags); });
}

cudaError_t cudaMallocAsync(void** pointer, size_t size, cudaStream_t stream) {
  return allocate(pointer, size, [&] { return cuMemAllocAsync(out_address(pointer), size, stream); });
}

cudaError_t cudaMallocAsync_ptsz(void** pointer, size_t size, cudaStream_t stream) {
  return cudaMallocAsync(pointer, size, per_thread(stream));
}

cudaError_t cudaFree(void* pointer) {
  TRY(enter());
  if (!pointer) return cudaSuccess;
  TRY(cudasim_wait_device());
  return report(starts_allocation(pointer) ? cuMemFree(address(pointer)) : CUDA_ERROR_INVALID_VALUE);
}

ON_STREAM(cudaFreeAsync, (void* pointer, cudaStream_t stream), free_async(pointer, stream))

// The driver has no pool objects, so a handle only names its device and a grant is only checked.
cudaError_t cudaDeviceGetMemPool(cudaMemPool_t* pool, int device) {
  return report(primary(device, reinterpret_cast<CUcontext*>(pool)));
}

cudaError_t cudaMemPoolSetAccess(cudaMemPool_t pool, const cudaMemAccessDesc* grants, size_t count) {
  CUdevice device;
  TRY(enter());
  if (!pool || (count && !grants)) return report(cudaErrorInvalidValue);
  for (size_t grant = 0; grant < count; ++grant) TRY(cuDeviceGet(&device, grants[grant].location.id));
  return cudaSuccess;
}

cudaError_t cudaMallocHost(void** pointer, size_t size) {
  return allocate(pointer, size, [&] { return cuMemAllocHost(pointer, size); });
}

cudaError_t cudaHostAlloc(void** pointer, size_t size, unsigned) { return cudaMallocHost(pointer, size); }

cudaError_t cudaFreeHost(void* pointer) {
  TRY(enter());
  if (!pointer) return cudaSuccess;
  TRY(cudasim_wait_device());
  return report(cuMemFreeHost(pointer));
}

cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* out, const void* pointer) {
  unsigned type = 0, managed = 0;
  *out = {};
  TRY(enter());
  if (cuPointerGetAttribute(&type, CU_POINTER_ATTRIBUTE_MEMORY_TYPE, address(pointer))) {
    out->device = cudaInvalidDeviceId;
    return cudaSuccess;
  }
  TRY(cuPointerGetAttribute(&managed, CU_POINTER_ATTRIBUTE_IS_MANAGED, address(pointer)));
  TRY(cuPointerGetAttribute(&out->device, CU_POINTER_ATTRIBUTE_DEVICE_ORDINAL, address(pointer)));
  out->type = managed ? cudaMemoryTypeManaged : static_cast<cudaMemoryType>(type);
  out->devicePointer = const_cast<void*>(pointer);
  if (out->type != cudaMemoryTypeDevice) out->hostPointer = out->devicePointer;
  return cudaSuccess;
}

ON_STREAM(cudaMemcpyAsync, (void* to, const void* from, size_t size, cudaMemcpyKind, cudaStream_t stream),
          copy(to, from, size, stream))

cudaError_t cudaMemcpy(void* to, const void* from, size_t size, cudaMemcpyKind) {
  FORWARD(size ? cuMemcpy(address(to), address(from), size) : CUDA_SUCCESS);
}

cudaError_t cudaMemcpy_ptds(void* to, const void* from, size_t size, cudaMemcpyKind kind) {
  TRY(cudaMemcpyAsync(to, from, size, kind, cudaStreamPerThread));
  return cudaStreamSynchronize(cudaStreamPerThread);
}

cudaError_t cudaMemcpyPeerAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                                cudaStream_t stream) {
  CUcontext to_context, from_context;
  TRY(primary(to_device, &to_context));
  TRY(primary(from_device, &from_context));
  FORWARD(cuMemcpyPeerAsync(address(to), to_context, address(from), from_context, size, stream));
}

ON_STREAM(cudaMemsetAsync, (void* to, int value, size_t size, cudaStream_t stream), fill(to, value, size, stream))

cudaError_t cudaMemset(void* to, int value, size_t size) { FORWARD(fill(to, value, size, cudaStreamLegacy)); }

cudaError_t cudaMemset_ptds(void* to, int value, size_t size) {
  FORWARD(fill(to, value, size, cudaStreamPerThread));
}

cudaError_t cudaIpcGetMemHandle(cudaIpcMemHandle_t* handle, void* pointer) {
  FORWARD(cuIpcGetMemHandle(reinterpret_cast<CUipcMemHandle*>(handle), address(pointer)));
}

cudaError_t cudaIpcOpenMemHandle(void** pointer, cudaIpcMemHandle_t handle, unsigned flags) {
  CUipcMemHandle same;
  std::memcpy(&same, &handle, sizeof same);
  FORWARD(cuIpcOpenMemHandle(out_address(pointer), same, flags));
}

cudaError_t cudaIpcCloseMemHandle(void* pointer) {
  TRY(enter());
  TRY(cudasim_wait_device());
  return report(cuIpcCloseMemHandle(address(pointer)));
}

}  // extern "C"
