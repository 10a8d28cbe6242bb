// PyTorch's allocator interface, translated into calls of the library, whose src/torch holds the
// policy and the counts. HAS_<name> is defined for each virtual method that this PyTorch declares;
// _adapter/__init__.py refuses a PyTorch with one that is not handled here.
#include <c10/cuda/CUDACachingAllocator.h>
#include <c10/util/ScopeExit.h>
#include <pthread.h>

#include "history.h"
#include "host.h"
#include "library.h"
#include "pools.h"
#include "scopes.h"

namespace vmmpool {
namespace {

c10::DeleterFnPtr native_deleter;
bool forked = false;  // After CUDA had started.

// False if the tensor is not the pool's. A forked child has nothing to free, and another thread of
// its parent may have held a lock.
C10_ALWAYS_INLINE bool free_in_pool(void* pointer) { return forked || observed(library->free_tensor, pointer); }

// The one deleter of every tensor. Inductor compares against it.
void delete_block(void* pointer) {
  if (!pointer || free_in_pool(pointer)) return;
  try {
    native_deleter(pointer);
  } catch (const c10::Error& error) {
    // Neither allocator knows a tensor of the pool's that a device reset has taken.
    warn_not_freed(error.what_without_backtrace());
  }
  library->native_changed();
}

std::optional<ffi::Block> find_in_pool(const void* pointer) {
  ffi::Block block{};
  return library->find_tensor(pointer, block) ? std::optional(block) : std::nullopt;
}

// Brings the library's counts up to date with both allocators.
ffi::Stats refresh(DeviceIndex device, ffi::Refresh reset = ffi::Refresh::kOnly) {
  ffi::Stats stats{};
  library->check(observed(library->refresh, device, reset, stats));
  return stats;
}

void append_segment(void* segments, bool is_small, const ffi::SegmentPart* parts, size_t count) noexcept {
  caching::SegmentInfo& segment = static_cast<std::vector<caching::SegmentInfo>*>(segments)->emplace_back();
  segment.device = static_cast<DeviceIndex>(parts->block.device);
  segment.address = parts->block.address;
  segment.owner_private_pool_id = pool_at(segment.address);
  segment.is_large = !is_small;
  segment.is_expandable = true;
  for (const auto& [block, state] : c10::ArrayRef(parts, count)) {
    caching::BlockInfo& info = segment.blocks.emplace_back();
    info.size = block.used;
    segment.total_size += block.used;
    if (state == ffi::State::kIdle) continue;
    info.requested_size = block.requested;
    info.allocated = state == ffi::State::kAllocated;
    info.active = true;
    info.context_when_allocated = history.frames_of(block);
    segment.allocated_size += info.allocated ? block.used : 0;
    segment.active_size += block.used;
    segment.requested_size += block.requested;
  }
}

std::vector<ffi::Block> tensors_of_pool(DeviceIndex device, MempoolId_t id, bool is_checkpoint = false) {
  std::vector<ffi::Block> tensors;
  const ffi::BlockVisitor append = [](void* list, const ffi::Block& block) noexcept {
    static_cast<std::vector<ffi::Block>*>(list)->push_back(block);
  };
  library->check(observed(library->tensors_of_pool, device, to_ffi(id), is_checkpoint, append, &tensors));
  return tensors;
}

struct Checkpoint final : caching::AllocatorState {
  MempoolId_t id;
  std::vector<ffi::Block> tensors;
  std::shared_ptr<caching::AllocatorState> natives;
};

class Allocator final : public caching::CUDAAllocator {
  caching::CUDAAllocator& native = *vmmpool::native;
  int device_count = 0;
  std::array<std::atomic<double>, C10_COMPILE_TIME_MAX_GPUS> fractions;
  std::atomic<double> collection_threshold{0};
  std::mutex observers_mutex;
  std::vector<caching::OutOfMemoryObserver> observers;

  // torch.cuda.caching_allocator_enable(False) leaves everything to cudaMalloc.
  bool uncached() const { return !native.isEnabled(); }

  void check(DeviceIndex device) const {
    TORCH_CHECK(0 <= device && device < device_count, "Invalid device argument ", int{device},
                ": did you call init?");
  }

  static void adopt(c10::DataPtr& data) {
    TORCH_INTERNAL_ASSERT(data.compare_exchange_deleter(native_deleter, delete_block));
  }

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
    if (!pointer) refuse(size, device, stream);
    return pointer;
  }

  [[noreturn, gnu::cold, gnu::noinline]] void refuse(size_t size, DeviceIndex device, cudaStream_t stream) {
    if (library->last_status() != POOL_ERROR_OUT_OF_MEMORY) library->check(library->last_status());
    out_of_memory(size, device, stream, library->last_error());
  }

  // The text follows PyTorch's, which tools parse.
  [[noreturn]] void out_of_memory(size_t size, DeviceIndex device, cudaStream_t stream, const std::string& reason) {
    using c10::CachingAllocator::format_size;
    const DeviceStats stats = getDeviceStats(device);
    const auto [free, total] = native.getMemoryInfo(device);
    const size_t allocated = stats.allocated_bytes[0].current, reserved = stats.reserved_bytes[0].current;
    const auto allowed = static_cast<size_t>(fractions[device] * static_cast<double>(total));
    // In this one event, PyTorch keeps the free bytes where the address would be.
    history.record(Action::OOM, {0, free, size, size, stream, device}, history.origin(caching::RecordContext::STATE));
    c10::reportOutOfMemoryToProfiler(static_cast<int64_t>(size), allocated, reserved, cuda(device));
    std::unique_lock lock(observers_mutex);
    const auto copies = observers;
    lock.unlock();
    for (const auto& observer : copies) observer(device, size, allowed, free);
    TORCH_CHECK_WITH(OutOfMemoryError, false, "CUDA out of memory. Tried to allocate ", format_size(size), ". GPU ",
                     int{device}, " has a total capacity of ", format_size(total), " of which ", format_size(free),
                     " is free. ", allowed < total ? format_size(allowed) + " allowed; " : "",
                     "Of the allocated memory ", format_size(allocated), " is allocated by PyTorch, and ",
                     format_size(reserved - allocated), " is reserved by PyTorch but unallocated.\nvmmpool: ", reason);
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

  void recordStream(const c10::DataPtr& data, CUDAStream stream) override {
    if (!data.get() || data.get_deleter() != delete_block) return;
    bool is_pools = false;
    library->check(library->record_tensor(data.get(), stream, stream.device_index(), is_own(stream), is_pools));
    if (is_pools) return;
    // Native ignores a block whose deleter is not its own.
    c10::DataPtr theirs(data.get(), data.get(), native_deleter, data.device());
    const auto keep = c10::make_scope_exit([&] { theirs.release_context(); });
    native.recordStream(theirs, stream);
  }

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
      library->check(id == MempoolId_t{0, 0} ? observed(library->trim, device) : observed(library->trim_pool, device, to_ffi(id)));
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
    const ffi::Stats ours = refresh(device);
    DeviceStats sum = native.getDeviceStats(device);
    for (size_t measure = 0; measure < ffi::kMeasures; ++measure) {
      for (size_t size = 0; size < ffi::kSizeClasses; ++size) {
        const ffi::Stat& from = ours.measures[measure][size];
        auto& to = (sum.*kMeasureFields[measure])[size];
        to.current = from.current;
        to.peak = from.peak;
        to.allocated += from.allocated;
        to.freed += from.freed;
      }
    }
    sum.num_device_alloc += ours.maps;
    sum.num_device_free += ours.unmaps;
    // Native's own two count failures that the pool then made room for.
    sum.num_alloc_retries = ours.retries;
    sum.num_ooms = ours.ooms;
    return sum;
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
    std::vector<caching::SegmentInfo> segments;
    for (DeviceIndex device = 0; device < device_count; ++device) {
      library->check(observed(library->segments, device, append_segment, &segments));
    }
    std::erase_if(segments, [&](const auto& segment) { return id != MempoolId_t{0, 0} && segment.owner_private_pool_id != id; });
    caching::SnapshotInfo info = native.snapshot(id, include_traces);
    info.segments.insert(info.segments.end(), segments.begin(), segments.end());
    std::sort(info.segments.begin(), info.segments.end(), [](const auto& one, const auto& other) {
      return std::tie(one.device, one.address) < std::tie(other.device, other.address);
    });
    for (size_t device = 0; include_traces && device < info.device_traces.size(); ++device) {
      history.merge_into(info.device_traces[device], static_cast<DeviceIndex>(device));
    }
    return info;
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
    const std::lock_guard lock(observers_mutex);
    observers.push_back(std::move(observer));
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
    if (use) native_lends = true;
    if (!forked) note(device, id, use ? ffi::PoolEvent::kLends : ffi::PoolEvent::kStopsLending);
  }

  bool checkPoolLiveAllocations(DeviceIndex device, MempoolId_t id, const std::unordered_set<void*>& live) override {
    std::unordered_set<void*> natives = live;
    const auto is_expected = [&](const ffi::Block& tensor) { return natives.erase(reinterpret_cast<void*>(tensor.address)) > 0; };
    return std::ranges::all_of(tensors_of_pool(device, id), is_expected) && native.checkPoolLiveAllocations(device, id, natives);
  }

  std::shared_ptr<caching::AllocatorState> getCheckpointState(DeviceIndex device, MempoolId_t id) override {
    auto checkpoint = std::make_shared<Checkpoint>();
    checkpoint->id = id;
    checkpoint->natives = native.getCheckpointState(device, id);
    checkpoint->tensors = tensors_of_pool(device, id, true);
    return checkpoint;
  }

  caching::CheckpointDelta setCheckpointPoolState(DeviceIndex device,
                                                std::shared_ptr<caching::AllocatorState> state) override {
    const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
    TORCH_CHECK(checkpoint, "Expected a checkpoint of this allocator's");
    const auto& tensors = checkpoint->tensors;
    caching::CheckpointDelta delta = native.setCheckpointPoolState(device, checkpoint->natives);
    for (c10::DataPtr& data : delta.dataptrs_allocd) adopt(data);
    for (const auto& tensor : tensors_of_pool(device, checkpoint->id)) delta.ptrs_freed.push_back(reinterpret_cast<void*>(tensor.address));
    library->check(observed<caching::RecordContext::STATE>(library->restore_pool, device, to_ffi(checkpoint->id), tensors.data(), tensors.size()));
    for (const auto& tensor : tensors) {
      void* pointer = reinterpret_cast<void*>(tensor.address);
      delta.dataptrs_allocd.emplace_back(pointer, pointer, delete_block, cuda(device));
    }
    refresh(device);
    return delta;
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

  caching::ShareableHandle shareIpcHandle(void* pointer) override {
    TORCH_CHECK(!find_in_pool(pointer),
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

// Under PYTORCH_NO_CUDA_MEMORY_CACHING, switching the cache off changes nothing.
bool never_caches(caching::CUDAAllocator& native) {
  native.enable(false);
  const c10::DeleterFnPtr uncached = native.raw_deleter();
  native.enable(true);
  return native.raw_deleter() == uncached;
}

}  // namespace
}  // namespace vmmpool

// The package calls this after each capture_begin, whether or not that has failed.
extern "C" __attribute__((visibility("default"))) void vmmpool_capture_began() { vmmpool::scopes.note_capture_began(); }

enum Outcome { kInstalled, kStarted, kNeverCaches, kFailed };

// Makes the adapter PyTorch's allocator. After kFailed, `*reason` says why.
extern "C" __attribute__((visibility("default"))) Outcome vmmpool_install(void* handle, const char** reason) {
  using namespace vmmpool;
  try {
    caching::CUDAAllocator& current = *caching::get();
    if (current.initialized()) return kStarted;
    const bool enabled = current.isEnabled();
    const auto restore = c10::make_scope_exit([&] { current.enable(enabled); });
    if (never_caches(current)) return kNeverCaches;
    library = new Library(handle);
    native = &current;
    native_deleter = native->raw_deleter();
    library->attach(kHost);
    pthread_atfork(nullptr, nullptr, [] { forked = native->initialized(); });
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
