// PyTorch's statistics and snapshots: the library's, joined with the native allocator's.
#pragma once

#include <algorithm>
#include <tuple>
#include <vector>

#include "history.h"
#include "host.h"

namespace vmmpool {

// Brings the library's counts up to date with both allocators.
inline ffi::Stats refresh(DeviceIndex device, ffi::Refresh reset = ffi::Refresh::kOnly) {
  ffi::Stats stats{};
  library->check(observed(library->refresh, device, reset, stats));
  return stats;
}

// It is a template because PyTorch 2.11 has no such statistic.
template <class Stats>
void add_reserved_by_pools(DeviceIndex device, Stats& stats) {
  if constexpr (requires { stats.reserved_bytes_by_private_pools; }) {
    const auto add = [](void* sum, const ffi::PoolId& id, const ffi::Stat (&reserved)[ffi::kSizeClasses]) noexcept {
      auto& pool = static_cast<Stats*>(sum)->reserved_bytes_by_private_pools[{id.first, id.second}];
      for (size_t size = 0; size < ffi::kSizeClasses; ++size) {
        pool[size].current += reserved[size].current;
        pool[size].peak += reserved[size].peak;
        pool[size].allocated += reserved[size].allocated;
        pool[size].freed += reserved[size].freed;
      }
    };
    library->check(library->reserved_by_pools(device, add, &stats));
  }
}

inline DeviceStats statistics(DeviceIndex device) {
  const ffi::Stats ours = refresh(device);
  DeviceStats sum = native->getDeviceStats(device);
  for (size_t measure = 0; measure < ffi::kMeasures; ++measure) {
    for (size_t size = 0; size < ffi::kSizeClasses; ++size) {
      const ffi::Stat& from = ours.measures[measure][size];
      auto& to = (sum.*kMeasureFields[measure])[size];
      to.current = from.current;
      to.peak = from.peak;
      to.allocated += from.allocated;
      to.freed += from.freed;
    }
  }
  add_reserved_by_pools(device, sum);
  sum.num_device_alloc += ours.maps;
  sum.num_device_free += ours.unmaps;
  // Native's own two count failures that the pool then made room for.
  sum.num_alloc_retries = ours.retries;
  sum.num_ooms = ours.ooms;
  return sum;
}

// PyTorch's segments have one stream each. The pool's show the default one if their tensors have several, or none.
inline pool_stream_t common_stream(c10::ArrayRef<ffi::SegmentPart> parts) {
  std::optional<pool_stream_t> common;
  for (const auto& [block, state] : parts) {
    if (state == ffi::State::kIdle) continue;
    if (common && common != block.stream) return nullptr;
    common = block.stream;
  }
  return common.value_or(nullptr);
}

inline void append_segment(void* segments, bool is_small, const ffi::SegmentPart* parts, size_t count) noexcept {
  caching::SegmentInfo& segment = static_cast<std::vector<caching::SegmentInfo>*>(segments)->emplace_back();
  segment.device = static_cast<DeviceIndex>(parts->block.device);
  segment.address = parts->block.address;
  segment.owner_private_pool_id = pool_at(segment.address);
  segment.is_large = !is_small;
  segment.is_expandable = true;
  segment.stream = common_stream({parts, count});
  for (const auto& [block, state] : c10::ArrayRef(parts, count)) {
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.used;
    segment.total_size += block.used;
    if (state == ffi::State::kIdle) continue;
    info.requested_size = block.requested;
    info.allocated = state == ffi::State::kAllocated;
    info.active = true;
    info.context_when_allocated = history.frames_of(block);
    segment.allocated_size += info.allocated ? block.used : 0;
    segment.active_size += block.used;
    segment.requested_size += block.requested;
  }
}

inline caching::SnapshotInfo take_snapshot(MempoolId_t id, bool include_traces) {
  std::vector<caching::SegmentInfo> segments;
  for (DeviceIndex device = 0; device < device_count; ++device) {
    library->check(observed(library->segments, device, append_segment, &segments));
  }
  if (id != kNoPool) std::erase_if(segments, [&](const auto& segment) { return segment.owner_private_pool_id != id; });
  caching::SnapshotInfo info = native->snapshot(id, include_traces);
  info.segments.insert(info.segments.end(), segments.begin(), segments.end());
  std::sort(info.segments.begin(), info.segments.end(), [](const auto& one, const auto& other) {
    return std::tie(one.device, one.address) < std::tie(other.device, other.address);
  });
  for (size_t device = 0; include_traces && device < info.device_traces.size(); ++device) {
    history.merge_into(info.device_traces[device], static_cast<DeviceIndex>(device));
  }
  return info;
}

}  // namespace vmmpool
