// Tells PyTorch's memory history, profiler and GPU sanitizer of the library's events. The native
// allocator tells them of its own.
#pragma once

#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <iterator>
#include <mutex>
#include <string>
#include <unordered_map>
#include <unordered_set>
#include <vector>

#include "host.h"

namespace vmmpool {

using Context = std::shared_ptr<c10::GatheredContext>;
using Action = caching::TraceEntry::Action;

// Where in the program an event comes from.
struct Origin {
  Context frames;
  std::string compile_context, metadata;
};

class History {
 public:
  static inline thread_local std::vector<std::string> compile_contexts;

  void configure(bool enabled, caching::CreateContextFn gather, size_t capacity, caching::RecordContext when,
                 bool clear, const std::vector<std::string>& skipped) {
    const std::lock_guard lock(mutex_);
    skipped_.clear();
    for (const auto& name : skipped) skipped_.insert(c10::CachingDeviceAllocator::parseTraceEntryAction(name));
    if (clear || !enabled) events_.clear();
    capacity_ = std::max<size_t>(capacity, 1);
    when_ = enabled ? when : caching::RecordContext::NEVER;
    gather_ = gather;
    enabled_ = enabled;
  }

  bool enabled() const { return enabled_; }

  // Gathering frames may wait for Python's lock, so the caller holds no lock of its own.
  Origin origin(caching::RecordContext level) const {
    if (!enabled_) return {};
    const caching::CreateContextFn gather = gather_;
    return {gather && when_ >= level ? gather() : nullptr,
            compile_contexts.empty() ? "N/A" : compile_contexts.back(), native->getUserMetadata()};
  }

  void record(Action action, const ffi::Block& block, const Origin& origin) {
    if (!enabled_) return;
    const bool is_free = action == Action::FREE_REQUESTED || action == Action::FREE_COMPLETED;
    const Context frames = is_free && !origin.frames ? frames_of(block) : origin.frames;
    const auto device = static_cast<DeviceIndex>(block.device);
    const MempoolId_t pool = pool_at(block.address);
    const std::lock_guard lock(mutex_);
    if (action == Action::ALLOC && frames) allocations_[block.address] = {block.id, frames};
    if (action == Action::FREE_COMPLETED) allocations_.erase(block.address);
    if (skipped_.count(action)) return;
    auto& events = events_[device];
    events.emplace_back(action, device, block.address, block.requested, block.stream, pool, 0,
                        when_ >= caching::RecordContext::ALLOC ? frames : nullptr, origin.compile_context,
                        origin.metadata);
    events.back().time_.t_ = c10::getTime() / 1000;
    while (events.size() > capacity_) events.pop_front();
  }

  // Where the block was allocated, if the history was on then.
  Context frames_of(const ffi::Block& block) {
    const std::lock_guard lock(mutex_);
    const auto found = allocations_.find(block.address);
    return found != allocations_.end() && found->second.id == block.id ? found->second.frames : nullptr;
  }

  // Merges a device's events into the native allocator's, by time.
  void merge_into(std::vector<caching::TraceEntry>& trace, DeviceIndex device) {
    // The adapter records the failures that reach the program. Native's include those it recovered from.
    std::erase_if(trace, [](const auto& event) { return event.action_ == Action::OOM; });
    const std::lock_guard lock(mutex_);
    const auto& events = events_[device];
    std::vector<caching::TraceEntry> merged;
    auto ours = events.begin();
    for (auto& theirs : trace) {
      while (ours != events.end() && ours->time_.t_ <= theirs.time_.t_) merged.push_back(*ours++);
      merged.push_back(std::move(theirs));
    }
    merged.insert(merged.end(), ours, events.end());
    if (merged.size() > capacity_) merged.erase(merged.begin(), merged.end() - capacity_);
    trace = std::move(merged);
  }

 private:
  // A free is not heard of while the history is off, so the id tells whether an entry is stale.
  struct Allocation {
    uint64_t id;
    Context frames;
  };

  std::atomic<bool> enabled_{false};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::atomic<caching::RecordContext> when_{caching::RecordContext::NEVER};
  std::mutex mutex_;
  size_t capacity_ = 1;
  std::unordered_set<Action> skipped_;
  std::unordered_map<DeviceIndex, std::deque<caching::TraceEntry>> events_;
  std::unordered_map<uint64_t, Allocation> allocations_;  // By address.
};

inline History& history = *new History;

inline c10::Device cuda(int device) { return {c10::kCUDA, static_cast<DeviceIndex>(device)}; }

inline void record_event(void* origin, ffi::Action action, const ffi::Block& block) noexcept {
  static constexpr Action kActions[] = {Action::ALLOC, Action::FREE_REQUESTED, Action::FREE_COMPLETED,
                                        Action::SEGMENT_MAP, Action::SEGMENT_UNMAP};
  history.record(kActions[static_cast<size_t>(action)], block, *static_cast<const Origin*>(origin));
}

inline void announce_event(const ffi::Block& block, bool is_free, int64_t allocated, int64_t reserved) noexcept {
  const auto used = static_cast<int64_t>(block.used);
  c10::reportMemoryUsageToProfiler(reinterpret_cast<void*>(block.address), is_free ? -used : used, allocated, reserved,
                                   cuda(block.device));
  const auto* sanitizer = c10::impl::GPUTrace::get_trace();
  if (sanitizer && is_free) (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, block.address);
  if (sanitizer && !is_free) (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, block.address);
}

template <caching::RecordContext level, class Function, class... Arguments>
[[gnu::cold, gnu::noinline]] auto call_with_observer(Function function, Arguments&&... arguments) {
  Origin origin = history.origin(level);
  const ffi::Observer observer{record_event, announce_event, &origin};
  return function(arguments..., &observer);
}

// Calls the library with an observer as its last argument, which is null if nothing listens.
template <caching::RecordContext level = caching::RecordContext::ALL, class Function, class... Arguments>
C10_ALWAYS_INLINE auto observed(Function function, Arguments&&... arguments) {
  if (history.enabled() || c10::memoryProfilingEnabled() || c10::impl::GPUTrace::get_trace()) {
    return call_with_observer<level>(function, arguments...);
  }
  return function(arguments..., nullptr);
}

}  // namespace vmmpool
