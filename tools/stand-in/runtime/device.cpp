// Errors, contexts and devices.
#include <atomic>
#include <cstdio>
#include <mutex>
#include <utility>

#include "runtime.h"

namespace runtime {
namespace {

constexpr int kMaxDevices = 16;

struct Primary {
  std::atomic<CUcontext> context{nullptr};
  std::atomic<bool> retained{false};
};

Primary primaries[kMaxDevices];
std::mutex retaining;
thread_local cudaError_t last_error = cudaSuccess;

CUresult start() {
  static const CUresult status = cuInit(0);
  return status;
}

CUresult bind(int device) {
  CUcontext context;
  const CUresult status = primary(device, &context);
  return status ? status : cuCtxSetCurrent(context);
}

// The device whose primary context this is, or -1.
int owner(CUcontext context) {
  for (int device = 0; device < kMaxDevices; ++device) {
    if (primaries[device].context == context) return device;
  }
  return -1;
}

}  // namespace

cudaError_t report(int status) {
  const auto error = static_cast<cudaError_t>(status);
  if (error != cudaSuccess && error != cudaErrorNotReady) last_error = error;
  return error;
}

int unsupported() { return report(cudaErrorNotSupported); }

CUresult primary(int device, CUcontext* context) {
  if (const CUresult status = start()) return status;
  if (device < 0 || device >= kMaxDevices) return CUDA_ERROR_INVALID_DEVICE;
  Primary& known = primaries[device];
  const std::lock_guard lock(retaining);
  if (!known.retained) {
    if (const CUresult status = cuDevicePrimaryCtxRetain(context, device)) return status;
    known.context = *context;
    known.retained = true;
  }
  *context = known.context;
  return CUDA_SUCCESS;
}

CUresult enter() {
  CUcontext current;
  if (const CUresult status = start()) return status;
  if (const CUresult status = cuCtxGetCurrent(&current)) return status;
  if (!current) return bind(0);
  // After a reset the context is still current, and starts again at its next use.
  const int device = owner(current);
  return device >= 0 && !primaries[device].retained ? bind(device) : CUDA_SUCCESS;
}

}  // namespace runtime

using namespace runtime;

extern "C" {

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
cudaError_t cudaPeekAtLastError() { return last_error; }

const char* cudaGetErrorName(cudaError_t error) {
  switch (error) {
    case cudaSuccess: return "cudaSuccess";
    case cudaErrorInvalidValue: return "cudaErrorInvalidValue";
    case cudaErrorMemoryAllocation: return "cudaErrorMemoryAllocation";
    default: break;
  }
  const char* name;
  return cuGetErrorName(static_cast<CUresult>(error), &name) ? "unrecognized error code" : name;
}

const char* cudaGetErrorString(cudaError_t error) {
  const char* text;
  return cuGetErrorString(static_cast<CUresult>(error), &text) ? "unrecognized error code" : text;
}

cudaError_t cudaDriverGetVersion(int* version) { return report(cuDriverGetVersion(version)); }

cudaError_t cudaRuntimeGetVersion(int* version) {
  *version = CUDART_VERSION;
  return cudaSuccess;
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* symbol, void** function, unsigned version,
                                             unsigned long long flags,
                                             cudaDriverEntryPointQueryResult* found) {
  const CUresult status = cuGetProcAddress(symbol, function, static_cast<int>(version), flags,
                                           reinterpret_cast<CUdriverProcAddressQueryResult*>(found));
  return report(status == CUDA_ERROR_NOT_FOUND ? CUDA_SUCCESS : status);
}

cudaError_t cudaGetDeviceCount(int* count) {
  *count = 0;
  TRY(start());
  return report(cuDeviceGetCount(count));
}

cudaError_t cudaSetDevice(int device) { return report(bind(device)); }

// Like the real one, it starts no context.
cudaError_t cudaGetDevice(int* device) {
  CUcontext current;
  TRY(start());
  TRY(cuCtxGetCurrent(&current));
  *device = current ? owner(current) : 0;
  return *device >= 0 ? cudaSuccess : report(cuCtxGetDevice(device));
}

cudaError_t cudaDeviceSynchronize() { FORWARD(cuCtxSynchronize()); }

cudaError_t cudaDeviceReset() {
  int device;
  TRY(cudaGetDevice(&device));
  const std::lock_guard lock(retaining);
  if (primaries[device].retained.exchange(false)) TRY(cuDevicePrimaryCtxRelease(device));
  return report(cuDevicePrimaryCtxReset(device));
}

cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  TRY(start());
  return report(cuDeviceGetAttribute(value, static_cast<CUdevice_attribute>(attribute), device));
}

cudaError_t cudaDeviceGetPCIBusId(char* text, int size, int device) {
  std::snprintf(text, size, "0000:%02x:00.0", device);
  return cudaSuccess;
}

// Hosts choose kernels and grids by these, so they are an H100's.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* out, int device) {
  *out = {};
  TRY(start());
  TRY(cuDeviceGetName(out->name, sizeof out->name, device));
  TRY(cuDeviceTotalMem(&out->totalGlobalMem, device));
  TRY(cuDeviceGetAttribute(&out->managedMemory, CU_DEVICE_ATTRIBUTE_MANAGED_MEMORY, device));
  out->uuid.bytes[0] = static_cast<char>(device + 1);
  out->pciBusID = device;
  out->major = 9;
  out->multiProcessorCount = 132;
  out->warpSize = 32;
  out->maxThreadsPerBlock = out->maxThreadsDim[0] = out->maxThreadsDim[1] = 1024;
  out->maxThreadsDim[2] = 64;
  out->maxGridSize[0] = 2147483647;
  out->maxGridSize[1] = out->maxGridSize[2] = 65535;
  out->maxThreadsPerMultiProcessor = 2048;
  out->maxBlocksPerMultiProcessor = 32;
  out->regsPerBlock = out->regsPerMultiprocessor = 65536;
  out->sharedMemPerBlock = 48 << 10;
  out->sharedMemPerBlockOptin = 227 << 10;
  out->sharedMemPerMultiprocessor = 228 << 10;
  out->l2CacheSize = 50 << 20;
  out->memoryBusWidth = 5120;
  out->unifiedAddressing = out->canMapHostMemory = out->concurrentKernels = 1;
  out->concurrentManagedAccess = out->managedMemory;
  return cudaSuccess;
}

cudaError_t cudaDeviceCanAccessPeer(int* can, int device, int peer) {
  TRY(start());
  return report(cuDeviceCanAccessPeer(can, device, peer));
}

cudaError_t cudaDeviceEnablePeerAccess(int peer, unsigned flags) {
  CUcontext context;
  TRY(primary(peer, &context));
  FORWARD(cuCtxEnablePeerAccess(context, flags));
}

cudaError_t cudaProfilerStart() { return cudaSuccess; }
cudaError_t cudaProfilerStop() { return cudaSuccess; }

}  // extern "C"
