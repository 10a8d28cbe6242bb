// Allocators for Thrust's containers and for its algorithms' scratch memory.
#ifndef VMMPOOL_THRUST_HPP
#define VMMPOOL_THRUST_HPP

#include <thrust/device_malloc_allocator.h>
#include <thrust/device_ptr.h>

#include <type_traits>
#include <vmmpool.hpp>

namespace vmmpool {

/// For `thrust::device_vector<T, vmmpool::device_allocator<T>>`.
template <class T>
class VMMPOOL_LAYOUT_TAG device_allocator : public thrust::device_malloc_allocator<T> {
 public:
  using pointer = thrust::device_ptr<T>;
  // A block must be freed on the stream that it was used on, whichever container it ends up in.
  using propagate_on_container_move_assignment = std::true_type;
  using propagate_on_container_swap = std::true_type;

  template <class U>
  struct rebind {
    using other = device_allocator<U>;
  };

  /// With the rules of Thrust's own allocator: a free waits for the device.
  device_allocator() = default;

  /// A free does not wait: it is ordered on `stream`, which must outlive the container.
  /// An allocation waits for the stream rather than hold over twice the peak use plus 1 GiB.
  explicit device_allocator(detail::stream_arg stream, pool_kind_t kind = POOL_KIND_DEVICE) noexcept
      : stream_(stream.handle), kind_(kind) {}

  /// The same two, from a heap.
  explicit device_allocator(const heap& from) noexcept : heap_(from.handle()) {}
  device_allocator(const heap& from, detail::stream_arg stream,
                   pool_kind_t kind = POOL_KIND_DEVICE) noexcept
      : stream_(stream.handle), kind_(kind), heap_(from.handle()) {}

  template <class U>
  device_allocator(const device_allocator<U>& other) noexcept
      : stream_(other.stream_), kind_(other.kind_), heap_(other.heap_) {}

  [[nodiscard]] pointer allocate(std::size_t count) {
    const std::size_t bytes = count > SIZE_MAX / sizeof(T) ? SIZE_MAX : count * sizeof(T);
    // A container fills and copies on the default stream, so the block must be ready for any.
    const auto options = detail::options_for(heap_, kind_, POOL_FLAG_SYNC, alignof(T));
    return pointer(static_cast<T*>(detail::allocate(bytes, stream_, options)));
  }

  void deallocate(pointer block, std::size_t) noexcept {
    stream_ ? pool_free(block.get(), stream_) : pool_free_sync(block.get());
  }

  bool operator==(const device_allocator& other) const noexcept {
    return stream_ == other.stream_ && kind_ == other.kind_ && heap_ == other.heap_;
  }
  bool operator!=(const device_allocator& other) const noexcept { return !(*this == other); }

 private:
  template <class U>
  friend class device_allocator;

  pool_stream_t stream_ = nullptr;  // NULL for none: a default stream is kept as its handle.
  pool_kind_t kind_ = POOL_KIND_DEVICE;
  pool_heap_t heap_ = 0;
};

/// For `thrust::cuda::par_nosync(vmmpool::scratch_allocator(stream)).on(stream)`. It allocates and
/// frees in the order of `stream`, so the algorithm must run on that one.
class VMMPOOL_LAYOUT_TAG scratch_allocator {
 public:
  using value_type = char;

  explicit scratch_allocator(detail::stream_arg stream = nullptr,
                             pool_kind_t kind = POOL_KIND_DEVICE) noexcept
      : stream_(stream.handle), kind_(kind) {}

  explicit scratch_allocator(const heap& from, detail::stream_arg stream = nullptr,
                             pool_kind_t kind = POOL_KIND_DEVICE) noexcept
      : stream_(stream.handle), kind_(kind), heap_(from.handle()) {}

  [[nodiscard]] char* allocate(std::ptrdiff_t bytes) {
    return static_cast<char*>(detail::allocate(static_cast<std::size_t>(bytes), stream_,
                                               detail::options_for(heap_, kind_)));
  }

  void deallocate(char* block, std::size_t) noexcept { pool_free(block, stream_); }

 private:
  pool_stream_t stream_;
  pool_kind_t kind_;
  pool_heap_t heap_ = 0;
};

}  // namespace vmmpool

#endif
