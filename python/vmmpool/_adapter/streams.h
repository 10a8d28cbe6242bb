// What PyTorch promises about its streams, told to the pool.
//
// PyTorch never destroys its own streams, so they are registered, and can be asked at any time whether
// they capture. It announces each capture of its own with beginAllocateToPool.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <functional>
#include <map>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <vector>

#include "pool.h"

namespace vmmpool {

using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

// An ExternalStream's id is its handle, which is even. PyTorch's own are 0 or odd.
inline bool is_own(CUDAStream stream) { return stream.id() == 0 || (stream.id() & 1); }

class Streams {
 public:
  explicit Streams(const Pool& pool) : pool_(pool) {}

  // Whether the stream is registered and no scope is open, so that `route` has nothing to decide.
  bool is_plain(CUDAStream stream) const {
    const auto id = static_cast<size_t>(stream.id());
    return id < kIds && plain_[stream.device_index()][id];
  }

  bool any_held_back() const { return any_held_back_; }

  // The stream to ask the pool with, or none if the request is the native allocator's: a graph's
  // or a MemPool's, or on an ExternalStream, which may be gone by the time of the free.
  std::optional<CUDAStream> route(CUDAStream current, cudaStream_t handle) {
    const DeviceIndex device = current.device_index();
    const std::lock_guard lock(mutex_);
    for (const Scope& scope : scopes_) {
      if (scope.stream.device_index() != device || !scope.accepts(handle)) continue;
      // An ExternalStream cannot be asked later, as it may be gone.
      if (!is_own(scope.stream)) pool_.private_watch_capture(device, handle);
      return std::nullopt;
    }
    auto known = own_.find({device, handle});
    if (known == own_.end()) {
      const CUDAStream stream = handle ? current : c10::cuda::getDefaultCUDAStream(device);
      if (!is_own(stream) || stream.stream() != handle) return std::nullopt;
      known = own_.emplace(std::pair(device, handle), Own{stream, false}).first;
    }
    Own& own = known->second;
    if (!own.registered) {
      const c10::cuda::CUDAGuard guard(device);
      // A refusal only costs speed.
      own.registered = pool_.private_torch_register(handle) == POOL_SUCCESS;
    }
    if (scopes_.empty()) set_plain(own.stream, own.registered);
    return own.stream;
  }

  void open(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> accepts) {
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // A MemPool's filter accepts at once, and a graph's only when its capture has begun. C++ code
    // begins one past the package's wrapper. After a failure the pool only has less to give way with.
    if (stream.id() != 0 && !accepts(stream.stream())) pool_.private_fence_before_capture(device);
    const std::lock_guard lock(mutex_);
    for (const auto& [key, own] : own_) set_plain(own.stream, false);
    scopes_.push_back({id, stream, std::move(accepts)});
    any_scope_ = true;
  }

  void close(DeviceIndex device, MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    const auto scope = std::find_if(scopes_.rbegin(), scopes_.rend(), [&](const Scope& open) {
      return open.id == id && open.stream.device_index() == device;
    });
    if (scope != scopes_.rend()) scopes_.erase(std::next(scope).base());
    any_scope_ = !scopes_.empty();
  }

  // Asks the driver, since a MemPool's scope is no capture, and a failed capture never closes its own.
  // An ExternalStream cannot be asked, as it may be gone.
  bool may_be_capturing(std::optional<DeviceIndex> device = std::nullopt) {
    if (!any_scope_) return false;
    const std::lock_guard lock(mutex_);
    return std::any_of(scopes_.begin(), scopes_.end(), [&](const Scope& scope) {
      if (device && scope.stream.device_index() != *device) return false;
      return !is_own(scope.stream) || is_capturing(scope.stream);
    });
  }

  // Whether one of PyTorch's own streams captures, whoever has begun that.
  static bool any_captures(DeviceIndex device) {
    // These are the ids of PyTorch's fixed set. A handle is null until the set is first drawn from.
    const auto [least, greatest] = CUDAStream::priority_range();
    for (int priority = 1; priority <= least - greatest + 1; ++priority) {
      for (int index = 0; index < 32; ++index) {
        const CUDAStream stream = CUDAStream::unpack3(index << 5 | priority << 1 | 1, device, c10::kCUDA);
        if (stream.stream() && is_capturing(stream)) return true;
      }
    }
    return false;
  }

  // Keeps the free of a block with recorded streams for after the capture, if one of its streams is in
  // one. Made now, it would tie the block to the graph.
  bool hold_back(void* block, const std::vector<CUDAStream>& users) {
    if (!any_scope_) return false;
    const auto capturing = std::find_if(users.begin(), users.end(), is_capturing);
    if (capturing == users.end()) return false;
    const std::lock_guard lock(mutex_);
    held_back_[*capturing].push_back(block);
    any_held_back_ = true;
    return true;
  }

  // The frees that were held back for captures that have ended.
  std::vector<void*> due() {
    std::vector<void*> blocks;
    if (!any_held_back_) return blocks;
    const std::lock_guard lock(mutex_);
    std::erase_if(held_back_, [&](const auto& held) {
      if (is_capturing(held.first)) return false;
      blocks.insert(blocks.end(), held.second.begin(), held.second.end());
      return true;
    });
    any_held_back_ = !held_back_.empty();
    return blocks;
  }

 private:
  struct Own {
    CUDAStream stream;
    bool registered;
  };

  struct Scope {
    MempoolId_t id;
    CUDAStream stream;  // The current one when it opened, which is the one that a graph captures.
    std::function<bool(cudaStream_t)> accepts;
  };

  // PyTorch's own streams have ids below this. One that had not would only be slower.
  static constexpr size_t kIds = 1024;

  void set_plain(CUDAStream stream, bool plain) {
    if (const auto id = static_cast<size_t>(stream.id()); id < kIds) plain_[stream.device_index()][id] = plain;
  }

  static bool is_capturing(CUDAStream stream) {
    if (stream.id() == 0 || !is_own(stream)) return false;
    // On a thread with no context, the runtime would otherwise start device 0.
    const c10::cuda::CUDAGuard guard(stream.device_index());
    cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
    C10_CUDA_IGNORE_ERROR(cudaStreamIsCapturing(stream.stream(), &status));
    return status != cudaStreamCaptureStatusNone;
  }

  const Pool& pool_;
  std::mutex mutex_;
  std::map<std::pair<DeviceIndex, cudaStream_t>, Own> own_;
  std::vector<Scope> scopes_;
  std::unordered_map<CUDAStream, std::vector<void*>> held_back_;
  std::atomic<bool> any_scope_{false}, any_held_back_{false};
  std::array<std::array<std::atomic<bool>, kIds>, C10_COMPILE_TIME_MAX_GPUS> plain_{};
};

}  // namespace vmmpool
