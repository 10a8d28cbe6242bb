// PyTorch's allocator interface, translated into calls of the library, whose src/torch holds the
// policy and the counts. HAS_<name> is defined for each virtual method that this PyTorch declares;
// _adapter/__init__.py refuses a PyTorch with one that is not handled here.
#pragma once

#include <c10/cuda/CUDACachingAllocator.h>

#include "checkpoints.h"
#include "history.h"
#include "out_of_memory.h"
#include "pools.h"
#include "sharing.h"
#include "statistics.h"
#include "tensors.h"

namespace vmmpool {

class Allocator final : public caching::CUDAAllocator {
  caching::CUDAAllocator& native = *vmmpool::native;

  // torch.cuda.caching_allocator_enable(False) leaves everything to cudaMalloc.
  bool uncached() const { return !native.isEnabled(); }

  void check(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < device_count, "Invalid device argument ", int{device},
                ": did you call init?");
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
      fractions[device] = 1;
      if (fraction < 1) setMemoryFraction(fraction, device);
    }
  }

  // Blocks.

  c10::DataPtr allocate(size_t size) override {
    // Native refuses an exabyte in words of its own.
    if (uncached() || size >= size_t{1} << 60) return native.allocate(size);
    const CUDAStream stream = c10::cuda::getCurrentCUDAStream();
    void* pointer = allocate_on(size, stream.device_index(), stream.stream(), is_own(stream));
    return {pointer, pointer, delete_block, stream.unwrap().device()};
  }

  void* raw_alloc(size_t size) override { return raw_alloc_with_stream(size, c10::cuda::getCurrentCUDAStream()); }

  void* raw_alloc_with_stream(size_t size, cudaStream_t stream) override {
    if (uncached()) return native.raw_alloc_with_stream(size, stream);
    const CUDAStream current = c10::cuda::getCurrentCUDAStream();
    return allocate_on(size, current.device_index(), stream, current.stream() == stream && is_own(current));
  }

  void raw_delete(void* pointer) override {
    if (free_in_pool(pointer)) return;
    native.raw_delete(pointer);
    library->native_changed();
  }

  c10::DeleterFnPtr raw_deleter() const override { return uncached() ? native.raw_deleter() : delete_block; }

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override { record_stream(data, stream); }

  void* getBaseAllocation(void* pointer, size_t* size) override {
    const auto block = find_in_pool(pointer);
    if (!block) return native.getBaseAllocation(pointer, size);
    if (size) *size = block->used;
    return pointer;
  }

  void enable(bool value) override { native.enable(value); }
  bool isEnabled() const override { return native.isEnabled(); }

  // Cache and budget.

  void emptyCache(MempoolId_t id) override {
    if (forked) return;
    pools.end_failed_captures();
    native.emptyCache(id);
    library->native_changed();
    for (DeviceIndex device = 0; device < device_count; ++device) {
      library->check(id == kNoPool ? observed(library->trim, device)
                                   : observed(library->trim_pool, device, to_ffi(id)));
    }
  }

  // cuDNN's search sizes its workspace by this, and does not always survive a refusal.
  void cacheInfo(DeviceIndex device, size_t* largest) override {
    check(device);
    refresh(device);
    size_t room = 0;
    library->check(library->largest_request(device, native.getMemoryInfo(device).first, room));
    *largest = std::max(*largest, room);
  }

  double getMemoryFraction(DeviceIndex device) override {
    check(device);
    return fractions[device];
  }

  void setMemoryFraction(double fraction, DeviceIndex device) override {
    check(device);
    TORCH_CHECK(0 <= fraction && fraction <= 1, "invalid fraction:", fraction, ". Please set within [0, 1].");
    fractions[device] = fraction;
    library->set_fraction(fraction, device);
    refresh(device);
  }

  std::vector<caching::StreamSegmentSize> getExpandableSegmentSizes(DeviceIndex device) override {
    return native.getExpandableSegmentSizes(device);
  }

  // Statistics and history.

  DeviceStats getDeviceStats(DeviceIndex device) override {
    check(device);
    return statistics(device);
  }

  void resetAccumulatedStats(DeviceIndex device) override {
    native.resetAccumulatedStats(device);
    refresh(device, ffi::Refresh::kResetAccumulated);
  }

  void resetPeakStats(DeviceIndex device) override {
    native.resetPeakStats(device);
    refresh(device, ffi::Refresh::kResetPeaks);
  }

  caching::SnapshotInfo snapshot(MempoolId_t id, bool include_traces) override {
    return take_snapshot(id, include_traces);
  }

  void recordHistory(bool enabled, caching::CreateContextFn gather, size_t capacity, caching::RecordContext when,
                     bool clear, const std::vector<std::string>& skipped) override {
    native.recordHistory(enabled, gather, capacity, when, clear, skipped);
    history.configure(enabled, gather, capacity, when, clear, skipped);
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
    refusals.attach(std::move(observer));
  }

  // NCCL registers each segment that it hears of, so it must not hear of pages that move.
  void attachAllocatorTraceTracker(caching::AllocatorTraceTracker tracker) override {
    native.attachAllocatorTraceTracker(std::move(tracker));
  }

  // Graphs and MemPools.

  void beginAllocateToPool(DeviceIndex device, MempoolId_t id, std::function<bool(cudaStream_t)> filter) override {
    check(device);
    pools.begin(device, id, std::move(filter));
  }

  void endAllocateToPool(DeviceIndex device, MempoolId_t id) override {
    pools.end(device, id);
    // This makes the frees that were held back for a capture.
    refresh(device);
  }

  void createOrIncrefPool(DeviceIndex device, MempoolId_t id, std::shared_ptr<CUDAAllocator> source) override {
    pools.add_user(device, id, std::move(source));
  }

  // A forked child has nothing to release, and another thread of its parent may have held a lock.
  void releasePool(DeviceIndex device, MempoolId_t id) override {
    if (!forked) pools.remove_user(device, id);
  }

  int getPoolUseCount(DeviceIndex device, MempoolId_t id) override { return pools.users(device, id); }

  void setNoSplit(DeviceIndex device, MempoolId_t id) override {
    native.setNoSplit(device, id);
    note(device, id, ffi::PoolEvent::kNoSplit);
  }

  void setUseOnOOM(DeviceIndex device, MempoolId_t id, bool use) override {
    native.setUseOnOOM(device, id, use);
    if (!forked) note(device, id, use ? ffi::PoolEvent::kLends : ffi::PoolEvent::kStopsLending);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& live) override {
    return has_exactly(device, id, live);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    return take_checkpoint(device, id);
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                  std::shared_ptr<caching::AllocatorState> state) override {
    return restore_checkpoint(device, state);
  }

  // Other devices and processes.

  void enablePeerAccess(DeviceIndex device, DeviceIndex target) override {
    native.enablePeerAccess(device, target);
    library->check(library->enable_peer(target, device));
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

  caching::ShareableHandle shareIpcHandle(void* pointer) override { return share(pointer); }
  std::shared_ptr<void> getIpcDevPtr(std::string handle) override { return open_shared(std::move(handle)); }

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
    const auto block = find_in_pool(pointer);
    return block ? history.frames_of(*block) : native.getContextForPointer(pointer);
  }
#endif

#ifdef HAS_annotateMemory
  void annotateMemory(const void* pointer, const std::string& metadata) override {
    const auto block = find_in_pool(pointer);
    if (!block) return native.annotateMemory(pointer, metadata);
    Origin origin = history.origin(caching::RecordContext::ALLOC);
    origin.metadata = metadata;
    history.record(Action::ANNOTATE, *block, origin);
  }
#endif

#ifdef HAS_allocation_stream_info
  std::optional<c10::AllocationStreamInfo> allocation_stream_info(const void* pointer) const override {
    const auto block = find_in_pool(pointer);
    if (!block) return native.allocation_stream_info(pointer);
    const auto device = static_cast<DeviceIndex>(block->device);
    const auto has_handle = [&](CUDAStream stream) { return stream.stream() == block->stream; };
    const auto side = block->stream ? find_side_stream(device, has_handle) : std::nullopt;
    return c10::AllocationStreamInfo{side.value_or(c10::cuda::getDefaultCUDAStream(device)), 0, false};
  }
#endif

#ifdef HAS_allocateWithAddress
  c10::DataPtr allocateWithAddress(size_t size, void* address) override {
    if (size > 0 && allocate_at(size, address)) return owning(address, c10::cuda::current_device());
    c10::DataPtr data = native.allocateWithAddress(size, address);
    adopt(data);
    refresh(data.device().index());
    return data;
  }
#endif

#ifdef HAS_restoreExpandableSegment
  void restoreExpandableSegment(DeviceIndex device, cudaStream_t stream, MempoolId_t id, bool small, size_t address,
                                size_t reserved, size_t segment, caching::Expandable_Segments_Handle_Type handles,
                                const std::vector<std::pair<size_t, size_t>>& mapped) override {
    native.restoreExpandableSegment(device, stream, id, small, address, reserved, segment, handles, mapped);
    refresh(device);
  }
#endif
};

}  // namespace vmmpool
