/* The header alone, first, as C and as C++: its numbers, its layouts and its stream type. */
#include <vmmpool.h>

#include <vmmpool.h> /* twice is harmless */

#include <cuda_driver.h>
#include <cudasim.h>

#include "check.h"

static int give_up(int device, size_t size, void *user) {
  *(size_t *)user = size + (size_t)device;
  return 0;
}

int main(void) {
  const pool_status statuses[] = {
      POOL_SUCCESS,                POOL_ERROR_OUT_OF_MEMORY,   POOL_ERROR_INVALID_POINTER,
      POOL_ERROR_INVALID_ARGUMENT, POOL_ERROR_NO_DEVICE,       POOL_ERROR_DRIVER,
      POOL_ERROR_NO_DRIVER,        POOL_ERROR_INVALID_SETTING, POOL_ERROR_INVALID_CONTEXT,
      POOL_ERROR_NOT_SUPPORTED,    POOL_ERROR_FORKED,          POOL_ERROR_INTERNAL};
  for (pool_status number = 0; number < 12; number++) CHECK(statuses[number] == number);
  CHECK(sizeof(pool_status) == 4);

  use_device(0);
  CUstream stream = new_stream();
  pool_options_t options;
  memset(&options, 0, sizeof options);
  options.alignment = 4096;
  options.tag = 42;
  options.kind = POOL_KIND_MANAGED;
  options.flags = POOL_FLAG_SYNC | POOL_FLAG_DEVICE;
  void *block;
  CHECK(pool_malloc_ex(&block, 1000, stream, &options, sizeof options) == POOL_SUCCESS);
  memset(block, 1, 1000);

  pool_block_info_t info;
  CHECK(pool_query(block, &info, sizeof info) == POOL_SUCCESS);
  CHECK(info.tag == 42 && info.kind == POOL_KIND_MANAGED && info.address % 4096 == 0);

  pool_stats_t stats;
  uint64_t first[6];
  CHECK(pool_stats(0, &stats, sizeof stats) == POOL_SUCCESS);
  memcpy(first, &stats, sizeof first);
  CHECK(stats.requested_bytes == 1000 && stats.used_bytes == 1024);
  CHECK(first[0] == 1000 && first[1] == 1024 && first[2] == stats.held_bytes);
  CHECK(first[3] == 1000 && first[4] == 1024 && first[5] == stats.peak_held_bytes);

  size_t asked = 0;
  CHECK(pool_set_oom_callback(give_up, &asked) == POOL_SUCCESS);
  CHECK(pool_set_limit(0, stats.held_bytes + MIB) == POOL_SUCCESS);
  CHECK(pool_malloc(2 * MIB, stream) == NULL && asked == 2 * MIB);
  CHECK(pool_last_status() == POOL_ERROR_OUT_OF_MEMORY);
  return pool_free(block, stream);
}
