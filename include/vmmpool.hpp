// vmmpool for C++17: heaps, a buffer, and what the allocators share. It needs no CUDA header.
// See also <vmmpool/sharing.hpp>, <vmmpool/thrust.hpp> and <vmmpool/resource.hpp>.
#ifndef VMMPOOL_HPP
#define VMMPOOL_HPP

#include <vmmpool.h>

#include <cstddef>
#include <cstdint>
#include <new>
#include <stdexcept>
#include <string>
#include <string_view>
#include <utility>

// The linker keeps one copy of an inline function, even for files built with different versions of
// these headers. This tag marks what changed its layout with heaps, so that versions stay apart.
#define VMMPOOL_LAYOUT_TAG __attribute__((abi_tag("heaps")))

namespace vmmpool {

/// A failed allocation. `what()` is the pool's message.
class bad_alloc : public std::bad_alloc {
 public:
  bad_alloc(pool_status status, const char* message) : status_(status), message_(message) {}

  const char* what() const noexcept override { return message_.what(); }
  pool_status status() const noexcept { return status_; }

 private:
  pool_status status_;
  std::runtime_error message_;  // A string that copies without throwing.
};

/// The failure that freeing memory can mend.
class out_of_memory : public bad_alloc {
 public:
  explicit out_of_memory(const char* message) : bad_alloc(POOL_ERROR_OUT_OF_MEMORY, message) {}
};

/// A failed operation on a heap, export or import. `what()` is the pool's message.
class error : public std::runtime_error {
 public:
  error(pool_status status, const char* message) : std::runtime_error(message), status_(status) {}

  pool_status status() const noexcept { return status_; }

 private:
  pool_status status_;
};

/// How to sleep. By default the contents are kept, in pinned host memory that the wake frees.
struct sleep_options {
  bool discard = false;      ///< Save nothing: after the wake, the contents are undefined.
  bool keep_buffer = false;  ///< Keep the pinned memory for the next sleep.

  std::uint32_t flags() const noexcept {
    return (discard ? POOL_SLEEP_DISCARD : 0u) | (keep_buffer ? POOL_SLEEP_KEEP_BUFFER : 0u);
  }
};

/// Puts all of a device's heaps to sleep, as `pool_sleep` does. -1 is each device. The device is
/// last, so that under `using namespace vmmpool` a call of `sleep(1)` is still POSIX's.
inline void sleep(sleep_options options = {}, int device = -1) {
  const pool_status status = pool_sleep(device, options.flags());
  if (status != POOL_SUCCESS) throw error(status, pool_last_error());
}

/// Wakes all of a device's heaps, as `pool_wake` does. -1 is each device.
inline void wake(int device = -1) {
  const pool_status status = pool_wake(device);
  if (status != POOL_SUCCESS) throw error(status, pool_last_error());
}

/// A named set of blocks on one device, with its own statistics and limit. Failures throw `error`.
/// This is a handle, free to copy: the heap lasts until `release`, whatever becomes of the object.
class heap {
 public:
  /// The limit that is none.
  static constexpr std::size_t no_limit = SIZE_MAX;

  /// Finds or makes the device's heap of that name, as `pool_heap_get` does.
  heap(int device, const char* name) : device_(device) {
    check(pool_heap_get(device, name, &handle_));
  }
  heap(int device, std::string_view name) : heap(device, without_nul(name).c_str()) {}

  /// Makes a heap whose graphs share its memory, under the rules of `pool_graph_heap_create`.
  [[nodiscard]] static heap for_graphs(int device) {
    heap made;
    made.device_ = device;
    check(pool_graph_heap_create(device, &made.handle_));
    return made;
  }

  int device() const noexcept { return device_; }
  pool_heap_t handle() const noexcept { return handle_; }

  /// The statistics of this heap alone.
  pool_stats_t stats() const {
    pool_stats_t out;
    check(pool_heap_stats(handle_, &out, sizeof out));
    return out;
  }

  /// Sets the most bytes that this heap may hold.
  void set_limit(std::size_t bytes) const { check(pool_heap_set_limit(handle_, bytes)); }

  /// Gives its pages back to the driver and keeps every address, as `pool_heap_sleep` does. Until
  /// the wake its buffers may be freed, but not used.
  void sleep(sleep_options options = {}) const { check(pool_heap_sleep(handle_, options.flags())); }

  /// Maps new pages at those addresses, and restores what was saved.
  void wake() const { check(pool_heap_wake(handle_)); }

  /// Ends the heap and frees its name, without waiting. Live blocks stay valid until freed.
  void release() const { check(pool_heap_release(handle_)); }

  bool operator==(const heap& other) const noexcept { return handle_ == other.handle_; }
  bool operator!=(const heap& other) const noexcept { return handle_ != other.handle_; }

 private:
  heap() = default;

  static void check(pool_status status) {
    if (status != POOL_SUCCESS) throw error(status, pool_last_error());
  }

  // C would read only up to a NUL, and find another heap.
  static std::string without_nul(std::string_view name) {
    if (name.find('\0') == name.npos) return std::string(name);
    throw error(POOL_ERROR_INVALID_ARGUMENT, "a heap's name must not contain a NUL");
  }

  pool_heap_t handle_ = 0;
  int device_;
};

namespace detail {

#ifdef VMMPOOL_H_PER_THREAD
constexpr std::size_t default_stream_handle = 2;
#else
constexpr std::size_t default_stream_handle = 1;
#endif

// A stream parameter, with NULL read as the calling file reads it. The linker keeps one copy of an
// inline function for all files, so that meaning has to be a template argument.
struct stream_arg {
  template <std::size_t Default = default_stream_handle>
  stream_arg(pool_stream_t stream) noexcept
      : handle(stream ? stream : reinterpret_cast<pool_stream_t>(Default)) {}

  pool_stream_t handle;
};

inline pool_options_t options_for(pool_heap_t heap_handle, pool_kind_t kind,
                                  std::uint32_t flags = 0, std::size_t alignment = 0) noexcept {
  pool_options_t options{};
  options.alignment = alignment;
  options.kind = kind;
  options.flags = flags;
  options.heap = heap_handle;
  return options;
}

inline pool_options_t with_heap(pool_options_t options, const heap& from) noexcept {
  options.heap = from.handle();
  return options;
}

template <class OutOfMemory = out_of_memory>
VMMPOOL_LAYOUT_TAG void* allocate(std::size_t bytes, pool_stream_t stream,
                                  const pool_options_t& options) {
  void* block = nullptr;
  const pool_status status = pool_malloc_ex(&block, bytes, stream, &options, sizeof options);
  if (status == POOL_ERROR_OUT_OF_MEMORY) throw OutOfMemory(pool_last_error());
  if (status != POOL_SUCCESS) throw bad_alloc(status, pool_last_error());
  return block;
}

}  // namespace detail

/// Owns one block, and frees it in the order of its stream, which must outlive it.
class buffer {
 public:
  buffer() noexcept = default;

  /// Allocates as `pool_malloc_ex` does. The contents are undefined.
  VMMPOOL_LAYOUT_TAG explicit buffer(std::size_t bytes, detail::stream_arg stream = nullptr,
                                     const pool_options_t& options = {})
      : data_(detail::allocate(bytes, stream.handle, options)),
        size_(bytes),
        stream_(stream.handle) {}

  /// The same from a heap, which replaces `options.heap`. A default stream is its device's.
  buffer(const heap& from, std::size_t bytes, detail::stream_arg stream = nullptr,
         const pool_options_t& options = {})
      : buffer(bytes, stream, detail::with_heap(options, from)) {}

  buffer(buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)),
        size_(std::exchange(other.size_, 0)),
        stream_(other.stream_) {}

  buffer& operator=(buffer&& other) noexcept {
    buffer old(std::move(other));
    std::swap(data_, old.data_);
    std::swap(size_, old.size_);
    std::swap(stream_, old.stream_);
    return *this;
  }

  ~buffer() { reset(); }

  void* data() noexcept { return data_; }
  const void* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }

  /// The stream of the free. A default stream reads as `cudaStreamLegacy` or `cudaStreamPerThread`.
  pool_stream_t stream() const noexcept { return stream_; }

  /// Moves the free to another stream. Order every use of the block before the free there.
  void set_stream(detail::stream_arg stream) noexcept { stream_ = stream.handle; }

  /// Frees now, and gives the status that a destructor has to drop. The buffer ends up empty.
  pool_status reset() noexcept { return data_ ? pool_free(release(), stream_) : POOL_SUCCESS; }

  /// Gives up the block, for the caller to free.
  [[nodiscard]] void* release() noexcept {
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
  pool_stream_t stream_ = nullptr;
};

}  // namespace vmmpool

#endif
