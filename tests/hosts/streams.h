// Streams and work on the stand-in driver, which stops the program at any race.
#pragma once

// The stand-in's declarations clash with NVIDIA's, which a host's headers may have brought.
#ifdef CUDART_VERSION
#include <cuda.h>
#else
#include <cuda_driver.h>
#endif
#include <cudasim.h>

#include "check.h"

inline void start_cuda() {
  CUcontext context;
  CHECK(cuInit(0) == 0 && cuDevicePrimaryCtxRetain(&context, 0) == 0);
  CHECK(cuCtxSetCurrent(context) == 0);
}

inline CUstream new_stream() {
  CUstream stream;
  start_cuda();
  CHECK(cuStreamCreate(&stream, CU_STREAM_NON_BLOCKING) == 0);
  return stream;
}

inline void write_on(CUstream stream, const void* block, std::size_t bytes) {
  CHECK(cudasim_write(stream, reinterpret_cast<std::uint64_t>(block), bytes) == 0);
}
