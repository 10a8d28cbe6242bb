// PyTorch's own caching allocator behind the pool's signatures, so that one loop can time both.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/cuda/CUDAStream.h>
#include <torch/headeronly/version.h>

#include <cstdint>
#include <string>

namespace c10::cuda::_internal {
C10_CUDA_API void setHasPrimaryContext(bool (*function)(DeviceIndex));
}

namespace {

namespace caching = c10::cuda::CUDACachingAllocator;

// As in vmmpool.h.
constexpr int32_t kOutOfMemory = 1, kDriver = 5;

int32_t last_status;
std::string last_error;

template <typename Call>
int32_t guarded(Call call) {
  try {
    call();
    return 0;
  } catch (const c10::Error& error) {
    last_error = error.what_without_backtrace();
    return last_status = dynamic_cast<const c10::OutOfMemoryError*>(&error) ? kOutOfMemory : kDriver;
  }
}

}  // namespace

extern "C" {

int32_t peer_start() {
  return guarded([] {
    // libtorch_cuda would answer this. The benchmark has made the primary context current.
    c10::cuda::_internal::setHasPrimaryContext([](c10::DeviceIndex) { return true; });
    caching::init(1);
  });
}

void* peer_malloc(size_t size, cudaStream_t stream) {
  void* block = nullptr;
  guarded([&] { block = caching::raw_alloc_with_stream(size, stream); });
  return block;
}

int32_t peer_free(void* block, cudaStream_t) {
  return guarded([&] { caching::raw_delete(block); });
}

int32_t peer_record_stream(void* block, cudaStream_t stream) {
  return guarded([&] {
    // A block with another deleter would be ignored.
    c10::DataPtr data(block, block, caching::get()->raw_deleter(), c10::Device(c10::kCUDA, 0));
    caching::recordStream(
        data, stream ? c10::cuda::getStreamFromExternal(stream, 0) : c10::cuda::getDefaultCUDAStream(0));
    data.release_context();
  });
}

// empty_cache, which is a trim to 0 of every device.
int32_t peer_trim(int, size_t) {
  return guarded([] { caching::emptyCache(); });
}

int32_t peer_last_status() { return last_status; }
const char* peer_last_error() { return last_error.c_str(); }
const char* peer_version() { return TORCH_VERSION; }

}  // extern "C"
