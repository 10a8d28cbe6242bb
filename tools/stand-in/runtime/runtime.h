// The stand-in CUDA runtime: NVIDIA's documented cuda* calls, forwarded to the stand-in driver.
// It models nothing. Memory, order, capture and every rule are the driver's.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>

namespace runtime {

// Makes a failure the thread's last error. The two APIs number their errors alike.
cudaError_t report(int status);

// Starts CUDA and gives the thread a context, as most runtime calls do unasked.
CUresult enter();

// A device's primary context, started if need be.
CUresult primary(int device, CUcontext* context);

inline CUdeviceptr address(const void* pointer) { return reinterpret_cast<CUdeviceptr>(pointer); }

inline cudaStream_t per_thread(cudaStream_t stream) { return stream ? stream : cudaStreamPerThread; }

}  // namespace runtime

// Returns from the calling function if a driver call fails.
#define TRY(call)                                                 \
  do {                                                            \
    if (const int status = (call)) return runtime::report(status); \
  } while (0)

// The body of a function that is one driver call in the thread's context.
#define FORWARD(call)    \
  TRY(runtime::enter()); \
  return runtime::report(call)

// Defines `name`, and the twin that code compiled for per-thread default streams calls.
// One of the parameters is `stream`.
#define ON_STREAM(name, parameters, call)         \
  cudaError_t name parameters { FORWARD(call); }  \
  cudaError_t name##_ptsz parameters {            \
    stream = runtime::per_thread(stream);         \
    FORWARD(call);                                \
  }
