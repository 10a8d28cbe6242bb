// Allocations, frees, idle memory and CUDA's pools. unchanged.h says what a case must do.
#include "unchanged.h"

// Fills the device with blocks, and frees them.
static void fill_and_free(std::size_t bytes) {
  std::vector<void*> blocks(capacity / bytes);
  for (void*& block : blocks) block = allocate(bytes);
  for (void* block : blocks) OK(cudaFree(block));
}

CASE(a_reused_block_is_one_whole_allocation) {
  for (const std::size_t size : {std::size_t{1000}, 7 * MiB + 1}) {
    OK(cudaFree(allocate(size)));
    void* block = allocate(size + 20);
    CUdeviceptr base;
    std::size_t range;
    OK(cuMemGetAddressRange(&base, &range, address(block) + size + 19));
    CHECK(base == address(block) && range >= size + 20);
  }
}

CASE(a_reused_block_opens_in_another_process) {
  cudaIpcMemHandle_t handle;
  char back[6] = {};
  if (std::getenv("IMPORTER")) {
    void* block;
    CHECK(read(0, &handle, sizeof handle) == sizeof handle);
    OK(cudaIpcOpenMemHandle(&block, handle, cudaIpcMemLazyEnablePeerAccess));
    OK(cudaMemcpy(back, block, 6, cudaMemcpyDeviceToHost));
    CHECK(std::strcmp(back, "later") == 0);
    return;
  }
  setenv("IMPORTER", "1", 1);
  const std::string importer = "/proc/" + std::to_string(getpid()) + "/exe " + __func__;
  allocate(MiB);
  void* first = allocate(MiB);
  OK(cudaMemcpy(first, "first", 6, cudaMemcpyHostToDevice));
  OK(cudaIpcGetMemHandle(&handle, first));
  OK(cudaFree(first));
  void* later = allocate(MiB);
  OK(cudaMemcpy(later, "later", 6, cudaMemcpyHostToDevice));
  OK(cudaIpcGetMemHandle(&handle, later));
  FILE* pipe = popen(importer.c_str(), "w");
  CHECK(std::fwrite(&handle, sizeof handle, 1, pipe) == 1 && pclose(pipe) == 0);
}

CASE(a_copy_needs_no_peer_access) {
  void* source = allocate(8 * MiB);
  OK(cudaSetDevice(1));
  OK(cudaMemcpy(allocate(8 * MiB), source, 8 * MiB, cudaMemcpyDeviceToDevice));
}

CASE(a_missed_free_whose_address_comes_back_to_the_hooks) {
  void* first = allocate(8 * MiB);
  OK(MISSED(cudaFree)(first));
  void* second = allocate(2 * MiB);
  CHECK(second == first);
  OK(cudaFree(second));
  OK(cudaMemset(allocate(8 * MiB), 1, 8 * MiB));
  CHECK(free_bytes() == capacity - 8 * MiB);
}

CASE(a_missed_free_whose_address_goes_to_someone_else) {
  void *first = allocate(8 * MiB), *theirs;
  OK(MISSED(cudaFree)(first));
  OK(MISSED(cudaMalloc)(&theirs, 2 * MiB));
  CHECK(theirs == first);
  OK(cudaFree(theirs));
  CHECK(counts().held_bytes == 0);
  OK(cudaMemset(allocate(8 * MiB), 1, 8 * MiB));
}

// The second free is the program's bug, but must not cost a third party its memory.
CASE(an_idle_allocation_that_is_freed_again_unseen) {
  void* theirs[2];
  for (void*& block : theirs) {
    void* ours = allocate(8 * MiB);
    OK(cudaFree(ours));
    MISSED(cudaFree)(ours);
    OK(MISSED(cudaMalloc)(&block, 8 * MiB));
    CHECK(block == ours);
    if (&block == theirs) CHECK(allocate(8 * MiB) != block);
  }
  CHECK(free_bytes() == capacity - 24 * MiB);
}

CASE(an_unread_error_outlasts_an_allocation_that_needs_idle_memory) {
  void* block;
  std::size_t pitch;
  OK(cudaFree(allocate(capacity / 8)));
  CHECK(cudaSetDevice(-1) != cudaSuccess);
  OK(cudaMallocPitch(&block, &pitch, MiB, capacity / MiB));
  CHECK(cudaGetLastError() != cudaSuccess);
}

CASE(what_is_called_free_can_be_had_from_the_driver) {
  const cudaStream_t stream = new_stream();
  OK(cudaFree(allocate(64 * MiB)));
  OK(cudaFreeAsync(allocate(64 * MiB, stream), stream));
  OK(cudaStreamSynchronize(stream));
  CHECK(free_bytes() == capacity);
  a_missed_library_can_have(capacity);

  std::size_t free, total;
  OK(cudaFree(allocate(64 * MiB)));
  OK(cuMemGetInfo(&free, &total));
  CHECK(free == capacity);
}

CASE(asking_what_is_free_does_not_wait) {
  const cudaStream_t stream = new_stream();
  void* block = allocate(64 * MiB, stream);
  OK(cudaMemsetAsync(block, 1, 64 * MiB, stream));
  OK(cudaFreeAsync(block, stream));
  free_bytes();
  CHECK(counts().stalls == 0);
}

CASE(a_library_that_never_asks_has_three_quarters) {
  fill_and_free(8 * MiB);
  a_missed_library_can_have(capacity / 4 * 3);
  allocate(capacity / 2);
  a_missed_library_can_have(capacity / 8 * 3);
}

CASE(the_bound_follows_what_others_take) {
  CUdeviceptr theirs;
  void* ours = allocate(128 * MiB);
  OK(DRIVER(cuMemAlloc_v2)(&theirs, 768 * MiB));
  OK(cudaFree(ours));
  a_missed_library_can_have(192 * MiB);
}

CASE(each_wait_bounds_idle_asynchronous_memory) {
  const cudaStream_t stream = new_stream();
  cudaEvent_t event;
  OK(cudaEventCreate(&event));
  for (int wait = 0; wait < 3; wait++) {
    void* block = allocate(900 * MiB, stream);
    OK(cudaMemsetAsync(block, 1, MiB, stream));
    OK(cudaFreeAsync(block, stream));
    OK(cudaEventRecord(event, stream));
    if (wait == 0) OK(cudaStreamSynchronize(stream));
    if (wait == 1) OK(cudaEventSynchronize(event));
    if (wait == 2) OK(cudaDeviceSynchronize());
    a_missed_library_can_have(capacity / 4 * 3);
  }
}

CASE(every_allocator_can_have_the_whole_device) {
  const cudaStream_t stream = new_stream();
  fill_and_free(8 * MiB);
  OK(cudaFree(allocate(capacity)));
  fill_and_free(8 * MiB);
  OK(cudaFreeAsync(allocate(capacity, stream), stream));
  OK(cudaFree(allocate(capacity)));

  CUdeviceptr plain;
  fill_and_free(8 * MiB);
  OK(cuMemAlloc(&plain, capacity));
  OK(cuMemFree(plain));

  void* managed;
  cudasim_set("oversubscribe", 0);
  fill_and_free(8 * MiB);
  OK(cudaMallocManaged(&managed, capacity));
  OK(cudaFree(managed));

  CUmemGenericAllocationHandle handle;
  CUmemAllocationProp where{};
  where.type = CU_MEM_ALLOCATION_TYPE_PINNED;
  where.location.type = CU_MEM_LOCATION_TYPE_DEVICE;
  fill_and_free(8 * MiB);
  OK(cudaSetDevice(1));
  OK(cuMemCreate(&handle, capacity, &where, 0));
  OK(cudaGetLastError());
}

CASE(reuse_takes_no_more_of_the_device) {
  OK(cudaFree(allocate(66 * MiB)));
  allocate(64 * MiB);
  allocate(capacity - 64 * MiB);
}

CASE(threads_share_a_full_device) {
  std::vector<std::thread> threads;
  for (std::size_t i = 0; i < 4; i++) {
    threads.emplace_back([i] {
      for (std::size_t round = 0; round < 200; round++) {
        const std::size_t size = capacity / 4 - (round * 7 + i) % 100 * 2 * MiB;
        void* block = allocate(size);
        OK(cudasim_write(cudaStreamPerThread, address(block), size));
        OK(cudaFree(block));
      }
    });
  }
  for (auto& thread : threads) thread.join();
}

CASE(a_free_waits_for_the_current_device) {
  void* block = allocate(MiB);
  OK(cudaSetDevice(1));
  const cudaStream_t stream = new_stream();
  OK(cudasim_write(stream, 0, 0));
  OK(cudaFree(block));
  OK(cudaStreamQuery(stream));
}

CASE(replaced_a_free_waits_for_an_enabled_peer) {
  void* block = allocate(MiB);
  OK(cudaSetDevice(1));
  OK(cudaDeviceEnablePeerAccess(0, 0));
  OK(cudasim_write(new_stream(), address(block), MiB));
  OK(cudaSetDevice(0));
  OK(cudaFree(block));
  CHECK(allocate(MiB) == block);
  OK(cudasim_write(new_stream(), address(block), MiB));
}

CASE(replaced_a_free_of_asynchronous_memory_does_not_wait) {
  const cudaStream_t stream = new_stream(), busy = new_stream();
  void* block = allocate(8 * MiB, stream);
  OK(cudaStreamSynchronize(stream));
  OK(cudasim_write(busy, 0, 0));
  OK(cudaFree(block));
  CHECK(cudaStreamQuery(busy) == cudaErrorNotReady);
}

CASE(an_unused_asynchronous_block_may_be_freed_at_once) {
  const cudaStream_t first = new_stream(), second = new_stream();
  void* block = allocate(64 * MiB, first);
  OK(cudasim_write(first, address(block), 64 * MiB));
  OK(cudaFreeAsync(block, first));
  OK(cudaFree(allocate(64 * MiB, first)));
  OK(cudasim_write(second, address(allocate(64 * MiB, second)), 64 * MiB));
}

CASE(a_free_on_another_devices_default_stream_is_ordered_there) {
  const cudaStream_t stream = new_stream();
  cudaEvent_t written;
  void* block = allocate(64 * MiB, stream);
  OK(cudasim_write(stream, address(block), 64 * MiB));
  OK(cudaEventCreate(&written));
  OK(cudaEventRecord(written, stream));
  OK(cudaSetDevice(1));
  OK(cudaStreamWaitEvent(nullptr, written));
  OK(cudaFreeAsync(block, nullptr));
  OK(cudaSetDevice(0));
  OK(cudasim_write(nullptr, address(allocate(64 * MiB, nullptr)), 64 * MiB));
}

CASE(the_driver_frees_the_runtimes_memory) {
  const cudaStream_t stream = new_stream();
  for (int round = 0; round < 3; round++) {
    void* block = allocate(600 * MiB, stream);
    OK(cudasim_write(stream, address(block), MiB));
    OK(cuMemFreeAsync(address(block), stream));
    block = allocate(600 * MiB, stream);
    OK(cudaStreamSynchronize(stream));
    OK(cuMemFree(address(block)));
  }
  OK(cuMemFree(address(allocate(MiB))));
}

CASE(a_free_gives_its_thread_a_context) {
  void *plain = allocate(MiB), *ordered = allocate(MiB, nullptr);
  for (void* block : {plain, ordered}) {
    std::thread([&] {
      CUcontext current;
      OK(block == plain ? cudaFree(block) : cudaFreeAsync(block, nullptr));
      OK(cuCtxGetCurrent(&current));
      CHECK(current);
    }).join();
  }
}

CASE(a_first_allocation_costs_at_most_twice_cudas) {
  cudasim_set("capacity", 80 * capacity);
  for (const std::size_t size : {std::size_t{1}, MiB + 1, 100 * MiB, 70 * capacity}) {
    cudasim_reset_counts();
    allocate(size);
    CHECK(counts().modelled_memory_us + counts().modelled_event_us <= 2 * (88 + 0.1 * size / MiB));
  }
}

CASE(replaced_a_repeated_allocation_makes_no_memory_call) {
  const cudaStream_t stream = new_stream();
  for (const std::size_t size : {std::size_t{1}, MiB + 1, 100 * MiB}) {
    for (int round = 0; round < 3; round++) {
      cudasim_reset_counts();
      OK(cudaFree(allocate(size)));
      OK(cudaFree(allocate(size, stream)));
      CHECK((counts().memory_calls == 0) == (round > 0));
    }
    free_bytes();
  }
}

static cudaMemPool_t default_pool() {
  cudaMemPool_t pool;
  OK(cudaDeviceGetMemPool(&pool, 0));
  return pool;
}

static std::uint64_t attribute(cudaMemPoolAttr which) {
  std::uint64_t value;
  OK(cudaMemPoolGetAttribute(default_pool(), which, &value));
  return value;
}

CASE(the_default_pool_counts_asynchronous_memory) {
  allocate(32 * MiB);
  void* block = allocate(64 * MiB, nullptr);
  CHECK(attribute(cudaMemPoolAttrUsedMemCurrent) == 64 * MiB);
  CHECK(attribute(cudaMemPoolAttrReservedMemCurrent) >= 64 * MiB);
  OK(cudaFreeAsync(block, nullptr));
  OK(cudaDeviceSynchronize());
  OK(cudaMemPoolTrimTo(default_pool(), 0));
  CHECK(attribute(cudaMemPoolAttrReservedMemCurrent) == 0);
  CHECK(attribute(cudaMemPoolAttrUsedMemHigh) == 64 * MiB);
  std::uint64_t zero = 0;
  OK(cudaMemPoolSetAttribute(default_pool(), cudaMemPoolAttrUsedMemHigh, &zero));
  CHECK(attribute(cudaMemPoolAttrUsedMemHigh) == 0);
}

CASE(replaced_a_release_threshold_keeps_memory) {
  std::uint64_t all = UINT64_MAX;
  OK(cudaMemPoolSetAttribute(default_pool(), cudaMemPoolAttrReleaseThreshold, &all));
  OK(cudaFreeAsync(allocate(900 * MiB, nullptr), nullptr));
  OK(cudaDeviceSynchronize());
  CHECK(counts().held_bytes >= 900 * MiB);
}

template <class Choose>
static void its_own_pool_serves(Choose choose) {
  OK(choose(reinterpret_cast<cudaMemPool_t>(&cases)));
  allocate(MiB, nullptr);
  CHECK(cudasim_calls("cuMemAllocAsync") == 1);
}

CASE(a_pool_of_the_programs_own_serves_it) {
  its_own_pool_serves([](auto pool) { return cudaDeviceSetMemPool(0, pool); });
}

CASE(a_pool_chosen_in_the_driver_serves) {
  its_own_pool_serves([](auto pool) { return cuDeviceSetMemPool(0, pool); });
}

CASE(a_pool_chosen_for_a_location_serves) {
  cudaMemLocation where{cudaMemLocationTypeDevice, 0};
  its_own_pool_serves(
      [&](auto pool) { return cudaMemSetMemPool(&where, cudaMemAllocationTypePinned, pool); });
}

CASE(a_pool_chosen_for_a_location_in_the_driver_serves) {
  CUmemLocation where{CU_MEM_LOCATION_TYPE_DEVICE, 0};
  its_own_pool_serves(
      [&](auto pool) { return cuMemSetMemPool(&where, CU_MEM_ALLOCATION_TYPE_PINNED, pool); });
}

CASE(replaced_the_driver_opens_the_default_pool_to_a_peer) {
  void* block = allocate(8 * MiB, nullptr);
  const CUmemAccessDesc peer{{CU_MEM_LOCATION_TYPE_DEVICE, 1}, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
  OK(cuMemPoolSetAccess(default_pool(), &peer, 1));
  OK(cudaSetDevice(1));
  OK(cudasim_write(new_stream(), address(block), 8 * MiB));
}

CASE(replaced_one_limit_covers_both_kinds) {
  void* block;
  setenv("VMMPOOL_LIMIT", "256M", 1);
  OK(MISSED(cudaFree)(allocate(200 * MiB)));
  void* plain = allocate(128 * MiB);
  CHECK(cudaMallocAsync(&block, 130 * MiB, nullptr) == cudaErrorMemoryAllocation);
  OK(cudaFree(plain));
  allocate(200 * MiB, nullptr);
  CHECK(cudaMalloc(&block, 58 * MiB) == cudaErrorMemoryAllocation);
  CHECK(counts().peak_held_bytes <= 256 * MiB);
}

CASE(replaced_max_idle_is_the_bound) {
  setenv("VMMPOOL_MAX_IDLE", "50%", 1);
  fill_and_free(8 * MiB);
  CHECK(counts().held_bytes == capacity / 2);
}

CASE(replaced_headroom_is_left_free) {
  setenv("VMMPOOL_HEADROOM", "1000M", 1);
  fill_and_free(8 * MiB);
  CHECK(counts().held_bytes == 24 * MiB);
}

CASE(replaced_an_idle_timeout_empties_the_cache) {
  setenv("VMMPOOL_IDLE_TIMEOUT", "30ms", 1);
  OK(cudaFree(allocate(8 * MiB)));
  for (int round = 0; counts().held_bytes > 0; round++) {
    CHECK(round < 2000);
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
  }
  CHECK(cudasim_calls("cuCtxRecordEvent") == 1);
}

CASE(replaced_a_sanitizer_sees_exact_sizes) {
  setenv("VMMPOOL_SANITIZE", "1", 1);
  std::size_t range;
  void* block = allocate(100);
  OK(cuMemGetAddressRange(nullptr, &range, address(block)));
  OK(cudaFree(block));
  CHECK(range == 100 && counts().held_bytes == 0);
}

CASE(replaced_a_trace_has_cached_allocations) {
  setenv("VMMPOOL_TRACE", "cached.trace", 1);
  OK(cudaFree(allocate(100)));
  OK(MISSED(cudaFree)(allocate(200)));
  allocate(300);
  std::string text;
  std::getline(std::ifstream("cached.trace"), text, '\0');
  CHECK(text.find("a 1 100 *\nf 1 *\na 2 200 *\nf 2 *\na 3 300 *\n") != std::string::npos);
}

int main(int argc, char** argv) {
  cudasim_set("capacity", capacity);
  return run_case(argc, argv);
}
