// Turns a request that the library has refused into PyTorch's error, and tells those who listen for one.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "statistics.h"

namespace vmmpool {

// Each device's memory fraction, as the program set it. The native allocator's own is only its part of that.
inline std::array<std::atomic<double>, C10_COMPILE_TIME_MAX_GPUS> fractions;

class Refusals {
 public:
  void attach(caching::OutOfMemoryObserver observer) {
    const std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

  // Throws this thread's last failure.
  [[noreturn, gnu::cold, gnu::noinline]] void refuse(size_t size, DeviceIndex device, cudaStream_t stream) {
    if (library->last_status() != POOL_ERROR_OUT_OF_MEMORY) library->check(library->last_status());
    raise(size, device, stream, library->last_error());
  }

 private:
  // The text follows PyTorch's, which tools parse.
  [[noreturn]] void raise(size_t size, DeviceIndex device, cudaStream_t stream, const std::string& reason) {
    using c10::CachingAllocator::format_size;
    const DeviceStats stats = statistics(device);
    const auto [free, total] = native->getMemoryInfo(device);
    const size_t allocated = stats.allocated_bytes[0].current, reserved = stats.reserved_bytes[0].current;
    pool_stats_t pool{};
    library->stats(device, &pool, sizeof pool);
    // A sleeping tensor is allocated and not reserved.
    const size_t asleep = std::min<size_t>(pool.sleeping_bytes, allocated), awake = allocated - asleep;
    const auto allowed = static_cast<size_t>(fractions[device] * static_cast<double>(total));
    // In this one event, PyTorch keeps the free bytes where the address would be.
    history.record(Action::OOM, {0, free, size, size, stream, device}, history.origin(caching::RecordContext::STATE));
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), allocated, reserved, cuda(device));
    std::unique_lock lock(mutex_);
    const auto copies = observers_;
    lock.unlock();
    for (const auto& observer : copies) observer(device, size, allowed, free);
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
                     int{device}, " has a total capacity of ", format_size(total), " of which ", format_size(free),
                     " is free. ", allowed < total ? format_size(allowed) + " allowed; " : "",
                     "Of the allocated memory ", format_size(awake), " is allocated by PyTorch, and ",
                     format_size(reserved - std::min(awake, reserved)), " is reserved by PyTorch but unallocated.",
                     asleep ? " Another " + format_size(asleep) + " is asleep." : "", "\nvmmpool: ", reason);
  }

  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
};

inline Refusals& refusals = *new Refusals;

}  // namespace vmmpool
