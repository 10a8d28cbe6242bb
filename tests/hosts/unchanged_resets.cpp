// Device resets. unchanged.h says what a case must do.
#include "unchanged.h"

CASE(a_missed_reset) {
  OK(cudaFree(allocate(8 * MiB)));
  OK(MISSED(cudaDeviceReset)());
  OK(cudaMemset(allocate(8 * MiB), 1, 8 * MiB));
  CHECK(free_bytes() == capacity - 8 * MiB);
}

CASE(asynchronous_memory_outlives_resets) {
  const std::size_t sizes[] = {8, 8, 3 * MiB, 100 * MiB};
  std::vector<char*> ends;
  allocate(64 * MiB);
  for (int reset = 0; reset < 2; reset++) {
    void* freed = allocate(100 * MiB, nullptr);
    for (const std::size_t size : sizes) {
      ends.push_back(static_cast<char*>(allocate(size, nullptr)) + size);
      OK(cudaMemset(ends.back() - 8, ends.size(), 8));
    }
    OK(cudaFreeAsync(freed, nullptr));
    OK(cudaDeviceReset());
  }
  OK(cudaDeviceReset());
  const cudaStream_t stream = new_stream();
  a_missed_library_can_have(capacity / 2);

  for (std::size_t i = 0; i < ends.size(); i++) {
    char last = 0, *block = ends[i] - sizes[i % 4];
    OK(cudaMemcpy(&last, ends[i] - 1, 1, cudaMemcpyDeviceToHost));
    CHECK(last == char(i + 1));
    OK(cudasim_write(stream, address(block), sizes[i % 4]));
    OK(i % 2 ? cudaFreeAsync(block, stream) : cudaError_t(cuMemFreeAsync(address(block), stream)));
  }
  OK(cudaStreamSynchronize(stream));
  CHECK(free_bytes() == capacity);
}

CASE(a_first_call_after_a_reset_may_free_asynchronous_memory) {
  void* block = allocate(8 * MiB, nullptr);
  OK(cudaDeviceReset());
  OK(cudaFree(block));
  CHECK(cudaFree(block) == cudaErrorInvalidValue);
  OK(cudaDeviceSynchronize());
  CHECK(free_bytes() == capacity);
}

CASE(room_between_blocks_from_before_a_reset_is_used) {
  std::vector<void*> blocks(400);
  for (void*& block : blocks) block = allocate(2 * MiB, nullptr);
  for (int i = 0; i < 400; i += 2) OK(cudaFreeAsync(blocks[i], nullptr));
  for (int reset = 0; reset < 200; reset++) {
    allocate(2 * MiB, nullptr);
    if (reset % 20 == 0) OK(cudaDeviceReset());
  }
  CHECK(counts().held_bytes < 900 * MiB && counts().reservations <= 2);
}

CASE(a_reset_ends_its_captures) {
  void* block = allocate(900 * MiB, nullptr);
  OK(cudaStreamBeginCapture(new_stream(), cudaStreamCaptureModeRelaxed));
  OK(cudaDeviceReset());
  OK(cudaFree(block));
  OK(cudaDeviceSynchronize());
  a_missed_library_can_have(capacity / 4 * 3);
}

CASE(a_reset_leaves_another_devices_work_alone) {
  static std::atomic<bool> has_reset;
  void* block = allocate(8 * MiB, nullptr);
  OK(cudaSetDevice(1));
  const cudaStream_t stream = new_stream();
  OK(cudaLaunchHostFunc(
      stream,
      [](void*) {
        while (!has_reset) usleep(1000);
      },
      nullptr));
  OK(cudaSetDevice(0));
  OK(cudaDeviceReset());
  has_reset = true;
  OK(cudaSetDevice(1));
  OK(cudaMemcpyPeerAsync(allocate(8 * MiB), 1, block, 0, 8 * MiB, stream));
  OK(cudaFreeAsync(block, stream));
}

CASE(a_thread_on_another_device_does_not_disturb_a_reset) {
  void* block = allocate(8 * MiB, nullptr);
  std::atomic<bool> done{false};
  std::thread neighbour([&] {
    OK(cudaSetDevice(1));
    const cudaStream_t stream = new_stream();
    while (!done) OK(cudaFree(allocate(MiB, stream)) || cudaStreamSynchronize(stream));
  });
  for (int reset = 0; reset < 300; reset++) {
    OK(cudaDeviceReset());
    OK(cudaMemset(block, 1, 8));
  }
  done = true;
  neighbour.join();
}

CASE(replaced_a_reset_that_loses_blocks_fails_and_leaks_nothing) {
  for (const char* call : {"cuMemMap", "cuMemSetAccess"}) {
    allocate(300 * MiB, nullptr);
    cudasim_fail(call, 1, 1, CUDA_ERROR_OUT_OF_MEMORY);
    CHECK(cudaDeviceReset() == cudaErrorInvalidValue);
    cudasim_clear_failures();
    CHECK(counts().held_bytes == 0 && counts().reservations == 0);
  }
}

CASE(replaced_the_pools_peers_outlast_a_reset) {
  OK(cudaFree(allocate(8 * MiB, nullptr)));
  cudaMemPool_t pool;
  const cudaMemAccessDesc peer{{cudaMemLocationTypeDevice, 1}, cudaMemAccessFlagsProtReadWrite};
  OK(cudaDeviceGetMemPool(&pool, 0));
  OK(cudaMemPoolSetAccess(pool, &peer, 1));
  OK(cudaDeviceReset());
  void* block = allocate(8 * MiB, nullptr);
  OK(cudaDeviceSynchronize());
  OK(cudaSetDevice(1));
  OK(cudasim_write(new_stream(), address(block), MiB));
}

CASE(replaced_a_peer_reaches_memory_from_before_a_reset) {
  void* block = allocate(8 * MiB, nullptr);
  OK(cudaDeviceReset());
  OK(cudaSetDevice(1));
  OK(cudaDeviceEnablePeerAccess(0, 0));
  OK(cudasim_write(new_stream(), address(block), MiB));
  OK(cudaSetDevice(0));
  OK(cudaDeviceReset());
  OK(cudaSetDevice(1));
  OK(cudasim_write(new_stream(), address(block), MiB));
  OK(cudaFree(block));
}

CASE(replaced_a_trace_follows_a_reset) {
  setenv("VMMPOOL_TRACE", "reset.trace", 1);
  allocate(100, nullptr);
  allocate(200);
  OK(cudaDeviceReset());
  allocate(300);
  std::string text;
  std::getline(std::ifstream("reset.trace"), text, '\0');
  CHECK(text.find("f 2 *\na 3 300 *\n") != std::string::npos &&
        text.find("f 1") == std::string::npos);
}
