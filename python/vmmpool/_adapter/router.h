// Sends each request to the pool or to PyTorch's native allocator, and has each give way to the other.
#pragma once

#include <c10/core/Event.h>
#include <c10/core/impl/GPUTrace.h>
#include <c10/cuda/CUDAAllocatorConfig.h>
#include <c10/util/ScopeExit.h>

#include <array>
#include <atomic>
#include <mutex>
#include <string>
#include <vector>

#include "ledger.h"

namespace vmmpool {

class Router {
 public:
  Router(void* library, caching::CUDAAllocator& native_allocator)
      : pool(library), native(native_allocator), native_deleter(native.raw_deleter()) {}

  const Pool pool;
  caching::CUDAAllocator& native;
  const c10::DeleterFnPtr native_deleter;
  History history{native};
  Streams streams{pool};
  Ledger ledger{pool, history};
  std::atomic<bool> lends_on_oom{false};  // Some MemPool was made with use_on_oom.

  void* allocate(size_t size, CUDAStream current, cudaStream_t handle) {
    if (size == 0) return nullptr;
    const DeviceIndex device = current.device_index();
    free_held_back();
    if (pool.private_torch_fixed(0)) return ordinary(size, device, handle);
    const auto stream = streams.route(current, handle);
    return stream ? from_pool(size, *stream) : from_native(size, device, handle);
  }

  // False if the block is not the pool's.
  bool free(void* pointer) {
    const auto block = ledger.find(pointer);
    if (!block) return false;
    const Origin origin = history.origin(caching::RecordContext::ALL);
    const Totals totals = ledger.request_free(*block, origin);
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_deallocation(c10::kCUDA, block->address);
    }
    if (!streams.hold_back(pointer)) hand_back(pointer, origin);
    tell_profiler(pointer, -block->used(), totals, block->device());
    return true;
  }

  void free_held_back() {
    for (void* pointer : streams.due()) hand_back(pointer, history.origin(caching::RecordContext::ALL));
  }

  // To be called after anything that may change the native allocator's statistics.
  void native_changed() { ++native_changes_; }

  // Brings the ledger up to date with both allocators.
  void refresh(DeviceIndex device) {
    free_held_back();
    read_native(device);
    ledger.follow(device, history.origin(caching::RecordContext::ALL));
  }

  void trim(DeviceIndex device) {
    free_held_back();
    pool.check(pool.trim(device, 0));
    ledger.follow(device, history.origin(caching::RecordContext::ALL));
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
    std::atomic<double> fraction{1}, native_fraction{-1};
    std::atomic<uint64_t> native_changes_seen{0};
  };

  static c10::Device cuda(DeviceIndex device) { return {c10::kCUDA, device}; }

  static void tell_profiler(void* pointer, int64_t change, Totals totals, DeviceIndex device) {
    c10::reportMemoryUsageToProfiler(pointer, change, totals.allocated, totals.reserved, cuda(device));
  }

  // Returns the fraction of the device that the budget leaves to the native allocator.
  double read_native(DeviceIndex device) {
    const uint64_t changes = native_changes_;
    DeviceStats stats = native.getDeviceStats(device);
    const size_t reserved = stats.reserved_bytes[0].current;
    ledger.note_native(device, std::move(stats));
    devices_[device].native_changes_seen = changes;
    return pool.private_torch_share(device, reserved);
  }

  void* from_pool(size_t size, CUDAStream stream) {
    const DeviceIndex device = stream.device_index();
    TORCH_CHECK(native.initialized(), "Allocator not initialized for device ", int{device}, ": did you call init?");
    const Origin origin = history.origin(caching::RecordContext::STATE);
    pool_options_t options{};
    options.flags = POOL_FLAG_DEVICE;
    options.device = device;
    void* pointer = nullptr;
    const auto ask = [&] {
      if (devices_[device].native_changes_seen != native_changes_) read_native(device);
      return pool.malloc_ex(&pointer, size, stream, &options, sizeof options);
    };

    pool_status status = ask();
    // Emptying the native cache calls cudaFree, which would break a capture.
    if (status == POOL_ERROR_OUT_OF_MEMORY && !streams.capturing()) {
      ledger.count_one(device, &DeviceStats::num_alloc_retries);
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
      if (void* spare = lends_on_oom ? try_native(size, device, stream) : nullptr) return spare;
      out_of_memory(size, device, stream, " vmmpool: " + reason);
    }
    pool.check(status);

    const Block block{reinterpret_cast<size_t>(pointer), size, stream, origin.frames};
    tell_profiler(pointer, block.used(), ledger.add(block, origin), device);
    if (const auto* sanitizer = c10::impl::GPUTrace::get_trace()) {
      (*sanitizer)->trace_gpu_memory_allocation(c10::kCUDA, block.address);
    }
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
    ledger.count_one(device, &DeviceStats::num_alloc_retries);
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

  void hand_back(void* pointer, const Origin& origin) {
    const Block block = ledger.hand_back(pointer, origin);
    pool_status status = POOL_SUCCESS;
    for (const CUDAStream stream : block.recorded) {
      if (stream.id() == 0 && stream.device_index() != block.device()) {
        // The pool would read that null handle as the default stream of the block's own device.
        c10::Event event(c10::kCUDA);
        event.record(stream);
        event.block(block.stream);
      } else if (status == POOL_SUCCESS) {
        status = pool.record_stream(pointer, stream);
      }
    }
    if (status == POOL_SUCCESS) status = pool.free(pointer, block.stream);
    // This runs in destructors, so it cannot raise. A forked child has nothing to free.
    if (status != POOL_SUCCESS && status != POOL_ERROR_FORKED) {
      TORCH_WARN_ONCE("vmmpool could not free a tensor's memory: ", pool.last_error());
    }
  }

  // The text follows PyTorch's, which tools parse.
  [[noreturn]] void out_of_memory(size_t size, DeviceIndex device, cudaStream_t stream, const std::string& reason) {
    using c10::CachingAllocator::format_size;
    refresh(device);
    ledger.count_one(device, &DeviceStats::num_ooms);
    const auto [free, total] = native.getMemoryInfo(device);
    const DeviceStats stats = ledger.stats(device);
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

  std::array<Device, C10_COMPILE_TIME_MAX_GPUS> devices_;
  std::atomic<uint64_t> native_changes_{0};
  std::mutex mutex_;
  std::vector<caching::OutOfMemoryObserver> observers_;
  int ordinary_calls_ = 0;
  std::optional<std::string> user_settings_;  // While `ordinary` has expandable segments switched off.
};

}  // namespace vmmpool
