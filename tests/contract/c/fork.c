/* Children forked before first use, after it, and while another thread is inside the pool. */
#define _POSIX_C_SOURCE 200809L
#include <cuda_driver.h>
#include <cudasim.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>
#include <vmmpool.h>

#include "check.h"

static CUstream stream;
static void *block;

static void in_child(void (*body)(void)) {
  int status;
  pid_t child = fork();
  if (child == 0) {
    alarm(20);
    body();
    exit(0);
  }
  CHECK(waitpid(child, &status, 0) == child && status == 0);
}

static void works(void) { CHECK(pool_free_sync(pool_malloc_sync(MIB)) == 0 && pool_last_status() == 0); }

static void is_refused(void) {
  pool_stats_t stats;
  void *out;
  CHECK(pool_malloc(MIB, stream) == NULL && pool_last_status() == POOL_ERROR_FORKED);
  CHECK(strstr(pool_last_error(), "fork") != NULL);
  CHECK(pool_malloc_sync(MIB) == NULL);
  const pool_status statuses[] = {pool_malloc_ex(&out, MIB, NULL, NULL, 0),
                                  pool_free(block, stream),
                                  pool_free_sync(block),
                                  pool_record_stream(block, stream),
                                  pool_register_stream(stream),
                                  pool_unregister_stream(stream),
                                  pool_stats(0, &stats, sizeof stats),
                                  pool_trim(-1, 0),
                                  pool_set_limit(0, 0),
                                  pool_enable_peer(0, 0),
                                  pool_query(block, NULL, 0),
                                  pool_reset_peaks(0),
                                  pool_set_oom_callback(NULL, NULL)};
  for (size_t i = 0; i < sizeof statuses / sizeof *statuses; i++) CHECK(statuses[i] == POOL_ERROR_FORKED);
  CHECK(pool_free(NULL, NULL) == POOL_SUCCESS && *pool_version());
}

static void *grow(void *unused) {
  CHECK(pool_malloc(1024 * MIB, NULL) != NULL);
  return unused;
}

static void fork_while_inside(const char *function) {
  pthread_t thread;
  cudasim_hold(function, 1);
  CHECK(pthread_create(&thread, NULL, grow, NULL) == 0 && cudasim_wait_held(function, 20000));
  in_child(is_refused);
  cudasim_release(function);
  CHECK(pthread_join(thread, NULL) == 0);
}

int main(void) {
  CHECK(*pool_version() && pool_free(NULL, NULL) == POOL_SUCCESS);
  in_child(works);

  block = &block;
  fork_while_inside("cuInit");

  use_device(0);
  stream = new_stream();
  CHECK(pool_register_stream(stream) == POOL_SUCCESS);
  CHECK(pool_free(pool_malloc(MIB, stream), stream) == POOL_SUCCESS);
  block = pool_malloc(512, stream);
  in_child(is_refused);
  fork_while_inside("cuMemMap");

  CHECK(pool_free(block, stream) == POOL_SUCCESS);
  works();
  return 0;
}
