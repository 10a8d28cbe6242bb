// PyTorch's streams, and the scopes in which it sends allocations to a graph or a MemPool.
//
// PyTorch never destroys its own streams, so they can be asked at any time whether they capture.
// An ExternalStream may be gone, and is never asked after the call that named it.
#pragma once

#include <c10/cuda/CUDAGuard.h>
#include <c10/cuda/CUDAStream.h>

#include <algorithm>
#include <atomic>
#include <functional>
#include <mutex>
#include <optional>
#include <vector>

#include "library.h"

namespace vmmpool {

using c10::DeviceIndex;
using c10::MempoolId_t;
using c10::cuda::CUDAStream;

// An ExternalStream's id is its handle, which is even. PyTorch's own are 0 or odd.
inline bool is_own(CUDAStream stream) { return stream.id() == 0 || (stream.id() & 1); }

// The first of PyTorch's fixed set of side streams for which `matches` holds.
template <class Predicate>
std::optional<CUDAStream> find_side_stream(DeviceIndex device, Predicate matches) {
  const auto [least, greatest] = CUDAStream::priority_range();
  for (int priority = 1; priority <= least - greatest + 1; ++priority) {
    for (int index = 0; index < 32; ++index) {
      const CUDAStream stream = CUDAStream::unpack3(index << 5 | priority << 1 | 1, device, c10::kCUDA);
      // A handle is null until the set is first drawn from.
      if (stream.stream() && matches(stream)) return stream;
    }
  }
  return std::nullopt;
}

// For one of PyTorch's own streams.
inline bool is_capturing(CUDAStream stream) {
  if (stream.id() == 0) return false;
  // On a thread with no context, the runtime would otherwise start device 0.
  const c10::cuda::CUDAGuard guard(stream.device_index());
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  C10_CUDA_IGNORE_ERROR(cudaStreamIsCapturing(stream.stream(), &status));
  return status != cudaStreamCaptureStatusNone;
}

class Scopes {
 public:
  void open(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> accepts) {
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // A MemPool's filter accepts at once, and a graph's only when its capture has begun. C++ code
    // begins one past the package's wrapper. After a failure the pool only has less to give way with.
    if (stream.id() != 0 && !accepts(stream.stream())) library->fence_before_capture(device);
    const std::lock_guard lock(mutex_);
    open_.push_back({id, stream, std::move(accepts)});
    any_open_ = true;
  }

  void close(DeviceIndex device, MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    const auto scope = std::find_if(open_.rbegin(), open_.rend(), [&](const Scope& open) {
      return open.id == id && open.stream.device_index() == device;
    });
    if (scope != open_.rend()) open_.erase(std::next(scope).base());
    any_open_ = !open_.empty();
  }

  // Whether an allocation on this stream is a graph's or a MemPool's.
  bool accept(DeviceIndex device, cudaStream_t handle) { return any_open_ && ask_open(device, handle); }

  // `device` is -1 for any. It asks the driver, since a MemPool's scope is no capture, and a failed
  // capture never closes its own.
  bool may_be_capturing(int device) {
    if (!any_open_) return false;
    const std::lock_guard lock(mutex_);
    return std::any_of(open_.begin(), open_.end(), [&](const Scope& scope) {
      if (device != -1 && scope.stream.device_index() != device) return false;
      return !is_own(scope.stream) || is_capturing(scope.stream);
    });
  }

 private:
  [[gnu::noinline]] bool ask_open(DeviceIndex device, cudaStream_t handle) {
    const std::lock_guard lock(mutex_);
    const auto scope = std::find_if(open_.begin(), open_.end(), [&](const Scope& open) {
      return open.stream.device_index() == device && open.accepts(handle);
    });
    if (scope == open_.end()) return false;
    if (!is_own(scope->stream)) library->watch_capture(device, handle);
    return true;
  }

  struct Scope {
    MempoolId_t id;
    CUDAStream stream;  // The current one when it opened, which is the one that a graph captures.
    std::function<bool(cudaStream_t)> accepts;
  };

  std::mutex mutex_;
  std::vector<Scope> open_;
  std::atomic<bool> any_open_{false};
};

inline Scopes& scopes = *new Scopes;

}  // namespace vmmpool
