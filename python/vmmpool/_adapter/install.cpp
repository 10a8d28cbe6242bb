// What the Python package calls. It is the adapter's only translation unit, since each would spend
// seconds on PyTorch's headers at the first import.
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "allocator.h"
#include "sleep.h"

namespace vmmpool {
namespace {

// Under PYTORCH_NO_CUDA_MEMORY_CACHING, switching the cache off changes nothing.
bool never_caches(caching::CUDAAllocator& native) {
  native.enable(false);
  const c10::DeleterFnPtr uncached = native.raw_deleter();
  native.enable(true);
  return native.raw_deleter() == uncached;
}

}  // namespace
}  // namespace vmmpool

// The package calls this after each capture_begin and capture_end, whether or not that has failed. Later on
// the thread may be gone, and so may an ExternalStream. An error here must not hide the capture's own.
extern "C" __attribute__((visibility("default"))) void vmmpool_after_capture_call(int was_begin) {
  using namespace vmmpool;
  if (was_begin) scopes.note_capture_began();
  answer_or(false, [] { return pools.end_failed_captures(c10::cuda::getCurrentCUDAStream()); });
}

enum Outcome { kInstalled, kStarted, kNeverCaches, kFailed };

// Makes the adapter PyTorch's allocator. After kFailed, `*reason` says why.
extern "C" __attribute__((visibility("default"))) Outcome vmmpool_install(void* handle, const char** reason) {
  using namespace vmmpool;
  try {
    caching::CUDAAllocator& current = *caching::get();
    if (current.initialized()) return kStarted;
    const bool enabled = current.isEnabled();
    const auto restore = c10::make_scope_exit([&] { current.enable(enabled); });
    if (never_caches(current)) return kNeverCaches;
    library = new Library(handle);
    native = &current;
    native_deleter = native->raw_deleter();
    library->attach_host(kHost);
    pthread_atfork(nullptr, nullptr, [] { forked = native->initialized(); });
    auto* allocator = new Allocator;
    caching::allocator = allocator;
    c10::SetAllocator(c10::kCUDA, allocator, 255);
    return kInstalled;
  } catch (const c10::Error& error) {
    static std::string text;
    text = error.what_without_backtrace();
    *reason = text.c_str();
    return kFailed;
  }
}
