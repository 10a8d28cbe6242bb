/* Loads the library by hand, links neither it nor a driver, and closes it while it has work to do. */
#define _GNU_SOURCE
#include <cuda_driver.h>
#include <dirent.h>
#include <dlfcn.h>
#include <vmmpool.h>

#include "check.h"

#define CALL(library, name) ((__typeof__(&name))dlsym(library, #name))

static int threads(void) {
  int count = -2;
  DIR *tasks = opendir("/proc/self/task");
  while (readdir(tasks)) count++;
  closedir(tasks);
  return count;
}

int main(int argc, char **argv) {
  CHECK(argc == 2);
  void *pool = dlopen(argv[1], RTLD_NOW | RTLD_LOCAL);
  CHECK(pool != NULL);
  CHECK(threads() == 1 && dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD) == NULL);

  void *block = CALL(pool, pool_malloc)(MIB, NULL);
  void *cuda = dlopen("libcuda.so.1", RTLD_NOW | RTLD_NOLOAD);
  CHECK(block != NULL && cuda != NULL);

  CUcontext context;
  CUstream stream;
  CUgraph graph;
  CHECK(CALL(cuda, cuDevicePrimaryCtxRetain)(&context, 0) == 0);
  CHECK(CALL(cuda, cuCtxSetCurrent)(context) == 0);
  CHECK(CALL(cuda, cuStreamCreate)(&stream, CU_STREAM_NON_BLOCKING) == 0);
  CHECK(CALL(cuda, cuStreamBeginCapture_v2)(stream, CU_STREAM_CAPTURE_MODE_GLOBAL) == 0);
  CHECK(CALL(pool, pool_free)(CALL(pool, pool_malloc)(100 * MIB, stream), stream) == POOL_SUCCESS);
  CHECK(CALL(cuda, cuStreamEndCapture)(stream, &graph) == 0);

  /* The graph's destructor is the library's code. */
  CHECK(dlclose(pool) == 0);
  CHECK(CALL(cuda, cuGraphDestroy)(graph) == 0);
  ((void (*)(void))dlsym(cuda, "cudasim_wait_callbacks"))();

  /* Another package, asking by soname, gets the same pool. */
  pool = dlopen("libvmmpool.so.1", RTLD_NOW | RTLD_NOLOAD);
  CHECK(pool != NULL && CALL(pool, pool_free)(block, NULL) == POOL_SUCCESS);
  pool_stats_t stats;
  CHECK(CALL(pool, pool_trim)(0, 0) == POOL_SUCCESS);
  CHECK(CALL(pool, pool_stats)(0, &stats, sizeof stats) == POOL_SUCCESS);
  CHECK(stats.total_frees == 2 && stats.held_bytes == 0);
  return 0;
}
