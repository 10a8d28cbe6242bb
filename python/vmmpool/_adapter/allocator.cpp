// PyTorch's allocator interface, over the router. HAS_<name> is defined for each virtual method
// that this PyTorch declares; _adapter/__init__.py refuses a PyTorch with one that is not handled here.
#include <c10/cuda/CUDACachingAllocator.h>
#include <pthread.h>

#include "router.h"

namespace vmmpool {
namespace {

// Never destroyed: tensors are freed until the very end of the process.
Router* router;

// The one deleter of every tensor. Inductor compares against it.
void delete_block(void* pointer) {
  if (!pointer || router->free(pointer)) return;
  router->native_deleter(pointer);
  router->native_changed();
}

// No exception may reach the library. If PyTorch's streams cannot be asked, the driver fails the fence too.
bool forbids_fence(int device) noexcept {
  try {
    return router->native.initialized() && Streams::any_captures(static_cast<DeviceIndex>(device));
  } catch (const std::exception&) {
    return false;
  }
}

class Allocator final : public caching::CUDAAllocator {
  caching::CUDAAllocator& native = router->native;
  int device_count = 0;

  // torch.cuda.caching_allocator_enable(False) leaves everything to cudaMalloc.
  bool uncached() const { return !native.isEnabled(); }

  void check(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < device_count, "Invalid device argument ", int{device},
                ": did you call init?");
  }

  static void adopt(c10::DataPtr& data) {
    TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(router->native_deleter, delete_block));
  }

 public:
  std::string name() override { return "vmmpool"; }
  bool initialized() override { return native.initialized(); }

  void init(int count) override {
    native.init(count);
    // The configuration's fraction never goes through the setter.
    const double fraction = caching::CUDAAllocatorConfig::per_process_memory_fraction();
    while (device_count < count) {
      const auto device = static_cast<DeviceIndex>(device_count++);
      if (fraction < 1) router->set_fraction(fraction, device);
    }
  }

  // Blocks.

  c10::DataPtr allocate(size_t size) override {
    // Native refuses an exabyte in words of its own.
    if (uncached() || size >= size_t{1} << 60) return native.allocate(size);
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* pointer = router->allocate(size, stream);
    return {pointer, pointer, delete_block, stream.device()};
  }

  void* raw_alloc(size_t size) override { return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (uncached()) return native.raw_alloc_with_stream(size, stream);
    const CUDAStream current = c10::cuda::getCurrentCUDAStream();
    return current.stream() == stream ? router->allocate(size, current) : router->allocate(size, current, stream);
  }

  void raw_delete(void* pointer) override {
    if (router->free(pointer)) return;
    native.raw_delete(pointer);
    router->native_changed();
  }

  c10::DeleterFnPtr raw_deleter() const override { return uncached() ? native.raw_deleter() : delete_block; }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (!data.get() || data.get_deleter() != delete_block) return;
    if (router->record_stream(data.get(), stream)) return;
    // Native ignores a block whose deleter is not its own.
    c10::DataPtr theirs(data.get(), data.get(), router->native_deleter, data.device());
    const auto keep = c10::make_scope_exit([&] { theirs.release_context(); });
    native.recordStream(theirs, stream);
  }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const auto block = router->find(pointer);
    if (!block) return native.getBaseAllocation(pointer, size);
    if (size) *size = block->used();
    return pointer;
  }

  void enable(bool value) override { native.enable(value); }
  bool isEnabled() const override { return native.isEnabled(); }

  // Cache and budget.

  void emptyCache(MempoolId_t id) override {
    native.emptyCache(id);
    router->native_changed();
    if (id != MempoolId_t{0, 0}) return;
    for (DeviceIndex device = 0; device < device_count; ++device) router->trim(device);
  }

  // cuDNN's search sizes its workspace by this, and does not always survive a refusal.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    check(device);
    router->refresh(device);
    pool_stats_t stats;
    router->pool.check(router->pool.stats(device, &stats, sizeof stats));
    const uint64_t under_limit = stats.limit_bytes - std::min(stats.limit_bytes, stats.held_bytes);
    if (*largest == 0) *largest = std::min(native.getMemoryInfo(device).first, under_limit);
    *largest = std::max(*largest, stats.largest_free_bytes);
  }

  double getMemoryFraction(DeviceIndex device) override {
    check(device);
    return router->fraction(device);
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(device);
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction:", fraction, ". Please set within [0, 1].");
    router->set_fraction(fraction, device);
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native.getExpandableSegmentSizes(device);
  }

  // Statistics and history.

  DeviceStats getDeviceStats(DeviceIndex device) override {
    check(device);
    router->refresh(device);
    return router->ledger(device).stats();
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    native.resetAccumulatedStats(device);
    router->refresh(device);
    router->ledger(device).reset_accumulated();
  }

  void resetPeakStats(DeviceIndex device) override {
    native.resetPeakStats(device);
    router->refresh(device);
    router->ledger(device).reset_peaks();
  }

  caching::SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    if (id != MempoolId_t{0, 0}) return native.snapshot(id, include_traces);
    router->free_held_back();
    std::vector<caching::SegmentInfo> segments;
    const Origin origin = router->history.origin(caching::RecordContext::ALL);
    for (DeviceIndex device = 0; device < device_count; ++device) {
      router->ledger(device).append_segments(segments, origin);
    }
    caching::SnapshotInfo info = native.snapshot(id, include_traces);
    info.segments.insert(info.segments.end(), segments.begin(), segments.end());
    std::sort(info.segments.begin(), info.segments.end(), [](const auto& one, const auto& other) {
      return std::tie(one.device, one.address) < std::tie(other.device, other.address);
    });
    for (size_t device = 0; include_traces && device < info.device_traces.size(); ++device) {
      router->history.merge_into(info.device_traces[device], static_cast<DeviceIndex>(device));
    }
    return info;
  }

  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t capacity, caching::RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    native.recordHistory(enabled, gather, capacity, when, clear, skipped);
    router->history.configure(enabled, gather, capacity, when, clear, skipped);
  }

  bool isHistoryEnabled() override { return native.isHistoryEnabled(); }

  void recordAnnotation(const std::vector<std::pair<std::string, std::string>>& notes) override {
    native.recordAnnotation(notes);
  }

  void pushCompileContext(std::string& context) override {
    native.pushCompileContext(context);
    History::compile_contexts.push_back(context);
  }

  void popCompileContext() override {
    native.popCompileContext();
    if (!History::compile_contexts.empty()) History::compile_contexts.pop_back();
  }

  void setUserMetadata(const std::string& metadata) override { native.setUserMetadata(metadata); }
  std::string getUserMetadata() override { return native.getUserMetadata(); }

  void attachOutOfMemoryObserver(caching::OutOfMemoryObserver observer) override {
    router->observe(std::move(observer));
  }

  // NCCL registers each segment that it hears of, so it must not hear of pages that move.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native.attachAllocatorTraceTracker(std::move(tracker));
  }

  // Graphs and MemPools, whose memory is native's.

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter) override {
    check(device);
    router->streams.open(device, id, filter);
    try {
      native.beginAllocateToPool(device, id, std::move(filter));
    } catch (...) {
      router->streams.close(device, id);
      throw;
    }
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    router->streams.close(device, id);
    native.endAllocateToPool(device, id);
    router->free_held_back();
  }

  void releasePool(DeviceIndex device, MempoolId_t id) override { native.releasePool(device, id); }
  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return native.getPoolUseCount(device, id); }
  void setNoSplit(DeviceIndex device, MempoolId_t id) override { native.setNoSplit(device, id); }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> source) override {
    native.createOrIncrefPool(device, id, std::move(source));
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override {
    native.setUseOnOOM(device, id, use);
    if (use) router->lends_on_oom = true;
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& live) override {
    return native.checkPoolLiveAllocations(device, id, live);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    return native.getCheckpointState(device, id);
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                std::shared_ptr<caching::AllocatorState> state) override {
    caching::CheckpointDelta delta = native.setCheckpointPoolState(device, std::move(state));
    for (c10::DataPtr& data : delta.dataptrs_allocd) adopt(data);
    router->refresh(device);
    return delta;
  }

  // Other devices and processes.

  void enablePeerAccess(DeviceIndex device, DeviceIndex target) override {
    native.enablePeerAccess(device, target);
    router->pool.check(router->pool.enable_peer(target, device));
  }

  // Between devices that are not peers, only the peer form can copy mapped pages.
  cudaError_t memcpyAsync(void* to, int to_device, const void* from, int from_device, size_t size,
                          cudaStream_t stream, bool peers) override {
    if (peers || to_device == from_device) {
      return native.memcpyAsync(to, to_device, from, from_device, size, stream, peers);
    }
    return cudaMemcpyPeerAsync(to, to_device, from, from_device, size, stream);
  }

  void copy_data(void* to, const void* from, size_t size) const override { native.copy_data(to, from, size); }

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    TORCH_CHECK(!router->find(pointer),
                "This tensor is in vmmpool's memory, which cannot be sent to another process. Make it, or a"
                " clone() of it, under `with vmmpool.torch.fixed():`.");
    return native.shareIpcHandle(pointer);
  }

  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return native.getIpcDevPtr(std::move(handle)); }

  // Added after PyTorch 2.11.

#ifdef HAS_markCaptureBegin
  void markCaptureBegin(DeviceIndex device) override { native.markCaptureBegin(device); }
  void markCaptureEnd(DeviceIndex device) override { native.markCaptureEnd(device); }
#endif

#ifdef HAS_isCaptureContext
  bool isCaptureContext(DeviceIndex device) override { return native.isCaptureContext(device); }
#endif

#ifdef HAS_supportsUserMetadata
  bool supportsUserMetadata() override { return native.supportsUserMetadata(); }
#endif

#ifdef HAS_attachOomRejectionObserver
  void attachOomRejectionObserver(caching::OomRejectionObserver observer) override {
    native.attachOomRejectionObserver(std::move(observer));
  }
#endif

#ifdef HAS_getContextForPointer
  Context getContextForPointer(const void* pointer) override {
    const auto block = router->find(pointer);
    return block ? block->frames : native.getContextForPointer(pointer);
  }
#endif

#ifdef HAS_annotateMemory
  void annotateMemory(const void* pointer, const std::string& metadata) override {
    const auto block = router->find(pointer);
    if (!block) return native.annotateMemory(pointer, metadata);
    Origin origin = router->history.origin(caching::RecordContext::ALLOC);
    origin.metadata = metadata;
    router->history.record(Action::ANNOTATE, block->device(), block->address, block->requested, block->stream, origin);
  }
#endif

#ifdef HAS_allocation_stream_info
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* pointer) const override {
    const auto block = router->find(pointer);
    return block ? c10::AllocationStreamInfo{block->stream, 0, false} : native.allocation_stream_info(pointer);
  }
#endif

#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    c10::DataPtr data = native.allocateWithAddress(size, address);
    adopt(data);
    router->refresh(data.device().index());
    return data;
  }
#endif

#ifdef HAS_restoreExpandableSegment
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t id, bool small, size_t address,
                                size_t reserved, size_t segment, caching::Expandable_Segments_Handle_Type handles,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    native.restoreExpandableSegment(device, stream, id, small, address, reserved, segment, handles, mapped);
    router->refresh(device);
  }
#endif
};

// Under PYTORCH_NO_CUDA_MEMORY_CACHING, switching the cache off changes nothing.
bool never_caches(caching::CUDAAllocator& native) {
  native.enable(false);
  const c10::DeleterFnPtr uncached = native.raw_deleter();
  native.enable(true);
  return native.raw_deleter() == uncached;
}

}  // namespace
}  // namespace vmmpool

enum Outcome { kInstalled, kStarted, kNeverCaches, kFailed };

// Makes the adapter PyTorch's allocator. After kFailed, `*reason` says why.
extern "C" __attribute__((visibility("default"))) Outcome vmmpool_install(void* library, const char** reason) {
  using namespace vmmpool;
  try {
    caching::CUDAAllocator& native = *caching::get();
    if (native.initialized()) return kStarted;
    const bool enabled = native.isEnabled();
    const auto restore = c10::make_scope_exit([&] { native.enable(enabled); });
    if (never_caches(native)) return kNeverCaches;
    router = new Router(library, native);
    router->pool.private_set_capture_probe(forbids_fence);
    pthread_atfork(nullptr, nullptr, [] { router->forked = router->native.initialized(); });
    auto* allocator = new Allocator;
    caching::allocator = allocator;
    c10::SetAllocator(c10::kCUDA, allocator, 255);
    return kInstalled;
  } catch (const c10::Error& error) {
    static std::string text;
    text = error.what_without_backtrace();
    *reason = text.c_str();
    return kFailed;
  }
}
