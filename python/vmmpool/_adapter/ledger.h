// One device's pool blocks and pages as PyTorch counts and draws them, summed with the native allocator's.
// Nothing here decides anything, or calls the native allocator, whose callbacks free tensors.
#pragma once

#include <c10/util/flat_hash_map.h>

#include <algorithm>
#include <array>
#include <map>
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
  cudaStream_t handle;  // That of `stream`.
  Context frames = nullptr;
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
  Ledger(const Pool& pool, History& history, DeviceIndex device) : pool_(pool), history_(history), device_(device) {}

  // What `take_plain` gives.
  struct Taken {
    size_t used;
    Totals totals;
  };

  Totals add(Block block, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    complete_within(block.address, block.used(), origin);
    follow_pool(origin);
    history_.record(Action::ALLOC, device_, block.address, block.requested, block.handle, origin);
    return enter(std::move(block));
  }

  // `add`, with no history, for a block that changed no page.
  Totals add_hit(Block&& block) {
    const std::lock_guard lock(mutex_);
    if (!pending_.empty()) {
      complete_within(block.address, block.used(), {});
      follow_pool({});
    }
    return enter(std::move(block));
  }

  // `request_free` and `hand_back` at once, with no history, if the block is here and has no recorded stream.
  std::optional<Taken> take_plain(const void* pointer) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<size_t>(pointer));
    if (found == blocks_.end() || found->second.freed || !found->second.recorded.empty()) return std::nullopt;
    const Block& block = found->second;
    count_freed(block);
    count_completed(block);
    const Taken taken{block.used(), totals()};
    blocks_.erase(found);
    return taken;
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
    const auto found = blocks_.find(block.address);
    TORCH_CHECK(found != blocks_.end() && !found->second.freed, "vmmpool: a block was freed twice");
    found->second.freed = true;
    history_.record(Action::FREE_REQUESTED, device_, block.address, block.requested, block.handle, origin, block.frames);
    count_freed(block);
    return totals();
  }

  // Comes before the pool's free, since another thread may have the address right after it.
  Block hand_back(const void* pointer, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    const auto found = blocks_.find(reinterpret_cast<size_t>(pointer));
    Block block = std::move(found->second);
    blocks_.erase(found);
    if (block.recorded.empty()) {
      complete(block, origin);
    } else {
      pending_.emplace(block.address, Pending{block, ++last_turn_});
      pending_by_turn_.emplace(last_turn_, block.address);
      pending_bytes_ += block.used();
    }
    return block;
  }

  void follow(const Origin& origin) {
    const std::lock_guard lock(mutex_);
    follow_pool(origin);
  }

  // The pool is looked at in the same step, so that pages it has given back make no peak with native's new ones.
  void note_native(const DeviceStats& native, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    for (const auto field : kSummed) {
      for (size_t type = 0; type < kTypes; ++type) {
        (own_.*field)[type].current += (native.*field)[type].current - (native_.*field)[type].current;
      }
    }
    native_ = native;
    follow_pool(origin);
    raise_peaks();
  }

  void count_one(int64_t DeviceStats::*counter) {
    const std::lock_guard lock(mutex_);
    ++(own_.*counter);
  }

  DeviceStats stats() {
    const std::lock_guard lock(mutex_);
    DeviceStats sum = native_;
    for (const auto field : kSummed) {
      for (size_t type = 0; type < kTypes; ++type) {
        const Stat& own = (own_.*field)[type];
        Stat& stat = (sum.*field)[type];
        stat.current = own.current;
        stat.peak = own.peak;
        stat.allocated += own.allocated;
        stat.freed += own.freed;
      }
    }
    sum.num_device_alloc += own_.num_device_alloc;
    sum.num_device_free += own_.num_device_free;
    // Native's own two count failures that the pool then made room for.
    sum.num_alloc_retries = own_.num_alloc_retries;
    sum.num_ooms = own_.num_ooms;
    return sum;
  }

  void reset_peaks() {
    const std::lock_guard lock(mutex_);
    for (const auto field : kSummed) {
      for (Stat& stat : own_.*field) stat.reset_peak();
    }
  }

  void reset_accumulated() {
    const std::lock_guard lock(mutex_);
    for (const auto field : kSummed) {
      for (Stat& stat : own_.*field) stat.reset_accumulated();
    }
    own_.num_device_alloc = own_.num_device_free = own_.num_alloc_retries = own_.num_ooms = 0;
  }

  // One segment for each mapped run, filled exactly by its blocks.
  void append_segments(std::vector<caching::SegmentInfo>& segments, const Origin& origin) {
    const std::lock_guard lock(mutex_);
    follow_pool(origin);
    std::map<size_t, const Block*> blocks;
    for (const auto& [address, pending] : pending_) blocks[address] = &pending.block;
    for (const auto& [address, block] : blocks_) blocks[address] = &block;
    for (const Run& run : runs_) {
      caching::SegmentInfo& segment = segments.emplace_back();
      segment.device = device_;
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

  struct Pending {
    Block block;
    uint64_t turn;
  };

  enum : size_t { kAll, kSmall, kLarge, kTypes };

  static constexpr std::array kSummed = {
      &DeviceStats::allocation,     &DeviceStats::segment,      &DeviceStats::active,
      &DeviceStats::allocated_bytes, &DeviceStats::reserved_bytes, &DeviceStats::active_bytes,
      &DeviceStats::requested_bytes};

  static void rise(StatArray& stats, size_t type, size_t amount) {
    stats[kAll].increase(amount);
    stats[type].increase(amount);
  }

  static void fall(StatArray& stats, size_t type, size_t amount) {
    stats[kAll].decrease(amount);
    stats[type].decrease(amount);
  }

  static size_t type_of(const Block& block) { return block.small() ? kSmall : kLarge; }

  Totals enter(Block&& block) {
    const size_t type = type_of(block), used = block.used();
    rise(own_.allocation, type, 1);
    rise(own_.allocated_bytes, type, used);
    rise(own_.active, type, 1);
    rise(own_.active_bytes, type, used);
    rise(own_.requested_bytes, type, block.requested);
    blocks_.emplace(block.address, std::move(block));
    return totals();
  }

  void count_freed(const Block& block) {
    const size_t type = type_of(block), used = block.used();
    fall(own_.allocation, type, 1);
    fall(own_.allocated_bytes, type, used);
  }

  void count_completed(const Block& block) {
    const size_t type = type_of(block), used = block.used();
    fall(own_.active, type, 1);
    fall(own_.active_bytes, type, used);
    fall(own_.requested_bytes, type, block.requested);
  }

  // Sets the pool's part. Falls come first, so that the sum shows no peak that never was.
  void set(StatArray DeviceStats::*field, int64_t small, int64_t large) {
    StatArray& stats = own_.*field;
    const auto change = [&](size_t type) {
      return (type == kSmall ? small : large) + (native_.*field)[type].current - stats[type].current;
    };
    for (const size_t type : {kSmall, kLarge}) {
      if (change(type) < 0) fall(stats, type, -change(type));
    }
    for (const size_t type : {kSmall, kLarge}) {
      if (change(type) > 0) rise(stats, type, change(type));
    }
  }

  void raise_peaks() {
    for (const auto field : kSummed) {
      for (Stat& stat : own_.*field) stat.peak = std::max(stat.peak, stat.current);
    }
  }

  Totals totals() const {
    return {static_cast<size_t>(own_.allocated_bytes[kAll].current),
            static_cast<size_t>(own_.reserved_bytes[kAll].current)};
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

  void complete(const Block& block, const Origin& origin) {
    history_.record(Action::FREE_COMPLETED, device_, block.address, block.requested, block.handle, origin, block.frames);
    count_completed(block);
  }

  void complete_pending(size_t address, const Origin& origin) {
    const auto node = pending_.extract(address);
    const auto& [block, turn] = node.mapped();
    pending_by_turn_.erase(turn);
    pending_bytes_ -= block.used();
    complete(block, origin);
  }

  void complete_within(size_t address, size_t size, const Origin& origin) {
    while (true) {
      const auto after = pending_.lower_bound(address + size);
      if (after == pending_.begin()) return;
      const Block& last = std::prev(after)->second.block;
      if (last.address + last.used() <= address) return;
      complete_pending(last.address, origin);
    }
  }

  // Turns what the pool has done since the last look into events and counts.
  void follow_pool(const Origin& origin) {
    pool_stats_t now;
    pool_.check(pool_.private_torch_gauges(device_, &now, sizeof now));
    const std::array layout = {now.held_bytes, now.mapping_calls, now.pages};
    if (layout != layout_) {
      follow_runs(now.held_bytes, origin);
      layout_ = layout;
    }
    // The pool tells how many bytes still wait, not which: the oldest are taken to have finished.
    for (auto next = pending_by_turn_.begin(); pending_bytes_ > now.pending_bytes && next != pending_by_turn_.end();) {
      const size_t address = (next++)->second;
      if (pending_bytes_ - pending_.at(address).block.used() >= now.pending_bytes) complete_pending(address, origin);
    }
  }

  void follow_runs(size_t held, const Origin& origin) {
    std::vector<Run> runs;
    const auto collect = [](uint64_t address, uint64_t bytes, bool small, void* into) {
      static_cast<std::vector<Run>*>(into)->push_back({address, address + bytes, small});
    };
    pool_.check(pool_.private_torch_runs(device_, collect, &runs));
    for (const Run& gone : without(runs_, runs)) {
      complete_within(gone.begin, gone.end - gone.begin, origin);
      history_.record(Action::SEGMENT_UNMAP, device_, gone.begin, gone.end - gone.begin, nullptr, origin);
      ++own_.num_device_free;
    }
    for (const Run& added : without(runs, runs_)) {
      history_.record(Action::SEGMENT_MAP, device_, added.begin, added.end - added.begin, nullptr, origin);
      ++own_.num_device_alloc;
    }
    size_t small_runs = 0, small_bytes = 0;
    for (const Run& run : runs) {
      small_runs += run.small;
      small_bytes += run.small ? run.end - run.begin : 0;
    }
    small_bytes = std::min(small_bytes, held);
    set(&DeviceStats::segment, small_runs, runs.size() - small_runs);
    set(&DeviceStats::reserved_bytes, small_bytes, held - small_bytes);
    runs_ = std::move(runs);
  }

  const Pool& pool_;
  History& history_;
  const DeviceIndex device_;
  std::mutex mutex_;
  ska::flat_hash_map<size_t, Block> blocks_;
  DeviceStats own_;  // The pool's part, except that `current` and `peak` are those of the sum with `native_`.
  DeviceStats native_;
  std::map<size_t, Pending> pending_;  // Freed with recorded streams.
  std::map<uint64_t, size_t> pending_by_turn_;
  uint64_t last_turn_ = 0;
  size_t pending_bytes_ = 0;
  std::vector<Run> runs_;
  std::array<uint64_t, 3> layout_{};  // Changes whenever the runs may have.
};

}  // namespace vmmpool
