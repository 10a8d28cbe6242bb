// The pool's blocks and pages as PyTorch counts and draws them, summed with the native allocator's.
// Nothing here decides anything, or calls the native allocator, whose callbacks free tensors.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <list>
#include <mutex>
#include <optional>
#include <vector>

#include "history.h"
#include "pool.h"
#include "streams.h"

namespace vmmpool {

using c10::CachingAllocator::Stat;
using c10::CachingAllocator::StatArray;
using caching::DeviceStats;

struct Block {
  size_t address;
  size_t requested;
  CUDAStream stream;
  Context frames;
  std::vector<CUDAStream> recorded = {};
  bool freed = false;

  DeviceIndex device() const { return stream.device_index(); }
  size_t used() const { return (requested + 511) / 512 * 512; }
  bool small() const { return requested <= 1 << 20; }
};

// What PyTorch's profiler wants with each event.
struct Totals {
  size_t allocated, reserved;
};

class Ledger {
 public:
  Ledger(const Pool& pool, History& history) : pool_(pool), history_(history) {}

  Totals add(Block block, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    Device& device = devices_[block.device()];
    complete_within(device, block.address, block.used(), origin);
    follow_pool(block.device(), origin);
    history_.record(Action::ALLOC, block.device(), block.address, block.requested, block.stream, origin);
    count(device.own.allocation, block.small(), 1);
    count(device.own.allocated_bytes, block.small(), block.used());
    count(device.own.active, block.small(), 1);
    count(device.own.active_bytes, block.small(), block.used());
    count(device.own.requested_bytes, block.small(), block.requested);
    raise_peaks(device);
    blocks_.emplace(block.address, std::move(block));
    return totals(device);
  }

  std::optional<Block> find(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<size_t>(pointer));
    return found == blocks_.end() ? std::nullopt : std::optional(found->second);
  }

  // False if the block is not the pool's.
  bool record_stream(const void* pointer, CUDAStream stream) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<size_t>(pointer));
    if (found == blocks_.end()) return false;
    auto& recorded = found->second.recorded;
    if (stream != found->second.stream && std::find(recorded.begin(), recorded.end(), stream) == recorded.end()) {
      recorded.push_back(stream);
    }
    return true;
  }

  // The program has let go of the block. It stays active until `hand_back`.
  Totals request_free(const Block& block, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    Device& device = devices_[block.device()];
    const auto found = blocks_.find(block.address);
    TORCH_CHECK(found != blocks_.end() && !found->second.freed, "vmmpool: a block was freed twice");
    found->second.freed = true;
    history_.record(Action::FREE_REQUESTED, block.device(), block.address, block.requested, block.stream, origin,
                    block.frames);
    count(device.own.allocation, block.small(), -1);
    count(device.own.allocated_bytes, block.small(), -block.used());
    return totals(device);
  }

  // Comes before the pool's free, since another thread may have the address right after it.
  Block hand_back(const void* pointer, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<size_t>(pointer));
    Block block = std::move(found->second);
    blocks_.erase(found);
    Device& device = devices_[block.device()];
    if (block.recorded.empty()) {
      complete(device, block, origin);
    } else {
      device.pending.push_back(block);
      device.pending_bytes += block.used();
    }
    return block;
  }

  void follow(DeviceIndex index, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    follow_pool(index, origin);
    raise_peaks(devices_[index]);
  }

  void note_native(DeviceIndex index, DeviceStats native) {
    const std::lock_guard lock(mutex_);
    devices_[index].native = std::move(native);
    raise_peaks(devices_[index]);
  }

  void count_one(DeviceIndex index, int64_t DeviceStats::*counter) {
    const std::lock_guard lock(mutex_);
    ++(devices_[index].own.*counter);
  }

  DeviceStats stats(DeviceIndex index) {
    const std::lock_guard lock(mutex_);
    const Device& device = devices_[index];
    DeviceStats sum = device.native;
    for (const auto field : kSummed) {
      for (size_t type = 0; type < kTypes; ++type) {
        const Stat& own = (device.own.*field)[type];
        Stat& stat = (sum.*field)[type];
        stat.current += own.current;
        stat.allocated += own.allocated;
        stat.freed += own.freed;
        stat.peak = own.peak;
      }
    }
    sum.num_device_alloc += device.own.num_device_alloc;
    sum.num_device_free += device.own.num_device_free;
    // Native's own two count failures that the pool then made room for.
    sum.num_alloc_retries = device.own.num_alloc_retries;
    sum.num_ooms = device.own.num_ooms;
    return sum;
  }

  void reset_peaks(DeviceIndex index) {
    const std::lock_guard lock(mutex_);
    for (const auto field : kSummed) {
      for (Stat& stat : devices_[index].own.*field) stat.reset_peak();
    }
    raise_peaks(devices_[index]);
  }

  void reset_accumulated(DeviceIndex index) {
    const std::lock_guard lock(mutex_);
    DeviceStats& own = devices_[index].own;
    for (const auto field : kSummed) {
      for (Stat& stat : own.*field) stat.reset_accumulated();
    }
    own.num_device_alloc = own.num_device_free = own.num_alloc_retries = own.num_ooms = 0;
  }

  // One segment for each mapped run, filled exactly by its blocks.
  void append_segments(DeviceIndex index, std::vector<caching::SegmentInfo>& segments, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    follow_pool(index, origin);
    std::map<size_t, const Block*> blocks;
    for (const Block& block : devices_[index].pending) blocks[block.address] = &block;
    for (const auto& [address, block] : blocks_) {
      if (block.device() == index) blocks[address] = &block;
    }
    for (const Run& run : devices_[index].runs) {
      caching::SegmentInfo& segment = segments.emplace_back();
      segment.device = index;
      segment.address = run.begin;
      segment.total_size = run.end - run.begin;
      segment.is_large = !run.small;
      segment.is_expandable = true;
      size_t filled = run.begin;
      const auto idle_until = [&](size_t address) {
        if (address > filled) segment.blocks.emplace_back().size = address - filled;
      };
      for (auto next = blocks.lower_bound(run.begin); next != blocks.end() && next->first < run.end; ++next) {
        const Block& block = *next->second;
        idle_until(block.address);
        caching::BlockInfo& info = segment.blocks.emplace_back();
        info.size = block.used();
        info.requested_size = block.requested;
        info.allocated = !block.freed;
        info.active = true;
        info.context_when_allocated = block.frames;
        segment.allocated_size += block.freed ? 0 : block.used();
        segment.active_size += block.used();
        segment.requested_size += block.requested;
        filled = block.address + block.used();
      }
      idle_until(run.end);
    }
  }

 private:
  struct Run {
    size_t begin, end;
    bool small;
  };

  struct Device {
    DeviceStats own;  // The pool's part, except that each peak is that of the sum with `native`.
    DeviceStats native;
    std::list<Block> pending;  // Freed with recorded streams, oldest first.
    size_t pending_bytes = 0;
    std::vector<Run> runs;
    std::array<uint64_t, 3> layout{};  // Changes whenever the runs may have.
  };

  enum : size_t { kAll, kSmall, kLarge, kTypes };

  static constexpr std::array kSummed = {
      &DeviceStats::allocation,     &DeviceStats::segment,      &DeviceStats::active,
      &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes, &DeviceStats::active_bytes,
      &DeviceStats::requested_bytes};

  static void count(StatArray& stats, bool small, int64_t change) {
    for (Stat* stat : {&stats[kAll], &stats[small ? kSmall : kLarge]}) {
      change >= 0 ? stat->increase(change) : stat->decrease(-change);
    }
  }

  // The fall comes first, so that the sum shows no peak that never was.
  static void set(StatArray& stats, int64_t small, int64_t large) {
    const int64_t small_change = small - stats[kSmall].current, large_change = large - stats[kLarge].current;
    const bool small_first = small_change < large_change;
    count(stats, small_first, std::min(small_change, large_change));
    count(stats, !small_first, std::max(small_change, large_change));
  }

  static void raise_peaks(Device& device) {
    for (const auto field : kSummed) {
      for (size_t type = 0; type < kTypes; ++type) {
        Stat& own = (device.own.*field)[type];
        own.peak = std::max(own.peak, own.current + (device.native.*field)[type].current);
      }
    }
  }

  static Totals totals(const Device& device) {
    const auto sum = [&](auto field) -> size_t {
      return (device.own.*field)[kAll].current + (device.native.*field)[kAll].current;
    };
    return {sum(&DeviceStats::allocated_bytes), sum(&DeviceStats::reserved_bytes)};
  }

  // The parts of `runs` that `others` does not cover. Both are in address order.
  static std::vector<Run> without(const std::vector<Run>& runs, const std::vector<Run>& others) {
    std::vector<Run> rest;
    auto first = others.begin();
    for (Run run : runs) {
      while (first != others.end() && first->end <= run.begin) ++first;
      for (auto other = first; other != others.end() && other->begin < run.end; ++other) {
        if (other->begin > run.begin) rest.push_back({run.begin, other->begin, run.small});
        run.begin = other->end;
      }
      if (run.begin < run.end) rest.push_back(run);
    }
    return rest;
  }

  void complete(Device& device, const Block& block, const Origin& origin) {
    history_.record(Action::FREE_COMPLETED, block.device(), block.address, block.requested, block.stream, origin,
                    block.frames);
    count(device.own.active, block.small(), -1);
    count(device.own.active_bytes, block.small(), -block.used());
    count(device.own.requested_bytes, block.small(), -block.requested);
  }

  template <class Predicate>
  void complete_if(Device& device, const Origin& origin, Predicate over) {
    device.pending.remove_if([&](const Block& block) {
      if (!over(block)) return false;
      complete(device, block, origin);
      device.pending_bytes -= block.used();
      return true;
    });
  }

  void complete_within(Device& device, size_t address, size_t size, const Origin& origin) {
    complete_if(device, origin, [&](const Block& block) {
      return block.address < address + size && address < block.address + block.used();
    });
  }

  // Turns what the pool has done since the last look into events and counts.
  void follow_pool(DeviceIndex index, const Origin& origin) {
    Device& device = devices_[index];
    pool_stats_t now;
    pool_.check(pool_.private_torch_gauges(index, &now, sizeof now));
    const std::array layout = {now.held_bytes, now.mapping_calls, now.pages};
    if (layout != device.layout) {
      follow_runs(index, now.held_bytes, origin);
      device.layout = layout;
    }
    // The pool tells how many bytes still wait, not which: the oldest are taken to have finished.
    if (device.pending_bytes > now.pending_bytes) {
      complete_if(device, origin,
                  [&](const Block& block) { return device.pending_bytes - block.used() >= now.pending_bytes; });
    }
  }

  void follow_runs(DeviceIndex index, size_t held, const Origin& origin) {
    Device& device = devices_[index];
    std::vector<Run> runs;
    const auto collect = [](uint64_t address, uint64_t bytes, bool small, void* into) {
      static_cast<std::vector<Run>*>(into)->push_back({address, address + bytes, small});
    };
    pool_.check(pool_.private_torch_runs(index, collect, &runs));
    for (const Run& gone : without(device.runs, runs)) {
      complete_within(device, gone.begin, gone.end - gone.begin, origin);
      history_.record(Action::SEGMENT_UNMAP, index, gone.begin, gone.end - gone.begin, nullptr, origin);
      ++device.own.num_device_free;
    }
    for (const Run& added : without(runs, device.runs)) {
      history_.record(Action::SEGMENT_MAP, index, added.begin, added.end - added.begin, nullptr, origin);
      ++device.own.num_device_alloc;
    }
    size_t small_runs = 0, small_bytes = 0;
    for (const Run& run : runs) {
      small_runs += run.small;
      small_bytes += run.small ? run.end - run.begin : 0;
    }
    small_bytes = std::min(small_bytes, held);
    set(device.own.segment, small_runs, runs.size() - small_runs);
    set(device.own.reserved_bytes, small_bytes, held - small_bytes);
    device.runs = std::move(runs);
  }

  const Pool& pool_;
  History& history_;
  std::mutex mutex_;
  ska::flat_hash_map<size_t, Block> blocks_;
  std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices_;
};

}  // namespace vmmpool
