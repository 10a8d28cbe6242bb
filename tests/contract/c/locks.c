/*
 * The locks that warm calls take. Each lock of the `check` build also takes a pthread mutex, which
 * this program sees by defining pthread_mutex_lock.
 */
#define _GNU_SOURCE
#include <cuda_driver.h>
#include <cudasim.h>
#include <dlfcn.h>
#include <pthread.h>
#include <vmmpool.h>

#include "check.h"

enum { MOST = 64, PAIRS = 1000 };

typedef struct {
  const void *locks[MOST];
  int distinct, taken;
} Seen;

static __thread Seen *seen;

static int has(const Seen *among, const void *lock) {
  for (int i = 0; i < among->distinct; i++) {
    if (among->locks[i] == lock) return 1;
  }
  return 0;
}

int pthread_mutex_lock(pthread_mutex_t *mutex) {
  static int (*real)(pthread_mutex_t *);
  if (!real) real = dlsym(RTLD_NEXT, "pthread_mutex_lock");
  if (seen) {
    seen->taken++;
    CHECK(seen->distinct < MOST);
    if (!has(seen, mutex)) seen->locks[seen->distinct++] = mutex;
  }
  return real(mutex);
}

static Seen warm_pairs(CUstream stream, pool_options_t options) {
  Seen result = {0};
  for (int pair = -PAIRS; pair < PAIRS; pair++) {
    void *block;
    seen = pair < 0 ? NULL : &result;
    CHECK(pool_malloc_ex(&block, MIB, stream, &options, sizeof options) == POOL_SUCCESS);
    CHECK(pool_free(block, stream) == POOL_SUCCESS);
  }
  seen = NULL;
  return result;
}

static int have_one_in_common(const Seen *one, const Seen *other) {
  for (int i = 0; i < one->distinct; i++) {
    if (has(other, one->locks[i])) return 1;
  }
  return 0;
}

int main(void) {
  Seen unregistered[4];
  for (int index = 0; index < 4; index++) {
    int device = index / 2;
    use_device(device);
    pool_options_t options = {0};
    if (index % 2) CHECK(pool_heap_get(device, "named", &options.heap) == POOL_SUCCESS);

    /* The heap's lock for the malloc and twice for the free, and the stream's for its event. */
    unregistered[index] = warm_pairs(new_stream(), options);
    CHECK(unregistered[index].distinct == 2 && unregistered[index].taken == 4 * PAIRS);
    for (int earlier = 0; earlier < index; earlier++) {
      CHECK(!have_one_in_common(&unregistered[index], &unregistered[earlier]));
    }
    CHECK(warm_pairs(NULL, options).distinct == 2);

    options.flags = POOL_FLAG_STREAM_BOUND;
    Seen bound = warm_pairs(new_stream(), options);
    CHECK(bound.distinct == 1 && bound.taken == 2 * PAIRS);
    CUstream registered = new_stream();
    CHECK(pool_register_stream(registered) == POOL_SUCCESS);
    bound = warm_pairs(registered, options);
    CHECK(bound.distinct == 1 && bound.taken == 2 * PAIRS);
  }
  return 0;
}
