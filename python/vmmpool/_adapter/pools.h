// PyTorch's graph pools and MemPools. Each is a graph heap of the library's, and a pool of the native
// allocator's too, which counts its users and serves what the library does not.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <map>
#include <mutex>
#include <utility>

#include "library.h"
#include "scopes.h"

namespace vmmpool {

namespace caching = c10::cuda::CUDACachingAllocator;

inline caching::CUDAAllocator* native;
inline int device_count = 0;  // Until PyTorch has started CUDA.

constexpr MempoolId_t kNoPool{0, 0};

inline ffi::PoolId to_ffi(MempoolId_t id) { return {id.first, id.second}; }

// `kNoPool` for an address in no pool.
inline MempoolId_t pool_at(uint64_t address) {
  ffi::PoolId id{};
  library->pool_at(address, id);
  return {id.first, id.second};
}

inline void note(DeviceIndex device, MempoolId_t id, ffi::PoolEvent event) {
  library->check(library->note_pool_event(device, to_ffi(id), event));
}

class Pools {
 public:
  void add_user(DeviceIndex device, MempoolId_t id, std::shared_ptr<caching::CUDAAllocator> source) {
    const std::lock_guard lock(mutex_);
    const auto event = source ? ffi::PoolEvent::kUsedWithAllocator : ffi::PoolEvent::kUsed;
    native->createOrIncrefPool(device, id, std::move(source));
    note(device, id, event);
  }

  void begin(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter) {
    end_failed_captures();
    const std::lock_guard lock(mutex_);
    native->beginAllocateToPool(device, id, filter);
    note(device, id, ffi::PoolEvent::kUsed);
    if (scopes.open(device, id, std::move(filter))) note(device, id, ffi::PoolEvent::kCaptureBegins);
  }

  void end(DeviceIndex device, MempoolId_t id) {
    const std::optional<bool> was_for_graph = scopes.close(device, id);
    const std::lock_guard lock(mutex_);
    if (!was_for_graph && failed(device, id) > 0) {
      // This PyTorch ends a failed capture's scope after all, and will go on to release its pool.
      --failed_[{device, id}];
      return note(device, id, ffi::PoolEvent::kUsed);
    }
    native->endAllocateToPool(device, id);
    if (was_for_graph == true) note(device, id, ffi::PoolEvent::kCaptureEnded);
  }

  void remove_user(DeviceIndex device, MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    // Once native's count is 0, another thread's empty_cache may delete its pool.
    const bool is_last = users_locked(device, id) == 1;
    native->releasePool(device, id);
    if (is_last) note(device, id, ffi::PoolEvent::kReleased);
  }

  int users(DeviceIndex device, MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    return users_locked(device, id);
  }

  // PyTorch 2.11 neither ends the scope of a capture that has failed nor releases its pool. Says
  // whether this thread had one.
  bool end_failed_captures(std::optional<CUDAStream> living = std::nullopt) {
    const auto failures = scopes.close_failed_captures(living);
    for (const auto& [device, id] : failures) {
      const std::lock_guard lock(mutex_);
      native->endAllocateToPool(device, id);
      ++failed_[{device, id}];
      if (users_locked(device, id) == 0) note(device, id, ffi::PoolEvent::kReleased);
    }
    return !failures.empty();
  }

 private:
  int failed(DeviceIndex device, MempoolId_t id) const {
    const auto found = failed_.find({device, id});
    return found == failed_.end() ? 0 : found->second;
  }

  int users_locked(DeviceIndex device, MempoolId_t id) const {
    return native->getPoolUseCount(device, id) - failed(device, id);
  }

  std::mutex mutex_;
  std::map<std::pair<DeviceIndex, MempoolId_t>, int> failed_;  // Users that native counts for failed captures.
};

inline Pools& pools = *new Pools;

}  // namespace vmmpool
