/* Built for per-thread default streams: NULL is then not the legacy stream in any call. */
#include <cuda_driver.h>
#include <cudasim.h>
#include <pthread.h>
#include <vmmpool.h>

#include "check.h"

#define OWN_STREAM ((CUstream)2)
#define SIZE (48 * MIB)

/* If NULL were one stream, each thread would get the block that the last still has work on. */
static void *work(void *unused) {
  use_device(0);
  void *blocks[2] = {pool_malloc(SIZE, NULL), NULL};
  CHECK(pool_malloc_ex(&blocks[1], SIZE, NULL, NULL, 0) == POOL_SUCCESS);
  for (int i = 0; i < 2; i++) {
    pool_block_info_t info;
    CHECK(pool_query(blocks[i], &info, sizeof info) == POOL_SUCCESS && info.stream == 2);
    write_on(OWN_STREAM, blocks[i], SIZE);
    CHECK(pool_free(blocks[i], NULL) == POOL_SUCCESS);
  }
  CHECK(pool_malloc(SIZE, OWN_STREAM) == (blocks[0] < blocks[1] ? blocks[0] : blocks[1]));
  return unused;
}

int main(void) {
  cudasim_set("latency", CUDASIM_FOREVER);
  for (int i = 0; i < 3; i++) {
    pthread_t thread;
    CHECK(pthread_create(&thread, NULL, work, NULL) == 0 && pthread_join(thread, NULL) == 0);
  }

  use_device(0);
  CHECK(pool_register_stream(NULL) == POOL_ERROR_INVALID_ARGUMENT);
  CHECK(pool_register_stream((CUstream)1) == POOL_SUCCESS);
  CHECK(pool_unregister_stream(NULL) == POOL_ERROR_INVALID_ARGUMENT);
  CHECK(pool_unregister_stream((CUstream)1) == POOL_SUCCESS);

  CUstream owner = new_stream();
  void *block = pool_malloc_sync(SIZE);
  write_on(OWN_STREAM, block, SIZE);
  CHECK(pool_record_stream(block, NULL) == POOL_SUCCESS);
  CHECK(pool_free(block, owner) == POOL_SUCCESS);
  write_on(owner, pool_malloc(SIZE, owner), SIZE);
  return 0;
}
