// Frees beside captures. unchanged.h says what a case must do.
#include "unchanged.h"

// A free on another thread than the capture's. The stand-in stops the program if it has not waited.
template <class Begin>
static bool a_capture_survives_a_free(Begin begin) {
  const cudaStream_t capturing = new_stream(), busy = new_stream(), next = new_stream();
  void* block = allocate(8 * MiB);
  cudaError_t freed;
  cudaGraph_t graph;
  OK(cudasim_write(busy, address(block), MiB));
  OK(begin(capturing));
  std::thread([&] { freed = cudaFree(block); }).join();
  const bool survives = cudaStreamEndCapture(capturing, &graph) == cudaSuccess;
  CHECK(survives == (freed == cudaSuccess));
  if (!survives) OK(cudaFree(block));
  OK(cudaStreamQuery(busy));
  OK(cudasim_write(next, address(allocate(8 * MiB)), MiB));
  return survives;
}

CASE(a_free_spares_the_captures_that_cudas_does) {
  for (const auto mode : {cudaStreamCaptureModeThreadLocal, cudaStreamCaptureModeRelaxed,
                          cudaStreamCaptureModeGlobal}) {
    const bool survives = mode != cudaStreamCaptureModeGlobal;
    const auto by_runtime = [&](cudaStream_t on) { return cudaStreamBeginCapture(on, mode); };
    const auto by_driver = [&](cudaStream_t on) {
      return cuStreamBeginCapture(on, static_cast<CUstreamCaptureMode>(mode));
    };
    CHECK(a_capture_survives_a_free(by_runtime) == survives);
    CHECK(a_capture_survives_a_free(by_driver) == survives);
  }
}

CASE(a_free_spares_a_missed_capture_on_a_blocking_stream) {
  cudaStream_t blocking;
  cudaGraph_t graph;
  OK(cudaStreamCreate(&blocking));
  void* block = allocate(MiB);
  OK(DRIVER(cuStreamBeginCapture_v2)(blocking, CU_STREAM_CAPTURE_MODE_RELAXED));
  OK(cudaFree(block));
  OK(cudaStreamEndCapture(blocking, &graph));
}

CASE(replaced_a_capture_may_begin_while_a_free_waits) {
  const cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  void* block = allocate(MiB);
  cudasim_hold("cuEventSynchronize", 1);
  std::thread freeing([&] { OK(cudaFree(block)); });
  CHECK(cudasim_wait_held("cuEventSynchronize", 10000));
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  cudasim_release("cuEventSynchronize");
  freeing.join();
  OK(cudaStreamEndCapture(stream, &graph));
}

CASE(replaced_only_the_first_unseen_capture_is_harmed) {
  const cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  for (const bool is_first : {true, false}) {
    void* block = allocate(MiB);
    OK(DRIVER(cuStreamBeginCapture_v2)(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
    OK(cudaFree(block));
    CHECK(cudaStreamEndCapture(stream, &graph) == cudaSuccess || is_first);
  }
}

CASE(replaced_caching_resumes_after_a_capture) {
  const cudaStream_t stream = new_stream();
  cudaGraph_t graph;
  CHECK(cudaStreamBeginCapture(cudaStreamLegacy, cudaStreamCaptureModeGlobal) != cudaSuccess);
  OK(cudaStreamBeginCapture(stream, cudaStreamCaptureModeGlobal));
  OK(cudaStreamEndCapture(stream, &graph));
  OK(cudaFree(allocate(MiB)));
  CHECK(counts().held_bytes == MiB);
}

// No two of these fit together. The unused one is freed while work on its memory may still run.
static void free_asynchronous_memory() {
  const cudaStream_t first = new_stream(), second = new_stream();
  void* block = allocate(600 * MiB, first);
  OK(cudasim_write(first, address(block), 600 * MiB));
  OK(cudaFreeAsync(block, first));
  OK(cudaFree(allocate(600 * MiB, first)));
  OK(cudasim_write(second, address(allocate(600 * MiB)), 600 * MiB));
}

CASE(memory_freed_beside_a_capture_can_be_had_again) {
  const cudaStream_t capturing = new_stream();
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeThreadLocal));
  std::thread(free_asynchronous_memory).join();
  OK(cudaStreamEndCapture(capturing, &graph));
}

CASE(memory_freed_after_an_abandoned_capture_can_be_had_again) {
  const cudaStream_t capturing = new_stream();
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed));
  OK(cudaStreamDestroy(capturing));
  free_asynchronous_memory();
}

CASE(memory_freed_beside_a_capture_may_fill_the_device) {
  const cudaStream_t capturing = new_stream(), stream = new_stream();
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed));
  for (int round = 0; round < 6; round++) OK(cudaFree(allocate(capacity / 4, stream)));
  OK(cudaStreamEndCapture(capturing, &graph));
}

CASE(memory_freed_beside_a_capture_serves_the_driver) {
  void* block = allocate(900 * MiB, new_stream());
  CUdeviceptr other;
  OK(cudaStreamBeginCapture(new_stream(), cudaStreamCaptureModeRelaxed));
  OK(cudaFree(block));
  OK(cuMemAlloc(&other, 800 * MiB));
}

CASE(memory_freed_beside_a_capture_is_free_after_it) {
  const cudaStream_t capturing = new_stream();
  void* block = allocate(900 * MiB, new_stream());
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed));
  OK(cudaFree(block));
  OK(cudaStreamEndCapture(capturing, &graph));
  OK(cudaDeviceSynchronize());
  a_missed_library_can_have(capacity / 4 * 3);
}

CASE(replaced_memory_freed_beside_a_capture_serves_with_peers_and_a_limit) {
  CHECK(POOL(pool_set_limit)(0, capacity / 2) == POOL_SUCCESS);
  const cudaStream_t capturing = new_stream(), stream = new_stream();
  OK(cudaSetDevice(1));
  OK(cudaDeviceEnablePeerAccess(0, 0));
  const cudaStream_t peers = new_stream();
  OK(cudaSetDevice(0));
  void* block = allocate(400 * MiB, stream);
  OK(cudaStreamSynchronize(stream));
  OK(cudasim_write(peers, address(block), MiB));
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed));
  OK(cudaFree(block));
  OK(cudasim_write(stream, address(allocate(400 * MiB, stream)), 400 * MiB));
  cudaGraph_t graph;
  OK(cudaStreamEndCapture(capturing, &graph));
}

CASE(a_second_begin_is_refused_and_harms_no_capture) {
  const cudaStream_t capturing = new_stream();
  cudaGraph_t graph;
  OK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed));
  CHECK(cudaStreamBeginCapture(capturing, cudaStreamCaptureModeRelaxed) != cudaSuccess);
  OK(cudaStreamEndCapture(capturing, &graph));
}
