// Allocating and freeing a tensor's memory, whichever allocator serves it.
#pragma once

#include <c10/util/ScopeExit.h>

#include <atomic>
#include <optional>

#include "out_of_memory.h"

namespace vmmpool {

inline c10::DeleterFnPtr native_deleter;
inline bool forked = false;  // After CUDA had started.

// False if the tensor is not the pool's. A forked child has nothing to free, and another thread of
// its parent may have held a lock.
C10_ALWAYS_INLINE bool free_in_pool(void* pointer) { return forked || observed(library->free_tensor, pointer); }

// The one deleter of every tensor. Inductor compares against it.
inline void delete_block(void* pointer) {
  if (!pointer || free_in_pool(pointer)) return;
  try {
    native_deleter(pointer);
  } catch (const c10::Error& error) {
    // Neither allocator knows a tensor of the pool's that a device reset has taken.
    warn_not_freed(error.what_without_backtrace());
  }
  library->native_changed();
}

inline std::optional<ffi::Block> find_in_pool(const void* pointer) {
  ffi::Block block{};
  return library->find_tensor(pointer, block) ? std::optional(block) : std::nullopt;
}

inline void* pointer_to(const ffi::Block& tensor) { return reinterpret_cast<void*>(tensor.address); }

inline c10::DataPtr owning(void* pointer, DeviceIndex device) { return {pointer, pointer, delete_block, cuda(device)}; }

// Gives a tensor of the native allocator's the one deleter.
inline void adopt(c10::DataPtr& data) {
  TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_deleter, delete_block));
}

inline std::atomic<double> collection_threshold{0};

C10_ALWAYS_INLINE void* allocate_on(size_t size, DeviceIndex device, cudaStream_t stream, bool is_own_stream) {
  if (size == 0) return nullptr;
  TORCH_CHECK(device < device_count, "Allocator not initialized for device ", int{device}, ": did you call init?");
  // No hook says when the threshold is set.
  const double threshold = c10::CachingAllocator::AcceleratorAllocatorConfig::garbage_collection_threshold();
  if (threshold != collection_threshold) library->set_threshold(collection_threshold = threshold);
  const ffi::Route route = is_own_stream ? ffi::Route::kOwnStream : ffi::Route::kOtherStream;
  constexpr auto level = caching::RecordContext::STATE;
  const std::optional<MempoolId_t> pool = scopes.pool_for(device, stream);
  void* pointer = pool ? observed<level>(library->allocate_in_pool, size, device, stream, route, to_ffi(*pool))
                       : observed<level>(library->allocate_tensor, size, device, stream, route);
  if (!pointer) refusals.refuse(size, device, stream);
  return pointer;
}

// On the current stream. False if the address is not the pool's.
inline bool allocate_at(size_t size, void* address) {
  const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
  const DeviceIndex device = stream.device_index();
  const ffi::Block wanted{0, reinterpret_cast<uint64_t>(address), size, size, stream, device};
  const ffi::PoolId pool = to_ffi(scopes.pool_for(device, stream).value_or(kNoPool));
  bool is_pools = false;
  library->check(observed<caching::RecordContext::STATE>(library->allocate_at, wanted, pool, is_pools));
  return is_pools;
}

inline void record_stream(const c10::DataPtr& data, CUDAStream stream) {
  if (!data.get() || data.get_deleter() != delete_block) return;
  bool is_pools = false;
  library->check(library->record_tensor(data.get(), stream, stream.device_index(), is_own(stream), is_pools));
  if (is_pools) return;
  // Native ignores a block whose deleter is not its own.
  c10::DataPtr theirs(data.get(), data.get(), native_deleter, data.device());
  const auto keep = c10::make_scope_exit([&] { theirs.release_context(); });
  native->recordStream(theirs, stream);
}

}  // namespace vmmpool
