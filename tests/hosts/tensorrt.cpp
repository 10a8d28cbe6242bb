// The allocator, called through TensorRT's own interface. TensorRT itself is not run: it is large,
// and its engines need a GPU.

#include <cuda.h>

// The allocator must not read TensorRT's null stream as this file's.
#define CUDA_API_PER_THREAD_DEFAULT_STREAM
#include <vmmpool/tensorrt.hpp>

#include "streams.h"

#pragma GCC diagnostic ignored "-Wdeprecated-declarations"

static vmmpool::tensorrt_allocator pooled;
static nvinfer1::IGpuAllocator& allocator = pooled;

CASE(blocks_are_ordered_on_their_streams) {
  const CUstream a = new_stream(), b = new_stream();
  CHECK(pool_set_limit(0, 64 * MiB) == POOL_SUCCESS);
  // All three get the same memory, so a lost stream is a race.
  for (const CUstream stream : {a, b, a}) {
    void* block = allocator.allocateAsync(64 * MiB, 256, 0, stream);
    CHECK(block);
    write_on(stream, block, 64 * MiB);
    CHECK(allocator.deallocateAsync(block, stream));
  }
  CHECK(stats().total_frees == 3 && stats().host_stalls == 0);
}

CASE(with_the_null_stream_a_block_is_ready_for_any_and_freed_on_the_legacy_one) {
  const CUstream stream = new_stream();
  CHECK(pool_set_limit(0, 64 * MiB) == POOL_SUCCESS);
  for (int round = 0; round < 3; round++) {
    void* block = allocator.allocateAsync(64 * MiB, 0, 0, nullptr);
    CHECK(block);
    write_on(stream, block, 64 * MiB);
    CHECK(cuStreamSynchronize(stream) == 0);
    write_on(cudaStreamLegacy, block, 64 * MiB);
    CHECK(allocator.deallocateAsync(block, nullptr));
  }
}

CASE(the_old_pair_has_the_rules_of_cuda_malloc) {
  const CUstream stream = new_stream();
  void* block = allocator.allocate(MiB, 256, 0);
  write_on(stream, block, MiB);
  CHECK(cuStreamQuery(stream) == CUDA_ERROR_NOT_READY && allocator.deallocate(block));
  CHECK(cuStreamQuery(stream) == CUDA_SUCCESS && stats().live_allocations == 0);
}

CASE(failures_are_null_and_false) {
  const CUstream stream = new_stream();
  CHECK(!allocator.allocateAsync(0, 0, 0, stream) && allocator.deallocateAsync(nullptr, stream));
  CHECK(!allocator.allocateAsync(UINT64_MAX, 0, 0, stream));
  CHECK(pool_last_status() == POOL_ERROR_OUT_OF_MEMORY);
  int foreign;
  CHECK(!allocator.deallocateAsync(&foreign, stream) && !allocator.deallocate(&foreign));
}

CASE(a_resizable_block_is_served_and_stays_as_it_is) {
  const auto resizable = 1u << static_cast<int>(nvinfer1::AllocatorFlag::kRESIZABLE);
  void* block = allocator.allocateAsync(MiB, 0, resizable, new_stream());
  CHECK(!allocator.reallocate(block, 0, 2 * MiB) && block_at(block).requested_bytes == MiB);
}

CASE(a_heap_chooses_the_device) {
  start_cuda();
  const vmmpool::heap engine(1, "engine");
  vmmpool::tensorrt_allocator from_heap(engine);
  CHECK(block_at(from_heap.allocateAsync(1000, 0, 0, nullptr)).device == 1);
  CHECK(engine.stats().requested_bytes == 1000);
}

int main(int argc, char** argv) { return run_case(argc, argv); }
