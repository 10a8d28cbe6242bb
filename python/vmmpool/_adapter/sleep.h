// Sleep and wake, which the Python package calls once PyTorch has started CUDA. It makes the errors itself.
#pragma once

#include "tensors.h"

namespace vmmpool {

template <class Function, class... Arguments>
pool_status call_about_sleep(Function function, Arguments... arguments) noexcept {
  if (!forked) answer_or(false, [] { return pools.end_failed_captures(); });
  const pool_status status = observed(function, arguments...);
  kept_exception = nullptr;
  return status;
}

}  // namespace vmmpool

extern "C" __attribute__((visibility("default"))) pool_status vmmpool_sleep(int device, pool_heap_t heap,
                                                                            uint32_t flags, const uint64_t* unsaved,
                                                                            size_t count) {
  return vmmpool::call_about_sleep(vmmpool::library->sleep, device, heap, flags, unsaved, count);
}

extern "C" __attribute__((visibility("default"))) pool_status vmmpool_wake(int device, pool_heap_t heap) {
  return vmmpool::call_about_sleep(vmmpool::library->wake, device, heap);
}
