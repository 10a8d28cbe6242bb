// The library's functions, taken from the copy that Python loaded. Linking would find them by
// name among all global libraries, and libsolv has a pool_free too.
#pragma once

#include <c10/util/Exception.h>
#include <dlfcn.h>
#include <vmmpool.h>

#include <exception>
#include <utility>

// These mirror src/torch/types.rs, which explains them.
namespace vmmpool::ffi {

enum class Route : uint32_t { kOwnStream, kOtherStream };
enum class PoolEvent : uint32_t {
  kUsed, kUsedWithAllocator, kNoSplit, kLends, kStopsLending, kCaptureBegins, kCaptureEnded, kReleased
};
enum class Action : uint32_t { kAlloc, kFreeRequested, kFreeCompleted, kMap, kUnmap };
enum class State : uint32_t { kIdle, kAllocated, kFreeRequested };
enum class Refresh : uint32_t { kOnly, kResetPeaks, kResetAccumulated };
constexpr size_t kMeasures = 7, kSizeClasses = 3;

struct PoolId {
  uint64_t first, second;
};

struct Block {
  uint64_t id, address, requested, used;
  pool_stream_t stream;
  int device;
};

struct SegmentPart {
  Block block;
  State state;
};

struct Stat {
  int64_t current, peak, allocated, freed;
};

struct Stats {
  Stat measures[kMeasures][kSizeClasses];
  int64_t maps, unmaps, retries, ooms;
};

using Usage = int64_t[kMeasures][kSizeClasses];
using SegmentVisitor = void (*)(void* user, bool is_small, const SegmentPart* parts, size_t count);
using PoolVisitor = void (*)(void* user, const PoolId& id, const Stat (&reserved)[kSizeClasses]);
using BlockVisitor = void (*)(void* user, const Block& block);

struct Observer {
  void (*record)(void* user, Action action, const Block& block);
  void (*announce)(const Block& block, bool is_free, int64_t allocated, int64_t reserved);
  void* user;
};

struct Host {
  bool (*native_allocate)(size_t size, pool_stream_t stream, bool is_fixed, void*& out);
  bool (*native_empty_cache)();
  bool (*native_usage)(int device, Usage& out);
  bool (*native_set_fraction)(int device, double fraction);
  bool (*free_leftovers)(bool& any_freed);
  bool (*may_be_capturing)(int device);
  bool (*own_stream_captures)(int device);
  void (*warn_not_freed)(const char* reason);
};

}  // namespace vmmpool::ffi

namespace vmmpool {

// Defined in src/ffi/torch.rs, torch_sleep.rs and host_captures.rs, and not part of the public header.
extern "C" {
void pool_torch_set_fraction(double fraction, int device);
void pool_private_torch_set_threshold(double threshold);
void pool_private_torch_attach_host(const ffi::Host& host);
void pool_private_torch_native_changed();
void* pool_private_torch_allocate_tensor(size_t size, int device, pool_stream_t, ffi::Route, const ffi::Observer*);
bool pool_private_torch_free_tensor(void* tensor, const ffi::Observer*);
bool pool_private_torch_find_tensor(const void* tensor, ffi::Block& out);
pool_status pool_private_torch_record_tensor(void* tensor, pool_stream_t, int device, bool is_own, bool& is_pools);
pool_status pool_private_torch_refresh(int device, ffi::Refresh refresh, ffi::Stats& out, const ffi::Observer*);
pool_status pool_private_torch_segments(int device, ffi::SegmentVisitor visit, void* user, const ffi::Observer*);
pool_status pool_private_torch_trim(int device, const ffi::Observer*);
pool_status pool_private_torch_largest_request(int device, size_t device_free, size_t& out);
pool_status pool_private_torch_import_tensor(const pool_ipc_handle_t&, int device, void*& out);
pool_status pool_private_torch_note_pool_event(int device, const ffi::PoolId&, ffi::PoolEvent);
void* pool_private_torch_allocate_in_pool(size_t size, int device, pool_stream_t, ffi::Route, const ffi::PoolId&,
                                          const ffi::Observer*);
pool_status pool_private_torch_allocate_at(const ffi::Block& wanted, const ffi::PoolId&, bool& is_pools,
                                           const ffi::Observer*);
pool_status pool_private_torch_reserved_by_pools(int device, ffi::PoolVisitor visit, void* user);
void pool_private_torch_pool_at(uint64_t address, ffi::PoolId& out);
pool_status pool_private_torch_tensors_of_pool(int device, const ffi::PoolId&, bool is_checkpoint,
                                               ffi::BlockVisitor visit, void* user, const ffi::Observer*);
pool_status pool_private_torch_restore_pool(int device, const ffi::PoolId&, const ffi::Block* tensors, size_t count,
                                            const ffi::Observer*);
pool_status pool_private_torch_trim_pool(int device, const ffi::PoolId&, const ffi::Observer*);
pool_status pool_private_torch_sleep(int device, pool_heap_t, uint32_t flags, const uint64_t* unsaved, size_t count,
                                     const ffi::Observer*);
pool_status pool_private_torch_wake(int device, pool_heap_t, const ffi::Observer*);
pool_status pool_private_fence_before_capture(int device);
pool_status pool_private_watch_capture(int device, pool_stream_t stream);
}

// No exception may pass through the library. One from a callback waits here until the call returns.
inline thread_local std::exception_ptr kept_exception;

// False if `body` threw. The library then fails its call, and `Library::check` throws that again.
template <class Body>
bool keeping_exceptions(Body body) noexcept {
  try {
    body();
    return true;
  } catch (...) {
    kept_exception = std::current_exception();
    return false;
  }
}

class Library {
  void* handle_;

  void* find(const char* name) const {
    void* function = dlsym(handle_, name);
    TORCH_CHECK(function, "the libvmmpool.so.1 that this process has loaded is not this package's version: it has no ",
                name);
    return function;
  }

 public:
  explicit Library(void* handle) : handle_(handle) {}

#define FUNCTION(prefix, name) \
  decltype(&prefix##name) name = reinterpret_cast<decltype(&prefix##name)>(find(#prefix #name))
  FUNCTION(pool_, enable_peer);
  FUNCTION(pool_, close_import);
  FUNCTION(pool_, last_status);
  FUNCTION(pool_, last_error);
  FUNCTION(pool_, stats);
  FUNCTION(pool_torch_, set_fraction);
  FUNCTION(pool_private_torch_, set_threshold);
  FUNCTION(pool_private_torch_, attach_host);
  FUNCTION(pool_private_torch_, native_changed);
  FUNCTION(pool_private_torch_, allocate_tensor);
  FUNCTION(pool_private_torch_, free_tensor);
  FUNCTION(pool_private_torch_, find_tensor);
  FUNCTION(pool_private_torch_, record_tensor);
  FUNCTION(pool_private_torch_, refresh);
  FUNCTION(pool_private_torch_, segments);
  FUNCTION(pool_private_torch_, trim);
  FUNCTION(pool_private_torch_, largest_request);
  FUNCTION(pool_private_torch_, import_tensor);
  FUNCTION(pool_private_torch_, note_pool_event);
  FUNCTION(pool_private_torch_, allocate_in_pool);
  FUNCTION(pool_private_torch_, allocate_at);
  FUNCTION(pool_private_torch_, reserved_by_pools);
  FUNCTION(pool_private_torch_, pool_at);
  FUNCTION(pool_private_torch_, tensors_of_pool);
  FUNCTION(pool_private_torch_, restore_pool);
  FUNCTION(pool_private_torch_, trim_pool);
  FUNCTION(pool_private_torch_, sleep);
  FUNCTION(pool_private_torch_, wake);
  FUNCTION(pool_private_, fence_before_capture);
  FUNCTION(pool_private_, watch_capture);
#undef FUNCTION
  // `export` is a keyword.
  decltype(&pool_export) export_block = reinterpret_cast<decltype(&pool_export)>(find("pool_export"));

  void check(pool_status status) const {
    if (status == POOL_SUCCESS) return;
    if (kept_exception) std::rethrow_exception(std::exchange(kept_exception, nullptr));
    TORCH_CHECK(false, "vmmpool: ", last_error());
  }
};

// Set at installation and never destroyed: tensors are freed until the very end of the process.
inline const Library* library;

}  // namespace vmmpool
