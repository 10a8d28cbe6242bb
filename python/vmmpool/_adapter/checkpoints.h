// What Inductor's graph trees ask of a pool: its live tensors, and a return to an earlier set of them.
#pragma once

#include <algorithm>
#include <memory>
#include <unordered_set>
#include <vector>

#include "tensors.h"

namespace vmmpool {

inline std::vector<ffi::Block> tensors_of_pool(DeviceIndex device, MempoolId_t id, bool is_checkpoint = false) {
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
  std::shared_ptr<caching::AllocatorState> natives;  // For tensors that were made in the pool under fixed().
};

inline bool has_exactly(DeviceIndex device, MempoolId_t id, std::unordered_set<void*> live) {
  const auto was_listed = [&](const ffi::Block& tensor) { return live.erase(pointer_to(tensor)) > 0; };
  return std::ranges::all_of(tensors_of_pool(device, id), was_listed) &&
         native->checkPoolLiveAllocations(device, id, live);
}

inline std::shared_ptr<Checkpoint> take_checkpoint(DeviceIndex device, MempoolId_t id) {
  auto checkpoint = std::make_shared<Checkpoint>();
  checkpoint->id = id;
  checkpoint->natives = native->getCheckpointState(device, id);
  checkpoint->tensors = tensors_of_pool(device, id, true);
  return checkpoint;
}

inline caching::CheckpointDelta restore_checkpoint(DeviceIndex device,
                                                   const std::shared_ptr<caching::AllocatorState>& state) {
  const auto checkpoint = std::dynamic_pointer_cast<Checkpoint>(state);
  TORCH_CHECK(checkpoint, "Expected a checkpoint of this allocator's");
  const auto& tensors = checkpoint->tensors;
  caching::CheckpointDelta delta = native->setCheckpointPoolState(device, checkpoint->natives);
  for (c10::DataPtr& data : delta.dataptrs_allocd) adopt(data);
  for (const auto& tensor : tensors_of_pool(device, checkpoint->id)) delta.ptrs_freed.push_back(pointer_to(tensor));
  library->check(observed<caching::RecordContext::STATE>(library->restore_pool, device, to_ffi(checkpoint->id),
                                                         tensors.data(), tensors.size()));
  for (const auto& tensor : tensors) delta.dataptrs_allocd.push_back(owning(pointer_to(tensor), device));
  refresh(device);
  return delta;
}

}  // namespace vmmpool
