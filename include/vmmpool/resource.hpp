// A `cuda::mr` resource, for CCCL 3.1 or later. For RMM, see <vmmpool/rmm.hpp>.
#ifndef VMMPOOL_RESOURCE_HPP
#define VMMPOOL_RESOURCE_HPP

#include <cuda/version>

#if CCCL_VERSION < 3001000
#error "<vmmpool/resource.hpp> needs CCCL 3.1 or later. RMM ships one, in include/rapids."
#endif

#include <cuda/memory_resource>
#include <type_traits>
#include <vmmpool.hpp>

namespace vmmpool {

/// Throws `OutOfMemory(message)` for want of memory, and `OtherFailure` for the rest.
template <class OutOfMemory, class OtherFailure = bad_alloc>
class VMMPOOL_LAYOUT_TAG basic_resource {
 public:
  /// `Default` keeps what the NULL stream means in the constructing file. Leave it alone.
  template <std::size_t Default = detail::default_stream_handle>
  basic_resource() noexcept : default_stream_(reinterpret_cast<pool_stream_t>(Default)) {}

  template <std::size_t Default = detail::default_stream_handle>
  explicit basic_resource(pool_kind_t kind) noexcept
      : default_stream_(reinterpret_cast<pool_stream_t>(Default)), kind_(kind) {}

  template <std::size_t Default = detail::default_stream_handle>
  explicit basic_resource(const heap& from, pool_kind_t kind = POOL_KIND_DEVICE) noexcept
      : default_stream_(reinterpret_cast<pool_stream_t>(Default)),
        kind_(kind),
        heap_(from.handle()) {}

  [[nodiscard]] void* allocate(cuda::stream_ref stream, std::size_t bytes,
                               std::size_t alignment = 0) {
    return allocate_with(0, handle(stream), bytes, alignment);
  }

  void deallocate(cuda::stream_ref stream, void* block, std::size_t, std::size_t = 0) noexcept {
    pool_free(block, handle(stream));
  }

  /// As `cudaMalloc`: any stream may use the block at once.
  [[nodiscard]] void* allocate_sync(std::size_t bytes, std::size_t alignment = 0) {
    return allocate_with(POOL_FLAG_SYNC, default_stream_, bytes, alignment);
  }

  /// As `cudaFree`: it waits for the device.
  void deallocate_sync(void* block, std::size_t, std::size_t = 0) noexcept {
    pool_free_sync(block);
  }

  bool operator==(const basic_resource& other) const noexcept {
    return kind_ == other.kind_ && heap_ == other.heap_;
  }
  bool operator!=(const basic_resource& other) const noexcept { return !(*this == other); }

  friend void get_property(const basic_resource&, cuda::mr::device_accessible) noexcept {}

 private:
  void* allocate_with(std::uint32_t flags, pool_stream_t stream, std::size_t bytes,
                      std::size_t alignment) const {
    const auto options = detail::options_for(heap_, kind_, flags, alignment);
    void* block = nullptr;
    const pool_status status = pool_malloc_ex(&block, bytes, stream, &options, sizeof options);
    if (status == POOL_SUCCESS) return block;
    if (status == POOL_ERROR_OUT_OF_MEMORY) throw OutOfMemory(pool_last_error());
    if constexpr (std::is_constructible_v<OtherFailure, pool_status, const char*>) {
      throw OtherFailure(status, pool_last_error());
    } else {
      throw OtherFailure(pool_last_error());
    }
  }

  pool_stream_t handle(cuda::stream_ref stream) const noexcept {
    return stream.get() ? stream.get() : default_stream_;
  }

  pool_stream_t default_stream_;
  pool_kind_t kind_ = POOL_KIND_DEVICE;
  pool_heap_t heap_ = 0;
};

/// Throws this library's exceptions, which RMM's handlers do not catch.
using resource = basic_resource<out_of_memory>;

}  // namespace vmmpool

#endif
