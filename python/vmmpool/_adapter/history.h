// The pool's part of PyTorch's memory history. The native allocator records its own.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <iterator>
#include <mutex>
#include <string>
#include <unordered_set>
#include <vector>

namespace vmmpool {

namespace caching = c10::cuda::CUDACachingAllocator;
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

  explicit History(caching::CUDAAllocator& native) : native_(native) {}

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
            compile_contexts.empty() ? "N/A" : compile_contexts.back(), native_.getUserMetadata()};
  }

  void record(Action action, c10::DeviceIndex device, size_t address, size_t size, cudaStream_t stream,
              const Origin& origin, const Context& otherwise = nullptr) {
    if (!enabled_) return;
    const Context& frames = origin.frames ? origin.frames : otherwise;
    const std::lock_guard lock(mutex_);
    if (skipped_.count(action)) return;
    auto& events = events_[device];
    events.emplace_back(action, device, address, size, stream, c10::MempoolId_t{0, 0}, 0,
                        when_ >= caching::RecordContext::ALLOC ? frames : nullptr, origin.compile_context,
                        origin.metadata);
    events.back().time_.t_ = c10::getTime() / 1000;
    while (events.size() > capacity_) events.pop_front();
  }

  // Merges a device's events into the native allocator's, by time.
  void merge_into(std::vector<caching::TraceEntry>& trace, c10::DeviceIndex device) {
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
  caching::CUDAAllocator& native_;
  std::atomic<bool> enabled_{false};
  std::atomic<caching::CreateContextFn> gather_{nullptr};
  std::atomic<caching::RecordContext> when_{caching::RecordContext::NEVER};
  std::mutex mutex_;
  size_t capacity_ = 1;
  std::unordered_set<Action> skipped_;
  std::unordered_map<c10::DeviceIndex, std::deque<caching::TraceEntry>> events_;
};

}  // namespace vmmpool
