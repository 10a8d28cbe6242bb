// vmmpool for C++17: the pool's controls, heaps and a buffer. It needs no CUDA header.
// See also <vmmpool/sharing.hpp>, <vmmpool/thrust.hpp> and <vmmpool/resource.hpp>.
#ifndef VMMPOOL_HPP
#define VMMPOOL_HPP

#include <vmmpool.h>

#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <new>
#include <optional>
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

/// Any other failed operation. `what()` is the pool's message.
class error : public std::runtime_error {
 public:
  error(pool_status status, const char* message) : std::runtime_error(message), status_(status) {}

  pool_status status() const noexcept { return status_; }

 private:
  pool_status status_;
};

namespace detail {

inline void check(pool_status status) {
  if (status != POOL_SUCCESS) throw error(status, pool_last_error());
}

}  // namespace detail

/// The limit that is none.
inline constexpr std::size_t no_limit = SIZE_MAX;

/// The library's version, such as "0.1.0".
inline const char* version() noexcept { return pool_version(); }

/// A device's statistics, over all of its heaps.
inline pool_stats_t stats(int device) {
  pool_stats_t out;
  detail::check(pool_stats(device, &out, sizeof out));
  return out;
}

/// Sets each `peak_*` statistic of a device and of its heaps to its present value.
inline void reset_peaks(int device) { detail::check(pool_reset_peaks(device)); }

/// Sets the most bytes that the pool may hold on a device, and trims down to it.
inline void set_limit(int device, std::size_t bytes) {
  detail::check(pool_set_limit(device, bytes));
}

/// Gives idle memory back to the driver, until at most `keep_bytes` are held. -1 is each device.
inline void trim(int device = -1, std::size_t keep_bytes = 0) {
  detail::check(pool_trim(device, keep_bytes));
}

/// Lets `peer` use all of `device`'s blocks, present and future.
inline void enable_peer(int device, int peer) { detail::check(pool_enable_peer(device, peer)); }

/// The pool's blocks and pages, as JSON. -1 is each device.
inline std::string snapshot(int device = -1) {
  // Other threads can make the text longer between two calls, hence the loop and the slack.
  for (std::size_t needed = 16384;;) {
    std::string json(needed + needed / 4, '\0');
    detail::check(pool_snapshot(device, json.data(), json.size(), &needed));
    if (needed > json.size()) continue;
    json.resize(needed - 1);
    return json;
  }
}

/// Describes the live block that contains an address, if one does. It never starts CUDA.
inline std::optional<pool_block_info_t> query(const void* address) {
  pool_block_info_t block;
  const pool_status status = pool_query(address, &block, sizeof block);
  if (!address || status == POOL_ERROR_INVALID_POINTER) return std::nullopt;
  detail::check(status);
  return block;
}

/// Whether an address lies in a live block.
inline bool owns(const void* address) { return query(address).has_value(); }

/// Frees what it can, and returns whether to try the allocation again.
using oom_callback = std::function<bool(int device, std::size_t bytes)>;

/// Sets the process's one out-of-memory callback, as `pool_set_oom_callback` does; an empty one
/// removes it. If it throws, the allocation fails. It is never destroyed, since another thread may
/// still be running one that has been replaced.
inline void set_oom_callback(oom_callback callback) {
  if (!callback) return detail::check(pool_set_oom_callback(nullptr, nullptr));
  const pool_oom_callback_t call = [](int device, std::size_t bytes, void* user) -> int {
    try {
      return (*static_cast<oom_callback*>(user))(device, bytes);
    } catch (...) {
      return 0;
    }
  };
  auto kept = std::make_unique<oom_callback>(std::move(callback));
  detail::check(pool_set_oom_callback(call, kept.get()));
  static_cast<void>(kept.release());
}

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
  detail::check(pool_sleep(device, options.flags()));
}

/// Wakes all of a device's heaps, as `pool_wake` does. -1 is each device.
inline void wake(int device = -1) { detail::check(pool_wake(device)); }

/// A named set of blocks on one device, with its own statistics and limit. Failures throw `error`.
/// This is a handle, free to copy: the heap lasts until `release`, whatever becomes of the object.
class heap {
 public:
  /// The limit that is none.
  static constexpr std::size_t no_limit = vmmpool::no_limit;

  /// Finds or makes the device's heap of that name, as `pool_heap_get` does.
  heap(int device, const char* name) : device_(device) {
    detail::check(pool_heap_get(device, name, &handle_));
  }
  heap(int device, std::string_view name) : heap(device, without_nul(name).c_str()) {}

  /// Makes a heap whose graphs share its memory, under the rules of `pool_graph_heap_create`.
  [[nodiscard]] static heap for_graphs(int device) {
    heap made;
    made.device_ = device;
    detail::check(pool_graph_heap_create(device, &made.handle_));
    return made;
  }

  int device() const noexcept { return device_; }
  pool_heap_t handle() const noexcept { return handle_; }

  /// The statistics of this heap alone.
  pool_stats_t stats() const {
    pool_stats_t out;
    detail::check(pool_heap_stats(handle_, &out, sizeof out));
    return out;
  }

  /// Sets the most bytes that this heap may hold.
  void set_limit(std::size_t bytes) const { detail::check(pool_heap_set_limit(handle_, bytes)); }

  /// Gives its pages back to the driver and keeps every address, as `pool_heap_sleep` does. Until
  /// the wake its buffers may be freed, but not used.
  void sleep(sleep_options options = {}) const {
    detail::check(pool_heap_sleep(handle_, options.flags()));
  }

  /// Maps new pages at those addresses, and restores what was saved.
  void wake() const { detail::check(pool_heap_wake(handle_)); }

  /// Ends the heap and frees its name, without waiting. Live blocks stay valid until freed.
  void release() const { detail::check(pool_heap_release(handle_)); }

  bool operator==(const heap& other) const noexcept { return handle_ == other.handle_; }
  bool operator!=(const heap& other) const noexcept { return handle_ != other.handle_; }

 private:
  heap() = default;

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

/// Promises that the stream lives and is not captured until it is unregistered, which makes warm
/// calls on it cheaper. `pool_register_stream` has the rules.
inline void register_stream(detail::stream_arg stream) {
  detail::check(pool_register_stream(stream.handle));
}

/// Takes back one `register_stream`.
inline void unregister_stream(detail::stream_arg stream) {
  detail::check(pool_unregister_stream(stream.handle));
}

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

  /// Names one more stream whose work, up to the free, must finish before the block is reused. That
  /// stream must outlive the block. Throws `error`.
  void record_stream(detail::stream_arg stream) const {
    detail::check(pool_record_stream(data_, stream.handle));
  }

  /// Frees now, and gives the status that a destructor has to drop. The buffer ends up empty.
  pool_status free() noexcept { return data_ ? pool_free(release(), stream_) : POOL_SUCCESS; }

  /// `free`, under the name that `std::unique_ptr` has for it.
  pool_status reset() noexcept { return free(); }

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
