// Tensors that cross processes. PyTorch itself orders the two sides, and keeps a sent tensor alive.
//
// The string that PyTorch carries is a pool_ipc_handle_t as it is. PyTorch's own allocator reads a
// first byte as its format's version, and so refuses these as coming from the future.
#pragma once

#include <cstring>
#include <memory>
#include <string>

#include "tensors.h"

namespace vmmpool {

inline caching::ShareableHandle share(void* pointer) {
  if (!find_in_pool(pointer)) return native->shareIpcHandle(pointer);
  pool_ipc_handle_t handle;
  library->check(library->export_block(pointer, &handle));
  return {0, std::string(std::begin(handle.bytes), std::end(handle.bytes))};
}

// It runs in a storage's destructor. A forked child has no import to close.
inline void close_shared(void* pointer) noexcept {
  if (!forked && library->close_tensor(pointer) != POOL_SUCCESS) warn_not_freed(library->last_error());
}

// On the current device.
inline std::shared_ptr<void> open_shared(std::string bytes) {
  // Native would take a handle that is cut to 64 bytes for CUDA's own.
  if (!bytes.starts_with("vmmpool")) return native->getIpcDevPtr(std::move(bytes));
  pool_ipc_handle_t handle;
  TORCH_CHECK(bytes.size() == sizeof handle.bytes, "vmmpool: the handle is cut short or garbled: it has ", bytes.size(),
              " bytes, not ", sizeof handle.bytes);
  std::memcpy(handle.bytes, bytes.data(), sizeof handle.bytes);
  void* pointer = nullptr;
  library->check(library->import_tensor(handle, c10::cuda::current_device(), pointer));
  return {pointer, close_shared};
}

}  // namespace vmmpool
