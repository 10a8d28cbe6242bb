// What the library asks of PyTorch and of its native allocator. src/torch decides when.
#pragma once

#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/cuda/CUDACachingAllocator.h>

#include <array>
#include <mutex>
#include <optional>
#include <string>

#include "library.h"
#include "pools.h"
#include "scopes.h"

namespace vmmpool {

using caching::DeviceStats;

// In the order of `Measure` in src/torch/counts.rs.
constexpr std::array<c10::CachingAllocator::StatArray DeviceStats::*, ffi::kMeasures> kMeasureFields = {
    &DeviceStats::allocation,     &DeviceStats::segment,      &DeviceStats::active, &DeviceStats::allocated_bytes,
    &DeviceStats::reserved_bytes, &DeviceStats::active_bytes, &DeviceStats::requested_bytes};

// While one lives, native's new memory is from cudaMalloc, even if the user has asked for expandable segments.
class WithoutExpandableSegments {
  struct Shared {
    std::mutex mutex;
    int count = 0;
    std::optional<std::string> user_settings;
  };
  static inline Shared& shared_ = *new Shared{{}, 0, {}};

 public:
  WithoutExpandableSegments() {
    const std::lock_guard lock(shared_.mutex);
    if (c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()) {
      const std::string& settings = shared_.user_settings.emplace(c10::CachingAllocator::getAllocatorSettings());
      const size_t last = settings.find_last_not_of(", ");
      const std::string others = last == std::string::npos ? "" : settings.substr(0, last + 1) + ",";
      c10::CachingAllocator::setAllocatorSettings(others + "expandable_segments:False");
    }
    ++shared_.count;
  }

  ~WithoutExpandableSegments() {
    const std::lock_guard lock(shared_.mutex);
    if (--shared_.count > 0 || !shared_.user_settings) return;
    c10::CachingAllocator::setAllocatorSettings("expandable_segments:True");
    c10::CachingAllocator::setAllocatorSettings(*std::exchange(shared_.user_settings, std::nullopt));
  }
};

// For a question that has a safe answer if PyTorch throws.
template <class Question>
bool answer_or(bool otherwise, Question ask) noexcept {
  try {
    return ask();
  } catch (const std::exception&) {
    return otherwise;
  }
}

// A free runs in destructors, so it cannot raise.
inline void warn_not_freed(const char* reason) noexcept {
  TORCH_WARN_ONCE("vmmpool could not free a tensor's memory: ", reason);
}

constexpr ffi::Host kHost = {
    .native_allocate = [](size_t size, pool_stream_t stream, bool is_fixed, void*& out) {
      return keeping_exceptions([&] {
        std::optional<WithoutExpandableSegments> plain;
        if (is_fixed) plain.emplace();
        try {
          out = native->raw_alloc_with_stream(size, stream);
        } catch (const c10::OutOfMemoryError&) {
          out = nullptr;
        }
      });
    },
    .native_empty_cache = [] { return keeping_exceptions([] { native->emptyCache(); }); },
    .native_usage = [](int device, ffi::Usage& out) {
      return keeping_exceptions([&] {
        const DeviceStats stats = native->getDeviceStats(static_cast<DeviceIndex>(device));
        for (size_t measure = 0; measure < ffi::kMeasures; ++measure) {
          for (size_t size = 0; size < ffi::kSizeClasses; ++size) {
            out[measure][size] = (stats.*kMeasureFields[measure])[size].current;
          }
        }
      });
    },
    .native_set_fraction = [](int device, double fraction) {
      return keeping_exceptions([&] { native->setMemoryFraction(fraction, static_cast<DeviceIndex>(device)); });
    },
    .free_leftovers = [](bool& any_freed) {
      return keeping_exceptions([&] {
        any_freed = pools.end_failed_captures();
        const auto registry = c10::FreeCudaMemoryCallbacksRegistry();
        for (const auto& name : registry->Keys()) any_freed |= registry->Create(name)->Execute();
      });
    },
    .may_be_capturing = [](int device) { return answer_or(true, [&] { return scopes.may_be_capturing(device); }); },
    // If PyTorch's streams cannot be asked, the driver fails the fence too.
    .own_stream_captures = [](int device) {
      return answer_or(false, [&] {
        return native->initialized() && find_side_stream(static_cast<DeviceIndex>(device), is_capturing);
      });
    },
    .warn_not_freed = warn_not_freed,
};

}  // namespace vmmpool
