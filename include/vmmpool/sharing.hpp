// Blocks that cross processes, for C++17. It needs no CUDA header.
#ifndef VMMPOOL_SHARING_HPP
#define VMMPOOL_SHARING_HPP

#include <vmmpool.hpp>

namespace vmmpool {

/// Names a live block to this user's other processes, as `pool_export` does. Throws `error`.
[[nodiscard]] inline pool_ipc_handle_t export_block(const void* block) {
  pool_ipc_handle_t handle;
  detail::check(pool_export(const_cast<void*>(block), &handle));
  return handle;
}

[[nodiscard]] inline pool_ipc_handle_t export_block(const buffer& block) {
  return export_block(block.data());
}

/// Owns one import of another process's block, and closes it once the device's work has finished.
class imported_buffer {
 public:
  imported_buffer() noexcept = default;

  /// Opens the block for a device, as `pool_import` does. Throws `error`.
  imported_buffer(const pool_ipc_handle_t& handle, int device) {
    detail::check(pool_import(&data_, &size_, &handle, device));
  }

  imported_buffer(imported_buffer&& other) noexcept
      : data_(std::exchange(other.data_, nullptr)), size_(std::exchange(other.size_, 0)) {}

  imported_buffer& operator=(imported_buffer&& other) noexcept {
    imported_buffer old(std::move(other));
    std::swap(data_, old.data_);
    std::swap(size_, old.size_);
    return *this;
  }

  ~imported_buffer() { close(); }

  void* data() noexcept { return data_; }
  const void* data() const noexcept { return data_; }
  std::size_t size() const noexcept { return size_; }
  bool empty() const noexcept { return size_ == 0; }

  /// Closes now, and gives the status that a destructor has to drop. The buffer ends up empty.
  pool_status close() noexcept { return pool_close_import(release()); }

  /// Gives up the import, for the caller to close.
  [[nodiscard]] void* release() noexcept {
    size_ = 0;
    return std::exchange(data_, nullptr);
  }

 private:
  void* data_ = nullptr;
  std::size_t size_ = 0;
};

}  // namespace vmmpool

#endif
