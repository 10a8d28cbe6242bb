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
#include <thread>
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

// For a stream that is known to exist.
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
  // Says whether it seems to be a graph's.
  bool open(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> accepts) {
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream(device);
    // A MemPool's filter accepts at once, and a graph's only when its capture has begun. C++ code
    // begins one past the package's wrapper. After a failure the pool only has less to give way with.
    const bool is_for_graph = stream.id() != 0 && !accepts(stream.stream());
    if (is_for_graph) library->fence_before_capture(device);
    const std::lock_guard lock(mutex_);
    open_.push_back({id, stream, std::move(accepts), is_for_graph, std::this_thread::get_id()});
    any_open_ = true;
    return is_for_graph;
  }

  // What `open` said, unless there is no such scope.
  std::optional<bool> close(DeviceIndex device, MempoolId_t id) {
    const std::lock_guard lock(mutex_);
    const auto scope = std::find_if(open_.rbegin(), open_.rend(), [&](const Scope& open) {
      return open.id == id && open.stream.device_index() == device;
    });
    if (scope == open_.rend()) return std::nullopt;
    const bool was_for_graph = scope->is_for_graph;
    open_.erase(std::next(scope).base());
    any_open_ = !open_.empty();
    return was_for_graph;
  }

  // This thread is past a capture_begin, so the stream of its newest scope captures unless that has failed.
  void note_capture_began() {
    const std::lock_guard lock(mutex_);
    const auto scope = std::find_if(open_.rbegin(), open_.rend(), std::mem_fn(&Scope::is_this_threads));
    if (scope != open_.rend()) scope->has_begun = scope->is_for_graph;
  }

  // Closes this thread's scopes whose captures have ended without that. Another thread may be just about to.
  // `living` is a stream that the caller knows to exist, so that it can be asked even if it is external.
  std::vector<std::pair<DeviceIndex, MempoolId_t>> close_failed_captures(std::optional<CUDAStream> living) {
    std::vector<std::pair<DeviceIndex, MempoolId_t>> closed;
    const std::lock_guard lock(mutex_);
    std::erase_if(open_, [&](const Scope& scope) {
      const bool has_failed = scope.has_begun && scope.is_this_threads() &&
                              !(scope.stream == living ? is_capturing(scope.stream) : scope.may_be_capturing());
      if (has_failed) closed.emplace_back(scope.stream.device_index(), scope.id);
      return has_failed;
    });
    any_open_ = !open_.empty();
    return closed;
  }

  // The pool that takes an allocation on this stream, if any.
  std::optional<MempoolId_t> pool_for(DeviceIndex device, cudaStream_t handle) {
    return any_open_ ? ask_open(device, handle) : std::nullopt;
  }

  // `device` is -1 for any. It asks the driver, since a MemPool's scope is no capture, and a failed
  // capture never closes its own.
  bool may_be_capturing(int device) {
    if (!any_open_) return false;
    const std::lock_guard lock(mutex_);
    return std::any_of(open_.begin(), open_.end(), [&](const Scope& scope) {
      return (device == -1 || scope.stream.device_index() == device) && scope.may_be_capturing();
    });
  }

 private:
  // The newest scope wins.
  [[gnu::noinline]] std::optional<MempoolId_t> ask_open(DeviceIndex device, cudaStream_t handle) {
    const std::lock_guard lock(mutex_);
    const auto scope = std::find_if(open_.rbegin(), open_.rend(), [&](const Scope& open) {
      return open.stream.device_index() == device && open.accepts(handle);
    });
    if (scope == open_.rend()) return std::nullopt;
    if (!is_own(scope->stream)) library->watch_capture(device, handle);
    return scope->id;
  }

  struct Scope {
    MempoolId_t id;
    CUDAStream stream;  // The current one when it opened, which is the one that a graph captures.
    std::function<bool(cudaStream_t)> accepts;
    bool is_for_graph;
    std::thread::id thread;
    bool has_begun = false;

    bool is_this_threads() const { return thread == std::this_thread::get_id(); }
    bool may_be_capturing() const { return !is_own(stream) || is_capturing(stream); }
  };

  std::mutex mutex_;
  std::vector<Scope> open_;
  std::atomic<bool> any_open_{false};
};

inline Scopes& scopes = *new Scopes;

}  // namespace vmmpool
