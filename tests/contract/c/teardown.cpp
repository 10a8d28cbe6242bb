// Calls from exit handlers, static destructors and thread-local destructors. It must print nothing.
#include <cuda_driver.h>
#include <cudasim.h>
#include <pthread.h>
#include <vmmpool.h>

#include <initializer_list>
#include <thread>

#include "check.h"

namespace {

// Built before CUDA starts, so destroyed after the driver has shut down.
struct Late {
  CUstream stream = nullptr;
  void *blocks[3] = {};
  ~Late() {
    CHECK(cuCtxSynchronize() == 4);
    CHECK(pool_free(blocks[0], stream) == POOL_SUCCESS);
    CHECK(pool_free(blocks[1], nullptr) == POOL_SUCCESS);
    CHECK(pool_free_sync(blocks[2]) == POOL_SUCCESS);
    CHECK(pool_malloc(1024 * MIB, nullptr) == nullptr && *pool_last_error());
  }
} late;

int rounds = 0;

void use_the_pool() {
  void *block = pool_malloc(100 * MIB, nullptr);
  CHECK(block && pool_free(block, nullptr) == POOL_SUCCESS);
  CHECK(pool_free(block, nullptr) == POOL_ERROR_INVALID_POINTER);
  CHECK(pool_last_status() == POOL_ERROR_INVALID_POINTER && *pool_last_error());
  CHECK(pool_trim(0, 0) == POOL_SUCCESS);
  rounds++;
}

struct AtThreadEnd {
  ~AtThreadEnd() { use_the_pool(); }
};

// Key destructors run after those of thread_local objects; this one asks for a second round.
pthread_key_t key;
void key_destructor(void *value) {
  use_the_pool();
  if (value == &key) pthread_setspecific(key, &rounds);
}

}  // namespace

int main(int argc, char **) {
  use_device(0);
  CHECK(pthread_key_create(&key, key_destructor) == 0);
  for (bool used_before : {false, true}) {
    std::thread([=] {
      // Built before any state of the library's on this thread, so destroyed after it.
      thread_local AtThreadEnd at_end;
      pthread_setspecific(key, &key);
      if (used_before) use_the_pool();
    }).join();
  }
  CHECK(rounds == 7);

  cudasim_set("latency", CUDASIM_FOREVER);
  late.stream = new_stream();
  if (argc > 1) CHECK(pool_register_stream(late.stream) == POOL_SUCCESS);
  for (void *&block : late.blocks) write_on(late.stream, block = pool_malloc(MIB, late.stream), MIB);
  void *pending = pool_malloc(100 * MIB, late.stream);
  write_on(late.stream, pending, 100 * MIB);
  CHECK(pool_free(pending, late.stream) == POOL_SUCCESS);
  // Registered after CUDA started, so it runs while the driver still works.
  return atexit(use_the_pool);
}
