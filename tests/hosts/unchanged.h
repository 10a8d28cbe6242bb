// What a program can observe of its memory, on the stand-in. Every case passes by each route, and
// all but those named replaced_* with no replacement too, which shows that they ask only what CUDA
// gives.
#pragma once

#include <cuda.h>
#include <cuda_runtime_api.h>
#include <cudasim.h>
#include <unistd.h>

#include <atomic>
#include <chrono>
#include <cstring>
#include <fstream>
#include <thread>
#include <vector>

#include "check.h"

#define OK(call) CHECK(static_cast<int>(call) == 0)
// As a library that the hooks miss calls it.
#define MISSED(name) loaded<decltype(name)>("libcudart.so.13", #name)

constexpr std::size_t capacity = 1024 * MiB;

inline void* allocate(std::size_t bytes) {
  void* block;
  OK(cudaMalloc(&block, bytes));
  return block;
}

inline void* allocate(std::size_t bytes, cudaStream_t stream) {
  void* block;
  OK(cudaMallocAsync(&block, bytes, stream));
  return block;
}

inline CUdeviceptr address(void* block) { return reinterpret_cast<CUdeviceptr>(block); }

inline cudaStream_t new_stream() {
  cudaStream_t stream;
  OK(cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking));
  return stream;
}

inline cudasim_counts_t counts() {
  cudasim_counts_t out;
  cudasim_counts(-1, &out);
  return out;
}

inline std::size_t free_bytes() {
  std::size_t free, total;
  OK(cudaMemGetInfo(&free, &total));
  return free;
}

inline void a_missed_library_can_have(std::size_t bytes) {
  CUdeviceptr block;
  OK(DRIVER(cuMemAlloc_v2)(&block, bytes));
  OK(cuMemFree(block));
}
