// Sends each request to the pool or to PyTorch's native allocator, and has each give way to the other.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "ledger.h"

namespace vmmpool {

class Router {
 public:
  Router(void* library, caching::CUDAAllocator& native_allocator)
      : pool(library), native(native_allocator), native_deleter(native.raw_deleter()) {
    for (size_t index = 0; index < devices_.size(); ++index) {
      devices_[index].ledger = std::make_unique<Ledger>(pool, history, static_cast<DeviceIndex>(index));
    }
  }

  const Pool pool;
  caching::CUDAAllocator& native;
  const c10::DeleterFnPtr native_deleter;
  History history{native};
  Streams streams{pool};
  std::atomic<bool> lends_on_oom{false};  // Some MemPool was made with use_on_oom.
  bool forked = false;                    // After CUDA had started.

  Ledger& ledger(DeviceIndex device) { return *devices_[device].ledger; }

  // `handle` is the stream to allocate on, and `current` the current stream of its device.
  void* allocate(size_t size, CUDAStream current, cudaStream_t handle) {
    if (size == 0) return nullptr;
    const DeviceIndex device = current.device_index();
    if (!devices_[device].in_use) devices_[device].in_use = true;
    free_held_back();
    if (pool.private_torch_fixed(0)) return ordinary(size, device, handle);
    const auto stream = streams.route(current, handle);
    return stream ? from_pool(size, *stream) : from_native(size, device, handle);
  }

  // The warm path: one lock here and one in the pool. The rest is left to the form above.
  void* allocate(size_t size, CUDAStream current) {
    const DeviceIndex device = current.device_index();
    const cudaStream_t handle = current.stream();
    const bool plain = size > 0 && streams.is_plain(current) && !streams.any_held_back() && !history.enabled() &&
                       is_up_to_date(device);
    void* pointer = plain ? pool.private_torch_reuse(size, device, handle) : nullptr;
    if (!pointer) return allocate(size, current, handle);
    Block block{reinterpret_cast<size_t>(pointer), size, current, handle};
    const size_t used = block.used();
    announce_allocation(pointer, used, ledger(device).add_hit(std::move(block)), device);
    return pointer;
  }

  // False if the block is not the pool's.
  bool free(void* pointer) {
    // The child has nothing to free, and another thread of its parent may have held a lock.
    if (forked) return true;
    const DeviceIndex device = last_device_;
    const auto taken = history.enabled() ? std::nullopt : ledger(device).take_plain(pointer);
    if (!taken) return free_in_steps(pointer);
    announce_free(pointer, taken->used, taken->totals, device);
    if (pool.private_torch_free(pointer) != POOL_SUCCESS) warn_not_freed(pool.last_error());
    return true;
  }

  std::optional<Block> find(const void* pointer) {
    std::optional<Block> block;
    any_ledger([&](Ledger& ledger) { return (block = ledger.find(pointer)).has_value(); });
    return block;
  }

  // False if the block is not the pool's.
  bool record_stream(const void* pointer, CUDAStream stream) {
    return any_ledger([&](Ledger& ledger) { return ledger.record_stream(pointer, stream); });
  }

  void free_held_back() {
    for (void* pointer : streams.due()) {
      hand_back(pointer, find(pointer)->device(), history.origin(caching::RecordContext::ALL));
    }
  }

  // To be called after anything that may change the native allocator's statistics.
  void native_changed() { ++native_changes_; }

  // Brings the ledger up to date with both allocators.
  void refresh(DeviceIndex device) {
    free_held_back();
    read_native(device);
  }

  void trim(DeviceIndex device) {
    free_held_back();
    pool.check(pool.trim(device, 0));
    ledger(device).follow(history.origin(caching::RecordContext::ALL));
  }

  double fraction(DeviceIndex device) const { return devices_[device].fraction; }

  void set_fraction(double fraction, DeviceIndex device) {
    devices_[device].fraction = fraction;
    pool.torch_set_fraction(fraction, device);
    refresh(device);
  }

  void observe(caching::OutOfMemoryObserver observer) {
    const std::lock_guard lock(mutex_);
    observers_.push_back(std::move(observer));
  }

 private:
  struct Device {
    std::unique_ptr<Ledger> ledger;
    std::atomic<bool> in_use{false};
    std::atomic<double> fraction{1}, native_fraction{-1}, threshold{0};
    std::atomic<uint64_t> native_changes_seen{0};
  };

  static double collection_threshold() {
    return c10::CachingAllocator::AcceleratorAllocatorConfig::garbage_collection_threshold();
  }

  // Whether `read_native` has nothing new to tell the pool. No hook says when the threshold is set.
  bool is_up_to_date(DeviceIndex device) const {
    const Device& known = devices_[device];
    return known.native_changes_seen == native_changes_ && known.threshold == collection_threshold();
  }

  // PyTorch's code for sharing frees here the tensors whose consumers have let go.
  static bool run_free_memory_callbacks() {
    bool freed = false;
    for (const auto& name : c10::FreeCudaMemoryCallbacksRegistry()->Keys()) {
      freed |= c10::FreeCudaMemoryCallbacksRegistry()->Create(name)->Execute();
    }
    return freed;
  }

  static c10::Device cuda(DeviceIndex device) { return {c10::kCUDA, device}; }

  static void announce_allocation(void* pointer, int64_t used, Totals totals, DeviceIndex device) {
    last_device_ = device;
    c10::reportMemoryUsageToProfiler(pointer, used, totals.allocated, totals.reserved, cuda(device));
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, reinterpret_cast<size_t>(pointer));
    }
  }

  // Comes before the pool's free, since another thread may have the address right after it.
  static void announce_free(void* pointer, int64_t used, Totals totals, DeviceIndex device) {
    c10::reportMemoryUsageToProfiler(pointer, -used, totals.allocated, totals.reserved, cuda(device));
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, reinterpret_cast<size_t>(pointer));
    }
  }

  // A free runs in destructors, so it cannot raise.
  static void warn_not_freed(const char* reason) {
    TORCH_WARN_ONCE("vmmpool could not free a tensor's memory: ", reason);
  }

  // Asks the ledgers of the devices in use, this thread's last one first, until one says yes.
  template <class Question>
  bool any_ledger(Question ask) {
    for (size_t step = 0; step < devices_.size(); ++step) {
      const size_t device = (last_device_ + step) % devices_.size();
      if (!devices_[device].in_use || !ask(*devices_[device].ledger)) continue;
      last_device_ = static_cast<DeviceIndex>(device);
      return true;
    }
    return false;
  }

  bool free_in_steps(void* pointer) {
    const auto block = find(pointer);
    if (!block) return false;
    const DeviceIndex device = block->device();
    const Origin origin = history.origin(caching::RecordContext::ALL);
    announce_free(pointer, block->used(), ledger(device).request_free(*block, origin), device);
    if (!block->recorded.empty()) {
      std::vector<CUDAStream> users = block->recorded;
      users.push_back(block->stream);
      if (streams.hold_back(pointer, users)) return true;
    }
    hand_back(pointer, device, origin);
    return true;
  }

  // Returns the fraction of the device that the budget leaves to the native allocator.
  double read_native(DeviceIndex device) {
    const uint64_t changes = native_changes_;
    const DeviceStats stats = native.getDeviceStats(device);
    const double threshold = collection_threshold();
    devices_[device].threshold = threshold;
    pool.private_torch_set_threshold(threshold);
    // This comes first, since a lower limit trims the pool.
    const double share = pool.private_torch_share(device, stats.reserved_bytes[0].current);
    ledger(device).note_native(stats, history.origin(caching::RecordContext::ALL));
    devices_[device].native_changes_seen = changes;
    return share;
  }

  void* from_pool(size_t size, CUDAStream stream) {
    const DeviceIndex device = stream.device_index();
    TORCH_CHECK(native.initialized(), "Allocator not initialized for device ", int{device}, ": did you call init?");
    const Origin origin = history.origin(caching::RecordContext::STATE);
    void* pointer = nullptr;
    const auto ask = [&] {
      if (!is_up_to_date(device)) read_native(device);
      return pool.private_torch_allocate(&pointer, size, device, stream);
    };

    pool_status status = ask();
    if (status == POOL_ERROR_OUT_OF_MEMORY && run_free_memory_callbacks()) status = ask();
    // Emptying the native cache calls cudaFree, which would break a capture.
    if (status == POOL_ERROR_OUT_OF_MEMORY && !streams.may_be_capturing()) {
      ledger(device).count_one(&DeviceStats::num_alloc_retries);
      if (native.getDeviceStats(device).reserved_bytes[0].current > 0) {
        native.emptyCache();
        native_changed();
        status = ask();
      }
    }
    // The pool serves no green context.
    if (status == POOL_ERROR_INVALID_CONTEXT) return from_native(size, device, stream);
    if (status == POOL_ERROR_OUT_OF_MEMORY) {
      const std::string reason = pool.last_error();
      // Beside another device's capture, native can empty only this device's cache, and only for itself.
      const bool has_kept_cache = streams.may_be_capturing() && !streams.may_be_capturing(device);
      if (has_kept_cache) trim(device);
      if (void* spare = lends_on_oom || has_kept_cache ? try_native(size, device, stream) : nullptr) return spare;
      out_of_memory(size, device, stream, "\nvmmpool: " + reason);
    }
    pool.check(status);

    const Block block{reinterpret_cast<size_t>(pointer), size, stream, stream.stream(), origin.frames};
    announce_allocation(pointer, block.used(), ledger(device).add(block, origin), device);
    return pointer;
  }

  // Null if it is out of memory.
  void* try_native(size_t size, DeviceIndex device, cudaStream_t stream) {
    const double allowed = read_native(device);
    if (devices_[device].native_fraction.exchange(allowed) != allowed) native.setMemoryFraction(allowed, device);
    void* pointer = nullptr;
    try {
      pointer = native.raw_alloc_with_stream(size, stream);
    } catch (const c10::OutOfMemoryError&) {
      // The caller makes room, or raises with the figures of both allocators.
    }
    read_native(device);
    return pointer;
  }

  void* from_native(size_t size, DeviceIndex device, cudaStream_t stream) {
    if (void* pointer = try_native(size, device, stream)) return pointer;
    ledger(device).count_one(&DeviceStats::num_alloc_retries);
    trim(device);
    if (void* pointer = try_native(size, device, stream)) return pointer;
    out_of_memory(size, device, stream,
                  " vmmpool: the request was for a CUDA graph, a MemPool, an ExternalStream or fixed(), which"
                  " PyTorch's own allocator serves. The pool has given up its idle pages.");
  }

  // Memory from cudaMalloc, even for a user who has asked for expandable segments.
  void* ordinary(size_t size, DeviceIndex device, cudaStream_t stream) {
    using c10::CachingAllocator::setAllocatorSettings;
    {
      const std::lock_guard lock(mutex_);
      if (c10::CachingAllocator::AcceleratorAllocatorConfig::use_expandable_segments()) {
        user_settings_ = c10::CachingAllocator::getAllocatorSettings();
        setAllocatorSettings(with(*user_settings_, "expandable_segments:False"));
      }
      ++ordinary_calls_;
    }
    const auto restore = c10::make_scope_exit([this] {
      const std::lock_guard lock(mutex_);
      if (--ordinary_calls_ > 0 || !user_settings_) return;
      setAllocatorSettings("expandable_segments:True");
      setAllocatorSettings(*std::exchange(user_settings_, std::nullopt));
    });
    return from_native(size, device, stream);
  }

  static std::string with(const std::string& settings, const char* more) {
    const size_t last = settings.find_last_not_of(", ");
    return last == std::string::npos ? more : settings.substr(0, last + 1) + "," + more;
  }

  void hand_back(void* pointer, DeviceIndex device, const Origin& origin) {
    const Block block = ledger(device).hand_back(pointer, origin);
    try {
      for (const CUDAStream stream : block.recorded) {
        if (stream.id() == 0 && stream.device_index() != device) {
          // The pool would read that null handle as the default stream of the block's own device.
          c10::Event event(c10::kCUDA);
          event.record(stream);
          event.block(block.stream);
        } else {
          pool.check(pool.record_stream(pointer, stream));
        }
      }
      pool.check(pool.private_torch_free(pointer));
    } catch (const c10::Error& error) {
      warn_not_freed(error.what_without_backtrace());
    }
  }

  // The text follows PyTorch's, which tools parse.
  [[noreturn]] void out_of_memory(size_t size, DeviceIndex device, cudaStream_t stream, const std::string& reason) {
    using c10::CachingAllocator::format_size;
    refresh(device);
    ledger(device).count_one(&DeviceStats::num_ooms);
    const auto [free, total] = native.getMemoryInfo(device);
    const DeviceStats stats = ledger(device).stats();
    const size_t allocated = stats.allocated_bytes[0].current, reserved = stats.reserved_bytes[0].current;
    const auto allowed = static_cast<size_t>(fraction(device) * static_cast<double>(total));
    history.record(Action::OOM, device, free, size, stream, history.origin(caching::RecordContext::STATE));
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), allocated, reserved, cuda(device));
    std::unique_lock lock(mutex_);
    const auto observers = observers_;
    lock.unlock();
    for (const auto& observer : observers) observer(device, size, allowed, free);
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
                     int{device}, " has a total capacity of ", format_size(total), " of which ", format_size(free),
                     " is free. ", allowed < total ? format_size(allowed) + " allowed; " : "",
                     "Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, and ",
                     format_size(reserved - allocated), " is reserved by PyTorch but unallocated.", reason);
  }

  static inline thread_local DeviceIndex last_device_ = 0;
  std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices_;
  std::atomic<uint64_t> native_changes_{0};
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
  int ordinary_calls_ = 0;
  std::optional<std::string> user_settings_;  // While `ordinary` has expandable segments switched off.
};

}  // namespace vmmpool
