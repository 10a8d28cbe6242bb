// An allocator for TensorRT 10 or later.
#ifndef VMMPOOL_TENSORRT_HPP
#define VMMPOOL_TENSORRT_HPP

#include <NvInferRuntime.h>

#if NV_TENSORRT_MAJOR < 10 && !defined(TRT_MAJOR_RTX)
#error "<vmmpool/tensorrt.hpp> needs TensorRT 10 or later."
#endif

#include <vmmpool.hpp>

namespace vmmpool {

/// For `setGpuAllocator` of a runtime or a builder. It must outlive them and all that they make.
/// A failure gives NULL or false, and `pool_last_error()` on that thread has the reason.
class tensorrt_allocator final : public nvinfer1::IGpuAsyncAllocator {
 public:
  /// Allocates on the stream's device, or with no stream on the current one.
  tensorrt_allocator() = default;

  /// Allocates from a heap, and so on its device.
  explicit tensorrt_allocator(const heap& from) noexcept : heap_(from.handle()) {}

  /// A null stream does not tell where the block will be used, so it is then ready for any.
  void* allocateAsync(std::uint64_t bytes, std::uint64_t alignment, nvinfer1::AllocatorFlags,
                      cudaStream_t stream) noexcept override {
    const std::uint32_t flags = stream ? 0 : POOL_FLAG_SYNC;
    const auto options = detail::options_for(heap_, POOL_KIND_DEVICE, flags, alignment);
    void* block = nullptr;
    pool_malloc_ex(&block, bytes, or_legacy(stream), &options, sizeof options);
    return block;
  }

  bool deallocateAsync(void* block, cudaStream_t stream) noexcept override {
    return pool_free(block, or_legacy(stream)) == POOL_SUCCESS;
  }

  /// As `cudaFree`: it waits for the device. The base class would order it on one stream only.
  bool deallocate(void* block) noexcept override { return pool_free_sync(block) == POOL_SUCCESS; }

 private:
  // The null stream is TensorRT's, whatever it means in the file that includes this one.
  static pool_stream_t or_legacy(cudaStream_t stream) noexcept {
    return stream ? stream : cudaStreamLegacy;
  }

  pool_heap_t heap_ = 0;
};

}  // namespace vmmpool

#endif
